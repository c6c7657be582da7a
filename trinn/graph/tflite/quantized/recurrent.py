"""The integer LSTM: 8-bit inputs, weights and hidden state, and a 16-bit cell.

Everything saturates and is rounded where LiteRT's is. The 16-bit numbers are held and scaled as floats,
which now and then tips a rounding the other way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from trinn.errors import ModelError, UnsupportedError
from trinn.graph import builder, control, ops
from trinn.graph.composites import round_half_away, split_evenly
from trinn.graph.ir import Value, constant
from trinn.graph.ops.base import require_shape
from trinn.graph.quantization import integer_product
from trinn.graph.sizes import size_of
from trinn.graph.tflite.operators.recurrent import one_step, over_sequence, scan, state_rows
from trinn.graph.tflite.quantized import curves
from trinn.graph.tflite.quantized.calls import Call
from trinn.graph.tflite.quantized.numbers import look_up, possible_values
from trinn.graph.types import FLOAT32, INT16, Array

# Where the operands are. The gates are in the order input, forget, cell, output.
_INPUT, _WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _HIDDEN, _CELL = 0, 1, 5, 12, 18, 19
_VARIANTS = {"peepholes": slice(9, 12), "a projection": slice(16, 18), "layer normalisation": slice(20, 24)}

_LIMITS = -(2**15), 2**15 - 1

_GATE_BITS, _MOST_CELL_BITS = 3, 6
"""How many of a number's 16 bits lie between its sign and its point."""


def lstm(call: Call) -> list[Value] | None:
    if not call.tensor(_INPUT).is_quantised:
        return None
    layer, x = _Lstm(call), call.input(_INPUT)
    is_step = call.operator.kind == "LSTM"
    return one_step(layer, x) if is_step else over_sequence(layer, x, call.option("time_major"))


class _Lstm:
    """With only three gates, the input gate is coupled to the forget gate."""

    def __init__(self, call: Call) -> None:
        _require_plain(call)
        self._call = call
        self._gates = range(0 if call.inputs[_WEIGHTS] else 1, 4)
        self._hidden, scale = call.encoding(_HIDDEN), call.encoding(_CELL).scale
        self._cell_bits = 15 + round(math.log2(scale)) if scale else -1
        if not 0 <= self._cell_bits <= _MOST_CELL_BITS:
            raise ModelError(
                f"the cell state's scale must be a power of two from 2**-15 to 2**-9, got {scale}"
            )
        clip = call.option("cell_clip") / scale
        self._cell_limits = (-math.floor(clip), math.floor(clip)) if 1 <= clip <= _LIMITS[1] else _LIMITS

    def __call__(self, x: Value) -> list[Value]:
        call = self._call
        biases = builder.concat([call.input(_BIASES + gate) for gate in self._gates], 0)
        driven = builder.clip(self._product(x, _INPUT, _WEIGHTS, biases), *_LIMITS)
        units = size_of(call.input(_WEIGHTS + 1), 0)
        hidden, cell = (state_rows(call.input(position), x, units) for position in (_HIDDEN, _CELL))
        y, hidden, cell = scan(self._step, driven, [hidden, builder.cast(cell, FLOAT32)])
        return [y, hidden, builder.cast(cell, INT16)]

    def _product(self, x: Value, position: int, first: int, bias: Value | None = None) -> Value:
        """What `x`, which is quantised as the input at `position`, adds to every gate."""
        call, source = self._call, self._call.encoding(position)
        parts = [call.input(first + gate) for gate in self._gates]
        for part in parts:
            require_shape(part.type, (*parts[0].shape[:1], x.shape[-1]), "each gate's weights")
        steps = [source.scale * call.encoding(first + gate).scale for gate in self._gates]
        scales = constant(np.repeat(steps, parts[0].type.sizes[0]) * 2 ** (15 - _GATE_BITS), FLOAT32)
        weights = builder.transpose(builder.concat(parts, 0), [1, 0])
        zeros = constant(source.zero, x.dtype), constant(0, weights.dtype)
        op = ops.IntegerProduct(ops.MatMul(), "scaled")
        return round_half_away(integer_product(op, x, weights, zeros, bias, scales))

    def _step(self, driven: Value, states: Sequence[Value], enter: control.Enter) -> list[Value]:
        hidden, cell = states
        totals = builder.clip(driven + self._product(hidden, _HIDDEN, _RECURRENT_WEIGHTS), *_LIMITS)
        parts = split_evenly(totals, 1, len(self._gates))
        *admitting, kept, shown = (
            _curve(curves.sigmoid, part, _GATE_BITS) for part in (*parts[:-2], parts[-1])
        )
        admitted = admitting[0] if admitting else (1 - 2**-15) - kept
        addition = admitted * _curve(curves.tanh, parts[-2], _GATE_BITS) * 2 ** (15 - self._cell_bits)
        cell = builder.clip(round_half_away(kept * cell) + round_half_away(addition), *self._cell_limits)
        return [self._hidden.quantize(shown * _curve(curves.tanh, cell, self._cell_bits)), cell]


def _curve(function: Callable[[Array, int], Array], levels: Value, bits: int) -> Value:
    """The real value of a sigmoid or a tanh."""
    found = look_up(
        lambda x: constant(function(x.type.array, bits), INT16), [levels], [possible_values(INT16)]
    )
    return builder.cast(found, FLOAT32) * 2**-15


def _require_plain(call: Call) -> None:
    for variant, positions in _VARIANTS.items():
        if len(call.inputs) > _CELL and any(call.inputs[positions]):
            raise UnsupportedError(f"an integer LSTM with {variant} is not supported")
    states = [value and value.dtype for value in call.inputs[_HIDDEN : _CELL + 1]]
    if call.input(_INPUT).dtype != np.int8 or states != [np.int8, INT16]:
        raise UnsupportedError("an integer LSTM must have an int8 input and hidden state, and an int16 cell")
    if call.activation != "TANH":
        raise UnsupportedError(f"an integer LSTM with the activation {call.activation} is not supported")
    if not all(value.is_constant for value in filter(None, call.inputs[_WEIGHTS:_HIDDEN])):
        raise UnsupportedError("an integer LSTM must have constant weights")
