"""Views, Concat, Gather, Pad and Resize."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trinn.backends.opencl.calls import (
    ABSENT,
    Argument,
    Call,
    Check,
    Site,
    Sizes,
    Source,
    advanced,
    in_quads,
    merge_axes,
    pack_shape,
    pack_strides,
    strides_of,
    with_unit_rows,
)
from trinn.backends.opencl.devices import ceil_div
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.dims import normalize_axes, normalize_axis
from trinn.graph.types import INT64, Array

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

    def call(self, site: Site, entry: str, *more: Argument) -> Call:
        unit = _UNIT_TYPES[self.width * self.y.dtype.itemsize]
        source = Source(("movement",), site.limits.threads, (("UNIT", unit),))
        return Call.over(math.prod(self.shape), source, entry, [pack_shape(self.shape), *self.tensors, *more])


def _copy(site: Site, shape: Sizes, x: Tensor, x_strides: Sizes, y: Tensor) -> Call:
    shape, x_strides, y_strides = merge_axes(shape, x_strides, strides_of(y))
    move = _Move(shape, x, x_strides, y, y_strides)
    if y_strides[-1] == 1 and x_strides[-1] != 1 and 1 in x_strides:
        down = x_strides.index(1)
        if min(shape[down], shape[-1]) >= SHORTEST_TURNED:
            return _transpose(site, move, down)
    return move.widened().call(site, "copy")


def _transpose(site: Site, move: _Move, down: int) -> Call:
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
    source = Source(("transpose",), site.limits.threads, (("ELEMENT", element),))
    squares = (PATCH_ROWS // 4) * (PATCH_COLUMNS // 4)
    return Call.over(math.prod(patches) * squares, source, "transpose", arguments)


def plan_view(op: ops.View, site: Site) -> Iterator[Call]:
    view = op.strided(site.types)
    yield _copy(site, view.shape, advanced(site.inputs[view.source], view.offset), view.strides, site.output)


def plan_concat(op: ops.Concat, site: Site) -> Iterator[Call]:
    y = site.output
    axis = normalize_axis(op.axis, len(y.shape))
    for part in site.inputs:
        if part.size:
            yield _copy(site, part.shape, part, strides_of(part), y)
        y = advanced(y, part.shape[axis] * strides_of(y)[axis])


def plan_gather(op: ops.Gather, site: Site) -> Iterator[Call]:
    (x, indices), y = site.inputs, site.output
    axis, strides = normalize_axis(op.axis, len(x.shape)), strides_of(x)
    before, after = strides[:axis], strides[axis + 1 :]
    shape, x_strides, y_strides, index_strides = merge_axes(
        y.shape,
        (*before, *[0] * len(indices.shape), *after),
        strides_of(y),
        (*[0] * len(before), *strides_of(indices), *[0] * len(after)),
    )
    move = _Move(shape, x, x_strides, y, y_strides).widened(strides[axis])
    size, step = x.shape[axis], strides[axis] // move.width
    are_long = indices.dtype == INT64
    check = Check(f"index {{}} is out of range for a size of {size}")
    yield move.call(site, "gather", indices, pack_strides(index_strides), are_long, size, step, check)


def plan_pad(op: ops.Pad, site: Site) -> Iterator[Call]:
    x, _, fill = site.inputs
    tables = {
        axis: _padded_positions(op, size, *widths)
        for axis, (size, widths) in enumerate(zip(x.shape, op.widths(site.types), strict=True))
        if any(widths)
    }
    yield _look_up(site, tables, fill)


def _padded_positions(op: ops.Pad, size: int, before: int, after: int) -> Array:
    kept = np.arange(max(-before, 0), size - max(-after, 0))
    added = (max(before, 0), max(after, 0))
    return np.pad(kept, added, constant_values=-1) if op.mode == "constant" else np.pad(kept, added, op.mode)


def _look_up(site: Site, tables: Mapping[int, Array], fill: Tensor = ABSENT) -> Call:
    """Along each axis that has a table, the output takes those positions of the input."""
    x, y = site.inputs[0], site.output
    if not tables:
        return _copy(site, y.shape, x, strides_of(x), y)
    move = _Move(y.shape, x, strides_of(x), y, strides_of(y))
    if len(y.shape) - 1 not in tables:
        move = move.widened()
    starts, length = [-1] * len(y.shape), 0
    for axis, table in tables.items():
        starts[axis] = length
        length += len(table)
    joined = np.concatenate(list(tables.values())).astype(np.int32)
    return move.call(site, "look_up", joined, pack_strides(tuple(starts), rest=-1), fill, y.dtype.itemsize)


def plan_resize(op: ops.Resize, site: Site) -> Iterator[Call]:
    x = site.inputs[0]
    tables = dict(zip(normalize_axes(op.axes, len(x.shape)), op.taps(site.types), strict=True))
    if op.mode == "nearest" or not tables:
        yield _look_up(site, {axis: indices[:, 0] for axis, (indices, _) in tables.items()})
        return
    for done, (axis, (indices, weights)) in enumerate(tables.items(), 1):
        y = site.output if done == len(tables) else site.scratch(*_with(x.shape, axis, len(indices)))
        yield _interpolate(site, x, y, axis, indices, weights)
        x = y


def _interpolate(site: Site, x: Tensor, y: Tensor, axis: int, indices: Array, weights: Array) -> Call:
    taps = indices.shape[1]
    walk = merge_axes(
        y.shape, _with(strides_of(x), axis, 0), strides_of(y), _with([0] * len(y.shape), axis, taps)
    )
    shares_taps = [strides[-1] for strides in walk[1:]] == [1, 1, 0]
    shape, x_strides, y_strides, table_strides = walk if shares_taps else with_unit_rows(*walk)
    quads = in_quads(shape)
    offsets = (indices * strides_of(x)[axis]).astype(np.int32)
    arguments = [pack_shape(quads), shape[-1], *_Move(shape, x, x_strides, y, y_strides).tensors]
    arguments += [offsets, weights.astype(np.float32), pack_strides(table_strides), taps]
    source = Source(("interpolate",), site.limits.threads)
    return Call.over(math.prod(quads), source, "interpolate", arguments)


def _with(values: Sequence[int], axis: int, value: int) -> Sizes:
    return (*values[:axis], value, *values[axis + 1 :])
