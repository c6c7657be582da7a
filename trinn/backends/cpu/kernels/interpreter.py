"""Runs an elementwise expression as a list of vector loops over a block that stays in L1.

A loop over a block costs far more than choosing it, so nothing needs compiling for any one model.
"""

from __future__ import annotations

import operator
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from trinn.backends.cpu import maths, narrow
from trinn.backends.cpu.integers import load_bytes, store_bytes, to_integers, wrapped
from trinn.backends.cpu.kernels.expressions import MAX_STEPS, READABLE, Expression, Term
from trinn.backends.cpu.kernels.tiling import Walk, offset
from trinn.backends.cpu.native import SCRATCH_BYTES, Native
from trinn.backends.cpu.records import (
    BYTES,
    FLOATS,
    TABLE,
    WORDS,
    Bytes,
    Floats,
    Records,
    pack,
    pointer,
    read,
)
from trinn.backends.cpu.simd import (
    CHUNK,
    LINE,
    ONE,
    clamp,
    full,
    lanewise,
    load,
    maximum,
    minimum,
    prefetch_floats,
    select,
    span,
    store,
    store_part,
)
from trinn.backends.cpu.staging import (
    INT64,
    LANES,
    Integer,
    Pointer,
    PointerType,
    Shape,
    Vector,
    code,
    compare,
    each,
    inline,
    loop,
    staged,
)

BLOCK = 512
"""Floats per step: a dozen steps' blocks fit in a 32 KB L1 cache."""

_SLOT = BLOCK + LINE
_WIDE = Shape(1, 4)
"""Enough independent registers to hide the latency of a polynomial."""

_WIDE_ROW = 128
"""From this width on, to take rows one by one where they lie is cheaper than to gather them."""

FREE_SCRATCH = SCRATCH_BYTES - (1 << 18)
"""A kernel with an epilogue may use this much scratch memory. The interpreter has the rest."""

_SLOTS_START = 8 * 2 * MAX_STEPS
assert FREE_SCRATCH + _SLOTS_START + 4 * _SLOT * 2 * MAX_STEPS <= SCRATCH_BYTES

_FLOAT32, _BOOL, _UINT8, _INT8, _INT16, _INT32, _INT64, _FLOAT16, _BFLOAT16 = range(len(READABLE))
_INT8S, _INT16S, _INT32S = map(PointerType, ("int8", "int16", "int32"))


def _test(relation: str, a: Vector, b: Vector | float) -> Vector:
    return select(compare(relation, a, b), 1.0, 0.0)


def _remainder(a: Vector, b: Vector) -> Vector:
    return each(code().frem, a, b)


def _modulo(a: Vector, b: Vector) -> Vector:
    remainder = _remainder(a, b)
    signed = lanewise("copysign", remainder, b)
    return select(compare("!=", remainder, signed), remainder + b, signed)


class _Operation(NamedTuple):
    """An operation of the interpreter. `emit` takes `arguments` vectors and then `constants` more."""

    emit: Callable[..., Vector]
    arguments: int = 1
    constants: int = 0


_OPERATIONS = {
    "add": _Operation(operator.add, 2),
    "sub": _Operation(operator.sub, 2),
    "mul": _Operation(operator.mul, 2),
    "div": _Operation(operator.truediv, 2),
    "rem": _Operation(_remainder, 2),
    "mod": _Operation(_modulo, 2),
    "pow": _Operation(partial(lanewise, "pow"), 2),
    "max": _Operation(maximum, 2),
    "min": _Operation(minimum, 2),
    "neg": _Operation(operator.neg),
    "abs": _Operation(partial(lanewise, "fabs")),
    "round": _Operation(partial(lanewise, "rint")),
    **{name: _Operation(partial(lanewise, name)) for name in ("sqrt", "sin", "cos", "floor", "ceil")},
    **{name: _Operation(getattr(maths, name)) for name in ("exp", "log", "erf", "tanh", "sigmoid", "gelu")},
    "atan": _Operation(maths.atan),
    "to_int8": _Operation(partial(wrapped, bits=8, is_signed=True)),
    "to_uint8": _Operation(partial(wrapped, bits=8, is_signed=False)),
    "to_int16": _Operation(partial(wrapped, bits=16, is_signed=True)),
    "to_int32": _Operation(lambda x: lanewise("trunc", x) + 0.0),  # an integer is never -0.0
    "to_bfloat16": _Operation(narrow.round_to_bfloat16),
    "to_narrow": _Operation(narrow.round_to_format, constants=4),
    "equal": _Operation(partial(_test, "=="), 2),
    "differ": _Operation(partial(_test, "!="), 2),
    "less": _Operation(partial(_test, "<"), 2),
    "less_equal": _Operation(partial(_test, "<="), 2),
    "nonzero": _Operation(lambda x: _test("!=", x, 0.0)),
    "where": _Operation(lambda condition, a, b: select(condition > 0.0, a, b), 3),
    "affine": _Operation(lambda x, scale, shift: x * scale + shift, constants=2),
    "clamp": _Operation(clamp, constants=2),
    "gate": _Operation(maths.gate, constants=4),
    "swish": _Operation(lambda x, slope: x * maths.sigmoid(x * slope), constants=1),
    "prelu": _Operation(maths.prelu, 2),
}
_INPUT, _LITERAL = -1, -2
_OPCODES = {"input": _INPUT, "literal": _LITERAL} | {name: opcode for opcode, name in enumerate(_OPERATIONS)}


