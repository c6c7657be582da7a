"""PagedAttention: one call fills the cache, the next attends, and a third merges keys that were split.

A tile that attends is some tokens, one kv head and one split of the keys. It finds the runs of its tokens
that follow each other in one sequence. All the queries of a run, which are its rows, share each page.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from trinn.backends.cpu.kernels.base import CpuKernel
from trinn.backends.cpu.kernels.page_cache import (
    Arguments,
    Cache,
    Rotation,
    Rows,
    copy_turned,
    fill_pages,
    head_in_page,
    place_of,
)
from trinn.backends.cpu.kernels.page_products import (
    KEY_BLOCK,
    MASS,
    SUMS,
    TILE_ROWS,
    TILE_SPAN,
    TOP,
    Block,
    block_kernel,
)
from trinn.backends.cpu.kernels.tiling import TILES_PER_THREAD, ceil_div, round_up
from trinn.backends.cpu.native import SCRATCH_BYTES, Call, Native
from trinn.backends.cpu.records import FLOATS, WORDS, Floats, invoke, pointer, read
from trinn.backends.cpu.simd import (
    LINE,
    ONE,
    copy_bytes,
    flush_subnormals,
    fma,
    full,
    load,
    prefetch_floats,
    restore_subnormals,
    stay_rolled,
    store,
    store_part,
)
from trinn.backends.cpu.staging import LANES, inline
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ir import Node
from trinn.graph.ops.paged import PAGE
from trinn.graph.types import FLOAT32

_BLOCK_KERNELS = {is_half: block_kernel(is_half) for is_half in (False, True)}
_LOWEST = float(np.finfo(np.float32).min)

_TILE_ROWS = 16 * TILE_ROWS
"""The most queries of a tile. So many keep a core busy while their pages come from main memory."""

_SHORT_BLOCK = 4 * PAGE
"""The block of a run with few rows, which waits for memory. It is also how far ahead pages are fetched."""

_PAGES_AT = 4 * (TILE_ROWS * KEY_BLOCK + LINE)
_QUERIES_AT = _PAGES_AT + 8 * 2 * KEY_BLOCK // PAGE
"""Scratch holds the scores, the addresses of two blocks' pages, and then the queries and the states."""


@inline
def _finish(job: Arguments, state: Floats, stride: int, token: int, head: int) -> None:
    """Write one head's result, from its states in each split, which are `stride` apart."""
    top = job.sinks[head]
    for split in range(job.splits):
        top = max(top, state[split * stride + TOP])
    mass = math.exp(job.sinks[head] - top) * job.share if job.sinks[head] != -math.inf else 0.0
    for split in range(job.splits):
        own = state + split * stride
        own[TOP] = math.exp(own[TOP] - top) if own[TOP] != top else np.float32(1)
        mass += own[MASS] * own[TOP]
    target = job.target.first + (token * job.target.pitch + head * job.width)
    for column in range(0, job.width, LANES):
        sums = full(ONE, 0.0)
        for split in range(job.splits):
            stay_rolled()
            sums = fma(load(state + (split * stride + SUMS + column)), state[split * stride + TOP], sums)
        store_part(target + column, sums / mass, job.width - column)


