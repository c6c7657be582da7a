"""Vector arithmetic on integers. A `Vector` is only bits, so here its lanes hold int32 or pairs of int16."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from trinn.backends.cpu.staging import (
    FEATURES,
    FLOAT_REGISTER,
    INT32,
    INT64,
    INTEGER_REGISTER,
    LANES,
    Integer,
    Pointer,
    Vector,
    call_llvm,
    code,
    each,
    splat,
    staged,
    word,
)

HALVES = 2 * LANES
"""How many int16 numbers a register holds."""

_INT8, _INT16 = ir.IntType(8), ir.IntType(16)
_PAIRS, _WIDE = ir.VectorType(_INT16, HALVES), ir.VectorType(INT64, LANES)
_MULTIPLY_PAIRS = {
    8: ("+avx2", "llvm.x86.avx2.pmadd.wd"),
    16: ("+avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
    4: ("+sse2", "llvm.x86.sse2.pmadd.wd"),
}


def _on_integers(emit: Callable[..., Any], *operands: Vector) -> Vector:
    def retyped(*registers: Any) -> Any:
        return code().bitcast(emit(*(code().bitcast(x, INTEGER_REGISTER) for x in registers)), FLOAT_REGISTER)

    return each(retyped, *operands)


def _filled(number: int, register: Any = INTEGER_REGISTER) -> Any:
    return register([number] * register.count)


def _repeated(number: Integer | int, register: Any) -> Any:
    lane = code().trunc(word(number), register.element)
    first = code().insert_element(register(ir.Undefined), lane, INT32(0))
    return code().shuffle_vector(first, first, ir.VectorType(INT32, register.count)(None))


def _load(source: Pointer, register: Any) -> Any:
    return code().load(code().bitcast(source.value, register.as_pointer()), align=1)


def _store(target: Pointer, register: Any) -> None:
    code().store(register, code().bitcast(target.value, register.type.as_pointer()), align=1)


def _choose(relation: str, a: Any, b: Any) -> Any:
    return code().select(code().icmp_signed(relation, a, b), a, b)


def _centred(source: Pointer, flip: Integer, zero: Integer, register: Any) -> Any:
    narrow = ir.VectorType(_INT8, register.count)
    levels = code().zext(code().xor(_load(source, narrow), _repeated(flip, narrow)), register)
    return code().sub(levels, _repeated(zero, register))


@staged
def widen(target: Pointer, source: Pointer, flip: Integer, zero: Integer) -> None:
    """Store `(byte ^ flip) - zero` as int16, for `HALVES` bytes. A flip of 128 puts int8 in order."""
    _store(target, _centred(source, flip, zero, _PAIRS))


@staged
def clear(target: Pointer) -> None:
    _store(target, _PAIRS(None))


@staged
def load_bytes(source: Pointer, flip: Integer) -> Vector:
    """As floats: uint8 with a flip of 0, and int8 with one of 128."""
    return Vector([code().sitofp(_centred(source, flip, flip, INTEGER_REGISTER), FLOAT_REGISTER)])


@staged
def load_halves(source: Pointer, width: int) -> Vector:
    """Each int16 as the first of a pair."""
    narrow = ir.VectorType(_INT16, LANES)
    lanes = (code().zext(_load(source + part * LANES, narrow), INTEGER_REGISTER) for part in range(width))
    return Vector([code().bitcast(register, FLOAT_REGISTER) for register in lanes], width)


@staged
def store_bytes(target: Pointer, x: Vector, count: Integer) -> None:
    """The low byte of at most `count` lanes."""
    narrow = code().trunc(code().bitcast(x.registers[0], INTEGER_REGISTER), ir.VectorType(_INT8, LANES))
    with code().if_else(code().icmp_signed(">=", count.value, INT64(LANES)), likely=True) as (whole, partial):
        with whole:
            _store(target, narrow)
        with partial:
            cgutils.raw_memcpy(
                code(), target.value, cgutils.alloca_once_value(code(), narrow), count.value, 1
            )


def _multiply_pairs(a: Any, b: Any) -> Any:
    feature, instruction = _MULTIPLY_PAIRS[LANES]
    if feature in FEATURES:
        return call_llvm(instruction, INTEGER_REGISTER, code().bitcast(a, _PAIRS), code().bitcast(b, _PAIRS))
    firsts = (code().ashr(code().shl(x, _filled(16)), _filled(16)) for x in (a, b))
    seconds = (code().ashr(x, _filled(16)) for x in (a, b))
    return code().add(code().mul(*firsts), code().mul(*seconds))


def add_products(sums: Vector, a: Vector, b: Vector) -> Vector:
    """Each lane gains both products of its pairs. Unlike the instructions on bytes, this cannot saturate."""
    return _on_integers(
        lambda total, left, right: code().add(total, _multiply_pairs(left, right)), sums, a, b
    )


@staged
def to_floats(x: Vector) -> Vector:
    return each(lambda bits: code().sitofp(code().bitcast(bits, INTEGER_REGISTER), FLOAT_REGISTER), x)


@staged
def to_integers(x: Vector) -> Vector:
    """Towards zero. A number that does not fit gives any integer."""
    return each(lambda floats: code().bitcast(code().fptosi(floats, INTEGER_REGISTER), FLOAT_REGISTER), x)


def wrapped(x: Vector, *, bits: int, is_signed: bool) -> Vector:
    """Floats, after a cast to so many bits and back."""
    extend = code().sext if is_signed else code().zext
    narrow = ir.VectorType(ir.IntType(bits), LANES)
    result: Vector = to_floats(
        _on_integers(lambda whole: extend(code().trunc(whole, narrow), INTEGER_REGISTER), to_integers(x))
    )
    return result


@staged
def clamp_and_add(x: Vector, low: Integer, high: Integer, offset: Integer) -> Vector:
    bounds = [splat(code().trunc(number.value, INT32)) for number in (low, high, offset)]
    return _on_integers(
        lambda bits: code().add(_choose("<", _choose(">", bits, bounds[0]), bounds[1]), bounds[2]), x
    )


def _shift_right(x: Any, bits: Any) -> Any:
    """To the nearest, with halves away from zero."""
    one, zero = _filled(1, x.type), x.type(None)
    mask = code().sub(code().shl(one, bits), one)
    threshold = code().add(code().lshr(mask, one), code().zext(code().icmp_signed("<", x, zero), x.type))
    carry = code().zext(code().icmp_signed(">", code().and_(x, mask), threshold), x.type)
    return code().add(code().ashr(x, bits), carry)


def _high_product(a: Any, b: Any) -> Any:
    """`(a * b + 2**30) >> 31`. Even and odd lanes widen where they lie, which spares shuffles."""
    wide = ir.VectorType(INT64, LANES // 2)
    half = _filled(32, wide)
    odds = [code().bitcast(x, wide) for x in (a, b)]
    evens = [code().shl(x, half) for x in odds]
    even, odd = (
        code().add(code().mul(*(code().ashr(x, half) for x in factors)), _filled(2**30, wide))
        for factors in (evens, odds)
    )
    placed = code().lshr(even, _filled(31, wide)), code().shl(odd, _filled(1, wide))
    lanes = INTEGER_REGISTER([lane + LANES * (lane % 2) for lane in range(LANES)])
    return code().shuffle_vector(*(code().bitcast(x, INTEGER_REGISTER) for x in placed), lanes)


@staged
def round_once(sums: Vector, multipliers: Vector, shifts: Vector) -> Vector:
    """As `ops.Requantization` describes, and saturated to 32 bits."""

    def emit(x: Any, multiplier: Any, shift: Any) -> Any:
        product = code().mul(code().sext(x, _WIDE), code().sext(multiplier, _WIDE))
        exact = _shift_right(product, code().sext(code().sub(_filled(31), shift), _WIDE))
        limited = _choose("<", _choose(">", exact, _filled(-(2**31), _WIDE)), _filled(2**31 - 1, _WIDE))
        return code().trunc(limited, INTEGER_REGISTER)

    return _on_integers(emit, sums, multipliers, shifts)


@staged
def round_twice(sums: Vector, multipliers: Vector, shifts: Vector) -> Vector:
    """As `ops.Requantization` describes."""

    def emit(x: Any, multiplier: Any, shift: Any) -> Any:
        left = _choose(">", shift, _filled(0))
        return _shift_right(_high_product(code().shl(x, left), multiplier), code().sub(left, shift))

    return _on_integers(emit, sums, multipliers, shifts)
