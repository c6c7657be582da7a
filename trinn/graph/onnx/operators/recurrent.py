"""RNN, GRU and LSTM. The usual layers are one core op, and any other is a loop over its cell."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from trinn.errors import ModelError
from trinn.graph import builder, ops
from trinn.graph.composites import checked_below, split_evenly, stacked
from trinn.graph.control import Enter, Iteration, unchanged
from trinn.graph.dims import show
from trinn.graph.ir import Value, apply_all, elementwise
from trinn.graph.onnx.operators import activations as functions
from trinn.graph.onnx.operators import legacy
from trinn.graph.onnx.operators.common import choice, is_zero, repeat
from trinn.graph.onnx.registry import lowers
from trinn.graph.ops.base import require_rank, require_shape
from trinn.graph.ops.recurrent import Cell
from trinn.graph.sizes import Size, along, filled, positions, reshaped, size_of, sizes_of
from trinn.graph.types import INT64
from trinn.graph.widening import rounds_once

Activation: TypeAlias = Callable[[Value], Value]
Arrangement: TypeAlias = Callable[[Value], Value]
"""Puts the gates along the first axis of a tensor in the order that a cell wants."""

Projection: TypeAlias = Callable[["Direction", Arrangement, Value], Value]
"""Gives the inputs' part of the gates, plus a bias that is arranged already."""

_RUNS_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_USUAL_GRU = ["sigmoid", "tanh"]
_USUAL_LSTM = ["sigmoid", "tanh", "tanh"]
_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "affine": legacy.affine,
    "elu": functions.elu,
    "hardsigmoid": functions.hard_sigmoid,
    "leakyrelu": functions.leaky_relu,
    "relu": functions.relu,
    "scaledtanh": legacy.scaled_tanh,
    "sigmoid": functools.partial(elementwise, "sigmoid"),
    "softplus": functions.softplus,
    "softsign": functions.softsign,
    "tanh": functools.partial(elementwise, "tanh"),
    "thresholdedrelu": functions.thresholded_relu,
}


@dataclass(frozen=True)
class Direction:
    """One direction of a layer. Its `inputs` [steps, batch, depth] are in the order in which they are taken.

    The weights are [gates * units, depth], and the biases are those of the inputs and of the hidden state.
    `is_active` [steps, batch, 1] is false beyond a sample's length.
    """

    index: int
    inputs: Value
    weights: Value
    recurrence: Value
    biases: tuple[Value, Value]
    states: list[Value]
    is_active: Value | None
    activations: Sequence[Activation]

    def project(self, arranged: Arrangement, bias: Value) -> Value:
        """The usual `Projection`, in floats."""
        return builder.matmul(self.inputs, _transposed(arranged(self.weights)), bias)

    def run(self, cell: Callable[[Value, list[Value], Enter], list[Value]], gates: Value) -> list[Value]:
        """Every hidden state, and then the last states. `cell` is given one step of the projected `gates`."""

        def step(iteration: Value, old: list[Value], enter: Enter) -> Iteration:
            new = cell(builder.gather(enter(gates), iteration), old, enter)
            if self.is_active is None:
                return Iteration(new, new[:1])
            choose = functools.partial(elementwise, "where", builder.gather(enter(self.is_active), iteration))
            return Iteration(list(map(choose, new, old)), [choose(new[0], 0)])

        *last, every = repeat(step, self.states, size_of(gates, 0))
        return [every, *last]

    def in_one_op(self, cell: Cell, gates: Value, *extras: Value) -> list[Value]:
        """The same, for a cell that `Recurrent` has."""
        masks = [] if self.is_active is None else [builder.squeeze(self.is_active, [2])]
        op = ops.Recurrent(cell=cell, is_masked=bool(masks))
        return list(apply_all(op, gates, _transposed(self.recurrence), *self.states, *extras, *masks))


