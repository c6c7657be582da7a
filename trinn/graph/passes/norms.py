"""Recognises layer norm and RMS norm. Their scale and bias are folded in later, as a convolution's are."""

from __future__ import annotations

import numpy as np

from trinn.graph import ops
from trinn.graph.ir import Graph, Value, apply, constant
from trinn.graph.passes.patterns import Capture, Scalar, call
from trinn.graph.passes.rewriting import Match, rewrite, rule

_x, _deviation = Capture("x"), Capture("deviation")
_variance = Capture("variance", call(ops.Reduce, _deviation * _deviation)) + Capture("epsilon", Scalar())
_spread = call("sqrt", _variance)
_inverse_spread = call("div", 1, _spread) | call("pow", _variance, -0.5)
_centered = Capture("deviation", _x - Capture("mean", call(ops.Reduce, _x)))


def recognize_norms(graph: Graph) -> Graph:
    return rewrite(graph, _layer_norm, _rms_norm)


@rule(_centered / _spread | _centered * _inverse_spread)
def _layer_norm(
    match: Match, x: Value, mean: Value, deviation: Value, variance: Value, epsilon: Value
) -> Value | None:
    if not (_is_mean_of_rows(mean) and _is_mean_of_rows(variance)):
        return None
    return _normalized(match, x, ops.Normalize(epsilon.type.array.item()))


@rule(_deviation / _spread | _deviation * _inverse_spread)
def _rms_norm(match: Match, deviation: Value, variance: Value, epsilon: Value) -> Value | None:
    if not _is_mean_of_rows(variance):
        return None
    return _normalized(match, deviation, ops.Normalize(epsilon.type.array.item(), center=False))


def _is_mean_of_rows(value: Value) -> bool:
    node = value.producer
    if node is None or node.op != ops.Reduce("mean", keep_axes=True) or value.type.dims is None:
        return False
    axes = node.inputs[1]
    return axes.is_constant and axes.type.integers() in ([-1], [value.rank - 1])


def _normalized(match: Match, x: Value, op: ops.Normalize) -> Value | None:
    width = x.shape[-1]
    if not isinstance(width, int) or x.shape != match.result.shape or not match.is_private:
        return None
    return apply(op, x, constant(np.ones(width, x.dtype)), constant(np.zeros(width, x.dtype)))
