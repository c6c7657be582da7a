"""Map on integers, for the indices and masks round a model's float work.

As in `interpreter`, each step is a loop over a block. Every value is a 64-bit word, wrapped to its own width
after each step. A float32 passes through as its bits, so it can be chosen or cast but not computed with.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from trinn.backends.cpu.kernels.base import CpuKernel
from trinn.backends.cpu.kernels.tiling import Walk, ceil_div, merge_axes, offset, walk
from trinn.backends.cpu.native import SCRATCH_BYTES, Call, Native
from trinn.backends.cpu.records import FLOATS, WORDS, Bytes, Records, Words, pack, pointer, read
from trinn.backends.cpu.staging import PointerType, inline
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ir import Node
from trinn.graph.narrow import NARROW
from trinn.graph.ops.elementwise import DIVISION_BY_ZERO
from trinn.graph.ops.views import broadcast_strides
from trinn.graph.types import BOOL, FLOAT32, DType

_BLOCK = 256
"""Words per step: a dozen steps' blocks fit in a 32 KB L1 cache."""

_TILE = 32 * _BLOCK
_MAX_STEPS = SCRATCH_BYTES // (8 * _BLOCK)
_INT16S, _INT32S = PointerType("int16"), PointerType("int32")


class Code(IntEnum):
    """The primitives under their own names, and the three casts that do more than wrap."""

    INPUT, LITERAL, CAST, WHERE, ADD, SUB, MUL, NEG, ABS, MAX, MIN = range(11)
    EQUAL, LESS, LESS_EQUAL, AND, OR, XOR, NOT, DIV, REM, MOD, POW = range(11, 22)
    TO_BOOL, TO_FLOAT, FROM_FLOAT = range(22, 25)


class IntegerInstruction(NamedTuple):
    """`a`, `b` and `c` are earlier instructions, except that a leaf's `a` is its operand or its bits.

    The result is wrapped as `((result + bias) & mask) - bias`.
    """

    opcode: int
    a: int
    b: int
    c: int
    mask: int
    bias: int


class Operand(NamedTuple):
    elements: Bytes
    itemsize: int
    stride: int
    rows: Walk


class Arguments(NamedTuple):
    instructions: Records
    length: int
    operands: Records
    target: Bytes
    itemsize: int
    columns: int
    size: int


@inline
def _load(operand: Operand, columns: int, first: int, count: int, block: Words) -> None:
    row, column = divmod(first, columns)
    done = 0
    while done < count:
        start, run = offset(operand.rows, row) + column * operand.stride, min(columns - column, count - done)
        for step in range(run):
            index = start + step * operand.stride
            if operand.itemsize == 8:
                block[done + step] = pointer(operand.elements, WORDS)[index]
            elif operand.itemsize == 4:
                block[done + step] = pointer(operand.elements, _INT32S)[index]
            elif operand.itemsize == 2:
                block[done + step] = pointer(operand.elements, _INT16S)[index]
            else:
                block[done + step] = operand.elements[index]
        row, column, done = row + 1, 0, done + run


@inline
def _store(job: Arguments, first: int, count: int, block: Words) -> None:
    for index in range(count):
        if job.itemsize == 8:
            pointer(job.target, WORDS)[first + index] = block[index]
        elif job.itemsize == 4:
            pointer(job.target, _INT32S)[first + index] = block[index]
        elif job.itemsize == 2:
            pointer(job.target, _INT16S)[first + index] = block[index]
        else:
            job.target[first + index] = block[index]


@inline
def _divide(opcode: int, a: int, b: int) -> int:
    """`b` is not 0. Dividing the lowest number by -1 would trap."""
    if b == -1:
        return -a if opcode == Code.DIV else 0
    floor, excess = divmod(a, b)
    rounds_up = excess != 0 and floor < 0
    return (
        floor + rounds_up if opcode == Code.DIV else excess - b * rounds_up if opcode == Code.REM else excess
    )


@inline
def _has_zero(block: Words, count: int) -> bool:
    found = False
    for index in range(count):
        found |= block[index] == 0
    return found


@inline
def _power(base: int, exponent: int) -> int:
    if exponent < 0 and abs(base) != 1:
        return 0
    result, left = 1, exponent & 1 if exponent < 0 else exponent
    while left:
        result *= base if left & 1 else 1
        base, left = base * base, left >> 1
    return result


@inline
def _compute(opcode: int, a: int, b: int, c: int) -> int:
    if opcode == Code.ADD:
        return a + b
    if opcode == Code.SUB:
        return a - b
    if opcode == Code.MUL:
        return a * b
    if opcode == Code.WHERE:
        return b if a else c
    if opcode == Code.CAST:
        return a
    if opcode == Code.NEG:
        return -a
    if opcode == Code.ABS:
        return abs(a)
    if opcode == Code.MAX:
        return max(a, b)
    if opcode == Code.MIN:
        return min(a, b)
    if opcode == Code.EQUAL:
        return int(a == b)
    if opcode == Code.LESS:
        return int(a < b)
    if opcode == Code.LESS_EQUAL:
        return int(a <= b)
    if opcode == Code.TO_BOOL:
        return int(a != 0)
    if opcode == Code.AND:
        return a & b
    if opcode == Code.OR:
        return a | b
    if opcode == Code.XOR:
        return a ^ b
    if opcode == Code.NOT:
        return ~a
    return _power(a, b) if opcode == Code.POW else _divide(opcode, a, b)


