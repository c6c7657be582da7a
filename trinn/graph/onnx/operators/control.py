"""Operators that choose what runs, and how often."""

from __future__ import annotations

from collections.abc import Sequence

from trinn.errors import ModelError
from trinn.graph import builder, control
from trinn.graph.composites import cut
from trinn.graph.control import Arm, Enter, Iteration, unchanged
from trinn.graph.ir import Value, constant
from trinn.graph.onnx.compounds import Compound, Item, Maybe, either, flattened, packed, rebuilt
from trinn.graph.onnx.operators.common import per_axis, repeat
from trinn.graph.onnx.ports import contents_of
from trinn.graph.onnx.registry import lowers
from trinn.graph.onnx.scope import Subgraph
from trinn.graph.sizes import Size, as_vector, require_size, reshaped, scalar, size_of


@lowers("Identity", since=1)
def identity(x: Item = None) -> list[Item]:
    return [x]


@lowers("If", since=1)
def if_(
    condition: Value, *, then_branch: Subgraph, else_branch: Subgraph, output_count: int
) -> Sequence[Item]:
    if not output_count <= len(then_branch.graph.output) == len(else_branch.graph.output):
        raise ModelError("each branch must have as many outputs as the node")
    if condition.is_constant:
        return (then_branch if control.holds(condition) else else_branch).inline()
    outcomes: list[list[Value | Compound]] = []

    def arm(graph: Subgraph) -> Arm:
        def lower(enter: Enter) -> list[Value]:
            outcomes.append([packed(item) for item in graph.inline((), enter)])
            if len(outcomes) == 2:
                outcomes[0] = list(map(either, *outcomes))
            return flattened(outcomes[-1])

        return lower

    merged = control.branch(condition, arm(then_branch), arm(else_branch))
    return rebuilt(merged, outcomes[0])


@lowers("Loop", since=1)
def loop(
    limit: Value | None = None, condition: Value | None = None, *first: Item, body: Subgraph
) -> Sequence[Item]:
    """Without a first condition, the body's own is ignored."""
    initial = [packed(item) for item in first]
    like = list(initial)
    if len(body.graph.output) <= len(initial):
        raise ModelError(f"its body must give a condition and {len(initial)} carried value(s)")

    def iteration(number: Value, carried: list[Value], enter: Enter) -> Iteration:
        counters = [_as_declared(body, 0, number), _as_declared(body, 1, constant(True))]
        again, *results = body.inline([*counters, *rebuilt(carried, like)], enter)
        following = [_alike(packed(item), old) for item, old in zip(results, like, strict=False)]
        like[:] = map(either, like, following)
        again, *scanned = _tensors([again, *results[len(like) :]])
        return Iteration(flattened(following), scanned, True if condition is None else again)

    given = {"limit": limit, "condition": condition}
    bounds = {name: bound for name, bound in given.items() if bound is not None}
    while True:
        # A body that puts a tensor of another rank into a sequence has to be lowered again.
        assumed = list(like)
        results = control.loop(iteration, flattened(initial), **bounds)
        if like == assumed:
            return [*rebuilt(results, like), *results[len(flattened(like)) :]]


def _alike(item: Value | Compound, first: Value | Compound) -> Value | Compound:
    """A loop may start from an optional and go on with its contents, or the other way round."""
    if isinstance(item, Maybe):
        return item if isinstance(first, Maybe) else contents_of(item)
    return Maybe.of(item) if isinstance(first, Maybe) else item


def _as_declared(body: Subgraph, position: int, counter: Value) -> Value:
    """Exporters declare the iteration's number and the condition as scalars, or as vectors of one."""
    ranks = [len(info.type.tensor_type.shape.dim) for info in body.graph.input]
    return builder.unsqueeze(counter, [0]) if ranks[position : position + 1] == [1] else counter


def _tensors(items: Sequence[Item]) -> list[Value]:
    tensors = [item for item in items if isinstance(item, Value)]
    if len(tensors) != len(items):
        raise ModelError("its body gives a sequence, an optional or strings in place of a tensor of numbers")
    return tensors


@lowers("Scan", since=8)
def scan_8(
    lengths: Value | None = None,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Value]:
    """Everything has a batch axis, and each sample is scanned by itself."""
    states = _state_count(inputs, num_scan_inputs)
    backwards = per_axis("directions", directions, num_scan_inputs, 0)

    def sample(number: Value, carried: list[Value], enter: Enter) -> Iteration:
        own = [builder.gather(enter(x), number) for x in inputs]
        if lengths is None:
            return Iteration([], _scan(body, own[:states], own[states:], backwards, enter))
        length = scalar(builder.gather(enter(lengths), number))
        valid = [cut(x, 0, 0, length) for x in own[states:]]
        results = _scan(body, own[:states], valid, backwards, enter)
        missing = size_of(own[-1], 0) - length
        return Iteration([], results[:states] + [_extended(x, missing) for x in results[states:]])

    return repeat(sample, [], size_of(inputs[-1], 0), unroll=False)


def _extended(x: Value, rows: Size) -> Value:
    return builder.pad(x, reshaped(as_vector([0, rows] + [0, 0] * (x.rank - 1)), x.rank, 2))


@lowers("Scan", since=9)
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    states = _state_count(inputs, num_scan_inputs)
    axes = per_axis("scan_input_axes", scan_input_axes, num_scan_inputs, 0)
    series = [builder.move_axis(x, axis, 0) for x, axis in zip(inputs[states:], axes, strict=True)]
    backwards = per_axis("scan_input_directions", scan_input_directions, num_scan_inputs, 0)
    results = _scan(body, inputs[:states], series, backwards, unchanged)
    stacks = zip(
        results[states:],
        per_axis("scan_output_axes", scan_output_axes, len(results) - states, 0),
        per_axis("scan_output_directions", scan_output_directions, len(results) - states, 0),
        strict=True,
    )
    return results[:states] + [
        builder.move_axis(builder.flip(x, [0]) if flipped else x, 0, axis) for x, axis, flipped in stacks
    ]


def _state_count(inputs: Sequence[Value], scanned: int) -> int:
    if not 1 <= scanned <= len(inputs):
        raise ModelError(f"num_scan_inputs must be from 1 to {len(inputs)}, got {scanned}")
    return len(inputs) - scanned


def _scan(
    body: Subgraph, states: Sequence[Value], series: Sequence[Value], backwards: Sequence[int], outer: Enter
) -> list[Value]:
    """Along the first axes. `outer` leads from the graph of the node to wherever this is called."""
    length = size_of(series[0], 0)
    series = [require_size(x, 0, length, "the scanned inputs differ in length") for x in series]
    series = [builder.flip(x, [0]) if flipped else x for x, flipped in zip(series, backwards, strict=True)]

    def iteration(number: Value, carried: list[Value], enter: Enter) -> Iteration:
        elements = [builder.gather(enter(x), number) for x in series]
        results = _tensors(body.inline([*carried, *elements], lambda value: enter(outer(value))))
        if len(results) < len(states):
            raise ModelError(f"its body must give {len(states)} state(s)")
        return Iteration(results[: len(states)], results[len(states) :])

    return repeat(iteration, states, length, unroll=False)
