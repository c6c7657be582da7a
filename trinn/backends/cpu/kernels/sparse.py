"""The matrix product again, for a left side that is mostly zeros, as what comes out of a ReLU is.

Rows go in pairs, since neighbouring pixels have most of their zeros in common and a pair shares its loads.
The depth is taken a block at a time. The places in that block where either row of a pair is not zero are
listed, and each then meets its row of a group of two or three panels, which stay in L1 meanwhile.

The weights are the same panels, and the terms are added in the same order. So long as the weights are
finite, it therefore does not matter to the answer which of the two kernels takes a tile, but for
the sign of a sum that is zero.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from trinn.backends.cpu.kernels import expressions
from trinn.backends.cpu.kernels.epilogue import finish, load_bias, prefetch_output
from trinn.backends.cpu.kernels.expressions import Expression
from trinn.backends.cpu.kernels.gemm import PANEL, ROW_STEP, ROWS, Product, Tiling, flush_for
from trinn.backends.cpu.kernels.interpreter import FREE_SCRATCH
from trinn.backends.cpu.kernels.tiling import TILES_PER_THREAD, ceil_div, fair_block, round_up
from trinn.backends.cpu.native import SCRATCH_BYTES, Native
from trinn.backends.cpu.nonzeros import OCTET, count_nonzeros, list_nonzeros
from trinn.backends.cpu.records import BYTES, FLOATS, WORDS, Bytes, Floats, Words, invoke, pointer, read
from trinn.backends.cpu.simd import (
    LINE,
    fma,
    full,
    load,
    load_rows,
    prefetch,
    restore_subnormals,
    span,
    stack,
    stay_rolled,
    store,
)
from trinn.backends.cpu.staging import LANES, Integer, Pointer, Shape, Vector, inline, staged
from trinn.graph import ops
from trinn.graph.ir import Node, Value
from trinn.graph.types import Array

_WIDE, _NARROW = Shape(2, 3 * PANEL // LANES), Shape(2, 2 * PANEL // LANES)
"""The first fills three quarters of the registers. Together they cover any number of panels from two on."""

BLOCK_DEPTH = min((24 << 10) // (4 * 3 * PANEL), 128)
"""So many rows of a group fill three quarters of a 32 KB L1 cache."""

_PACE = 0.82 if LANES == 8 else 0.65
"""Its speed over that of `gemm`, on the work that it does: measured with AVX2, and a cautious guess else."""

_LISTING = 1.25 * LANES
"""To list a row takes as long as to multiply it by so many columns."""

_SAMPLES = 48
"""Octets. They give the share of zeros to within a few hundredths."""

_SMALLEST = 32
"""With less depth, or fewer columns, it never pays."""

_TILE_ROWS, _TILE_COLUMNS = 16 * ROWS, 256
"""Enough rows to pay for bringing weights into L1, and enough columns to pay for listing the rows."""

FEWEST_ROWS = 2 * ROWS
"""With fewer, a product waits for its weights, skipped or not."""

_NARROWEST_TILE = max(64, 2 * PANEL)
_ROWS_AHEAD = 4

_MOST_MOVES = 4
"""How far back to look for a ReLU. With no bound, a long chain would take quadratic time to load."""

# The interpreter's part of scratch memory is free while a product runs.
_MOST_TERMS = _TILE_ROWS // 2 * BLOCK_DEPTH + LINE
_VALUES_START = FREE_SCRATCH + round_up(8 * _TILE_ROWS, 4 * LINE)
_POSITIONS_START = _VALUES_START + 2 * 4 * _MOST_TERMS
_SUMS_START = round_up(_POSITIONS_START + _MOST_TERMS, 4 * LINE)
assert _SUMS_START + 4 * _TILE_ROWS * _TILE_COLUMNS <= SCRATCH_BYTES


class _Terms(NamedTuple):
    """The listed places of a block, and each row's numbers there. Pair `i` has those from `starts[i]` on."""

    starts: Words
    positions: Bytes
    upper: Floats
    lower: Floats


class _Block(NamedTuple):
    """A stretch of the depth, and whether it is the first and whether the last."""

    terms: _Terms
    depth: int
    is_first: bool
    is_last: bool


@inline
def _pair(product: Product, tap: int, row: int, start: int) -> tuple[Floats, Floats]:
    """The addresses of a pair of rows. An odd row at the end pairs with itself."""
    table = product.table + tap * product.rows
    return table[row] + start, table[min(row + 1, product.rows - 1)] + start


