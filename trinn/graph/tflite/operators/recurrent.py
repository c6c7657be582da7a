"""Simple recurrent layers, and what LSTMs share with them. Inside, a sequence is [steps, batch, depth]."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from trinn.errors import ModelError
from trinn.graph import builder, control, ops
from trinn.graph.composites import cut
from trinn.graph.control import unchanged
from trinn.graph.ir import Value, apply_all
from trinn.graph.ops.base import require_rank, require_shape
from trinn.graph.sizes import Size, as_vector, quotient, reshaped, size_of
from trinn.graph.tflite.operators.activations import activate
from trinn.graph.tflite.operators.algebra import dense
from trinn.graph.tflite.registry import lowers

CellStep: TypeAlias = Callable[[Value, Sequence[Value], control.Enter], list[Value]]
"""From one element of a sequence and the states to the next states, the first of which is the output."""

Layer: TypeAlias = Callable[[Value], list[Value]]
"""From a sequence to the sequence of outputs, followed by the last states."""


def scan(step: CellStep, sequence: Value, states: Sequence[Value]) -> list[Value]:
    """The sequence of outputs, followed by the last states."""
    if sequence.shape[0] == 1:
        last = step(builder.squeeze(sequence, [0]), states, unchanged)
        return [builder.unsqueeze(last[0], [0]), *last]

    def iteration(number: Value, carried: list[Value], enter: control.Enter) -> control.Iteration:
        following = step(builder.gather(enter(sequence), number), carried, enter)
        return control.Iteration(following, scanned=following[:1])

    steps, batch = size_of(sequence, 0), size_of(sequence, 1)
    *last, outputs = control.loop(iteration, states, limit=steps)
    return [reshaped(outputs, steps, batch, size_of(states[0], 1)), *last]


def state_rows(variable: Value, x: Value, width: Size) -> Value:
    """A variable may have any shape of the right size, and under a dynamic batch it has a single row."""
    rows = reshaped(variable, -1, width)
    return rows if rows.shape[0] == x.shape[-2] else builder.expand(rows, as_vector([size_of(x, -2), 1]))


def one_step(layer: Layer, x: Value) -> list[Value]:
    require_rank(x.type, 2, "the input")
    y, *states = layer(builder.unsqueeze(x, [0]))
    return [builder.squeeze(y, [0]), *states]


def over_sequence(layer: Layer, x: Value, time_major: bool, *, backwards: bool = False) -> list[Value]:
    require_rank(x.type, 3, "the input")
    order = [0, 1, 2] if time_major else [1, 0, 2]
    reversed_axes = [0] if backwards else []
    y, *states = layer(builder.flip(builder.transpose(x, order), reversed_axes))
    return [builder.transpose(builder.flip(y, reversed_axes), order), *states]


def both_ways(
    layers: Sequence[Layer], x: Value, other: Value | None, *, joins: bool, time_major: bool, merge: bool
) -> list[Value]:
    """An auxiliary input `other` either `joins` x in both layers, or replaces it in the backward one."""
    if joins and other is None:
        raise ModelError("there are auxiliary weights, but no auxiliary input")
    if joins and other is not None:
        x, other = builder.concat([x, other], -1), None
    forward, *forward_states = over_sequence(layers[0], x, time_major)
    backward, *backward_states = over_sequence(layers[1], other or x, time_major, backwards=True)
    outputs = [builder.concat([forward, backward], -1)] if merge else [forward, backward]
    return [*outputs, *forward_states, *backward_states]


def beside(weights: Value, auxiliary: Value | None) -> Value:
    """The weights for an input that has an auxiliary one joined to it."""
    return weights if auxiliary is None else builder.concat([weights, auxiliary], -1)


@dataclass(frozen=True)
class _Rnn:
    weights: Value
    recurrent_weights: Value
    bias: Value
    hidden: Value
    activation: str

    def __call__(self, x: Value) -> list[Value]:
        driven = dense(x, self.weights, self.bias)
        require_shape(self.recurrent_weights.type, driven.shape[-1:] * 2, "the recurrent weights")
        hidden = state_rows(self.hidden, x, size_of(driven, -1))
        if self.activation not in ("TANH", "RELU"):
            return scan(self._step, driven, [hidden])
        op = ops.Recurrent(cell="tanh" if self.activation == "TANH" else "relu")
        return list(apply_all(op, driven, builder.transpose(self.recurrent_weights, [1, 0]), hidden))

    def _step(self, driven: Value, states: Sequence[Value], enter: control.Enter) -> list[Value]:
        return [activate(driven + dense(states[0], enter(self.recurrent_weights)), self.activation)]


@lowers("RNN", updates=[4])
def rnn(
    x: Value, weights: Value, recurrent: Value, bias: Value, hidden: Value, *, fused_activation_function: str
) -> list[Value]:
    return one_step(_Rnn(weights, recurrent, bias, hidden, fused_activation_function), x)


@lowers("UNIDIRECTIONAL_SEQUENCE_RNN", updates=[4])
def unidirectional_sequence_rnn(
    x: Value,
    weights: Value,
    recurrent: Value,
    bias: Value,
    hidden: Value,
    *,
    fused_activation_function: str,
    time_major: bool,
) -> list[Value]:
    return over_sequence(_Rnn(weights, recurrent, bias, hidden, fused_activation_function), x, time_major)


@lowers("BIDIRECTIONAL_SEQUENCE_RNN", updates=[4, 8])
def bidirectional_sequence_rnn(
    x: Value,
    weights: Value,
    recurrent: Value,
    bias: Value,
    hidden: Value,
    back_weights: Value,
    back_recurrent: Value,
    back_bias: Value,
    back_hidden: Value,
    auxiliary: Value | None = None,
    auxiliary_weights: Value | None = None,
    back_auxiliary_weights: Value | None = None,
    *,
    fused_activation_function: str,
    time_major: bool,
    merge_outputs: bool,
) -> list[Value]:
    weights, back_weights = beside(weights, auxiliary_weights), beside(back_weights, back_auxiliary_weights)
    layers = [
        _Rnn(weights, recurrent, bias, hidden, fused_activation_function),
        _Rnn(back_weights, back_recurrent, back_bias, back_hidden, fused_activation_function),
    ]
    joins = auxiliary_weights is not None
    return both_ways(layers, x, auxiliary, joins=joins, time_major=time_major, merge=merge_outputs)


@lowers("SVDF", updates=[4])
def svdf(
    x: Value,
    feature_weights: Value,
    time_weights: Value,
    bias: Value | None,
    memory: Value,
    *,
    rank: int,
    fused_activation_function: str,
) -> list[Value]:
    y, memory = filter_features(dense(x, feature_weights), time_weights, memory, rank)
    return [activate(y if bias is None else y + bias, fused_activation_function), memory]


def filter_features(newest: Value, time_weights: Value, memory: Value, rank: int) -> tuple[Value, Value]:
    """Each filter weighs its latest features, oldest first, and each unit adds up `rank` filters.

    Gives those sums, and the memory with the `newest` features in it.
    """
    require_rank(newest.type, 2, "the input")
    require_rank(time_weights.type, 2, "the time weights")
    if rank < 1:
        raise ModelError(f"the rank must be positive, got {rank}")
    batch, filters, length = size_of(newest, 0), size_of(time_weights, 0), size_of(time_weights, 1)
    before = reshaped(state_rows(memory, newest, filters * length), batch, filters, length)
    after = builder.concat([cut(before, 2, 1, length), builder.unsqueeze(newest, [2])], 2)
    y = builder.reduce(
        reshaped(after * time_weights, batch, quotient(filters, rank), length * rank), "sum", [2]
    )
    return y, reshaped(after, batch, filters * length)
