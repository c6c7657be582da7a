"""How work is cut into tiles, and how a tile finds its place in a tensor of any rank."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from trinn.backends.cpu.records import Words
from trinn.backends.cpu.staging import inline

TILE_ELEMENTS = 1 << 15
"""What a tile that is bound by memory should move: some tens of microseconds' worth."""

TILES_PER_THREAD = 4
"""Enough that workers end close together."""


@inline
def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def even_block(count: int, limit: int, multiple: int = 1) -> int:
    """The size that cuts `count` into blocks of about `limit` or less, with no runt at the end."""
    return round_up(ceil_div(count, ceil_div(count, max(limit, 1))), multiple)


def fair_block(count: int, limit: int, multiple: int, workers: int) -> int:
    """A size as from `even_block`, but that gives all `workers` as many blocks, if each is to get one."""
    blocks = ceil_div(count, max(limit, 1))
    return round_up(ceil_div(count, round_up(blocks, workers) if blocks >= workers else blocks), multiple)


def tile_budget(total: int, threads: int, usual: int = TILE_ELEMENTS) -> int:
    """The work of one tile: less than `usual` where that would leave workers idle, within reason."""
    if threads == 1:
        return usual
    return max(min(usual, total // (threads * TILES_PER_THREAD)), usual // 8)


def rows_per_tile(rows: int, row_work: int, threads: int) -> int:
    return even_block(rows, tile_budget(rows * row_work, threads) // max(row_work, 1))


def merge_axes(
    shape: Sequence[int], strides: Sequence[Sequence[int]], least: int
) -> tuple[list[int], list[list[int]]]:
    """The same walk over several tensors in as few axes as can be, but at `least` so many."""
    axes: list[Sequence[int]] = []  # a size, and then each tensor's stride
    for size, *steps in zip(shape, *strides, strict=True):
        if size != 1:
            if axes and axes[-1][1:] == [step * size for step in steps]:
                size *= axes.pop()[0]
            axes.append([size, *steps])
    padding = [[1, *[0] * len(strides)]] * (least - len(axes))
    sizes, *merged = map(list, zip(*padding, *axes, strict=True))
    return sizes, merged


class Walk(NamedTuple):
    """The outer axes of a tensor: a size and a stride for each, innermost first."""

    axes: Words = 0
    rank: int = 0


def walk(sizes: Sequence[int], strides: Sequence[int]) -> Walk:
    if not any(strides):
        return Walk()
    axes = [0, 0] * len(sizes)
    axes[::2], axes[1::2] = sizes[::-1], strides[::-1]
    return Walk(array("q", axes), len(sizes))


@inline
def offset(outer: Walk, index: int) -> int:
    """Where the walk is after `index` steps in row-major order."""
    total = 0
    for axis in range(outer.rank):
        size = outer.axes[2 * axis]
        total += index % size * outer.axes[2 * axis + 1]
        index //= size
    return total
