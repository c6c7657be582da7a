"""Chooses how a matrix product is cut up."""

from __future__ import annotations

import functools
from typing import NamedTuple

from trinn.backends.opencl.calls import ceil_div
from trinn.backends.opencl.devices import Limits


class Tile(NamedTuple):
    """The block of a product that a work-group of `cl/gemm.cl` computes, and a thread's share in quads."""

    rows: int
    columns: int
    depth: int
    row_quads: int
    column_quads: int

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (16 * self.row_quads * self.column_quads)

    @property
    def local_bytes(self) -> int:
        return 2 * 4 * self.depth * (self.rows + 4 + self.columns)

    def fits(self, limits: Limits) -> bool:
        return self.threads <= limits.group_size and self.local_bytes <= limits.local_bytes


class Tiling(NamedTuple):
    """With more than one slice, each sums a part of the depth, and a second kernel adds them up."""

    tile: Tile
    slices: int


GPU_TILES = [Tile(128, 128, 8, 2, 2), Tile(64, 64, 16, 1, 1), Tile(32, 32, 16, 1, 1)]
CPU_TILES = [Tile(32, 32, 16, 1, 1)]
SMALLEST_TILE = Tile(4, 4, 4, 1, 1)


@functools.lru_cache(maxsize=4096)
def choose_tiling(limits: Limits, batch: int, rows: int, columns: int, depth: int) -> Tiling:
    tiles = [tile for tile in (GPU_TILES if limits.is_gpu else CPU_TILES) if tile.fits(limits)] or [
        SMALLEST_TILE
    ]
    for tile in tiles:
        groups = batch * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        if groups >= limits.compute_units and columns > tile.columns // 2:
            return Tiling(tile, 1)
    return Tiling(tile, max(min(4 * limits.compute_units // groups, depth // 128), 1))