@dataclass(frozen=True)
class Layer:
    """The attributes that the three operators share."""

    activations: list[Activation]
    direction: str
    units: int | None
    layout: int

    def run(
        self,
        one_way: Callable[[Direction], list[Value]],
        gates: int,
        tensors: tuple[Value, Value, Value],
        biases: Value | None,
        lengths: Value | None,
        *states: Value | None,
    ) -> list[Value]:
        x, weights, recurrence = tensors
        directions = choice("direction", self.direction, _RUNS_BACKWARDS)
        batch_axis = choice("layout", self.layout, {0: 1, 1: 0})
        x = builder.move_axis(x, batch_axis, 1)
        _check_shapes(x, weights, recurrence, (len(directions), gates, self.units))
        count, width, units = sizes_of(recurrence)
        biases = filled(0, x, count, 2, width) if biases is None else reshaped(biases, count, 2, width)
        shape = count, size_of(x, 1), units
        first = [_first_state(state, x, shape, batch_axis) for state in states]
        is_active = _activity(x, lengths)
        share = len(self.activations) // len(directions)
        runs = []
        for index, backwards in enumerate(directions):
            own_weights, own_recurrence, own_biases, *own_states = (
                builder.gather(each, index) for each in (weights, recurrence, biases, *first)
            )
            own = Direction(
                index,
                _in_order(x, backwards),
                own_weights,
                own_recurrence,
                (builder.gather(own_biases, 0), builder.gather(own_biases, 1)),
                own_states,
                None if is_active is None else _in_order(is_active, backwards),
                self.activations[index * share :][:share],
            )
            every, *last = one_way(own)
            runs.append([_in_order(every, backwards), *last])
        results = [stacked(parts, -3) for parts in zip(*runs, strict=True)]
        return [builder.move_axis(each, -2, 0) for each in results] if self.layout else results


