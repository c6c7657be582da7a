"""What steps are made of: kernels with their arguments set, and copies to and from the host."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl

from trinn.backends.opencl.calls import Call, IndexCheck
from trinn.backends.opencl.programs import Programs
from trinn.backends.tensor import Tensor
from trinn.errors import KernelError
from trinn.graph.types import Array

LARGE_TRANSFER = 1 << 20
"""A smaller copy takes less time in line with the kernels than an event between two queues does."""


class Lane(IntEnum):
    """The queue that a command goes to."""

    KERNELS = 0
    UPLOADS = 1
    DOWNLOADS = 2


class Fault:
    """Where a kernel reports a bad index: a flag, and the index."""

    def __init__(self, context: cl.Context, size: int) -> None:
        self.buffer = _filled_buffer(context, np.zeros(2, np.int64))
        self._size = size

    def take(self, queue: cl.CommandQueue) -> KernelError | None:
        """What a kernel that has ended reported, after which the next run starts afresh."""
        report = np.empty(2, np.int64)
        cl.enqueue_copy(queue, report, self.buffer)
        if not report[0]:
            return None
        cl.enqueue_copy(queue, self.buffer, np.zeros_like(report))
        return KernelError(f"index {report[1]} is out of range for a size of {self._size}")


class Launch:
    """A call with a kernel object of its own, so that its arguments are set once and never shared."""

    lane = Lane.KERNELS

    def __init__(self, programs: Programs, call: Call) -> None:
        self.name = call.entry
        self.fault: Fault | None = None
        self._kernel = cl.Kernel(programs.get(call.source), call.entry)
        self._sizes = (call.groups * call.source.threads,), (call.source.threads,)
        self._values: list[Any] = []  # a kernel object does not keep its buffers alive
        for argument in call.arguments:
            if isinstance(argument, Tensor):
                self._values += [
                    argument.buffer and argument.buffer.handle,
                    struct.pack("Q", argument.offset),
                ]
            elif isinstance(argument, IndexCheck):
                self.fault = Fault(programs.context, argument.size)
                self._values.append(self.fault.buffer)
            elif isinstance(argument, np.ndarray):
                self._values.append(_filled_buffer(programs.context, argument))
            else:
                self._values.append(struct.pack("i", argument) if isinstance(argument, int) else argument)
        # `set_arg` finds out that a value is no buffer by catching an exception, which doubles a bind's time.
        for position, value in enumerate(self._values):
            if isinstance(value, bytes | np.generic):
                self._kernel._set_arg_buf(position, value)  # type: ignore[attr-defined]
            else:
                self._kernel.set_arg(position, value)

    def enqueue(self, queue: cl.CommandQueue, after: Sequence[cl.Event]) -> cl.Event:
        return cl.enqueue_nd_range_kernel(queue, self._kernel, *self._sizes, None, after or None)


@dataclass(frozen=True, eq=False)
class Transfer:
    """A copy between a tensor in host memory and one on the device."""

    host: Tensor
    device: Tensor
    is_upload: bool
    fault = None

    @property
    def lane(self) -> Lane:
        if self.host.type.nbytes < LARGE_TRANSFER:
            return Lane.KERNELS
        return Lane.UPLOADS if self.is_upload else Lane.DOWNLOADS

    def enqueue(self, queue: cl.CommandQueue, after: Sequence[cl.Event]) -> cl.Event:
        assert self.host.buffer is not None and self.device.buffer is not None
        assert not self.host.gap and not self.device.gap
        host = self.host.buffer.handle[self.host.offset : self.host.offset + self.host.type.nbytes]
        device, offset = self.device.buffer.handle, self.device.offset
        if self.is_upload:
            return cl.enqueue_copy(queue, device, host, dst_offset=offset, wait_for=after, is_blocking=False)
        return cl.enqueue_copy(queue, host, device, src_offset=offset, wait_for=after, is_blocking=False)


@dataclass(frozen=True, eq=False)
class Copy:
    """A copy from one buffer of the device to another."""

    source: Tensor
    target: Tensor
    fault = None
    lane = Lane.KERNELS

    def enqueue(self, queue: cl.CommandQueue, after: Sequence[cl.Event]) -> cl.Event:
        source, target = self.source, self.target
        assert source.buffer is not None and target.buffer is not None
        return cl.enqueue_copy(
            queue,
            target.buffer.handle,
            source.buffer.handle,
            src_offset=source.offset,
            dst_offset=target.offset,
            byte_count=source.type.nbytes,
            wait_for=after,
        )


Step: TypeAlias = tuple[Launch | Copy | Transfer, ...]


def _filled_buffer(context: cl.Context, array: Array) -> cl.Buffer:
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    return cl.Buffer(context, flags, hostbuf=np.ascontiguousarray(array))
