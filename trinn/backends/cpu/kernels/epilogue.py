"""What happens to sums on their way to memory.

The bias, a residual and the commonest activations are applied in registers. Whatever is left of the
epilogue is interpreted once a tile is complete, while it is still in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from trinn.backends.cpu.kernels import expressions
from trinn.backends.cpu.kernels.base import unless_float32
from trinn.backends.cpu.kernels.expressions import Expression, Term
from trinn.backends.cpu.kernels.interpreter import Bytecode, Operand, Region, assemble, interpret
from trinn.backends.cpu.kernels.subnormals import has_dead_channels
from trinn.backends.cpu.maths import gate, prelu
from trinn.backends.cpu.records import FLOATS, Floats, exists, invoke, pointer
from trinn.backends.cpu.simd import LINE, clamp, fma, full, load_part, load_rows, prefetch, span, store_rows
from trinn.backends.cpu.staging import Integer, Pointer, Shape, Vector, inline, staged
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ir import Node

_NONE, _CLAMP, _PRELU, _GATE = range(4)


class Activation(NamedTuple):
    """A fused activation. A gate gives `x * clamp(x * slope + intercept, low, high) * scale + shift`."""

    kind: int = _NONE
    low: float = -math.inf
    high: float = math.inf
    slope: float = 1.0
    intercept: float = 0.0
    scale: float = 1.0
    shift: float = 0.0


class Output(NamedTuple):
    """A matrix of `activation(sums + bias + residual)`. The address 0 leaves an operand out.

    `flushes` is 1 if the sums are better taken with subnormal numbers as 0: see `subnormals`.
    """

    address: Floats
    pitch: int
    bias: Floats
    residual: Floats
    residual_pitch: int
    slopes: Floats
    activation: Activation
    flushes: int


class EpilogueTail(NamedTuple):
    """The part of an epilogue that is left to the interpreter, which may be nothing."""

    interpret: int = 0
    program: Bytecode = Bytecode()


@inline
def plain_output(address: Floats, pitch: int, residual: Floats) -> Output:
    absent = pointer(0, FLOATS)
    return Output(address, pitch, absent, residual, pitch, absent, Activation(_NONE, 0, 0, 0, 0, 0, 0), 0)


@inline
def partial_output(output: Output, is_first: bool, is_last: bool) -> Output:
    """The output of one of the products that sum to `output`.

    The first adds the residual, and the last applies the rest.
    """
    absent, whole = pointer(0, FLOATS), output.activation
    kind = whole.kind if is_last else _NONE
    return Output(
        output.address,
        output.pitch,
        output.bias if is_last else absent,
        output.residual if is_first else output.address,
        output.residual_pitch if is_first else output.pitch,
        output.slopes,
        Activation(kind, whole.low, whole.high, whole.slope, whole.intercept, whole.scale, whole.shift),
        output.flushes,
    )


@inline
def load_bias(shape: Shape, output: Output, column: int, columns: int) -> Vector:
    """Load the bias, which is added last: a sum that began with it would lose it where terms cancel."""
    if exists(output.bias):
        return full(shape, load_part(output.bias + column, columns, shape))
    return full(shape, 0.0)


@staged
def _prefetch_rows(start: Pointer, pitch: Integer, shape: Shape) -> None:
    for row in range(shape.rows):
        for column in range(0, span(shape), LINE):
            prefetch(start + (pitch * row + column))


@inline
def prefetch_output(output: Output, shape: Shape, row: int, row_step: int, column: int) -> None:
    """Start to fetch what `finish` will touch."""
    _prefetch_rows(output.address + (row * output.pitch + column), row_step * output.pitch, shape)
    if exists(output.residual):
        pitch = output.residual_pitch
        _prefetch_rows(output.residual + (row * pitch + column), row_step * pitch, shape)


@inline
def finish(
    sums: Vector, shape: Shape, output: Output, row: int, row_step: int, rows: int, column: int, columns: int
) -> None:
    """Store `rows` by `columns` of a register tile, whose rows lie `row_step` apart in the output."""
    if exists(output.residual):
        residual = output.residual + (row * output.residual_pitch + column)
        sums += load_rows(residual, row_step * output.residual_pitch, shape, rows, columns)
    activation = output.activation
    if activation.kind == _CLAMP:
        sums = clamp(sums, activation.low, activation.high)
    elif activation.kind == _PRELU:
        sums = prelu(sums, load_part(output.slopes + column, columns, shape))
    elif activation.kind == _GATE:
        sums = gate(sums, activation.slope, activation.intercept, activation.low, activation.high)
        sums = fma(sums, activation.scale, activation.shift)
    store_rows(output.address + (row * output.pitch + column), row_step * output.pitch, sums, rows, columns)


@inline
def complete(remainder: EpilogueTail, row: int, rows: int, column: int, columns: int, scratch: int) -> None:
    """Apply the rest of the epilogue to a part of the output that `finish` has filled."""
    if remainder.interpret:
        invoke(remainder.interpret, Region(remainder.program, 0, row, rows, column, columns), scratch)


def refusal(node: Node) -> str | None:
    return unless_float32(node) or (
        expressions.refusal(node.op.epilogue) if isinstance(node.op, ops.Fused) else None
    )


class _Prefix(NamedTuple):
    """The start of an epilogue that fits in registers. It ends at the term `end`, and reads these inputs."""

    end: int
    residual: int | None = None
    slopes: int | None = None
    activation: Activation = Activation()


class Epilogue:
    """The bias and the epilogue of a Conv, ConvTranspose or MatMul node, fused or not.

    For a kernel that does not `finish` its results `in_registers`, the whole epilogue is in the tail.
    """

    def __init__(self, node: Node, *, in_registers: bool = True) -> None:
        self._arity = node.op.arity if isinstance(node.op, ops.Fused) else len(node.inputs)
        self._prefix = _Prefix(0)
        self._interpret = 0
        self.flushes = has_dead_channels(node.inputs[1])
        if isinstance(node.op, ops.Fused):
            expression = Expression(node.op.epilogue)
            is_vector = [False, *(_is_vector(value.type.dims) for value in node.inputs[self._arity :])]
            self._prefix = _longest_prefix(expression, is_vector if in_registers else None)
            if self._prefix.end != expression.result:
                self._instructions, self._length = assemble(expression, given=self._prefix.end)
                self._interpret = interpret.address

    def arguments(self, inputs: Sequence[Tensor], target: Tensor) -> tuple[Output, EpilogueTail]:
        operands = [Operand(target.address, target.pitch)]
        operands += [Operand(x.address, x.pitch if len(x.shape) > 1 else 0) for x in inputs[self._arity :]]
        _, residual, slopes, activation = self._prefix
        output = Output(
            target.address,
            target.pitch,
            inputs[2].address if self._arity > 2 else 0,
            0 if residual is None else operands[residual].address,
            0 if residual is None else operands[residual].pitch,
            0 if slopes is None else operands[slopes].address,
            activation,
            self.flushes,
        )
        if not self._interpret:
            return output, EpilogueTail()
        program = Bytecode(self._instructions, self._length, operands, operands[0])
        return output, EpilogueTail(self._interpret, program)


def _is_vector(dims: Sequence[object] | None) -> bool:
    return dims is not None and len(dims) == 1


def _longest_prefix(expression: Expression, is_vector: Sequence[bool] | None) -> _Prefix:
    """The longest prefix after which the raw sums are not needed again. It is empty without `is_vector`."""
    terms = expression.terms
    inputs = {
        position: int(term.constants[0]) for position, term in enumerate(terms) if term.operation == "input"
    }
    sums = next((position for position, number in inputs.items() if number == 0), -1)
    if is_vector is None:
        return _Prefix(sums)
    extras = {position: number for position, number in inputs.items() if number}
    prefixes = {sums: _Prefix(sums)}
    for position, term in enumerate(terms):
        for x in term.arguments:
            if x in prefixes and (longer := _extended(prefixes[x], term, extras, is_vector)):
                prefixes[position] = longer._replace(end=position)
    needed = expression.needed()
    for end in reversed(prefixes):
        if end in needed and sums not in expression.needed(given=end):
            return prefixes[end]
    return prefixes[sums]


def _extended(
    prefix: _Prefix, term: Term, extras: dict[int, int], is_vector: Sequence[bool]
) -> _Prefix | None:
    """Extend `prefix` by `term`, if that still fits in registers."""
    activation = prefix.activation
    other = extras.get(sum(term.arguments) - prefix.end) if len(term.arguments) == 2 else None
    if (
        activation.kind == _GATE
        and term.operation == "affine"
        and (activation.scale, activation.shift) == (1, 0)
    ):
        scale, shift = term.constants
        return prefix._replace(activation=activation._replace(scale=scale, shift=shift))
    if activation.kind != _NONE:
        return None
    match term:
        case Term("add") if other and prefix.residual is None:
            return prefix._replace(residual=other)
        case Term("clamp", _, (low, high)):
            return prefix._replace(activation=Activation(_CLAMP, low, high))
        case Term("gate", _, (slope, intercept, low, high)):
            return prefix._replace(activation=Activation(_GATE, low, high, slope, intercept))
        case Term("prelu", (x, _)) if x == prefix.end and other and is_vector[other]:
            return prefix._replace(slopes=other, activation=Activation(_PRELU))
    return None
