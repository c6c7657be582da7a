"""Convolutions and matrix products of 8-bit tensors."""

from __future__ import annotations

import numpy as np

from trinn.errors import ModelError, UnsupportedError
from trinn.graph import builder, ops
from trinn.graph.ir import Value, apply, constant
from trinn.graph.quantization import integer_product
from trinn.graph.tflite.quantized.calls import Call
from trinn.graph.tflite.quantized.numbers import FixedPoint
from trinn.graph.types import FLOAT32, INT32, INT64, Array

_CHANNEL_AXES = {"DEPTHWISE_CONV_2D": 3, "BATCH_MATMUL": None}
"""The axis along which weights may have a scale for each channel, where that is not the first."""


def product(call: Call) -> list[Value] | None:
    """The float lowering arranges the operands and chooses the op, and an integer product takes its place."""
    x, weights = call.input(0), call.input(1)
    if not call.has_eight_bits(0, 1) or x.dtype != weights.dtype:
        return None
    stand_in = builder.placeholder(x.name, x.dtype, x.type.sizes) if x.is_constant else x
    node = call.lower_without_activation([stand_in, weights]).producer
    if node is None or not isinstance(node.op, ops.Conv | ops.MatMul):
        return None
    output = call.output
    rounding: ops.Rounding = "once" if call.operator.kind == "FULLY_CONNECTED" else "twice"
    requantization = ops.Requantization(output.dtype, output.zero, *output.limits(call.activation), rounding)
    op = ops.IntegerProduct(node.op, requantization)
    zeros = constant(call.encoding(0).zero, x.dtype), constant(call.encoding(1).zeros)
    scales = map(constant, FixedPoint.of(_scales(call, 0)))
    left = _replayed(node.inputs[0], stand_in, x)
    return [integer_product(op, left, node.inputs[1], zeros, _bias(call, 2), *scales)]


def _replayed(result: Value, stand_in: Value, x: Value) -> Value:
    """What has been done to a stand-in, which keeps a product of constants from folding, done to `x`."""
    if result is stand_in or result.producer is None:
        return x
    first, *others = result.producer.inputs
    return result if stand_in is x else apply(result.producer.op, _replayed(first, stand_in, x), *others)


def transposed_convolution(call: Call) -> list[Value] | None:
    """The sums are taken in floats, which hold them exactly up to 2**24."""
    if not call.has_eight_bits(1, 2):
        return None
    weights, x = (builder.cast(call.input(n), FLOAT32) - call.encoding(n).zeros for n in (1, 2))
    sums = builder.cast(call.lower_without_activation([call.input(0), weights, x]), INT64)
    if bias := _bias(call, 3):
        sums += builder.cast(bias, INT64)
    rescaled = FixedPoint.of(_scales(call, 2)).rescale(sums)
    return [call.output.saturate(rescaled + call.output.zero, call.activation)]


def _bias(call: Call, position: int) -> Value | None:
    bias = call.inputs[position] if position < len(call.inputs) else None
    if len(call.inputs) > position + 1:
        raise ModelError(f"it takes at most {position + 1} input(s), got {len(call.inputs)}")
    if bias is not None and bias.dtype != INT32:
        raise UnsupportedError(f"a bias of {bias.dtype} is not supported")
    return bias


def _scales(call: Call, position: int) -> Array:
    """From a sum to a step of the output, for each channel. The input is at `position`."""
    weights, kind = call.tensor(1).quantization, call.operator.kind
    if weights and weights.axis not in (None, _CHANNEL_AXES.get(kind, 0)):
        raise UnsupportedError(f"weights with scales along axis {weights.axis} are not supported")
    # LiteRT's older kernels multiply the scales as float32.
    in_float32 = kind == "BATCH_MATMUL" or (call.output.dtype == np.uint8 and kind != "FULLY_CONNECTED")
    scales: Array = call.encoding(1).scales.ravel().astype(FLOAT32 if in_float32 else np.float64)
    with np.errstate(all="ignore"):
        return (scales * call.encoding(position).scale).astype(np.float64) / call.output.scale
