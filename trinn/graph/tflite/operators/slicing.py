"""Operators that cut pieces out of a tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from trinn.errors import ModelError
from trinn.graph import builder
from trinn.graph.dims import normalize_axes, normalize_axis
from trinn.graph.ir import Value, as_value, elementwise
from trinn.graph.tflite.operators.operands import (
    Size,
    entries,
    integer,
    non_negative,
    refuse_negative,
    reshaped,
    size_of,
    sizes_of,
    vector,
)
from trinn.graph.tflite.registry import lowers
from trinn.graph.types import INT64

_END = 2**62
"""Past the end of any axis."""


class _Cut(NamedTuple):
    """A slice of one axis, with a positive step."""

    axis: int
    start: Size
    end: Size
    step: int = 1


def _cut(x: Value, cuts: Sequence[_Cut]) -> Value:
    if not cuts:
        return x
    axes, starts, ends, steps = zip(*cuts, strict=True)
    return builder.slice_(x, vector(starts), vector(ends), axes, steps)


def reverse(x: Value, axes: Sequence[int]) -> Value:
    return builder.slice_(x, [-1] * len(axes), [-_END] * len(axes), axes, [-1] * len(axes)) if axes else x


def _if_minus_one(number: Value, then: Size, otherwise: Value) -> Value:
    return elementwise("where", elementwise("equal", number, -1), then, otherwise)


def _require_size(x: Value, axis: int, size: Size, problem: str) -> Value:
    """Slices clamp where TFLite fails. Unless the sizes are known now, a reshape checks each request's."""
    actual, (wanted,) = x.shape[axis], as_value(size, INT64).type.elements()
    if isinstance(actual, int) and isinstance(wanted, int) and actual != wanted:
        raise ModelError(f"{problem}: axis {axis} has {actual} element(s), not {wanted}")
    sizes = sizes_of(x)
    return x if actual == wanted else reshaped(x, [*sizes[:axis], size, *sizes[axis + 1 :]])


@lowers("REVERSE_V2")
def reverse_v2(x: Value, axes: Value) -> Value:
    return reverse(x, normalize_axes(axes.type.integers(), x.rank))


@lowers("SLICE")
def slice_(x: Value, begin: Value, size: Value) -> Value:
    """A size of -1 takes the rest of the axis."""
    starts = entries(non_negative(begin, "a start"), x.rank, "the starts")
    sizes = entries(size, x.rank, "the sizes")
    ends = [_if_minus_one(length, _END, start + length) for start, length in zip(starts, sizes, strict=True)]
    y = _cut(x, [_Cut(axis, starts[axis], ends[axis]) for axis in range(x.rank)])
    for axis, known in enumerate(size.type.elements()):
        if known != -1:
            length = (
                sizes[axis]
                if known is not None
                else _if_minus_one(sizes[axis], size_of(y, axis), sizes[axis])
            )
            y = _require_size(y, axis, length, "the slice does not fit")
    return y


@lowers("STRIDED_SLICE")
def strided_slice(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    """numpy's basic indexing. Bit `i` of each mask describes item `i` of the subscript.

    With `offset`, each end is counted from its start.
    """
    steps = strides.type.integers()
    starts, ends = entries(begin, len(steps), "the starts"), entries(end, len(steps), "the ends")
    x, axes = _match_subscript(x, len(steps), ellipsis_mask, new_axis_mask)
    cuts, backwards, shrunk = [], [], []
    for item, axis in axes.items():
        bit, start, stop, step = 1 << item, starts[item], ends[item], steps[item]
        if shrink_axis_mask & bit:
            start = as_value(0, INT64) if begin_mask & bit else start
            cuts.append(_Cut(axis, start, _if_minus_one(start, _END, start + 1)))
            shrunk.append(axis)
            continue
        if offset:
            start = elementwise("where", elementwise("less", start, 0), start + size_of(x, axis), start)
            stop = elementwise("where", elementwise("less", start + stop, 0), -_END, start + stop)
        if step < 0:
            # Reversed first, because Slice clamps the start of a backward slice otherwise than numpy.
            start, stop = -1 - start, -1 - stop
            backwards.append(axis)
        cuts.append(_Cut(axis, 0 if begin_mask & bit else start, _END if end_mask & bit else stop, abs(step)))
    y = _cut(reverse(x, backwards), cuts)
    return builder.squeeze(y, shrunk) if shrunk else y


def _match_subscript(
    x: Value, count: int, ellipsis_mask: int, new_axis_mask: int
) -> tuple[Value, dict[int, int]]:
    """x with its new axes added, and the axis of it that each remaining item of the subscript slices."""
    ellipses = [item for item in range(count) if ellipsis_mask >> item & 1]
    new = [item for item in range(count) if new_axis_mask >> item & 1 and item not in ellipses]
    sliced = [item for item in range(count) if item not in ellipses + new]
    if len(ellipses) > 1 or len(sliced) > x.rank:
        raise ModelError(f"{len(sliced)} slices and {len(ellipses)} ellipses cannot index {x.type}")
    skipped = x.rank - len(sliced) - 1
    axes = [item + skipped if ellipses and item > ellipses[0] else item for item in range(count)]
    x = builder.unsqueeze(x, [axes[item] for item in new]) if new else x
    return x, {item: axes[item] for item in sliced}


@lowers("SPLIT")
def split(axis: Value, x: Value, *, output_count: int) -> list[Value]:
    along = normalize_axis(integer(axis, "the axis"), x.rank)
    return _split(x, along, [size_of(x, along) / output_count] * output_count)


@lowers("SPLIT_V")
def split_v(x: Value, lengths: Value, axis: Value, *, output_count: int) -> list[Value]:
    """One length may be -1, and takes what the others leave."""
    along = normalize_axis(integer(axis, "the axis"), x.rank)
    parts = entries(lengths, output_count, "the lengths")
    rest = size_of(x, along) - sum(parts) - 1
    return _split(x, along, [_if_minus_one(part, rest, part) for part in parts])


@lowers("UNPACK")
def unpack(x: Value, *, output_count: int, axis: int = 0) -> list[Value]:
    axis = normalize_axis(axis, x.rank)
    return [builder.squeeze(part, [axis]) for part in _split(x, axis, [1] * output_count)]


def _split(x: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    refuse_negative(vector(lengths), "a length")
    bounds: list[Size] = [0, *itertools.accumulate(lengths)]
    x = _require_size(x, axis, bounds[-1], "the parts do not add up")
    return [_cut(x, [_Cut(axis, start, end)]) for start, end in itertools.pairwise(bounds)]
