"""Normalisations with the sums or lookups before them fused in."""

from __future__ import annotations

import numpy as np

from trinn.errors import ModelError
from trinn.graph import builder, ops
from trinn.graph.ir import Value, elementwise
from trinn.graph.onnx.domains import MICROSOFT
from trinn.graph.onnx.operators import norms
from trinn.graph.onnx.operators.activations import swish
from trinn.graph.onnx.operators.common import choice
from trinn.graph.onnx.registry import lowers
from trinn.graph.ops.base import require_rank, require_shape
from trinn.graph.sizes import filled, positions, require_size, size_of, sizes_of
from trinn.graph.types import FLOAT32, INT32
from trinn.graph.widening import narrowed, widened

EPSILON = 1e-12


@lowers("SkipLayerNormalization", domain=MICROSOFT, types="T -> T float float T")
def skip_layer_normalization(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = EPSILON,
) -> list[Value]:
    total = _residual(x, skip, bias, scale, shift)
    y, mean, inverse = norms.layer_normalization(
        total, widened(scale), shift and widened(shift), epsilon=epsilon, output_count=3
    )
    return [narrowed(y, x.dtype), mean, inverse, narrowed(total, x.dtype)]


@lowers("SkipSimplifiedLayerNormalization", domain=MICROSOFT, types="T -> T float float T")
def skip_simplified_layer_normalization(
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float = EPSILON,
    output_count: int,
) -> list[Value]:
    """A sum that is an output is stored once, and normalised from there.

    No mean is subtracted, so rounding it moves the result by no more than rounding the result does.
    """
    total = _residual(x, skip, bias, scale)
    given = narrowed(total, x.dtype)
    y = norms.rms_normalization(given if output_count > 3 else total, scale, epsilon=epsilon)
    squares = builder.cast(builder.reduce(total * total, "mean", [-1], keep_axes=True), FLOAT32)
    mean, inverse = filled(0, squares, *sizes_of(squares)), 1 / elementwise("sqrt", squares + epsilon)
    return [narrowed(y, x.dtype), mean, inverse, given]


def _residual(x: Value, skip: Value, bias: Value | None, *others: Value | None) -> Value:
    """The widened sum. Either term may be the product that the bias came from, and it goes back there."""
    require_rank(x.type, 1, "the input", or_more=True)
    for vector in filter(None, [bias, *others]):
        require_shape(vector.type, x.shape[-1:], "each of the scale and the biases")
    if skip.producer and isinstance(skip.producer.op, ops.MatMul):
        x, skip = skip, x
    return (widened(x) if bias is None else widened(x) + widened(bias)) + widened(skip)


@lowers("EmbedLayerNormalization", domain=MICROSOFT, types="I I T T T T T I -> T int32 T")
def embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    places: Value | None = None,
    segments: Value | None = None,
    scale: Value | None = None,
    shift: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = EPSILON,
    mask_index_type: int = 1,
) -> list[Value]:
    """The second result counts the tokens of each row that the mask keeps."""
    if not (words and places and scale and shift) or (segment_ids is None) != (segments is None):
        raise ModelError("a table, the scale or the bias is missing")
    require_rank(ids.type, 2, "the ids")
    total = _embedded(words, ids) + _embedded(places, position_ids or positions(size_of(ids, 1)))
    if segments and segment_ids:
        total += _embedded(segments, _like(segment_ids, ids))
    y = builder.layer_norm(total, widened(scale), widened(shift), epsilon=epsilon)
    if mask is None:
        counts = filled(0, ids, size_of(ids, 0))
    else:
        # Every backend sums floats, and these are exact.
        counts = builder.reduce(builder.cast(elementwise("equal", _like(mask, ids), 1), FLOAT32), "sum", [1])
    return [narrowed(y, words.dtype), builder.cast(counts, INT32), narrowed(total, words.dtype)]


def _like(x: Value, ids: Value) -> Value:
    require_rank(x.type, 2, "each of the segment ids and the mask")
    for axis, size in enumerate(sizes_of(ids)):
        x = require_size(x, axis, size, "the segment ids and the mask must have the shape of the ids")
    return x


def _embedded(table: Value, ids: Value) -> Value:
    require_rank(table.type, 2, "a table of embeddings")
    return widened(builder.gather(table, ids))


@lowers("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Value,
    scale: Value,
    shift: Value,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    """The scale and the shift may be float32 beside float16."""
    require_rank(x.type, 4, "the input")
    axis, wide = choice("channels_last", channels_last, {0: 1, 1: 3}), np.promote_types(x.dtype, FLOAT32)
    image, scale, shift = (builder.cast(each, wide) for each in (builder.move_axis(x, axis, 1), scale, shift))
    y = norms.group_normalization(image, scale, shift, num_groups=groups, epsilon=epsilon)
    y = swish(y) if choice("activation", activation, {0: False, 1: True}) else y
    return builder.move_axis(narrowed(y, x.dtype), 1, axis)


@lowers("SkipGroupNorm", domain=MICROSOFT, types="T -> T T")
def skip_group_norm(
    x: Value,
    scale: Value,
    shift: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Value]:
    """A skip of rank 2 has one number for each channel of each sample."""
    others = choice("channels_last", channels_last, {0: [2, 3], 1: [1, 2]})
    total = widened(x) + widened(builder.unsqueeze(skip, others) if skip.rank == 2 else skip)
    if bias is not None:
        total += widened(builder.unsqueeze(bias, [0, *others]))
    y = group_norm(
        total,
        scale,
        shift,
        activation=activation,
        groups=groups,
        channels_last=channels_last,
        epsilon=epsilon,
    )
    return [narrowed(each, x.dtype) for each in (y, total)]
