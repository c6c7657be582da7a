"""MatMul and Attention, and the matrix product that convolutions also come down to."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trinn.backends.opencl.calls import (
    ABSENT,
    Argument,
    Call,
    Site,
    Sizes,
    broadcast_strides_of,
    ceil_div,
    has_whole_quads,
    merge_axes,
    pack_divisor,
    pack_shape,
    pack_strides,
    strides_of,
)
from trinn.backends.opencl.elementwise import Epilogue
from trinn.backends.opencl.reductions import softmax
from trinn.backends.opencl.tiles import Tile, choose_tiling
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.dims import row_major_strides
from trinn.graph.types import FLOAT32, TensorType

MAX_BATCH_RANK = 5
"""What the tile's row, its column and its slice leave of the axes of a grid."""


class Matrices(NamedTuple):
    """A batch of matrices: the strides from one to the next, from row to row, and from column to column."""

    tensor: Tensor
    strides: Sizes
    pitch: int
    step: int = 1

    @property
    def has_whole_quads(self) -> bool:
        return self.step == 1 and has_whole_quads([self.tensor], [*self.strides, self.pitch])


class Windows(NamedTuple):
    """Makes the left matrix an image of `channels`, whose rows are windows. `axes` are packed."""

    channels: int
    axes: bytes


@dataclass(frozen=True, kw_only=True)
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
    def has_whole_quads(self) -> bool:
        run = self.windows.channels if self.windows else self.depth
        return self.a.has_whole_quads and self.b.has_whole_quads and not (run % 4 or self.columns % 4)


def multiply(site: Site, product: Product, epilogue: Epilogue) -> Iterator[Call]:
    sizes = math.prod(product.batch), product.rows, product.columns, product.depth
    tile, slices = choose_tiling(site.limits, *sizes)
    if slices == 1:
        yield _gemm(site, product, tile, 1, epilogue)
        return
    partials = site.scratch(slices, epilogue.rows, epilogue.columns)
    yield _gemm(site, product, tile, slices, Epilogue(partials))
    quads = ceil_div(epilogue.columns, 4)
    count = epilogue.rows * quads
    arguments: list[Argument] = [count, pack_divisor(quads), epilogue.columns]
    arguments += [partials, slices, epilogue.output.size, *epilogue.arguments]
    yield Call.over(count, epilogue.source(["add_slices"], site.limits.threads), "add_slices", arguments)


def _gemm(site: Site, product: Product, tile: Tile, slices: int, epilogue: Epilogue) -> Call:
    a, b, windows = product.a, product.b, product.windows
    batch, a_strides, b_strides, row_shifts, column_shifts = merge_axes(
        product.batch, a.strides, b.strides, product.row_shifts, product.column_shifts
    )
    grid = (*batch, slices, ceil_div(product.rows, tile.rows), ceil_div(product.columns, tile.columns))
    slice_depth = ceil_div(product.depth, slices * tile.depth) * tile.depth
    layout = struct.pack("i", a.pitch) + (pack_divisor(windows.channels) + windows.axes if windows else b"")

    def over_grid(strides: Sizes, per_slice: int = 0) -> bytes:
        return pack_strides((*strides, per_slice, 0, 0))

    arguments: list[Argument] = [pack_shape(grid), product.rows, product.columns, product.depth, slice_depth]
    arguments += [a.tensor, over_grid(a_strides), layout, b.tensor, over_grid(b_strides), b.pitch, b.step]
    arguments += [over_grid(row_shifts, epilogue.rows // slices), over_grid(column_shifts)]
    source = epilogue.source(
        ["gemm"],
        tile.threads,
        TILE_ROWS=tile.rows,
        TILE_COLUMNS=tile.columns,
        TILE_DEPTH=tile.depth,
        ROW_QUADS=tile.row_quads,
        COLUMN_QUADS=tile.column_quads,
        WINDOWED=int(windows is not None),
        # On a CPU the checks that this spares cost less than building a second program does.
        WHOLE_QUADS=int(site.limits.is_gpu and product.has_whole_quads and epilogue.has_whole_quads),
    )
    return Call(source, "gemm", math.prod(grid), [*arguments, *epilogue.arguments])


def plan_matmul(site: Site, epilogue: Epilogue) -> Iterator[Call]:
    a, b = site.inputs[:2]
    shape = site.output.shape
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
    return multiply(site, product, epilogue)


def plan_attention(op: ops.Attention, site: Site) -> Iterator[Call]:
    """Two products, with the scores of every head in the workspace between them."""
    q, k, v, *masks = site.inputs
    (batch, queries, heads, depth), (_, keys, _, width) = q.shape, v.shape
    padded = site.scratch(batch, heads, queries, ceil_div(keys, 4) * 4)
    shape = (batch, heads, queries, keys)
    scores = Tensor(TensorType(FLOAT32, shape), padded.buffer, padded.offset, gap=padded.pitch - keys)
    if keys:
        by_key = _by_head(k)
        similarities = Product(
            batch=(batch, heads),
            rows=queries,
            columns=keys,
            depth=depth,
            a=_by_head(q),
            b=by_key._replace(pitch=1, step=by_key.pitch),
            row_shifts=(heads * queries, queries),
            column_shifts=(0, 0),
        )
        yield from multiply(site, similarities, Epilogue(scores))
        yield softmax(site.limits, scores, scores, scale=op.scale, mask=masks[0] if masks else ABSENT)
    mixture = Product(
        batch=(batch, heads),
        rows=queries,
        columns=width,
        depth=keys,
        a=Matrices(scores, strides_of(scores)[:2], scores.pitch),
        b=_by_head(v),
        row_shifts=(queries, 0),
        column_shifts=(0, width),
    )
    y = site.output
    joined_heads = Tensor(TensorType(FLOAT32, (batch, queries, heads * width)), y.buffer, y.offset)
    yield from multiply(site, mixture, Epilogue(joined_heads))


def _by_head(tensor: Tensor) -> Matrices:
    """[batch, positions, heads, width] as one matrix for each batch and head."""
    per_batch, per_position, per_head, _ = strides_of(tensor)
    return Matrices(tensor, (per_batch, per_head), per_position)