@inline
def _run(step: IntegerInstruction, blocks: Words, count: int, block: Words) -> None:
    opcode, a, b, c = (
        step.opcode,
        blocks + step.a * _BLOCK,
        blocks + step.b * _BLOCK,
        blocks + step.c * _BLOCK,
    )
    for index in range(count):
        if opcode == Code.TO_FLOAT:
            pointer(block + index, FLOATS)[0] = np.float32(a[index])
        elif opcode == Code.FROM_FLOAT:
            number = pointer(a + index, FLOATS)[0]
            block[index] = int(number) if abs(number) < 2.0**63 else -(2**63)
        else:
            block[index] = _compute(opcode, a[index], b[index], c[index])


@Native
def integer_map(arguments: int, tile: int, scratch: int) -> int:
    job, blocks = read(Arguments, arguments, 0), pointer(scratch, WORDS)
    for first in range(tile * _TILE, min((tile + 1) * _TILE, job.size), _BLOCK):
        count = min(_BLOCK, job.size - first)
        for position in range(job.length):
            step, block = read(IntegerInstruction, job.instructions, position), blocks + position * _BLOCK
            if step.opcode == Code.INPUT:
                _load(read(Operand, job.operands, step.a), job.columns, first, count, block)
            elif step.opcode == Code.LITERAL:
                for index in range(count):
                    block[index] = step.a
            elif Code.DIV <= step.opcode <= Code.MOD and _has_zero(blocks + step.b * _BLOCK, count):
                return 1
            else:
                _run(step, blocks, count, block)
            mask, bias = step.mask, step.bias
            for index in range(count if mask != -1 else 0):
                block[index] = ((block[index] + bias) & mask) - bias
        _store(job, first, count, blocks + (job.length - 1) * _BLOCK)
    return 0


def _opcode(op: ops.Map, step: ops.ScalarOp) -> int | None:
    """None for a step that needs float arithmetic."""
    given = op.steps[step.arguments[-1]].dtype if step.arguments else step.dtype
    if step.primitive == "cast" and given != step.dtype:
        if given == FLOAT32:
            return None if step.dtype == BOOL else Code.FROM_FLOAT
        return Code.TO_FLOAT if step.dtype == FLOAT32 else Code.TO_BOOL if step.dtype == BOOL else Code.CAST
    opcode = Code.__members__.get(step.primitive.upper())
    return opcode if given != FLOAT32 or opcode in (Code.INPUT, Code.LITERAL, Code.CAST, Code.WHERE) else None


def _instruction(op: ops.Map, step: ops.ScalarOp) -> IntegerInstruction:
    opcode = _opcode(op, step)
    assert opcode is not None
    leaf = int(step.constant) if opcode == Code.INPUT else _bits(step) if opcode == Code.LITERAL else 0
    a, b, c = (*step.arguments, leaf, 0, 0)[:3]
    return IntegerInstruction(opcode, a, b, c, *_wrapping(step.dtype))


def _bits(literal: ops.ScalarOp) -> int:
    number = np.array(literal.constant, literal.dtype)
    return int(number.view(np.int32) if literal.dtype == FLOAT32 else number)


def _wrapping(dtype: DType) -> tuple[int, int]:
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    if bits == 64 or dtype == FLOAT32:
        return -1, 0
    return 2**bits - 1, 2 ** (bits - 1) if dtype.kind == "i" else 0


class IntegerMap(CpuKernel[ops.Map]):
    @staticmethod
    def refusal(op: ops.Map, node: Node) -> str | None:
        if len(op.steps) > _MAX_STEPS:
            return f"the expression has more than {_MAX_STEPS} steps"
        for step in op.steps:
            if step.dtype in (np.float16, np.float64, np.uint64, *NARROW):
                return f"there is no {step.dtype} arithmetic"
            if _opcode(op, step) is None:
                return "float arithmetic cannot be mixed with that on integers"
        return None

    def _prepare(self, node: Node) -> None:
        self._instructions = pack(*(_instruction(self.op, step) for step in self.op.steps))
        self._kernel = integer_map.address

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        target = outputs[0]
        strides = [broadcast_strides(tensor.shape, len(target.shape)) for tensor in inputs]
        (*outer, columns), merged = merge_axes(target.shape, strides, 1)
        operands = [
            Operand(tensor.address, tensor.dtype.itemsize, stride, walk(outer, steps))
            for tensor, (*steps, stride) in zip(inputs, merged, strict=True)
        ]
        program = self._instructions, len(self.op.steps), operands
        arguments = Arguments(*program, target.address, target.dtype.itemsize, columns, target.size)
        return [Call(self._kernel, arguments, ceil_div(target.size, _TILE), complaint=DIVISION_BY_ZERO)]
