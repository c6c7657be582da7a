"""Puts the arithmetic of narrow types, and of float16 where a backend lacks it, into wider types.

The other passes then see the graph that a float32 file would give. Values keep their own type at the
graph's boundary, and for as long as they are only moved. Before and after a network's layers, whose sums
have no one right answer, results are no longer rounded between operators. A cast still rounds, and so does
each elementwise step that leads to a comparison, a `floor` or the like, where a small difference would
become a large one. Arithmetic that has nothing to do with a layer gives the very bits that it gave before.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from trinn.graph import ops
from trinn.graph.ir import Graph, Node, Value, constant, copy_nodes, nodes
from trinn.graph.lazy import converted
from trinn.graph.narrow import FLOAT16, kind_of, wide_dtype
from trinn.graph.passes.exactness import may_be_exact
from trinn.graph.passes.patterns import primitive, producer, scalar
from trinn.graph.types import FLOAT32, DType, TensorType

Fallback: TypeAlias = Callable[[Node], float]
"""A function that says how far down the list of backends a node would go: 0 for the first."""

_TYPED = (ops.Loop, ops.Custom, ops.Random, ops.BitCast)
"""The ops whose meaning depends on their inputs' very types."""

_NEVER_WIDENED = (ops.Map, ops.Alias, ops.Measure, *_TYPED)
"""The ops that `widen_fallbacks` leaves as they are. A Map's steps say how it rounds."""

_SAMPLE = 1 << 12
"""So many weights are enough to tell whether they were trained."""

_ACTIVATION_CONSTANTS = (2**0.5, 0.5**0.5, (2 / math.pi) ** 0.5, 0.044715, 1 / 6)
"""A file holds them rounded, and so hides its GELUs and hard swishes from their kernels."""

_JUMPS = {"floor", "ceil", "round", "rem", "mod", "equal", "less", "less_equal"}


def widen(graph: Graph, dtypes: Collection[DType]) -> Graph:
    """`graph` with no arithmetic in `dtypes`. Its inputs and outputs keep their types."""
    if not any(value.dtype in dtypes for node in nodes(graph) for value in (*node.inputs, *node.outputs)):
        return graph
    readers: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in nodes(graph):
        for value in node.inputs:
            readers[value].append(node)
    loose, versions = _around_layers(graph) - _leading_to_jumps(graph, readers), _Versions(dtypes)
    for node in nodes(graph):
        result = node.outputs[0]
        rounds = result not in loose or (_is_cast(node) and not _weighs_attention(node, readers[result]))
        versions.add(node, rounds=rounds)
    outputs = {name: versions.stored(value) for name, value in graph.outputs.items()}
    return Graph(graph.inputs, outputs, name=graph.name, variables=graph.variables)


def widen_fallbacks(graph: Graph, fallback_of: Fallback) -> Graph:
    """Compute single float16 nodes in float32 and round their results, where an earlier backend takes that.

    A GPU has float16 kernels for most ops. The rest would otherwise be left to `reference`.
    """
    falling = {
        node: fallback
        for node in nodes(graph)
        if any(value.dtype == FLOAT16 for value in (*node.operands, *node.outputs))
        if not isinstance(node.op, _NEVER_WIDENED) and (fallback := fallback_of(node)) > 0
    }
    if not falling:
        return graph
    copies: dict[Value, Value] = {}

    def retyped(dtype: DType) -> DType:
        return FLOAT32 if dtype == FLOAT16 else dtype

    def version(served: Node, value: Value) -> Value:
        return _cast(copies.get(value, value), retyped(value.dtype), served)

    for node in nodes(graph):
        made = _copy(node, node.op, partial(version, node), retyped) if node in falling else []
        if made and (wide := made[0].producer) and fallback_of(wide) < falling[node]:
            copies |= {old: _cast(new, old.dtype, node) for old, new in zip(node.outputs, made, strict=True)}
        else:
            copy_nodes([node], copies)
    outputs = {name: copies.get(value, value) for name, value in graph.outputs.items()}
    return Graph(graph.inputs, outputs, name=graph.name, variables=graph.variables)


def _is_cast(node: Node) -> bool:
    return primitive(node) == "cast" and not isinstance(node.op, ops.Narrow)


def _weighs_attention(cast: Node, readers: Sequence[Node]) -> bool:
    """Whether it only rounds a softmax for a product, which would keep attention from being one kernel."""
    is_summed = all(isinstance(reader.op, ops.MatMul) for reader in readers)
    return cast.outputs[0].dtype.itemsize == 2 and is_summed and bool(producer(cast.inputs[0], ops.Softmax))


def _around_layers(graph: Graph) -> set[Value]:
    """The values that come from a layer or go into one, by any path."""
    layers = set(filter(_is_layer, nodes(graph)))
    after: set[Value] = set()
    before: set[Value] = set()
    for node in nodes(graph):
        if node in layers or not after.isdisjoint(node.operands):
            after.update(node.outputs)
    for node in reversed(nodes(graph)):
        if node in layers or not before.isdisjoint(node.outputs):
            before.update(node.operands)
    return before | after


def _moves(op: ops.Op) -> bool:
    """Whether the op only copies its inputs' numbers."""
    return op.precision in (ops.Precision.MOVES, ops.Precision.BRANCHES)


def _is_layer(node: Node) -> bool:
    """Whether it sums floats that round, unlike a product with weights such as 1 and -2."""
    op = node.op
    if kind_of(node.outputs[0].dtype) != "f" or _moves(op) or isinstance(op, (ops.Map, *_TYPED)):
        return False
    if isinstance(op, ops.MatMul | ops.Conv) and node.inputs[1].is_constant:
        sample = node.inputs[1].type.array.flat[:_SAMPLE]
        with np.errstate(over="ignore"):
            return not may_be_exact(sample.astype(np.float32), were_16_bits=True)
    return not (isinstance(op, ops.Reduce) and op.kind in ("max", "min"))


