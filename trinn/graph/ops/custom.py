"""The op that calls a user's Python function."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trinn.errors import ModelError
from trinn.graph.dims import Dim, Shape, Symbol, show
from trinn.graph.ops.base import Op, Types
from trinn.graph.types import DType, TensorType

Rule: TypeAlias = Callable[..., Sequence[tuple[Any, Sequence[Any]]]]
"""From a `Description` of each input, and the attributes, to a dtype and a shape for each result."""


class Description(NamedTuple):
    dtype: DType
    shape: Shape


@dataclass(frozen=True, eq=False)
class Custom(Op):
    """`function` gives `count` results. Without a `rule`, each is like the first input."""

    operator: str
    function: Callable[..., Any] = field(repr=False)
    rule: Rule | None = field(repr=False)
    attributes: Mapping[str, Any]
    count: int

    # What is inherited compares no fields, and would let two different operators share one node.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def name(self) -> str:
        return f"Custom({self.operator})"

    def infer(self, inputs: Types) -> tuple[TensorType, ...]:
        if self.rule is None:
            return tuple(TensorType(inputs[0].dtype, inputs[0].dims) for _ in range(self.count))
        described = [Description(tensor.dtype, tensor.shape) for tensor in inputs]
        try:
            results = tuple(_type(*pair) for pair in self.rule(*described, **self.attributes))
        except Exception as error:
            raise ModelError(f"its rule gave no list of (dtype, shape) pairs: {error!r}") from error
        if len(results) != self.count:
            raise ModelError(f"it has {self.count} output(s), but its rule gives {len(results)}")
        return results


def _type(dtype: Any, sizes: Sequence[Dim]) -> TensorType:
    shape = tuple(size if isinstance(size, Symbol) else operator.index(size) for size in sizes)
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ValueError(f"{show(shape)} is not a shape")
    result = np.dtype(dtype)
    if result.kind not in "biuf" or result.itemsize > 8 or not result.isnative:
        raise TypeError(f"there are no tensors of {result}")
    return TensorType(result, shape)
