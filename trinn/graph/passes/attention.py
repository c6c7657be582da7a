"""Recognises attention, whose heads-last layout cancels the transposes around it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from trinn.graph import builder, ops
from trinn.graph.composites import repeated_heads
from trinn.graph.dims import Symbol
from trinn.graph.ir import Graph, Node, Value, apply, elementwise
from trinn.graph.passes.layout import transposed, transposition
from trinn.graph.passes.patterns import Capture, Found, Scalar, call, primitive
from trinn.graph.passes.rewriting import Match, in_order, rewrite, rule, standing_for
from trinn.graph.passes.transposes import merge_transposes
from trinn.graph.widening import widened

_Attend: TypeAlias = Callable[[Sequence[Value], list[Value]], Value]

_SWAP_HEADS = (0, 2, 1, 3)

_LARGEST_SCALE = 4096
"""A scale is moved only if it lies between this and its reciprocal. One beyond is there to mend the range."""

_product = call(ops.MatMul, Capture("q"), Capture("k"))
_scaled = _product | _product * Capture("factor", Scalar()) | _product / Capture("divisor", Scalar())
_SCALED_OPERAND = Capture("x") * Capture("number", Scalar()) | Capture("x") / Capture("number", Scalar())
_masked = _scaled | _scaled + Capture("mask") | _scaled + Capture("bias") + Capture("mask")
_weights = Capture("weights", call(ops.Softmax, _masked))
_is_nan = Capture("is_nan", call("not", call("equal", Capture("weights"), Capture("weights"))))
_ATTENTION = call(
    ops.MatMul, _weights | call("where", _is_nan, Capture("zero", Scalar(0)), _weights), Capture("v")
)
_REPEATED_HEADS = call(ops.Reshape, Capture("expanded", call(ops.Expand, Capture("own"))))


def recognize_attention(graph: Graph) -> Graph:
    return rewrite(graph, merge_transposes, _attention)


@rule(_ATTENTION)
def _attention(
    match: Match,
    q: Value,
    k: Value,
    v: Value,
    factor: Value | None = None,
    divisor: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    zero: Value | None = None,
    **_: Value,
) -> Value | None:
    if match.result.type.dims is None or not _is_plain(match):
        return None
    if not q.rank == k.rank == v.rank == match.result.rank <= 4:
        return None
    if bias and mask and min(match.uses(bias), match.uses(mask)) == 1:
        return None  # if each layer had a sum of its own, all those could be in memory at once
    if _is_quicker_apart(q, k, v):
        return None
    written = factor or divisor
    late = written.type.array.item() if written else 1.0
    if not _is_moderate(late):
        return None
    (q, q_scale, q_nodes), (k, k_scale, k_nodes) = _unscaled(match, q), _unscaled(match, k)
    scale = q_scale * k_scale * (1 / late if divisor else late)
    # The product must not overflow sooner than as written, so the queries keep a power of two, which is
    # exact and can go into the weights that made them. Sums of float16 are float32, and have the room.
    early = 1.0 if q.dtype == np.float16 else 2.0 ** min(math.floor(math.log2(q_scale * k_scale)), 0)
    arrange = _with_heads if q.rank == 4 else _as_one_head
    with standing_for(*in_order(match.nodes), *q_nodes, *k_nodes):
        attend = partial(_attend, ops.Attention(scale / early, broadcasts=True), zero is not None)
        masks = [widened(bias) + widened(mask) if bias else widened(mask)] if mask else []
        return arrange(attend, q, k, v, masks, early)


def _is_quicker_apart(q: Value, k: Value, v: Value) -> bool:
    """Whether the two products beat one op.

    They do if the batch shares its keys, and so is one product. With one or two queries or keys, the scores
    take no room and tiles are nearly empty, so the op gains only if it cancels the transposes of the heads.
    """
    if q.rank > 2 and q.shape[0] != 1 and 1 in (k.shape[0], v.shape[0]):
        return True
    return not {q.shape[-2], v.shape[-2]}.isdisjoint((1, 2)) and transposition(v)[1] != _SWAP_HEADS


def _is_moderate(scale: float) -> bool:
    return 1 / _LARGEST_SCALE <= scale <= _LARGEST_SCALE


def _is_plain(match: Match) -> bool:
    has_bias = any(isinstance(node.op, ops.MatMul) and len(node.inputs) > 2 for node in match.nodes)
    return match.is_private and not has_bias and all(node.op != ops.Softmax(log=True) for node in match.nodes)


def _unscaled(match: Match, x: Value) -> tuple[Value, float, list[Node]]:
    """`x` before it was multiplied or divided by a scalar, the factor, and the node that did it."""
    source, order = transposition(x)
    if match.uses(x) == match.uses(source) == 1:
        for found in _SCALED_OPERAND.matches(source, Found({}, ())):
            (node,), plain, number = found.nodes, found.values["x"], found.values["number"].type.array.item()
            if _is_moderate(number) and plain.type.dims == source.shape:
                factor = number if primitive(node) == "mul" else 1 / number
                with standing_for(x.producer or node):
                    return builder.transpose(plain, order), factor, [node]
    return x, 1.0, []


def _with_heads(attend: _Attend, q: Value, k: Value, v: Value, masks: list[Value], early: float) -> Value:
    inputs = transposed(q, _SWAP_HEADS) * early, transposed(k, (0, 3, 1, 2)), transposed(v, _SWAP_HEADS)
    return builder.transpose(attend(inputs, masks), _SWAP_HEADS)


def _as_one_head(attend: _Attend, q: Value, k: Value, v: Value, masks: list[Value], early: float) -> Value:
    missing, swap = ([2], (0, 2, 1)) if q.rank == 3 else ([0, 2], (1, 0))
    inputs = [builder.unsqueeze(x, missing) for x in (q * early, transposed(k, swap), v)]
    masks = [builder.unsqueeze(mask, [1]) if mask.rank == 3 else mask for mask in masks]
    return builder.squeeze(attend(inputs, masks), missing)


def _attend(op: ops.Attention, drops_nans: bool, inputs: Sequence[Value], masks: list[Value]) -> Value:
    """Apply `op` to queries, keys and values.

    PyTorch's exporters put 0 for each weight that is NaN, as in a row that sees no key. Such a row's result
    is NaN here. It becomes 0 times the values, which is NaN still where one of them is not finite.
    """
    q, k, v = inputs
    (own_k, group), (own_v, other) = _unrepeated(k), _unrepeated(v)
    if group == other:
        op, k, v = replace(op, group=group), own_k, own_v
    result = apply(op, q, k, v, *masks)
    if not drops_nans:
        return result
    nothing = builder.reduce(v - v, "mean", [1], keep_axes=True)
    nothing = nothing if op.group == 1 else repeated_heads(nothing, result, axis=2)
    return elementwise("where", elementwise("equal", result, result), result, nothing)


def _unrepeated(x: Value) -> tuple[Value, int]:
    """Find the keys or values that give `x` if each head is repeated, and how often, or else `x` and 1."""
    repeated, order = transposition(x)
    found = next(_REPEATED_HEADS.matches(repeated, Found({}, ())), None)
    if found is None or order != _SWAP_HEADS:
        return x, 1
    own, expanded = found.values["own"], found.values["expanded"]
    if own.type.dims is None or len(expanded.type.dims or ()) != 5:
        return x, 1
    batch, heads, group, *rest = expanded.shape
    merged = [(dim.original or dim) if isinstance(dim, Symbol) else dim for dim in repeated.shape]
    is_repeat = own.shape == (batch, heads, 1, *rest) and merged == [batch, heads * group, *rest]
    if not is_repeat or not isinstance(group, int) or group < 2:
        return x, 1
    return transposed(builder.squeeze(own, [2]), _SWAP_HEADS), group
