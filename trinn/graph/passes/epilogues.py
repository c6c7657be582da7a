"""Makes a Map the epilogue of the convolution or matrix product that feeds it."""

from __future__ import annotations

from trinn.graph import ops
from trinn.graph.ir import Graph, Node, Value, apply
from trinn.graph.ops.elementwise import epilogue_accepts
from trinn.graph.passes.expressions import Expression, is_float_work
from trinn.graph.passes.layout import reshaped
from trinn.graph.passes.patterns import call
from trinn.graph.passes.rewriting import Match, in_order, rewrite, rule, standing_for
from trinn.graph.types import FLOAT32


def fuse_epilogues(graph: Graph) -> Graph:
    return rewrite(graph, _fuse)


@rule(call(ops.Map))
def _fuse(match: Match) -> Value | None:
    node = match.node
    assert isinstance(node.op, ops.Map)
    if not is_float_work(node.op) or any(value.dtype != FLOAT32 for value in (*node.inputs, match.result)):
        return None
    anchors = in_order(value.producer for value in node.inputs if value.producer and _is_anchor(match, value))
    if not anchors:
        return None
    # The latest anchor, since the other inputs are the likeliest to be ready by then.
    return _fused(anchors[-1], node)


def _is_anchor(match: Match, value: Value) -> bool:
    return (
        value.producer is not None
        and isinstance(value.producer.op, ops.Conv | ops.ConvTranspose | ops.MatMul)
        and match.uses(value) == match.node.inputs.count(value)
        and value.type.dims is not None
        and value.type.dims == match.result.type.dims
    )


def _fused(anchor: Node, node: Node) -> Value | None:
    (result,) = anchor.outputs
    epilogue = Expression([node], first=result)
    extras = [extra for value in epilogue.inputs[1:] if (extra := _fitted(value, result))]
    if len(extras) < len(epilogue.inputs) - 1:
        return None
    with standing_for(anchor, node):
        return apply(ops.Fused(anchor.op, len(anchor.inputs), epilogue.op), *anchor.inputs, *extras)


def _fitted(extra: Value, result: Value) -> Value | None:
    """`extra` in a shape that an epilogue on `result` can read, if it has one."""
    if epilogue_accepts(result.type, extra.type):
        return extra
    is_row = extra.shape[-1:] == result.shape[-1:] and all(dim == 1 for dim in extra.shape[:-1])
    return reshaped(extra, result.shape[-1:] if is_row else result.shape)
