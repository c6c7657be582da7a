"""Pad and Gather, which copy runs of bytes from places that they work out one by one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, get_args

from trinn.backends.cpu.kernels.base import CpuKernel
from trinn.backends.cpu.kernels.tiling import ceil_div, rows_per_tile
from trinn.backends.cpu.native import Call, Native
from trinn.backends.cpu.records import FLOATS, WORDS, Bytes, Records, pointer, read
from trinn.backends.cpu.simd import ONE, copy_bytes, full, load, stay_rolled, store_part
from trinn.backends.cpu.staging import LANES, PointerType, inline
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ir import Node
from trinn.graph.ops.movement import PadMode

_MODES = get_args(PadMode)
_CONSTANT, _EDGE, _REFLECT, _SYMMETRIC = map(_MODES.index, ("constant", "edge", "reflect", "symmetric"))
_INT32S = PointerType("int32")


class PadAxis(NamedTuple):
    """After cropping, `kept` positions remain, `stride` bytes apart."""

    output: int
    before: int
    kept: int
    stride: int


class PadArguments(NamedTuple):
    """A row runs along the last padded axis, `last`. `axes` are the `rank` before it, innermost first."""

    source: Bytes
    target: Bytes
    fill: Bytes
    itemsize: int
    mode: int
    axes: Records
    rank: int
    last: PadAxis
    appends_channels: int
    rows: int
    tile_rows: int


@inline
def _origin(axis: PadAxis, position: int, mode: int) -> int:
    """The kept position that an output position repeats, or -1 if it takes the fill value."""
    index, kept = position - axis.before, axis.kept
    if 0 <= index < kept:
        return index
    if mode == _CONSTANT:
        return -1
    if mode == _EDGE or kept == 1:
        return 0 if index < 0 else kept - 1
    if mode == _REFLECT:
        index %= 2 * kept - 2
        return min(index, 2 * kept - 2 - index)
    if mode == _SYMMETRIC:
        index %= 2 * kept
        return min(index, 2 * kept - 1 - index)
    return index % kept


@inline
def _fill(job: PadArguments, target: Bytes, nbytes: int) -> None:
    if job.itemsize == 4:
        value, count = full(ONE, pointer(job.fill, FLOATS)[0]), nbytes // 4
        for index in range(0, count, LANES):
            store_part(pointer(target, FLOATS) + index, value, count - index)
    else:
        for index in range(nbytes):
            target[index] = job.fill[index & (job.itemsize - 1)]


@inline
def _pad_side(job: PadArguments, source: Bytes, target: Bytes, start: int, stop: int) -> None:
    size = job.last.stride
    if job.mode == _CONSTANT:
        _fill(job, target + start * size, (stop - start) * size)
    else:
        for position in range(start, stop):
            copy_bytes(target + position * size, source + _origin(job.last, position, job.mode) * size, size)


@inline
def _pad_channels(job: PadArguments, first: int, stop: int) -> None:
    """Rows of four-byte elements, all of which have a source. They are often only a few registers long."""
    last, value = job.last, full(ONE, pointer(job.fill, FLOATS)[0])
    for row in range(first, stop):
        source, target = (
            pointer(job.source, FLOATS) + row * last.kept,
            pointer(job.target, FLOATS) + row * last.output,
        )
        for index in range(0, last.kept, LANES):
            stay_rolled()
            store_part(target + index, load(source + index), last.kept - index)
        for index in range(last.kept, last.output, LANES):
            stay_rolled()
            store_part(target + index, value, last.output - index)


@Native
def pad(arguments: int, tile: int, scratch: int) -> int:
    job = read(PadArguments, arguments, 0)
    last, size = job.last, job.last.stride
    first, stop = tile * job.tile_rows, min((tile + 1) * job.tile_rows, job.rows)
    if job.appends_channels:
        _pad_channels(job, first, stop)
        return 0
    for row in range(first, stop):
        source, target = job.source, job.target + row * last.output * size
        rest, is_inside = row, True
        for number in range(job.rank):
            axis = read(PadAxis, job.axes, number)
            position = rest
            if number < job.rank - 1:
                rest, position = divmod(rest, axis.output)
            origin = _origin(axis, position, job.mode)
            source += origin * axis.stride
            is_inside &= origin >= 0
        if is_inside:
            _pad_side(job, source, target, 0, last.before)
            copy_bytes(target + last.before * size, source, last.kept * size)
            _pad_side(job, source, target, last.before + last.kept, last.output)
        else:
            _fill(job, target, last.output * size)
    return 0


class Pad(CpuKernel[ops.Pad]):
    @staticmethod
    def refusal(op: ops.Pad, node: Node) -> str | None:
        return None

    def _prepare(self, node: Node) -> None:
        self._kernel = pad.address

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        x = inputs[0]
        source, stride, is_whole = x.address, x.dtype.itemsize, False
        axes: list[PadAxis] = []
        widths = self.op.widths([tensor.type for tensor in inputs])
        for size, (before, after) in zip(x.shape[::-1], widths[::-1], strict=True):
            if not (before or after) and len(axes) > 1 and is_whole:
                merged = axes[-1].kept * size
                axes[-1] = axes[-1]._replace(output=merged, kept=merged)
            elif before or after or axes:
                kept = size + min(before, 0) + min(after, 0)
                axes.append(PadAxis(size + before + after, max(before, 0), kept, stride))
                source -= min(before, 0) * stride
            stride, is_whole = stride * size, not (before or after)
        last, *outer = axes or [PadAxis(1, 0, 1, stride)]
        rows = math.prod(axis.output for axis in outer)
        tile_rows = rows_per_tile(rows, outputs[0].size // rows, self.threads)
        *leading, (before, after) = (0, 0), *widths
        is_plain = (self.op.mode, x.dtype.itemsize, before) == ("constant", 4, 0)
        appends_channels = is_plain and after > 0 and not any(map(any, leading))
        addresses = source, outputs[0].address, inputs[2].address
        table = outer, len(outer)
        arguments = PadArguments(
            *addresses,
            x.dtype.itemsize,
            _MODES.index(self.op.mode),
            *table,
            last,
            appends_channels,
            rows,
            tile_rows,
        )
        return [Call(self._kernel, arguments, ceil_div(rows, tile_rows))]


class GatherArguments(NamedTuple):
    """The source is [outer, size] runs of `run` bytes, and the target is [outer, picks] of them."""

    source: Bytes
    indices: Bytes
    target: Bytes
    index_size: int
    size: int
    picks: int
    run: int
    rows: int
    tile_rows: int


@inline
def index_fault(index: int, size: int) -> int:
    """A kernel's result for an index that is out of range. It is never 0 or `RAISED`, which is -1."""
    return index if size else 1


