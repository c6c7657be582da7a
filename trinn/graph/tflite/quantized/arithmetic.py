"""Elementwise operators and sums of 8-bit tensors, in the fixed-point steps that LiteRT takes.

Each formula gets the operator and its inputs less their zero points, as int64, and gives the output less
its own. Where LiteRT works out a scale in float32, so does the formula.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from trinn.graph import builder
from trinn.graph.composites import where_less
from trinn.graph.dims import product
from trinn.graph.ir import Value, elementwise
from trinn.graph.tflite.operators.operands import distinct_axes
from trinn.graph.tflite.quantized.calls import Call, Method
from trinn.graph.tflite.quantized.numbers import FixedPoint, look_up, possible_values, rescale
from trinn.graph.tflite.registry import find_lowering
from trinn.graph.types import FLOAT32, INT32, INT64

_MOST_TABULATED = 256
"""The most elements in a sum whose every outcome is tabulated."""

_MOST_SUMMED = 1 << 16
"""The most 8-bit numbers whose sum float32 is certain to hold."""


def _tabulated(formula: Callable[..., Value], arity: int, activation: str | None = None) -> Method:
    def method(call: Call) -> list[Value] | None:
        if len(call.inputs) != arity or not call.has_eight_bits(*range(arity)):
            return None
        operands = [call.input(position) for position in range(arity)]

        def outcome(*levels: Value) -> Value:
            centred = (x - call.encoding(position).zero for position, x in enumerate(levels))
            with np.errstate(all="ignore"):
                result = formula(call, *centred)
            return call.output.saturate(result + call.output.zero, activation or call.activation)

        return [look_up(outcome, operands, [possible_values(x.dtype) for x in operands])]

    return method


def _float32_ratio(call: Call, factor: float = 1) -> np.float32:
    return np.float32(call.encoding(0).scale) * np.float32(factor) / np.float32(call.output.scale)


def _on_one_scale(call: Call, a: Value, b: Value, bits: int) -> tuple[Value, Value, np.float64]:
    """Both inputs with `bits` more precision, and the scale that they now share."""
    first, second = call.encoding(0).scale, call.encoding(1).scale
    common = np.float64(2 * max(first, second))
    return rescale(a * 2**bits, first / common), rescale(b * 2**bits, second / common), common / 2**bits


def _add(call: Call, a: Value, b: Value, *, primitive: str) -> Value:
    a, b, scale = _on_one_scale(call, a, b, 20)
    return rescale(elementwise(primitive, a, b), scale / call.output.scale)


def _squared_difference(call: Call, a: Value, b: Value) -> Value:
    a, b, scale = _on_one_scale(call, a, b, 7)
    return rescale((a - b) * (a - b), scale * scale / call.output.scale)


def _multiply(call: Call, a: Value, b: Value) -> Value:
    return rescale(a * b, _float32_ratio(call, call.encoding(1).scale))


def _relu(call: Call, x: Value) -> Value:
    return rescale(x, _float32_ratio(call))


def _requantize(call: Call, x: Value) -> Value:
    return rescale(x, np.float64(call.encoding(0).scale) / call.output.scale)


def _prelu(call: Call, x: Value, slope: Value) -> Value:
    return where_less(x, 0, _multiply(call, x, slope), _relu(call, x))


def _leaky_relu(call: Call, x: Value) -> Value:
    leaked = rescale(x, _float32_ratio(call, call.option("alpha")))
    return where_less(x, 0, leaked, _relu(call, x))


def _compare(call: Call) -> list[Value] | None:
    """LiteRT compares real values that are rounded to multiples of 1 / 256."""
    if len(call.inputs) != 2 or not call.has_eight_bits(0, 1, output=False):
        return None
    operands, encodings = [call.input(0), call.input(1)], [call.encoding(0), call.encoding(1)]

    def outcome(*levels: Value) -> Value:
        pairs = zip(levels, encodings, strict=True)
        return call.lower([rescale((x - encoding.zero) * 256, encoding.scale) for x, encoding in pairs])[0]

    return [look_up(outcome, operands, [possible_values(x.dtype) for x in operands])]


def _sum(call: Call) -> list[Value] | None:
    """SUM and MEAN, over a number of elements that is known at load."""
    x, axes = call.input(0), call.input(1)
    if not (call.has_eight_bits(0) and axes.is_constant):
        return None
    count = product(x.shape[axis] for axis in distinct_axes(axes, x))
    if not isinstance(count, int) or not 0 < count <= _MOST_SUMMED:
        return None
    with np.errstate(all="ignore"):
        scale = FixedPoint.of(np.float64(call.encoding(0).scale) / call.output.scale)
    scale = _divided(scale, count) if call.operator.kind == "MEAN" else scale

    def outcome(sums: Value) -> Value:
        return call.output.saturate(scale.rescale(sums - count * call.encoding(0).zero) + call.output.zero)

    summing = replace(call.operator, kind="SUM")
    (sums,) = find_lowering(summing)(summing, [builder.cast(x, FLOAT32), *call.inputs[1:]], call.state)
    if count > _MOST_TABULATED:
        return [outcome(builder.cast(sums, INT64))]
    return [look_up(outcome, [sums], [possible_values(x.dtype, count)])]


def _divided(scale: FixedPoint, count: int) -> FixedPoint:
    bits = min(count.bit_length() - 1, 31 + int(scale.shifts))
    return FixedPoint(np.array((int(scale.multipliers) << bits) // count, INT32), scale.shifts - bits)


METHODS: dict[str, Method] = {
    "ADD": _tabulated(partial(_add, primitive="add"), 2),
    "SUB": _tabulated(partial(_add, primitive="sub"), 2),
    "MUL": _tabulated(_multiply, 2),
    "SQUARED_DIFFERENCE": _tabulated(_squared_difference, 2),
    "PRELU": _tabulated(_prelu, 2),
    "LEAKY_RELU": _tabulated(_leaky_relu, 1),
    "QUANTIZE": _tabulated(_requantize, 1),
    **{kind: _tabulated(_relu, 1, kind) for kind in ("RELU", "RELU6", "RELU_N1_TO_1")},
    **dict.fromkeys(["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"], _compare),
    **dict.fromkeys(["MEAN", "SUM"], _sum),
}
