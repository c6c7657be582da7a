"""Storage, and the one tensor type that fronts it on every backend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trinn.graph.dims import row_major_strides
from trinn.graph.pages import ALIGNMENT
from trinn.graph.types import Array, DType, TensorType


@dataclass(slots=True, eq=False)
class Buffer:
    """One allocation. `handle` is the backend's own object; in host memory it is an array of bytes.

    `address` is the number by which native code knows it: in host memory, where it starts.
    """

    handle: Any
    nbytes: int
    address: int = 0
    on_host: Array | None = None
    """The same bytes as the host sees them, if they are a device's and it `Config.shares_memory`."""


def host_buffer(nbytes: int) -> Buffer:
    return aligned_buffer(np.empty(nbytes + 2 * ALIGNMENT, np.uint8))


def aligned_buffer(raw: Array) -> Buffer:
    """A host buffer inside an array of bytes that is two cache lines longer."""
    start, nbytes = -raw.ctypes.data % ALIGNMENT, raw.size - 2 * ALIGNMENT
    return Buffer(raw[start : start + nbytes], nbytes, raw.ctypes.data + start)


@dataclass(slots=True, eq=False, init=False)
class Tensor:
    """A static type, and where its elements lie: from `offset` bytes into `buffer`, `strides` apart.

    A tensor is dense and in row-major order, unless it is a view of some columns of a wider tensor. It then
    has that tensor's strides, which leave a `gap` after each row. A row is a run along the last axis.
    An op's parameter has a value in its type, and no buffer. A tensor is never changed once made.

    The shape of an image is always [batch, height, width, channels]. Where `channels_first`, its
    elements lie in memory as those of `array.transpose(0, 3, 1, 2)` would.
    """

    type: TensorType
    buffer: Buffer | None
    offset: int
    view_strides: tuple[int, ...] | None
    channels_first: bool

    dtype: DType = field(init=False, repr=False)
    shape: tuple[int, ...] = field(init=False, repr=False)
    address: int = field(init=False, repr=False)
    """Where a tensor in host memory starts."""

    def __init__(
        self,
        type: TensorType,
        buffer: Buffer | None = None,
        offset: int = 0,
        view_strides: tuple[int, ...] | None = None,
        channels_first: bool = False,
    ) -> None:
        self.type, self.dtype, self.shape = type, type.dtype, type.sizes
        self.buffer, self.offset = buffer, offset
        self.view_strides, self.channels_first = view_strides, channels_first
        if buffer is not None:
            self.address = buffer.address + offset if offset else buffer.address

    @property
    def size(self) -> int:
        return self.type.nominal_count

    @property
    def strides(self) -> tuple[int, ...]:
        """The number of elements from one position to the next, along each axis."""
        if self.channels_first:
            _, height, width, channels = self.shape
            return channels * height * width, width, 1, height * width
        return self.view_strides or row_major_strides(self.shape)

    @property
    def pitch(self) -> int:
        """The number of elements from the start of one row to the start of the next."""
        if self.view_strides and len(self.view_strides) > 1:
            return self.view_strides[-2]
        return self.shape[-1] if self.shape else 1

    @property
    def gap(self) -> int:
        """The number of other tensors' elements that follow each row."""
        return self.pitch - self.shape[-1] if self.view_strides else 0

    @property
    def array(self) -> Array:
        """A tensor in host memory as a numpy view, or a parameter's value."""
        if self.buffer is None:
            return self.type.array
        is_dense = not self.view_strides and not self.channels_first
        strides = None if is_dense else [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, self.buffer.handle, self.offset, strides)


def strides_with_pitch(shape: Sequence[int], pitch: int) -> tuple[int, ...]:
    """The strides of a tensor whose rows start `pitch` elements apart."""
    return row_major_strides((*shape[:-1], pitch))
