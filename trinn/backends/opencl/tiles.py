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


class Pace(NamedTuple):
    """The cycles that one term of the depth takes on a compute unit: in all, and for each of its groups."""

    latency: float
    per_group: float


# The paces are fitted to the layers of ResNet-50 and MiniLM at batches of 1 to 32 on an NVIDIA H200,
# where the best of these three tiles is on average within 5% of the best of seventeen.
GPU_TILES = {
    Tile(128, 64, 16, 2, 2): Pace(latency=29, per_group=92),
    Tile(64, 64, 16, 2, 1): Pace(latency=12, per_group=48),
    Tile(32, 32, 32, 1, 1): Pace(latency=14, per_group=17),
}
EPILOGUE_TERMS = 30
"""Starting and finishing a tile takes as long as this much depth."""

LAUNCH_CYCLES = 20_000
PARTIALS_PER_CYCLE = 40
"""What slices add: a second kernel, and partial results for each compute unit to write and read again."""

SLICE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
MOST_PARTIALS = 48 * 1024
"""For each compute unit. So many keep it busy already, and more would only fill the workspace."""

PLAIN_TILES = (Tile(32, 32, 16, 1, 1), Tile(16, 16, 8, 1, 1), Tile(4, 4, 4, 1, 1))
"""A CPU, or a GPU too small for the others, always gets the first that fits. That spares programs."""


@functools.lru_cache(maxsize=4096)
def choose_tiling(limits: Limits, batch: int, rows: int, columns: int, depth: int) -> Tiling:
    def cycles(tiling: Tiling) -> float:
        tile, slices = tiling
        groups = batch * slices * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        terms = ceil_div(depth, slices * tile.depth) * tile.depth + EPILOGUE_TERMS
        pace = GPU_TILES[tile]
        multiplying = terms * (pace.latency + ceil_div(groups, limits.compute_units) * pace.per_group)
        if slices == 1:
            return multiplying
        partials = slices * batch * rows * columns
        return multiplying + LAUNCH_CYCLES + partials / (PARTIALS_PER_CYCLE * limits.compute_units)

    tiles = [tile for tile in GPU_TILES if tile.fits(limits)]
    if not limits.is_gpu or not tiles:
        return Tiling(next(tile for tile in PLAIN_TILES if tile.fits(limits)), 1)
    most_slices = max(MOST_PARTIALS * limits.compute_units // (batch * rows * columns), 1)
    counts = [slices for slices in SLICE_COUNTS if slices <= most_slices]
    return min((Tiling(tile, slices) for tile in tiles for slices in counts), key=cycles)
