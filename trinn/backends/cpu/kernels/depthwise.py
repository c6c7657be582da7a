"""Convolution with one filter for each channel.

A register tile is a row of pixels, one register of channels wide. A table of pointers to the input's
pixels hides the padding. For common windows each pixel is loaded once for a whole row of taps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trinn.backends.cpu.kernels import epilogue
from trinn.backends.cpu.kernels.base import CpuKernel
from trinn.backends.cpu.kernels.epilogue import Epilogue, Output, Remainder, complete, finish, initial_sums
from trinn.backends.cpu.kernels.images import Images, images, locate, unless_planar
from trinn.backends.cpu.kernels.interpreter import FREE_SCRATCH
from trinn.backends.cpu.kernels.packing import panels
from trinn.backends.cpu.kernels.tiling import ceil_div, even_block, tile_budget
from trinn.backends.cpu.native import Call, Native
from trinn.backends.cpu.records import TABLE, Floats, Table, Tables, call, pointer, read
from trinn.backends.cpu.simd import flush_subnormals, fma, load, restore_subnormals, stack
from trinn.backends.cpu.staging import LANES, Integer, Pointer, Shape, Vector, inline, staged
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ir import Node

_PIXELS = 8
"""With five weights and one input, eight sums fit in sixteen registers."""

_TILE = Shape(_PIXELS, 1)
_MAX_TILE_WIDTH = 32 * _PIXELS
_TABLE_ENTRIES = FREE_SCRATCH // 8


class Arguments(NamedTuple):
    source: Images
    zeros: Floats
    weights: Floats
    channels: int
    tile_height: int
    tile_width: int
    output: Output
    remainder: Remainder


@staged
def _slide(
    sums: Vector, table: Pointer, channel: Integer, weights: Pointer, taps: int, stride: int
) -> Vector:
    """Add one row of a window whose width and stride are constants."""
    filters = [load(weights + tap * LANES) for tap in range(taps)]
    rows = sums.rows
    for x in range((len(rows) - 1) * stride + taps):
        value = load(table[x] + channel)
        for tap, weight in enumerate(filters):
            row, miss = divmod(x - tap, stride)
            if not miss and 0 <= row < len(rows):
                rows[row] = fma(value, weight, rows[row])
    return stack(rows)


@staged
def _add_tap(sums: Vector, table: Pointer, channel: Integer, weights: Pointer, stride: Integer) -> Vector:
    values = stack([load(table[stride * row] + channel) for row in range(sums.shape.rows)])
    return fma(values, load(weights), sums)


@inline
def _window_sums(job: Arguments, table: Table, table_pitch: int, channel: int) -> Vector:
    height, width = job.source.y.kernel, job.source.x.kernel
    stride, dilation = job.source.x.stride, job.source.x.dilation
    weights = job.weights + channel * height * width
    row_step = table_pitch * job.source.y.dilation
    sums = initial_sums(_TILE, job.output, channel, job.channels - channel)
    if (width, stride, dilation) == (3, 1, 1):
        for y in range(height):
            sums = _slide(sums, table + y * row_step, channel, weights + y * 3 * LANES, 3, 1)
    elif (width, stride, dilation) == (5, 1, 1):
        for y in range(height):
            sums = _slide(sums, table + y * row_step, channel, weights + y * 5 * LANES, 5, 1)
    elif (width, stride, dilation) == (3, 2, 1):
        for y in range(height):
            sums = _slide(sums, table + y * row_step, channel, weights + y * 3 * LANES, 3, 2)
    elif (width, stride, dilation) == (5, 2, 1):
        for y in range(height):
            sums = _slide(sums, table + y * row_step, channel, weights + y * 5 * LANES, 5, 2)
    else:
        for y in range(height):
            for x in range(width):
                tap = weights + (y * width + x) * LANES
                sums = _add_tap(sums, table + (y * row_step + x * dilation), channel, tap, stride)
    return sums


@inline
def _reach(outputs: int, kernel: int, stride: int, dilation: int) -> int:
    """How many input positions lie under so many outputs."""
    return (outputs - 1) * stride + (kernel - 1) * dilation + 1


@Native
def depthwise(arguments: int, tile: int, scratch: int) -> int:
    job = read(Arguments, arguments, 0)
    source, down, across = job.source, job.source.y, job.source.x
    band, stretch = divmod(tile, ceil_div(across.output, job.tile_width))
    image, band = divmod(band, ceil_div(down.output, job.tile_height))
    top, left = band * job.tile_height, stretch * job.tile_width
    height, width = min(job.tile_height, down.output - top), min(job.tile_width, across.output - left)

    table = pointer(scratch, TABLE)
    pitch = _reach(job.tile_width, across.kernel, across.stride, across.dilation)
    source_y, source_x = top * down.stride - down.before, left * across.stride - across.before
    for y in range(_reach(height, down.kernel, down.stride, down.dilation)):
        locate(source, image, source_y + y, source_x, 1, 0, job.zeros, table + y * pitch, pitch)

    for y in range(height):
        row = (image * down.output + top + y) * across.output + left
        mode = flush_subnormals()
        for x in range(0, width, _PIXELS):
            corner = table + (y * down.stride * pitch + x * across.stride)
            for channel in range(0, job.channels, LANES):
                sums = _window_sums(job, corner, pitch, channel)
                finish(sums, _TILE, job.output, row + x, 1, width - x, channel, job.channels - channel)
        restore_subnormals(mode)
        complete(job.remainder, row, width, 0, job.channels, scratch)
    return 0


def _table_size(op: ops.Conv, window: Sequence[int], height: int, width: int) -> int:
    return math.prod(map(_reach, (width, height), window[::-1], op.strides[::-1], op.dilations[::-1]))


class Depthwise(CpuKernel[ops.Conv]):
    reads_gaps = writes_gaps = True

    @staticmethod
    def refusal(op: ops.Conv, node: Node) -> str | None:
        if not node.inputs[1].is_constant:
            return "the weights are not constant"
        outputs, *window, channels = node.inputs[1].type.sizes
        if (outputs, channels) != (op.groups, 1) or not window:
            return "it is not depthwise"
        if _table_size(op, window, 1, _MAX_TILE_WIDTH) > _TABLE_ENTRIES:
            return "the window is too wide"
        return epilogue.refusal(node) or unless_planar(op)

    def _prepare(self, node: Node) -> None:
        weights = node.inputs[1].type.array
        self.packed = {1: panels(weights.reshape(len(weights), -1).T, LANES)}
        self._zeros = np.zeros(len(weights) + LANES, np.float32)
        self._epilogue = Epilogue(node)
        self._kernel = depthwise.address

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        source, tables, channels = images(self.op, inputs), Tables(), self.op.groups
        pixels = tile_budget(outputs[0].size, self.threads) // channels
        width = even_block(source.x.output, _MAX_TILE_WIDTH, _PIXELS)
        height = even_block(source.y.output, pixels // width)
        while _table_size(self.op, inputs[1].shape[1:-1], height, width) > _TABLE_ENTRIES:
            height //= 2
        arguments = Arguments(
            source,
            tables.add(self._zeros),
            inputs[1].address,
            channels,
            height,
            width,
            *self._epilogue.bind(inputs, outputs[0], tables),
        )
        tiles = outputs[0].shape[0] * ceil_div(source.y.output, height) * ceil_div(source.x.output, width)
        return [call(self._kernel, arguments, tiles, tables)]
