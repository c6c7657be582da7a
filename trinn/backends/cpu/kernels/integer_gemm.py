"""The kernel under every integer product.

A tile first copies its windows into scratch memory, as rows of int16 with the zero point taken off, so
that padding is 0. The weights are int16 too, in panels of [depth / 2, PANEL, 2]: one instruction then
multiplies two terms for each column and adds them. A panel's sums stay in L1 until they are requantised.
"""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple, TypeAlias

from numba.core import types

from trinn.backends.cpu.integers import HALVES, add_products, clear, load_halves, widen
from trinn.backends.cpu.kernels.epilogue import Output, Remainder, complete
from trinn.backends.cpu.kernels.gemm import PANEL, ROWS, Tiling
from trinn.backends.cpu.kernels.requantization import Scaling, store_panel
from trinn.backends.cpu.kernels.tiling import Walk, ceil_div, offset
from trinn.backends.cpu.native import Native
from trinn.backends.cpu.records import FLOATS, Bytes, Floats, pointer, read
from trinn.backends.cpu.simd import full, load, load_part, prefetch, stack, store
from trinn.backends.cpu.staging import LANES, Integer, Pointer, PointerType, Shape, Vector, inline, staged
from trinn.graph.ops import Axis

_INT16S = PointerType(types.int16)
_Halves: TypeAlias = Annotated[Any, _INT16S]
_TILE = Shape(ROWS, PANEL // LANES)

MAX_ROWS = 24 * ROWS
_WINDOWS_START = 4 * MAX_ROWS * PANEL
MAX_TERMS = 1 << 18
"""Scratch memory holds the sums of one panel, and then this many terms of windows."""


class Levels(NamedTuple):
    """A stack of 8-bit operands. `flip` is 128 for int8 and 0 for uint8."""

    address: Bytes
    outer: Walk
    zeros: Bytes
    flip: int


class Arguments(NamedTuple):
    """A stack of products, each of which lies a shift further down and across the output than the last.

    A row is a window over images whose pixels lie `pitch` apart, and takes `channels` of each pixel.
    If `is_depthwise`, a column reads only its own channel, and each pair of weights ends in 0. A product
    is then one line of the output, and a tile copies one wide window that all its pixels share.
    """

    source: Levels
    pitch: int
    y: Axis
    x: Axis
    channels: int
    is_depthwise: int
    panels: Floats
    panels_outer: Walk
    rows: int
    columns: int
    row_shift: int
    column_shift: int
    tiling: Tiling
    bias: Floats
    scaling: Scaling
    output: Output
    remainder: Remainder


@inline
def _copy_windows(
    job: Arguments, source: Bytes, first: int, rows: int, taps: int, channels: int, target: _Halves
) -> None:
    """Windows that are `taps` wide. A run may overshoot, because the next one is written after it."""
    height, width, pitch, flip = job.y.size, job.x.size, job.pitch, job.source.flip
    dilation = 1 if job.is_depthwise else job.x.dilation
    length = 2 * ceil_div(job.y.kernel * taps * channels, 2)
    zero, is_contiguous = job.source.zeros[0] ^ flip, dilation == 1 and channels == pitch
    line, x = divmod(first, job.x.output)
    image, y = divmod(line, job.y.output)
    for row in range(rows):
        left, place = x * job.x.stride - job.x.before, target + row * length
        joined = taps if is_contiguous and 0 <= left <= width - taps else 1
        run = joined * channels
        for tap_y in range(job.y.kernel):
            source_y = y * job.y.stride + tap_y * job.y.dilation - job.y.before
            tap = 0
            while tap < taps:
                source_x = left + tap * dilation
                if 0 <= source_y < height and 0 <= source_x < width:
                    start = source + ((image * height + source_y) * width + source_x) * pitch
                    for index in range(0, run, HALVES):
                        widen(place + index, start + index, flip, zero)
                else:
                    for index in range(0, run, HALVES):
                        clear(place + index)
                place += run
                tap += joined
        x += 1
        if x == job.x.output:
            line, x = line + 1, 0
            image, y = divmod(line, job.y.output)


@staged
def _add_pairs(sums: Vector, left: Pointer, pitch: Integer, right: Pointer) -> Vector:
    weights = load(right, sums.shape)
    return stack([add_products(row, weights, left[pitch * index]) for index, row in enumerate(sums.rows)])


@staged
def _add_tap(sums: Vector, left: Pointer, pitch: Integer, right: Pointer) -> Vector:
    values = stack([load_halves(left + pitch * index, sums.width) for index in range(sums.shape.rows)])
    return add_products(sums, values, load(right, sums.shape))


@inline
def _add_window(
    sums: Vector, job: Arguments, corner: _Halves, width: int, channels: int, weights: Floats
) -> Vector:
    for y in range(job.y.kernel):
        for x in range(job.x.kernel):
            left = corner + (y * width + x * job.x.dilation) * channels
            sums = _add_tap(sums, left, job.x.stride * channels, weights + (y * job.x.kernel + x) * PANEL)
    return sums


@inline
def reach(axis: Axis, outputs: int) -> int:
    """How many input positions the windows of so many neighbouring outputs cover."""
    return (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1


@Native
def integer_product(arguments: int, tile: int, scratch: int) -> int:
    job = read(Arguments, arguments, 0)
    band, across = divmod(tile, job.tiling.across)
    matrix, down = divmod(band, job.tiling.down)
    row, column = down * job.tiling.rows, across * job.tiling.columns
    rows, columns = min(job.tiling.rows, job.rows - row), min(job.tiling.columns, job.columns - column)

    source, channels = job.source.address + offset(job.source.outer, matrix), job.channels
    first, count, width = row, rows, job.x.kernel
    steps = ceil_div(job.y.kernel * width * channels, 2)
    if job.is_depthwise:
        source, channels, steps = source + column, columns, job.y.kernel * width
        first, count, width = matrix * job.rows + row, 1, reach(job.x, rows)
    sums, windows = pointer(scratch, FLOATS), pointer(scratch + _WINDOWS_START, _INT16S)
    _copy_windows(job, source, first, count, width, channels, windows)

    panels = job.panels + (offset(job.panels_outer, matrix) + column * steps)
    row, column = row + matrix * job.row_shift, column + matrix * job.column_shift
    for start in range(0, columns, PANEL):
        panel = panels + start * steps
        for top in range(0, rows, ROWS):  # rows past the end are computed from garbage, and dropped
            totals = full(_TILE, load_part(job.bias + (column + start), columns - start, _TILE))
            if job.is_depthwise:
                corner = windows + (top * job.x.stride * channels + start)
                totals = _add_window(totals, job, corner, width, channels, panel)
            else:
                left = pointer(windows, FLOATS) + top * steps
                for pair in range(steps):
                    prefetch(panel + (steps + pair) * PANEL)
                    totals = _add_pairs(totals, left + pair, steps, panel + pair * PANEL)
            store(sums + top * PANEL, totals)
        store_panel(sums, job.scaling, job.output, row, rows, column + start, columns - start)
    complete(job.remainder, row, rows, column, columns, scratch)
    return 0


class Packing(NamedTuple):
    """Weights to pack at every run. Each matrix's zero points lie `zeros_shift` after the last one's."""

    source: Levels
    zeros_shift: int
    term_stride: int
    column_stride: int
    depth: int
    columns: int
    target: _Halves


@Native
def pack_pairs(arguments: int, tile: int, scratch: int) -> int:
    """A tile is a panel. Columns past the end are left as they are, since their sums are dropped."""
    job = read(Packing, arguments, 0)
    matrix, panel = divmod(tile, ceil_div(job.columns, PANEL))
    first, terms, flip = panel * PANEL, 2 * ceil_div(job.depth, 2), job.source.flip
    for column in range(first, min(first + PANEL, job.columns)):
        source = job.source.address + (offset(job.source.outer, matrix) + column * job.column_stride)
        target = job.target + (tile * terms * PANEL + 2 * (column - first))
        zero = job.source.zeros[matrix * job.zeros_shift + column] ^ flip
        for term in range(terms):
            level = source[term * job.term_stride] ^ flip if term < job.depth else zero
            target[(term >> 1) * 2 * PANEL + (term & 1)] = level - zero
    return 0
