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
from trinn.graph import limits
from trinn.graph.dims import show
from trinn.graph.tflite.options import Option, enumerator, read_options, read_vector
from trinn.graph.tflite.sparsity import Sparsity, read_sparsity
from trinn.graph.types import Array, DType, Quantization

T = TypeVar("T")

COMPLEX_BITS = np.dtype(np.uint64)
"""What holds the two halves of a complex number, between the few operators that take them."""

_SCHEMA_VERSION = 3
_OMITTED = -1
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
    quantization: Quantization | None
    sparsity: Sparsity | None

    @property
    def is_complex(self) -> bool:
        return self.type == "COMPLEX64"

    @property
    def dtype(self) -> DType:
        if self.is_complex:
            return COMPLEX_BITS
        if self.type == "RESOURCE":  # a handle spells its variable's name
            return np.dtype(np.uint8)
        if self.type not in _NUMPY_TYPES:
            raise UnsupportedError(f"tensors of type {self.type} are not supported")
        return np.dtype(self.type.lower())

    def contents(self) -> Array:
        """What it holds before any operator has run: a view of the file, or real zeros for a variable."""
        if not _is_possible(self.shape):
            raise ModelError(f'tensor "{self.name}" cannot have the shape {show(self.shape)}')
        needed = math.prod(self.shape) * self.dtype.itemsize
        if self.is_variable or self.sparsity is not None:
            limits.spend_bytes(needed)
        if self.is_variable:
            zeros = self.quantization.zero_points if self.quantization and self.type == "INT8" else ()
            return np.broadcast_to(np.array(next(iter(zeros), 0)).astype(self.dtype), self.shape)
        if self.sparsity is not None:
            return self._densified(self.sparsity)
        if needed and not self.data:
            raise ModelError(f'tensor "{self.name}" is read before anything gives it a value')
        if len(self.data) != needed:
            raise ModelError(
                f'tensor "{self.name}" is {self.dtype} {show(self.shape)}, '
                f"which takes {needed} bytes, but has {len(self.data)}"
            )
        array = np.frombuffer(self.data, self.dtype.newbyteorder("<")).reshape(self.shape)
        return np.require(array, requirements="A")

    def _densified(self, sparsity: Sparsity) -> Array:
        stored = np.frombuffer(self.data, self.dtype.newbyteorder("<"), len(self.data) // self.dtype.itemsize)
        try:
            return sparsity.densify(stored, self.shape)
        except ModelError as error:
            raise ModelError(f'sparse tensor "{self.name}": {error}') from None


def _is_possible(shape: Sequence[int]) -> bool:
    if len(shape) > limits.MOST_AXES or any(size < 0 for size in shape):
        return False
    return math.prod(max(size, 1) for size in shape) <= limits.MOST_ELEMENTS


@dataclass(frozen=True, eq=False)
class Operator:
    """`kind` is a builtin's name or a custom code. An omitted input is None."""

    kind: str
    is_custom: bool
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Option]
    custom_options: bytes

    @property
    def subgraphs(self) -> list[Subgraph]:
        """The options hold each in place of its index: `then_subgraph` for `then_subgraph_index`."""
        return [option.value for option in self.options.values() if isinstance(option.value, Subgraph)]


@dataclass(frozen=True, eq=False, repr=False)
class Subgraph:
    """The operators are in the order in which they run, and no two tensors have the same name."""

    tensors: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


@dataclass(frozen=True)
class Entry:
    """A way into a model: a subgraph, with its ends by the names that the caller uses."""

    subgraph: Subgraph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


def read_entry(file: bytes, signature: str | None) -> Entry:
    if file[4:8] != b"TFL3":
        raise ModelError("this is not a TFLite model: it lacks the identifier TFL3")
    try:
        return _Reader(tflite.Model.GetRootAs(file), memoryview(file)).entry(signature)
    except (struct.error, TypeError, ValueError) as error:
        # These are how struct, flatbuffers and numpy each refuse an offset outside the file.
        raise _truncated(len(file)) from error


def _truncated(size: int) -> ModelError:
    return ModelError(
        f"the file is truncated or damaged: it refers to data outside its {size} bytes. "
        "Was the download complete?"
    )


