"""The matrix product again, for a left side that is mostly zeros, as what comes out of a ReLU is.

The depth is taken a block at a time. The rows' nonzero numbers in that block are listed, and each then
meets its row of a group of panels, which stay in L1 meanwhile. Every multiplication needs a load of its
own, so this is slower than `gemm` for each number, and pays only by those that it skips.

The weights are the same panels, and the terms are added in the same order. So long as the weights are
finite, it therefore does not matter to the answer which of the two kernels takes a tile.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from trinn.backends.cpu.kernels import expressions
from trinn.backends.cpu.kernels.epilogue import finish, initial_sums, prefetch_output
from trinn.backends.cpu.kernels.expressions import Expression
from trinn.backends.cpu.kernels.gemm import MAX_TILE_ROWS, PANEL, ROW_STEP, ROWS, Product, Tiling
from trinn.backends.cpu.kernels.interpreter import FREE_SCRATCH
from trinn.backends.cpu.kernels.tiling import TILES_PER_THREAD, ceil_div, fair_block, round_up
from trinn.backends.cpu.native import SCRATCH_BYTES, Native
from trinn.backends.cpu.nonzeros import OCTET, count_nonzeros, list_nonzeros
from trinn.backends.cpu.records import BYTES, FLOATS, WORDS, Bytes, Floats, Words, pointer, read
from trinn.backends.cpu.simd import (
    LINE,
    flush_subnormals,
    fma,
    load,
    prefetch,
    restore_subnormals,
    stay_rolled,
    store,
)
from trinn.backends.cpu.staging import LANES, Integer, Pointer, Shape, Vector, inline, staged
from trinn.graph import ops
from trinn.graph.ir import Node, Value

_SUMS = Shape(1, 8)
"""Two units that take four cycles over a multiplication need eight sums to keep busy."""

GROUP = _SUMS.width * LANES
_PANEL_ROW = Shape(1, PANEL // LANES)

BLOCK_DEPTH = min((16 << 10) // (4 * GROUP), 128)
"""So many rows of a group fill half of a 32 KB L1 cache."""

_DENSEST = 0.62 if LANES == 8 else 0.4
"""The share of nonzero numbers up to which skipping pays: measured with AVX2, and a cautious guess else."""

_SAMPLES = 48
"""Octets. They give that share to within a few hundredths."""

_SHALLOWEST = 32
_TILE_ROWS, _TILE_COLUMNS = 16 * ROWS, 256
"""Enough rows to pay for bringing weights into L1, and enough columns to pay for listing the rows."""

_ROWS_AHEAD = 3

# The interpreter's part of scratch memory is free while a product runs.
_MOST_TERMS = MAX_TILE_ROWS * BLOCK_DEPTH + 8 * LINE
_VALUES_START = FREE_SCRATCH + round_up(8 * (MAX_TILE_ROWS + 1), 4 * LINE)
_POSITIONS_START = _VALUES_START + 4 * _MOST_TERMS
_SUMS_START = round_up(_POSITIONS_START + _MOST_TERMS, 4 * LINE)
_MOST_SUMS = (SCRATCH_BYTES - _SUMS_START) // 4


class _Terms(NamedTuple):
    """The nonzero numbers of a block, and their places in it. Row `i` has those from `starts[i]` on."""

    starts: Words
    values: Floats
    positions: Bytes


@inline
def _is_sparse(product: Product) -> bool:
    """Going by a sample that strides through the rows, the taps and the depth by primes."""
    entries, places, found = product.taps * product.rows, product.depth - OCTET + 1, 0
    for sample in range(_SAMPLES):
        found += count_nonzeros(product.table[sample * 7919 % entries] + sample * 7907 % places)
    return found <= _DENSEST * _SAMPLES * OCTET


@inline
def _list_terms(product: Product, tap: int, start: int, depth: int, terms: _Terms) -> None:
    count, table = 0, product.table + tap * product.rows
    starts, values, positions = terms
    for row in range(product.rows):
        starts[row] = count
        source = table[row] + start
        for line in range(0, depth, LINE):
            stay_rolled()
            prefetch(source + (depth + line))
        for index in range(0, depth, OCTET):
            count += list_nonzeros(source, index, depth - index, values + count, positions + count)
    starts[product.rows] = count


@staged
def _add_term(
    sums: Vector, value: Vector, weights: Pointer, panel_size: Integer, position: Integer
) -> Vector:
    panels = [weights + panel_size * panel for panel in range(GROUP // PANEL)]
    rows = [load(panel + position * PANEL, _PANEL_ROW) for panel in panels]
    return fma(Vector([register for row in rows for register in row.registers], sums.width), value, sums)


@staged
def _prefetch_row(weights: Pointer, panel_size: Integer) -> None:
    for panel in range(GROUP // PANEL):
        for line in range(0, PANEL, LINE):
            prefetch(weights + (panel_size * panel + line))


@inline
def _add_block(
    product: Product,
    terms: _Terms,
    weights: Floats,
    upcoming: Floats,
    depth: int,
    column: int,
    saved: Floats,
    ends: tuple[bool, bool],
) -> None:
    """For one group, whose sums wait in `saved` between blocks. Meanwhile fetches the `upcoming` weights."""
    output, panel_size, pace = product.output, product.panel_size, ceil_div(depth, product.rows)
    (is_first, is_last), (starts, values, positions) = ends, terms
    for row in range(product.rows):
        for ahead in range(row * pace, min((row + 1) * pace, depth)):
            stay_rolled()
            _prefetch_row(upcoming + ahead * PANEL, panel_size)
        if is_last:
            prefetch_output(output, _SUMS, product.row + (row + _ROWS_AHEAD) * product.row_step, 1, column)
        sums = initial_sums(_SUMS, output, column, GROUP) if is_first else load(saved + row * GROUP, _SUMS)
        term, stop = starts[row], starts[row + 1]
        while term < stop:  # `range` would keep a second counter
            stay_rolled()
            sums = _add_term(sums, values[term], weights, panel_size, positions[term])
            term += 1
        if is_last:
            finish(sums, _SUMS, output, product.row + row * product.row_step, 1, 1, column, GROUP)
        else:
            store(saved + row * GROUP, sums)


@inline
def _multiply_groups(product: Product, first: int, stop: int, scratch: int) -> None:
    """The columns from `first` to `stop`, all of whose sums fit in scratch memory."""
    terms = _Terms(
        pointer(scratch + FREE_SCRATCH, WORDS),
        pointer(scratch + _VALUES_START, FLOATS),
        pointer(scratch + _POSITIONS_START, BYTES),
    )
    block = ceil_div(ceil_div(product.depth, ceil_div(product.depth, BLOCK_DEPTH)), OCTET) * OCTET
    group_size = GROUP // PANEL * product.panel_size
    for tap in range(product.taps):
        for start in range(0, product.depth, block):
            depth = min(block, product.depth - start)
            _list_terms(product, tap, start, depth, terms)
            ends = tap + start == 0, tap == product.taps - 1 and start + depth == product.depth
            top = product.panels + (product.offsets[tap] + start) * PANEL
            following = top + (first // GROUP * group_size + depth * PANEL)
            if ends[1]:
                following = product.panels + stop // GROUP * group_size
            for column in range(first, stop, GROUP):
                weights = top + column // GROUP * group_size
                upcoming = weights + group_size if column + GROUP < stop else following
                saved = pointer(scratch + _SUMS_START, FLOATS) + (column - first) * product.rows
                _add_block(product, terms, weights, upcoming, depth, product.column + column, saved, ends)


@Native
def multiply_sparse(arguments: int, scratch: int) -> int:
    """Compute the whole groups of a `Product`, if it has zeros enough. Gives the number of columns done."""
    product, mode = read(Product, arguments, 0), flush_subnormals()
    columns = product.columns // GROUP * GROUP if _is_sparse(product) else 0
    sweep = _MOST_SUMS // (product.rows * GROUP) * GROUP
    for first in range(0, columns, sweep):
        _multiply_groups(product, first, min(first + sweep, columns), scratch)
    restore_subnormals(mode)
    return int(columns)


def may_skip_zeros(node: Node, depth: int, columns: int) -> bool:
    """Whether a product's input is likely to have many, and it is right to skip them: 0 * inf is NaN."""
    x, weights = node.inputs[:2]
    if depth < _SHALLOWEST or columns < GROUP or not weights.is_constant or not _is_rectified(x):
        return False
    with np.errstate(all="ignore"):
        return bool(np.isfinite(np.einsum("i->", weights.type.array.ravel("K"))))


