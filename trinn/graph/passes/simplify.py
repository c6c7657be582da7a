"""Removes nodes that do nothing, and shortens chains of aliases."""

from __future__ import annotations

import numpy as np

from trinn.graph import builder, ops
from trinn.graph.dims import broadcast
from trinn.graph.ir import Graph, Value, apply, constant, elementwise
from trinn.graph.passes.exactness import is_normal, is_power_of_two
from trinn.graph.passes.layout import RESHAPING, moves_data, reshaped, reshaping, transposition
from trinn.graph.passes.patterns import Capture, Constant, call, producer, scalar
from trinn.graph.passes.rewriting import Match, rewrite, rule, standing_for
from trinn.graph.types import BOOL

_x, _y = Capture("x"), Capture("y")
_c = Capture("c", Constant())


def simplify(graph: Graph) -> Graph:
    return rewrite(
        graph,
        _neutral_factor,
        _exact_reciprocal,
        _neutral_term,
        _same_dtype,
        _known_comparison,
        _needless_float64,
        _known_choice,
        _square,
        _repeated_lookup,
        _implied_expansion,
        _whole_slice,
        _no_padding,
        _no_expansion,
        _empty_parts,
        _lone_element,
        _flattened_softmax,
        _flattened_transpose,
        _shorten_aliases,
    )


def alias_transposes(graph: Graph) -> Graph:
    """Turns each transpose that moves only axes of size 1 into aliases."""
    return rewrite(graph, _free_transpose, _shorten_aliases)


def _unless_broadcast(match: Match, x: Value) -> Value | None:
    """`x` in place of a Map, if its other inputs leave the shape as it is."""
    if x.type.dims is None:
        return x if all(other is x or other.type.dims == () for other in match.node.inputs) else None
    return x if x.type.dims == match.result.type.dims else None


@rule(_x * _c | _x / _c | call("pow", _x, _c))
def _neutral_factor(match: Match, x: Value, c: Value) -> Value | None:
    return _unless_broadcast(match, x) if (c.type.array == 1).all() else None


@rule(_x / _c)
def _exact_reciprocal(match: Match, x: Value, c: Value) -> Value | None:
    """Only a power of two has one: 41 * (1 / 41) falls short of 1."""
    divisor = c.type.array
    is_exact = x.dtype.kind == "f" and (is_power_of_two(divisor) & is_normal(divisor)).all()
    return x * (1 / divisor) if is_exact and is_normal(1 / divisor).all() else None


@rule(_x + _c | _x - _c)
def _neutral_term(match: Match, x: Value, c: Value) -> Value | None:
    # Adding a float zero is not nothing: it turns -0.0 into 0.0.
    is_neutral = x.dtype.kind != "f" and not c.type.array.any()
    return _unless_broadcast(match, x) if is_neutral else None


@rule(call("cast", _x))
def _same_dtype(match: Match, x: Value) -> Value | None:
    return x if x.dtype == match.result.dtype else None


@rule(call("equal", _x, _c))
def _known_comparison(match: Match, x: Value, c: Value) -> Value | None:
    """Exporters look for -1 in a shape before they expand to it, but a size is never negative."""
    if x.type.symbols is None:
        return None
    pairs = list(np.broadcast(x.type.symbols, c.type.array))
    if not all(isinstance(size, int) or (size is not None and number < 0) for size, number in pairs):
        return None
    answers = [isinstance(size, int) and size == number for size, number in pairs]
    return constant(np.reshape(answers, match.result.type.sizes), BOOL)


@rule(call("equal", call("cast", _x), _c))
def _needless_float64(match: Match, x: Value, c: Value) -> Value | None:
    """PyTorch's exporter looks for infinities in float64, which only `reference` computes in."""
    if c.dtype != np.float64 or x.dtype.kind != "f" or np.isfinite(c.type.array).any():
        return None
    return elementwise("equal", x, constant(c.type.array, x.dtype))


@rule(call("where", _c, _x, _y))
def _known_choice(match: Match, c: Value, x: Value, y: Value) -> Value | None:
    if c.type.array.all():
        return _unless_broadcast(match, x)
    if not c.type.array.any():
        return _unless_broadcast(match, y)
    if y.type.symbols is None or y.rank != 1 or not x.is_constant or match.result.shape != y.shape:
        return None
    # Symbols get through a Concat and a Gather, as they do not through a choice.
    (size,) = y.type.sizes
    both = builder.concat([builder.expand(x, [size]), y], 0)
    return builder.gather(both, np.arange(size) + np.where(c.type.array, 0, size))


@rule(call("pow", _x, _c))
def _square(match: Match, x: Value, c: Value) -> Value | None:
    return elementwise("mul", x, x) if scalar(c) == 2 and _unless_broadcast(match, x) else None


