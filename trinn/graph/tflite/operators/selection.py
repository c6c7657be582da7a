"""Operators that choose elements by their values."""

from __future__ import annotations

from trinn.graph import builder
from trinn.graph.composites import nonzero_coordinates, not_equal, stacked
from trinn.graph.ir import Value, constant, elementwise
from trinn.graph.ops.base import require_rank
from trinn.graph.sizes import filled, positions, size_of
from trinn.graph.tflite.records import Operator
from trinn.graph.tflite.registry import lowers
from trinn.graph.types import INT32, INT64, DType


@lowers("TOPK_V2")
def topk_v2(x: Value, k: Value, *, operator: Operator) -> list[Value]:
    values, indices = builder.top_k(x, builder.cast(k, INT64))
    return [values, _as_last_output(indices, operator)]


def _as_last_output(indices: Value, operator: Operator) -> Value:
    return builder.cast(indices, operator.outputs[-1].dtype if operator.outputs else INT32)


@lowers("WHERE")
def where(x: Value) -> Value:
    """The coordinates of the elements that are not zero."""
    require_rank(x.type, 1, "the input", or_more=True)
    return stacked(nonzero_coordinates(x), 1)


@lowers("UNIQUE")
def unique(x: Value, *, operator: Operator) -> list[Value]:
    """The distinct elements in the order in which they first come, and each element's place among them."""
    require_rank(x.type, 1, "the input")
    count = size_of(x, 0)
    places = positions(count)
    ordered, origins = builder.top_k(x, count)
    runs = _running_count(not_equal(ordered, builder.gather(ordered, places - 1)))
    earliest = builder.scatter(filled(count, places, count + 1), runs, origins, combination="min")
    firsts = builder.scatter(places, origins, builder.gather(earliest, runs))
    is_first = elementwise("equal", firsts, places)
    indices = builder.gather(_running_count(is_first) - 1, firsts)
    return [builder.gather(x, builder.nonzero(is_first)), _as_last_output(indices, operator)]


def _running_count(flags: Value) -> Value:
    return builder.cumulative(builder.cast(flags, INT64), "sum", 0)


@lowers("HASHTABLE_LOOKUP")
def hashtable_lookup(wanted: Value, keys: Value, table: Value) -> list[Value]:
    """The row of each key, or zeros, and whether it was found."""
    for operand in (wanted, keys):
        require_rank(operand.type, 1, "each list of keys")
    matches = elementwise("equal", builder.unsqueeze(wanted, [1]), keys)
    is_found = builder.reduce(matches, "max", [1])
    rows = builder.gather(table, builder.reduce(matches, "argmax", [1]))
    rows = elementwise("where", builder.unsqueeze(is_found, range(1, table.rank)), rows, 0)
    return [rows, builder.cast(is_found, "uint8")]


@lowers("NON_MAX_SUPPRESSION_V4")
def non_max_suppression_v4(
    boxes: Value, scores: Value, most: Value, overlap: Value, score: Value
) -> list[Value]:
    indices, _, count = non_max_suppression_v5(boxes, scores, most, overlap, score, constant(0, scores.dtype))
    return [indices, count]


@lowers("NON_MAX_SUPPRESSION_V5")
def non_max_suppression_v5(
    boxes: Value, scores: Value, most: Value, overlap: Value, score: Value, sigma: Value
) -> list[Value]:
    """An overlap that equals the threshold is enough to drop a box. The results are filled up with zeros."""
    require_rank(boxes.type, 2, "the boxes")
    require_rank(scores.type, 1, "the scores")
    boxes, scores = builder.unsqueeze(boxes, [0]), builder.unsqueeze(scores, [0, 1])
    results = builder.suppress(boxes, scores, most, overlap=just_below(overlap), score=score, softness=sigma)
    indices, kept_scores = (builder.squeeze(result, [0, 1]) for result in results)
    return [builder.cast(builder.relu(indices), INT32), kept_scores, count_kept(indices, INT32)]


def count_kept(indices: Value, dtype: DType) -> Value:
    """How many of a vector of indices are not the filling, -1."""
    return builder.reduce(builder.cast(elementwise("less_equal", 0, indices), dtype), "sum", [0])


def just_below(threshold: Value) -> Value:
    """The float32 before it, which turns "above" into "at least". Below 0 it stays clear of subnormals."""
    return threshold - elementwise("abs", threshold) * (1.001 * 2**-24) - 2**-126
