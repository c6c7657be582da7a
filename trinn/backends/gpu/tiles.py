"""Chooses how a matrix product is cut up."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from trinn.backends.gpu.limits import WARP, Limits, ceil_div


class Problem(NamedTuple):
    """All that the choice depends on. `tensor_cores` says that the operands suit them.

    `warpgroups` adds that Hopper's own instructions may be used, which only one of a card's two drivers can.
    They alone serve float32.
    """

    batch: int
    rows: int
    columns: int
    depth: int
    windowed: bool = False
    half: bool = False
    tensor_cores: bool = False
    warpgroups: bool = False

    @property
    def kind(self) -> tuple[bool, bool, bool]:
        """What decides the set of tiles to choose from."""
        return self.half, self.tensor_cores, self.warpgroups


class Tile(NamedTuple):
    """The block of a product that a work-group of `cl/gemm.cl` computes, and a thread's share in quads."""

    rows: int
    columns: int
    depth: int
    row_quads: int
    column_quads: int

    @property
    def files(self) -> tuple[str, ...]:
        return "products", "gemm"

    @property
    def threads(self) -> int:
        return self.rows * self.columns // (16 * self.row_quads * self.column_quads)

    @property
    def local_bytes(self) -> int:
        return 2 * 4 * self.depth * (self.rows + 4 + self.columns)

    @property
    def macros(self) -> dict[str, int]:
        return dict(
            zip(("TILE_ROWS", "TILE_COLUMNS", "TILE_DEPTH", "ROW_QUADS", "COLUMN_QUADS"), self, strict=True)
        )


class TensorTile(NamedTuple):
    """The same for `cl/tensor_gemm.cl`, with a warp's share, and the stages in local memory."""

    rows: int
    columns: int
    depth: int
    warp_rows: int
    warp_columns: int
    stages: int

    @property
    def files(self) -> tuple[str, ...]:
        return "products", "tensor_cores", "warp_tiles", "tensor_gemm"

    @property
    def threads(self) -> int:
        return WARP * self.rows * self.columns // (self.warp_rows * self.warp_columns)

    @property
    def local_bytes(self) -> int:
        return self.stages * 2 * self.depth * (self.rows + self.columns)

    @property
    def macros(self) -> dict[str, int]:
        names = ("TILE_ROWS", "TILE_COLUMNS", "TILE_DEPTH", "WARP_ROWS", "WARP_COLUMNS", "STAGES")
        return dict(zip(names, self, strict=True))


class DoubleTile(TensorTile):
    """A `TensorTile` that multiplies floats as doubles on Hopper, with local memory beyond OpenCL's limit."""

    @property
    def local_bytes(self) -> int:
        return 0

    @property
    def macros(self) -> dict[str, int]:
        ring_bytes = self.stages * 4 * self.depth * (self.rows + self.columns)
        sums = self.warp_rows * self.warp_columns // 16
        return super().macros | {"RESIDENT": _resident(self.threads, ring_bytes, sums)}


