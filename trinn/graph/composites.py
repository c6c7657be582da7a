"""Operations that both formats have, and that take several core ops."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from trinn.errors import ModelError
from trinn.graph import builder
from trinn.graph.dims import normalize_axis
from trinn.graph.ir import Operand, Value, as_value, elementwise
from trinn.graph.ops.base import require_rank
from trinn.graph.sizes import (
    Size,
    along,
    as_vector,
    merge_leading,
    positions,
    quotient,
    require_size,
    reshaped,
    size_of,
    sizes_of,
    total,
)
from trinn.graph.types import FLOAT32, INT64

_MOST_TILING_AXES = 8
"""GPU kernels walk no more, so a Tile that would need more goes in steps."""


def stacked(parts: Sequence[Value], axis: int) -> Value:
    return builder.concat([builder.unsqueeze(part, [axis]) for part in parts], axis)


def where_less(a: Operand, b: Operand, if_less: Operand, otherwise: Operand) -> Value:
    return elementwise("where", elementwise("less", a, b), if_less, otherwise)


def not_equal(a: Operand, b: Operand) -> Value:
    return elementwise("not", elementwise("equal", a, b))


def round_half_away(x: Value) -> Value:
    """The nearest whole number, with halves away from zero."""
    # Adding 0.5 itself would carry this very number up to 1.
    just_under_a_half = np.nextafter(np.array(0.5, x.dtype), np.array(0, x.dtype))
    magnitude = elementwise("floor", elementwise("abs", x) + just_under_a_half)
    return elementwise("where", elementwise("less", x, 0), -magnitude, magnitude)


def cut(x: Value, axis: int, start: Size, end: Size) -> Value:
    """A slice of one axis."""
    return builder.slice_(x, as_vector([start]), as_vector([end]), [axis])


def split_into(x: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    """Slices would clamp, but this fails unless the lengths add up to the size of the axis."""
    for length in lengths:
        if isinstance(length, int) and length < 0:
            raise ModelError(f"a length cannot be negative, got {length}")
    bounds: list[Size] = [0, *itertools.accumulate(lengths)]
    x = require_size(x, axis, bounds[-1], "the parts do not add up")
    return [cut(x, axis, start, end) for start, end in itertools.pairwise(bounds)]


def split_evenly(x: Value, axis: int, count: int) -> list[Value]:
    return split_into(x, axis, [quotient(size_of(x, axis), count)] * count)


def tiled(x: Value, counts: Sequence[Size]) -> Value:
    """numpy's `tile`, with a count for each axis. Each axis that repeats gets a new one before it."""
    repeating = [axis for axis, count in enumerate(counts) if count != 1]
    if not repeating:
        return x
    if len(repeating) > 1 and len(counts) + len(repeating) > _MOST_TILING_AXES:
        last = repeating[-1]
        x = tiled(x, [*counts[:last], *[1] * (len(counts) - last)])
        return tiled(x, [*[1] * last, *counts[last:]])
    new_axes = [axis + earlier for earlier, axis in enumerate(repeating)]
    spread = builder.unsqueeze(x, new_axes)
    copies: list[Size] = [1] * spread.rank
    for axis, new_axis in zip(repeating, new_axes, strict=True):
        copies[new_axis] = counts[axis]
    sizes = (count * size for count, size in zip(counts, sizes_of(x), strict=True))
    return reshaped(builder.expand(spread, as_vector(copies)), *sizes)


def checked_indices(indices: Value, size: Size) -> Value:
    """The indices as int64, counted from the start. Looking them up refuses any that is out of range."""
    return builder.gather(positions(size), indices)


def checked_below(numbers: Value, limit: Size) -> Value:
    """`numbers`, by way of a lookup that fails the request if one is negative or reaches `limit`."""
    return checked_indices(where_less(numbers, 0, limit, numbers), limit)


def flat_indices(x: Value, coordinates: Sequence[Value]) -> tuple[Value, Value]:
    """x with the axes that have coordinates made one, and the indices along that. Nothing is checked."""
    flat = coordinates[0]
    for axis in range(1, len(coordinates)):
        flat = flat * size_of(x, axis) + coordinates[axis]
    return merge_leading(x, len(coordinates)), flat


def nonzero_coordinates(x: Value) -> list[Value]:
    """For each axis, the positions along it of the elements that are not zero."""
    flat, sizes = builder.nonzero(x), sizes_of(x)
    return [elementwise("mod", flat / total(sizes[axis + 1 :]), size) for axis, size in enumerate(sizes)]


def repeated_heads(x: Value, q: Value, axis: int = 1) -> Value:
    """Repeat each head of keys or values, along `axis`, for the heads of the queries that share it."""
    if x.shape[axis] == q.shape[axis]:
        return x
    sizes, heads = sizes_of(x), size_of(q, axis)
    repeats, rest = as_value(heads, INT64) / sizes[axis], sizes[axis + 1 :]
    repeated = builder.expand(builder.unsqueeze(x, [axis + 1]), as_vector([repeats, *[1] * len(rest)]))
    return reshaped(repeated, *sizes[:axis], heads, *rest)


def is_hot(indices: Value, depth: Size, axis: int) -> Value:
    """One-hot flags along a new axis of `depth`. An index that is out of range, or negative, sets none."""
    axis = normalize_axis(axis, indices.rank + 1)
    classes = along(positions(depth), axis, indices.rank + 1)
    return elementwise("equal", builder.unsqueeze(builder.cast(indices, INT64), [axis]), classes)


def draw_classes(logits: Value, count: Size, dtype: DTypeLike, seed: int | None) -> Value:
    """Each sample is the first class at which the running total of the chances passes a uniform draw."""
    require_rank(logits.type, 2, "the logits")
    totals = builder.cumulative(builder.softmax(builder.cast(logits, FLOAT32)), "sum", 1)
    fractions = builder.unsqueeze(totals / builder.gather(totals, [-1], 1), [1])
    draws = builder.random("uniform", as_vector([size_of(logits, 0), count, 1]), FLOAT32, seed=seed)
    passed = builder.cast(elementwise("less_equal", fractions, draws), INT64)
    return builder.cast(builder.reduce(passed, "sum", [2]), dtype)