@lowers("RNN", since=7)
@rounds_once
def rnn(
    x: Value,
    weights: Value,
    recurrence: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float = math.inf,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    def one_way(own: Direction) -> list[Value]:
        given = own.project(unchanged, own.biases[0] + own.biases[1])
        if names[own.index] in ("tanh", "relu") and clip == math.inf:
            return own.in_one_op("tanh" if names[own.index] == "tanh" else "relu", given)
        matrix = _transposed(own.recurrence)

        def cell(gates: Value, states: list[Value], enter: Enter) -> list[Value]:
            return [own.activations[0](_clipped(builder.matmul(states[0], enter(matrix)) + gates, clip))]

        return own.run(cell, given)

    # The schema's default names two activations even for one direction.
    names = _names(activations[:1] if direction != "bidirectional" else activations, ["tanh"], direction)
    layer = Layer(_activations(names, activation_alpha, activation_beta), direction, hidden_size, layout)
    return layer.run(one_way, 1, (x, weights, recurrence), biases, lengths, hidden)


@lowers("GRU", since=7)
@rounds_once
def gru(
    x: Value,
    weights: Value,
    recurrence: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float = math.inf,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    def one_way(own: Direction) -> list[Value]:
        if names in (_USUAL_GRU, _USUAL_GRU * 2) and clip == math.inf:
            return _usual_gru(own, resets_first=not linear_before_reset)
        gate, squash = own.activations
        matrices, offsets = (
            split_evenly(_transposed(own.recurrence), -1, 3),
            split_evenly(own.biases[1], -1, 3),
        )

        def cell(gates: Value, states: list[Value], enter: Enter) -> list[Value]:
            def recur(state: Value, part: int) -> Value:
                return builder.matmul(state, enter(matrices[part]), enter(offsets[part]))

            (state,), given = states, split_evenly(gates, -1, 3)
            update, reset = (gate(_clipped(recur(state, part) + given[part], clip)) for part in (0, 1))
            memory = reset * recur(state, 2) if linear_before_reset else recur(reset * state, 2)
            return [(1 - update) * squash(_clipped(memory + given[2], clip)) + update * state]

        return own.run(cell, own.project(unchanged, own.biases[0]))

    names = _names(activations, _USUAL_GRU, direction)
    layer = Layer(_activations(names, activation_alpha, activation_beta), direction, hidden_size, layout)
    return layer.run(one_way, 3, (x, weights, recurrence), biases, lengths, hidden)


@lowers("LSTM", since=7)
@rounds_once
def lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float = math.inf,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    project: Projection = Direction.project,
) -> list[Value]:
    """`project` is not an attribute: DynamicQuantizeLSTM gives its own."""
    names = _names(activations, _USUAL_LSTM, direction)
    peepholes = None if peepholes is None or is_zero(peepholes) else peepholes
    is_usual = names in (_USUAL_LSTM, _USUAL_LSTM * 2) and not (peepholes or input_forget or clip < math.inf)

    def one_way(own: Direction) -> list[Value]:
        if is_usual:
            return _usual_lstm(own, project)
        own_peepholes = (
            None if peepholes is None else split_evenly(builder.gather(peepholes, own.index), -1, 3)
        )
        return _general_lstm(own, project, own_peepholes, clip, is_coupled=bool(input_forget))

    layer = Layer(_activations(names, activation_alpha, activation_beta), direction, hidden_size, layout)
    return layer.run(one_way, 4, (x, weights, recurrence), biases, lengths, hidden, cell)


def _usual_gru(own: Direction, *, resets_first: bool) -> list[Value]:
    if resets_first:
        return own.in_one_op("gru_reset_first", own.project(unchanged, own.biases[0] + own.biases[1]))
    update, reset, candidate = split_evenly(own.biases[1], -1, 3)
    outside = builder.concat([update, reset, filled(0, candidate, size_of(candidate, 0))], 0)
    return own.in_one_op("gru", own.project(unchanged, own.biases[0] + outside), candidate)


def _usual_lstm(own: Direction, project: Projection) -> list[Value]:
    gates = project(own, _reordered, _reordered(own.biases[0] + own.biases[1]))
    return replace(own, recurrence=_reordered(own.recurrence)).in_one_op("lstm", gates)


def _reordered(gates: Value) -> Value:
    """The first axis, from ONNX's order of input, output, forget and cell to that of `Recurrent`."""
    sizes = sizes_of(gates)
    return reshaped(builder.gather(reshaped(gates, 4, -1), [0, 2, 3, 1]), *sizes)


def _general_lstm(
    own: Direction, project: Projection, peepholes: list[Value] | None, clip: float, *, is_coupled: bool
) -> list[Value]:
    gate, squash, squash_output = own.activations
    matrix = _transposed(own.recurrence)

    def cell(gates: Value, states: list[Value], enter: Enter) -> list[Value]:
        hidden, memory = states
        sums = split_evenly(builder.matmul(hidden, enter(matrix)) + gates, -1, 4)

        def opening(part: int, seen: Value) -> Value:
            total = sums[part] + enter(peepholes[part]) * seen if peepholes else sums[part]
            return gate(_clipped(total, clip))

        admit = opening(0, memory)
        keep = 1 - admit if is_coupled else opening(2, memory)
        memory = keep * memory + admit * squash(_clipped(sums[3], clip))
        return [opening(1, memory) * squash_output(memory), memory]

    return own.run(cell, project(own, unchanged, own.biases[0] + own.biases[1]))


def _names(given: Sequence[str], default: list[str], direction: str) -> list[str]:
    defaults = default * len(choice("direction", direction, _RUNS_BACKWARDS))
    if given and len(given) != len(defaults):
        raise ModelError(f"it needs {len(defaults)} activation(s), got {show(given)}")
    return [name.lower() for name in given] or defaults


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each function that has an alpha or a beta takes the next one, while they last."""
    supplies: dict[str, Iterator[float]] = {"alpha": iter(alphas), "beta": iter(betas)}
    chosen: list[Activation] = []
    for name in names:
        function = choice("an activation", name, _ACTIVATIONS)
        taken = {
            key: next(supplies[key], None)
            for key in inspect.signature(function).parameters
            if key in supplies
        }
        chosen.append(functools.partial(function, **{key: x for key, x in taken.items() if x is not None}))
    return chosen


def _first_state(given: Value | None, x: Value, shape: Sequence[Size], batch_axis: int) -> Value:
    if given is None:
        return filled(0, x, *shape)
    return reshaped(builder.move_axis(given, batch_axis, 1), *shape)


def _activity(x: Value, lengths: Value | None) -> Value | None:
    """Which steps of which samples count, unless they are all known to."""
    if lengths is None or (lengths.type.is_small and set(lengths.type.elements()) <= {x.shape[0]}):
        return None
    ends = checked_below(reshaped(builder.cast(lengths, INT64), size_of(x, 1), 1), size_of(x, 0) + 1)
    return elementwise("less", along(positions(size_of(x, 0)), 0, 3), ends)


def _in_order(series: Value, backwards: bool) -> Value:
    return builder.flip(series, [0]) if backwards else series


def _transposed(matrix: Value) -> Value:
    return builder.transpose(matrix, (1, 0))


def _clipped(x: Value, limit: float) -> Value:
    return x if limit == math.inf else builder.clip(x, -limit, limit)


def _check_shapes(x: Value, weights: Value, recurrence: Value, layout: tuple[int, int, int | None]) -> None:
    for tensor in (x, weights, recurrence):
        require_rank(tensor.type, 3, "each of X, W and R")
    directions, gates, units = layout
    size = recurrence.shape[2] if units is None else units
    for name, tensor, depth in [("W", weights, x.shape[2]), ("R", recurrence, size)]:
        require_shape(tensor.type, (directions, size * gates, depth), name)