@rule(call(ops.Gather, _c, call(ops.Expand, _x, _y)))
def _repeated_lookup(match: Match, c: Value, x: Value, y: Value) -> Value | None:
    """Each index is looked up once, and then repeated. GatherElements checks its indices by such a lookup."""
    return builder.expand(apply(match.node.op, c, x), y) if c.rank == 1 else None


@rule(call(ops.Map))
def _implied_expansion(match: Match) -> Value | None:
    """A Map broadcasts by itself, so it need not wait for an Expand to a shape that it has anyway."""
    node = match.node
    inputs = [expand.inputs[0] if (expand := producer(value, ops.Expand)) else value for value in node.inputs]
    if inputs == list(node.inputs) or any(value.type.dims is None for value in (*inputs, match.result)):
        return None
    is_implied = broadcast(*(value.shape for value in inputs)) == match.result.shape
    return apply(node.op, *inputs) if is_implied else None


@rule(call(ops.Slice, _x))
def _whole_slice(match: Match, x: Value) -> Value | None:
    steps = match.node.inputs[4]
    runs_forwards = steps.is_constant and (steps.type.array > 0).all()
    return x if runs_forwards and _keeps_shape(match, x) else None


@rule(call(ops.Pad, _x, _c))
def _no_padding(match: Match, x: Value, c: Value) -> Value | None:
    return None if c.type.array.any() else x


@rule(call(ops.Expand, _x))
def _no_expansion(match: Match, x: Value) -> Value | None:
    """An Expand that adds only axes of size 1 is an alias."""
    dims = match.result.type.dims
    return None if dims is None else reshaped(x, dims)


def _keeps_shape(match: Match, x: Value) -> bool:
    return x.type.dims is not None and x.type.dims == match.result.type.dims


@rule(call(ops.Concat))
def _empty_parts(match: Match) -> Value | None:
    node = match.node
    assert isinstance(node.op, ops.Concat)
    if match.result.type.dims is None:
        return None
    parts = [part for part in node.inputs if part.shape[node.op.axis] != 0]
    return builder.concat(parts, node.op.axis) if 0 < len(parts) < len(node.inputs) else None


@rule(call(ops.Reduce, _x, _c))
def _lone_element(match: Match, x: Value, c: Value) -> Value | None:
    """A reduction over axes of size 1."""
    assert isinstance(match.node.op, ops.Reduce)
    if match.node.op.kind.startswith("arg") or x.type.dims is None:
        return None
    return reshaped(x, match.result.shape) if all(x.shape[axis] == 1 for axis in c.type.integers()) else None


@rule(call(ops.Reshape, Capture("shares", call(ops.Softmax, Capture("rows")))))
def _flattened_softmax(match: Match, shares: Value, rows: Value) -> Value | None:
    """onnx's version converter flattens the axes before the last, which hides attention."""
    if not (alias := reshaping(rows)) or rows.type.dims is None or match.uses(shares) > 1:
        return None
    x, softmax = alias.inputs[0], match.nodes[1]
    if not _keeps_shape(match, x) or x.shape[-1:] != rows.shape[-1:]:
        return None
    with standing_for(alias, softmax, match.node):
        return apply(softmax.op, x)


@rule(call(ops.Reshape, call(ops.Transpose, call(ops.Reshape, _x))))
def _flattened_transpose(match: Match, x: Value) -> Value | None:
    """onnxscript swaps the last two axes of attention's keys with the others flattened, which hides it."""
    restore, transpose, flatten = match.nodes
    if x.type.dims is None or x.rank < 3 or transpose.op != ops.Transpose((0, 2, 1)):
        return None
    *leading, rows, columns = x.shape
    asked = [node.inputs[1].type for node in (flatten, restore)]
    if any(shape.symbols is None for shape in asked):
        return None
    is_swap = [shape.elements() for shape in asked] == [[-1, rows, columns], [*leading, columns, rows]]
    return builder.move_axis(x, -1, -2) if is_swap else None


@rule(call(ops.Transpose))
def _free_transpose(match: Match) -> Value | None:
    if match.result.type.dims is None:
        return None
    x, order = transposition(match.result)
    if x is match.result or moves_data(x.shape, order):
        return None
    # Where one alias cannot do it, two can: away with every axis of size 1, and back with them.
    without_ones = reshaped(x, tuple(dim for dim in x.shape if dim != 1))
    return reshaped(x, match.result.shape) or (without_ones and reshaped(without_ones, match.result.shape))


@rule(RESHAPING)
def _shorten_aliases(match: Match) -> Value | None:
    """One alias with constant parameters, from as far back as it can reach."""
    x, dims = match.node.inputs[0], match.result.type.dims
    if dims is None:
        return None
    if earlier := reshaping(x):
        with standing_for(earlier, match.node):
            if shorter := reshaped(earlier.inputs[0], dims):
                return shorter
    return reshaped(x, dims, match.node)
