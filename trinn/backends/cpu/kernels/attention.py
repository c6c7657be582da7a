"""Attention, whose scores never leave the cache.

A tile is some queries of one head. It takes the keys a block at a time, and keeps for each query the
greatest score so far and the sum of the weights, rescaling the output whenever the greatest rises.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trinn.backends.cpu.kernels.base import CpuKernel
from trinn.backends.cpu.kernels.epilogue import plain_output
from trinn.backends.cpu.kernels.gemm import (
    MATRIX_SCRATCH,
    PANEL,
    ROWS,
    TILE_PRODUCTS,
    multiply,
    multiply_matrix,
)
from trinn.backends.cpu.kernels.normalization import exponentiate, rescale, row_maximum
from trinn.backends.cpu.kernels.packing import Packing, pack_panels, packed_floats, packing_call
from trinn.backends.cpu.kernels.tiling import Walk, ceil_div, even_block, offset, tile_budget, walk
from trinn.backends.cpu.native import Call, Native
from trinn.backends.cpu.records import FLOATS, Floats, exists, pointer, read
from trinn.backends.cpu.simd import ONE, flush_subnormals, fma, full, load, restore_subnormals, store
from trinn.backends.cpu.staging import LANES, inline
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ir import Node
from trinn.graph.ops.views import broadcast_strides

_KEY_BLOCK = 512
_MAX_QUERIES = 8 * ROWS
"""Together, scores that fill under a quarter of a 512 KB L2 cache."""

_LOWEST = float(np.finfo(np.float32).min)


class Matrices(NamedTuple):
    """A matrix for each head in the batch, with the strides between its rows and between its columns."""

    address: Floats = 0
    outer: Walk = Walk()
    pitch: int = 0
    stride: int = 0


class Arguments(NamedTuple):
    """Attention's arguments.

    `share` is a power of two that keeps the weights' total under 1, so the values' sum cannot overflow.
    `k` and `v` are packed in panels, once for all the heads and rows of the batch that share them.
    """

    multiply: int
    q: Matrices
    k: Matrices
    v: Matrices
    mask: Matrices
    target: Floats
    scale: float
    share: float
    heads: int
    queries: int
    keys: int
    depth: int
    width: int
    tile_queries: int


@inline
def _scale_and_mask(job: Arguments, scores: Floats, count: int, head: int, query: int, key: int) -> None:
    mask = job.mask
    row = mask.address + (offset(mask.outer, head) + query * mask.pitch + key * mask.stride)
    scale, same = job.scale, full(ONE, row[0] if exists(mask.address) else 0.0)
    for index in range(0, count, LANES):
        store(scores + index, fma(load(scores + index), scale, load(row + index) if mask.stride else same))


@Native
def attend(arguments: int, tile: int, scratch: int) -> int:
    job = read(Arguments, arguments, 0)
    head, block = divmod(tile, ceil_div(job.queries, job.tile_queries))  # heads are counted through the batch
    query = block * job.tile_queries
    rows = min(job.tile_queries, job.queries - query)
    position = (head // job.heads * job.queries + query) * job.heads + head % job.heads
    q = job.q.address + (offset(job.q.outer, head) + query * job.q.pitch)
    target, pitch = job.target + position * job.width, job.heads * job.width
    k, v = job.k.address + offset(job.k.outer, head), job.v.address + offset(job.v.outer, head)
    tops, absent = pointer(scratch + MATRIX_SCRATCH, FLOATS), pointer(0, FLOATS)
    masses, scores = tops + _MAX_QUERIES, tops + 2 * _MAX_QUERIES

    for key in range(0, max(job.keys, 1), _KEY_BLOCK):
        count = min(_KEY_BLOCK, job.keys - key)
        length = ceil_div(count, PANEL) * PANEL
        output, panels = plain_output(scores, length, absent), k + key * job.depth
        multiply_matrix(
            job.multiply,
            q,
            job.q.pitch,
            job.depth,
            panels,
            job.depth * PANEL,
            output,
            (0, rows, 0, length),
            scratch,
        )
        for row in range(rows if count else 0):
            weights = scores + row * length
            _scale_and_mask(job, weights, count, head, query + row, key)
            # A finite floor gives masked keys a weight of 0, not NaN, even if the whole block is masked.
            top = max(row_maximum(weights, count), tops[row] if key else _LOWEST)
            mass = exponentiate(weights, weights, count, top, job.share)
            if key:
                shrink = math.exp(tops[row] - top)
                rescale(target + row * pitch, job.width, shrink)
                mass += masses[row] * shrink
            tops[row], masses[row] = top, mass
        output, panels = plain_output(target, pitch, target if key else absent), v + key * PANEL
        mode = flush_subnormals(1)  # the weights are at most 1, and many are all but subnormal
        multiply_matrix(
            job.multiply,
            scores,
            length,
            count,
            panels,
            job.keys * PANEL,
            output,
            (0, rows, 0, job.width),
            scratch,
        )
        restore_subnormals(mode)
    for row in range(rows if job.keys else 0):
        rescale(target + row * pitch, job.width, 1 / masses[row])
    return 0


class Attention(CpuKernel[ops.Attention]):
    def _prepare(self, node: Node) -> None:
        self._kernel, self._multiply, self._pack = attend.address, multiply.address, pack_panels.address

    def workspace(self, inputs: ops.Types, outputs: ops.Types) -> int:
        k, v = inputs[1].sizes, inputs[2].sizes
        keys, depth, width = v[1], k[3], v[3]
        return _packed_bytes(k, depth, keys) + _packed_bytes(v, keys, width)

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        q, k, v, *masks = inputs
        (batch, queries, heads, width), keys, depth = outputs[0].shape, v.shape[1], q.shape[3]
        stack, after_k = (batch, heads), workspace.address + _packed_bytes(k.shape, depth, keys)
        k_calls, packed_k = self._packed(k, depth, keys, stack, workspace.address, is_flipped=True)
        v_calls, packed_v = self._packed(v, keys, width, stack, after_k, is_flipped=False)
        mask = Matrices()
        if masks and keys:
            *steps, pitch, stride = broadcast_strides(masks[0].shape, 4)
            mask = Matrices(masks[0].address, walk(stack, steps), pitch, stride)
        per_query = max(keys * (depth + width), 1)
        budget = tile_budget(batch * heads * queries * per_query, self.threads, TILE_PRODUCTS)
        tile_queries = even_block(queries, min(max(budget // per_query, 4 * ROWS), _MAX_QUERIES), ROWS)
        addresses = _by_head(q, stack), packed_k, packed_v, mask, outputs[0].address
        factors = self.op.scale, 0.5 ** keys.bit_length()
        sizes = heads, queries, keys, depth, width
        arguments = Arguments(self._multiply, *addresses, *factors, *sizes, tile_queries)
        return [
            *k_calls,
            *v_calls,
            Call(self._kernel, arguments, batch * heads * ceil_div(queries, tile_queries)),
        ]

    def _packed(
        self, x: Tensor, rows: int, columns: int, stack: tuple[int, int], target: int, *, is_flipped: bool
    ) -> tuple[list[Call], Matrices]:
        """Pack each of the keys' or values' own heads once, and say where each head of `stack` finds it."""
        (batch, heads), (own_batch, _, own_heads, _) = stack, x.shape
        source, floats = _by_head(x, (own_batch, own_heads)), packed_floats(rows, columns)
        packing = Packing(source.address, source.outer, source.pitch, is_flipped, rows, columns, target)
        per_batch = own_heads * floats if own_batch > 1 else 0
        outer = walk((batch, own_heads, heads // own_heads), (per_batch, floats, 0))
        return packing_call(self._pack, packing, own_batch * own_heads), Matrices(target, outer)


def _packed_bytes(shape: Sequence[int], rows: int, columns: int) -> int:
    """Count the bytes of a packed matrix for each head of [batch, positions, heads, width]."""
    batch, _, heads, _ = shape
    return 4 * batch * heads * packed_floats(rows, columns)


def _by_head(tensor: Tensor, stack: tuple[int, int]) -> Matrices:
    """Take [batch, positions, heads, width] as a `stack` of matrices. An axis of size 1 repeats."""
    per_batch, per_position, per_head, _ = broadcast_strides(tensor.shape, 4)
    return Matrices(tensor.address, walk(stack, (per_batch, per_head)), per_position, 1)
