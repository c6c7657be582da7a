"""Views, Concat, Append, Gather, Pad and Resize."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trinn.backends.gpu.context import PlanContext
from trinn.backends.gpu.launches import ABSENT, Argument, Check, Launch, ProgramSource
from trinn.backends.gpu.limits import ceil_div
from trinn.backends.gpu.strides import Sizes, advanced, in_quads, merge_axes, with_unit_rows
from trinn.backends.gpu.structs import pack_shape, pack_strides
from trinn.backends.gpu.support import Support, any_dtype
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.dims import normalize_axes, normalize_axis
from trinn.graph.types import FLOAT32, INT64, Array

_ELEMENT_TYPES = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong"}
_UNIT_TYPES = _ELEMENT_TYPES | {8: "uint2", 16: "uint4"}

PATCH_ROWS, PATCH_COLUMNS = 16, 32
"""The elements of a patch of `cl/transpose.cl`."""

SHORTEST_TURNED = 8
"""A shorter side would leave most of a patch idle, and a plain copy finds its few streams in the cache."""


class _Move(NamedTuple):
    """A walk over `x` and `y` together, in units of `width` elements."""

    shape: Sizes
    x: Tensor
    x_strides: Sizes
    y: Tensor
    y_strides: Sizes
    width: int = 1

    def widened(self, *steps: int) -> _Move:
        """In the widest unit that also divides `steps`, if both tensors are contiguous innermost."""
        if (self.x_strides[-1], self.y_strides[-1]) != (1, 1):
            return self
        itemsize = self.y.dtype.itemsize
        counts = (self.shape[-1], *self.x_strides[:-1], *self.y_strides[:-1], *steps)
        unit = math.gcd(max(_UNIT_TYPES), self.x.offset, self.y.offset, itemsize * math.gcd(*counts))
        width = unit // itemsize
        x_strides, y_strides = (
            (*(step // width for step in strides[:-1]), 1) for strides in (self.x_strides, self.y_strides)
        )
        return _Move((*self.shape[:-1], self.shape[-1] // width), self.x, x_strides, self.y, y_strides, width)

    @property
    def tensors(self) -> list[Argument]:
        return [self.x, pack_strides(self.x_strides), self.y, pack_strides(self.y_strides)]

    def launch(self, context: PlanContext, entry: str, *more: Argument) -> Launch:
        unit = _UNIT_TYPES[self.width * self.y.dtype.itemsize]
        source = ProgramSource(("movement",), context.limits.threads, (("UNIT", unit),))
        return Launch.over(
            math.prod(self.shape), source, entry, [pack_shape(self.shape), *self.tensors, *more]
        )


def _copy(context: PlanContext, shape: Sizes, x: Tensor, x_strides: Sizes, y: Tensor) -> Launch:
    shape, x_strides, y_strides = merge_axes(shape, x_strides, y.strides)
    move = _Move(shape, x, x_strides, y, y_strides)
    if y_strides[-1] == 1 and x_strides[-1] != 1 and 1 in x_strides:
        down = x_strides.index(1)
        if min(shape[down], shape[-1]) >= SHORTEST_TURNED:
            return _transpose(context, move, down)
    return move.widened().launch(context, "copy")


def _transpose(context: PlanContext, move: _Move, down: int) -> Launch:
    """`x` is contiguous along the axis `down`, and `y` along the last."""
    shape, x_strides, y_strides = (
        (*sizes[:down], *sizes[down + 1 : -1], sizes[down], sizes[-1])
        for sizes in (move.shape, move.x_strides, move.y_strides)
    )
    *outer, height, width = shape
    patches = (*outer, ceil_div(height, PATCH_ROWS), ceil_div(width, PATCH_COLUMNS))
    arguments: list[Argument] = [pack_shape(patches), width, height]
    arguments += [move.x, pack_strides(x_strides), move.y, pack_strides(y_strides)]
    element = _ELEMENT_TYPES[move.y.dtype.itemsize]
    source = ProgramSource(("transpose",), context.limits.threads, (("ELEMENT", element),))
    squares = (PATCH_ROWS // 4) * (PATCH_COLUMNS // 4)
    return Launch.over(math.prod(patches) * squares, source, "transpose", arguments)


@Support(ops.View, any_dtype, gapped_inputs=0)
def plan_view(op: ops.View, context: PlanContext) -> Iterator[Launch]:
    view = op.strided(context.types)
    yield _copy(
        context, view.shape, advanced(context.inputs[view.source], view.offset), view.strides, context.output
    )


@Support(ops.Concat, any_dtype)
def plan_concat(op: ops.Concat, context: PlanContext) -> Iterator[Launch]:
    y = context.output
    axis = normalize_axis(op.axis, len(y.shape))
    for part in context.inputs:
        if part.size:
            yield _copy(context, part.shape, part, part.strides, y)
        y = advanced(y, part.shape[axis] * y.strides[axis])


@Support(ops.Append, any_dtype, gapped_inputs=0, writes_gaps=False)
def plan_append(op: ops.Append, context: PlanContext) -> Iterator[Launch]:
    (past, new, held, _), y = context.inputs, context.output
    batch, heads, new_length, depth = new.shape
    per_row, per_head, per_position, _ = y.strides
    if op.by_position:
        per_head, per_position = per_position, per_head
    shape, y_strides = (batch, heads, y.shape[op.axis], depth), (per_row, per_head, per_position, 1)
    move = _Move(shape, past, past.strides, y, y_strides).widened()
    check = Check(op.complaint(past.shape[2]))
    yield move.launch(context, "append", new, held, past.shape[2], new_length, check)


@Support(ops.Gather, any_dtype)
def plan_gather(op: ops.Gather, context: PlanContext) -> Iterator[Launch]:
    (x, indices), y = context.inputs, context.output
    axis, strides = normalize_axis(op.axis, len(x.shape)), x.strides
    before, after = strides[:axis], strides[axis + 1 :]
    shape, x_strides, y_strides, index_strides = merge_axes(
        y.shape,
        (*before, *[0] * len(indices.shape), *after),
        y.strides,
        (*[0] * len(before), *indices.strides, *[0] * len(after)),
    )
    move = _Move(shape, x, x_strides, y, y_strides).widened(strides[axis])
    size, step = x.shape[axis], strides[axis] // move.width
    are_long = indices.dtype == INT64
    check = Check(f"index {{}} is out of range for a size of {size}")
    yield move.launch(context, "gather", indices, pack_strides(index_strides), are_long, size, step, check)


@Support(ops.Pad, any_dtype)
def plan_pad(op: ops.Pad, context: PlanContext) -> Iterator[Launch]:
    x, _, fill = context.inputs
    tables = {
        axis: _padded_positions(op, size, *widths)
        for axis, (size, widths) in enumerate(zip(x.shape, op.widths(context.types), strict=True))
        if any(widths)
    }
    yield _look_up(context, tables, fill)


def _padded_positions(op: ops.Pad, size: int, before: int, after: int) -> Array:
    kept = np.arange(max(-before, 0), size - max(-after, 0))
    added = (max(before, 0), max(after, 0))
    return np.pad(kept, added, constant_values=-1) if op.mode == "constant" else np.pad(kept, added, op.mode)


def _look_up(context: PlanContext, tables: Mapping[int, Array], fill: Tensor = ABSENT) -> Launch:
    """Along each axis that has a table, the output takes those positions of the input."""
    x, y = context.inputs[0], context.output
    if not tables:
        return _copy(context, y.shape, x, x.strides, y)
    move = _Move(y.shape, x, x.strides, y, y.strides)
    if len(y.shape) - 1 not in tables:
        move = move.widened()
    starts, length = [-1] * len(y.shape), 0
    for axis, table in tables.items():
        starts[axis] = length
        length += len(table)
    joined = np.concatenate(list(tables.values())).astype(np.int32)
    return move.launch(
        context, "look_up", joined, pack_strides(tuple(starts), rest=-1), fill, y.dtype.itemsize
    )


@Support(ops.Resize, lambda op, dtype, _: op.mode == "nearest" or dtype == FLOAT32, has_large_scratch=True)
def plan_resize(op: ops.Resize, context: PlanContext) -> Iterator[Launch]:
    x = context.inputs[0]
    tables = dict(zip(normalize_axes(op.axes, len(x.shape)), op.taps(context.types), strict=True))
    if op.mode == "nearest" or not tables:
        yield _look_up(context, {axis: indices[:, 0] for axis, (indices, _) in tables.items()})
        return
    for done, (axis, (indices, weights)) in enumerate(tables.items(), 1):
        y = context.output if done == len(tables) else context.scratch(*_with(x.shape, axis, len(indices)))
        yield _interpolate(context, x, y, axis, indices, weights)
        x = y


def _interpolate(
    context: PlanContext, x: Tensor, y: Tensor, axis: int, indices: Array, weights: Array
) -> Launch:
    taps = indices.shape[1]
    walk = merge_axes(y.shape, _with(x.strides, axis, 0), y.strides, _with([0] * len(y.shape), axis, taps))
    shares_taps = [strides[-1] for strides in walk[1:]] == [1, 1, 0]
    shape, x_strides, y_strides, table_strides = walk if shares_taps else with_unit_rows(*walk)
    quads = in_quads(shape)
    offsets = (indices * x.strides[axis]).astype(np.int32)
    arguments = [pack_shape(quads), shape[-1], *_Move(shape, x, x_strides, y, y_strides).tensors]
    arguments += [offsets, weights.astype(np.float32), pack_strides(table_strides), taps]
    source = ProgramSource(("interpolate",), context.limits.threads)
    return Launch.over(math.prod(quads), source, "interpolate", arguments)


def _with(values: Sequence[int], axis: int, value: int) -> Sizes:
    return (*values[:axis], value, *values[axis + 1 :])
