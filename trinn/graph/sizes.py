"""Arithmetic on sizes, with which one lowering serves static and dynamic shapes alike."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from numpy.typing import DTypeLike

from trinn.errors import ModelError
from trinn.graph import builder, ops
from trinn.graph.dims import normalize_axis
from trinn.graph.ir import Operand, Value, apply, as_value, constant
from trinn.graph.ops.base import require_rank
from trinn.graph.types import INT64

Size: TypeAlias = int | Value
"""A number if it is known at load, or else an int64 scalar. Divide one with `quotient`."""


def size_of(x: Value, axis: int) -> Size:
    if x.type.dims is not None and isinstance(dim := x.shape[normalize_axis(axis, x.rank)], int):
        return dim
    return builder.gather(builder.shape_of(x), axis)


def sizes_of(x: Value) -> list[Size]:
    return [size_of(x, axis) for axis in range(x.rank)]


def scalar(x: Value) -> Value:
    """The one element of `x`, as an int64."""
    return builder.reshape(builder.cast(x, INT64), [])


def size_from(x: Value) -> Size:
    """The one element of `x`, as a number if it is a constant."""
    return x.type.array.astype(INT64).item() if x.is_constant and x.type.array.size == 1 else scalar(x)


def size_as(size: Size, dtype: DTypeLike) -> Value:
    return builder.cast(as_value(size, INT64), dtype)


def entries(vector: Value) -> list[Size]:
    """The elements of a vector of integers, whose length must be known."""
    return [
        known if isinstance(known, int) else builder.cast(builder.gather(vector, position), INT64)
        for position, known in enumerate(vector.type.elements())
    ]


def as_vector(sizes: Iterable[Size]) -> Value:
    parts = [
        builder.unsqueeze(size, [0]) if isinstance(size, Value) else constant([size], INT64) for size in sizes
    ]
    return builder.concat(parts, 0) if parts else constant([], INT64)


def total(sizes: Sequence[Size]) -> Size:
    """The product of `sizes`."""
    return functools.reduce(operator.mul, sizes) if sizes else 1


def quotient(size: Size, divisor: int) -> Size:
    return size // divisor if isinstance(size, int) else size / divisor


def reshaped(x: Value, *sizes: Size) -> Value:
    return builder.reshape(x, as_vector(sizes))


def merge_from(x: Value, axis: int) -> Value:
    """`x` with `axis` and all later axes made one."""
    sizes = sizes_of(x)
    return x if axis == x.rank - 1 else reshaped(x, *sizes[:axis], total(sizes[axis:]))


def merge_leading(x: Value, count: int) -> Value:
    """`x` with its first `count` axes made one."""
    sizes = sizes_of(x)
    return reshaped(x, total(sizes[:count]), *sizes[count:])


def shaped_like(x: Value, other: Value) -> Value:
    return x if x.shape == other.shape else builder.reshape(x, builder.shape_of(other))


def along(vector: Value, axis: int, rank: int) -> Value:
    """`vector`, shaped to broadcast along `axis` of a tensor of `rank`."""
    trailing = range(vector.rank, rank - axis)
    return builder.unsqueeze(vector, trailing) if trailing else vector


def positions(size: Size) -> Value:
    """0, 1, 2 and so on, up to `size`."""
    return apply(ops.Range(), *(as_value(bound, INT64) for bound in (0, size, 1)))


def filled(element: Operand, like: Value, *sizes: Size) -> Value:
    """A tensor of `sizes` that repeats `element`, with the dtype of `like`."""
    return builder.expand(as_value(element, like.dtype), as_vector(sizes))


def require_size(x: Value, axis: int, size: Size, problem: str) -> Value:
    """`x`, if `axis` has this size. Where that is not known at load, a reshape checks each request."""
    if x.type.dims is None:
        return builder.reshape(x, builder.scatter(builder.shape_of(x), axis, size))
    axis = normalize_axis(axis, x.rank)
    actual = x.shape[axis]
    (wanted,) = as_value(size, INT64).type.elements()
    if actual == wanted:
        return x
    if isinstance(actual, int) and isinstance(wanted, int):
        raise ModelError(f"{problem}: axis {axis} has {actual} element(s), not {wanted}")
    sizes = sizes_of(x)
    sizes[axis] = size
    return reshaped(x, *sizes)


def block_image_sizes(x: Value, block_size: int) -> list[Size]:
    """The sizes of an image that is about to be cut into square blocks, or built from them."""
    require_rank(x.type, 4, "the input")
    if block_size < 1:
        raise ModelError(f"the block size must be positive, got {block_size}")
    return sizes_of(x)
