"""Lays out the right side of a product in panels: [panels, depth, PANEL], padded with zeros."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from trinn.backends.cpu.kernels.gemm import PANEL
from trinn.backends.cpu.kernels.tiling import Walk, ceil_div, offset, round_up
from trinn.backends.cpu.native import Call, Native
from trinn.backends.cpu.records import Floats, read
from trinn.backends.cpu.simd import SQUARE, full, keep, load_part, load_rows, store, store_rows, transposed
from trinn.backends.cpu.staging import LANES, Shape
from trinn.graph.pages import empty_weights
from trinn.graph.types import Array

_PANEL_ROW = Shape(1, PANEL // LANES)
_BAND_WEIGHTS = 1 << 17


def packed_floats(depth: int, columns: int) -> int:
    return depth * round_up(columns, PANEL)


def bands(count: int, size: int) -> list[slice]:
    """Cut `count` parts of `size` weights into bands, to convert one at a time and in little memory."""
    step = _BAND_WEIGHTS // max(size, 1) + 1
    return [slice(first, first + step) for first in range(0, count, step)]


def panels(matrices: Array, width: int = PANEL) -> Array:
    """Pack constant `matrices` [..., depth, columns] into panels, at load."""
    *outer, depth, columns = matrices.shape
    whole, rest = divmod(columns, width)
    result = empty_weights((*outer, ceil_div(columns, width), depth, width), np.float32)
    split = matrices[..., : whole * width].reshape(*outer, depth, whole, width)
    result[..., :whole, :, :] = split.swapaxes(-2, -3)
    if rest:
        result[..., whole, :, rest:] = 0
        result[..., whole, :, :rest] = matrices[..., whole * width :]
    return result


class Packing(NamedTuple):
    """A stack of matrices to pack at every run. `pitch` is between rows, or columns if `is_flipped`."""

    source: Floats
    outer: Walk
    pitch: int
    is_flipped: int
    depth: int
    columns: int
    target: Floats


@Native
def pack_panels(arguments: int, tile: int, scratch: int) -> int:
    job = read(Packing, arguments, 0)
    matrix, panel = divmod(tile, ceil_div(job.columns, PANEL))
    source = job.source + offset(job.outer, matrix)
    target = job.target + tile * job.depth * PANEL
    first, pitch = panel * PANEL, job.pitch
    columns = min(job.columns - first, PANEL)
    if not job.is_flipped:
        for row in range(job.depth):
            values = load_part(source + (row * pitch + first), columns, _PANEL_ROW)
            store(target + row * PANEL, keep(values, columns, 0.0))
        return 0
    for column in range(0, PANEL, LANES):
        for row in range(0, job.depth, LANES):
            square = full(SQUARE, 0.0)
            if column < columns:
                corner = source + ((first + column) * pitch + row)
                square = transposed(load_rows(corner, pitch, SQUARE, columns - column, LANES))
            store_rows(target + (row * PANEL + column), PANEL, square, job.depth - row, LANES)
    return 0


def packing_call(kernel: int, packing: Packing, matrices: int) -> list[Call]:
    tiles = matrices * ceil_div(packing.columns, PANEL)
    return [Call(kernel, packing, tiles)] if tiles and packing.depth else []
