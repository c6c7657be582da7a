"""Recognises attention, whose heads-last layout cancels the transposes around it."""

from __future__ import annotations

import math

from trinn.graph import builder, ops
from trinn.graph.ir import Graph, Node, Value, apply
from trinn.graph.passes.layout import transposed, transposition
from trinn.graph.passes.patterns import Capture, Scalar, call, producer, scalar
from trinn.graph.passes.rewriting import Match, in_order, rewrite, rule, standing_for
from trinn.graph.passes.transposes import merge_transposes

_SWAP_HEADS = (0, 2, 1, 3)

_product = Capture("product", call(ops.MatMul, Capture("q"), Capture("k")))
_scaled = _product | _product * Capture("factor", Scalar())
_weights = Capture("weights", call(ops.Softmax, _scaled | _scaled + Capture("mask")))


def recognize_attention(graph: Graph) -> Graph:
    return rewrite(graph, merge_transposes, _attention)


@rule(call(ops.MatMul, _weights, Capture("v")))
def _attention(
    match: Match,
    q: Value,
    k: Value,
    v: Value,
    product: Value,
    weights: Value,
    factor: Value | None = None,
    mask: Value | None = None,
) -> Value | None:
    if not (_is_plain(match) and _shapes_fit(q, k, v, product, weights)):
        return None
    scale = 1.0 if factor is None else factor.type.array.item()
    (q, q_scale, q_nodes), (k, k_scale, k_nodes) = _unscaled(match, q), _unscaled(match, k)
    scale *= q_scale * k_scale
    if not 0 < scale < math.inf:
        return None
    with standing_for(*in_order(match.nodes), *q_nodes, *k_nodes):
        return _attend(ops.Attention(scale), q, k, v, mask)


def _is_plain(match: Match) -> bool:
    has_bias = any(isinstance(node.op, ops.MatMul) and len(node.inputs) > 2 for node in match.nodes)
    return match.is_private and not has_bias and all(node.op != ops.Softmax(log=True) for node in match.nodes)


def _shapes_fit(q: Value, k: Value, v: Value, product: Value, weights: Value) -> bool:
    """Whether nothing broadcasts, whatever the unknown sizes are, but the mask."""
    if any(value.type.dims is None for value in (q, k, v, weights)):
        return False
    same_heads = q.shape[:-2] == k.shape[:-2] == v.shape[:-2]
    return q.rank <= 4 and same_heads and weights.shape == product.shape


def _unscaled(match: Match, x: Value) -> tuple[Value, float, list[Node]]:
    """`x` before it was multiplied by a scalar, that scalar, and the node that did it."""
    source, order = transposition(x)
    node = producer(source, "mul")
    if node and match.uses(x) == match.uses(source) == 1:
        for plain, factor in (node.inputs, node.inputs[::-1]):
            if (number := scalar(factor)) is not None and plain.type.dims == source.shape:
                with standing_for(x.producer or node):
                    return builder.transpose(plain, order), number, [node]
    return x, 1.0, []


def _attend(op: ops.Attention, q: Value, k: Value, v: Value, mask: Value | None) -> Value:
    """With three axes there is one batch of many heads, and with two there is one head."""
    missing = range(4 - q.rank)
    if missing:
        q, k, v = (builder.unsqueeze(x, missing) for x in (q, k, v))
    inputs = transposed(q, _SWAP_HEADS), transposed(k, (0, 3, 1, 2)), transposed(v, _SWAP_HEADS)
    result = builder.transpose(apply(op, *inputs, *([] if mask is None else [mask])), _SWAP_HEADS)
    return builder.squeeze(result, missing) if missing else result
