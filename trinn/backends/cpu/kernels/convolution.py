"""Conv and ConvTranspose, as products whose left side is a table of pointers into the input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trinn.backends.cpu.kernels import epilogue
from trinn.backends.cpu.kernels.base import CpuKernel
from trinn.backends.cpu.kernels.epilogue import Epilogue, EpilogueTail, Output, complete
from trinn.backends.cpu.kernels.gemm import (
    MAX_TILE_ROWS,
    PANEL,
    ROWS,
    Product,
    Tiling,
    multiply,
    tiling,
)
from trinn.backends.cpu.kernels.gemv import multiply_row, row_tiling
from trinn.backends.cpu.kernels.images import (
    Images,
    images,
    inner_range,
    locate,
    pixel,
    point_along,
    unless_planar,
)
from trinn.backends.cpu.kernels.interpreter import FREE_SCRATCH
from trinn.backends.cpu.kernels.packing import Packing, pack_panels, packed_floats, packing_call, panels
from trinn.backends.cpu.kernels.sparse import (
    is_finite,
    may_skip_zeros,
    multiply_either_way,
    multiply_sparse,
    sparse_tiling,
)
from trinn.backends.cpu.kernels.tiling import ceil_div, walk
from trinn.backends.cpu.native import Call, Native
from trinn.backends.cpu.records import (
    FLOATS,
    TABLE,
    WORDS,
    Floats,
    Table,
    Words,
    invoke,
    is_same,
    pointer,
    read,
)
from trinn.backends.cpu.simd import LINE, stay_rolled
from trinn.backends.cpu.staging import inline
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ir import Node
from trinn.graph.ops.windows import Filter

# Scratch memory holds the offset of each tap, then the table, and then copies of runs that meet an edge.
_MAX_TAPS = 4096
_TABLE_ENTRIES = 1 << 15
_TABLE_START = 8 * _MAX_TAPS
_PATCHES_START = _TABLE_START + 8 * (_TABLE_ENTRIES + ROWS)
_PATCH_FLOATS = (FREE_SCRATCH - _PATCHES_START) // 4

_FEW_CHANNELS = 8
"""Below this, a tap is too short to pay for its pointers, and a whole row of the window is one run."""


class Arguments(NamedTuple):
    """A convolution's arguments. `channels` and `columns` are the inputs and outputs of one group."""

    multiply: int
    multiply_sparse: int
    source: Images
    zeros: Floats
    in_runs: int
    skips_padding: int
    panels: Floats
    groups: int
    channels: int
    columns: int
    pixels: int
    tiling: Tiling
    output: Output
    remainder: EpilogueTail


@inline
def _locate_runs(
    job: Arguments, image: int, y: int, x: int, table: Table, count: int, patches: Floats
) -> None:
    """Point `table` to whole rows of the window. One that crosses an edge is copied among `patches`."""
    source = job.source
    if not 0 <= y < source.y.size:
        point_along(table, 0, count, job.zeros, 0)
        return
    across, row = source.x, pixel(source, image, y, 0)
    length, row_length = across.kernel * job.channels, across.size * job.channels
    first, stop = inner_range(x, across.stride, count, across.size - across.kernel + 1)
    point_along(table, first, stop, row + x * job.channels, across.stride * job.channels)
    for edge in range(count - (stop - first)):
        index = edge if edge < first else edge + (stop - first)
        start, patch = (x + index * across.stride) * job.channels, patches + index * length
        for position in range(length):
            stay_rolled()
            patch[position] = row[start + position] if 0 <= start + position < row_length else 0
        table[index] = patch


@inline
def _fill_table(job: Arguments, first: int, rows: int, channel: int, table: Table, patches: Floats) -> None:
    """Point `table` to the inputs of `rows` output pixels from `first` on, image row by image row."""
    source, down, across = job.source, job.source.y, job.source.x
    done = 0
    while done < rows:
        line, x = divmod(first + done, across.output)
        image, y = divmod(line, down.output)
        count, left = min(across.output - x, rows - done), x * across.stride - across.before
        for tap_y in range(down.kernel):
            source_y = y * down.stride + tap_y * down.dilation - down.before
            if job.in_runs:
                entry = tap_y * rows + done
                copies = patches + entry * across.kernel * job.channels
                _locate_runs(job, image, source_y, left, table + entry, count, copies)
                continue
            for tap_x in range(across.kernel):
                entries = table + ((tap_y * across.kernel + tap_x) * rows + done)
                source_x = left + tap_x * across.dilation
                locate(source, image, source_y, source_x, across.stride, channel, job.zeros, entries, count)
        done += count


