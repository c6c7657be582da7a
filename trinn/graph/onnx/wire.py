"""Cuts the data of large tensors out of a serialised model, so that protobuf parses only the small rest.

protobuf holds the GIL while it parses, copies or frees, which stops the event loop for a second or more on
a gigabyte. It also refuses anything over 2 GB.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from onnx import AttributeProto, ModelProto, TensorProto

from trinn.graph import limits
from trinn.graph.contents import Contents

CUT = "trinn.cut."
"""Before a field's name, the key of an `external_data` entry. Its value is "START:END" in the file."""

_SMALLEST = 1 << 12
"""Bytes. A smaller message is not worth looking into."""

_DEEPEST = 3 * limits.DEEPEST_NESTING  # a graph, a node and an attribute for each level
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
INTEGER_DATA = ("int32_data", "int64_data", "uint64_data")
"""The fields that hold each element in as few bytes as it needs. The first also holds narrow floats."""

_DATA = {
    field.number: field.name
    for field in TensorProto.DESCRIPTOR.fields
    if field.name in ("raw_data", "float_data", "double_data", *INTEGER_DATA)
}
_PIECE = 1 << 18
"""protobuf decodes so many bytes of integers in a few milliseconds."""

_LISTS = {AttributeProto.DESCRIPTOR.fields_by_name[name].number for name in ("floats", "ints", "strings")}
"""An attribute with one of these holds no tensor. Each element is a field, and a forest has millions."""


class _Field(NamedTuple):
    """The offsets of its tag, of the end of its tag, of its payload and of its end."""

    number: int
    is_delimited: bool
    start: int
    tag_end: int
    payload: int
    end: int


def without_large_data(file: Contents) -> bytes:
    """The model with a `CUT` entry in place of each large tensor's data."""
    return _rewrite(file, 0, len(file), ModelProto.DESCRIPTOR, depth=0)


def integers(file: Contents, start: int, end: int, name: str) -> Iterator[Sequence[int]]:
    """Decode a field of `INTEGER_DATA` that was cut out, a piece at a time."""
    tag = _encode_varint(TensorProto.DESCRIPTOR.fields_by_name[name].number << 3 | _DELIMITED)
    while start < end:
        stop = _decode_varint(file, min(start + _PIECE, end - 1), end)[1]
        yield getattr(TensorProto.FromString(tag + _encode_varint(stop - start) + file[start:stop]), name)
        start = stop


def _rewrite(file: Contents, start: int, end: int, message: Any, depth: int) -> bytes:
    """Raises ValueError if a field runs past the end of its message."""
    if message is TensorProto.DESCRIPTOR:
        return _rewrite_tensor(file, start, end)
    pieces: list[bytes | memoryview] = []
    for field in _fields(file, start, end):
        if message is AttributeProto.DESCRIPTOR and field.number in _LISTS:
            break
        if field.is_delimited and field.end - field.payload >= _SMALLEST and depth < _DEEPEST:
            known = message.fields_by_number.get(field.number)
            if known is not None and known.message_type is not None:
                inner = _rewrite(file, field.payload, field.end, known.message_type, depth + 1)
                pieces += [file[start : field.tag_end], _encode_varint(len(inner)), inner]
                start = field.end
    return b"".join([*pieces, file[start:end]])


def _rewrite_tensor(file: Contents, start: int, end: int) -> bytes:
    data = [field for field in _fields(file, start, end) if field.number in _DATA]
    if len(data) != 1 or not data[0].is_delimited:  # a writer may split the elements among several fields
        return bytes(file[start:end])
    (field,) = data
    note = TensorProto()
    note.external_data.add(key=CUT + _DATA[field.number], value=f"{field.payload}:{field.end}")
    return b"".join([file[start : field.start], file[field.end : end], note.SerializeToString()])


def _fields(file: Contents, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        tag, tag_end = _decode_varint(file, position, end)
        kind, payload = tag & 7, tag_end
        if kind == _VARINT:
            size = _decode_varint(file, tag_end, end)[1] - tag_end
        elif kind == _DELIMITED:
            size, payload = _decode_varint(file, tag_end, end)
        elif kind in (_FIXED32, _FIXED64):
            size = 4 if kind == _FIXED32 else 8
        else:
            raise ValueError(f"the field at byte {position} is of no kind that ONNX uses")
        if tag >> 3 == 0 or payload + size > end:
            raise ValueError(f"the field at byte {position} has no number, or runs past its message's end")
        yield _Field(tag >> 3, kind == _DELIMITED, position, tag_end, payload, payload + size)
        position = payload + size


def _decode_varint(file: Contents, start: int, end: int) -> tuple[int, int]:
    """The number, and where it ends. It has seven bits a byte, lowest first, in at most ten bytes."""
    number = 0
    for position in range(start, min(end, start + 10)):
        byte = file[position]
        number |= (byte & 0x7F) << 7 * (position - start)
        if byte < 0x80:
            return number, position + 1
    raise ValueError(f"the number at byte {start} has no end")


def _encode_varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
