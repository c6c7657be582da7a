"""Attention: one fused kernel where a head fits local memory, and otherwise two products."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trinn.backends.gpu.context import PlanContext
from trinn.backends.gpu.elementwise import Epilogue
from trinn.backends.gpu.launches import ABSENT, Launch, ProgramSource, Struct, storage_macro
from trinn.backends.gpu.limits import Limits, ceil_div
from trinn.backends.gpu.products import CHUNK_BYTES, Product, multiply
from trinn.backends.gpu.rows import softmax
from trinn.backends.gpu.strides import Sizes, broadcast_strides_of
from trinn.backends.gpu.structs import Matrices, pack_shape
from trinn.backends.gpu.support import Support, floats
from trinn.backends.tensor import Tensor, strides_with_pitch
from trinn.graph import ops
from trinn.graph.ir import Node
from trinn.graph.types import FLOAT32, TensorType

LANES = 4
"""How many threads of `cl/attention.cl` share a query."""

PLAIN_QUADS = 4
"""How much of a result a thread of `cl/plain_attention.cl` holds. Small GPUs have few registers."""

TENSOR_THREADS, TENSOR_BYTES = 128, 48 << 10
"""The least work-group of `cl/tensor_attention.cl`, and the most local memory that it takes on any device."""


class Block(NamedTuple):
    """The longest head that a program takes, how many keys it holds at once, and its work-group."""

    head: int
    keys: int
    threads: int

    @property
    def queries(self) -> int:
        return self.threads // LANES

    @property
    def local_bytes(self) -> int:
        return 4 * ((self.queries + self.keys) * (self.head + 4) + self.queries * (self.keys + 9))


BLOCKS = [
    Block(head, keys, threads)
    for threads in (128, 64, 32)
    for head, keys in ((32, 64), (64, 64), (64, 32), (128, 32))
]


def fused_block(limits: Limits, inputs: ops.Types) -> Block | None:
    """The block for the fused kernel, if the heads' sizes are known and it fits the device."""
    sizes = [tensor.dims[-1] if tensor.dims else None for tensor in inputs[:3]]
    for block in BLOCKS:
        is_long_enough = all(isinstance(size, int) and size <= block.head for size in sizes)
        if is_long_enough and block.local_bytes <= limits.local_bytes and block.threads <= limits.group_size:
            return block
    return None


def _objection(op: ops.Attention, node: Node, limits: Limits) -> str | None:
    if any(mask.dtype != FLOAT32 for mask in node.inputs[3:]):
        return "a mask must be float32"
    if node.inputs[0].dtype != FLOAT32 and not fused_block(limits, node.input_types):
        return "float16 attention needs heads that are known to fit local memory"
    return None


@Support(
    ops.Attention, floats, objection=_objection, gapped_inputs=3, writes_gaps=False, has_large_scratch=True
)
def plan_attention(op: ops.Attention, context: PlanContext) -> Iterator[Launch]:
    block = fused_block(context.limits, context.types)
    is_cramped = not context.may_slice and context.limits.group_size < BLOCKS[-1].threads
    if block or is_cramped:
        yield _fused(op, context, block)
    else:
        yield from _in_steps(op, context)


