"""GroupQueryAttention: causal attention over a cache in which each row of the batch has its own length."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trinn.errors import ModelError
from trinn.graph import builder
from trinn.graph.cached_attention import CachedAttention, note, uncast
from trinn.graph.composites import cut, split_into, where_less
from trinn.graph.ir import Value, as_value, constant, elementwise
from trinn.graph.onnx.domains import MICROSOFT
from trinn.graph.onnx.microsoft.attention import by_head, hiding
from trinn.graph.onnx.microsoft.caches import Cache, Codec, Rows
from trinn.graph.onnx.microsoft.rotary import rotated
from trinn.graph.onnx.operators.attention import attend, merge_heads, score_stages, weighted
from trinn.graph.onnx.operators.common import choice
from trinn.graph.onnx.operators.norms import rms_normalization
from trinn.graph.onnx.registry import lowers
from trinn.graph.ops import PagedAttention
from trinn.graph.ops.base import require_rank, require_shape
from trinn.graph.sizes import (
    Size,
    as_vector,
    positions,
    quotient,
    require_size,
    reshaped,
    size_from,
    size_of,
    sizes_of,
)
from trinn.graph.types import FLOAT32, INT64
from trinn.graph.widening import narrowed, widened

_CACHE = "bfloat16|float16|float|double|int8|uint8"


@lowers(
    "GroupQueryAttention",
    domain=MICROSOFT,
    types=f"T T T {_CACHE} {_CACHE} int32 int32 T T int64 T T float float T T int32 -> T {_CACHE} {_CACHE} T",
)
def group_query_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    seqlens_k: Value | None = None,
    total_sequence_length: Value | None = None,
    cosines: Value | None = None,
    sines: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
    output_count: int,
) -> list[Value]:
    """The present cache is as long as the past one, or as `total_sequence_length` if that is longer."""
    if seqlens_k is None or total_sequence_length is None:
        raise ModelError("it needs seqlens_k and total_sequence_length")
    if softcap < 0:
        raise ModelError(f"softcap cannot be negative, got {softcap}")
    if local_window_size == 0 or (local_window_size > 0 and not causal):
        raise ModelError(
            f"local_window_size must be -1, or positive if it is causal, got {local_window_size}"
        )
    q, k, v = _projections(q, k, v, num_heads, kv_num_heads)
    if q_norm_weight:
        q = rms_normalization(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
    if k_norm_weight:
        k = rms_normalization(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon)
    total, unturned, pasts = size_from(total_sequence_length), (q, k, v), (past_k, past_v)
    rows = Rows.of(q, k, seqlens_k, query_seqlens, total)

    if do_rotary:
        if cosines is None or sines is None:
            raise ModelError("do_rotary needs the tables of cosines and sines")
        ids = rows.query_positions if position_ids is None else _given_positions(position_ids, q, total)
        q = rotated(q, ids, cosines, sines, num_heads, rotary_interleaved)
        k = k if k.shape[2] == 0 else rotated(k, ids, cosines, sines, kv_num_heads, rotary_interleaved)

    k_codec = Codec.of(k_quant_type, k_scale, kv_cache_bit_width, k)
    v_codec = Codec.of(v_quant_type, v_scale, kv_cache_bit_width, v)
    k, v = k_codec.encoded(k), v_codec.encoded(v)
    past_k, past_v = _pasts(past_k, past_v, k)
    if sliding_window_cache:
        cache = Cache.sliding(rows, size_of(past_k, 2), size_of(k, 2), local_window_size)
    else:
        cache = Cache.growing(rows, size_of(past_k, 2), total)
    is_visible = _visible(rows, cache, causal, local_window_size)
    zero = constant(0, np.promote_types(q.dtype, FLOAT32))
    bias = hiding(is_visible, zero if attention_bias is None else cache.columns(widened(attention_bias)))
    presents = [cache.kept(past_k, k), cache.kept(past_v, v)]
    k = k_codec.decoded(cache.attended(past_k, k), q.dtype)
    v = v_codec.decoded(cache.attended(past_v, v), q.dtype)

    if head_sink or smooth_softmax == 1:
        k, v, bias = _with_sink(q, k, v, bias, widened(head_sink) if head_sink else zero)
    if not softcap and output_count < 4:
        results = [merge_heads(attend(q, k, v, bias, scale or None)), *presents]
    else:
        stages = score_stages(widened(q), widened(k), bias, scale or None, softcap)
        results = [narrowed(merge_heads(weighted(stages[3], widened(v))), q.dtype), *presents]
    if output_count == 4:
        scores = cut(choice("qk_output", qk_output, {1: stages[2], 2: stages[3]}), 3, 0, cache.used)
        results.append(narrowed(cut(elementwise("where", is_visible, scores, 0), 3, 0, total), q.dtype))

    depth = q.shape[3]
    is_plain = causal and not (attention_bias or query_seqlens or k_codec.bits or v_codec.bits)
    has_own_positions = position_ids is None or position_ids.name == "position_ids"
    if is_plain and has_own_positions and pasts[0] and pasts[1] and isinstance(depth, int) and depth:
        window, is_interleaved = max(local_window_size, 0), bool(rotary_interleaved)
        sizes = num_heads, kv_num_heads, depth, depth
        op = PagedAttention(*sizes, scale or depth**-0.5, window, softcap, is_interleaved)
        sinks = head_sink or (constant(np.zeros(num_heads, FLOAT32)) if smooth_softmax == 1 else None)
        tables = (cosines, sines) if do_rotary and cosines and sines else None
        shape = -1, 1, num_heads * depth
        given = uncast(pasts[0]), uncast(pasts[1])
        note(CachedAttention(op, results[0], shape, *unturned, given, sinks, tables))
    return results


def _projections(q: Value, k: Value | None, v: Value | None, heads: int, kv_heads: int) -> Sequence[Value]:
    """Each as [batch, heads, positions, depth]. Without keys and values, `q` holds all three side by side."""
    if min(heads, kv_heads) < 1 or heads % kv_heads:
        raise ModelError(f"num_heads must be a multiple of kv_num_heads, got {heads} and {kv_heads}")
    if k is None and v is None:
        require_rank(q.type, 3, "the packed input")
        depth = quotient(size_of(q, 2), heads + 2 * kv_heads)
        q, k, v = split_into(q, 2, [depth * heads, depth * kv_heads, depth * kv_heads])
    if k is None or v is None:
        raise ModelError("it needs both keys and values, or neither")
    return by_head(q, heads), by_head(k, kv_heads), by_head(v, kv_heads)


def _pasts(past_k: Value | None, past_v: Value | None, k: Value) -> tuple[Value, Value]:
    if past_k is None and past_v is None:
        return cut(k, 2, 0, 0), cut(k, 2, 0, 0)
    if past_k is None or past_v is None:
        raise ModelError("it needs both past keys and past values, or neither")
    require_rank(past_k.type, 4, "the past keys")
    require_shape(past_v.type, past_k.shape, "the past values")
    return past_k, require_size(past_v, 2, size_of(past_k, 2), "the past keys and values differ")


def _given_positions(ids: Value, q: Value, total: Size) -> Value:
    """In a first prompt, only the first of them counts."""
    queries = size_of(q, 2)
    from_first = builder.gather(builder.reshape(ids, [-1]), [[0]]) + positions(queries)
    return where_less(as_value(queries, INT64), total, ids, from_first)


def _visible(rows: Rows, cache: Cache, is_causal: int, window: int) -> Value:
    """Whether each query sees each key, as [batch, 1, queries, keys]."""
    keys, last = builder.unsqueeze(cache.key_positions, [1, 2]), rows.lengths - 1
    own = builder.unsqueeze(builder.clip(rows.query_positions, None, last) if is_causal else last, [1, 3])
    is_not_later = elementwise("less_equal", keys, own)
    return (
        is_not_later
        if window < 0
        else elementwise("and", is_not_later, elementwise("less", own - window, keys))
    )


def _with_sink(q: Value, k: Value, v: Value, bias: Value, sink: Value) -> tuple[Value, Value, Value]:
    """A sink is one more key, whose score is all bias and whose value is zero."""
    batch, heads, queries, _ = sizes_of(q)
    k, v = (builder.pad(each, [(0, 0), (0, 0), (0, 1), (0, 0)]) for each in (k, v))
    sink = reshaped(sink, heads, 1, 1) if sink.rank else sink
    parts = [builder.expand(each, as_vector([batch, heads, queries, 1])) for each in (bias, sink)]
    return k, v, builder.concat(parts, 3)
