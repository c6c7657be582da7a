"""Resize, and Upsample before it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from trinn.errors import ModelError, UnsupportedError
from trinn.graph import builder, ops
from trinn.graph.dims import normalize_axes
from trinn.graph.ir import Value, apply, constant
from trinn.graph.onnx.operators.common import choice
from trinn.graph.onnx.registry import lowers
from trinn.graph.ops.resize import Coordinates, Interpolation, Rounding
from trinn.graph.types import FLOAT32, INT64

_MODES: dict[str, Interpolation] = {"nearest": "nearest", "linear": "linear", "cubic": "cubic"}
_COORDINATES: dict[str, Coordinates] = {
    "half_pixel": "half_pixel",
    "half_pixel_symmetric": "half_pixel_symmetric",
    "pytorch_half_pixel": "pytorch_half_pixel",
    "align_corners": "align_corners",
    "asymmetric": "asymmetric",
    "tf_half_pixel_for_nn": "pixel_centers",
}
_ROUNDINGS: dict[str, Rounding] = {
    "round_prefer_floor": "round_prefer_floor",
    "round_prefer_ceil": "round_prefer_ceil",
    "floor": "floor",
    "ceil": "ceil",
}


@lowers("Upsample", since=7)
def upsample_7(x: Value, *, scales: list[float], mode: str = "nearest") -> Value:
    return resize_10(x, constant(scales, FLOAT32), mode=mode)


@lowers("Upsample", since=9)
@lowers("Resize", since=10)
def resize_10(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    """The nearest position is the one below along axes that grow, and above along those that shrink."""
    op = ops.Resize(tuple(range(x.rank)), choice("mode", mode, _MODES), "asymmetric", "floor")
    if mode != "nearest":
        return _resize(op, x, scales)
    shrunk = _resize(replace(op, rounding="ceil"), x, builder.clip(scales, None, 1))
    return _resize(op, shrunk, builder.clip(scales, 1, None))


@lowers("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    """`roi` and `extrapolation_value` matter only to tf_crop_and_resize."""
    if coordinate_transformation_mode == "tf_crop_and_resize":
        raise UnsupportedError("tf_crop_and_resize is not supported")
    op = ops.Resize(
        normalize_axes(axes or range(x.rank), x.rank),
        choice("mode", mode, _MODES),
        choice("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES),
        choice("nearest_mode", nearest_mode, _ROUNDINGS),
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
    )
    targets = [target for target in (scales, sizes) if target is not None and target.type.dims != (0,)]
    if len(targets) != 1:
        raise ModelError("it needs either scales or sizes")
    if targets[0] is sizes and keep_aspect_ratio_policy != "stretch":
        return _resize(op, x, _common_scale(op, x, sizes, keep_aspect_ratio_policy))
    return _resize(op, x, targets[0])


def _resize(op: ops.Resize, x: Value, target: Value) -> Value:
    """`op` along only those of its axes that may change."""
    if x.dtype.kind != "f" and op.mode != "nearest":
        raise UnsupportedError(f"{op.mode} interpolation of {x.dtype} is not supported")
    op.infer([x.type, target.type])  # checks the axes that are about to be left out, too
    changing = [place for place, axis in enumerate(op.axes) if _may_change(x, axis, target, place)]
    if not changing:
        return x
    if len(changing) < len(op.axes):
        target = builder.gather(target, constant(changing, INT64))
    return apply(replace(op, axes=tuple(op.axes[place] for place in changing)), x, target)


def _may_change(x: Value, axis: int, target: Value, place: int) -> bool:
    if target.dtype.kind == "f":
        return not target.is_constant or bool(target.type.array[place] != 1)
    return not target.type.is_static or target.type.elements()[place] != x.shape[axis]


def _common_scale(op: ops.Resize, x: Value, sizes: Value, policy: str) -> Value:
    """The one scale for all axes that keeps the result within `sizes`, or makes it cover them."""
    pick = choice("keep_aspect_ratio_policy", policy, {"not_larger": min, "not_smaller": max})
    old = [dim for axis in op.axes if isinstance(dim := x.shape[axis], int)]
    if not sizes.is_constant or len(old) != len(op.axes):
        raise UnsupportedError("keeping the aspect ratio needs sizes that are known at load")
    scale = pick(Fraction(new, size) for new, size in zip(sizes.type.integers(), old, strict=True))
    if any(math.floor(scale * size + Fraction(1, 2)) != int(float(scale) * size) for size in old):
        raise UnsupportedError("keeping the aspect ratio is not supported where it rounds a size up")
    return constant([float(scale)] * len(old))
