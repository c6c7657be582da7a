"""Element types, and tensors stored in a model or beside it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, helper, numpy_helper

from trinn.errors import ModelError, UnsupportedError, restated
from trinn.graph import limits
from trinn.graph.contents import Contents, OnDisk
from trinn.graph.dims import show
from trinn.graph.external import Locate
from trinn.graph.lazy import lazy
from trinn.graph.narrow import NARROW, bits_of
from trinn.graph.onnx.wire import CUT, INTEGER_DATA, integers
from trinn.graph.pages import copied_weights
from trinn.graph.types import Array, DType, TensorType

M = TypeVar("M", bound=Message)

_DTYPES: dict[int, DType] = {
    TensorProto.BOOL: np.dtype(np.bool_),
    TensorProto.INT8: np.dtype(np.int8),
    TensorProto.INT16: np.dtype(np.int16),
    TensorProto.INT32: np.dtype(np.int32),
    TensorProto.INT64: np.dtype(np.int64),
    TensorProto.UINT8: np.dtype(np.uint8),
    TensorProto.UINT16: np.dtype(np.uint16),
    TensorProto.UINT32: np.dtype(np.uint32),
    TensorProto.UINT64: np.dtype(np.uint64),
    TensorProto.FLOAT16: np.dtype(np.float16),
    TensorProto.FLOAT: np.dtype(np.float32),
    TensorProto.DOUBLE: np.dtype(np.float64),
}
_NARROW_NAMES = {
    **{name.upper(): name for name in ("bfloat16", "int4", "uint4", "int2", "uint2")},
    **{f"FLOAT8{name.upper()}": f"float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    "FLOAT8E8M0": "float8_e8m0fnu",
    "FLOAT6E2M3": "float6_e2m3fn",
    "FLOAT6E3M2": "float6_e3m2fn",
    "FLOAT4E2M1": "float4_e2m1fn",
}
# Older versions of onnx know only some of them.
_DTYPES |= {
    code: np.dtype(_NARROW_NAMES[name])
    for name, code in TensorProto.DataType.items()
    if name in _NARROW_NAMES
}
_NAMES = {code: name.lower() for name, code in TensorProto.DataType.items() if code != TensorProto.UNDEFINED}
_SCHEMA_NAMES = {dtype: f"tensor({_NAMES[code]})" for code, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Storage:
    """Where the data is that a parsed model does not hold itself: in its own file, or in others."""

    file: Contents
    locate: Locate


def dtype_of(element_type: int) -> DType:
    if element_type in _DTYPES:
        return _DTYPES[element_type]
    if element_type in _NAMES:
        raise UnsupportedError(f"tensors of {_NAMES[element_type]} are not supported")
    raise ModelError(f"{element_type} is not an element type")


def schema_name(dtype: DType) -> str:
    """What operator schemas call a tensor of `dtype`."""
    return _SCHEMA_NAMES[dtype]


def read_tensor(tensor: TensorProto | onnx.SparseTensorProto, storage: Storage) -> Array:
    return type_of_tensor(tensor, storage).array


def type_of_tensor(tensor: TensorProto | onnx.SparseTensorProto, storage: Storage) -> TensorType:
    """The type of a stored tensor, with its contents. Large ones stay in their file until they are needed."""
    shape = tuple(tensor.dims)
    if any(size < 0 for size in shape):
        raise ModelError(f"{show(shape)} is not a valid shape")
    limits.check_shape(shape)
    if isinstance(tensor, onnx.SparseTensorProto):
        values, indices = read_tensor(tensor.values, storage), read_tensor(tensor.indices, storage)
        return TensorType.of(_densify(values, indices, shape))
    if tensor.data_type == TensorProto.STRING:
        return TensorType.of(_read_strings(tensor, shape))
    dtype = dtype_of(tensor.data_type)
    entries, needed = {entry.key: entry.value for entry in tensor.external_data}, _packed_size(dtype, shape)
    field = helper.tensor_dtype_to_field(tensor.data_type)
    raw, listed = entries.get(CUT + "raw_data"), entries.get(CUT + field)
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            read = _external_reader(entries, storage.locate, needed)
        elif span := raw or (field not in INTEGER_DATA and listed):
            read = _cut_reader(span, storage.file, needed)
        elif listed:
            start, end = map(int, listed.split(":"))
            limits.spend_bytes(needed)
            array = _from_integers(integers(storage.file, start, end, field), dtype, shape)
            return TensorType.of(copied_weights(array))
        else:
            is_narrow = dtype in NARROW
            array = _read_narrow(tensor, dtype, shape) if is_narrow else numpy_helper.to_array(tensor)
            return TensorType.of(copied_weights(array))
    except (ValueError, DecodeError) as error:
        raise ModelError(f"the stored data is not that of a {dtype} {show(shape)}") from error
    return lazy(dtype, shape, lambda: _elements(read(), dtype, shape))


def _read_strings(tensor: TensorProto, shape: tuple[int, ...]) -> Array:
    try:
        return np.array([each.decode() for each in tensor.string_data], object).reshape(shape)
    except ValueError as error:
        raise ModelError(f"the stored data is not that of UTF-8 strings {show(shape)}") from error


def embedded(piece: M, storage: Storage) -> M:
    """A copy of a piece of a model that holds all its tensors' data, and so needs no storage."""
    stack: list[Any] = [duplicate := copy.deepcopy(piece)]
    while stack:
        if not isinstance(message := stack.pop(), TensorProto):
            for field, contents in message.ListFields():
                if field.message_type is not None:
                    stack += [contents] if isinstance(contents, Message) else contents
        elif message.external_data:
            message.CopyFrom(numpy_helper.from_array(read_tensor(message, storage), message.name))
    return duplicate


