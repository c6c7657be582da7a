"""MatMul, and the matrix product that convolutions also come down to."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from trinn.backends.gpu.context import PlanContext
from trinn.backends.gpu.elementwise import Epilogue
from trinn.backends.gpu.launches import ABSENT, Argument, Check, Launch, ProgramSource, SharedWith, Struct
from trinn.backends.gpu.limits import Limits, ceil_div
from trinn.backends.gpu.strides import Sizes, broadcast_strides_of, merge_axes
from trinn.backends.gpu.structs import Matrices, pack_divisor, pack_shape, pack_strides
from trinn.backends.gpu.support import Support, floats
from trinn.backends.gpu.tiles import AnyTile, Problem, Tile, Tiling
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.dims import row_major_strides

MAX_BATCH_RANK = 5
"""What the tile's row, its column and its slice leave of the axes of a grid."""

CHUNK_BYTES = 16
"""How much the tensor cores' kernels move at once."""

BAND = 4
"""The most rows of a work-group of `cl/few_rows.cl`."""

SMALL_MATRIX, DEEPEST_STREAMED = 1 << 17, 8192
"""Several bands find so many weights in the cache. A greater depth is better cut into slices."""

_SIZES = struct.Struct("6i")


class Duty(IntEnum):
    """What a launch does about slices: see `cl/products.cl`."""

    WHOLE = 0
    LEAVE = 1
    COLLECT = 2
    LEAVE_OR_COLLECT = 3


class Windows(NamedTuple):
    """Makes the left matrix an image of `channels`, whose rows are windows. `axes` are packed."""

    channels: int
    axes: bytes


@dataclass(slots=True, kw_only=True)
class Product:
    """A batch of products, each of which the shifts place in one result matrix. `a` has a step of 1."""

    batch: Sizes
    rows: int
    columns: int
    depth: int
    a: Matrices
    b: Matrices
    row_shifts: Sizes
    column_shifts: Sizes
    windows: Windows | None = None

    @property
    def run(self) -> int:
        """How many neighbouring terms of a row of `a` are neighbours in memory."""
        return self.windows.channels if self.windows else self.depth

    @property
    def has_whole_quads(self) -> bool:
        return self.a.has_runs_of(4) and self.b.has_runs_of(4) and self.run % 4 == self.columns % 4 == 0

    @property
    def is_thin(self) -> bool:
        """Whether it is one plain product with so few rows that streaming `b` past them beats tiles."""
        is_plain = math.prod(self.batch) == 1 and self.windows is None and self.b.step == 1
        has_few = self.rows <= BAND or (self.rows <= 8 * BAND and self.depth * self.columns <= SMALL_MATRIX)
        return is_plain and has_few and 0 < self.depth <= DEEPEST_STREAMED

    @property
    def layout(self) -> bytes:
        """The `Layout` of `cl/products.cl`."""
        pitch = struct.pack("i", self.a.pitch)
        return pitch + pack_divisor(self.windows.channels) + self.windows.axes if self.windows else pitch

    @property
    def chunk(self) -> int:
        return CHUNK_BYTES // self.a.tensor.dtype.itemsize

    @property
    def has_whole_chunks(self) -> bool:
        """Of `a`."""
        return self.a.has_runs_of(self.chunk) and self.run % self.chunk == 0

    def problem(self, limits: Limits) -> Problem:
        half = self.a.tensor.dtype.type is np.float16
        has_chunks = self.b.has_runs_of(self.chunk) and self.columns % self.chunk == 0
        tensor_cores = has_chunks and (limits.has_ptx if half else limits.has_fast_doubles)
        sizes = math.prod(self.batch), self.rows, self.columns, self.depth
        return Problem(
            *sizes, self.windows is not None, half, tensor_cores, tensor_cores and limits.is_hopper
        )


def multiply(context: PlanContext, product: Product, epilogue: Epilogue) -> Iterator[Launch]:
    """Plan a product in tiles. The grid's axes are the batch's, then the slice, row and column."""
    a, b, limits = product.a, product.b, context.limits
    problem = product.problem(limits)
    if limits.is_gpu and product.is_thin and problem not in context.tunings and limits.threads >= 16:
        yield _stream_dense(limits, product, epilogue)
        return
    tile, slices = tiling = context.tiling(problem)
    source = _source(limits, product, tiling, epilogue)
    batch, (a_strides, b_strides, row_shifts, column_shifts) = _over_grid(
        product.batch, a.strides, b.strides, product.row_shifts, product.column_shifts
    )
    plane = ceil_div(product.rows, tile.rows), ceil_div(product.columns, tile.columns)
    *per_batch, per_row, per_column = row_major_strides(batch + plane)
    partials = context.scratch(slices, *batch, *plane, tile.rows, tile.columns) if slices > 1 else ABSENT
    common: list[Argument] = [
        *(SharedWith(a.tensor, epilogue.output), a_strides, a.pitch, a.step),
        *(b.tensor, b_strides, b.pitch, b.step),
        SharedWith(partials, epilogue.output),
        row_shifts + column_shifts + pack_strides((*per_batch, 0, per_row, per_column)) + product.layout,
    ]
    for duty in _duties(limits, slices):
        grid = (*batch, 1 if duty == Duty.COLLECT else slices, *plane)
        slice_depth = 0 if duty == Duty.COLLECT else ceil_div(product.depth, slices * tile.depth) * tile.depth
        sizes = _SIZES.pack(product.rows, product.columns, product.depth, slices, slice_depth, duty)
        if duty == Duty.LEAVE_OR_COLLECT:
            epilogue = replace(epilogue, overflow=Check(epilogue.overflow.message, counts_arrivals=True))
        fields = Struct([*common, sizes + pack_shape(grid)])
        yield Launch(source, tile.files[-1], math.prod(grid), [fields, epilogue.argument])


