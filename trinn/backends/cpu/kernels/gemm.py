"""The matrix product under MatMul, convolutions and attention.

The right side is packed into panels, `PANEL` columns wide. The left side is never copied: a table says
where each row is, in one piece or in one piece for each tap of a window. A tile of sums, `ROWS` by
`PANEL`, stays in registers from its bias to its activation.

Strassen's method is not used. It mixes rows, so one caller's NaN would spoil another's answer in a batch, and
its weights take 7/4 of the memory.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from trinn.backends.cpu.kernels.epilogue import Output, finish, load_bias, prefetch_output
from trinn.backends.cpu.kernels.images import point_along
from trinn.backends.cpu.kernels.interpreter import FREE_SCRATCH
from trinn.backends.cpu.kernels.subnormals import may_flush
from trinn.backends.cpu.kernels.tiling import ceil_div, even_block, fair_block, tile_budget
from trinn.backends.cpu.native import Native
from trinn.backends.cpu.records import FLOATS, TABLE, WORDS, Floats, Table, Words, invoke, pointer, read
from trinn.backends.cpu.simd import (
    LINE,
    flush_subnormals,
    fma,
    full,
    load,
    load_rows,
    prefetch,
    restore_subnormals,
    settled,
    span,
    stack,
    stay_rolled,
    store,
)
from trinn.backends.cpu.staging import LANES, REGISTERS, Integer, Pointer, Shape, Vector, inline, staged

ROWS = 6
PANEL = LANES * REGISTERS // 8
"""Three quarters of the registers hold sums. The rest hold a row of the panel and a number from the left."""

_FULL = Shape(ROWS, PANEL // LANES)
_SHORT = Shape(4, PANEL // LANES)
_HALF = Shape(ROWS, PANEL // LANES // 2)
_QUARTER, _THREE_QUARTERS = Shape(ROWS, 1), Shape(ROWS, 3)
_HAS_QUARTERS = LANES == 16
"""AVX-512's panels are so wide that small networks would leave much of a full or a half tile empty."""

ROW_STEP = 2
"""Full and short tiles together cover any even number of rows from four on."""

MAX_TILE_ROWS = 40 * ROWS
MATRIX_SCRATCH = 4096
"""Bytes for the table of that many rows."""

_UNROLLED = 4
"""Steps to a turn of the loop. Its own instructions are free only until another thread shares the core."""

_SWEEP_FLOATS = 1 << 13
"""Panels are taken in groups of this size, which stay in a 32 KB L1 cache."""

BLOCK_DEPTH = 256
"""A deep panel is taken in blocks. Taken whole, it would keep the first rows waiting for memory."""

_FETCHED = max(2 * LINE, PANEL)
"""The most floats that a turn of the loop fetches, so that four passes bring in a whole block."""

_LEFT_FLOATS = 56 << 10
"""The rows of a tile are read once for each group of panels, so they should fill under half of L2."""

TILE_PRODUCTS = 1 << 21
"""About 100 µs of multiplying and adding."""


class Product(NamedTuple):
    """A block of the output, starting at `row` and `column`, whose rows lie `row_step` apart.

    `table[tap * rows + i]` points to `depth` numbers of row `i`. They meet each panel's rows from
    `offsets[tap]` on. The table needs room for `ROWS` more entries.
    """

    table: Table
    offsets: Words
    taps: int
    depth: int
    panels: Floats
    panel_size: int
    output: Output
    row: int
    row_step: int
    rows: int
    column: int
    columns: int


class _Block(NamedTuple):
    """Some taps, or a stretch of one's depth. `pace` floats are fetched for each `_UNROLLED` steps of it."""

    tap: int
    tap_stop: int
    start: int
    stop: int
    pace: int


class _Place(NamedTuple):
    """Where a register tile lies in its product."""

    row: int
    rows: int
    column: int


@staged
def row_pointers(table: Pointer, shape: Shape) -> tuple[Pointer, ...]:
    return tuple(table[row] for row in range(shape.rows))