def _fused(op: ops.Attention, context: PlanContext, block: Block | None) -> Launch:
    """Plan one kernel. There is no block where the driver turns out to allow too few threads for any."""
    q, k, v, mask = [*context.inputs, ABSENT][:4]
    (batch, queries, heads, width), keys, depth = context.output.shape, v.shape[1], q.shape[3]
    stack = _stack_of_heads(context.output, k, v)
    operands = [_by_head(tensor, stack) for tensor in (q, k, v, context.output)]
    mask_strides = broadcast_strides_of(mask, 4)

    def has_runs_of(count: int) -> bool:
        return all(each.has_runs_of(count) for each in operands) and depth % count == width % count == 0

    is_whole = context.limits.is_gpu and has_runs_of(4)
    size = ("HEAD", block.head) if block else ("QUADS_EACH", PLAIN_QUADS)
    macros: tuple[tuple[str, Any], ...] = (storage_macro(q), size, ("WHOLE_QUADS", int(is_whole)))
    if block is None:
        source = ProgramSource(("heads", "plain_attention"), context.limits.threads, macros)
        grid = (*stack, ceil_div(width, 4 * PLAIN_QUADS) * queries)
    elif keys and _has_tensor_cores(context.limits, q) and has_runs_of(CHUNK_BYTES // q.dtype.itemsize):
        kind = "NO_MASK" if mask is ABSENT else "MASK_OF_PAIRS" if mask_strides[2] else "MASK_OF_KEYS"
        macros += ("MASK", kind), ("MASK_STEP", mask_strides[3])
        source = _tensor_source(context.limits, q, block.head, batch * heads * queries, macros)
        grid = (*stack, ceil_div(queries, source.threads // 2))
    else:
        source = ProgramSource(("heads", "attention"), block.threads, (*macros, ("KEYS", block.keys)))
        grid = (*stack, ceil_div(queries, block.queries))
    fields = [
        field for each in operands[:3] for field in each.fields(inner_axes=1, shared_with=context.output)
    ]
    fields += operands[3].fields(inner_axes=1)
    fields += Matrices(mask, _grouped(stack, *mask_strides[:2]), *mask_strides[2:]).fields(inner_axes=1)
    fields += [pack_shape(grid), queries, keys, depth, width, np.float32(op.scale)]
    groups = math.prod(grid) if block else ceil_div(math.prod(grid), source.threads)
    return Launch(source, source.files[-1], groups, [Struct(fields)])


def _has_tensor_cores(limits: Limits, q: Tensor) -> bool:
    if q.dtype == FLOAT32:
        return limits.has_fast_doubles and limits.group_size >= 2 * TENSOR_THREADS
    return limits.has_ptx and limits.local_bytes >= TENSOR_BYTES and limits.group_size >= TENSOR_THREADS


def _tensor_source(
    limits: Limits, q: Tensor, head: int, queries: int, macros: Sequence[tuple[str, Any]]
) -> ProgramSource:
    """Two warpgroups that share their keys read half as much, which pays once the device is full."""
    files = ["heads", "tensor_cores", "tensor_attention"]
    if not limits.is_hopper:
        return ProgramSource(tuple(files), TENSOR_THREADS, (*macros, ("KEYS", 64 if head <= 64 else 32)))
    if q.dtype == FLOAT32:  # it takes all the registers, and the group must fetch 8 rows or more at once
        threads = max(TENSOR_THREADS, 2 * head)
        return ProgramSource(tuple(files), threads, (*macros, ("KEYS", 32), ("RESIDENT", 256 // threads)))
    files.insert(2, "warpgroups")
    is_full = queries >= 2 * TENSOR_THREADS * limits.compute_units and limits.group_size >= 2 * TENSOR_THREADS
    threads = TENSOR_THREADS * (1 + is_full)
    resident = (512 if head <= 64 else 256) // threads
    return ProgramSource(tuple(files), threads, (*macros, ("KEYS", 64), ("RESIDENT", resident)))


def _in_steps(op: ops.Attention, context: PlanContext) -> Iterator[Launch]:
    """Two products, with the scores of every head in the workspace between them."""
    q, k, v, *masks = context.inputs
    (batch, queries, heads, width), keys, depth = context.output.shape, v.shape[1], q.shape[3]
    stack = _stack_of_heads(context.output, k, v)
    padded = context.scratch(batch, heads, queries, ceil_div(keys, 4) * 4)
    shape = (batch, heads, queries, keys)
    scores = Tensor(
        TensorType(FLOAT32, shape), padded.buffer, padded.offset, strides_with_pitch(shape, padded.pitch)
    )
    if keys:
        by_key = _by_head(k, stack)
        similarities = Product(
            batch=stack,
            rows=queries,
            columns=keys,
            depth=depth,
            a=_by_head(q, stack),
            b=by_key._replace(pitch=1, step=by_key.pitch),
            row_shifts=_grouped(stack, heads * queries, queries),
            column_shifts=(0, 0, 0),
        )
        yield from multiply(context, similarities, Epilogue(scores))
        yield softmax(context.limits, scores, scores, scale=op.scale, mask=masks[0] if masks else ABSENT)
    mixture = Product(
        batch=stack,
        rows=queries,
        columns=width,
        depth=keys,
        a=Matrices(scores, _grouped(stack, *scores.strides[:2]), scores.pitch),
        b=_by_head(v, stack),
        row_shifts=(queries, 0, 0),
        column_shifts=_grouped(stack, 0, width),
    )
    y = context.output
    joined_heads = Tensor(TensorType(FLOAT32, (batch, queries, heads * width)), y.buffer, y.offset)
    yield from multiply(context, mixture, Epilogue(joined_heads))


def _stack_of_heads(y: Tensor, k: Tensor, v: Tensor) -> Sizes:
    """Count the heads of `y` along three axes: the batch, the head of keys, and the group that shares it."""
    (batch, _, heads, _), groups = y.shape, max(k.shape[2], v.shape[2])
    return batch, groups, heads // groups


def _grouped(stack: Sizes, per_batch: int, per_head: int) -> Sizes:
    """Give the strides along `stack` of something that each head of queries has to itself."""
    return per_batch, stack[2] * per_head, per_head


def _by_head(tensor: Tensor, stack: Sizes) -> Matrices:
    """Take [batch, positions, heads, width] as a matrix for each place in `stack`. A size of 1 repeats."""
    per_batch, per_position, per_head, _ = broadcast_strides_of(tensor, 4)
    is_shared = tensor.shape[2] == stack[1]
    strides = (per_batch, per_head, 0) if is_shared else _grouped(stack, per_batch, per_head)
    return Matrices(tensor, strides, per_position)
