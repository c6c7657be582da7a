"""Operators that make a tensor from attributes and sizes."""

from __future__ import annotations

from trinn.errors import ModelError
from trinn.graph import builder, ops
from trinn.graph.ir import Value, apply, constant, elementwise
from trinn.graph.onnx.operators.common import along, positions, size_of
from trinn.graph.onnx.registry import lowers
from trinn.graph.onnx.tensors import dtype_of
from trinn.graph.types import FLOAT32, INT64, Array


@lowers("Constant", since=1)
def constant_(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    given = [constant(tensor) for tensor in (value, sparse_value) if tensor is not None]
    given += [constant(floats, FLOAT32) for floats in (value_float, value_floats) if floats is not None]
    given += [constant(integers, INT64) for integers in (value_int, value_ints) if integers is not None]
    if len(given) != 1:
        raise ModelError(f"it must have one value, got {len(given)}")
    return given[0]


@lowers("ConstantOfShape", since=9)
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    if value is not None and value.size != 1:
        raise ModelError(f"the value must have one element, got {value.size}")
    return builder.expand(constant(0, FLOAT32) if value is None else constant(value.reshape(())), shape)


@lowers("Range", since=11)
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    wide = dtype_of(stash_type) if start.dtype == "float16" else start.dtype
    bounds = [builder.cast(bound, wide) for bound in (start, limit, delta)]
    return builder.cast(apply(ops.Range(), *bounds), start.dtype)


@lowers("EyeLike", since=9)
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    ops.base.require_rank(x.type, 2, "the input")
    ones = elementwise("equal", diagonals(x), k)
    return builder.cast(ones, x.dtype if dtype is None else dtype_of(dtype))


def diagonals(x: Value) -> Value:
    """For each place in the matrices of `x`, how far it is above the main diagonal."""
    return positions(size_of(x, -1)) - along(positions(size_of(x, -2)), 0, 2)