@inline
def _pays(product: Product) -> bool:
    """Whether skipping zeros pays, by a sample that strides through taps, rows and depth by primes."""
    found = 0
    for sample in range(_SAMPLES):
        tap, row = divmod(sample * 7919 % (product.taps * product.rows), product.rows)
        found += count_nonzeros(_pair(product, tap, row & -2, sample * 7907 % (product.depth - OCTET + 1)))
    padded = ceil_div(product.columns, PANEL) * PANEL
    return padded > PANEL and found / (_SAMPLES * OCTET) * padded + _LISTING <= _PACE * product.columns


@inline
def _list_terms(product: Product, tap: int, start: int, depth: int, terms: _Terms) -> None:
    (starts, positions, upper, lower), count = terms, 0
    for row in range(0, product.rows, 2):
        starts[row // 2] = count
        pair = _pair(product, tap, row, start)
        for line in range(depth, 2 * depth, LINE):
            stay_rolled()
            prefetch(pair[0] + line)
            prefetch(pair[1] + line)
        index = 0
        while index <= depth - OCTET:
            stay_rolled()
            count += list_nonzeros(pair, index, OCTET, (upper + count, lower + count), positions + count)
            index += OCTET
        if index < depth:
            count += list_nonzeros(
                pair, index, depth - index, (upper + count, lower + count), positions + count
            )
    starts[ceil_div(product.rows, 2)] = count


def _panels(weights: Pointer, panel_size: Integer, shape: Shape) -> list[Pointer]:
    return [weights + panel_size * panel for panel in range(span(shape) // PANEL)]


@staged
def _add_term(
    sums: Vector, values: tuple[Vector, ...], weights: Pointer, panel_size: Integer, position: Integer
) -> Vector:
    places = [panel + position * PANEL for panel in _panels(weights, panel_size, sums.shape)]
    columns = []
    for column, upper, lower in zip(range(sums.width), *(row.registers for row in sums.rows), strict=True):
        panel, part = divmod(column * LANES, PANEL)
        columns.append(fma(stack(values), load(places[panel] + part), Vector([upper, lower])).registers)
    return Vector([register for row in zip(*columns, strict=True) for register in row], sums.width)


@staged
def _prefetch_row(weights: Pointer, panel_size: Integer) -> None:
    for panel in _panels(weights, panel_size, _WIDE):
        for line in range(0, PANEL, LINE):
            prefetch(panel + line)


@inline
def _add_block(
    shape: Shape,
    product: Product,
    block: _Block,
    weights: Floats,
    upcoming: Floats,
    first: int,
    saved: Floats,
) -> None:
    """Add a block's terms to the group from column `first` on, whose sums wait in `saved`.

    Meanwhile it fetches the `upcoming` weights.
    """
    output, panel_size, pace = product.output, product.panel_size, ceil_div(block.depth, product.rows)
    starts, positions, upper, lower = block.terms
    column, columns, step = product.column + first, product.columns - first, product.row_step
    for row in range(0, product.rows, 2):
        for ahead in range(row * pace, min((row + 2) * pace, block.depth)):
            stay_rolled()
            _prefetch_row(upcoming + ahead * PANEL, panel_size)
        if block.is_last:
            prefetch_output(output, shape, product.row + (row + _ROWS_AHEAD) * step, step, column)
        if block.is_first:
            sums = full(shape, 0.0)
        else:
            sums = load_rows(saved + row * span(shape), span(shape), shape, 2, span(shape))
        term, stop = starts[row // 2], starts[row // 2 + 1]
        while term < stop:  # `range` would keep a second counter
            stay_rolled()
            sums = _add_term(sums, (upper[term], lower[term]), weights, panel_size, positions[term])
            term += 1
        if block.is_last:
            sums += load_bias(shape, output, column, columns)
            finish(sums, shape, output, product.row + row * step, step, product.rows - row, column, columns)
        else:
            store(saved + row * span(shape), sums)


@inline
def _add_to_groups(
    product: Product, block: _Block, weights: Floats, following: Floats, saved: Floats
) -> None:
    """Add a block's terms to every group of panels.

    `weights` are the block's in the first panel, and `following` are those that come after the last's.
    """
    panel, panels, room = 0, ceil_div(product.columns, PANEL), ceil_div(product.rows, 2) * 2 * PANEL
    while panel < panels:
        count = 2 if panels - panel in (2, 4) else 3
        group = weights + panel * product.panel_size
        upcoming = group + count * product.panel_size if panel + count < panels else following
        if count == 3:
            _add_block(_WIDE, product, block, group, upcoming, panel * PANEL, saved + panel * room)
        else:
            _add_block(_NARROW, product, block, group, upcoming, panel * PANEL, saved + panel * room)
        panel += count


@Native
def multiply_sparse(arguments: int, scratch: int) -> int:
    """Compute a `Product` that `sparse_tiling` has cut, and give 1; or give 0 if it has too few zeros."""
    product = read(Product, arguments, 0)
    if not _pays(product):
        return 0
    mode = flush_for(product)
    starts, values = pointer(scratch + FREE_SCRATCH, WORDS), pointer(scratch + _VALUES_START, FLOATS)
    terms = _Terms(starts, pointer(scratch + _POSITIONS_START, BYTES), values, values + _MOST_TERMS)
    usual = ceil_div(ceil_div(product.depth, ceil_div(product.depth, BLOCK_DEPTH)), OCTET) * OCTET
    next_tile = product.panels + ceil_div(product.columns, PANEL) * product.panel_size
    for tap in range(product.taps):
        for start in range(0, product.depth, usual):
            depth = min(usual, product.depth - start)
            _list_terms(product, tap, start, depth, terms)
            block = _Block(
                terms, depth, tap + start == 0, tap == product.taps - 1 and start + depth == product.depth
            )
            weights = product.panels + (product.offsets[tap] + start) * PANEL
            following = next_tile if block.is_last else weights + depth * PANEL
            _add_to_groups(product, block, weights, following, pointer(scratch + _SUMS_START, FLOATS))
    restore_subnormals(mode)
    return 1


@inline
def multiply_either_way(dense: int, sparse: int, product: Product, scratch: int) -> None:
    """Multiply by the sparse kernel, or else by the dense one. `sparse` is 0 where it is not worth a try."""
    if not (sparse and invoke(sparse, product, scratch)):
        invoke(dense, product, scratch)


def may_skip_zeros(node: Node, depth: int, columns: int) -> bool:
    """Whether a product's input is likely to have many, and it is right to skip them: 0 * inf is NaN."""
    x, weights = node.inputs[:2]
    if min(depth, columns) < _SMALLEST or not weights.is_constant or not _is_rectified(x):
        return False
    return is_finite(weights.type.array)


def is_finite(weights: Array) -> bool:
    """Whether weights are surely finite. Their sum tells, and needs no array of flags."""
    with np.errstate(all="ignore"):
        return bool(np.isfinite(np.einsum("i->", weights.ravel("K"))))


def _is_rectified(value: Value) -> bool:
    """Whether a value comes from a ReLU, bounded or not. A Concat's last part speaks for all."""
    for _ in range(_MOST_MOVES):
        if value.producer and isinstance(value.producer.op, ops.Alias | ops.Concat):
            value = value.producer.operands[-1]
    op = value.producer.op if value.producer else None
    last = op.epilogue if isinstance(op, ops.Fused) else op
    if not isinstance(last, ops.Map) or expressions.refusal(last):
        return False
    expression = Expression(last)
    result = expression.terms[expression.result]
    return result.operation == "clamp" and result.constants[0] == 0


@lru_cache(maxsize=256)
def sparse_tiling(
    matrices: int, rows: int, columns: int, threads: int, most_rows: int = _TILE_ROWS
) -> Tiling | None:
    """Cut a product into tiles for this kernel, or give None if it is too small to keep the threads busy.

    The dense kernel can take narrower tiles, so that fewer threads read the same weights.
    """
    if rows < FEWEST_ROWS:
        return None
    wanted = ceil_div(threads * TILES_PER_THREAD, matrices) if threads > 1 else 1
    tile_rows = min(fair_block(rows, min(_TILE_ROWS, most_rows), ROW_STEP, threads), most_rows)
    across = max(ceil_div(columns, _TILE_COLUMNS), ceil_div(wanted, ceil_div(rows, tile_rows)))
    tile_columns = max(round_up(ceil_div(columns, across), PANEL), _NARROWEST_TILE)
    down, across = ceil_div(rows, tile_rows), ceil_div(columns, tile_columns)
    if threads > 2 and matrices * down * across < 2 * threads:
        return None
    if matrices * down * across < threads * TILES_PER_THREAD:
        down = round_up(down, threads // math.gcd(threads, matrices * across))
        tile_rows = min(tile_rows, round_up(ceil_div(rows, down), ROW_STEP))
    return Tiling(tile_rows, tile_columns, ceil_div(rows, tile_rows), across)