@inline
def _attend_run(job: Arguments, token: int, count: int, head: int, split: int, scratch: int) -> None:
    (position, first), group, pitch = place_of(job.cache, token), job.group, job.pitch
    rows, pages, queries = (
        count * group,
        pointer(scratch + _PAGES_AT, WORDS),
        pointer(scratch + _QUERIES_AT, FLOATS),
    )
    states = queries + ceil_div((rows + TILE_ROWS) * job.depth + LANES, LINE) * LINE
    for row in range(rows):
        own, own_head, state = token + row // group, head * group + row % group, states + row * pitch
        source = job.q.first + (own * job.q.pitch + own_head * job.depth)
        prefetch_floats(source + 4 * job.q.pitch, job.depth)
        prefetch_floats(job.target.first + (own * job.target.pitch + own_head * job.width), job.width)
        copy_turned(job.turn, own, source, queries + row * job.depth, job.depth, job.scale)
        for index in range(0, pitch, LANES):
            stay_rolled()
            store(state + index, full(ONE, 0.0))
        state[TOP] = _LOWEST  # finite, so that scores of -inf have a weight of 0

    low, end = max(position + 1 - job.window, 0) // PAGE * PAGE, position + count
    length = ceil_div(end - low, job.splits * _SHORT_BLOCK) * _SHORT_BLOCK
    step, high = _SHORT_BLOCK if rows <= TILE_ROWS else KEY_BLOCK, min(low + (split + 1) * length, end)
    for key in range(low + split * length, high, step):
        for page in range(2 * step // PAGE):
            stay_rolled()
            pages[page] = head_in_page(job, first + min(key + page * PAGE, high - 1) // PAGE, head)
        block = Block(
            pages,
            min(high - key, step),
            queries,
            states,
            pitch,
            rows,
            group,
            position - key,
            job.window,
            job.depth,
            job.width,
            job.softcap,
            job.share,
        )
        invoke(job.attend_block, block, scratch)

    if job.splits > 1:
        partial = job.partial + ((split * job.kv_heads + head) * job.tokens + token) * group * pitch
        copy_bytes(partial, states, 4 * rows * pitch)
        return
    for row in range(rows):
        _finish(job, states + row * pitch, 0, token + row // group, head * group + row % group)


@Native
def attend_pages(arguments: int, tile: int, scratch: int) -> int:
    job = read(Arguments, arguments, 0)
    rest, split = divmod(tile, job.splits)
    bands = ceil_div(job.tokens, job.tile_tokens)
    head, band = divmod(rest, bands)
    token = (bands - 1 - band) * job.tile_tokens  # a prompt's last tokens take longest, so they go first
    stop, mode = min(token + job.tile_tokens, job.tokens), flush_subnormals(1)
    while token < stop:
        (position, first), count = place_of(job.cache, token), 1
        while token + count < stop and place_of(job.cache, token + count) == (position + count, first):
            count += 1
        _attend_run(job, token, count, head, split, scratch)
        token += count
    restore_subnormals(mode)
    return 0


@Native
def merge_splits(arguments: int, token: int, scratch: int) -> int:
    job = read(Arguments, arguments, 0)
    heads = job.kv_heads * job.group
    for head in range(heads):
        row = (head // job.group * job.tokens + token) * job.group + head % job.group
        _finish(job, job.partial + row * job.pitch, heads * job.tokens * job.pitch, token, head)
    return 0


def _state_pitch(op: ops.PagedAttention) -> int:
    return SUMS + round_up(op.width, max(TILE_SPAN, LINE))


def _tokens_in_scratch(op: ops.PagedAttention) -> int:
    rows = (SCRATCH_BYTES - _QUERIES_AT) // (4 * (op.depth + _state_pitch(op))) - TILE_ROWS - 1
    return rows // (op.heads // op.kv_heads)


class PagedAttention(CpuKernel[ops.PagedAttention]):
    reads_gaps = writes_gaps = True
    gapped_inputs = 3

    @staticmethod
    def refusal(op: ops.PagedAttention, node: Node) -> str | None:
        if node.inputs[0].dtype != FLOAT32:
            return f"there is no {node.inputs[0].dtype} kernel"
        return None if _tokens_in_scratch(op) > 0 else "a token does not fit in a worker's scratch memory"

    def _prepare(self, node: Node) -> None:
        self._fill, self._attend, self._merge = fill_pages.address, attend_pages.address, merge_splits.address
        self._attend_block = _BLOCK_KERNELS[self.op.is_half].address

    def _splits(self, tokens: int) -> int:
        """Few tokens have their keys split, so that every worker gets as many tiles."""
        tiles = tokens * self.op.kv_heads
        return (
            1 if tiles >= self.threads * TILES_PER_THREAD else self.threads // math.gcd(self.threads, tiles)
        )

    def workspace(self, inputs: ops.Types, outputs: ops.Types) -> int:
        tokens = inputs[0].sizes[0]
        splits = self._splits(tokens)
        return 4 * splits * tokens * self.op.heads * _state_pitch(self.op) if splits > 1 else 0

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        op, (q, k, v, pool, start, places, table, sinks, *angles) = self.op, inputs
        tokens, group, splits = q.shape[0], op.heads // op.kv_heads, self._splits(q.shape[0])
        fair = tokens * op.kv_heads // (2 * self.threads * TILES_PER_THREAD)
        tile_tokens = max(min(fair, _TILE_ROWS // group, _tokens_in_scratch(op)), 1)
        layer = start.address, op.words, 2 if op.is_half else 4
        turn = (
            Rotation(angles[0].address, angles[1].address, angles[0].shape[1], op.interleaved)
            if angles
            else Rotation()
        )
        arguments = Arguments(
            attend_block=self._attend_block,
            q=Rows(q.address, q.pitch),
            k=Rows(k.address, k.pitch),
            v=Rows(v.address, v.pitch),
            target=Rows(outputs[0].address, outputs[0].pitch),
            cache=Cache(
                pool.address, pool.shape[0], pool.shape[1], *layer, places.address, table.address, table.size
            ),
            turn=turn,
            sinks=sinks.address,
            partial=workspace.address if splits > 1 else 0,
            tokens=tokens,
            kv_heads=op.kv_heads,
            group=group,
            depth=op.depth,
            width=op.width,
            window=op.window or table.size * PAGE,
            scale=op.scale / (op.softcap or 1),
            softcap=op.softcap,
            share=0.5 ** (table.size * PAGE).bit_length(),
            pitch=_state_pitch(op),
            tile_tokens=tile_tokens,
            splits=splits,
        )
        complaint = f"the layer's start, or the place or a page of token {{}} of {tokens}, is out of range"
        return [
            Call(self._fill, arguments, ceil_div(tokens, PAGE) * op.kv_heads, complaint),
            Call(self._attend, arguments, ceil_div(tokens, tile_tokens) * op.kv_heads * splits),
            Call(self._merge, arguments, tokens if splits > 1 else 0),
        ]
