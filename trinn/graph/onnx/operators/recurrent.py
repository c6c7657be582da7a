"""LSTM."""

from __future__ import annotations

from collections.abc import Sequence

from trinn.errors import ModelError, UnsupportedError
from trinn.graph import builder, ops
from trinn.graph.dims import differ, show
from trinn.graph.ir import Value, apply_all
from trinn.graph.onnx.operators.common import choice, filled, flip, is_zero, reshaped, size_of, sizes_of
from trinn.graph.onnx.registry import lowers
from trinn.graph.ops.base import require_rank

_RUNS_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS = ["sigmoid", "tanh", "tanh"]


@lowers("LSTM", since=7)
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
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Value]:
    directions = choice("direction", direction, _RUNS_BACKWARDS)
    batch_axis = choice("layout", layout, {0: 1, 1: 0})
    x = builder.move_axis(x, batch_axis, 1)
    _check_shapes(x, weights, recurrence, len(directions), hidden_size)
    _refuse_variants(x, lengths, peepholes, [name.lower() for name in activations], input_forget)
    zeros = filled(0, x, len(directions), size_of(x, 1), size_of(recurrence, 2))
    states = [zeros if state is None else builder.move_axis(state, batch_axis, 1) for state in (hidden, cell)]
    bias = filled(0, x, *sizes_of(recurrence)[:2]) if biases is None else _summed(biases, recurrence)
    runs = [
        _run(x, backwards, *(builder.gather(each, index) for each in (weights, recurrence, bias, *states)))
        for index, backwards in enumerate(directions)
    ]
    return [_stacked(parts, batch_first=bool(layout)) for parts in zip(*runs, strict=True)]


def _stacked(directions: Sequence[Value], *, batch_first: bool) -> Value:
    """From each direction's [..., batch, units] to [..., directions, batch, units]."""
    result = builder.concat([builder.unsqueeze(each, [-3]) for each in directions], -3)
    return builder.move_axis(result, -2, 0) if batch_first else result


def _run(
    x: Value, backwards: bool, weights: Value, recurrence: Value, bias: Value, hidden: Value, cell: Value
) -> tuple[Value, Value, Value]:
    """One direction: every hidden state, and the last hidden and cell states."""
    weights, recurrence = (builder.transpose(_reordered(each), (1, 0)) for each in (weights, recurrence))
    gates = builder.matmul(flip(x, 0) if backwards else x, weights, _reordered(bias))
    every, hidden, cell = apply_all(ops.Recurrent(), gates, recurrence, hidden, cell)
    return flip(every, 0) if backwards else every, hidden, cell


def _reordered(gates: Value) -> Value:
    """The first axis, from ONNX's order of input, output, forget and cell to that of `Recurrent`."""
    sizes = sizes_of(gates)
    return reshaped(builder.gather(reshaped(gates, 4, -1), [0, 2, 3, 1]), *sizes)


def _summed(biases: Value, recurrence: Value) -> Value:
    """The inputs' biases plus the hidden state's."""
    directions, width, _ = sizes_of(recurrence)
    return builder.reduce(reshaped(biases, directions, 2, width), "sum", [1])


def _check_shapes(x: Value, weights: Value, recurrence: Value, directions: int, units: int | None) -> None:
    for tensor in (x, weights, recurrence):
        require_rank(tensor.type, 3, "each of X, W and R")
    size = recurrence.shape[2] if units is None else units
    for name, tensor, depth in [("W", weights, x.shape[2]), ("R", recurrence, size)]:
        if any(map(differ, tensor.shape, wanted := (directions, size * 4, depth))):
            raise ModelError(f"{name} must be {show(wanted)}, got {show(tensor.shape)}")


def _refuse_variants(
    x: Value, lengths: Value | None, peepholes: Value | None, activations: list[str], input_forget: int
) -> None:
    if lengths is not None and any(length != x.shape[0] for length in lengths.type.elements()):
        raise UnsupportedError("sequence_lens is supported only where it is known to cover every step")
    if peepholes is not None and not is_zero(peepholes):
        raise UnsupportedError("peepholes are not supported")
    if activations not in ([], _ACTIVATIONS, _ACTIVATIONS * 2):
        raise UnsupportedError(f"the activations {show(activations)} are not supported")
    if input_forget:
        raise UnsupportedError("coupled input and forget gates are not supported")
