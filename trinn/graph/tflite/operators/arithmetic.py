"""Elementwise arithmetic, comparisons, logic and conversions."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from trinn.errors import ModelError
from trinn.graph import builder
from trinn.graph.composites import not_equal
from trinn.graph.ir import Value, constant, elementwise
from trinn.graph.tflite.operators.activations import activate, has_sign_bit
from trinn.graph.tflite.records import Tensor
from trinn.graph.tflite.registry import lowers


def _lower_unary(kind: str, primitive: str) -> None:
    @lowers(kind)
    def unary(x: Value) -> Value:
        return elementwise(primitive, x)


def _lower_binary(kind: str, primitive: str) -> None:
    @lowers(kind)
    def binary(a: Value, b: Value, *, fused_activation_function: str = "NONE") -> Value:
        return activate(elementwise(primitive, a, b), fused_activation_function)


_UNARY = {
    "ABS": "abs",
    "CEIL": "ceil",
    "COS": "cos",
    "EXP": "exp",
    "FLOOR": "floor",
    "LOG": "log",
    "LOGICAL_NOT": "not",
    "NEG": "neg",
    "ROUND": "round",
    "SIN": "sin",
    "SQRT": "sqrt",
}
_BINARY = {
    "ADD": "add",
    "BITWISE_XOR": "xor",
    "DIV": "div",
    "EQUAL": "equal",
    "FLOOR_MOD": "mod",
    "LESS": "less",
    "LESS_EQUAL": "less_equal",
    "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
    "MAXIMUM": "max",
    "MINIMUM": "min",
    "MUL": "mul",
    "POW": "pow",
    "STABLEHLO_ADD": "add",
    "STABLEHLO_AND": "and",
    "STABLEHLO_MAXIMUM": "max",
    "STABLEHLO_MINIMUM": "min",
    "STABLEHLO_MULTIPLY": "mul",
    "SUB": "sub",
}
for _kind, _primitive in _UNARY.items():
    _lower_unary(_kind, _primitive)
for _kind, _primitive in _BINARY.items():
    _lower_binary(_kind, _primitive)


@lowers("ADD_N")
def add_n(first: Value, *others: Value) -> Value:
    return functools.reduce(Value.__add__, others, first)


@lowers("SQUARE")
def square(x: Value) -> Value:
    return x * x


@lowers("SQUARED_DIFFERENCE")
def squared_difference(a: Value, b: Value) -> Value:
    return square(a - b)


@lowers("RSQRT")
def rsqrt(x: Value) -> Value:
    return 1 / elementwise("sqrt", x)


@lowers("FLOOR_DIV")
def floor_div(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return elementwise("floor", a / b)
    # Division rounds towards zero, which is one too high just where the two remainders differ.
    return a / b - builder.cast(not_equal(elementwise("rem", a, b), elementwise("mod", a, b)), a.dtype)


@lowers("ATAN2")
def atan2(y: Value, x: Value) -> Value:
    rise, run = elementwise("abs", y), elementwise("abs", x)
    # Two zeros, or two infinities, have no ratio.
    slope = elementwise("where", elementwise("equal", rise, run), sign(rise), rise / run)
    angle = elementwise("atan", slope)
    angle = elementwise("where", has_sign_bit(x), np.pi - angle, angle)
    return elementwise("where", has_sign_bit(y), -angle, angle)


@lowers("SIGN")
def sign(x: Value) -> Value:
    is_positive, is_negative = elementwise("less", 0, x), elementwise("less", x, 0)
    return builder.cast(is_positive, x.dtype) - builder.cast(is_negative, x.dtype)


@lowers("GREATER")
def greater(a: Value, b: Value) -> Value:
    return elementwise("less", b, a)


@lowers("GREATER_EQUAL")
def greater_equal(a: Value, b: Value) -> Value:
    return elementwise("less_equal", b, a)


@lowers("NOT_EQUAL")
def not_equal_(a: Value, b: Value) -> Value:
    return not_equal(a, b)


@lowers("SELECT")
def select(condition: Value, if_true: Value, if_false: Value) -> Value:
    """Unlike SELECT_V2, it matches a vector of conditions with the first axis."""
    if condition.rank == 1 and if_true.rank > 1:
        condition = builder.unsqueeze(condition, range(1, if_true.rank))
    return select_v2(condition, if_true, if_false)


@lowers("SELECT_V2")
def select_v2(condition: Value, if_true: Value, if_false: Value) -> Value:
    return elementwise("where", condition, if_true, if_false)


@lowers("BUCKETIZE")
def bucketize(x: Value, *, boundaries: Sequence[float]) -> Value:
    wide = x if x.dtype == np.float32 else builder.cast(x, np.float64)
    is_below = elementwise("less", builder.unsqueeze(wide, [-1]), boundaries)
    return len(boundaries) - builder.reduce(builder.cast(is_below, np.int32), "sum", [-1])


@lowers("FAKE_QUANT")
def fake_quant(x: Value, *, min: float, max: float, num_bits: int) -> Value:
    """Round to one of `2 ** num_bits` levels, in a range that is shifted to make 0 one of them."""
    if not (min < max and 1 <= num_bits <= 24):
        raise ModelError(f"cannot have {num_bits} bits from {min} to {max}")
    top = (1 << num_bits) - 1
    scale = constant(max - min, x.dtype) / top
    zero = builder.clip(elementwise("floor", -min / scale + 0.5), 0, top)
    low, high = -zero * scale, (top - zero) * scale
    return elementwise("floor", (builder.clip(x, low, high) - low) / scale + 0.5) * scale + low


@lowers("CAST")
def cast(x: Value, *, output: Tensor) -> Value:
    return builder.cast(x, output.dtype)


@lowers("DENSIFY")
def densify(x: Value) -> Value:
    """Every sparse constant is made dense as it is read."""
    return x


@lowers("DEQUANTIZE")
def dequantize(x: Value) -> Value:
    if x.dtype != np.float16:
        raise ModelError(f"the input must be float16 or quantised, got {x.type}")
    return builder.cast(x, np.float32)
