"""The operators that circle adds to TFLite's."""

from __future__ import annotations

from trinn.errors import ModelError, UnsupportedError
from trinn.graph import builder, ops
from trinn.graph.blocks import PackedMatrix
from trinn.graph.composites import cut, split_evenly, stacked
from trinn.graph.dims import differ
from trinn.graph.ir import Value, apply, apply_all, elementwise
from trinn.graph.ops.base import require_rank, require_shape
from trinn.graph.sizes import along, as_vector, filled, reshaped, shaped_like, size_of, sizes_of
from trinn.graph.tflite.circle import CACHES
from trinn.graph.tflite.operators.activations import activate
from trinn.graph.tflite.operators.algebra import dense
from trinn.graph.tflite.operators.indexing import checked
from trinn.graph.tflite.operators.recurrent import state_rows
from trinn.graph.tflite.registry import lowers
from trinn.graph.types import known_size

_SWAP = (0, 2, 1, 3)


@lowers("INSTANCE_NORM")
def instance_norm(
    x: Value, scale: Value, shift: Value, *, epsilon: float, fused_activation_function: str
) -> Value:
    """x is [batch, height, width, channels], or [batch, channels, length]."""
    if x.rank not in (3, 4):
        raise ModelError(f"the input must have rank 3 or 4, got {x.type}")
    channels, axes = (3, [1, 2]) if x.rank == 4 else (1, [2])
    scale, shift = (along(_per_channel(each, x, channels), channels, x.rank) for each in (scale, shift))
    deviation = x - builder.reduce(x, "mean", axes, keep_axes=True)
    variance = builder.reduce(deviation * deviation, "mean", axes, keep_axes=True)
    y = deviation * (scale / elementwise("sqrt", variance + epsilon)) + shift
    return activate(y, fused_activation_function)


@lowers("RMS_NORM")
def rms_norm(x: Value, scale: Value, *, epsilon: float) -> Value:
    op = ops.Normalize(epsilon, center=False)
    return apply(op, x, _per_channel(scale, x, -1), filled(0, x, size_of(x, -1)))


def _per_channel(numbers: Value, x: Value, axis: int) -> Value:
    """A vector along `axis` of x. One number stands for all."""
    vector = builder.expand(builder.reshape(numbers, [-1]), as_vector([size_of(x, axis)]))
    require_shape(vector.type, (x.shape[axis],), "the scale and the shift")
    return vector


@lowers("ROPE")
def rope(x: Value, sines: Value, cosines: Value, *, mode: str = "GPT_NEOX") -> Value:
    """The tables are as wide as x. A pair has one element from each half, or for GPT_J two neighbours."""
    if mode not in ("GPT_NEOX", "GPT_J"):
        raise UnsupportedError(f"the mode {mode} is not supported")
    if mode == "GPT_NEOX":
        first, second = split_evenly(x, -1, 2)
        turned = builder.concat([-second, first], -1)
    else:
        pairs = reshaped(x, *sizes_of(x)[:-1], -1, 2)
        turned = shaped_like(stacked([-builder.gather(pairs, 1, -1), builder.gather(pairs, 0, -1)], -1), x)
    return x * cosines + turned * sines


@lowers("GRU")
def gru(
    x: Value,
    weights: Value,
    bias: Value | None,
    recurrent: Value,
    recurrent_bias: Value | None,
    first: Value,
    *,
    return_sequences: bool,
    time_major: bool,
) -> Value:
    """The gates are update, reset and candidate, and the reset follows the product. No state is kept.

    ONE writes a single sequence as [steps, 1, depth], and leaves `time_major` unset even so.
    """
    require_rank(x.type, 3, "the input")
    require_rank(recurrent.type, 2, "the recurrent weights")
    units = size_of(recurrent, 1)
    may_be_single = x.shape[0] != 1 and reshaped(first, -1, units).shape[0] == 1
    order = [0, 1, 2] if time_major or (may_be_single and known_size(x.shape[1]) == 1) else [1, 0, 2]
    x = builder.transpose(x, order)
    *of_gates, of_candidate = split_evenly(recurrent_bias or filled(0, x, units * 3), 0, 3)
    outer = builder.concat([*of_gates, filled(0, x, units)], 0)
    gates = dense(x, weights, outer if bias is None else bias + outer)
    operands = builder.transpose(recurrent, [1, 0]), state_rows(first, x, units), of_candidate
    every, last = apply_all(ops.Recurrent(cell="gru"), gates, *operands)
    return builder.transpose(every if return_sequences else builder.unsqueeze(last, [0]), order)


@lowers("ATTENTION", updates=CACHES)
def attention(
    x: Value,
    to_queries: Value | PackedMatrix,
    to_keys: Value | PackedMatrix,
    to_values: Value | PackedMatrix,
    to_output: Value | PackedMatrix,
    cosines: Value,
    sines: Value,
    mask: Value,
    key_cache: Value,
    value_cache: Value,
    places: Value,
) -> list[Value]:
    """Llama's attention for x [batch, tokens, width], whose keys and values go into the caches at `places`.

    The mask's last axis says how many places are attended to. Caches with fewer grow to that many.
    """
    require_rank(x.type, 3, "the input")
    require_rank(mask.type, 1, "the mask", or_more=True)
    require_rank(cosines.type, 1, "the cosines", or_more=True)
    batch, tokens, _ = sizes_of(x)
    depth, span = known_size(cosines.shape[-1]), known_size(mask.shape[-1])

    def heads(weights: Value | PackedMatrix) -> Value:
        y = dense(x, weights)
        return reshaped(y, batch, tokens, known_size(y.shape[2]) // depth, depth)

    tables = [reshaped(table, -1, tokens, 1, depth) for table in (sines, cosines)]
    q, k, v = rope(heads(to_queries), *tables), rope(heads(to_keys), *tables), heads(to_values)
    count, shared = known_size(q.shape[2]), known_size(k.shape[2])
    if count % shared:
        raise ModelError(f"{count} heads of queries cannot share {shared} of keys")
    order = _cache_order(key_cache, shared, span)
    places = checked(reshaped(places, tokens), span)
    caches = [
        _stored(builder.transpose(cache, order), new, places, span)
        for cache, new in [(key_cache, k), (value_cache, v)]
    ]
    seen = [cut(cache, 1, 0, span) for cache in caches]
    y = reshaped(
        apply(ops.Attention(depth**-0.5, count // shared), q, *seen, mask), batch, tokens, count * depth
    )
    return [dense(y, to_output), *(builder.transpose(cache, order) for cache in caches)]


def _cache_order(cache: Value, heads: int, span: int) -> tuple[int, ...]:
    """onert's caches are [batch, places, heads, depth]. tico leaves them as PyTorch has them, heads first."""
    require_rank(cache.type, 4, "a cache")
    has_heads_first = cache.shape[1] == heads and (cache.shape[2] != heads or span > heads)
    return _SWAP if has_heads_first else (0, 1, 2, 3)


def _stored(cache: Value, new: Value, places: Value, span: int) -> Value:
    """The cache, with at least `span` places, and with the new keys or values at theirs."""
    if any(map(differ, cache.shape[2:], new.shape[2:])):
        raise ModelError(f"a cache of {cache.type} cannot take {new.type}")
    if (missing := span - known_size(cache.shape[1])) > 0:
        cache = builder.pad(cache, [(0, 0), (0, missing), (0, 0), (0, 0)])
    return builder.scatter(cache, places, new, 1)
