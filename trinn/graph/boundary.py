"""Inputs and outputs that are not tensors of numbers, and the plain tensors that carry them through a graph.

| Value | Its tensors, in order |
| --- | --- |
| Strings | Indices, and their table: see `text` |
| A sequence | All the elements, all the sizes, and a row for each tensor with how many of both are its own |
| A sequence of strings | A sequence of indices, and one table |
| A map | A vector of keys, and one of values |
| A list of maps with fixed keys | A row of values for each |
| An optional | Its contents, which are blank if it is empty, and whether it has any |
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any, Literal, TypeAlias

import numpy as np

from trinn.graph import text
from trinn.graph.types import INT64, Array, DType

Container: TypeAlias = Literal["sequence", "map", "maps"]

_FEW_ROWS = 16


@dataclass(frozen=True, eq=False)
class Port:
    """An input or an output as a caller sees it. `dtype` and `shape` are those of a container's contents.

    `labels` are an output's table of strings, or the keys of its maps, where they are known at load.
    """

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    container: Container | None = None
    keys: DType | None = None
    optional: bool = False
    labels: Array | None = None

    @cached_property
    def width(self) -> int:
        """How many tensors carry it."""
        tables = [self.dtype, self.keys].count(text.STRING) if self.labels is None else 0
        return {"sequence": 3, "map": 2}.get(self.container or "", 1) + tables + self.optional

    def encode(self, value: Any) -> list[Array]:
        """Return the tensors for a value that has been checked against this port."""
        if not self.optional:
            return self._encode_contents(value)
        return [
            *self._encode_contents(self._blank() if value is None else value),
            np.array(value is not None),
        ]

    def decode(self, tensors: Iterator[Array]) -> Any:
        """Return the value that the next few tensors carry."""
        value = self._decode_contents(tensors)
        return value if not self.optional or next(tensors) else None

    @cached_property
    def _label_list(self) -> list[Any]:
        return [] if self.labels is None else self.labels.tolist()

    def _blank(self) -> Any:
        if self.container:
            return {} if self.container == "map" else []
        return np.full(blank_shape(self.shape), "" if self.dtype == text.STRING else 0, self.dtype)

    def _encode_contents(self, value: Any) -> list[Array]:
        if self.container == "map":
            keys, values = np.array([*value], self.keys), np.array([*value.values()], self.dtype)
            return [*_encoded(keys), *_encoded(values)]
        if self.container == "sequence":
            elements, *table = _encoded(np.concatenate([np.empty(0, self.dtype), *value], axis=None))
            sizes = np.array([size for array in value for size in array.shape], INT64)
            counts = np.array([(array.size, array.ndim) for array in value], INT64).reshape(-1, 2)
            return [elements, sizes, counts, *table]
        return _encoded(value) if self.dtype == text.STRING else [value]

    def _decode_contents(self, tensors: Iterator[Array]) -> Any:
        first = next(tensors)
        if self.container is None:
            return self._decoded(first, self.dtype, tensors)
        if self.container == "maps":
            return _zipped(self._label_list, first)
        if self.container == "map":
            keys = self._decoded(first, self.keys, tensors)
            values = self._decoded(next(tensors), self.dtype, tensors)
            return dict(zip(keys.tolist(), values.tolist(), strict=True))
        sizes, ends = next(tensors), next(tensors).cumsum(0)
        pieces = np.split(self._decoded(first, self.dtype, tensors), ends[:, 0])[:-1]
        return list(map(np.reshape, pieces, np.split(sizes, ends[:, 1])))

    def _decoded(self, array: Array, dtype: DType | None, tensors: Iterator[Array]) -> Array:
        if dtype != text.STRING:
            return array
        return text.decode(array, text.entries(next(tensors)) if self.labels is None else self.labels)


@dataclass(frozen=True)
class Boundary:
    """All the ports of a model that has any which is not a tensor of numbers."""

    inputs: Sequence[Port]
    outputs: Sequence[Port]

    @cached_property
    def _takes_only_numbers(self) -> bool:
        return not any(port.container or port.optional or port.dtype == text.STRING for port in self.inputs)

    def elements_to_encode(self, values: Sequence[Any]) -> int:
        """Count the strings, and the elements of containers, which `encode` must copy."""
        count = 0
        for port, value in zip(self.inputs, values, strict=False):
            if value is not None and port.container:
                count += len(value) + (port.container == "sequence" and sum(array.size for array in value))
            elif value is not None and port.dtype == text.STRING:
                count += value.size
        return count

    def encode(self, values: Sequence[Any]) -> list[Array]:
        """Return the graph's inputs. Values beyond the ports are overridden defaults, which are tensors."""
        if self._takes_only_numbers:
            return list(values)
        arrays = [
            array for port, value in zip(self.inputs, values, strict=False) for array in port.encode(value)
        ]
        return [*arrays, *values[len(self.inputs) :]]

    def decode(self, arrays: Sequence[Array]) -> list[Any]:
        tensors = iter(arrays)
        return [port.decode(tensors) for port in self.outputs]


def first_tensor(ports: Sequence[Port], position: int) -> int:
    """Return where a value starts among the tensors. Each value beyond the ports is one tensor."""
    return position + sum(port.width - 1 for port in ports[:position])


def blank_shape(shape: Sequence[object] | None) -> list[int]:
    """Return the shape of the tensor that an empty optional carries, which nothing reads."""
    return [0] if shape is None else [size if isinstance(size, int) else 0 for size in shape]


def _encoded(array: Array) -> list[Array]:
    return [*text.encode(array)] if array.dtype == text.STRING else [array]


def _zipped(keys: list[Any], rows: Array) -> list[dict[Any, float]]:
    if len(rows) <= max(_FEW_ROWS, len(keys)):
        return [dict(zip(keys, row, strict=True)) for row in rows.tolist()]
    # Filling copies of one dict a column at a time runs no bytecode for each row, and grows no dict.
    maps: list[dict[Any, Any]] = list(map(dict.copy, repeat(dict.fromkeys(keys), len(rows))))
    for key, column in zip(keys, rows.T, strict=True):
        deque(map(operator.setitem, maps, repeat(key), column.tolist()), maxlen=0)
    return maps
