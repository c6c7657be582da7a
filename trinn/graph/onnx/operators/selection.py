"""Operators that choose elements by their values, so that most have sizes that depend on the data."""

from __future__ import annotations

from typing import Any

import numpy as np

from trinn.graph import builder
from trinn.graph.composites import cut, nonzero_coordinates, not_equal, stacked
from trinn.graph.control import Enter, Iteration
from trinn.graph.ir import Value, constant, elementwise
from trinn.graph.onnx.host import Result, on_host, sizes_like
from trinn.graph.onnx.operators.common import repeat
from trinn.graph.onnx.registry import lowers
from trinn.graph.onnx.strings import Strings
from trinn.graph.ops.base import require_rank
from trinn.graph.sizes import as_vector, filled, positions, reshaped, size_of, sizes_of, total
from trinn.graph.types import INT64, Array


@lowers("TopK", since=1)
def top_k_1(x: Value, *, k: int, axis: int = -1) -> tuple[Value, Value]:
    return builder.top_k(x, k, axis)


@lowers("TopK", since=10)
def top_k(x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    """Unless `sorted`, any order will do."""
    return builder.top_k(x, k, axis, largest=bool(largest))


@lowers("NonZero", since=9)
def non_zero(x: Value) -> Value:
    if x.rank == 0:
        flat = builder.nonzero(x)
        return filled(0, flat, 0, size_of(flat, 0))
    return stacked(nonzero_coordinates(x), 0)


@lowers("Compress", since=9)
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    require_rank(condition.type, 1, "the condition")
    if axis is None:
        x, axis = builder.reshape(x, [-1]), 0
    return builder.gather(x, builder.nonzero(condition), axis)


@lowers("Unique", since=11)
def unique(x: Value | Strings, *, axis: int | None = None, sorted: int = 1) -> list[Any]:
    """Strings are compared by their places in the alphabetical order."""
    if isinstance(x, Value):
        return _unique(x, axis, sorted)
    (places,) = on_host("Unique", _alphabetical_places, [x], Result(INT64, sizes_like(x)))
    _, firsts, *others = _unique(places, axis, sorted)
    indices = builder.reshape(x.indices, [-1]) if axis is None else x.indices
    return [Strings.of(builder.gather(indices, firsts, axis or 0), x.table), firsts, *others]


def _alphabetical_places(strings: Array) -> Array:
    return np.unique(strings, return_inverse=True)[1].astype(INT64).reshape(strings.shape)


def _unique(x: Value, axis: int | None, sorted: int) -> list[Value]:
    """Sorting brings equal slices together, and the earliest of each run comes first."""
    if axis is None:
        x, axis = builder.reshape(x, [-1]), 0
    slices = builder.move_axis(x, axis, 0)
    count, *others = sizes_of(slices)
    rows = reshaped(slices, count, total(others))
    order = _lexical_order(rows)
    is_new = _differs_from_previous(builder.gather(rows, order))
    starts = builder.nonzero(is_new)
    firsts = builder.gather(order, starts)
    bounds = builder.concat([starts, as_vector([count])], 0)
    counts = builder.gather(bounds, positions(size_of(starts, 0)) + 1) - starts
    runs = builder.cumulative(builder.cast(is_new, INT64), "sum", 0) - 1
    inverse = builder.scatter(runs, order, runs)
    if not sorted:
        by_arrival = _order(firsts)
        firsts, counts = builder.gather(firsts, by_arrival), builder.gather(counts, by_arrival)
        inverse = builder.gather(_order(by_arrival), inverse)
    return [builder.gather(x, firsts, axis), firsts, inverse, counts]


def _order(vector: Value) -> Value:
    return builder.top_k(vector, size_of(vector, 0), largest=False)[1]


def _lexical_order(rows: Value) -> Value:
    """A stable sort by each column in turn, from the last."""

    def by_column(iteration: Value, carried: list[Value], enter: Enter) -> Iteration:
        (order,) = carried
        keys = builder.gather(builder.gather(enter(rows), -1 - iteration, 1), order)
        return Iteration([builder.gather(order, _order(keys))])

    return repeat(by_column, [positions(size_of(rows, 0))], size_of(rows, 1))[0]


def _differs_from_previous(rows: Value) -> Value:
    """True for the first row too. One NaN is taken to be the same as another."""
    every = positions(size_of(rows, 0))
    previous = builder.gather(rows, every - 1)
    is_number = elementwise("or", elementwise("equal", rows, rows), elementwise("equal", previous, previous))
    differs = elementwise("and", is_number, not_equal(rows, previous))
    return elementwise("or", builder.reduce(differs, "max", [1]), elementwise("equal", every, 0))


@lowers("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    score: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """Gives a row for each kept box: its picture, its class and its position."""
    require_rank(scores.type, 3, "the scores")
    if center_point_box:
        centres, sides = cut(boxes, 2, 0, 2), cut(boxes, 2, 2, 4)
        boxes = builder.concat([centres - sides * 0.5, centres + sides * 0.5], 2)
    kept, _ = builder.suppress(
        boxes,
        scores,
        builder.clip(constant(0, INT64) if limit is None else limit, 0, size_of(scores, 2)),
        overlap=0 if overlap is None else overlap,
        score=-np.inf if score is None else score,
    )
    places = builder.nonzero(elementwise("less_equal", 0, kept))
    _, classes, most = sizes_of(kept)
    chosen = builder.gather(builder.reshape(kept, [-1]), places)
    return stacked([places / most / classes, elementwise("mod", places / most, classes), chosen], 1)
