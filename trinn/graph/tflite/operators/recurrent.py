"""Recurrent layers."""

from __future__ import annotations

import math

from trinn.errors import ModelError, UnsupportedError
from trinn.graph import builder, ops
from trinn.graph.dims import differ
from trinn.graph.ir import Value, apply_all
from trinn.graph.ops.base import require_rank
from trinn.graph.tflite.operators.operands import reshaped, size_of, vector
from trinn.graph.tflite.registry import lowers

# Where an LSTM's inputs are. Gates are in the order input, forget, cell, output, as in `ops.Recurrent`.
_INPUT = 0
_INPUT_WEIGHTS = range(1, 5)
_RECURRENT_WEIGHTS = range(5, 9)
_BIASES = range(12, 16)
_STATES = range(18, 20)
_VARIANTS = {"peepholes": range(9, 12), "a projection": range(16, 18), "layer normalisation": range(20, 24)}


@lowers("UNIDIRECTIONAL_SEQUENCE_LSTM", updates=_STATES)
def unidirectional_sequence_lstm(
    *inputs: Value | None,
    fused_activation_function: str,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
) -> list[Value]:
    """`proj_clip` means nothing without a projection."""
    given = {position: value for position, value in enumerate(inputs) if value is not None}
    _require_plain_lstm(given, fused_activation_function)
    x = given[_INPUT]
    require_rank(x.type, 3, "the input")
    x = x if time_major else builder.transpose(x, [1, 0, 2])
    weights = builder.transpose(_join_gates(given, _INPUT_WEIGHTS, rank=2), [1, 0])
    recurrent_weights = builder.transpose(_join_gates(given, _RECURRENT_WEIGHTS, rank=2), [1, 0])
    gates = builder.matmul(x, weights, _join_gates(given, _BIASES, rank=1))
    states = [_state(given[position], x, recurrent_weights) for position in _STATES]
    op = ops.Recurrent(cell_clip if cell_clip > 0 else math.inf)
    y, hidden, cell = apply_all(op, gates, recurrent_weights, *states)
    return [y if time_major else builder.transpose(y, [1, 0, 2]), hidden, cell]


def _require_plain_lstm(given: dict[int, Value], activation: str) -> None:
    for variant, positions in _VARIANTS.items():
        if any(position in given for position in positions):
            raise UnsupportedError(f"an LSTM with {variant} is not supported")
    if _INPUT_WEIGHTS[0] not in given:
        raise UnsupportedError("an LSTM with coupled input and forget gates is not supported")
    if activation != "TANH":
        raise UnsupportedError(f"an LSTM with the activation {activation} is not supported")
    for position in (_INPUT, *_INPUT_WEIGHTS, *_RECURRENT_WEIGHTS, *_BIASES, *_STATES):
        if position not in given:
            raise ModelError(f"input {position} is missing")


def _join_gates(given: dict[int, Value], positions: range, rank: int) -> Value:
    parts = [given[position] for position in positions]
    for part in parts:
        require_rank(part.type, rank, "each gate's weights" if rank == 2 else "each gate's bias")
    if any(differ(part.shape[0], parts[0].shape[0]) for part in parts):
        raise ModelError(f"inputs {positions[0]} to {positions[-1]} must each have one row for each unit")
    return builder.concat(parts, 0)


def _state(variable: Value, x: Value, recurrent_weights: Value) -> Value:
    """A variable may have any shape of the right size, and under a dynamic batch it has a single row."""
    rows = reshaped(variable, [-1, size_of(recurrent_weights, 0)])
    return rows if rows.shape[0] == x.shape[1] else builder.expand(rows, vector([size_of(x, 1), 1]))
