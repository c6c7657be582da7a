"""Patterns, which describe the expression that gives a value.

They are written as arithmetic: `x * call("sigmoid", x)`, where `x = Capture("x")`. `a | b` is either.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from trinn.graph import ops
from trinn.graph.ir import Node, Value

Kind: TypeAlias = type[ops.Op] | str
"""A class of ops, or the name of the only primitive of a Map."""

_COMMUTATIVE = frozenset(["add", "mul", "max", "min", "equal"])


class Found(NamedTuple):
    """The values that a pattern has captured, and the nodes that it covers, from the root down."""

    values: dict[str, Value]
    nodes: tuple[Node, ...]


class Pattern:
    def matches(self, value: Value, found: Found) -> Iterator[Found]:
        """Each way in which `value` fits, given what is already `found`."""
        raise NotImplementedError

    def admits(self, value: Value) -> bool:
        """Whether the kind of op that gives `value` leaves a match possible."""
        return True

    def __add__(self, other: Pattern | float) -> Pattern:
        return call("add", self, other)

    def __sub__(self, other: Pattern | float) -> Pattern:
        return call("sub", self, other)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return call("mul", self, other)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return call("div", self, other)

    def __or__(self, other: Pattern) -> Pattern:
        return _Either(self, other)


@dataclass(frozen=True)
class Capture(Pattern):
    """Any value, or any that fits `inner`. One name is one value throughout a pattern."""

    name: str
    inner: Pattern | None = None

    def matches(self, value: Value, found: Found) -> Iterator[Found]:
        if found.values.get(self.name, value) is value:
            found = Found({**found.values, self.name: value}, found.nodes)
            yield from self.inner.matches(value, found) if self.inner else [found]


@dataclass(frozen=True)
class Constant(Pattern):
    def matches(self, value: Value, found: Found) -> Iterator[Found]:
        if value.is_constant:
            yield found


@dataclass(frozen=True)
class Scalar(Pattern):
    """A constant with one element. If `wanted` is given it is that, to within a relative `tolerance`."""

    wanted: float | None = None
    tolerance: float = 0

    def matches(self, value: Value, found: Found) -> Iterator[Found]:
        number = scalar(value)
        if number is None:
            return
        if self.wanted is None or math.isclose(number, self.wanted, rel_tol=self.tolerance):
            yield found


@dataclass(frozen=True)
class _Either(Pattern):
    first: Pattern
    second: Pattern

    def matches(self, value: Value, found: Found) -> Iterator[Found]:
        yield from self.first.matches(value, found)
        yield from self.second.matches(value, found)

    def admits(self, value: Value) -> bool:
        return self.first.admits(value) or self.second.admits(value)


@dataclass(frozen=True)
class _Application(Pattern):
    kind: Kind
    inputs: tuple[Pattern, ...]

    def matches(self, value: Value, found: Found) -> Iterator[Found]:
        if node := producer(value, self.kind):
            found = Found(found.values, (*found.nodes, node))
            yield from _match_all(self.inputs, node.inputs, found)
            if self.kind in _COMMUTATIVE:
                yield from _match_all(self.inputs, node.inputs[::-1], found)

    def admits(self, value: Value) -> bool:
        return producer(value, self.kind) is not None


def call(kind: Kind, *inputs: Pattern | float) -> Pattern:
    """The result of a node of this kind, whose first inputs fit `inputs`."""
    return _Application(kind, tuple(item if isinstance(item, Pattern) else Scalar(item) for item in inputs))


def _match_all(patterns: Sequence[Pattern], values: Sequence[Value], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for partial in patterns[0].matches(values[0], found):
        yield from _match_all(patterns[1:], values[1:], partial)


def producer(value: Value, kind: Kind) -> Node | None:
    """The node that gives `value`, if it is of this kind."""
    node = value.producer
    if node is None:
        return None
    fits = primitive(node) == kind if isinstance(kind, str) else isinstance(node.op, kind)
    return node if fits else None


def primitive(node: Node) -> str | None:
    """The name of the primitive, if the node applies just one, to its inputs in order."""
    if not isinstance(node.op, ops.Map) or len(node.op.steps) != len(node.inputs) + 1:
        return None
    steps = node.op.steps
    read = [steps[position].constant for position in steps[-1].arguments]
    return steps[-1].primitive if read == list(range(len(node.inputs))) else None


def scalar(value: Value) -> float | None:
    """The element of a constant that has only one."""
    return value.type.array.item() if value.is_constant and value.type.nominal_count == 1 else None
