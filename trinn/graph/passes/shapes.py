"""Shortens shape arithmetic, which the host repeats for every new shape of the inputs."""

from __future__ import annotations

from collections.abc import Iterable

from trinn.graph import builder, ops
from trinn.graph.dims import Dim, Symbol
from trinn.graph.ir import Graph, Value, apply
from trinn.graph.passes.patterns import call
from trinn.graph.passes.rewriting import Match, Rule, rewrite, standing_for


def shorten_shape_arithmetic(graph: Graph) -> Graph:
    """Each integer tensor that holds only numbers and sizes of other tensors becomes one `Sizes` node."""
    holders = _Holders(graph.inputs)
    return rewrite(graph, Rule(call(ops.Op), holders.read_sizes))


class _Holders:
    """For each symbol, the earliest value and axis that has it as its size.

    A Switch gives fresh symbols, so a branch reads only its own values.
    """

    def __init__(self, inputs: Iterable[Value]) -> None:
        self._places: dict[Symbol, tuple[Value, int]] = {}
        self._remember(inputs)

    def _remember(self, values: Iterable[Value]) -> None:
        for value in values:
            for axis, dim in enumerate(value.type.dims or ()):
                if isinstance(dim, Symbol):
                    self._places.setdefault(dim, (value, axis))

    def read_sizes(self, match: Match) -> Value | None:
        node, result = match.node, match.result
        # What a Map or a Transpose reads may yet be fused or cancelled, unless it is measured.
        if not isinstance(node.op, ops.Map | ops.Transpose):
            self._remember(node.inputs)
        if result.type.symbols is None:
            return None
        elements = result.type.elements()
        if not all(isinstance(element, int) or element in self._places for element in elements):
            return None
        arithmetic = [x.producer for x in node.inputs if x.producer and x.type.symbols is not None]
        with standing_for(node, *arithmetic):
            sizes = self._sizes(element for element in elements if element is not None)
            sizes = sizes if result.rank == 1 else builder.reshape(sizes, result.type.sizes)
            return builder.cast(sizes, result.dtype)

    def _sizes(self, dims: Iterable[Dim]) -> Value:
        positions: dict[Value, int] = {}
        entries: list[int | tuple[int, int]] = []
        for dim in dims:
            if isinstance(dim, Symbol):
                value, axis = self._places[dim]
                entries.append((positions.setdefault(value, len(positions)), axis))
            else:
                entries.append(dim)
        return apply(ops.Sizes(tuple(entries)), *positions)
