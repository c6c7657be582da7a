"""Finds the attention layers of a decoder that is written in standard operators.

Exporters spell masks, scales and shared heads in many ways, so no spelling is matched. The graph is given
fixed sizes, which makes its masks constants. Each way from the cache to a product, and from the scores to
their weights, is then evaluated on samples, and must give what a `PagedAttention` would.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trinn.compiler.decoders.ports import Ports
from trinn.compiler.decoders.probes import NEW, SHORT, Probes, Unrecognised, described
from trinn.compiler.decoders.substitution import Substitution
from trinn.graph import builder, ops
from trinn.graph.cached_attention import CachedAttention, uncast
from trinn.graph.composites import repeated_heads
from trinn.graph.ir import Graph, Node, Value, constant, elementwise, nodes
from trinn.graph.passes.layout import transposed
from trinn.graph.passes.patterns import Capture, call, primitive, producer, scalar
from trinn.graph.passes.rewriting import Match, Rule, rewrite, rule
from trinn.graph.passes.transposes import merge_transposes
from trinn.graph.types import FLOAT32, Array

_SWAP = 0, 2, 1, 3
_STEPS = (ops.Alias, ops.View, ops.Gather, ops.Map, ops.Softmax)


class _Found(NamedTuple):
    """A layer, with its two values between which the masks and the softmax lie."""

    layer: CachedAttention
    scores: Value
    weights: Value


def recognise(probes: Probes) -> list[CachedAttention]:
    """The layers in order, as they act on sequences of up to the probes' length."""
    ports, short = probes.ports, probes.short
    products = _nodes_of(ops.MatMul, ports, short)
    originals = {new: old for old, new in reversed(short.items())}
    found = [each for node in products if (each := _layer(node, originals))]
    if found and probes.first:
        _require_causal_prompt(probes.first, len(found))
    return [_with_window(each, probes) for each in found]


def unfused(ports: Ports) -> Ports:
    """The decoder with each fused attention spelt out, as `recognise` needs it."""
    if not any(isinstance(node.op, ops.Attention) for node in nodes(ports.graph)):
        return ports
    graph = rewrite(ports.graph, Rule(call(ops.Attention), _in_steps), merge_transposes, _zero_the_weights)
    return replace(ports, graph=graph, logits=graph.outputs["logits"])


def _in_steps(match: Match) -> Value:
    op, (q, k, v, *masks) = match.node.op, match.node.inputs
    assert isinstance(op, ops.Attention)
    q = builder.transpose(q, _SWAP)
    k, v = (repeated_heads(transposed(each, _SWAP), q) for each in (k, v))
    products = builder.matmul(q, transposed(k, (0, 1, 3, 2)))
    scores = builder.cast(products, FLOAT32) * op.scale
    weights = builder.softmax(scores + builder.cast(masks[0], FLOAT32) if masks else scores)
    weighted = builder.matmul(builder.cast(weights, v.dtype), v)
    return builder.transpose(weighted, _SWAP)


@rule(call("where", Capture("is_hidden"), 0, call(ops.MatMul)))
def _zero_the_weights(match: Match, is_hidden: Value) -> Value | None:
    """ONNX's Attention zeroes the rows that see no key. Done to the weights, that is probed with them."""
    _, product = match.nodes
    ranks = [len(value.type.dims or ()) for value in product.inputs]
    if ranks != [4, 4] or (is_hidden.type.dims or ())[-1:] != (1,):
        return None
    weights, values = product.inputs
    return builder.matmul(elementwise("where", is_hidden, 0, weights), values)


def _nodes_of(kind: type[ops.Op], ports: Ports, probe: Substitution) -> list[Node]:
    inputs = [probe[value] for value in ports.inputs.values() if not probe[value].is_constant]
    return [node for node in nodes(Graph(inputs, {"": probe[ports.logits]})) if isinstance(node.op, kind)]


