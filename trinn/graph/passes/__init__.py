"""Rewrites that make a graph cheaper to run.

A rewrite may round differently where the graph as written rounds too. It must not lose digits that the
graph keeps, so no division becomes a rounded reciprocal, and no shift moves past a product.
"""

from trinn.graph.ir import Evaluator, Graph, folding
from trinn.graph.passes.activations import standardize_activations
from trinn.graph.passes.affine import fold_into_weights
from trinn.graph.passes.attention import recognize_attention
from trinn.graph.passes.blocks import share_packed_weights
from trinn.graph.passes.epilogues import MayFuse, always, fuse_epilogues
from trinn.graph.passes.fusion import fuse_maps
from trinn.graph.passes.norms import recognize_norms
from trinn.graph.passes.quantization import fuse_requantization, recognize_integer_products
from trinn.graph.passes.shapes import shorten_shape_arithmetic
from trinn.graph.passes.simplify import simplify
from trinn.graph.passes.tables import tabulate
from trinn.graph.passes.transposes import cancel_transposes
from trinn.graph.passes.widening import Fallback, widen_fallbacks

__all__ = ["optimize"]

# Recognition needs single primitives, so it comes before folding into weights and fusion.
_PASSES = (
    share_packed_weights,
    simplify,
    shorten_shape_arithmetic,
    cancel_transposes,
    fuse_requantization,
    tabulate,
    standardize_activations,
    recognize_norms,
    recognize_attention,
    fold_into_weights,
    simplify,
)


def optimize(
    graph: Graph,
    evaluator: Evaluator,
    may_fuse: MayFuse = always,
    *,
    on_host: bool = True,
    fallback_of: Fallback | None = None,
) -> Graph:
    """A graph with the same inputs and output names. `evaluator` computes ops on constants.

    `on_host` says whether the preferred backend works in host memory. With `fallback_of`, float16 nodes that
    would fall back to a later backend are widened.
    """
    with folding(evaluator):
        graph = recognize_integer_products(graph, on_host=on_host)
        for run_pass in _PASSES:
            graph = run_pass(graph)
        if fallback_of is not None:
            graph = widen_fallbacks(graph, fallback_of)
        graph = fuse_maps(graph)
        return fuse_epilogues(graph, may_fuse)
