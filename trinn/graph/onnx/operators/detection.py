"""Pooling over regions of interest. All regions are sampled as finely as the largest one needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from trinn.errors import ModelError
from trinn.graph import builder
from trinn.graph.composites import checked_indices, round_half_away, where_less
from trinn.graph.ir import Value, constant, elementwise
from trinn.graph.onnx.operators.common import choice, in_floats, per_axis
from trinn.graph.onnx.operators.sampling import Tap, linear_taps, summed, weighted_pixels
from trinn.graph.onnx.registry import lowers
from trinn.graph.ops.base import require_rank
from trinn.graph.sizes import Size, along, positions, reshaped, scalar, size_as, size_of

# Samples have the axes [region, bin down, sample down, bin across, sample across], and then the channels.
_RANK = 5
_SAMPLE_AXES = (2, 4)


@lowers("RoiAlign", since=16)
@in_floats
def roi_align(
    x: Value,
    regions: Value,
    pictures: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """The maximum is that of the four weighted pixels round each sample, and not of their sum."""
    require_rank(x.type, 4, "the input")
    modes = {"half_pixel": 0.5, "output_half_pixel": 0}
    shift = choice("coordinate_transformation_mode", coordinate_transformation_mode, modes)
    left, top, right, bottom = _columns(regions * spatial_scale - shift, 4)
    taps, counts = [], []
    for axis, start, end, bins in [(2, top, bottom, output_height), (4, left, right, output_width)]:
        bin_size = (end - start if shift else builder.clip(end - start, 1, None)) / bins
        count = constant(sampling_ratio, x.dtype) if sampling_ratio > 0 else elementwise("ceil", bin_size)
        samples = _steps(sampling_ratio if sampling_ratio > 0 else _most(count), axis, x)
        counts.append(builder.clip(count, 1, None))
        # Spare samples repeat the last one, which leaves a maximum as it is.
        within = elementwise("min", samples, counts[-1] - 1) + 0.5
        place = start + _steps(bins, axis - 1, x) * bin_size + within * bin_size / counts[-1]
        is_used = elementwise("less", samples if mode == "avg" else 0, count)
        taps.append(_aligned_taps(place, size_as(size_of(x, 1 + axis // 2), x.dtype), is_used))
    pixels = weighted_pixels(x, _pictures(x, pictures), taps, zeros_outside=False)
    if choice("mode", mode, {"avg": True, "max": False}):
        sums = builder.reduce(summed(pixels), "sum", _SAMPLE_AXES)
        return builder.move_axis(sums, -1, 1) / builder.reshape(counts[0] * counts[1], [-1, 1, 1, 1])
    largest = functools.reduce(functools.partial(elementwise, "max"), pixels)
    return builder.move_axis(builder.reduce(largest, "max", _SAMPLE_AXES), -1, 1)


lowers("RoiAlign", since=10)(functools.partial(roi_align, coordinate_transformation_mode="output_half_pixel"))


def _aligned_taps(place: Value, size: Value, is_used: Value) -> list[Tap]:
    """A place up to one pixel outside the picture reads its edge, and one further out counts for nothing."""
    counts = elementwise("and", is_used, elementwise("equal", builder.clip(place, -1, size), place))
    taps = linear_taps(builder.clip(place, 0, size - 1))
    return [Tap(pixel, elementwise("where", counts, weight, 0)) for pixel, weight in taps]


@lowers("MaxRoiPool", since=1)
@in_floats
def max_roi_pool(
    x: Value, regions: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Value:
    """Each region starts with its picture's number. A bin that holds no pixel gives 0."""
    require_rank(x.type, 4, "the input")
    pictures, *corners = _columns(regions, 5)
    left, top, right, bottom = (round_half_away(corner * spatial_scale) for corner in corners)
    height, width = per_axis("pooled_shape", pooled_shape, 2, 1)
    taps, extents = [], []
    for axis, start, end, bins in [(2, top, bottom, height), (4, left, right, width)]:
        size, bin_size = (
            size_as(size_of(x, 1 + axis // 2), x.dtype),
            builder.clip(end - start + 1, 1, None) / bins,
        )
        steps = _steps(bins, axis - 1, x)
        first = builder.clip(elementwise("floor", steps * bin_size) + start, 0, size)
        stop = builder.clip(elementwise("ceil", (steps + 1) * bin_size) + start, 0, size)
        extents.append(stop - first)
        pixel = elementwise("min", first + _steps(_most(extents[-1]), axis, x), stop - 1)
        taps.append([Tap(pixel, constant(1, x.dtype))])
    (pixels,) = weighted_pixels(x, _pictures(x, builder.cast(pictures, int)), taps, zeros_outside=False)
    pixels = where_less(0, builder.unsqueeze(extents[0] * extents[1], [-1]), pixels, 0)
    return builder.move_axis(builder.reduce(pixels, "max", _SAMPLE_AXES), -1, 1)


def _columns(regions: Value, count: int) -> list[Value]:
    table = reshaped(regions, size_of(regions, 0), count)
    return [along(builder.gather(table, column, 1), 0, _RANK) for column in range(count)]


def _pictures(x: Value, numbers: Value) -> Value:
    return along(checked_indices(numbers, size_of(x, 0)), 0, _RANK)


def _steps(count: Size, axis: int, x: Value) -> Value:
    if isinstance(count, int) and count < 1:
        raise ModelError(f"the output's sizes must be positive, got {count}")
    return along(builder.cast(positions(count), x.dtype), axis, _RANK)


def _most(counts: Value) -> Value:
    finite = where_less(counts, math.inf, counts, 1)
    return scalar(builder.clip(builder.reduce(finite, "max", range(counts.rank)), 1, None))