def _require_causal_prompt(first: Ports, layers: int) -> None:
    probe, causal = described(first, 0, SHORT), 0
    probe[first.tokens] = builder.placeholder(first.tokens.name, first.tokens.dtype, [1, SHORT])
    for node in _nodes_of(ops.Softmax, first, probe):
        scores, _ = _traced(weights := node.outputs[0])
        if scores.type.is_static and scores.shape[-2:] == (SHORT, SHORT):
            actual = _evaluated(weights, scores, np.zeros(scores.type.sizes))
            causal += actual is not None and not np.triu(actual, 1).any()
    if causal != layers:
        raise Unrecognised("a token of its prompt may see later ones")


def _layer(weighting: Node, originals: Mapping[Value, Value]) -> _Found | None:
    """The layer whose last product this is, if it reads a cache."""
    if not (values := _cache_behind(weighting)):
        return None
    weights, (result,) = weighting.inputs[0], weighting.outputs
    scores, steps = _traced(weights)
    scoring = producer(scores, ops.MatMul)
    if not scoring or not (keys := _cache_behind(scoring)):
        if any(isinstance(step.op, ops.Softmax) for step in steps):
            raise Unrecognised(f"the scores of {weighting} are no plain product with the keys")
        return None
    q = scoring.inputs[0]
    if not q.type.is_static or q.shape[-2] != NEW or q.rank > 4:
        raise Unrecognised(f"the queries of {scoring} are laid out in another way")
    heads, (_, kv_heads, _, depth) = math.prod(q.type.sizes[:-2]), keys.outputs[0].type.sizes
    factor = _factor(keys, scoring, heads, is_transposed=True)
    if _factor(values, weighting, heads, is_transposed=False) != 1:
        raise Unrecognised(f"the values of {weighting} are scaled")
    scale, softcap = _scale_and_cap(steps)
    width = result.type.sizes[-1]
    layer = CachedAttention(
        ops.PagedAttention(heads, kv_heads, depth, width, scale * factor, softcap=softcap),
        originals[result],
        (-1, *result.type.sizes[1:-2], 1, width),
        originals[q],
        originals[keys.inputs[1]],
        originals[values.inputs[1]],
        (originals[uncast(keys.inputs[0])], originals[uncast(values.inputs[0])]),
    )
    _require_softmax(replace(layer.op, scale=scale), scores, weights, scoring)
    return _Found(layer, originals[scores], originals[weights])


def _traced(x: Value) -> tuple[Value, list[Node]]:
    """What `x` is made from by moving and mapping it, and the steps from there."""
    steps = []
    while (node := x.producer) and isinstance(node.op, _STEPS):
        if not (sources := [value for value in node.operands if not value.is_constant]):
            break
        steps.append(node)
        x = sources[-1]
    return x, steps[::-1]


def _cache_behind(product: Node) -> Node | None:
    """The Concat of a past and its new entries, from which the product's second operand is made."""
    node = producer(_traced(product.inputs[1])[0], ops.Concat)
    if not node or len(node.inputs) != 2 or len(product.inputs) != 2 or not node.outputs[0].type.is_static:
        return None
    past = uncast(node.inputs[0])
    is_past = past.producer is None and not past.is_constant and past.rank == 4
    return node if is_past and node.outputs[0].shape[2] == SHORT else None


def _evaluated(target: Value, source: Value, sample: Array) -> Array | None:
    array = Substitution({source: constant(sample, source.dtype)})[target].type.value
    return None if array is None else array.astype(np.float64)