def index_complaint(size: int) -> str:
    return f"{'index {}' if size else 'any index'} is out of range for a size of {size}"


@inline
def _copy_run(target: Bytes, source: Bytes, nbytes: int) -> None:
    """A run is often one element, which takes far less to move than a call of `memcpy` does."""
    if nbytes == 4:
        pointer(target, _INT32S)[0] = pointer(source, _INT32S)[0]
    elif nbytes == 8:
        pointer(target, WORDS)[0] = pointer(source, WORDS)[0]
    else:
        copy_bytes(target, source, nbytes)


@Native
def gather(arguments: int, tile: int, scratch: int) -> int:
    job = read(GatherArguments, arguments, 0)
    outer, position = divmod(tile * job.tile_rows, job.picks)
    for row in range(tile * job.tile_rows, min((tile + 1) * job.tile_rows, job.rows)):
        if job.index_size == 8:
            index = pointer(job.indices, WORDS)[position]
        else:
            index = pointer(job.indices, _INT32S)[position]
        if not -job.size <= index < job.size:
            return index_fault(index, job.size)
        origin = outer * job.size + (index + job.size if index < 0 else index)
        _copy_run(job.target + row * job.run, job.source + origin * job.run, job.run)
        position += 1
        if position == job.picks:
            outer, position = outer + 1, 0
    return 0


class Gather(CpuKernel[ops.Gather]):
    @staticmethod
    def refusal(op: ops.Gather, node: Node) -> str | None:
        return None

    def _prepare(self, node: Node) -> None:
        self._kernel = gather.address

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        x, indices = inputs
        axis = self.op.axis % len(x.shape)
        rows, inner = math.prod(x.shape[:axis]) * indices.size, math.prod(x.shape[axis + 1 :])
        tile_rows = rows_per_tile(rows, inner + 8, self.threads)
        addresses = x.address, indices.address, outputs[0].address
        sizes = indices.dtype.itemsize, x.shape[axis], indices.size, inner * x.dtype.itemsize
        arguments, tiles = GatherArguments(*addresses, *sizes, rows, tile_rows), ceil_div(rows, tile_rows)
        return [Call(self._kernel, arguments, tiles, complaint=index_complaint(x.shape[axis]))]
