"""Fuses Maps, so that what passes between them never reaches memory."""

from __future__ import annotations

import itertools
from collections import Counter

from trinn.graph import ops
from trinn.graph.ir import Graph, Node, Value, apply
from trinn.graph.passes.expressions import Expression, is_float_work
from trinn.graph.passes.patterns import call, producer
from trinn.graph.passes.rewriting import Match, in_order, rewrite, rule, standing_for

MAX_STEPS = 32
MAX_INPUTS = 6
"""Limits that keep the intermediate blocks of an expression in L1, and its arguments in registers."""


def fuse_maps(graph: Graph) -> Graph:
    return rewrite(graph, _fuse)


@rule(call(ops.Map))
def _fuse(match: Match) -> Value | None:
    """Takes in each Map that only this one uses, which may leave it the only user of more."""
    if _is_shape_arithmetic(match.node):
        return None
    members = [match.node]
    expression = Expression(members)
    refused: set[Node] = set()
    while candidate := next((node for node in _private_maps(match, members) if node not in refused), None):
        grown = in_order([*members, candidate])
        if _belongs(candidate, match.node) and _is_within_limits(larger := Expression(grown)):
            members, expression = grown, larger
        else:
            refused.add(candidate)
    with standing_for(*members):
        return apply(expression.op, *expression.inputs)


def _private_maps(match: Match, members: list[Node]) -> list[Node]:
    reads = Counter(value for node in members for value in node.inputs)
    private = (producer(value, ops.Map) for value, count in reads.items() if count == match.uses(value))
    return [node for node in private if node and node not in members]


def _is_within_limits(expression: Expression) -> bool:
    return len(expression.op.steps) <= MAX_STEPS and len(expression.inputs) <= MAX_INPUTS


def _is_shape_arithmetic(node: Node) -> bool:
    result = node.outputs[0].type
    return result.dtype.kind == "i" and result.is_small


def _belongs(candidate: Node, root: Node) -> bool:
    assert isinstance(candidate.op, ops.Map)
    assert isinstance(root.op, ops.Map)
    is_alike = is_float_work(candidate.op) == is_float_work(root.op)
    return is_alike and not _is_shape_arithmetic(candidate) and not _is_repeated(candidate, root)


def _is_repeated(candidate: Node, root: Node) -> bool:
    """Whether the root broadcasts the candidate's result, and so would compute each element many times."""
    part, whole = candidate.outputs[0].type.dims, root.outputs[0].type.dims
    if part is None or whole is None:
        own = (*candidate.inputs, *candidate.outputs)
        return any(value not in own and value.type.dims != () for value in root.inputs)
    pairs = itertools.zip_longest(reversed(part), reversed(whole), fillvalue=1)
    return any(small == 1 and large != 1 for small, large in pairs)
