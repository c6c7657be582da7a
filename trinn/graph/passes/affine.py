"""Folds constant scales, shifts and zero padding into the op beside them. Batch norm is such a pair."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trinn.graph import ops
from trinn.graph.ir import Graph, Node, Value, apply, constant
from trinn.graph.limits import MOST_CHANNELS
from trinn.graph.passes.patterns import Capture, Constant, call, primitive, scalar
from trinn.graph.passes.rewriting import Match, rewrite, rule, standing_for
from trinn.graph.types import Array

MAX_EARLY_SHIFT = 16
"""The largest shift that moves past the weights. A large one is there to cancel digits, and must go first."""


_x = Capture("x")


def fold_into_weights(graph: Graph) -> Graph:
    return rewrite(graph, _fold_padding, _fold_before, _fold_after)


class _Affine(NamedTuple):
    """`x * scale + shift`, with a vector along the last axis for each."""

    x: Value
    scale: Array
    shift: Array


def _as_affine(node: Node | None) -> _Affine | None:
    """What `node` computes, if it is arithmetic with a finite scalar or per-channel constant."""
    if node is None or (name := primitive(node)) not in ("add", "sub", "mul", "div"):
        return None
    is_reversed = node.inputs[0].is_constant
    x, operand = node.inputs[::-1] if is_reversed else node.inputs
    if not _is_per_channel(operand, x) or (name == "div" and (is_reversed or scalar(operand) is not None)):
        return None
    one, zero = np.ones(x.type.sizes[-1], x.dtype), np.zeros(x.type.sizes[-1], x.dtype)
    vector = operand.type.array.reshape(-1) * one
    with np.errstate(all="ignore"):
        scale, shift = {
            "add": (one, vector),
            "sub": (-one, vector) if is_reversed else (one, -vector),
            "mul": (vector, zero),
            "div": (one / vector, zero),
        }[name]
    return _Affine(x, scale, shift) if np.isfinite([scale, shift]).all() else None


def _is_per_channel(operand: Value, x: Value) -> bool:
    # Half precision has no range to spare for regrouping.
    if not operand.is_constant or not x.type.dims or x.dtype not in (np.float32, np.float64):
        return False
    channels = x.shape[-1]
    fits = operand.rank <= x.rank and all(size == 1 for size in operand.shape[:-1])
    is_sized = isinstance(channels, int) and 0 < channels <= MOST_CHANNELS
    return fits and is_sized and operand.type.array.size in (1, channels)


def _can_absorb(match: Match, anchor: Node, affine: _Affine) -> bool:
    """Whether the weights and bias are constants, and no copy of shared weights would have to be kept."""
    weights, *bias = anchor.inputs[1:]
    if not all(value.is_constant for value in (weights, *bias)):
        return False
    return match.uses(weights) <= 1 or weights.type.is_small or bool((affine.scale == 1).all())


def _bias(anchor: Node) -> Array:
    if len(anchor.inputs) > 2:
        return anchor.inputs[2].type.array
    result = anchor.outputs[0].type
    return np.zeros(result.sizes[-1], result.dtype)


def _rebuilt(anchor: Node, x: Value, scale: Array, bias: Array) -> Value | None:
    """`anchor` on `x`, with its weights times `scale`. None if anything overflows."""
    weights = anchor.inputs[1]
    if not np.isfinite(bias).all():
        return None
    if (scale != 1).any():
        try:
            with np.errstate(over="raise", invalid="raise", under="ignore"):
                weights = constant(weights.type.array * scale)
        except FloatingPointError:
            return None
    needs_bias = len(anchor.inputs) > 2 or bias.any()
    return apply(anchor.op, x, weights, *([constant(bias)] if needs_bias else []))


@rule(call(ops.Map))
def _fold_after(match: Match) -> Value | None:
    affine = _as_affine(match.node)
    if affine is None or match.uses(affine.x) != 1 or (anchor := affine.x.producer) is None:
        return None
    has_weights = isinstance(anchor.op, ops.Conv | ops.ConvTranspose | ops.MatMul | ops.Normalize)
    if not has_weights or not _can_absorb(match, anchor, affine):
        return None
    scale = affine.scale
    with np.errstate(all="ignore"):
        bias = _bias(anchor) * scale + affine.shift
    if isinstance(anchor.op, ops.Conv | ops.ConvTranspose):
        scale = scale.reshape(-1, *[1] * (anchor.inputs[1].rank - 1))
    with standing_for(anchor, match.node):
        return _rebuilt(anchor, anchor.inputs[0], scale, bias)


@rule(call(ops.Conv) | call(ops.MatMul))
def _fold_before(match: Match) -> Value | None:
    """Takes in a shift, and then the scale before it."""
    result = _absorb_input(match, match.node)
    if result is None or result.producer is None:
        return None
    return _absorb_input(match, result.producer) or result


def _absorb_input(match: Match, anchor: Node) -> Value | None:
    x, weights = anchor.inputs[:2]
    affine = _as_affine(x.producer)
    if affine is None or x.producer is None or match.uses(x) != 1 or not _can_absorb(match, anchor, affine):
        return None
    if np.abs(affine.shift).max() > _largest_early_shift(anchor):
        return None
    bias = _bias(anchor)
    if affine.shift.any():
        summed = tuple(range(1, weights.rank)) if isinstance(anchor.op, ops.Conv) else 0
        with np.errstate(all="ignore"):
            bias = bias + (weights.type.array * _along_weights(affine.shift, anchor)).sum(summed)
    with standing_for(anchor, x.producer):
        return _rebuilt(anchor, affine.x, _along_weights(affine.scale, anchor), bias)


def _largest_early_shift(anchor: Node) -> float:
    """None at all where the bias would differ from place to place: at padding, or along a batch."""
    op, weights = anchor.op, anchor.inputs[1].type
    if not isinstance(op, ops.Conv):
        varies = weights.rank > 2
    elif isinstance(op.padding, str):
        varies = any(taps > 1 for taps in weights.sizes[1:-1])
    else:
        varies = any(map(any, op.padding))
    return 0 if varies else MAX_EARLY_SHIFT


def _along_weights(vector: Array, anchor: Node) -> Array:
    """A number for each input channel, arranged to broadcast against the weights that read it."""
    op = anchor.op
    if not isinstance(op, ops.Conv):
        return vector[:, None]
    outputs, *window, depth = anchor.inputs[1].type.sizes
    rows = np.repeat(vector.reshape(op.groups, depth), outputs // op.groups, axis=0)
    return rows.reshape(outputs, *[1] * len(window), depth)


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