def _densify(values: Array, indices: Array, shape: tuple[int, ...]) -> Array:
    limits.spend_bytes(math.prod(shape) * values.itemsize)
    dense = np.zeros(shape, values.dtype)
    coordinates = np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)
    dense.flat[np.ravel_multi_index(coordinates, shape)] = values
    return dense


def _packed_size(dtype: DType, shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) * bits_of(dtype) // 8)


def _elements(data: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
    """The tensor that these bytes hold. Elements of fewer than 8 bits are packed, from the lowest bit up."""
    if (bits := bits_of(dtype)) >= 8:
        return data.view(dtype if dtype in NARROW else dtype.newbyteorder("<")).reshape(shape)
    if data.size != _packed_size(dtype, shape):
        raise ValueError("there are too many bytes, or too few")
    count = math.prod(shape)
    limits.spend_bytes(count)
    if 8 % bits:
        digits = np.unpackbits(data, count=count * bits, bitorder="little").reshape(count, bits)
        return np.packbits(digits, axis=1, bitorder="little").view(dtype).reshape(shape)
    fields = np.stack([data >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1)
    return fields.ravel()[:count].view(dtype).reshape(shape)


def _read_narrow(tensor: TensorProto, dtype: DType, shape: tuple[int, ...]) -> Array:
    if tensor.HasField("raw_data"):
        return _elements(np.frombuffer(tensor.raw_data, np.uint8), dtype, shape)
    return _from_integers([tensor.int32_data], dtype, shape)


def _from_integers(pieces: Iterable[Sequence[int]], dtype: DType, shape: tuple[int, ...]) -> Array:
    """Each integer has the bits of one element, or a packed byte if several elements fit in one."""
    wide, bits = np.uint64 if dtype in (np.uint32, np.uint64) else np.int64, bits_of(dtype)
    entries = np.concatenate([np.array(piece, wide).astype(f"u{dtype.itemsize}") for piece in pieces])
    if 8 % bits:
        return np.asarray(entries & 2**bits - 1).view(dtype).reshape(shape)
    return _elements(entries, dtype, shape)


def _cut_reader(span: str, file: Contents, needed: int) -> Callable[[], Array]:
    start, end = map(int, span.split(":"))
    if len(range(len(file))[start:end]) != needed:
        raise ValueError("there are too many bytes, or too few")
    limits.spend_bytes(needed)  # a function's constants are read once for each call

    def read() -> Array:
        data = np.frombuffer(file[start:end], np.uint8)
        # A view would be unaligned, and would keep the whole file alive.
        return copied_weights(data) if isinstance(file, memoryview) else data

    return read


def _external_reader(entries: dict[str, str], locate: Locate, needed: int) -> Callable[[], Array]:
    """The file is opened for each reading, since a model may have thousands."""
    location = entries.get("location", "")
    path = locate(location)
    offset, length = _byte_count(entries, "offset", 0), _byte_count(entries, "length", needed)
    if length != needed:
        raise ModelError(f"its external data has a length of {length} bytes, but it needs {needed}")
    with _reading(location):
        size, stamp = len(file := OnDisk(path)), file.stamp
    if offset + length > size:
        raise ModelError(f'"{location}" has {size} bytes, but its data ends at byte {offset + length}')
    limits.earn_once(path, size)
    limits.spend_bytes(length)

    def read() -> Array:
        with _reading(location):
            return np.frombuffer(OnDisk(path, stamp)[offset : offset + length], np.uint8)

    return read


@contextmanager
def _reading(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f'cannot read "{location}": {error.strerror}') from error
    except ModelError as error:
        raise restated(error, f'"{location}"') from error.__cause__


def _byte_count(entries: dict[str, str], key: str, default: int) -> int:
    text = entries.get(key, str(default))
    if not text.isdecimal():
        raise ModelError(f'the {key} of its external data must be a number of bytes, got "{text}"')
    return int(text)
