"""Integer products, and their requantisation."""

from __future__ import annotations

from typing import Any

import numpy as np

from trinn.backends.reference.windows import convolve
from trinn.graph import ops
from trinn.graph.types import Array


def integer_product(op: ops.IntegerProduct, types: ops.Types, *inputs: Array) -> Any:
    x, weights, x_zero, weights_zero, bias, *scales = inputs
    # float64 holds every sum exactly, and numpy multiplies it far faster than integers.
    left = x.astype(np.float64) - x_zero.reshape(())
    if isinstance(op.product, ops.Conv):
        right = weights.astype(np.float64) - weights_zero.reshape(-1, *[1] * (weights.ndim - 1))
        products = convolve(op.product, op.product.axes(types), left, right)
    else:
        products = left @ (weights.astype(np.float64) - weights_zero)
    sums = products.astype(np.int64).astype(np.int32) + bias
    if not isinstance(op.result, ops.Requantization):
        return sums if op.result == "sums" else sums.astype(np.float32) * scales[0]
    rounded = _ROUNDINGS[op.result.rounding](sums, *scales)
    return np.clip(rounded + op.result.zero, op.result.low, op.result.high)


def _round_to_even(sums: Array, scales: Array) -> Any:
    return np.rint(sums.astype(np.float32) * scales)


def _round_once(sums: Array, multipliers: Array, shifts: Array) -> Any:
    return _shift_right(sums.astype(np.int64) * multipliers, 31 - shifts)


def _round_twice(sums: Array, multipliers: Array, shifts: Array) -> Any:
    raised = sums << np.maximum(shifts, 0)
    return _shift_right((raised.astype(np.int64) * multipliers + 2**30) >> 31, np.maximum(-shifts, 0))


def _shift_right(x: Array, bits: Array) -> Any:
    """To the nearest, with halves away from zero."""
    half = (np.int64(1) << bits) >> 1
    return np.sign(x) * ((np.abs(x) + half) >> bits)


_ROUNDINGS: dict[str, Any] = {"even": _round_to_even, "once": _round_once, "twice": _round_twice}