@inline
def _drop_padding(table: Table, offsets: Words, taps: int, rows: int, zeros: Floats) -> int:
    """Drop the taps that meet only padding in all `rows`, but keep at least one. Gives the number kept."""
    kept = 0
    for tap in range(taps):
        is_needed = False
        for row in range(rows):
            table[kept * rows + row] = entry = table[tap * rows + row]
            is_needed = is_needed or not is_same(entry, zeros)
        offsets[kept] = offsets[tap]
        kept += 1 if is_needed else 0
    return max(kept, 1)


@inline
def _columns(job: Arguments, tile: int) -> tuple[int, int, int, Floats, int]:
    """A tile's first input channel, first output channel, number of outputs, panels and their size."""
    group, across = divmod(tile % (job.groups * job.tiling.across), job.tiling.across)
    column = across * job.tiling.columns
    panel_size = job.source.y.kernel * job.source.x.kernel * job.channels * PANEL
    weights = job.panels + (group * ceil_div(job.columns, PANEL) + column // PANEL) * panel_size
    columns = min(job.tiling.columns, job.columns - column)
    return group * job.channels, group * job.columns + column, columns, weights, panel_size


@Native
def convolve(arguments: int, tile: int, scratch: int) -> int:
    """Convolve one tile: a run of output pixels, in row-major order through the whole batch."""
    job = read(Arguments, arguments, 0)
    channel, column, columns, weights, panel_size = _columns(job, tile)
    row = tile // (job.groups * job.tiling.across) * job.tiling.rows
    rows = min(job.tiling.rows, job.pixels - row)
    run = job.source.x.kernel if job.in_runs else 1
    taps, depth = job.source.y.kernel * job.source.x.kernel // run, job.channels * run
    offsets, table = pointer(scratch, WORDS), pointer(scratch + _TABLE_START, TABLE)
    for tap in range(taps):
        offsets[tap] = tap * depth
    _fill_table(job, row, rows, channel, table, pointer(scratch + _PATCHES_START, FLOATS))
    if job.skips_padding and rows <= ROWS:  # with this few rows, reading the weights sets the pace
        taps = _drop_padding(table, offsets, taps, rows, job.zeros)
    product = Product(
        table, offsets, taps, depth, weights, panel_size, job.output, row, 1, rows, column, columns
    )
    multiply_either_way(job.multiply, job.multiply_sparse, product, scratch)
    complete(job.remainder, row, rows, column, columns, scratch)
    return 0


@Native
def convolve_transposed(arguments: int, tile: int, scratch: int) -> int:
    """Compute a stretch of one output row. Pixels a stride apart share their taps, and are a product."""
    job = read(Arguments, arguments, 0)
    source, down, across = job.source, job.source.y, job.source.x
    channel, column, columns, weights, panel_size = _columns(job, tile)
    line, stretch = divmod(tile // (job.groups * job.tiling.across), job.tiling.down)
    image, y = divmod(line, down.output)
    start = stretch * job.tiling.rows * across.stride
    stop = min(start + job.tiling.rows * across.stride, across.output)
    offsets, table = pointer(scratch, WORDS), pointer(scratch + _TABLE_START, TABLE)
    for x in range(start, min(start + across.stride, stop)):
        rows, taps = ceil_div(stop - x, across.stride), 0
        for tap in range(down.kernel * across.kernel):
            source_y, miss_y = divmod(y + down.before - tap // across.kernel * down.dilation, down.stride)
            source_x, miss_x = divmod(
                x + across.before - tap % across.kernel * across.dilation, across.stride
            )
            if miss_y == 0 and miss_x == 0:
                offsets[taps] = tap * job.channels
                locate(source, image, source_y, source_x, 1, channel, job.zeros, table + taps * rows, rows)
                taps += 1
        row, step = line * across.output + x, across.stride
        product = Product(
            table,
            offsets,
            taps,
            job.channels,
            weights,
            panel_size,
            job.output,
            row,
            step,
            rows,
            column,
            columns,
        )
        invoke(job.multiply, product, scratch)
    complete(job.remainder, line * across.output + start, stop - start, column, columns, scratch)
    return 0


class Convolution(CpuKernel[Filter]):
    writes_gaps = True

    @staticmethod
    def refusal(op: Filter, node: Node) -> str | None:
        weights = node.inputs[1].type
        if not weights.is_static:
            return "the shape of the weights is not fixed"
        if math.prod(weights.sizes[1:-1]) > _MAX_TAPS:
            return f"the window has more than {_MAX_TAPS} taps"
        is_transposed = isinstance(op, ops.ConvTranspose)
        if is_transposed and weights.value is not None and not np.isfinite(weights.value).all():
            return "a weight is not finite, and would meet the zeros beyond the edge"
        return epilogue.refusal(node) or unless_planar(op)

    def _prepare(self, node: Node) -> None:
        op, weights = self.op, node.inputs[1]
        outputs, *window, self._channels = weights.type.sizes
        self._taps, self._columns = math.prod(window), outputs // op.groups
        self._depth = self._taps * self._channels
        self._is_transposed = isinstance(op, ops.ConvTranspose)
        self._in_runs = (
            not self._is_transposed
            and (op.groups, op.dilations[-1:]) == (1, (1,))
            and self._channels < _FEW_CHANNELS
            and window[-1] > 1
            and self._depth * ROWS <= _PATCH_FLOATS
        )
        self.reads_gaps = not self._in_runs
        self._zeros = np.zeros(self._channels * (window[-1] if self._in_runs else 1) + LINE, np.float32)
        if weights.is_constant:
            grouped = weights.type.array.reshape(op.groups, self._columns, self._depth)
            self.packed = {1: panels(grouped.swapaxes(1, 2))}
        self._pack = 0 if weights.is_constant else pack_panels.address
        self._epilogue = Epilogue(node)
        self._kernel = (convolve_transposed if self._is_transposed else convolve).address
        self._multiply, self._multiply_row = multiply.address, multiply_row.address
        skips_zeros = not self._is_transposed and may_skip_zeros(node, self._channels, self._columns)
        self._multiply_sparse = multiply_sparse.address if skips_zeros else 0
        is_padded = isinstance(op.padding, str) or any(map(any, op.padding))
        may_skip_taps = is_padded and not self._is_transposed and self._taps > 1 and weights.is_constant
        self._skips_padding = may_skip_taps and (skips_zeros or is_finite(self.packed[1]))
        self.variant = skips_zeros, self._skips_padding, self._epilogue.flushes

    def workspace(self, inputs: ops.Types, outputs: ops.Types) -> int:
        return 4 * self.op.groups * packed_floats(self._depth, self._columns) if self._pack else 0

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        groups, calls = self.op.groups, []
        if self._pack:
            stack = walk([groups], [self._columns * self._depth])
            packing = Packing(
                inputs[1].address, stack, self._depth, True, self._depth, self._columns, workspace.address
            )
            calls = packing_call(self._pack, packing, groups)
        source = images(self.op, inputs)
        pixels = math.prod(outputs[0].shape[:-1])
        matrices, tiles, sparse = self._tiling(source, pixels)
        arguments = Arguments(
            self._multiply_row if pixels == 1 else self._multiply,
            sparse,
            source,
            self._zeros,
            self._in_runs,
            self._skips_padding,
            (workspace if self._pack else inputs[1]).address,
            groups,
            self._channels,
            self._columns,
            pixels,
            tiles,
            *self._epilogue.arguments(inputs, outputs[0]),
        )
        return [*calls, Call(self._kernel, arguments, matrices * tiles.down * tiles.across)]

    def _tiling(self, source: Images, pixels: int) -> tuple[int, Tiling, int]:
        """How many separate products there are, the tiles of each, and the sparse kernel if those suit it."""
        matrices, rows = self.op.groups, pixels
        if pixels == 1:
            return matrices, row_tiling(matrices, self._columns, self._depth, self.threads), 0
        if self._is_transposed:
            matrices, rows = matrices * pixels // source.x.output, ceil_div(source.x.output, source.x.stride)
        row_size = self._channels * min(self._taps, 2 * source.x.stride)  # neighbouring windows overlap
        most_rows = min(MAX_TILE_ROWS, _TABLE_ENTRIES // self._taps)
        if self._multiply_sparse and (
            tiles := sparse_tiling(matrices, rows, self._columns, self.threads, most_rows)
        ):
            return matrices, tiles, self._multiply_sparse
        if self._in_runs:
            most_rows = min(most_rows, _PATCH_FLOATS // max(self._depth, 1))
        sizes = matrices, rows, self._columns, self._depth
        return matrices, tiling(*sizes, self.threads, row_size=row_size, most_rows=most_rows), 0
