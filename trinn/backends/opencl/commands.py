"""What steps are made of: launches of kernels, and copies, each as the calls that enqueue it."""

from __future__ import annotations

import ctypes
import struct
from enum import IntEnum
from typing import NamedTuple, TypeAlias

import numpy as np
import pyopencl as cl

from trinn.backends.opencl.calls import Argument, Call, Check, Struct
from trinn.backends.opencl.native import row
from trinn.backends.opencl.programs import Programs
from trinn.backends.opencl.reports import Complaint, Reports
from trinn.backends.tensor import Tensor

LARGE_TRANSFER = 1 << 20
"""A smaller copy takes less time in line with the kernels than an event between two queues does."""

_QUEUE = 0
"""Stands for the queue, which a task fills in."""


class Lane(IntEnum):
    """The queue that a command goes to."""

    KERNELS = 0
    UPLOADS = 1
    DOWNLOADS = 2


class Command(NamedTuple):
    """Rows of a native table, the last of which enqueues something. `owned` keeps what they point to."""

    rows: list[bytes]
    lane: Lane = Lane.KERNELS
    owned: object = None
    complaint: Complaint | None = None


Step: TypeAlias = tuple[Command, ...]


def launch(programs: Programs, reports: Reports, call: Call) -> Command:
    """Launches share kernel objects, and set every argument each time, which costs next to nothing."""
    kernel = programs.kernel(call.source, call.entry).int_ptr
    arguments = _Arguments(programs.context, reports)
    for argument in call.arguments:
        arguments.add(argument)
    sizes = struct.pack("NN", call.groups * call.source.threads, call.source.threads)
    memory = ctypes.create_string_buffer(b"".join([sizes, *map(_padded, arguments.values)]))
    start = ctypes.addressof(memory)
    rows, address = [], start + len(sizes)
    for position, value in enumerate(arguments.values):
        rows.append(row("clSetKernelArg", kernel, position, len(value), address))
        address += len(value) + -len(value) % 8
    rows.append(row("clEnqueueNDRangeKernel", _QUEUE, kernel, 1, 0, start, start + len(sizes) // 2))
    return Command(rows, owned=(memory, arguments.buffers), complaint=arguments.complaint)


def transfer(host: Tensor, device: Tensor, *, is_upload: bool) -> Command:
    """A copy between a tensor in host memory and one on the device."""
    assert host.buffer is not None and device.buffer is not None
    assert not host.gap and not device.gap
    handle, nbytes = device.buffer.handle, host.type.nbytes
    function = "clEnqueueWriteBuffer" if is_upload else "clEnqueueReadBuffer"
    own_lane = Lane.UPLOADS if is_upload else Lane.DOWNLOADS
    return Command(
        [row(function, _QUEUE, handle.int_ptr, False, device.offset, nbytes, host.address)],
        own_lane if nbytes >= LARGE_TRANSFER else Lane.KERNELS,
        owned=(host.buffer.handle, handle),
    )


def copy(source: Tensor, target: Tensor) -> Command:
    """A copy from one buffer of the device to another."""
    assert source.buffer is not None and target.buffer is not None
    handles = source.buffer.handle, target.buffer.handle
    places = *(handle.int_ptr for handle in handles), source.offset, target.offset
    return Command([row("clEnqueueCopyBuffer", _QUEUE, *places, source.type.nbytes)], owned=handles)


class _Arguments:
    """Turns a call's arguments into the bytes of each of the kernel's parameters."""

    def __init__(self, context: cl.Context, reports: Reports) -> None:
        self.values: list[bytes] = []
        self.buffers: list[cl.Buffer] = []
        self.complaint: Complaint | None = None
        self._context = context
        self._reports = reports

    def add(self, argument: Argument | Struct) -> None:
        if not isinstance(argument, Struct):
            if value := self._take(argument):
                self.values.append(value)
            return
        position, fields = len(self.values), b""
        for field in argument.fields:
            value = self._take(field)
            alignment = 4 if isinstance(field, bytes) else len(value) or 1
            fields += bytes(-len(fields) % alignment) + value
        self.values.insert(position, _padded(fields))

    def _take(self, argument: Argument) -> bytes:
        """Adds the argument's buffer, if it has one, and gives the rest of it."""
        match argument:
            case bytes():
                return argument
            case int():
                return struct.pack("i", argument)
            case Tensor():
                self._add_buffer(argument.buffer.handle if argument.buffer else None)
                return struct.pack("Q", argument.offset)
            case Check(message=""):
                self._add_buffer(None)
                return struct.pack("i", 0)
            case Check():
                self.complaint = self._reports.complaint(argument.message)
                self._add_buffer(self._reports.buffer)
                return struct.pack("i", self.complaint.number)
            case np.generic():
                return argument.tobytes()
            case None:
                self._add_buffer(None)
            case _:
                flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
                self._add_buffer(cl.Buffer(self._context, flags, hostbuf=np.ascontiguousarray(argument)))
        return b""

    def _add_buffer(self, buffer: cl.Buffer | None) -> None:
        self.values.append(struct.pack("P", 0 if buffer is None else buffer.int_ptr))
        if buffer is not None:
            self.buffers.append(buffer)


def _padded(value: bytes) -> bytes:
    """To the alignment of a `ulong`."""
    return value + bytes(-len(value) % 8)
