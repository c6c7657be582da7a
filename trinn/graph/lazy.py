"""Large constants that are read or computed only while someone looks at them.

So a load holds one weight at a time in the form that its file has, and the others only once they are packed.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from trinn.graph.pages import empty_weights
from trinn.graph.types import Array, DType, StaticType, TensorType

FEWEST_BYTES = 1 << 15
"""A smaller constant is simply kept."""

_MOST_MAKINGS = _LONGEST_CHAIN = 8
"""Beyond these a constant is kept, so that no file can have the same work done without end."""


class LazyType(StaticType):
    """The type of a constant that `make` gives, at the end of a `chain` of so many lazy ones.

    It is made again only once its memory is gone. One load uses it, from one thread at a time.
    """

    __slots__ = "_kept", "_latest", "_make", "_makings", "_owner", "_place", "chain", "mark"
    is_constant = True

    def __init__(
        self, dtype: DType, shape: Sequence[int], make: Callable[[], Array], chain: int, mark: Hashable
    ) -> None:
        super().__init__(dtype, tuple(shape))
        self._make: Callable[[], Array] | None = make
        self._latest: Callable[[], Array | None] = _gone
        self._owner: Callable[[], Array | None] = _gone
        self._makings, self.chain, self.mark = 0, chain, mark

    @property
    def value(self) -> Array | None:
        if self._make is None:
            return self._kept
        if (array := self._latest()) is None:
            array = self._made(self._make) if (owner := self._owner()) is None else self._view_of(owner)
            self._latest = weakref.ref(array)
        return array

    @value.setter
    def value(self, array: Array | None) -> None:
        self._kept, self._make = array, None

    def keep(self) -> None:
        """Hold the contents from now on, and no longer what they were made from."""
        self.value = self.array

    def _made(self, make: Callable[[], Array]) -> Array:
        """A slice of the result refers to the array that owns the memory, so that is watched too."""
        array, self._makings = make(), self._makings + 1
        owner = array.base if isinstance(array.base, np.ndarray) else array
        if owner.flags.c_contiguous:
            self._owner, self._place = (
                weakref.ref(owner),
                (array.ctypes.data - owner.ctypes.data, array.strides),
            )
        if self._makings == _MOST_MAKINGS:
            self.value = array
        return array

    def _view_of(self, owner: Array) -> Array:
        return np.ndarray(self.sizes, self.dtype, owner.reshape(-1).view(np.uint8), *self._place)


def _gone() -> Array | None:
    return None


def lazy(
    dtype: DType,
    shape: Sequence[int],
    make: Callable[[], Array],
    *sources: TensorType,
    mark: Hashable = None,
) -> TensorType:
    """The type of the constant that `make` reads or computes from `sources`. A small one is made at once.

    A `mark` is a sample of the sources, which spares comparing constants that have different ones.
    """
    chain = 1 + max((source.chain for source in sources if isinstance(source, LazyType)), default=0)
    if math.prod(shape) * dtype.itemsize < FEWEST_BYTES or chain > _LONGEST_CHAIN:
        return TensorType.of(make())
    return LazyType(dtype, shape, make, chain, mark)


def converted(source: TensorType, dtype: DType) -> TensorType:
    """The type of a constant's numbers in another dtype."""

    def convert() -> Array:
        array = empty_weights(source.sizes, dtype)
        with np.errstate(all="ignore"):
            np.copyto(array, source.array, "unsafe")
        return array

    return lazy(dtype, source.sizes, convert, source)