class WarpgroupTile(NamedTuple):
    """The same for Hopper, where a warpgroup has each 64 rows, and local memory is beyond OpenCL's limit."""

    rows: int
    columns: int
    depth: int
    stages: int

    @property
    def files(self) -> tuple[str, ...]:
        return "products", "tensor_cores", "warpgroups", "warpgroup_tiles", "tensor_gemm"

    @property
    def threads(self) -> int:
        return 2 * self.rows

    @property
    def local_bytes(self) -> int:
        return 0

    @property
    def macros(self) -> dict[str, int]:
        ring_bytes = self.stages * 2 * self.depth * (self.rows + self.columns)
        resident = _resident(self.threads, ring_bytes, self.columns // 2)
        names = ("TILE_ROWS", "TILE_COLUMNS", "TILE_DEPTH", "STAGES", "RESIDENT")
        return dict(zip(names, (*self, resident), strict=True))


def _resident(threads: int, local_bytes: int, sums: int) -> int:
    """Count the groups that a compute unit of Hopper holds, if a thread has 52 registers beside its sums."""
    return min((227 << 10) // (local_bytes + 1024), (1 << 16) // (threads * (sums + 52)))


AnyTile: TypeAlias = Tile | TensorTile | WarpgroupTile


def fits(tile: AnyTile, limits: Limits) -> bool:
    return tile.threads <= limits.group_size and tile.local_bytes <= limits.local_bytes


class Tiling(NamedTuple):
    """With more than one slice, each sums a part of the depth, and the parts are then added up."""

    tile: AnyTile
    slices: int


class Pace(NamedTuple):
    """Nanoseconds on a compute unit: for a term, in all and per group; to end a tile; and to start."""

    latency: float
    per_group: float
    epilogue: float
    start: float = 0


# The paces are fitted to the layers of ResNet-50 and MiniLM at batches of 1 and 32 on an NVIDIA H200.
GPU_TILES: dict[AnyTile, Pace] = {
    Tile(64, 128, 16, 2, 2): Pace(latency=12, per_group=45.6, epilogue=1200),
    Tile(64, 64, 16, 2, 1): Pace(latency=3.5, per_group=25.4, epilogue=490),
    Tile(32, 32, 32, 1, 1): Pace(latency=6.6, per_group=9.2, epilogue=160),
}
TENSOR_TILES: dict[AnyTile, Pace] = {
    TensorTile(128, 64, 64, 32, 64, 2): Pace(latency=6.1, per_group=3.1, epilogue=1600),
    TensorTile(64, 64, 64, 32, 32, 3): Pace(latency=3.3, per_group=2.3, epilogue=780),
    TensorTile(32, 64, 64, 32, 16, 4): Pace(latency=2.0, per_group=1.9, epilogue=460),
}
# These are also fitted to a grid of round sizes.
WARPGROUP_TILES: dict[AnyTile, Pace] = {
    WarpgroupTile(192, 192, 64, 4): Pace(0.00, 13.49, 4029, 1200),
    WarpgroupTile(128, 192, 64, 5): Pace(0.00, 8.92, 3551, 1200),
    WarpgroupTile(128, 128, 64, 3): Pace(1.14, 6.43, 1948, 1231),
    WarpgroupTile(128, 64, 64, 3): Pace(1.93, 4.06, 1040, 1354),
    WarpgroupTile(128, 32, 64, 3): Pace(2.18, 2.48, 764, 1315),
    WarpgroupTile(64, 128, 64, 3): Pace(1.15, 3.55, 1026, 2042),
    WarpgroupTile(64, 64, 64, 5): Pace(0.74, 2.49, 838, 1336),
    WarpgroupTile(64, 64, 64, 2): Pace(5.32, 2.03, 475, 1579),
    WarpgroupTile(64, 32, 64, 8): Pace(0.39, 2.29, 558, 1426),
    TensorTile(32, 64, 64, 32, 16, 4): Pace(1.09, 2.91, 286, 1616),
}
DOUBLE_TILES: dict[AnyTile, Pace] = {
    DoubleTile(64, 64, 32, 32, 32, 4): Pace(8.68, 16.95, 512, 1755),
    DoubleTile(64, 32, 32, 16, 32, 4): Pace(5.47, 8.95, 277, 1588),
    DoubleTile(32, 64, 32, 16, 32, 4): Pace(4.76, 8.80, 298, 1648),
}
SPARE_TILES = (
    Tile(128, 128, 16, 2, 2),
    Tile(128, 64, 16, 2, 2),
    Tile(64, 64, 16, 1, 1),
    Tile(32, 64, 32, 1, 1),
    Tile(16, 32, 32, 1, 1),
    TensorTile(128, 128, 32, 64, 64, 3),
    TensorTile(128, 64, 32, 64, 32, 4),
    TensorTile(64, 128, 32, 32, 64, 4),
    TensorTile(64, 64, 32, 32, 32, 4),
    TensorTile(32, 32, 64, 32, 16, 4),
    DoubleTile(128, 64, 32, 32, 64, 3),
    DoubleTile(128, 64, 32, 32, 32, 3),
    DoubleTile(32, 32, 32, 16, 32, 4),
    WarpgroupTile(128, 256, 64, 4),
    WarpgroupTile(256, 128, 64, 4),
    WarpgroupTile(128, 128, 64, 6),
    WarpgroupTile(64, 128, 64, 4),
    WarpgroupTile(64, 64, 64, 3),
    WarpgroupTile(64, 32, 64, 3),
)
"""Only a tuner picks these."""

LAUNCH_NANOSECONDS, ARRIVAL_NANOSECONDS = 10_000, 1_500
PARTIALS_PER_NANOSECOND = 20
"""What slices add: a second launch or a count of arrivals, and sums for one group to collect."""

SLICE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
MOST_PARTIALS = 48 * 1024
"""For each compute unit. So many keep it busy already, and more would only fill the workspace."""

MOST_SLICED_TILES = 4096
"""How many counts of arrivals a `Report` has. So many tiles fill any device without slices."""

PLAIN_TILES = (Tile(32, 32, 16, 1, 1), Tile(16, 16, 8, 1, 1), Tile(4, 4, 4, 1, 1))
"""A CPU, or a GPU too small for the others, always gets the first that fits. That spares programs."""


def plain_tile(limits: Limits) -> Tile:
    return next(tile for tile in PLAIN_TILES if fits(tile, limits))


def _paces(half: bool, tensor_cores: bool, warpgroups: bool) -> dict[AnyTile, Pace]:
    if warpgroups:
        return WARPGROUP_TILES if half else DOUBLE_TILES
    return TENSOR_TILES if tensor_cores else GPU_TILES


@functools.lru_cache(maxsize=64)
def _tiles(limits: Limits, *kind: bool, spares: bool = False) -> list[AnyTile]:
    """List the tiles that fit the device, for a `Problem.kind`."""
    classes = set(map(type, paces := _paces(*kind)))
    tiles = [*paces, *(SPARE_TILES if spares else ())]
    return [tile for tile in tiles if type(tile) in classes and fits(tile, limits)]


def tilings(limits: Limits, problem: Problem, *, spares: bool = False) -> list[Tiling]:
    """List the tilings that are worth considering. There may be none."""
    return [
        Tiling(tile, slices)
        for tile in _tiles(limits, *problem.kind, spares=spares)
        for slices in _cuts(limits, problem, tile)[1]
    ]


def _cuts(limits: Limits, problem: Problem, tile: AnyTile) -> tuple[int, Sequence[int]]:
    """Count the tiles of a product, and list the numbers of slices that its depth may be cut into."""
    batch, rows, columns, depth = problem[:4]
    count = batch * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
    most = min(MOST_PARTIALS * limits.compute_units // (batch * rows * columns), depth // tile.depth)
    if most < 2 or count > MOST_SLICED_TILES:
        return count, (1,)
    return count, SLICE_COUNTS[: bisect.bisect(SLICE_COUNTS, most)]


@functools.lru_cache(maxsize=4096)
def choose_tiling(limits: Limits, problem: Problem) -> Tiling:
    """Choose the tiling that takes the fewest nanoseconds by its tile's `Pace`."""
    best, least, units = None, math.inf, limits.compute_units
    meeting = ARRIVAL_NANOSECONDS if limits.has_ptx else LAUNCH_NANOSECONDS
    paces = _paces(*problem.kind)
    for tile in _tiles(limits, *problem.kind) if limits.is_gpu else ():
        latency, per_group, epilogue, start = paces[tile]
        count, slice_counts = _cuts(limits, problem, tile)
        for slices in slice_counts:
            terms = ceil_div(problem.depth, slices * tile.depth) * tile.depth
            time = start + terms * latency + ceil_div(count * slices, units) * (terms * per_group + epilogue)
            if slices > 1:
                collected = slices * tile.rows * tile.columns * ceil_div(count, units)
                time = time + meeting + collected / PARTIALS_PER_NANOSECOND
            if time < least:
                best, least = Tiling(tile, slices), time
    return best or Tiling(plain_tile(limits), 1)
