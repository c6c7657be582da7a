"""Convolution, pooling and resizing."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Literal

import numpy as np

from trinn.errors import ModelError, UnsupportedError
from trinn.graph import builder, ops
from trinn.graph.ir import Value, apply, elementwise
from trinn.graph.ops.base import require_rank
from trinn.graph.ops.resize import Coordinates
from trinn.graph.tflite.operators.activations import activate
from trinn.graph.tflite.operators.operands import fixed_size
from trinn.graph.tflite.reader import Tensor
from trinn.graph.tflite.registry import lowers


def _widths(padding: str) -> builder.Widths:
    if padding not in ("SAME", "VALID"):
        raise UnsupportedError(f"the option padding={padding} is not supported")
    return "same_upper" if padding == "SAME" else 0


def _require_images(x: Value, weights: Value, rank: int = 4) -> None:
    require_rank(x.type, rank, "the input")
    require_rank(weights.type, rank, "the weights")


@lowers("CONV_2D")
def conv_2d(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    padding: str,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    fused_activation_function: str,
) -> Value:
    _require_images(x, weights)
    channels, depth = x.shape[3], weights.shape[3]
    groups = (
        max(channels // depth, 1) if isinstance(channels, int) and isinstance(depth, int) and depth else 1
    )
    strides, dilations = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor)
    y = builder.conv(
        x, weights, bias, strides=strides, dilations=dilations, padding=_widths(padding), groups=groups
    )
    return activate(y, fused_activation_function)


@lowers("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    padding: str,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    depth_multiplier: int,
    fused_activation_function: str,
) -> Value:
    """The shapes decide the multiplier where they can, since converters may leave the option unset."""
    _require_images(x, weights)
    groups = x.shape[3]
    if not isinstance(groups, int):
        groups = fixed_size(weights, 3, "the number of channels") // max(depth_multiplier, 1)
    weights = builder.transpose(weights, [3, 1, 2, 0])
    strides, dilations = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor)
    y = builder.conv(
        x, weights, bias, strides=strides, dilations=dilations, padding=_widths(padding), groups=groups
    )
    return activate(y, fused_activation_function)


@lowers("Convolution2DTransposeBias", custom=True)
def transpose_conv_with_bias(
    x: Value, weights: Value, bias: Value, *, output: Tensor, custom_options: bytes
) -> Value:
    """MediaPipe's operator. Its options are a C struct, and the output's size is the declared one."""
    if len(custom_options) < 12:
        raise ModelError(f"the custom options must have 12 bytes or more, got {len(custom_options)}")
    code, stride_w, stride_h = struct.unpack_from("<3i", custom_options)
    padding = {1: "SAME", 2: "VALID"}.get(code, f"#{code}")
    _require_images(x, weights)
    if len(output.shape) != 4:
        raise ModelError(f"the output must have rank 4, got {output.shape}")
    return _transpose_conv(x, weights, bias, output.shape[1:3], (stride_h, stride_w), padding)


def _transpose_conv(
    x: Value, weights: Value, bias: Value | None, sizes: Sequence[int], strides: Sequence[int], padding: str
) -> Value:
    """The gradient of the convolution that would take an image of `sizes` to x."""
    if min(strides) < 1:
        raise ModelError(f"strides must be positive, got {list(strides)}")
    widths = []
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True), start=1):
        kernel = fixed_size(weights, axis, "the window")
        before = max(kernel - 1 - (size - 1) % stride, 0) // 2 if _widths(padding) else 0
        uncropped = (fixed_size(x, axis, "the input's size") - 1) * stride + kernel
        widths.append((before, uncropped - before - size))
    return builder.conv_transpose(x, weights, bias, strides=strides, padding=widths)


def _lower_pool(kind: str, reduction: Literal["max", "average", "l2"]) -> None:
    @lowers(kind)
    def pool(
        x: Value,
        *,
        padding: str,
        stride_h: int,
        stride_w: int,
        filter_height: int,
        filter_width: int,
        fused_activation_function: str,
    ) -> Value:
        window, strides, widths = (filter_height, filter_width), (stride_h, stride_w), _widths(padding)
        if reduction == "l2":
            y = elementwise("sqrt", builder.pool(x * x, "average", window, strides=strides, padding=widths))
        else:
            y = builder.pool(x, reduction, window, strides=strides, padding=widths)
        return activate(y, fused_activation_function)


_lower_pool("MAX_POOL_2D", "max")
_lower_pool("AVERAGE_POOL_2D", "average")
_lower_pool("L2_POOL_2D", "l2")


@lowers("RESIZE_BILINEAR")
def resize_bilinear(
    x: Value, sizes: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Value:
    require_rank(x.type, 4, "the input")
    coordinates: Coordinates = (
        "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    )
    return apply(ops.Resize((1, 2), "linear", coordinates), x, builder.cast(sizes, np.int64))