class VectorInstruction(NamedTuple):
    """A bytecode instruction. `a`, `b` and `c` are earlier ones, but an input's `a` is its operand."""

    opcode: int
    a: int
    b: int
    c: int
    p: float
    q: float
    r: float
    s: float


class Operand(NamedTuple):
    """A stack of matrices. `dtype` is a position in `READABLE`, and `stride` is 0 or 1."""

    address: Bytes
    pitch: int
    stride: int = 1
    dtype: int = _FLOAT32
    outer: Walk = Walk()


class Bytecode(NamedTuple):
    """Addresses of packed `VectorInstruction`s and `Operand`s, and the contiguous stack that they fill."""

    instructions: Records = 0
    length: int = 0
    operands: Records = 0
    target: Operand = Operand(0, 0)


class Region(NamedTuple):
    program: Bytecode
    matrix: int
    row: int
    rows: int
    column: int
    columns: int


def assemble(expression: Expression, *, given: int | None = None) -> tuple[array[int], int]:
    """Packed instructions, and their number. Input 0 stands in for the term `given`."""
    needed = expression.needed(given=given)
    instructions = []
    for position in needed:
        term = Term("input", (), (0,)) if position == given else expression.terms[position]
        arguments = [needed.index(argument) for argument in term.arguments]
        if term.operation == "input":
            arguments = [int(term.constants[0])]
        fields = *[*arguments, 0, 0, 0][:3], *[*term.constants, 0.0, 0.0, 0.0, 0.0][:4]
        instructions.append(VectorInstruction._make((_OPCODES[term.operation], *fields)))
    return pack(*instructions), len(instructions)


@staged
def _execute(
    opcode: Integer,
    target: Pointer,
    sources: tuple[Pointer, ...],
    constants: tuple[Vector, ...],
    count: Integer,
) -> None:
    """Emit a jump to one loop for each operation."""
    bulk = Integer(code().and_(count.value, INT64(-span(_WIDE))))
    done = code().append_basic_block("done")
    switch = code().switch(opcode.value, done)
    for name, operation in _OPERATIONS.items():
        case = code().append_basic_block(name)
        switch.add_case(INT64(_OPCODES[name]), case)
        code().position_at_end(case)
        for shape, start, stop in ((_WIDE, 0, bulk), (CHUNK, bulk, count)):
            with loop(start, stop, span(shape)) as index:
                arguments = [load(source + index, shape) for source in sources[: operation.arguments]]
                store(target + index, operation.emit(*arguments, *constants[: operation.constants]))
        code().branch(done)
    code().position_at_end(done)


@inline
def _integer(operand: Operand, index: int) -> Any:
    if operand.dtype == _INT64:
        return pointer(operand.address, WORDS)[index]
    if operand.dtype == _INT32:
        return pointer(operand.address, _INT32S)[index]
    if operand.dtype == _INT16:
        return pointer(operand.address, _INT16S)[index]
    if operand.dtype == _INT8:
        return pointer(operand.address, _INT8S)[index]
    return operand.address[index]


@inline
def _gather(operand: Operand, start: int, rows: int, columns: int, slot: Floats) -> None:
    """Lay rows end to end. A row may overshoot, because the next one is written after it."""
    for row in range(rows):
        first = start + row * operand.pitch
        source = pointer(operand.address, FLOATS) + first
        target = slot + row * columns
        if operand.stride and _BOOL <= operand.dtype <= _INT8:
            levels, flip = operand.address + first, 128 if operand.dtype == _INT8 else 0
            for column in range(0, columns, LANES):
                store(target + column, load_bytes(levels + column, flip))
        elif operand.dtype >= _FLOAT16:
            halves = pointer(operand.address, _INT16S) + first
            for column in range(0, columns, LANES):
                bits = narrow.load_bits(halves + column * operand.stride, operand.stride)
                if operand.dtype == _FLOAT16:
                    store(target + column, narrow.from_float16(bits))
                else:
                    store(target + column, narrow.from_bfloat16(bits))
        elif operand.dtype != _FLOAT32:
            for column in range(columns):
                target[column] = _integer(operand, first + column * operand.stride)
        elif operand.stride:
            for column in range(0, columns, LANES):
                store(target + column, load(source + column))
        else:
            repeated = full(ONE, source[0])
            for column in range(0, columns, LANES):
                store(target + column, repeated)


