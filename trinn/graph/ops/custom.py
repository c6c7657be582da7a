"""The ops that call a Python function."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trinn.errors import ModelError
from trinn.graph.dims import Dim, Shape, Symbol, show, unknown
from trinn.graph.ops.base import Op, Precision, Types
from trinn.graph.ops.batching import Batch, Rows, Unbatchable
from trinn.graph.types import DType, NotYetKnown, TensorType

Rule: TypeAlias = Callable[..., Sequence[tuple[Any, Sequence[Any]]]]
"""From a `Description` of each input, and the attributes, to a dtype and a shape for each result."""

_LIKELY_RANKS, _MOST_GUESSES = (2, 1, 3, 4, 0, 5, 6), 400


class Description(NamedTuple):
    dtype: DType
    shape: Shape


@dataclass(frozen=True, eq=False)
class Custom(Op):
    """`function` gives `count` results. Without a `rule`, each is like the first input."""

    precision = Precision.FULL
    work_per_element = 1
    rows = Op.rows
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
        if any(tensor.dims is None for tensor in inputs):
            return tuple(TensorType(dtype, None) for dtype in self._dtypes_at_any_rank(inputs))
        described = [Description(tensor.dtype, tensor.shape) for tensor in inputs]
        try:
            results = tuple(_type(*pair) for pair in self.rule(*described, **self.attributes))
        except Exception as error:
            raise ModelError(f"its rule gave no list of (dtype, shape) pairs: {error!r}") from error
        if len(results) != self.count:
            raise ModelError(f"it has {self.count} output(s), but its rule gives {len(results)}")
        return results

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        return tuple(result.shape for result in self.infer(inputs))

    def _dtypes_at_any_rank(self, inputs: Types) -> list[DType]:
        """The rule takes only shapes, so it is offered ranks until it accepts some."""
        guesses = [tuple(unknown() for _ in range(rank)) for rank in _LIKELY_RANKS]
        choices = itertools.product(*(guesses if tensor.dims is None else [tensor.dims] for tensor in inputs))
        for shapes in itertools.islice(choices, _MOST_GUESSES):
            with suppress(ModelError):
                guessed = [
                    TensorType(tensor.dtype, dims) for tensor, dims in zip(inputs, shapes, strict=True)
                ]
                return [result.dtype for result in self.infer(guessed)]
        raise NotYetKnown("its rule accepts no ranks for its inputs")


@dataclass(frozen=True, eq=False)
class Host(Custom):
    """A function of trinn's own, for an operator whose work is on text or is too irregular for kernels.

    If it `keeps_rows`, each row of its result follows from that row of its first input alone.
    """

    keeps_rows: bool = False

    folds = False  # its cost cannot be told from the sizes of its inputs

    @property
    def name(self) -> str:
        return "Host"

    def rows(self, batch: Batch) -> Rows:
        if not self.keeps_rows:
            raise Unbatchable("is computed for a request as a whole")
        return batch[: -self.count].first().apart_from(range(1, batch.inputs[0].rank))


def _type(dtype: Any, sizes: Sequence[Dim]) -> TensorType:
    shape = tuple(size if isinstance(size, Symbol) else operator.index(size) for size in sizes)
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise ValueError(f"{show(shape)} is not a shape")
    result = np.dtype(dtype)
    if result.kind not in "biuf" or result.itemsize > 8 or not result.isnative:
        raise TypeError(f"there are no tensors of {result}")
    return TensorType(result, shape)
