"""Operators on the bits of numbers."""

from __future__ import annotations

import numpy as np

from trinn.errors import ModelError
from trinn.graph import builder
from trinn.graph.dims import differ
from trinn.graph.ir import Value, constant, elementwise
from trinn.graph.tflite.operators.arithmetic import floor_div
from trinn.graph.tflite.records import Tensor
from trinn.graph.tflite.registry import lowers
from trinn.graph.types import INT64, DType


@lowers("RIGHT_SHIFT")
def right_shift(x: Value, shift: Value) -> Value:
    return builder.cast(floor_div(builder.cast(x, INT64), _power_of_two(shift, x)), x.dtype)


@lowers("STABLEHLO_SHIFT_LEFT")
def shift_left(x: Value, shift: Value) -> Value:
    return builder.cast(builder.cast(x, INT64) * _power_of_two(shift, x), x.dtype)


def _power_of_two(shift: Value, x: Value) -> Value:
    if x.dtype.kind not in "iu" or x.dtype.itemsize > 4:
        raise ModelError(f"only integers of up to 32 bits can be shifted, got {x.dtype}")
    return elementwise("pow", 2, builder.clip(builder.cast(shift, INT64), 0, 32))


@lowers("BITCAST")
def bitcast(x: Value, *, output: Tensor) -> Value:
    return reinterpret(x, output.dtype)


def reinterpret(x: Value, dtype: DType) -> Value:
    """The same bytes. The narrower of two dtypes has one more axis, with the lowest part first."""
    if x.dtype.itemsize == dtype.itemsize:
        return builder.bit_cast(x, dtype)
    source, target = np.dtype(f"u{x.dtype.itemsize}"), np.dtype(f"u{dtype.itemsize}")
    narrow, wide = sorted([source, target], key=lambda each: each.itemsize)
    weights = constant([256**byte for byte in range(0, wide.itemsize, narrow.itemsize)], wide)
    bits = builder.bit_cast(x, source)
    if source is wide:
        parts = elementwise("rem", builder.unsqueeze(bits, [-1]) / weights, 256**narrow.itemsize)
        return builder.bit_cast(builder.cast(parts, target), dtype)
    if x.rank == 0 or differ(x.shape[-1], weights.shape[0]):
        raise ModelError(f"{x.type} needs a last axis of {weights.shape[0]} to become {dtype}")
    return builder.bit_cast(builder.reduce(builder.cast(bits, wide) * weights, "sum", [-1]), dtype)
