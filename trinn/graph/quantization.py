"""Functions that add quantised arithmetic to a graph, for both importers and for the passes."""

from __future__ import annotations

import numpy as np

from trinn.graph import builder, ops
from trinn.graph.dims import broadcast
from trinn.graph.ir import Value, apply, constant
from trinn.graph.types import FLOAT32, INT32, DType


def quantize(x: Value, scale: Value, zero: Value, dtype: DType) -> Value:
    """The nearest integers of `dtype`, with halves to even."""
    return apply(ops.Quantize.to(dtype), *(builder.cast(value, FLOAT32) for value in (x, scale, zero)))


def dequantize(x: Value, scale: Value, zero: Value) -> Value:
    """`(x - zero) * scale` at once. Constants give a constant of x's shape, whatever folding may spend."""
    is_constant = x.is_constant and scale.is_constant and zero.is_constant
    if not is_constant or broadcast(x.shape, scale.shape, zero.shape) != x.shape:
        return (builder.cast(x, scale.dtype) - builder.cast(zero, scale.dtype)) * scale
    with np.errstate(all="ignore"):
        return constant(np.subtract(x.type.array, zero.type.array, dtype=scale.dtype) * scale.type.array)


def integer_product(
    op: ops.IntegerProduct,
    x: Value,
    weights: Value,
    zeros: tuple[Value, Value],
    bias: Value | None,
    *scales: Value,
) -> Value:
    """`op`, where each of the vectors may also be one number, or have other axes of size 1."""
    x_zero, weights_zero = zeros
    given = weights_zero, constant(0, INT32) if bias is None else bias, *scales
    return apply(op, x, weights, x_zero, *(for_each_column(op, weights, vector) for vector in given))


def column_axis(op: ops.IntegerProduct, weights: Value) -> int:
    """The axis of the weights that becomes the last axis of the result."""
    return 0 if isinstance(op.product, ops.Conv) else weights.rank - 1


def for_each_column(op: ops.IntegerProduct, weights: Value, numbers: Value) -> Value:
    """`numbers` as a vector along the last axis of the result."""
    axis = column_axis(op, weights)
    columns = weights.shape[axis]
    vector = numbers if numbers.rank == 1 else builder.reshape(numbers, [-1])
    if vector.shape == (columns,):
        return vector
    sizes = [columns] if isinstance(columns, int) else builder.gather(builder.shape_of(weights), [axis])
    return builder.expand(vector, sizes)
