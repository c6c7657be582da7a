"""Turns the flatbuffer into plain records. All damage to the file's structure is found here."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import tflite

from trinn.errors import ModelError, UnsupportedError
from trinn.graph.dims import show
from trinn.graph.tflite.options import Option, enumerator, read_options, read_vector
from trinn.graph.types import Array, DType

T = TypeVar("T")

_SCHEMA_VERSION = 3
_OMITTED = -1
_MOST_AXES = 32
_MOST_ELEMENTS = 2**40
_NUMPY_TYPES = {"BOOL", "FLOAT16", "FLOAT32", "FLOAT64"} | {
    f"{kind}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True, eq=False)
class Tensor:
    """`signature` is `shape` with -1 for each dynamic size. `data` is empty unless it is a constant."""

    name: str
    type: str
    shape: list[int]
    signature: list[int]
    data: memoryview
    is_variable: bool
    is_quantised: bool
    is_sparse: bool

    @property
    def dtype(self) -> DType:
        if self.type not in _NUMPY_TYPES:
            raise UnsupportedError(f"tensors of type {self.type} are not supported")
        return np.dtype(self.type.lower())

    def contents(self) -> Array:
        """What it holds before any operator has run: a view of the file, or zeros for a variable."""
        if self.is_sparse:
            raise UnsupportedError("sparse tensors are not supported")
        if not _is_possible(self.shape):
            raise ModelError(f'tensor "{self.name}" cannot have the shape {show(self.shape)}')
        if self.is_variable:
            return np.broadcast_to(np.zeros((), self.dtype), self.shape)
        needed = math.prod(self.shape) * self.dtype.itemsize
        if needed and not self.data:
            raise ModelError(f'tensor "{self.name}" is read before anything gives it a value')
        if len(self.data) != needed:
            raise ModelError(
                f'tensor "{self.name}" is {self.dtype} {show(self.shape)}, '
                f"which takes {needed} bytes, but has {len(self.data)}"
            )
        array = np.frombuffer(self.data, self.dtype.newbyteorder("<")).reshape(self.shape)
        return np.require(array, requirements="A")


def _is_possible(shape: Sequence[int]) -> bool:
    if len(shape) > _MOST_AXES or any(size < 0 for size in shape):
        return False
    return math.prod(max(size, 1) for size in shape) <= _MOST_ELEMENTS


@dataclass(frozen=True, eq=False)
class Operator:
    """`kind` is a builtin's name or a custom code. An omitted input is None."""

    kind: str
    is_custom: bool
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Option]
    custom_options: bytes


@dataclass(frozen=True)
class Subgraph:
    """The operators are in the order in which they run, and no two tensors have the same name."""

    tensors: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


def read_main_subgraph(file: bytes) -> Subgraph:
    if file[4:8] != b"TFL3":
        raise ModelError("this is not a TFLite model: it lacks the identifier TFL3")
    try:
        return _read_model(tflite.Model.GetRootAs(file), memoryview(file))
    except (struct.error, TypeError, ValueError) as error:
        # These are how struct, flatbuffers and numpy each refuse an offset outside the file.
        raise _truncated(len(file)) from error


def _truncated(size: int) -> ModelError:
    return ModelError(
        f"the file is truncated or damaged: it refers to data outside its {size} bytes. "
        "Was the download complete?"
    )


def _read_model(model: tflite.Model, file: memoryview) -> Subgraph:
    if model.Version() != _SCHEMA_VERSION:
        raise UnsupportedError(f"version {model.Version()} of the TFLite schema is not supported")
    buffers = [
        _read_bytes(table, "Data", table.Offset(), table.Size(), file) for table in _tables(model, "Buffers")
    ]
    codes = _tables(model, "OperatorCodes")
    subgraph = _pick(_tables(model, "Subgraphs"), 0, "subgraph")
    inputs, outputs = read_vector(subgraph, "Inputs"), read_vector(subgraph, "Outputs")
    tables = _tables(subgraph, "Tensors")
    names = _unique_names(tables, first=inputs + outputs)
    tensors = [_read_tensor(table, names[index], buffers) for index, table in enumerate(tables)]
    return Subgraph(
        tensors,
        [_pick(tensors, index, "tensor") for index in inputs],
        [_pick(tensors, index, "tensor") for index in outputs],
        [_read_operator(table, codes, tensors, file) for table in _tables(subgraph, "Operators")],
    )


def _read_bytes(table: Any, accessor: str, offset: int, size: int, file: memoryview) -> memoryview:
    """Bytes that are either a vector of `table` or, in a large model, stored after the flatbuffer."""
    if offset > 1:  # the converter writes 1 as a placeholder
        if offset + size > len(file):
            raise _truncated(len(file))
        return file[offset : offset + size]
    is_absent = getattr(table, f"{accessor}IsNone")()
    return memoryview(b"" if is_absent else getattr(table, f"{accessor}AsNumpy")())


def _unique_names(tensors: Sequence[tflite.Tensor], *, first: Iterable[int]) -> dict[int, str]:
    """The format lets names be missing or repeat. The tensors in `first` have first claim on theirs."""
    names: dict[int, str] = {}
    taken = set()
    for index in dict.fromkeys([*first, *range(len(tensors))]):
        name = _text(_pick(tensors, index, "tensor").Name()) or f"tensor_{index}"
        while name in taken:
            name += f"_{index}"
        taken.add(name)
        names[index] = name
    return names


def _read_tensor(table: tflite.Tensor, name: str, buffers: Sequence[memoryview]) -> Tensor:
    type_name, quantisation = enumerator(tflite.TensorType, table.Type()), table.Quantization()
    has_scale = quantisation is not None and (
        any(read_vector(quantisation, "Scale")) or quantisation.DetailsType() != 0
    )
    shape = read_vector(table, "Shape")
    return Tensor(
        name,
        type_name,
        shape,
        signature=read_vector(table, "ShapeSignature") or shape,
        data=_pick(buffers, table.Buffer(), "buffer") if table.Buffer() else memoryview(b""),
        is_variable=table.IsVariable(),
        is_quantised=has_scale and "INT" in type_name,
        is_sparse=table.Sparsity() is not None,
    )


def _read_operator(
    table: tflite.Operator, codes: Sequence[tflite.OperatorCode], tensors: Sequence[Tensor], file: memoryview
) -> Operator:
    code = _pick(codes, table.OpcodeIndex(), "operator code")
    builtin = enumerator(tflite.BuiltinOperator, code.BuiltinCode())
    is_custom = builtin == "CUSTOM"
    inputs = read_vector(table, "Inputs")
    large_options = table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize()
    return Operator(
        _text(code.CustomCode()) if is_custom else builtin,
        is_custom,
        inputs=[None if index == _OMITTED else _pick(tensors, index, "tensor") for index in inputs],
        outputs=[_pick(tensors, index, "tensor") for index in read_vector(table, "Outputs")],
        options=read_options(table),
        custom_options=bytes(_read_bytes(table, "CustomOptions", *large_options, file)),
    )


def _tables(table: Any, accessor: str) -> list[Any]:
    return [getattr(table, accessor)(index) for index in range(getattr(table, f"{accessor}Length")())]


def _pick(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise ModelError(f"the file is damaged: it refers to {what} {index}, but has {len(items)}")
    return items[index]


def _text(encoded: bytes | None) -> str:
    return (encoded or b"").decode(errors="replace")
