"""What is known about a tensor before it is computed."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from trinn.errors import ModelError, UnsupportedError
from trinn.graph.dims import Dim, Shape, nominal, show

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL = np.dtype(np.bool_)
INT16 = np.dtype(np.int16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
EIGHT_BITS = np.dtype(np.int8), np.dtype(np.uint8)

SMALL = 64
"""The most elements that a tensor of sizes, axes or flags has. Such tensors are worked out on the host."""


class NotYetKnown(UnsupportedError):
    """A rank, some `sizes` or the contents of a `tensor` were asked for, but only a request decides them."""

    def __init__(self, message: str, *, tensor: TensorType | None = None, sizes: Shape = ()) -> None:
        super().__init__(message)
        self.tensor, self.sizes = tensor, sizes


def known_size(size: Dim) -> int:
    """For a lowering that cannot do without the number. It is then lowered once for each."""
    if not isinstance(size, int):
        raise NotYetKnown("a size of an input must be known when the model is loaded", sizes=(size,))
    return size


@dataclass(frozen=True)
class Quantization:
    """An integer `q` stands for `(q - zero_point) * scale`.

    There is one of each for a whole tensor, and `axis` is None, or one for each position along `axis`.
    """

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None


@dataclass(slots=True, eq=False)
class TensorType:
    """A dtype, and as much of the shape and the contents as is known. Never changed once made.

    `dims` is None where even the rank is unknown. `value` is the contents of a constant, or at bind
    of a tensor that the host has worked out. `symbols` is the partly known contents of a small integer
    tensor: an object array of ints, `Symbol`s (which are never negative) and None.
    """

    dtype: DType
    dims: Shape | None
    value: Array | None = None
    symbols: Array | None = None

    @staticmethod
    def of(array: Array) -> TensorType:
        return StaticType(array.dtype, array.shape, array)

    def __str__(self) -> str:
        return f"{self.dtype} {'of any shape' if self.dims is None else show(self.dims)}"

    @property
    def shape(self) -> Shape:
        if self.dims is None:
            raise NotYetKnown("the rank of an input must be known when the model is loaded")
        return self.dims

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        return self.dims is not None and all(isinstance(dim, int) for dim in self.dims)

    @property
    def is_constant(self) -> bool:
        return self.value is not None

    @property
    def is_small(self) -> bool:
        return self.is_static and math.prod(self.sizes) <= SMALL

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of a static type, as every type is at bind."""
        return cast("tuple[int, ...]", self.dims)

    @property
    def nbytes(self) -> int:
        """The size of a static type."""
        return math.prod(self.sizes) * self.dtype.itemsize

    @property
    def nominal_count(self) -> int:
        """The number of elements, with a guess for each unknown size."""
        return SMALL if self.dims is None else math.prod(map(nominal, self.dims))

    @property
    def array(self) -> Array:
        return cast("Array", self.known().value)

    def known(self) -> TensorType:
        """This type, if it is a constant's."""
        if not self.is_constant:
            raise NotYetKnown("an input must be a constant", tensor=self)
        return self

    def integers(self) -> list[int]:
        """The contents of a fully known integer tensor, flattened."""
        self._require_integers()
        return cast("list[int]", self.array.ravel().tolist())

    def elements(self) -> list[Dim | None]:
        """The contents of an integer tensor, flattened, with None for each unknown element."""
        if self.value is not None:
            return [*self.integers()]
        self._require_integers()
        if self.symbols is not None:
            return list(self.symbols.ravel())
        if not self.is_small:
            message = "the length of an input must be known when the model is loaded"
            raise NotYetKnown(message, tensor=self, sizes=self.dims or ())
        return [None] * math.prod(self.sizes)

    def _require_integers(self) -> None:
        if self.dtype.kind not in "iu":
            raise ModelError(f"sizes and axes must be integers, got {self.dtype}")


class StaticType(TensorType):
    """A type whose sizes are all known, as in a binding. It stores what rules and kernels ask many times."""

    __slots__ = "nbytes", "nominal_count", "rank", "shape", "sizes"
    is_static = True

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    rank: int
    nominal_count: int
    nbytes: int

    def __init__(self, dtype: DType, dims: Any, value: Array | None = None, symbols: None = None) -> None:
        self.dtype, self.value, self.symbols = dtype, value, symbols
        self.dims = self.shape = self.sizes = dims
        self.rank, self.nominal_count = len(dims), math.prod(dims)
        self.nbytes = self.nominal_count * dtype.itemsize