@staged
def _add_outer_products(
    sums: Vector, left: tuple[Pointer, ...], index: Integer, right: Pointer, count: int
) -> Vector:
    for step in range(count):
        weights, rows = load(right + step * PANEL, sums.shape), zip(left, sums.rows, strict=True)
        sums = settled(stack([fma(weights, source[index + step], row) for source, row in rows]))
    return sums


@staged
def _prefetch_turn(ahead: Pointer) -> None:
    for line in range(0, _FETCHED, LINE):
        prefetch(ahead + line)


@inline
def _register_tile(
    shape: Shape, product: Product, block: _Block, place: _Place, saved: Floats, ahead: Floats
) -> None:
    """Add a block's terms to one register tile, whose sums wait in `saved` between blocks.

    Meanwhile it fetches memory from `ahead` on.
    """
    output, step, (row, rows, column) = product.output, product.row_step, place
    first_row, first_column = product.row + row * step, product.column + column
    columns = product.columns - column
    is_last = block.tap_stop == product.taps and block.stop == product.depth
    if is_last:
        prefetch_output(output, shape, first_row, step, first_column)
    panel = product.panels + column // PANEL * product.panel_size
    sums = load_rows(saved, span(shape), shape, ROWS, PANEL) if block.tap + block.start else full(shape, 0.0)
    for tap in range(block.tap, block.tap_stop):
        left = row_pointers(product.table + (tap * product.rows + row), shape)
        index = block.start
        right = panel + (product.offsets[tap] + index) * PANEL
        while index < block.stop - (_UNROLLED - 1):
            stay_rolled()
            _prefetch_turn(ahead)
            sums = _add_outer_products(sums, left, index, right, _UNROLLED)
            index, right, ahead = index + _UNROLLED, right + _UNROLLED * PANEL, ahead + block.pace
        while index < block.stop:
            stay_rolled()
            sums = _add_outer_products(sums, left, index, right, 1)
            index, right = index + 1, right + PANEL
    if is_last:
        sums += load_bias(shape, output, first_column, columns)
        finish(sums, shape, output, first_row, step, rows, first_column, columns)
    else:
        store(saved, sums)


