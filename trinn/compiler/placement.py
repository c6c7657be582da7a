"""Which backends may run each node: the preference list, pins and fall-backs."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from trinn.backends.interface import Backend, answer_of
from trinn.errors import UnsupportedError
from trinn.graph import ops
from trinn.graph.builder import matmul, placeholder
from trinn.graph.ir import Node, model_of
from trinn.graph.narrow import FLOAT16

SHOWN_REFUSALS = 5

Precision: TypeAlias = Literal["float32", "float16"]


class Placement(NamedTuple):
    backend: Backend
    reason: str


@dataclass(frozen=True)
class Preferences:
    """Where a user wants nodes to run. `pins` maps an operator's type or name, or a model, to a backend."""

    backends: Sequence[Backend]
    pins: Mapping[str, Backend] = field(default_factory=dict)
    fallback: bool = True
    precision: Precision = "float32"

    @property
    def computes_float16(self) -> bool:
        """Whether the preferred backend has float16 kernels, to judge by a product."""
        square = placeholder("square", FLOAT16, [64, 64])
        product = matmul(square, square).producer
        assert product is not None
        return answer_of(self.backends[0], product) is True

    @property
    def every_backend(self) -> list[Backend]:
        """The backends that a node may go to, by preference or by a pin."""
        return list(dict.fromkeys([*self.backends, *self.pins.values()]))

    @contextmanager
    def preparing(self, checkpoint: Callable[[], None]) -> Iterator[None]:
        """Enter the `Backend.preparing` block of each."""
        with ExitStack() as stack:
            for backend in self.every_backend:
                stack.enter_context(backend.preparing(checkpoint))
            yield

    def candidates(self, nodes: Sequence[Node]) -> dict[Node, list[Placement]]:
        """Every place that each node may go to, best first. One error tells of all that have none."""
        found: dict[Node, list[Placement]] = {}
        refusals = []
        for node in nodes:
            try:
                found[node] = self.places(node)
            except UnsupportedError as refusal:
                refusals.append(str(refusal))
        if len(refusals) > SHOWN_REFUSALS:
            refusals[SHOWN_REFUSALS:] = [f"And {len(refusals) - SHOWN_REFUSALS} more"]
        if refusals:
            raise UnsupportedError(". ".join(refusals))
        return found

    def places(self, node: Node) -> list[Placement]:
        if pins := self.pins_of(node):
            return [_pinned(node, pins)]
        places: list[Placement] = []
        refusals: list[str] = []
        for backend in self.backends if self.fallback else self.backends[:1]:
            if (answer := answer_of(backend, node)) is True:
                places.append(Placement(backend, "; ".join(refusals) or "preferred"))
            else:
                refusals.append(f"not {backend.id}: {answer or 'unsupported'}")
        if not places:
            raise UnsupportedError(f"{node}: {'; '.join(refusals)}, and there may be no fall-back")
        return places

    def may_fuse(self, anchor: Node, fused: Node) -> bool:
        """Whether an epilogue may join its anchor: not if the two would then run on another backend.

        Nor if float16 is wanted, and further operands would be rounded only because they follow a norm.
        """
        follows = anchor.op.precision in (ops.Precision.FOLLOWS, ops.Precision.RESCALES)
        may_be_halved = self.precision == "float16" and follows
        if may_be_halved and len(fused.inputs) > len(anchor.inputs):
            return False
        try:
            return self.places(fused)[0].backend is self.places(anchor)[0].backend
        except UnsupportedError:
            return False

    def fallback_of(self, node: Node) -> float:
        """Give the position in `every_backend` of the one that takes `node`, or infinity if none does."""
        try:
            return self.every_backend.index(self.places(node)[0].backend)
        except UnsupportedError:
            return math.inf

    def pins_of(self, node: Node) -> dict[str, Backend]:
        """The pins of all a node's sources. Names override types, which override the pin of its model."""
        names = [source.name for source in node.sources if source.name in self.pins]
        types = [source.operator for source in node.sources if source.operator in self.pins]
        models = [model for model in [model_of(node)] if model and model in self.pins]
        return {key: self.pins[key] for key in names or types or models}

    def refuse_idle_pins(self, nodes: Iterable[Node]) -> None:
        known = {key for node in nodes for key in _keys(node)} if self.pins else set()
        for key in self.pins:
            if key not in known:
                near = difflib.get_close_matches(key, known, 1)
                hint = f'; did you mean "{near[0]}"?' if near else ""
                raise UnsupportedError(f'the pin "{key}" is no type or name of an operator that runs{hint}')


def _keys(node: Node) -> Iterator[str]:
    """What may pin the node."""
    yield from filter(None, [model_of(node)])
    for source in node.sources:
        yield from source


def _pinned(node: Node, pins: Mapping[str, Backend]) -> Placement:
    if len(set(pins.values())) > 1:
        listed = " and ".join(f'"{key}" to {backend.id}' for key, backend in pins.items())
        raise UnsupportedError(f"{node}: the pins of {listed} meet in one operation, {node.op.name}")
    key, backend = next(iter(pins.items()))
    if (answer := answer_of(backend, node)) is not True:
        raise UnsupportedError(f'{node}: the pin of "{key}" to {backend.id} cannot be met: {answer}')
    return Placement(backend, f'pinned by "{key}"')
