"""Cancels transposes, by sinking each one towards the outputs until it meets its inverse."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from trinn.graph import builder, ops
from trinn.graph.dims import Dim, Shape, normalize_axes, normalize_axis, product
from trinn.graph.ir import Graph, Node, Value, apply, constant, nodes
from trinn.graph.passes.layout import (
    RESHAPING,
    inverse,
    moves_data,
    reshaped,
    reshaping,
    transposed,
    transposition,
)
from trinn.graph.passes.patterns import Capture, call
from trinn.graph.passes.rewriting import Match, rewrite, rule, standing_for
from trinn.graph.passes.simplify import alias_transposes
from trinn.graph.types import INT64

_x = Capture("x", call(ops.Transpose))


def cancel_transposes(graph: Graph) -> Graph:
    """Sinking is a bet: a transpose that never cancels may multiply, or land on a larger tensor."""
    sunk = rewrite(
        graph,
        merge_transposes,
        _sink_through_map,
        _sink_through_concat,
        _sink_through_pad,
        _sink_through_slice,
        _sink_through_resize,
        _sink_through_reduce,
        _sink_through_gather,
        _sink_through_reshape,
        _measure_the_source,
    )
    sunk = alias_transposes(sunk)
    if _elements_moved(sunk) == 0:
        return sunk
    return min(sunk, alias_transposes(rewrite(graph, merge_transposes)), key=_elements_moved)


def _elements_moved(graph: Graph) -> int:
    return sum(
        node.outputs[0].type.nominal_count for node in nodes(graph) if isinstance(node.op, ops.Transpose)
    )


@rule(call(ops.Transpose, _x))
def merge_transposes(match: Match, x: Value) -> Value | None:
    source, first = transposition(x)
    _, second = transposition(match.result)
    return None if source is x else builder.transpose(source, [first[axis] for axis in second])


def _restored(result: Value, order: Sequence[int], x: Value) -> Value:
    """The transpose that gave `x`, now that it has sunk below `result`. It keeps its own sources."""
    assert x.producer is not None
    with standing_for(x.producer):
        return transposed(result, order)


def _without_gaps(places: Sequence[int]) -> tuple[int, ...]:
    """The order of a transpose whose output axes lie at these places, which may have gaps, in its input."""
    return inverse(inverse(places))


def _has_known_ranks(node: Node) -> bool:
    return all(value.type.dims is not None for value in (*node.inputs, *node.outputs))


def _is_transposed(value: Value) -> bool:
    return transposition(value)[0] is not value


def _layout_leader(match: Match) -> Value | None:
    """The largest transposed input, if the other inputs can follow it into its old layout for less."""
    if not _has_known_ranks(match.node):
        return None
    candidates = [x for x in match.node.inputs if x.rank == match.result.rank and _is_transposed(x)]
    if not candidates:
        return None
    leader = max(candidates, key=lambda x: x.type.nominal_count)
    undo = inverse(transposition(leader)[1])
    cost = sum(_cost_of_transposing(match, value, undo) for value in match.node.inputs)
    return leader if cost < max(leader.type.nominal_count, 1) else None


def _cost_of_transposing(match: Match, x: Value, order: tuple[int, ...]) -> int:
    if x.is_constant or match.sweep.has_built(ops.Transpose(order), x):
        return 0
    source, first = transposition(x)
    missing = len(order) - x.rank
    merged = [first[axis - missing] for axis in order if axis >= missing]
    return x.type.nominal_count if moves_data(source.shape, merged) else 0


def _following(x: Value, leader: Value) -> Value:
    """`x` in the layout that `leader` was transposed from."""
    assert leader.producer is not None
    if all(dim == 1 for dim in x.shape):
        return transposition(x)[0]
    with standing_for(leader.producer):
        if x.rank < leader.rank:
            x = builder.unsqueeze(x, range(leader.rank - x.rank))
        return transposed(x, inverse(transposition(leader)[1]))


@rule(call(ops.Map))
def _sink_through_map(match: Match) -> Value | None:
    if not (leader := _layout_leader(match)):
        return None
    result = apply(match.node.op, *(_following(x, leader) for x in match.node.inputs))
    return _restored(result, transposition(leader)[1], leader)


@rule(call(ops.Concat))
def _sink_through_concat(match: Match) -> Value | None:
    assert isinstance(match.node.op, ops.Concat)
    if not (leader := _layout_leader(match)):
        return None
    _, order = transposition(leader)
    result = builder.concat([_following(x, leader) for x in match.node.inputs], order[match.node.op.axis])
    return _restored(result, order, leader)


@rule(call(ops.Pad, _x))
def _sink_through_pad(match: Match, x: Value) -> Value | None:
    _, widths, fill = match.node.inputs
    source, order = transposition(x)
    if source is x or not widths.is_constant:
        return None
    moved = constant(widths.type.array.reshape(-1, 2)[list(inverse(order))])
    with standing_for(match.node):
        return _restored(apply(match.node.op, source, moved, fill), order, x)


def _moved_axes(axes: Value, order: Sequence[int]) -> Value:
    return constant([order[axis] for axis in axes.type.integers()], INT64)


@rule(call(ops.Slice, _x))
def _sink_through_slice(match: Match, x: Value) -> Value | None:
    _, starts, ends, axes, steps = match.node.inputs
    source, order = transposition(x)
    if source is x or not axes.is_constant or not _has_known_ranks(match.node):
        return None
    with standing_for(match.node):
        return _restored(builder.slice_(source, starts, ends, _moved_axes(axes, order), steps), order, x)


@rule(call(ops.Resize, _x))
def _sink_through_resize(match: Match, x: Value) -> Value | None:
    op, target = match.node.op, match.node.inputs[1]
    assert isinstance(op, ops.Resize)
    source, order = transposition(x)
    if source is x:
        return None
    with standing_for(match.node):
        result = apply(replace(op, axes=tuple(order[axis] for axis in op.axes)), source, target)
    return _restored(result, order, x)


@rule(call(ops.Reduce, _x))
def _sink_through_reduce(match: Match, x: Value) -> Value | None:
    op, axes = match.node.op, match.node.inputs[1]
    assert isinstance(op, ops.Reduce)
    source, order = transposition(x)
    if source is x or not axes.is_constant:
        return None
    removed = () if op.keep_axes else normalize_axes(axes.type.integers(), x.rank)
    with standing_for(match.node):
        result = apply(op, source, _moved_axes(axes, order))
    return _restored(result, _without_gaps([old for axis, old in enumerate(order) if axis not in removed]), x)


@rule(call(ops.Gather, _x))
def _sink_through_gather(match: Match, x: Value) -> Value | None:
    op, indices = match.node.op, match.node.inputs[1]
    assert isinstance(op, ops.Gather)
    source, order = transposition(x)
    if source is x or indices.type.dims is None:
        return None
    axis = normalize_axis(op.axis, x.rank)
    with standing_for(match.node):
        result = builder.gather(source, indices, order[axis])
    return _restored(
        result, _without_gaps([*order[:axis], *[order[axis]] * indices.rank, *order[axis + 1 :]]), x
    )


@rule(call(ops.Sizes))
def _measure_the_source(match: Match) -> Value | None:
    """No transpose is computed for the sake of its shape."""
    assert isinstance(match.node.op, ops.Sizes)
    if not any(map(_is_transposed, match.node.inputs)):
        return None
    sources, orders = zip(*map(transposition, match.node.inputs), strict=True)
    entries = (
        entry if isinstance(entry, int) else (entry[0], orders[entry[0]][entry[1]])
        for entry in match.node.op.entries
    )
    return apply(ops.Sizes(tuple(entries)), *sources)


@rule(RESHAPING)
def _sink_through_reshape(match: Match) -> Value | None:
    """A reshape can go first if the axes that it joins were neighbours before the transpose as well."""
    x = match.node.inputs[0]
    if not _has_known_ranks(match.node) or not _is_transposed(x):
        return None
    source, order = transposition(x)
    dims = match.result.shape
    places = _places_in_source(source.shape, order, dims)
    if places is None:
        return None
    earlier_dims = tuple(dims[axis] for axis in inverse(places))
    earlier = reshaping(source)
    result = reshaped(earlier.inputs[0], earlier_dims) if earlier else None
    result = result or reshaped(source, earlier_dims, match.node)
    return result and _restored(result, _without_gaps(places), x)


def _places_in_source(source: Shape, order: Sequence[int], dims: Shape) -> list[int] | None:
    """For each axis of `dims`, the axis of `source` at which the run that it comes from starts."""
    kept = [axis for axis, dim in enumerate(source) if dim != 1]
    waiting = [axis for axis in order if source[axis] != 1]
    places: list[int] = []
    run: list[int] = []
    made: Dim = 1
    for dim in dims:
        made *= dim
        while waiting and not _divides(made, product(source[axis] for axis in run)):
            run.append(waiting.pop(0))
        start = kept.index(run[0]) if run else 0
        if run != kept[start : start + len(run)]:
            return None
        previous = places[-1] if places else -1
        places.append(run[0] if run else previous)
        if made == product(source[axis] for axis in run):
            run, made = [], 1
    return None if waiting or run or made != 1 else places


def _divides(divisor: Dim, size: Dim) -> bool:
    return divisor != 0 and size // divisor * divisor == size
