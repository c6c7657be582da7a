"""Operators that cut pieces out of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trinn.errors import ModelError
from trinn.graph import builder
from trinn.graph.composites import split_evenly, split_into, where_less
from trinn.graph.dims import normalize_axes, normalize_axis
from trinn.graph.ir import Value, elementwise
from trinn.graph.sizes import Size, as_vector, require_size, size_of
from trinn.graph.tflite.operators.operands import counted_entries, integer, non_negative
from trinn.graph.tflite.registry import lowers

_END = 2**62
"""Past the end of any axis."""


class _Cut(NamedTuple):
    """A slice of one axis, with a positive step."""

    axis: int
    start: Size
    end: Size
    step: int = 1


def _sliced(x: Value, cuts: Sequence[_Cut]) -> Value:
    if not cuts:
        return x
    axes, starts, ends, steps = zip(*cuts, strict=True)
    return builder.slice_(x, as_vector(starts), as_vector(ends), axes, steps)


def _if_minus_one(number: Size, then: Size, otherwise: Size) -> Size:
    if isinstance(number, int):
        return then if number == -1 else otherwise
    return elementwise("where", elementwise("equal", number, -1), then, otherwise)


@lowers("REVERSE_V2")
def reverse_v2(x: Value, axes: Value) -> Value:
    return builder.flip(x, normalize_axes(axes.type.integers(), x.rank))


@lowers("SLICE")
def slice_(x: Value, begin: Value, size: Value) -> Value:
    """A size of -1 takes the rest of the axis. Any other must fit, where a slice would clamp it."""
    starts = counted_entries(non_negative(begin, "a start"), x.rank, "the starts")
    sizes = counted_entries(size, x.rank, "the sizes")
    ends = [_if_minus_one(length, _END, start + length) for start, length in zip(starts, sizes, strict=True)]
    y = _sliced(x, [_Cut(axis, starts[axis], ends[axis]) for axis in range(x.rank)])
    for axis, known in enumerate(size.type.elements()):
        if known != -1:
            length = sizes[axis]
            if known is None:
                length = _if_minus_one(length, size_of(y, axis), length)
            y = require_size(y, axis, length, "the slice does not fit")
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
    starts = counted_entries(begin, len(steps), "the starts")
    ends = counted_entries(end, len(steps), "the ends")
    x, axes = _match_subscript(x, len(steps), ellipsis_mask, new_axis_mask)
    cuts, backwards, shrunk = [], [], []
    for item, axis in axes.items():
        bit, start, stop, step = 1 << item, starts[item], ends[item], steps[item]
        if shrink_axis_mask & bit:
            start = 0 if begin_mask & bit else start
            cuts.append(_Cut(axis, start, _if_minus_one(start, _END, start + 1)))
            shrunk.append(axis)
            continue
        if offset:
            start = where_less(start, 0, start + size_of(x, axis), start)
            stop = where_less(start + stop, 0, -_END, start + stop)
        if step < 0:
            # Reversed first, because Slice clamps the start of a backward slice otherwise than numpy.
            start, stop = -1 - start, -1 - stop
            backwards.append(axis)
        cuts.append(_Cut(axis, 0 if begin_mask & bit else start, _END if end_mask & bit else stop, abs(step)))
    y = _sliced(builder.flip(x, backwards), cuts)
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
    chosen = normalize_axis(integer(axis, "the axis"), x.rank)
    return split_evenly(x, chosen, output_count)


@lowers("SPLIT_V")
def split_v(x: Value, lengths: Value, axis: Value, *, output_count: int) -> list[Value]:
    """One length may be -1, and takes what the others leave."""
    chosen = normalize_axis(integer(axis, "the axis"), x.rank)
    parts = counted_entries(lengths, output_count, "the lengths")
    rest = size_of(x, chosen) - sum(parts) - 1
    return split_into(x, chosen, [_if_minus_one(part, rest, part) for part in parts])


@lowers("UNPACK")
def unpack(x: Value, *, output_count: int, axis: int = 0) -> list[Value]:
    axis = normalize_axis(axis, x.rank)
    return [builder.squeeze(part, [axis]) for part in split_into(x, axis, [1] * output_count)]