class _Reader:
    """Reads only the subgraphs that an entry can reach."""

    def __init__(self, model: tflite.Model, file: memoryview) -> None:
        if model.Version() != _SCHEMA_VERSION:
            raise UnsupportedError(f"version {model.Version()} of the TFLite schema is not supported")
        self._model = model
        self._file = file
        self._buffers = [
            _read_bytes(table, "Data", table.Offset(), table.Size(), file)
            for table in _tables(model, "Buffers")
        ]
        self._codes = _tables(model, "OperatorCodes")
        self._subgraph_tables = _tables(model, "Subgraphs")
        self._subgraphs: dict[int, Subgraph] = {}

    def entry(self, signature: str | None) -> Entry:
        if signature is None:
            main = self._subgraph(0, depth=0)
            inputs, outputs = ({each.name: each for each in ends} for ends in (main.inputs, main.outputs))
            return Entry(main, inputs, outputs)
        signatures = {_text(table.SignatureKey()): table for table in _tables(self._model, "SignatureDefs")}
        if signature not in signatures:
            known = ", ".join(f'"{key}"' for key in signatures) or "none"
            raise ModelError(f'there is no signature "{signature}"; the model has {known}')
        table = signatures[signature]
        subgraph = self._subgraph(table.SubgraphIndex(), depth=0)
        return Entry(subgraph, _read_ends(table, "Inputs", subgraph), _read_ends(table, "Outputs", subgraph))

    def _subgraph(self, index: int, depth: int) -> Subgraph:
        limits.check_nesting(depth)
        if index not in self._subgraphs:
            table = _pick(self._subgraph_tables, index, "subgraph")
            self._subgraphs[index] = self._read_subgraph(table, depth)
        return self._subgraphs[index]

    def _read_subgraph(self, subgraph: tflite.SubGraph, depth: int) -> Subgraph:
        inputs, outputs = read_vector(subgraph, "Inputs"), read_vector(subgraph, "Outputs")
        tables = _tables(subgraph, "Tensors")
        names = _unique_names(tables, first=inputs + outputs)
        tensors = [_read_tensor(table, names[index], self._buffers) for index, table in enumerate(tables)]
        return Subgraph(
            tensors,
            [_pick(tensors, index, "tensor") for index in inputs],
            [_pick(tensors, index, "tensor") for index in outputs],
            [self._read_operator(table, tensors, depth) for table in _tables(subgraph, "Operators")],
        )

    def _read_operator(self, table: tflite.Operator, tensors: Sequence[Tensor], depth: int) -> Operator:
        code = _pick(self._codes, table.OpcodeIndex(), "operator code")
        builtin = enumerator(tflite.BuiltinOperator, code.BuiltinCode())
        is_custom = builtin == "CUSTOM"
        inputs = read_vector(table, "Inputs")
        options = read_options(table)
        for name in [name for name in options if name.endswith("_subgraph_index")]:
            subgraph = self._subgraph(options.pop(name).value, depth + 1)
            options[name.removesuffix("_index")] = Option(subgraph, is_default=False)
        large_options = table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize()
        custom_options = _read_bytes(table, "CustomOptions", *large_options, self._file)
        limits.spend_bytes(len(custom_options))
        return Operator(
            _text(code.CustomCode()) if is_custom else builtin,
            is_custom,
            inputs=[None if index == _OMITTED else _pick(tensors, index, "tensor") for index in inputs],
            outputs=[_pick(tensors, index, "tensor") for index in read_vector(table, "Outputs")],
            options=options,
            custom_options=bytes(custom_options),
        )


def _read_ends(signature: tflite.SignatureDef, accessor: str, subgraph: Subgraph) -> dict[str, Tensor]:
    ends = _tables(signature, accessor)
    return {_text(end.Name()): _pick(subgraph.tensors, end.TensorIndex(), "tensor") for end in ends}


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
        quantization=_read_quantization(quantisation, shape) if has_scale and "INT" in type_name else None,
        sparsity=read_sparsity(table.Sparsity()),
    )


def _read_quantization(table: tflite.QuantizationParameters, shape: Sequence[int]) -> Quantization | None:
    """None for any scheme but plain scales and zero points."""
    if table.DetailsType() != 0:
        return None
    scales, zeros = read_vector(table, "Scale"), read_vector(table, "ZeroPoint") or [0]
    # Converters have given biases the axis of their weights, and one zero point for many scales.
    axis = None if len(scales) == 1 else 0 if len(shape) == 1 else table.QuantizedDimension()
    return Quantization(tuple(scales), tuple(zeros * len(scales) if len(zeros) == 1 else zeros), axis)


def _tables(table: Any, accessor: str) -> list[Any]:
    tables = [getattr(table, accessor)(index) for index in range(getattr(table, f"{accessor}Length")())]
    limits.spend_nodes(len(tables))  # many offsets can lead to one table
    return tables


def _pick(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise ModelError(f"the file is damaged: it refers to {what} {index}, but has {len(items)}")
    return items[index]


def _text(encoded: bytes | None) -> str:
    limits.spend_bytes(len(encoded or b""))
    return (encoded or b"").decode(errors="replace")