def _factor(cache: Node, product: Node, heads: int, *, is_transposed: bool) -> float:
    """What the cache is multiplied by on its way to the product, where each head serves its neighbours."""
    (joined,), operand = cache.outputs, product.inputs[1]
    sample = np.random.default_rng(0).choice([-2, -1, -0.5, 0.5, 1, 2], joined.type.sizes)
    wanted = np.repeat(sample[0], heads // sample.shape[1], 0)
    wanted = wanted.swapaxes(1, 2) if is_transposed else wanted
    actual = _evaluated(operand, joined, sample)
    if actual is not None:  # one head may serve all by broadcasting
        actual = np.broadcast_to(actual, (*product.outputs[0].type.sizes[:-2], *actual.shape[-2:]))
    if actual is not None and actual.size == wanted.size and actual.shape[-2:] == wanted.shape[-2:]:
        factors = np.unique(actual.ravel() / wanted.ravel())  # exact, since the sample has powers of two
        if len(factors) == 1 and factors[0] > 0:
            return float(factors[0])
    raise Unrecognised(f"the cache is changed on its way to {product}")


def _scale_and_cap(steps: list[Node]) -> tuple[float, float]:
    factors = [1.0]
    for step in steps:
        numbers: Iterator[float] = filter(None, map(scalar, step.inputs))
        if primitive(step) == "tanh":
            factors.append(1.0)
        elif primitive(step) in ("mul", "div"):
            factors[-1] *= next(numbers, 1) ** (1 if primitive(step) == "mul" else -1)
    return math.prod(factors), factors[-1] if len(factors) > 1 else 0.0


def _require_softmax(op: ops.PagedAttention, scores: Value, weights: Value, scoring: Node) -> None:
    """The weights that are not masked must be the softmax of the scaled and capped scores."""
    sample = (np.random.default_rng(0).uniform(-3, 3, scores.type.sizes) / op.scale).astype(scores.dtype)
    logits, actual = sample.astype(np.float64) * op.scale, _evaluated(weights, scores, sample)
    if actual is not None and np.squeeze(actual).shape == np.squeeze(sample).shape and actual.any(-1).all():
        actual = actual.reshape(sample.shape)
        powers = np.exp(op.softcap * np.tanh(logits / op.softcap) if op.softcap else logits) * (actual != 0)
        if np.allclose(actual, powers / powers.sum(-1, keepdims=True), _tolerance(scores, weights), 0):
            return
    raise Unrecognised(f"more than a scale, a cap and a mask come between {scoring} and its softmax")


def _tolerance(*values: Value) -> float:
    return 1e-4 if all(value.dtype.itemsize >= 4 for value in values) else 5e-2


def _with_window(found: _Found, probes: Probes) -> CachedAttention:
    """Equal scores show the mask: each token must weigh the same few positions before it, evenly.

    A decoder that is not for prompts may be traced for one new token, and so only the last is judged.
    """
    layer, window, ports, length = found.layer, 0, probes.ports, probes.length
    for probe, keys in ((probes.long, length), (probes.short, SHORT)):
        scores, weights = probe[found.scores], probe[found.weights]
        actual = _evaluated(weights, scores, np.zeros(scores.type.sizes)) if scores.type.is_static else None
        if actual is None or actual.shape[-2:] != (NEW, keys):
            raise Unrecognised(f"the mask of {found.scores.producer} depends on more than positions")
        window = window or int(np.count_nonzero(actual.reshape(-1, keys)[-1]))
        judged = 1 if probes.first else NEW
        actual, back = actual[..., -judged:, :], np.arange(keys - judged, keys)[:, None] - np.arange(keys)
        is_seen = (back >= 0) & (back < window)
        if not np.allclose(actual * is_seen.sum(-1, keepdims=True), is_seen, _tolerance(scores, weights), 0):
            raise Unrecognised(f"the mask of {found.scores.producer} is not a causal window")
    for past in layer.pasts:
        kept = probes.long[ports.graph.outputs[ports.links[past.name]]].type
        if not kept.is_static or kept.rank != 4 or kept.sizes[2] < window - 1:
            raise Unrecognised(f'"{past.name}" keeps fewer positions than its mask shows')
    return replace(layer, op=replace(layer.op, window=window % length))
