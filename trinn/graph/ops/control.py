"""Ops with more nodes inside them. A branch needs none: see `Switch` and `Merge`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from trinn.errors import ModelError
from trinn.graph.dims import Shape, unknown
from trinn.graph.ops.base import Op, Precision, Types, require_one_element
from trinn.graph.types import BOOL, INT64, Array, DType, TensorType

if TYPE_CHECKING:
    from trinn.graph.ir import Graph, Value

Lower: TypeAlias = Callable[[Sequence["Value"]], Sequence["Value"]]
"""Adds the nodes of one operator to a graph, from its inputs to its results."""


class Need(NamedTuple):
    """What a request must tell of one input: the size of `axis`, or with no axis its contents."""

    input: int
    axis: int | None = None


@dataclass(frozen=True, eq=False)
class Deferred(Op):
    """An operator that is lowered once a request has told the ranks of its inputs, and its `needs`.

    The graph is cut before it, so no pass and no backend sees it.
    """

    precision = Precision.FULL
    work_per_element = 1
    rows = Op.rows
    lower: Lower = field(repr=False)
    results: tuple[DType, ...]
    needs: tuple[Need, ...] = ()

    # What is inherited compares no fields.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def infer(self, inputs: Types) -> tuple[TensorType, ...]:
        return tuple(TensorType(dtype, None) for dtype in self.results)


@dataclass(frozen=True)
class Loop(Op):
    """Runs `body` while its condition holds, up to a limit.

    Inputs: the limit (int64), the first condition (bool), `carried` first values, and then values that
    every iteration reads. Outputs: the last carried values, and then each scanned value of every iteration,
    stacked along a new first axis.

    The body takes the iteration's number (an int64 scalar), the carried values and the values that every
    iteration reads. It gives the next condition, the next carried values, and the scanned values. A carried
    value may change shape only as far as its placeholder allows.

    Only running it tells its outputs' shapes, so a loop is a stage of its own, and no backend sees it.
    """

    precision = Precision.FULL
    work_per_element = 1
    rows = Op.rows
    folds = False
    body: Graph
    carried: int

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        condition, *results = (value.dtype for value in self.body.outputs.values())
        taken = [value.dtype for value in self.body.inputs]
        if (
            [tensor.dtype for tensor in inputs] != [INT64, BOOL, *taken[1:]]
            or (taken[0], condition) != (INT64, BOOL)
            or results[: self.carried] != taken[1 : 1 + self.carried]
        ):
            raise ModelError(
                "the loop's inputs, and its body's inputs and outputs, differ in number or dtype"
            )
        return tuple(results)

    def infer(self, inputs: Types) -> tuple[TensorType, ...]:
        dtypes = self.dtypes(inputs)
        _, *results = self.body.outputs.values()
        require_one_element(inputs[0], "a loop's limit")
        require_one_element(inputs[1], "a loop's condition")
        shapes = [_outside(value.type.dims) for value in self.body.inputs[1 : 1 + self.carried]]
        for scanned in results[self.carried :]:
            shape = _outside(scanned.type.dims)
            shapes.append(None if shape is None else (unknown(), *shape))
        return tuple(map(TensorType, dtypes, shapes))

    def nothing_scanned(self) -> list[Array]:
        """The stacks after no iteration at all, with 0 for each size that only an iteration could tell."""
        stacks = []
        for value in list(self.body.outputs.values())[1 + self.carried :]:
            sizes = [dim if isinstance(dim, int) else 0 for dim in value.type.dims or ()]
            stacks.append(np.empty((0, *sizes), value.dtype))
        return stacks


def _outside(shape: Shape | None) -> Shape | None:
    """A symbol of the body stands for another size on every iteration, so it means nothing after the loop."""
    if shape is None:
        return None
    return tuple(dim if isinstance(dim, int) else unknown(dim.nominal) for dim in shape)