def _leading_to_jumps(graph: Graph, readers: Mapping[Value, Sequence[Node]]) -> set[Value]:
    """The values that reach a function that is not continuous, through Maps and moves alone."""
    found: set[Value] = set()
    for node in reversed(nodes(graph)):
        passes_on = (_moves(node.op) or isinstance(node.op, ops.Map)) and node.outputs[0] in found
        if passes_on or (_jumps(node) and not _is_hinge(node, readers[node.outputs[0]])):
            found.update(node.inputs)
    return found


def _jumps(node: Node) -> bool:
    op = node.op
    if isinstance(op, ops.Map):
        return kind_of(node.outputs[0].dtype) != "f" or not _JUMPS.isdisjoint(op.primitives)
    return isinstance(op, ops.TopK) or (isinstance(op, ops.Reduce) and op.kind.startswith("arg"))


def _is_hinge(node: Node, readers: Sequence[Node]) -> bool:
    """Whether it is the `x < 0` of an activation such as PReLU, whose two pieces meet."""
    if primitive(node) != "less" or scalar(node.inputs[1]) != 0 or not readers:
        return False
    return all(primitive(reader) == "where" and reader.inputs[2] is node.inputs[0] for reader in readers)


class _Versions:
    """Each value of the old graph in the new one: `stored` in its own type, and `wide` to compute with.

    A node gives one of them, and the other is a cast of it. What nothing reads is no part of the graph.
    """

    def __init__(self, dtypes: Collection[DType]) -> None:
        self._dtypes = dtypes
        self._stored: dict[Value, Value] = {}
        self._wide: dict[Value, Value] = {}
        self._computed: set[Value] = set()
        """The narrow values that are made wide."""

    def _widened(self, dtype: DType) -> DType:
        return wide_dtype(dtype) if dtype in self._dtypes else dtype

    def stored(self, value: Value) -> Value:
        return self._stored.get(value, value)

    def wide(self, value: Value) -> Value:
        if value not in self._wide:
            self._wide[value] = _cast(self.stored(value), self._widened(value.dtype), value.producer)
        return self._wide[value]

    def _unrounded(self, value: Value) -> Value:
        if value.dtype in self._dtypes and kind_of(value.dtype) == "f" and (held := scalar(value)):
            for number in _ACTIVATION_CONSTANTS:
                if held == float(value.dtype.type(number)):
                    return constant(np.full(value.type.sizes, number, np.float32))
        return self.wide(value)

    def add(self, node: Node, *, rounds: bool) -> None:
        """If it `rounds`, its readers get a result that its own type can hold."""
        op, result = node.op, node.outputs[0]
        is_stored = self._computed.isdisjoint(node.inputs)
        if isinstance(op, _TYPED) or (is_stored and (_moves(op) or isinstance(op, ops.Measure))):
            self._stored.update(zip(node.outputs, _copy(node, op, self.stored, np.dtype), strict=True))
            if result.dtype in self._dtypes and self._keeps_moving_wide(node):
                (self._wide[result],) = _copy(node, op, self.wide, self._widened)
            return
        if primitive(node) == "cast" and result.dtype in self._dtypes:
            x = self.wide(node.inputs[0])
            is_direct = x.dtype == np.float64  # by way of float32 it would be rounded twice
            made = [x if is_direct and rounds else _cast(x, self._widened(result.dtype), node)]
        else:
            version = self._unrounded if isinstance(op, ops.Map) and not rounds else self.wide
            made = _copy(node, self._widened_op(op), version, self._widened)
        for old, new in zip(node.outputs, made, strict=True):
            self._stored[old] = _cast(new, old.dtype, node)
            if old.dtype in self._dtypes:
                self._computed.add(old)
                self._wide[old] = self._rounded(new, old.dtype, node) if rounds else new

    def _rounded(self, x: Value, dtype: DType, node: Node) -> Value:
        """A move changes no digits, and an operator gives only integers that its type holds."""
        if _moves(node.op) or (isinstance(node.op, ops.Narrow) and kind_of(dtype) != "f"):
            return x
        return _cast(_cast(x, dtype, node), self._widened(dtype), node)

    @staticmethod
    def _keeps_moving_wide(node: Node) -> bool:
        """Whether to widen before this move, so that no cast parts it from the node that could absorb it."""
        return isinstance(node.op, ops.Alias | ops.Transpose | ops.Expand) and not node.inputs[0].is_constant

    def _widened_op(self, op: ops.Op) -> ops.Op:
        if not isinstance(op, ops.Map):
            return op
        return replace(op, steps=tuple(replace(step, dtype=self._widened(step.dtype)) for step in op.steps))


def _copy(
    node: Node, op: ops.Op, version: Callable[[Value], Value], retyped: Callable[[DType], DType]
) -> list[Value]:
    copy = Node(op, tuple(map(version, node.inputs)), node.sources)
    copy.outputs = tuple(
        Value(replace(value.type, dtype=retyped(value.dtype)), copy, value.name) for value in node.outputs
    )
    return list(copy.outputs)


def _cast(x: Value, dtype: DType, served: Node | None) -> Value:
    """The cast takes the sources of the node that it serves, and so follows its pins."""
    if x.dtype == dtype:
        return x
    if x.is_constant:
        return Value(converted(x.type, dtype))
    node = Node(ops.Map.single("cast", [x.dtype], dtype), (x,), served.sources if served else ())
    node.outputs = (Value(TensorType(dtype, x.type.dims), node, x.name),)
    return node.outputs[0]
