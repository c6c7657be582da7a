"""What every core op has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from trinn.errors import ModelError
from trinn.graph.dims import Shape, differ, product, show, unknown
from trinn.graph.limits import check_shape
from trinn.graph.types import Array, DType, NotYetKnown, TensorType

Types: TypeAlias = Sequence[TensorType]


@dataclass(frozen=True)
class Op:
    """A core op: attributes and one shape rule. It knows no file format and no backend.

    Kernels check nothing, so the rule raises `ModelError` for all that a file or a request can get wrong.
    """

    parameters: ClassVar[tuple[int, ...]] = ()
    """The inputs whose values the shape rule reads. The host works them out, and kernels get no buffer."""

    is_pure: ClassVar[bool] = True
    """Whether the same inputs always give the same outputs, so that they may be worked out once."""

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
        return outputs[0].nominal_count

    def infer(self, inputs: Types) -> tuple[TensorType, ...]:
        dtypes = self.dtypes(inputs)
        try:
            shapes = self.shapes(inputs)
        except NotYetKnown:
            return tuple(TensorType(dtype, None) for dtype in dtypes)
        for shape in shapes:
            check_shape(shape)
        return tuple(map(TensorType, dtypes, shapes))


def same_dtype(inputs: Types, kinds: str = "biuf") -> DType:
    """The dtype that all the inputs must share, which must be of one of numpy's `kinds`."""
    dtype = inputs[0].dtype
    for other in inputs[1:]:
        if other.dtype != dtype:
            raise ModelError(f"inputs must have one dtype, got {dtype} and {other.dtype}")
    if dtype.kind not in kinds:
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
