"""Attention, with its masks, caches and shared heads."""

from __future__ import annotations

import functools
import math

import numpy as np
from onnx import TensorProto

from trinn.errors import ModelError
from trinn.graph import builder, ops
from trinn.graph.composites import repeated_heads
from trinn.graph.ir import Value, apply, as_value, constant, elementwise
from trinn.graph.narrow import kind_of
from trinn.graph.onnx.operators.common import choice
from trinn.graph.onnx.registry import lowers
from trinn.graph.ops.base import require_rank
from trinn.graph.sizes import (
    Size,
    along,
    as_vector,
    merge_from,
    positions,
    quotient,
    reshaped,
    size_of,
    sizes_of,
)
from trinn.graph.types import FLOAT32, INT64, DType
from trinn.graph.widening import narrowed

_SWAP = (0, 2, 1, 3)
"""Between [batch, heads, positions, depth], as ONNX has it, and [batch, positions, heads, depth]."""


def _attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = TensorProto.FLOAT,
    output_count: int,
    pads_mask: bool,
) -> list[Value]:
    if (past_k is None) != (past_v is None):
        raise ModelError("it needs both past keys and past values, or neither")
    if softcap < 0:
        raise ModelError(f"softcap cannot be negative, got {softcap}")
    dtype, is_flat = q.dtype, q.rank == 3
    wide = np.promote_types(dtype, np.float64 if softmax_precision == TensorProto.DOUBLE else FLOAT32)
    q, k, v = _by_head(q, q_num_heads), _by_head(k, kv_num_heads, past_k), _by_head(v, kv_num_heads, past_v)
    queries, keys = size_of(q, 2), size_of(k, 2)

    biases = [] if mask is None else [_as_bias(_padded(mask, keys) if pads_mask else mask, wide)]
    reach = left_window_size, 0 if is_causal else right_window_size
    limits = _limits(queries, keys, 0 if past_k is None else size_of(past_k, 2), lengths, reach)
    biases += [_as_bias(allowed, wide) for allowed in limits]
    bias = functools.reduce(Value.__add__, biases) if biases else None
    may_mask_all = mask is not None or lengths is not None or left_window_size >= 0

    operands = [builder.cast(each, wide) for each in (q, k, v)]
    hidden = bias if may_mask_all else None
    if softcap or output_count > 3:
        stages = score_stages(operands[0], operands[1], bias, scale, softcap)
        stages[3] = _zero_if_all_masked(stages[3], hidden)
        y = weighted(stages[3], operands[2])
        extras = [builder.cast(choice("qk_matmul_output_mode", qk_matmul_output_mode, stages), dtype)]
    else:
        y, extras = (
            _zero_if_all_masked(attend(operands[0], operands[1], operands[2], bias, scale), hidden),
            [],
        )
    return [narrowed(merge_heads(y) if is_flat else y, dtype), k, v, *extras]


lowers("Attention", since=23)(functools.partial(_attention, pads_mask=False))
lowers("Attention", since=24)(functools.partial(_attention, pads_mask=True))


def attend(q: Value, k: Value, v: Value, bias: Value | None, scale: float | None) -> Value:
    """Attention as one core op. The operands and the result are [batch, heads, positions, depth]."""
    q, scale = _scaled(q, scale)
    heads, shared = q.shape[1], k.shape[1]
    if isinstance(heads, int) and isinstance(shared, int) and 0 < shared <= heads:
        op = ops.Attention(scale, group=heads // shared)
    else:
        op, k, v = ops.Attention(scale), repeated_heads(k, q), repeated_heads(v, q)
    inputs = [builder.transpose(each, _SWAP) for each in (q, k, v)]
    return builder.transpose(apply(op, *inputs, *filter(None, [bias])), _SWAP)


def score_stages(
    q: Value, k: Value, bias: Value | None, scale: float | None, softcap: float
) -> dict[int, Value]:
    """The scores after each step: 0 the product, 1 the cap, 2 the bias and 3 the softmax."""
    q, scale = _scaled(q, scale)
    products = builder.matmul(q * scale, builder.transpose(repeated_heads(k, q), (0, 1, 3, 2)))
    capped = elementwise("tanh", products / softcap) * softcap if softcap else products
    biased = capped if bias is None else capped + bias
    return dict(enumerate([products, capped, biased, builder.softmax(biased)]))


def weighted(weights: Value, v: Value) -> Value:
    """The values, summed with the weights that `score_stages` ends with."""
    return builder.matmul(weights, repeated_heads(v, weights))


def split_heads(x: Value, heads: int) -> Value:
    """From [batch, positions, heads * depth] to [batch, heads, positions, depth]."""
    *leading, width = sizes_of(x)
    return builder.transpose(reshaped(x, *leading, heads, quotient(width, heads)), _SWAP)


def merge_heads(x: Value) -> Value:
    """The inverse of `split_heads`."""
    return merge_from(builder.transpose(x, _SWAP), 2)


def _by_head(x: Value, heads: int, past: Value | None = None) -> Value:
    """[batch, heads, positions, depth], with the past positions first."""
    if x.rank == 3:
        if heads < 1:
            raise ModelError("inputs of rank 3 need q_num_heads and kv_num_heads")
        x = split_heads(x, heads)
    require_rank(x.type, 4, "each of Q, K and V")
    return x if past is None else builder.concat([past, x], 2)


def _scaled(q: Value, scale: float | None) -> tuple[Value, float]:
    """The default scale goes into the queries if only a request tells their depth."""
    if scale is not None:
        return q, scale
    if isinstance(depth := size_of(q, 3), int):
        return q, 1 / math.sqrt(max(depth, 1))
    return q / elementwise("sqrt", builder.cast(depth, q.dtype)), 1.0


def _padded(mask: Value, keys: Size) -> Value:
    """A mask that is too short hides the keys beyond it."""
    missing = builder.relu(as_value(keys, INT64) - size_of(mask, -1))
    widths = reshaped(as_vector([0, 0] * (mask.rank - 1) + [0, missing]), mask.rank, 2)
    padded = builder.pad(mask, widths, fill=-math.inf if kind_of(mask.dtype) == "f" else 0)
    return reshaped(padded, *sizes_of(mask)[:-1], keys)


def _as_bias(mask: Value, dtype: DType) -> Value:
    if kind_of(mask.dtype) == "b":
        return elementwise("where", mask, constant(0, dtype), -math.inf)
    return builder.cast(mask, dtype)


def _limits(
    queries: Size, keys: Size, past: Size, lengths: Value | None, reach: tuple[int, int]
) -> list[Value]:
    """Whether a query may see a key, by each rule that applies. A negative reach is no limit."""
    columns, rows = positions(keys), along(positions(queries), 0, 2)
    limits = [] if lengths is None else [elementwise("less", columns, along(lengths, 0, 4))]
    own = rows + (past if lengths is None else along(lengths, 0, 4) - queries)
    behind, ahead = reach
    if behind >= 0:
        limits.append(elementwise("less_equal", own - behind, columns))
    if ahead >= 0:
        limits.append(elementwise("less_equal", columns - ahead, own))
    return limits


def _zero_if_all_masked(rows: Value, bias: Value | None) -> Value:
    """A query that may see no key gives zeros, where the softmax gives NaN."""
    if bias is None:
        return rows
    is_all_masked = elementwise("equal", builder.reduce(bias, "max", [-1], keep_axes=True), -math.inf)
    return elementwise("where", is_all_masked, 0, rows)
