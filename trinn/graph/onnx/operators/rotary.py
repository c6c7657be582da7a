"""Rotary position embeddings."""

from __future__ import annotations

from trinn.errors import ModelError
from trinn.graph import builder, ops
from trinn.graph.composites import cut, stacked
from trinn.graph.ir import Value, apply
from trinn.graph.onnx.registry import lowers
from trinn.graph.ops.base import require_rank
from trinn.graph.sizes import as_vector, quotient, reshaped, shaped_like, size_of, sizes_of
from trinn.graph.widening import rounds_once


@lowers("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cosines: Value,
    sines: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    """x is [batch, heads, positions, depth], or [batch, positions, heads * depth]."""
    if x.rank != 4 and (x.rank != 3 or num_heads < 1):
        raise ModelError(f"the input must have rank 4, or rank 3 with num_heads, got {x.type}")
    if position_ids is not None:
        cosines, sines = builder.gather(cosines, position_ids), builder.gather(sines, position_ids)
    for table in (cosines, sines):
        require_rank(table.type, 3, "the cosines and sines of the positions")
    *leading, width = sizes_of(x)
    heads = x if x.rank == 4 else reshaped(x, *leading, num_heads, quotient(width, num_heads))
    cosines, sines = (builder.unsqueeze(table, [1 if x.rank == 4 else 2]) for table in (cosines, sines))
    if not rotary_embedding_dim:
        return shaped_like(_rotated(heads, cosines, sines, interleaved), x)
    turned = cut(heads, 3, 0, rotary_embedding_dim)
    rest = cut(heads, 3, rotary_embedding_dim, size_of(heads, 3))
    return shaped_like(builder.concat([_rotated(turned, cosines, sines, interleaved), rest], 3), x)


@rounds_once
def _rotated(x: Value, cosines: Value, sines: Value, interleaved: int) -> Value:
    """Each pair is two neighbours if `interleaved`, and else one element from each half.

    It takes one copy and one Map, and a decoder's layers share the tables that are spread here.
    """
    *leading, depth = sizes_of(x)
    half, axis = quotient(depth, 2), 4 if interleaved else 3
    pairs = reshaped(x, *leading, half, 2) if interleaved else reshaped(x, *leading, 2, half)
    partners = shaped_like(builder.slice_(pairs, [1], [-3], [axis], [-1]), x)

    def spread(first: Value, second: Value) -> Value:
        """The leading sizes are copied and not stated, since a generator makes a batch of one into many."""
        return apply(
            ops.Reshape(zero_copies=True), stacked([first, second], axis), as_vector([0, 0, 0, depth])
        )

    return shaped_like(x * spread(cosines, cosines) + partners * spread(-sines, sines), x)
