"""What every core op has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, TypeAlias

import numpy as np

from trinn.errors import ModelError
from trinn.graph.dims import Shape, differ, product, show, unknown
from trinn.graph.limits import check_shape
from trinn.graph.narrow import kind_of
from trinn.graph.ops.batching import READS_COUNT, Batch, Role, Unbatchable
from trinn.graph.types import INT64, Array, DType, NotYetKnown, TensorType

Types: TypeAlias = Sequence[TensorType]


class Precision(Enum):
    """What an op does under `precision="float16"`, where its backend has a kernel for that."""

    LEADS = auto()
    """It gains most, and always runs in float16."""
    FOLLOWS = auto()
    """It runs in float16 if an input is float16, or if its readers want that."""
    RESCALES = auto()
    """It follows, and gives its result a scale of its own, so it cannot pass a running sum on."""
    MOVES = auto()
    """It follows, and copies its inputs' numbers, so those beyond float16's range pass through it."""
    KEEPS = auto()
    """It runs in float16 only if its input is float16 and its readers want that too."""
    CONVERTS = auto()
    """It reads either type, computes in float32, and writes what its readers want. Only a Map can."""
    IGNORES = auto()
    """It reads no elements, so it takes either type."""
    BRANCHES = auto()
    """It stays in float32, and copies its inputs' numbers."""
    FULL = auto()
    """It stays in float32."""


@dataclass(frozen=True)
class Op:
    """A core op: attributes, one shape rule, and its facts. It knows no file format and no backend.

    Kernels check nothing, so the rule raises `ModelError` for all that a file or a request can get wrong.

    Every op states three facts, and a test holds it to that: its `precision`, its axis mapping (`rows`), and
    its cost (`work_per_element` or `work`).
    """

    parameters: ClassVar[tuple[int, ...]] = ()
    """The inputs whose values the shape rule reads. The host works them out, and kernels get no buffer."""

    is_pure: ClassVar[bool] = True
    """Whether the same inputs always give the same outputs, so that they may be worked out once."""

    folds: ClassVar[bool] = True
    """Whether it may be worked out at load, if its inputs are constants."""

    updates: ClassVar[int | None] = None
    """The input that it also writes, if any. That must be an input of the graph, which requests supply."""

    takes_epilogue: ClassVar[bool] = False
    """Whether the Map that reads its result may be `Fused` onto it."""

    half_operands: ClassVar[int | None] = None
    """How many leading operands are float16 when the op is, if not all. The others stay float32."""

    work_per_element: ClassVar[int] = 1
    """Roughly how many arithmetic operations it takes for each element of its first output."""

    @property
    def precision(self) -> Precision:
        return Precision.FULL

    @property
    def name(self) -> str:
        return type(self).__name__

    def operands(self, count: int) -> list[int]:
        """Which of `count` inputs a kernel reads from memory."""
        return [position for position in range(count) if position not in self.parameters]

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        return (inputs[0].dtype,)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        """The shape rule. Reading what is still unknown leaves the outputs' ranks unknown."""
        raise NotImplementedError

    def symbols(self, inputs: Types) -> Array | None:
        """What is known of a small integer output's contents, for the ops that compute shapes."""
        return None

    def work(self, inputs: Types, outputs: Types) -> int:
        """Roughly how many arithmetic operations it takes."""
        return outputs[0].nominal_count * self.work_per_element

    def traffic(self, inputs: Types, outputs: Types) -> int:
        """Roughly how many bytes it reads and writes."""
        return nominal_bytes((*inputs, *outputs))

    def rows(self, batch: Batch) -> Role | list[Role]:
        """The axis mapping: where the batch lies in all the outputs, or in each.

        It is asked only if an input has a role, no parameter has `Rows`, and no operand has `Counts`.
        """
        raise Unbatchable(f"is a {self.name}, which is not known to keep rows apart")

    def counts(self, batch: Batch) -> Array:
        """The mask of the result of an op on `Counts`. By default `symbols` moves that of input 0 about."""
        others = batch.inputs[1:]
        if all(tensor.is_constant for tensor in others):
            moved = self.symbols([TensorType.of(batch.mask(0).astype(INT64)), *others])
            if moved is not None:
                return moved.astype(bool).reshape(batch.output.sizes)
        raise Unbatchable(READS_COUNT)

    def infer(self, inputs: Types) -> tuple[TensorType, ...]:
        dtypes = self.dtypes(inputs)
        try:
            shapes = self.shapes(inputs)
        except NotYetKnown:
            return tuple(TensorType(dtype, None) for dtype in dtypes)
        for shape in shapes:
            check_shape(shape)
        return tuple(map(TensorType, dtypes, shapes))


def nominal_bytes(tensors: Types) -> int:
    total = 0
    for tensor in tensors:  # quicker than `sum`, and this runs for each layer at each new shape
        total += tensor.nominal_count * tensor.dtype.itemsize
    return total


def same_dtype(inputs: Types, kinds: str = "biuf") -> DType:
    """The dtype that all the inputs must share, which must be of one of numpy's `kinds`."""
    dtype = inputs[0].dtype
    for other in inputs[1:]:
        if other.dtype != dtype:
            raise ModelError(f"inputs must have one dtype, got {dtype} and {other.dtype}")
    if kind_of(dtype) not in kinds:
        raise ModelError(f"inputs cannot be {dtype}")
    return dtype


def require_rank(tensor: TensorType, rank: int, what: str, *, or_more: bool = False) -> None:
    if tensor.rank < rank or (tensor.rank > rank and not or_more):
        wanted = f"{rank} or more" if or_more else rank
        raise ModelError(f"{what} must have rank {wanted}, got {tensor}")


def require_shape(tensor: TensorType, shape: Shape, what: str) -> None:
    if tensor.rank != len(shape) or any(map(differ, tensor.shape, shape)):
        raise ModelError(f"{what} must be {show(shape)}, got {show(tensor.shape)}")


def require_one_element(tensor: TensorType, what: str) -> None:
    if tensor.dims is not None and differ(product(tensor.dims), 1):
        raise ModelError(f"{what} must have one element, got {tensor}")


def requested_shape(sizes: TensorType) -> Shape:
    """The shape that a vector of sizes asks for."""
    wanted = sizes.elements()
    if any(isinstance(dim, int) and dim < 0 for dim in wanted):
        raise ModelError(f"{show(wanted)} is not a valid shape")
    return tuple(unknown() if dim is None else dim for dim in wanted)


def object_array(tensor: TensorType) -> Array:
    """The partly known contents of a small integer tensor, in its own shape."""
    if not tensor.is_small or tensor.dtype.kind != "i":
        raise NotYetKnown("not a small integer tensor")
    return np.array(tensor.elements(), object).reshape(tensor.sizes)
