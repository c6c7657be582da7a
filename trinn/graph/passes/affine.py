"""Folds constant scales and shifts into the op before them, and zero padding into the convolution after it.

Batch norm is such a scale and shift. What is not folded becomes an epilogue, which computes it as written.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from trinn.graph import ops
from trinn.graph.ir import Graph, Node, Value, apply, constant, nodes
from trinn.graph.lazy import LazyType, lazy
from trinn.graph.limits import MOST_CHANNELS
from trinn.graph.pages import empty_weights
from trinn.graph.passes.exactness import is_normal, is_power_of_two, may_be_exact
from trinn.graph.passes.layout import reshaping
from trinn.graph.passes.patterns import Capture, Constant, call, primitive, scalar
from trinn.graph.passes.rewriting import Match, Rule, rewrite, rule, standing_for
from trinn.graph.types import FLOAT32, Array

MAX_FOLDED = 256
"""The largest scale, shift or scaled bias that is folded.

A large shift is there to cancel the leading digits of a sum, and a large scale to magnify what is left,
so both would show the rounding of the new weights and bias.
"""

_x = Capture("x")


def fold_into_weights(graph: Graph) -> Graph:
    read_otherwise = {
        x for node in nodes(graph) if primitive(node) not in ("add", "sub") for x in node.inputs
    }
    exposed = read_otherwise.union(graph.outputs.values())
    return rewrite(graph, _fold_padding, Rule(call(ops.Map), partial(_fold_affine, exposed)), consumes=True)


class _Affine(NamedTuple):
    """`x * scale + shift`, where each is one number or a vector along the last axis."""

    x: Value
    scale: Array
    shift: Array


def _as_affine(node: Node) -> _Affine | None:
    """What `node` computes, if it adds, subtracts or multiplies by a scalar or per-channel constant."""
    if (name := primitive(node)) not in ("add", "sub", "mul"):
        return None
    is_reversed = node.inputs[0].is_constant
    x, operand = node.inputs[::-1] if is_reversed else node.inputs
    if not _is_per_channel(operand, x):
        return None
    vector = operand.type.array.reshape(-1)
    one, zero = np.ones_like(vector), np.full_like(vector, -0.0)
    if name == "sub":
        return _Affine(x, -one, vector) if is_reversed else _Affine(x, one, -vector)
    return _Affine(x, one, vector) if name == "add" else _Affine(x, vector, zero)


def _is_per_channel(operand: Value, x: Value) -> bool:
    if not operand.is_constant or not x.type.dims or x.dtype != FLOAT32:
        return False
    fits = operand.rank <= x.rank and all(size == 1 for size in operand.shape[:-1])
    return fits and operand.type.array.size in (1, x.shape[-1])


def _fold_affine(exposed: Collection[Value], match: Match) -> Value | None:
    """In the weights, a negative scale loses the sign of a zero, and a large one overflows terms that cancel.

    So those are folded only on their way to a sum, as in batch norm, and not where they are `exposed`.
    """
    affine = _as_affine(match.node)
    if affine is None or match.uses(affine.x) != 1:
        return None
    # One number for all channels also gets past a reshape, such as that of queries into heads.
    alias = reshaping(affine.x) if affine.scale.size == 1 else None
    sums = alias.inputs[0] if alias else affine.x
    anchor = sums.producer
    if anchor is None or match.uses(sums) != 1 or not _can_absorb(match, anchor, affine):
        return None
    keeps_zeros = (affine.scale > 0) | (affine.shift != 0)
    is_tame = isinstance(anchor.op, ops.Normalize) or (keeps_zeros & (np.abs(affine.scale) <= 1)).all()
    if not is_tame and match.original.outputs[0] in exposed:
        return None
    with standing_for(anchor, match.node):
        result = _absorbed(anchor, affine)
    if result and alias:
        with standing_for(alias):
            return apply(alias.op, result, *alias.parameters)
    return result


def _can_absorb(match: Match, anchor: Node, affine: _Affine) -> bool:
    """Whether it has constant weights and bias, and no copy of shared weights would have to be kept."""
    if isinstance(anchor.op, ops.BlockMatMul):
        return len(anchor.inputs) == 2 and bool((affine.scale == 1).all())
    if not isinstance(anchor.op, ops.Conv | ops.ConvTranspose | ops.MatMul | ops.Normalize):
        return False
    weights, *bias = anchor.inputs[1:]
    dims = anchor.outputs[0].type.dims
    is_sized = dims and isinstance(dims[-1], int) and 0 < dims[-1] <= MOST_CHANNELS
    if not is_sized or not all(value.is_constant for value in (weights, *bias)):
        return False
    return match.uses(weights) <= 1 or weights.type.is_small or bool((affine.scale == 1).all())


def _absorbed(anchor: Node, affine: _Affine) -> Value | None:
    """`anchor` with the scale and the shift in its weights and bias, unless that could lose accuracy."""
    x, weights, *biases = anchor.inputs
    bias = biases[0].type.array if biases else np.zeros(anchor.outputs[0].type.sizes[-1], FLOAT32)
    with np.errstate(all="ignore"):
        bias = np.where(bias == 0, bias, bias * affine.scale)  # -0.0 stands for no bias
    if not all((np.abs(numbers) <= MAX_FOLDED).all() for numbers in (affine.scale, affine.shift, bias)):
        return None
    if _spoils_exact_sums(anchor, affine, bias):
        return None
    if (affine.scale != 1).any():
        scaled = _scaled_weights(anchor, affine.scale)
        if scaled is None:
            return None
        weights = scaled
    bias = bias + affine.shift
    return apply(anchor.op, x, weights, *([constant(bias)] if biases or bias.any() else []))


def _spoils_exact_sums(anchor: Node, affine: _Affine, scaled_bias: Array) -> bool:
    """Whether a channel whose sums may be exact as written would round, or could overflow sooner."""
    keeps_terms = is_power_of_two(affine.scale) & (np.abs(affine.scale) <= 1)
    is_harmless = keeps_terms & ((scaled_bias == 0) | (affine.shift == 0))
    if isinstance(anchor.op, ops.Normalize) or is_harmless.all():
        return False
    weights = anchor.inputs[1]
    summed = (-2,) if isinstance(anchor.op, ops.MatMul) else tuple(range(1, weights.rank))
    return bool((may_be_exact(weights.type.array, summed) & ~is_harmless).any())


def _scaled_weights(anchor: Node, scale: Array) -> Value | None:
    """The weights times each output channel's scale. None if one of them overflows or underflows."""
    source = anchor.inputs[1].type
    if isinstance(anchor.op, ops.Conv | ops.ConvTranspose):
        scale = scale.reshape(-1, *[1] * (len(source.sizes) - 1))

    def multiply() -> Array:
        with np.errstate(all="ignore"):
            return np.multiply(source.array, scale, out=empty_weights(source.sizes, source.dtype))

    weights, scaled = source.array, multiply()
    if (is_normal(weights) & ~is_normal(scaled) & (scale != 0)).any():
        return None
    if isinstance(source, LazyType):
        return Value(lazy(source.dtype, source.sizes, multiply, source))
    return constant(scaled)


@rule(call(ops.Conv, call(ops.Pad, _x, Constant(), Capture("fill"))))
def _fold_padding(match: Match, x: Value, fill: Value) -> Value | None:
    conv, pad = match.nodes
    assert isinstance(conv.op, ops.Conv)
    padded = absorb_padding(conv.op, pad) if scalar(fill) == 0 else None
    with standing_for(conv, pad):
        return apply(padded, x, *conv.inputs[1:]) if padded else None


def absorb_padding(conv: ops.Conv, pad: Node) -> ops.Conv | None:
    """`conv`, with the constant widths of the Pad before it added to its own, if they can be."""
    if pad.op != ops.Pad("constant") or isinstance(conv.padding, str):
        return None
    pairs = pad.inputs[1].type.array.reshape(-1, 2)
    if len(pairs) != len(conv.strides) + 2 or pairs[[0, -1]].any() or (pairs < 0).any():
        return None
    padding = tuple((int(before), int(after)) for before, after in pairs[1:-1] + conv.padding)
    return replace(conv, padding=padding)
