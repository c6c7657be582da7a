"""Operators that read or change a shape, or make a tensor from one."""

from __future__ import annotations

from collections.abc import Sequence

from trinn.graph import builder, ops
from trinn.graph.composites import is_hot
from trinn.graph.dims import normalize_axis
from trinn.graph.ir import Value, apply, constant, elementwise
from trinn.graph.ops.base import require_rank
from trinn.graph.sizes import Size, as_vector, positions, size_of
from trinn.graph.tflite.operators.operands import counted_entries, integer, refuse_negative
from trinn.graph.tflite.records import Tensor
from trinn.graph.tflite.registry import lowers
from trinn.graph.types import INT32, INT64


@lowers("RESHAPE")
def reshape(x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()) -> Value:
    """Old files give the shape as an option, in which [0] stands for a scalar."""
    if shape is not None and shape.rank == 1:
        return builder.reshape(x, shape)
    return builder.reshape(x, [] if list(new_shape) == [0] else new_shape)


@lowers("SQUEEZE")
def squeeze(x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    return builder.squeeze(x, sorted({normalize_axis(axis, x.rank) for axis in squeeze_dims}))


@lowers("EXPAND_DIMS")
def expand_dims(x: Value, axis: Value) -> Value:
    return builder.unsqueeze(x, [integer(axis, "the axis")])


@lowers("SHAPE")
def shape(x: Value, *, output: Tensor) -> Value:
    return builder.cast(builder.shape_of(x), output.dtype)


@lowers("RANK")
def rank(x: Value) -> Value:
    return constant(x.rank, INT32)


@lowers("BROADCAST_TO")
def broadcast_to(x: Value, shape: Value) -> Value:
    return builder.expand(x, shape)


@lowers("BROADCAST_ARGS")
def broadcast_args(first: Value, second: Value) -> Value:
    """Only the shape of the expanded scalar is read, so it is never computed."""
    expanded = builder.expand(builder.expand(constant(False), first), second)
    return builder.cast(builder.shape_of(expanded), first.dtype)


@lowers("FILL")
def fill(shape: Value, value: Value) -> Value:
    require_rank(value.type, 0, "the value")
    return builder.expand(value, shape)


@lowers("ZEROS_LIKE")
def zeros_like(x: Value) -> Value:
    return builder.expand(constant(0, x.dtype), builder.shape_of(x))


@lowers("RANGE")
def range_(start: Value, limit: Value, step: Value) -> Value:
    if start.dtype.kind == "f":  # LiteRT counts the elements in the operands' own precision
        count = builder.cast(elementwise("ceil", (limit - start) / step), INT64)
        return builder.cast(positions(count), start.dtype) * step + start
    return apply(ops.Range(), start, limit, step)


@lowers("ONE_HOT")
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int) -> Value:
    refuse_negative(depth, "the depth")
    (count,) = counted_entries(depth, 1, "the depth")
    return elementwise(
        "where", is_hot(indices, count, axis), builder.reshape(on, []), builder.reshape(off, [])
    )


@lowers("MATRIX_DIAG")
def matrix_diag(diagonal: Value) -> Value:
    require_rank(diagonal.type, 1, "the diagonal", or_more=True)
    size = size_of(diagonal, -1)
    return elementwise("where", _is_diagonal(size, size), builder.unsqueeze(diagonal, [-1]), 0)


@lowers("MATRIX_SET_DIAG")
def matrix_set_diag(x: Value, diagonal: Value) -> Value:
    require_rank(x.type, 2, "the input", or_more=True)
    require_rank(diagonal.type, x.rank - 1, "the diagonal")
    rows, columns = size_of(x, -2), size_of(x, -1)
    missing = rows - elementwise("min", rows, columns)
    diagonal = builder.pad(diagonal, as_vector([0] * (2 * diagonal.rank - 1) + [missing]))
    return elementwise("where", _is_diagonal(rows, columns), builder.unsqueeze(diagonal, [-1]), x)


def _is_diagonal(rows: Size, columns: Size) -> Value:
    return elementwise("equal", builder.unsqueeze(positions(rows), [1]), positions(columns))
