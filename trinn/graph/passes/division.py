"""Turns division by a scalar constant into multiplication, where a last bit cannot matter."""

from __future__ import annotations

import numpy as np

from trinn.graph import ops
from trinn.graph.ir import Graph, Node, Value, nodes
from trinn.graph.passes.patterns import Capture, Scalar
from trinn.graph.passes.rewriting import Match, Rule, rewrite

_DISCONTINUOUS = frozenset(["floor", "ceil", "round", "cast", "rem", "mod", "equal", "less", "less_equal"])
_KEEPING_EXACTNESS = (
    ops.Map,
    ops.Alias,
    ops.View,
    ops.Concat,
    ops.Gather,
    ops.Pad,
    ops.Scatter,
    ops.Reduce,
    ops.Cumulative,
    ops.TopK,
)
"""Ops whose results can be exact if their inputs are, unlike those of a product or a softmax."""


def replace_divisions(graph: Graph) -> Graph:
    exact = _nodes_needing_exactness(graph)

    def multiply(match: Match, x: Value, divisor: Value) -> Value | None:
        if x.dtype.kind != "f" or match.original in exact:
            return None
        tiny = np.finfo(x.dtype).tiny
        return x * (1 / divisor.type.array) if tiny <= abs(divisor.type.array) <= 1 / tiny else None

    return rewrite(graph, Rule(Capture("x") / Capture("divisor", Scalar()), multiply))


def _nodes_needing_exactness(graph: Graph) -> set[Node]:
    """The nodes whose results are rounded, compared or used as sizes: 41 * (1 / 41) falls short of 1."""
    found: set[Node] = set()
    for node in reversed(nodes(graph)):
        rounds = isinstance(node.op, ops.Map) and not _DISCONTINUOUS.isdisjoint(node.op.primitives)
        passes_on = node in found and isinstance(node.op, _KEEPING_EXACTNESS)
        sensitive = node.inputs if rounds or passes_on or isinstance(node.op, ops.Loop) else node.parameters
        found.update(value.producer for value in sensitive if value.producer)
    return found
