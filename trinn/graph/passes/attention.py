"""Recognises attention, whose heads-last layout cancels the transposes around it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from trinn.graph import builder, ops
from trinn.graph.dims import Dim, Shape, Symbol, broadcast, sources_of
from trinn.graph.ir import Graph, Node, Value, apply, elementwise
from trinn.graph.passes.layout import transposed, transposition
from trinn.graph.passes.patterns import Capture, Found, Scalar, call, primitive
from trinn.graph.passes.rewriting import Match, Rule, in_order, rewrite, standing_for
from trinn.graph.passes.transposes import merge_transposes

_Attend: TypeAlias = Callable[[Sequence[Value], list[Value]], Value]

_SWAP_HEADS = (0, 2, 1, 3)

_LARGEST_SCALE = 4096
"""A scale is moved only if it lies between this and its reciprocal. One beyond is there to mend the range."""

_product = Capture("product", call(ops.MatMul, Capture("q"), Capture("k")))
_scaled = _product | _product * Capture("factor", Scalar()) | _product / Capture("divisor", Scalar())
_SCALED_OPERAND = Capture("x") * Capture("number", Scalar()) | Capture("x") / Capture("number", Scalar())
_masked = _scaled | _scaled + Capture("mask") | _scaled + Capture("bias") + Capture("mask")
_weights = Capture("weights", call(ops.Softmax, _masked))
_is_nan = Capture("is_nan", call("not", call("equal", Capture("weights"), Capture("weights"))))
_ATTENTION = call(
    ops.MatMul, _weights | call("where", _is_nan, Capture("zero", Scalar(0)), _weights), Capture("v")
)


def recognize_attention(graph: Graph) -> Graph:
    return rewrite(graph, merge_transposes, Rule(_ATTENTION, partial(_attention, _Names(graph))))


class _Names:
    """The names that a model gives to the sizes of its inputs.

    A mask is another input than the tokens, and all that ties their sizes is the name that the model
    gives both. A request that breaks the tie meets Attention's shape rule, which refuses it.
    """

    def __init__(self, graph: Graph) -> None:
        dims = [dim for value in graph.inputs for dim in value.type.dims or () if isinstance(dim, Symbol)]
        self._labels = {source: dim.label for dim in dims if dim.label for source in sources_of(dim)}

    def covers(self, whole: Shape, part: Shape) -> bool:
        """Whether broadcasting against `part` leaves `whole` as it is."""
        pairs = zip(reversed(whole), reversed(part), strict=False)
        return len(part) <= len(whole) and all(self._of(inner) <= self._of(outer) for outer, inner in pairs)

    def _of(self, dim: Dim) -> set[int | str]:
        if isinstance(dim, int):
            return set() if dim == 1 else {dim}
        return {self._labels.get(source, source) for source in sources_of(dim.original or dim)}


def _attention(
    names: _Names,
    match: Match,
    q: Value,
    k: Value,
    v: Value,
    product: Value,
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
    if not all(map(_seldom_broadcast, q.shape[:-2], k.shape, v.shape)):
        return None
    if bias and mask and min(match.uses(bias), match.uses(mask)) == 1:
        return None  # if each layer had a sum of its own, all those could be in memory at once
    # A mask that added keys would fail the second product, unless that has more values than keys.
    axes = slice(-1 if names.covers(k.shape[-1:], v.shape[-2:-1]) else None)
    extras = [extra for extra in (factor, divisor, bias, mask) if extra]
    if not all(names.covers(product.shape[axes], extra.shape[axes]) for extra in extras):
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
        attend = partial(_attend, ops.Attention(scale / early), zero is not None)
        return arrange(attend, q, k, v, [] if mask is None else [bias + mask if bias else mask], early)


def _seldom_broadcast(*dims: Dim) -> bool:
    """Whether sizes are equal, or have a source in common, and so are equal in all but odd requests."""
    sources = [sources_of(dim) for dim in dims if isinstance(dim, Symbol)]
    numbers = {dim for dim in dims if isinstance(dim, int)}
    if not sources or len(numbers) > 1:
        return len(numbers) == 1
    return 1 not in numbers and bool(set.intersection(*sources))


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
    """Apply `op` to queries, keys and values, whose batches and heads may broadcast.

    PyTorch's exporters put 0 for each weight that is NaN, as in a row that sees no key. Such a row's result
    is NaN here. It becomes 0 times the values, which is NaN still where one of them is not finite.
    """
    q, k, v = (reduce(_broadcast_heads, inputs, x) for x in inputs)
    result = apply(op, q, k, v, *masks)
    if not drops_nans:
        return result
    nothing = builder.reduce(v - v, "mean", [1], keep_axes=True)
    return elementwise("where", elementwise("equal", result, result), result, nothing)


def _broadcast_heads(x: Value, other: Value) -> Value:
    if broadcast(x.shape[:3:2], other.shape[:3:2]) == x.shape[:3:2]:
        return x
    return builder.expand(x, apply(ops.Sizes(((0, 0), 1, (0, 2), 1)), other))
