"""Named arguments for kernels: Python packs a NamedTuple, and native code reads its fields in place.

Every field takes eight bytes. It is an `int`, a `float`, one of the pointers below, or another such
NamedTuple, whose fields lie in line. In Python a pointer is a slot's address, an array, a list of records
or 0.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Annotated, Any, TypeAlias, get_type_hints

from llvmlite import ir

from trinn.backends.cpu.staging import (
    INT32,
    INT64,
    Integer,
    Pointer,
    PointerType,
    Scalar,
    Vector,
    cgutils,
    code,
    machine_type,
    staged,
    word,
)
from trinn.backends.linking import ADDRESS, DATA, WORD, Address, Template

FLOATS = PointerType("float32")
WORDS = PointerType("int64")
BYTES = PointerType("uint8")
TABLE = PointerType(FLOATS)

Floats: TypeAlias = Annotated[Any, FLOATS]
Words: TypeAlias = Annotated[Any, WORDS]
Bytes: TypeAlias = Annotated[Any, BYTES]
Table: TypeAlias = Annotated[Any, TABLE]
Records: TypeAlias = Annotated[Any, "int64"]
"""The address of other records, for `read`."""


class Record:
    """The type of the address of a packed NamedTuple."""

    def __init__(self, layout: type) -> None:
        self.fields: dict[str, tuple[int, Any]] = {}
        self.format = ""
        self.pointers: list[int] = []
        self._nested: list[int] = []
        """Where each inner record lies once those before it are flat."""
        for name, hint in get_type_hints(layout, include_extras=True).items():
            field, position = _field_type(hint), self.size // WORD
            self.fields[name] = self.size, field
            if isinstance(field, Record):
                self.pointers += [position + inner for inner in field.pointers]
                self._nested += position, *(position + inner for inner in field._nested)
            elif hint not in (int, float):
                self.pointers.append(position)
            self.format += field.format if isinstance(field, Record) else "f4x" if hint is float else "q"
        self.struct = struct.Struct(self.format)
        self.name = f"{layout.__module__}.{layout.__name__}"

    @property
    def size(self) -> int:
        return struct.calcsize(self.format)

    def flatten(self, values: Sequence[Any]) -> list[Any]:
        flat = list(values)
        for position in self._nested:
            flat[position : position + 1] = flat[position]
        return flat

    def pack(self, values: Sequence[Any]) -> bytes:
        return self.struct.pack(*self.flatten(values))

    def load(self, start: Any, name: str) -> Scalar:
        """Emit the reading of one field of the record at `start`."""
        offset, field = self.fields[name]
        place = code().gep(start, [INT64(offset)])
        if isinstance(field, Record):
            return Scalar(field, place)
        value = code().load(code().bitcast(place, machine_type(field).as_pointer()))
        value.set_metadata("invariant.load", code().module.add_metadata([]))  # no store changes an argument
        return Scalar(field, value)


_record = cache(Record)


def _field_type(hint: Any) -> Any:
    if hasattr(hint, "__metadata__"):
        return hint.__metadata__[0]
    return "int64" if hint is int else "float32" if hint is float else _record(hint)


def pack(*records: tuple[Any, ...]) -> array[int]:
    """Records of one class that hold no pointers, one after another."""
    return array("q", b"".join(_record(type(values)).pack(values) for values in records))


def add_records(template: Template, records: Sequence[tuple[Any, ...]]) -> int:
    """Append records of one class, and all that they point to, to a template's data. Gives their offset."""
    data, first = template.data, len(template.data)
    nested = []
    for values in records:
        record, start = _record(type(values)), len(data)
        fields = record.flatten(values)
        for position in record.pointers:
            target = fields[position]
            if isinstance(target, int):
                continue
            fields[position] = 0
            if isinstance(target, Address):
                template.data_relocations.append((start + position, ADDRESS, target.slot, target.offset))
            elif isinstance(target, list):
                nested.append((start + position, target))
            else:
                template.retained.append(target)
                fields[position] = (
                    target.buffer_info()[0] if isinstance(target, array) else target.ctypes.data
                )
        data.frombytes(record.struct.pack(*fields))
    for index, target in nested:
        template.data_relocations.append((index, DATA, 0, add_records(template, target)))
    return first * WORD


@staged
def read(layout: type, address: Integer | int, index: Integer | int) -> Any:
    """Give a kernel one of the records that were packed at `address`."""
    record, start = _record(layout), code().inttoptr(word(address), cgutils.voidptr_t)
    return Scalar(record, code().gep(start, [code().mul(word(index), INT64(record.size))]))


def _leaves(given: Any) -> Iterator[Any]:
    """Yield the LLVM value of every field of a NamedTuple that native code made."""
    if isinstance(given, tuple):
        for item in given:
            yield from _leaves(item)
    elif isinstance(given, int):
        yield INT64(given)
    elif isinstance(given, Vector):
        yield code().extract_element(given.registers[0], INT32(0))
    elif isinstance(given.type, Record):
        for name in given.type.fields:
            yield from _leaves(given.type.load(given.value, name))
    else:
        yield code().zext(given.value, INT64) if given.value.type == ir.IntType(1) else given.value


@staged
def invoke(function: Integer, arguments: Any, scratch: Integer | int) -> Any:
    """Call the `Native` of two arguments at an address from a kernel, with a NamedTuple as its record.

    What is called by address is compiled once, not again inside every kernel that uses it.
    """
    leaves = list(_leaves(arguments))
    packed = cgutils.alloca_once(code(), INT64, len(leaves))
    for position, value in enumerate(leaves):
        code().store(value, code().bitcast(code().gep(packed, [INT64(position)]), value.type.as_pointer()))
    callee = code().inttoptr(function.value, ir.FunctionType(INT64, [INT64] * 2).as_pointer())
    return Integer(code().call(callee, [code().ptrtoint(packed, INT64), word(scratch)]))


@staged
def pointer(place: Pointer | Integer | int, kind: PointerType) -> Any:
    """An address or a pointer, as a pointer of another `kind`."""
    if isinstance(place, Pointer):
        return Pointer(kind, code().bitcast(place.value, machine_type(kind)))
    return Pointer(kind, code().inttoptr(word(place), machine_type(kind)))


@staged
def exists(place: Pointer) -> Scalar:
    """Whether a pointer is not the address 0, which stands for an absent operand."""
    return Scalar("boolean", cgutils.is_not_null(code(), place.value))


@staged
def is_same(one: Pointer, other: Pointer) -> Scalar:
    return Scalar("boolean", code().icmp_unsigned("==", one.value, other.value))
