"""Makes a Map the epilogue of the convolution, matrix product or norm that feeds it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from trinn.graph import builder, ops
from trinn.graph.dims import fills
from trinn.graph.ir import Graph, Node, Value, apply
from trinn.graph.narrow import FLOAT16
from trinn.graph.ops.elementwise import epilogue_accepts
from trinn.graph.passes.expressions import Expression, is_float_work
from trinn.graph.passes.layout import reshaped, reshaping
from trinn.graph.passes.patterns import call
from trinn.graph.passes.rewriting import Match, Rule, in_order, rewrite, standing_for
from trinn.graph.types import BOOL, FLOAT32

MayFuse: TypeAlias = Callable[[Node, Node], bool]
"""Whether an anchor may be replaced by a fused node, which only those who know the backends can say."""


def always(anchor: Node, fused: Node) -> bool:
    return True


def fuse_epilogues(graph: Graph, may_fuse: MayFuse = always) -> Graph:
    return rewrite(graph, Rule(call(ops.Map), partial(_fuse, may_fuse=may_fuse)))


def _fuse(match: Match, may_fuse: MayFuse) -> Value | None:
    node = match.node
    assert isinstance(node.op, ops.Map)
    stored = {value.dtype for value in (*node.inputs, match.result)}
    is_half = stored == {FLOAT16} and all(step.dtype in (FLOAT16, FLOAT32, BOOL) for step in node.op.steps)
    if not (is_half or (stored == {FLOAT32} and is_float_work(node.op))):
        return None
    anchors = {anchor: value for value in node.inputs if (anchor := _anchor(match, value))}
    if not anchors:
        return None
    latest = in_order(anchors)[-1]  # by which time the other inputs are the likeliest to be ready
    return _fused(latest, anchors[latest], node, may_fuse)


def _anchor(match: Match, x: Value) -> Node | None:
    """The heavy node that gives `x`, perhaps reshaped, to this Map alone, which does not broadcast it."""
    alias = reshaping(x)
    result = alias.inputs[0] if alias else x
    if result.producer is None or not result.producer.op.takes_epilogue:
        return None
    is_private = match.uses(x) == match.node.inputs.count(x) and (result is x or match.uses(result) == 1)
    has_shape = all(value.type.dims is not None for value in (result, x, match.result))
    return result.producer if is_private and has_shape and fills(x.shape, match.result.shape) else None


def _fused(anchor: Node, x: Value, node: Node, may_fuse: MayFuse) -> Value | None:
    epilogue = Expression([node], first=x)
    extras = [extra for value in epilogue.inputs[1:] if (extra := _fitted(value, x, anchor.outputs[0]))]
    if len(extras) < len(epilogue.inputs) - 1:
        return None
    with standing_for(anchor, node):
        result = apply(ops.Fused(anchor.op, len(anchor.inputs), epilogue.op), *anchor.inputs, *extras)
    if result.producer is not None and not may_fuse(anchor, result.producer):
        return None
    if alias := reshaping(x):
        with standing_for(alias):
            return apply(alias.op, result, *alias.parameters)
    return result


def _fitted(extra: Value, x: Value, result: Value) -> Value | None:
    """`extra`, which broadcasts against `x`, in a shape that an epilogue can read beside `result`."""
    if x is result and epilogue_accepts(result.type, extra.type):
        return extra
    row = result.shape[-1:]
    is_row = extra.shape[-1:] == x.shape[-1:] == row and all(dim == 1 for dim in extra.shape[:-1])
    if is_row:
        return reshaped(extra, row)
    is_whole = fills(x.shape, (1,) * (x.rank - extra.rank) + extra.shape)
    if is_whole and result.rank == 2 and isinstance(columns := result.shape[1], int) and columns:
        return reshaped(extra, result.shape) or builder.reshape(extra, [-1, columns])
    return reshaped(extra, result.shape) if is_whole else None
