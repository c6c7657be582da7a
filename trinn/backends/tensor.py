"""Storage, and the one tensor type that fronts it on every backend."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trinn.graph.dims import row_major_strides
from trinn.graph.types import Array, DType, TensorType

ALIGNMENT = 64
"""A host buffer starts on a cache line, and is followed by a spare one, which vector loads may read."""


@dataclass(slots=True, eq=False)
class Buffer:
    """One allocation. `handle` is the backend's own object; in host memory it is an array of bytes."""

    handle: Any
    nbytes: int
    address: int = 0


def host_buffer(nbytes: int) -> Buffer:
    return aligned_buffer(np.empty(nbytes + 2 * ALIGNMENT, np.uint8))


def aligned_buffer(raw: Array) -> Buffer:
    """A host buffer inside an array of bytes that is two cache lines longer."""
    start, nbytes = -raw.ctypes.data % ALIGNMENT, raw.size - 2 * ALIGNMENT
    return Buffer(raw[start : start + nbytes], nbytes, raw.ctypes.data + start)


@dataclass(slots=True, eq=False)
class Tensor:
    """A static type and, from `offset` bytes into `buffer`, its elements in row-major order.

    A row is a run along the last axis. Rows are contiguous, except in a part of a wider tensor, where
    `gap` elements of other tensors follow each. An op's parameter has a value in its type and no buffer.

    The shape of an image is always [batch, height, width, channels]. Where `channels_first`, its
    elements lie in memory as those of `array.transpose(0, 3, 1, 2)` would.
    """

    type: TensorType
    buffer: Buffer | None = None
    offset: int = 0
    gap: int = 0
    channels_first: bool = False

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.dims  # type: ignore[return-value]  # as `sizes`, less two calls on a hot path

    @property
    def size(self) -> int:
        return math.prod(self.type.sizes)

    @property
    def pitch(self) -> int:
        """The number of elements from the start of one row to the start of the next."""
        return (self.shape[-1] if self.shape else 1) + self.gap

    @property
    def address(self) -> int:
        """Where a tensor in host memory starts."""
        assert self.buffer is not None
        return self.buffer.address + self.offset

    @property
    def array(self) -> Array:
        """A tensor in host memory as a numpy view, or a parameter's value."""
        if self.buffer is None:
            return self.type.array
        if self.channels_first:
            batch, height, width, channels = self.shape
            planes: Array = np.ndarray(
                (batch, channels, height, width), self.dtype, self.buffer.handle, self.offset
            )
            return planes.transpose(0, 2, 3, 1)
        if not self.gap:
            return np.ndarray(self.shape, self.dtype, self.buffer.handle, self.offset)
        strides = [step * self.dtype.itemsize for step in row_major_strides((*self.shape[:-1], self.pitch))]
        return np.ndarray(self.shape, self.dtype, self.buffer.handle, self.offset, strides)


def stand_ins(tensors: Sequence[Tensor], buffer_for: Callable[[int], Buffer]) -> list[Tensor]:
    """Like `tensors`, but each at the start of a buffer that tells its position among them."""
    return [
        Tensor(tensor.type, buffer_for(position) if tensor.buffer else None, 0, tensor.gap)
        for position, tensor in enumerate(tensors)
    ]
