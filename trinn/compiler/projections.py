"""Makes the queries, keys and values of self-attention with one product in place of three.

The joined weights hold each head's three parts side by side, so the parts are slices along the last axis,
which need no copy. On a GPU that spares two launches for each layer, and the larger product fills it better.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from trinn.compiler.placement import Preferences
from trinn.errors import UnsupportedError
from trinn.graph import builder, ops
from trinn.graph.ir import Graph, Node, Value, apply, constant
from trinn.graph.passes.layout import reshaped, reshaping
from trinn.graph.passes.patterns import call
from trinn.graph.passes.rewriting import Match, Rule, rewrite, standing_for

PART_MULTIPLE = 8
"""Parts of so many numbers are aligned for a device's vector loads, in float16 too."""


def join_projections(graph: Graph, preferences: Preferences) -> Graph:
    if not any(backend.config.joins_projections for backend in preferences.backends):
        return graph
    return rewrite(graph, Rule(call(ops.Attention), partial(_join, preferences=preferences)), consumes=True)


def _join(match: Match, preferences: Preferences) -> Value | None:
    node = match.node
    products = [product for value in node.inputs[:3] if (product := _projection(match, value))]
    if len(products) < 3 or len({(product.inputs[0], len(product.inputs)) for product in products}) > 1:
        return None
    batch, positions, heads, depth = shape = node.inputs[0].shape
    if any(value.shape != shape for value in node.inputs[:3]) or not _wants_joining(
        [node, *products], preferences
    ):
        return None
    if not isinstance(heads, int) or not isinstance(depth, int) or depth % PART_MULTIPLE:
        return None
    if not heads * depth or any(product.outputs[0].shape[-1] != heads * depth for product in products):
        return None

    def joined(position: int) -> Value:
        arrays = [product.inputs[position].type.array for product in products]
        rows = arrays[0].shape[:-1]
        by_head = np.concatenate([array.reshape(*rows, heads, depth) for array in arrays], axis=-1)
        return constant(by_head.reshape(*rows, 3 * heads * depth))

    x, *constants = products[0].inputs
    with standing_for(*products):
        whole = apply(ops.MatMul(), x, *map(joined, range(1, 1 + len(constants))))
        together = reshaped(whole, (batch, positions, heads, 3 * depth))
        if together is None:
            return None
        parts = [builder.slice_(together, [part * depth], [(part + 1) * depth], [3]) for part in range(3)]
    return apply(node.op, *parts, *node.inputs[3:])


def _projection(match: Match, value: Value) -> Node | None:
    """The product with a constant matrix that gives `value`, reshaped, to one reader alone."""
    alias = reshaping(value)
    if alias is None or value.type.dims is None or match.uses(value) > 1 or match.uses(alias.inputs[0]) > 1:
        return None
    product = alias.inputs[0].producer
    if product is None or not isinstance(product.op, ops.MatMul) or product.outputs[0].type.dims is None:
        return None
    is_dense = all(operand.is_constant for operand in product.inputs[1:]) and product.inputs[1].rank == 2
    return product if is_dense else None


def _wants_joining(nodes: list[Node], preferences: Preferences) -> bool:
    try:
        backend, *others = {preferences.places(node)[0].backend for node in nodes}
    except UnsupportedError:  # placement reports it, together with the others
        return False
    return not others and backend.config.joins_projections
