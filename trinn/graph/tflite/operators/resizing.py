"""Resizing images."""

from __future__ import annotations

import numpy as np

from trinn.errors import ModelError, UnsupportedError
from trinn.graph import builder, ops
from trinn.graph.ir import Value, apply
from trinn.graph.ops.base import require_rank
from trinn.graph.ops.resize import Coordinates
from trinn.graph.tflite.operators.operands import entries, vector
from trinn.graph.tflite.registry import lowers
from trinn.graph.types import Array

_SPATIAL_AXES = (1, 2)
_LONGEST_SIDE = 1 << 20
"""The longest axis for which a table of positions is worked out at load."""


@lowers("RESIZE_BILINEAR")
def resize_bilinear(
    x: Value, sizes: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Value:
    if align_corners and half_pixel_centers:
        raise ModelError("align_corners and half_pixel_centers cannot both be set")
    if x.dtype.kind != "f":
        raise UnsupportedError(f"an input of {x.dtype} is not supported")
    coordinates: Coordinates = "half_pixel" if half_pixel_centers else "asymmetric"
    op = ops.Resize(_SPATIAL_AXES, "linear", "align_corners" if align_corners else coordinates)
    return _resize(op, x, sizes)


@lowers("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest_neighbor(
    x: Value, sizes: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Value:
    if align_corners and half_pixel_centers:
        raise UnsupportedError("align_corners together with half_pixel_centers is not supported")
    if align_corners:
        op = ops.Resize(_SPATIAL_AXES, "nearest", "align_corners", "round_prefer_ceil")
    else:
        coordinates: Coordinates = "pixel_centers" if half_pixel_centers else "asymmetric"
        op = ops.Resize(_SPATIAL_AXES, "nearest", coordinates, "floor")
    y = _resize(op, x, sizes)
    if not (sizes.is_constant and _has_known_sides(x) and _has_known_sides(y)):
        return y
    # Resize places each pixel exactly. LiteRT uses float32, which at some sizes tips a tie the other way.
    rows, columns = (_nearest_in_float32(op, x.type.sizes[axis], y.type.sizes[axis]) for axis in op.axes)
    exact = [taps.indices[:, 0] for taps in op.taps([x.type, sizes.type])]
    if all(map(np.array_equal, (rows, columns), exact)):
        return y
    return builder.gather(builder.gather(x, rows, axis=1), columns, axis=2)


def _has_known_sides(image: Value) -> bool:
    return all(isinstance(side, int) and 0 < side <= _LONGEST_SIDE for side in image.shape[1:3])


def _nearest_in_float32(op: ops.Resize, size: int, output: int) -> Array:
    ends = int(op.coordinates == "align_corners" and output > 1)
    scale = np.float32(size - ends) / np.float32(output - ends)
    offset = 0.5 if op.coordinates == "pixel_centers" else 0
    centres = (np.arange(output, dtype=np.float32) + offset) * scale
    nearest = np.floor(centres.astype(np.float64) + (0 if op.rounding == "floor" else 0.5))
    return np.minimum(nearest.astype(np.int64), size - 1)


def _resize(op: ops.Resize, x: Value, sizes: Value) -> Value:
    require_rank(x.type, 4, "the input")
    return apply(op, x, vector(entries(sizes, 2, "the new size")))
