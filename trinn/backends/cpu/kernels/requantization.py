"""What happens to the sums of an integer product on their way to memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trinn.backends.cpu.integers import (
    clamp_and_add,
    round_once,
    round_twice,
    store_bytes,
    to_floats,
    to_integers,
)
from trinn.backends.cpu.kernels.epilogue import Output, finish
from trinn.backends.cpu.kernels.gemm import PANEL
from trinn.backends.cpu.records import BYTES, Floats, pointer
from trinn.backends.cpu.simd import ONE, clamp, lanewise, load
from trinn.backends.cpu.staging import LANES, Vector, inline, staged
from trinn.backends.tensor import Tensor
from trinn.graph import ops

_KINDS = "sums", "scaled", "even", "once", "twice"
_SUMS, _SCALED, _EVEN, _ONCE, _TWICE = range(len(_KINDS))


class Scaling(NamedTuple):
    """`scales` are floats or fixed-point multipliers. The bounds apply before `zero` is added."""

    kind: int
    scales: Floats
    shifts: Floats
    low: int = 0
    high: int = 0
    zero: int = 0


def scaling(op: ops.IntegerProduct, inputs: Sequence[Tensor]) -> Scaling:
    scales, shifts = [*(tensor.address for tensor in inputs[5:]), 0, 0][:2]
    if not isinstance(op.result, ops.Requantization):
        return Scaling(_KINDS.index(op.result), scales, shifts)
    _, zero, low, high, rounding = op.result
    return Scaling(_KINDS.index(rounding), scales, shifts, low - zero, high - zero, zero)


@staged
def _round_to_even(sums: Vector, scales: Vector) -> Vector:
    """Clamped so that it fits an integer, but far beyond any 8-bit number less its zero point."""
    return to_integers(lanewise("rint", clamp(to_floats(sums) * scales, -512.0, 512.0)))


@inline
def _store_words(
    sums: Floats, how: Scaling, output: Output, row: int, rows: int, column: int, count: int
) -> None:
    for index in range(rows):
        result = load(sums + index * PANEL)
        if how.kind == _SCALED:
            result = to_floats(result) * load(how.scales + column)
        finish(result, ONE, output, row + index, 1, 1, column, count)


@inline
def _store_levels(
    sums: Floats, how: Scaling, output: Output, row: int, rows: int, column: int, count: int
) -> None:
    kind, low, high, zero, pitch = how.kind, how.low, how.high, how.zero, output.pitch
    target = pointer(output.address, BYTES) + (row * pitch + column)
    scales = load(how.scales + column)
    if kind == _TWICE:
        shifts = load(how.shifts + column)
        for index in range(rows):
            result = round_twice(load(sums + index * PANEL), scales, shifts)
            store_bytes(target + index * pitch, clamp_and_add(result, low, high, zero), count)
        return
    for index in range(rows):
        result = load(sums + index * PANEL)
        if kind == _EVEN:
            result = _round_to_even(result, scales)
        else:
            result = round_once(result, scales, load(how.shifts + column))
        store_bytes(target + index * pitch, clamp_and_add(result, low, high, zero), count)


@inline
def store_panel(
    sums: Floats, how: Scaling, output: Output, row: int, rows: int, column: int, columns: int
) -> None:
    """`sums` are `rows` rows of `PANEL`, of which the first `columns` matter."""
    for part in range(0, min(columns, PANEL), LANES):
        if how.kind <= _SCALED:
            _store_words(sums + part, how, output, row, rows, column + part, columns - part)
        else:
            _store_levels(sums + part, how, output, row, rows, column + part, columns - part)