def _stream_dense(limits: Limits, product: Product, epilogue: Epilogue) -> Launch:
    """Wider strips use more of each line of the cache, as long as there are enough of them."""
    quads = 16 if product.columns >= 8192 else 8 if product.columns >= 1536 else 4
    weights: list[Argument] = [struct.pack("3i", product.depth, product.columns, product.b.pitch)]
    lines = 8 if product.rows == 1 and product.depth > limits.threads * 16 // quads else 4
    return stream(
        limits,
        product.a,
        "dense",
        [*weights, product.b.tensor, ABSENT],
        epilogue,
        is_whole=product.has_whole_quads,
        LINES=lines,
        LINE_QUADS=quads,
    )


def stream(
    limits: Limits,
    x: Matrices,
    reader: str,
    weights: Sequence[Argument],
    epilogue: Epilogue,
    *,
    is_whole: bool,
    **macros: int,
) -> Launch:
    """Plan `cl/few_rows.cl`, with the file that reads its `WEIGHTS`. `is_whole` speaks of their quads."""
    band = 1 if epilogue.rows == 1 else BAND
    is_whole = is_whole and limits.is_gpu and epilogue.has_whole_quads and x.has_runs_of(4)
    source = epilogue.source(
        [reader, "few_rows"], limits.threads, ROWS=band, WHOLE_QUADS=int(is_whole), **macros
    )
    groups = ceil_div(epilogue.rows, band) * ceil_div(epilogue.columns, 4 * macros["LINE_QUADS"])
    return Launch(source, "few_rows", groups, [*weights, x.tensor, x.pitch, epilogue.rows, epilogue.argument])


@functools.lru_cache(maxsize=1024)
def _over_grid(batch: Sizes, *strides: Sizes) -> tuple[Sizes, tuple[bytes, ...]]:
    """Merge the axes of a batch, and pack each set of its strides for the whole grid."""
    batch, *merged = merge_axes(batch, *strides)
    return batch, tuple(pack_strides((*steps, 0, 0, 0)) for steps in merged)


def _duties(limits: Limits, slices: int) -> list[Duty]:
    if slices == 1:
        return [Duty.WHOLE]
    return [Duty.LEAVE_OR_COLLECT] if limits.has_ptx else [Duty.LEAVE, Duty.COLLECT]


def _source(limits: Limits, product: Product, tiling: Tiling, epilogue: Epilogue) -> ProgramSource:
    tile, slices = tiling
    if not isinstance(tile, Tile):
        promises = {"WHOLE_QUADS": epilogue.has_whole_quads, "WHOLE_CHUNKS": product.has_whole_chunks}
    else:  # on a CPU the checks that this spares cost less than building a second program does
        promises = {"WHOLE_QUADS": limits.is_gpu and product.has_whole_quads and epilogue.has_whole_quads}
    flags = {"WINDOWED": product.windows is not None, "SLICED": limits.is_gpu or slices > 1, **promises}
    flags["BATCHED"] = not limits.is_gpu or math.prod(product.batch) > 1
    return epilogue.specialize(_tile_source(tile, **flags))


@functools.lru_cache(maxsize=None, typed=True)
def _tile_source(tile: AnyTile, **flags: bool) -> ProgramSource:
    macros = tile.macros | {name: int(flag) for name, flag in flags.items()}
    return ProgramSource(tile.files, tile.threads, tuple(macros.items()))


@Support(ops.MatMul, floats, most_axes=lambda _: MAX_BATCH_RANK + 2, has_bias=True)
def plan_matmul(op: ops.MatMul, context: PlanContext, epilogue: Epilogue) -> Iterator[Launch]:
    a, b = context.inputs[:2]
    shape = context.output.shape
    if math.prod(b.shape[:-2]) == 1:  # every product has the same right matrix, so the rows can be stacked
        shape = (epilogue.rows, epilogue.columns)
    batch, (rows, columns) = shape[:-2], shape[-2:]

    def matrices(tensor: Tensor) -> Matrices:
        return Matrices(tensor, broadcast_strides_of(tensor, len(shape))[: len(batch)], tensor.pitch)

    product = Product(
        batch=batch,
        rows=rows,
        columns=columns,
        depth=a.shape[-1],
        a=matrices(a),
        b=matrices(b),
        row_shifts=row_major_strides(shape[:-1])[:-1],
        column_shifts=(0,) * len(batch),
    )
    return multiply(context, product, epilogue)