@inline
def _scatter(results: Floats, operand: Operand, start: int, rows: int, columns: int) -> None:
    for row in range(rows):
        first = start + row * operand.pitch
        source = results + row * columns
        if operand.dtype == _FLOAT32:
            target = pointer(operand.address, FLOATS) + first
            for column in range(0, columns, LANES):
                store_part(target + column, load(source + column), columns - column)
        elif operand.dtype == _INT32:
            target = pointer(operand.address, FLOATS) + first
            for column in range(0, columns, LANES):
                store_part(target + column, to_integers(load(source + column)), columns - column)
        elif operand.dtype >= _FLOAT16:
            halves = pointer(operand.address, _INT16S) + first
            for column in range(0, columns, LANES):
                x = load(source + column)
                bits = narrow.float16_bits(x) if operand.dtype == _FLOAT16 else narrow.bfloat16_bits(x)
                narrow.store_bits(halves + column, bits, columns - column)
        elif operand.dtype == _INT16:
            for column in range(columns):
                pointer(operand.address, _INT16S)[first + column] = int(source[column])
        else:
            levels = pointer(operand.address, BYTES) + first
            for column in range(0, columns, LANES):
                store_bytes(levels + column, to_integers(load(source + column)), columns - column)


@inline
def _is_flat(operand: Operand, rows: int, columns: int) -> bool:
    return operand.dtype == _FLOAT32 and operand.stride == 1 and (rows == 1 or operand.pitch == columns)


@inline
def _start(operand: Operand, matrix: int, row: int, column: int) -> int:
    return offset(operand.outer, matrix) + row * operand.pitch + column * operand.stride


@inline
def _run_block(region: Region, row: int, rows: int, column: int, columns: int, scratch: int) -> None:
    program, count = region.program, rows * columns
    values = pointer(scratch, TABLE)  # where each instruction's block is
    slots = pointer(scratch + _SLOTS_START, FLOATS)
    start = _start(program.target, region.matrix, row, column)
    destination = pointer(program.target.address, FLOATS) + start
    is_direct = _is_flat(program.target, rows, columns) and count % LINE == 0
    for position in range(program.length):
        step = read(VectorInstruction, program.instructions, position)
        slot = slots + position * _SLOT
        if step.opcode == _INPUT:
            operand = read(Operand, program.operands, step.a)
            first = _start(operand, region.matrix, row, column)
            if _is_flat(operand, rows, columns):
                slot = pointer(operand.address, FLOATS) + first
                if step.a and operand.pitch > region.columns:  # the processor does not foresee such a jump
                    prefetch_floats(slot + 2 * operand.pitch, columns)
            elif operand.pitch or row == region.row:  # otherwise the block above left the same there
                _gather(operand, first, rows, columns, slot)
        elif step.opcode != _LITERAL:
            if is_direct and position == program.length - 1:
                slot = destination
            sources = values[step.a], values[step.b], values[step.c]
            _execute(step.opcode, slot, sources, (step.p, step.q, step.r, step.s), count)
        elif row == region.row and column == region.column:
            for index in range(0, count, LANES):
                store(slot + index, full(ONE, step.p))
        values[position] = slot
    if not is_direct or read(VectorInstruction, program.instructions, program.length - 1).opcode < 0:
        _scatter(values[program.length - 1], program.target, start, rows, columns)


@Native
def interpret(arguments: int, scratch: int) -> int:
    """Fill a `Region` of the program's target, which may also be its input 0."""
    region = read(Region, arguments, 0)
    last_row, last_column = region.row + region.rows, region.column + region.columns
    block_rows = 1 if region.columns >= _WIDE_ROW else BLOCK // region.columns
    for column in range(region.column, last_column, BLOCK):
        columns = min(BLOCK, last_column - column)
        for row in range(region.row, last_row, block_rows):
            _run_block(region, row, min(block_rows, last_row - row), column, columns, scratch + FREE_SCRATCH)
    return 0
