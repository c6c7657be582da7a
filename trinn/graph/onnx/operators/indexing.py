"""Operators that pick or mask elements by their positions."""

from __future__ import annotations

from collections.abc import Sequence

from trinn.errors import ModelError, UnsupportedError
from trinn.graph import builder
from trinn.graph.dims import differ, normalize_axis, show
from trinn.graph.ir import Value, elementwise
from trinn.graph.onnx.operators.common import (
    along,
    diagonals,
    positions,
    reshaped,
    size_of,
    sizes_of,
    total,
)
from trinn.graph.onnx.registry import lowers
from trinn.graph.ops.base import require_rank
from trinn.graph.types import INT64


@lowers("GatherElements", since=11)
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    require_rank(indices.type, x.rank, "the indices")
    coordinates = [_own_positions(indices, each, x.rank) for each in range(x.rank)]
    coordinates[normalize_axis(axis, x.rank)] = indices
    return _pick(x, coordinates)


@lowers("GatherND", since=11)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if not 0 <= batch_dims < indices.rank or any(map(differ, x.shape[:batch_dims], indices.shape)):
        raise ModelError(f"{show(x.shape)} and {show(indices.shape)} do not share {batch_dims} batch axes")
    if not isinstance(depth := indices.shape[-1], int):
        raise UnsupportedError("the last size of the indices must be known when the model is loaded")
    if not 1 <= depth <= x.rank - batch_dims:
        raise ModelError(f"indices of {show(indices.shape)} do not fit {show(x.shape)}")
    batch = [_own_positions(indices, axis, indices.rank - 1) for axis in range(batch_dims)]
    return _pick(x, [*batch, *(builder.gather(indices, place, -1) for place in range(depth))])


@lowers("ReverseSequence", since=10)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise ModelError("the batch and time axes must be the first two")
    times, ends = _own_positions(x, time_axis, 2), along(lengths, batch_axis, 2)
    sources = elementwise("where", elementwise("less", times, ends), ends - 1 - times, times)
    batch = _own_positions(x, batch_axis, 2)
    return _pick(x, [sources, batch] if time_axis == 0 else [batch, sources])


def _own_positions(x: Value, axis: int, rank: int) -> Value:
    return along(positions(size_of(x, axis)), axis, rank)


def _pick(x: Value, coordinates: Sequence[Value]) -> Value:
    """numpy's `x[*coordinates]`, as one gather from the leading axes made one."""
    sizes = sizes_of(x)
    leading, rest = sizes[: len(coordinates)], sizes[len(coordinates) :]
    # Looking a coordinate up among its axis's positions checks it, and counts a negative one from the end.
    flat, *others = map(builder.gather, map(positions, leading), coordinates)
    for size, coordinate in zip(leading[1:], others, strict=True):
        flat = flat * size + coordinate
    return builder.gather(reshaped(x, total(leading), *rest), flat)


@lowers("OneHot", since=9)
def one_hot_9(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    """A negative index turns nothing on."""
    axis = normalize_axis(axis, indices.rank + 1)
    classes = along(positions(_scalar(depth)), axis, indices.rank + 1)
    is_on = elementwise("equal", builder.unsqueeze(builder.cast(indices, INT64), [axis]), classes)
    return elementwise("where", is_on, builder.gather(values, 1), builder.gather(values, 0))


@lowers("OneHot", since=11)
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    indices = builder.cast(indices, INT64)
    from_start = elementwise("where", elementwise("less", indices, 0), indices + _scalar(depth), indices)
    return one_hot_9(from_start, depth, values, axis=axis)


@lowers("Trilu", since=14)
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    edge, heights = 0 if k is None else _scalar(k), diagonals(x)
    is_kept = elementwise("less_equal", edge, heights) if upper else elementwise("less_equal", heights, edge)
    return elementwise("where", is_kept, x, 0)


def _scalar(x: Value) -> Value:
    return builder.reshape(builder.cast(x, INT64), [])