def _is_rectified(value: Value) -> bool:
    """Whether it comes from a ReLU, bounded or not. Of the parts of a Concat, the last speaks for all."""
    while value.producer and isinstance(value.producer.op, ops.Alias | ops.Concat):
        value = value.producer.operands[-1]
    op = value.producer.op if value.producer else None
    last = op.epilogue if isinstance(op, ops.Fused) else op
    if not isinstance(last, ops.Map) or expressions.refusal(last):
        return False
    expression = Expression(last)
    result = expression.terms[expression.result]
    return result.operation == "clamp" and result.constants[0] == 0


@lru_cache(maxsize=256)
def sparse_tiling(matrices: int, rows: int, columns: int, threads: int, *, most_rows: int) -> Tiling:
    """Tiles of whole groups. Where there are too few to go round, they get narrower before they get lower."""
    wanted = ceil_div(threads * TILES_PER_THREAD, matrices) if threads > 1 else 1
    tile_rows = min(fair_block(rows, min(_TILE_ROWS, most_rows), ROW_STEP, threads), most_rows)
    across = max(ceil_div(columns, _TILE_COLUMNS), ceil_div(wanted, ceil_div(rows, tile_rows)))
    tile_columns = round_up(ceil_div(columns, across), GROUP)
    down, across = ceil_div(rows, tile_rows), ceil_div(columns, tile_columns)
    if matrices * down * across < threads * TILES_PER_THREAD:
        down = round_up(down, threads // math.gcd(threads, matrices * across))
        tile_rows = min(tile_rows, ceil_div(rows, down))
    return Tiling(tile_rows, tile_columns, ceil_div(rows, tile_rows), across)