@inline
def _add_block(product: Product, block: _Block, start: int, stop: int, ahead: Floats, saved: Floats) -> None:
    """Take every row through a block of the columns from `start` to `stop`."""
    share = block.pace * (block.tap_stop - block.tap) * ((block.stop - block.start) // _UNROLLED)
    row = 0
    while row < product.rows:
        left = product.rows - row
        rows = 4 if left in (7, 8) else min(left, ROWS)  # two short tiles beat a full one and a runt
        for column in range(start, stop, PANEL):
            registers, place = ceil_div(product.columns - column, LANES), _Place(row, rows, column)
            if _HAS_QUARTERS and registers == 1:
                _register_tile(_QUARTER, product, block, place, saved, ahead)
            elif _HAS_QUARTERS and registers == 3:
                _register_tile(_THREE_QUARTERS, product, block, place, saved, ahead)
            elif registers * LANES <= span(_HALF):
                _register_tile(_HALF, product, block, place, saved, ahead)
            elif rows <= 4:
                _register_tile(_SHORT, product, block, place, saved, ahead)
            else:
                _register_tile(_FULL, product, block, place, saved, ahead)
            ahead += share
        row, saved = row + rows, saved + ROWS * PANEL


@inline
def flush_for(product: Product) -> Integer | int:
    """Flush subnormal numbers if the product may. The result is for `restore_subnormals`."""
    rows = product.taps * product.rows
    return flush_subnormals(may_flush(product.output.flushes, product.table, rows, product.depth))


@Native
def multiply(arguments: int, scratch: int) -> int:
    """Compute a `Product`."""
    product = read(Product, arguments, 0)
    for spare in range(ROWS):  # rows past the end are computed and dropped, so any valid ones will do
        product.table[product.taps * product.rows + spare] = product.table[0]
    sweep = max(_SWEEP_FLOATS // max(product.panel_size, 1), 1) * PANEL
    taps, depth = max(product.taps, 1), max(product.depth, 1)
    block_taps, block_depth = taps, depth
    is_whole = product.panel_size == taps * depth * PANEL  # else the caller has cut it into blocks already
    if is_whole and taps * depth >= 2 * BLOCK_DEPTH and product.rows > ROWS:
        sweep, block_taps, block_depth = PANEL, max(BLOCK_DEPTH // depth, 1), BLOCK_DEPTH
    # Weights come from far away, so each pass over a block fetches its share of the next block.
    pace = min(_UNROLLED * PANEL * ROWS // product.rows + 1, _FETCHED)
    mode, saved = flush_for(product), pointer(scratch + FREE_SCRATCH, FLOATS)
    for start in range(0, product.columns, sweep):
        stop = min(start + sweep, product.columns)
        last_panel = product.panels + (stop - 1) // PANEL * product.panel_size
        for tap in range(0, taps, block_taps):
            tap_stop = min(tap + block_taps, product.taps)
            for first in range(0, depth, block_depth):
                block = _Block(tap, tap_stop, first, min(first + block_depth, product.depth), pace)
                done = ((tap_stop - 1) * depth + block.stop) * PANEL if is_whole else product.panel_size
                _add_block(product, block, start, stop, last_panel + done, saved)
    restore_subnormals(mode)
    return 0


@inline
def matrix_product(
    left: Floats,
    pitch: int,
    depth: int,
    panels: Floats,
    panel_size: int,
    output: Output,
    block: tuple[int, int, int, int],
    scratch: int,
) -> Product:
    """A product whose rows lie `pitch` apart. It uses the first `MATRIX_SCRATCH` bytes of scratch memory."""
    row, rows, column, columns = block
    offsets, table = pointer(scratch, WORDS), pointer(scratch + 8, TABLE)
    offsets[0] = 0
    point_along(table, 0, rows, left, pitch)
    return Product(table, offsets, 1, depth, panels, panel_size, output, row, 1, rows, column, columns)


@inline
def multiply_matrix(
    kernel: int,
    left: Floats,
    pitch: int,
    depth: int,
    panels: Floats,
    panel_size: int,
    output: Output,
    block: tuple[int, int, int, int],
    scratch: int,
) -> None:
    invoke(kernel, matrix_product(left, pitch, depth, panels, panel_size, output, block, scratch), scratch)


class Tiling(NamedTuple):
    """The size of a tile of a product, and how many there are each way."""

    rows: int
    columns: int
    down: int
    across: int


@lru_cache(maxsize=256)  # repeated layers ask the same
def tiling(
    matrices: int, rows: int, columns: int, depth: int, threads: int, *, row_size: int, most_rows: int
) -> Tiling:
    """Tiles for a stack of products, each of whose rows brings `row_size` more floats into the cache."""
    depth = max(depth, 1)
    budget = tile_budget(matrices * rows * columns * depth, threads, TILE_PRODUCTS)
    fitting = max(_LEFT_FLOATS // max(row_size, 1), 9 * ROWS)
    # Shallow products are bound by memory, which is quickest in whole rows.
    affordable = max(budget // (depth * columns), 9 * ROWS if depth * columns > _SWEEP_FLOATS else ROWS)
    tile_rows = min(fair_block(rows, min(fitting, affordable, most_rows), ROW_STEP, threads), most_rows)
    sharers = threads // math.gcd(threads, matrices * ceil_div(rows, tile_rows))
    tile_columns = fair_block(columns, max(budget // (depth * min(tile_rows, rows)), PANEL), PANEL, sharers)
    across = ceil_div(columns, tile_columns)
    if tile_rows * tile_columns * depth > budget:  # deep panels, of which there may be too few to go round
        tile_rows = min(
            tile_rows, even_block(rows, max(rows * matrices * across // (2 * threads), ROWS), ROWS)
        )
    return Tiling(tile_rows, tile_columns, ceil_div(rows, tile_rows), across)
