"""Operators that read or change a shape, and move no element."""

from __future__ import annotations

from collections.abc import Sequence

from trinn.errors import ModelError
from trinn.graph import builder, ops
from trinn.graph.ir import Value, apply, as_value
from trinn.graph.onnx.registry import lowers
from trinn.graph.sizes import reshaped, sizes_of, total
from trinn.graph.types import INT64


@lowers("Shape", since=1)
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    if start == 0 and end is None:
        return builder.shape_of(x)
    return builder.slice_(builder.shape_of(x), [start], [2**63 - 1 if end is None else end], [0])


@lowers("Size", since=1)
def size(x: Value) -> Value:
    if x.type.dims is None:
        return builder.reduce(builder.shape_of(x), "prod", [0])
    return as_value(total(sizes_of(x)), INT64)


@lowers("Reshape", since=5)
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return apply(ops.Reshape(zero_copies=not allowzero), x, shape)


@lowers("Flatten", since=1)
def flatten(x: Value, *, axis: int = 1) -> Value:
    if not -x.rank <= axis <= x.rank:
        raise ModelError(f"axis {axis} is out of range for rank {x.rank}")
    sizes = sizes_of(x)
    return reshaped(x, total(sizes[:axis]), total(sizes[axis:]))


@lowers("Squeeze", since=1)
def squeeze_1(x: Value, *, axes: Sequence[int] = ()) -> Value:
    return builder.squeeze(x, axes)


@lowers("Squeeze", since=13)
def squeeze(x: Value, axes: Value | None = None) -> Value:
    return builder.squeeze(x, () if axes is None else axes)


@lowers("Unsqueeze", since=1)
def unsqueeze_1(x: Value, *, axes: Sequence[int]) -> Value:
    return builder.unsqueeze(x, axes)


@lowers("Unsqueeze", since=13)
def unsqueeze(x: Value, axes: Value) -> Value:
    return builder.unsqueeze(x, axes)
