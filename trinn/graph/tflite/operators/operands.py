"""Arithmetic on sizes. They are int64 scalars in the graph, so one lowering serves static and dynamic
shapes: what is known at load folds to constants.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from trinn.errors import ModelError
from trinn.graph import builder, ops
from trinn.graph.dims import Shape, differ, nominal, show
from trinn.graph.ir import Value, apply, as_value, constant
from trinn.graph.types import INT64

Size: TypeAlias = int | Value


def integer(x: Value, what: str) -> int:
    """The only element of a constant."""
    elements = x.type.integers()
    if len(elements) != 1:
        raise ModelError(f"{what} must be one number, got {x.type}")
    return elements[0]


def entries(x: Value, count: int, what: str) -> list[Value]:
    """The elements of an integer tensor, which must have `count` of them."""
    if len(x.type.elements()) != count:
        raise ModelError(f"{what} must have {count} element(s), got {x.type}")
    flat = builder.reshape(builder.cast(x, INT64), [count])
    return [builder.gather(flat, position) for position in range(count)]


def vector(sizes: Sequence[Size]) -> Value:
    parts = [builder.reshape(as_value(size, INT64), [1]) for size in sizes]
    return builder.concat(parts, 0) if parts else constant([], INT64)


def size_of(x: Value, axis: int) -> Value:
    size = x.shape[axis]
    return constant(size, INT64) if isinstance(size, int) else builder.gather(builder.shape_of(x), axis)


def sizes_of(x: Value) -> list[Value]:
    return [size_of(x, axis) for axis in range(x.rank)]


def reshaped(x: Value, sizes: Sequence[Size]) -> Value:
    return builder.reshape(x, vector(sizes))


def positions(count: Size) -> Value:
    """0, 1, 2 and so on."""
    return apply(ops.Range(), *(as_value(size, INT64) for size in (0, count, 1)))


def require_shape(x: Value, shape: Shape, what: str) -> None:
    if x.rank != len(shape) or any(map(differ, x.shape, shape)):
        raise ModelError(f"{what} must be {show(shape)}, got {show(x.shape)}")


def refuse_negative(x: Value, what: str) -> None:
    """For constants, where a core op gives a negative number a meaning that TFLite does not."""
    if x.is_constant and (lowest := min(x.type.integers(), default=0)) < 0:
        raise ModelError(f"{what} cannot be negative, got {lowest}")


def non_negative(x: Value, what: str) -> Value:
    """A few integers as a vector. What only a request tells is checked as the shape of an empty tensor."""
    refuse_negative(x, what)
    flat = builder.reshape(builder.cast(x, INT64), [-1])
    if all(element is not None and nominal(element) >= 0 for element in flat.type.elements()):
        return flat
    empty = builder.expand(constant(False), builder.concat([flat, constant([0], INT64)], 0))
    return builder.slice_(builder.shape_of(empty), [0], [-1], [0])
