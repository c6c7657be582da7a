"""PagedAttention: see `cl/paged.cl`."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trinn.backends.gpu.context import PlanContext
from trinn.backends.gpu.launches import ABSENT, Argument, Check, Launch, ProgramSource, storage_macro
from trinn.backends.gpu.limits import Limits, ceil_div, too_few_threads
from trinn.backends.gpu.structs import pack_shape
from trinn.backends.gpu.support import Support
from trinn.graph import ops
from trinn.graph.ir import Node
from trinn.graph.ops.paged import PAGE
from trinn.graph.types import DType

_FEW_TOKENS = 64
"""A step with no more is likely to decode, so its work-groups have rows for one token only."""

_MOST_SPLITS = 32
"""Each thread that merges reads them all."""


class Team(NamedTuple):
    """A work-group of `cl/attend_runs.cl`: its queries, the most numbers in each, and its threads."""

    rows: int
    depth: int
    threads: int

    @property
    def local_bytes(self) -> int:
        return 4 * self.rows * (self.depth + self.threads + 2) + self.threads + 32


def _team(op: ops.PagedAttention, limits: Limits, wanted_rows: int) -> Team | None:
    """The best that fits the device, if any does. It has a thread for each column of a usual head."""
    depth = ceil_div(op.depth, 64) * 64
    sizes = [threads for threads in (128, 64, 32, PAGE) if threads < 2 * max(op.width, 64)]
    heights = [rows for rows in (16, 8, 4, 1) if rows < 2 * max(wanted_rows, 4)]
    teams = (Team(rows, depth, threads) for threads in sizes for rows in heights)
    fitting = (x for x in teams if x.threads <= limits.group_size and x.local_bytes <= limits.local_bytes)
    return next(fitting, None)


class _Middle(NamedTuple):
    """The launch that attends. A work-group has `heads` heads, and `splits` of them would fill the device."""

    entry: str
    threads: int
    macros: dict[str, int]
    grid: tuple[int, ...]
    heads: int
    splits: int


def _by_tokens(op: ops.PagedAttention, limits: Limits, tokens: int, window: int) -> _Middle | None:
    """Plan `cl/attend_tokens.cl`, if the step is likely to decode, and a thread can hold its share."""
    threads = limits.threads // (1 if 68 * limits.threads + 2048 <= limits.local_bytes else 2)
    fits = max(op.depth, op.width) <= 128 and op.width % 4 == 0 and threads >= 32
    if not (limits.is_gpu and fits and tokens <= _FEW_TOKENS):
        return None
    sizes = {"MOST_DEPTH": ceil_div(op.depth, 32) * 32, "MOST_WIDTH": ceil_div(op.width, 32) * 32}
    grid = tokens, op.kv_heads, ceil_div(op.heads // op.kv_heads, 4), 1
    splits = min(2 * limits.compute_units // math.prod(grid), ceil_div(window, PAGE * threads // 32))
    macros = sizes | {"SOFTCAP": int(bool(op.softcap)), "RESIDENT": 1 + (op.is_half and op.width <= 64)}
    return _Middle("attend_tokens", threads, macros, grid, 4, splits)


def _by_runs(op: ops.PagedAttention, limits: Limits, tokens: int, window: int) -> _Middle:
    """Plan `cl/attend_runs.cl`."""
    group, is_prompt = op.heads // op.kv_heads, limits.is_gpu and tokens > _FEW_TOKENS
    if (team := _team(op, limits, tokens if is_prompt else group)) is None:
        raise too_few_threads(op.name, limits.group_size)
    heads = min(group, team.rows)
    grid = (tokens, op.kv_heads, ceil_div(group, heads), ceil_div(op.width, team.threads))
    working = math.prod(grid) // (team.rows // heads if is_prompt else 1)
    splits = min(limits.busy_threads // (working * team.threads), window // team.threads)
    return _Middle(
        "attend_runs", team.threads, {"ROWS": team.rows, "MOST_DEPTH": team.depth}, grid, heads, splits
    )


def _takes(op: ops.PagedAttention, dtype: DType, limits: Limits) -> bool:
    return dtype in (np.float32, np.float16, np.int32, np.uint32)


def _objection(op: ops.PagedAttention, node: Node, limits: Limits) -> str | None:
    return None if _team(op, limits, 1) else "a head does not fit a work-group"


@Support(ops.PagedAttention, takes=_takes, objection=_objection, gapped_inputs=3, has_large_scratch=True)
def plan_paged_attention(op: ops.PagedAttention, context: PlanContext) -> Iterator[Launch]:
    (q, k, v, pool, start, places, table, sinks, *angles), y = context.inputs, context.output
    tokens, limits = q.shape[0], context.limits
    macros = storage_macro(q), ("HALF_CACHE", int(op.is_half))
    window = min(op.window, table.size * PAGE) or table.size * PAGE
    is_alike = op.is_half == (q.dtype == np.float16)
    middle = _by_tokens(op, limits, tokens, window) if is_alike else None
    entry, threads, own_macros, grid, heads, splits = middle or _by_runs(op, limits, tokens, window)
    splits = max(min(splits, _MOST_SPLITS), 1) if context.may_slice else 1
    states = context.scratch(tokens, op.heads, splits, op.width + 2)

    layer = struct.pack(
        "13i3f",
        *(tokens, op.kv_heads, op.heads // op.kv_heads, op.depth, op.width, window),
        *(angles[0].shape[1] if angles else 0, op.interleaved),
        *(*pool.shape, op.words, table.size, splits),
        *(op.scale / (op.softcap or 1), op.softcap, 0.5 ** (table.size * PAGE).bit_length()),
    )
    shared: list[Argument] = [layer, pool, start, places, table, *(angles or [ABSENT, ABSENT])]
    check = Check(f"the layer's start, or the place or a page of token {{}} of {tokens}, is out of range")
    plain = ProgramSource(("paged", "page_ends"), limits.threads, macros)
    teams = ProgramSource(("paged", entry), threads, (*macros, *own_macros.items()))
    yield Launch.over(k.size + v.size, plain, "fill_pages", [*shared, k, k.pitch, v, v.pitch, check])
    arguments = [*shared, q, q.pitch, states, pack_shape((*grid, splits)), heads, check]
    yield Launch(teams, entry, math.prod(grid) * splits, arguments)
    yield Launch.over(y.size, plain, "merge_splits", [layer, states, sinks, y, y.pitch])
