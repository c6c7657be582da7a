"""What steps are made of, and the commands that copy. `launches` makes those that run kernels."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple, TypeAlias

from trinn.backends.opencl.native import Rows, row
from trinn.backends.opencl.reports import Complaint
from trinn.backends.tensor import Tensor

LARGE_TRANSFER = 1 << 20
"""A smaller copy takes less time in line with the kernels than an event between two queues does."""

QUEUE = 0
"""Stands for the queue, which a task fills in."""


class Lane(IntEnum):
    """The queue that a command goes to."""

    KERNELS = 0
    UPLOADS = 1
    DOWNLOADS = 2


class Command(NamedTuple):
    """Rows of a native table, the last of which enqueues something. `owned` keeps what they point to."""

    rows: Rows
    lane: Lane = Lane.KERNELS
    owned: object = None
    complaint: Complaint | None = None


Step: TypeAlias = tuple[Command, ...]


def transfer(host: Tensor, device: Tensor, *, is_upload: bool) -> Command:
    """A copy between a tensor in host memory and one on the device."""
    assert host.buffer is not None and device.buffer is not None
    assert not host.gap and not device.gap
    handle, nbytes = device.buffer.handle, host.type.nbytes
    function = "clEnqueueWriteBuffer" if is_upload else "clEnqueueReadBuffer"
    own_lane = Lane.UPLOADS if is_upload else Lane.DOWNLOADS
    return Command(
        [row(function, QUEUE, handle.int_ptr, False, device.offset, nbytes, host.address)],
        own_lane if nbytes >= LARGE_TRANSFER else Lane.KERNELS,
        owned=(host.buffer.handle, handle),
    )


def copy(source: Tensor, target: Tensor) -> Command:
    """A copy from one buffer of the device to another."""
    assert source.buffer is not None and target.buffer is not None
    handles = source.buffer.handle, target.buffer.handle
    places = *(handle.int_ptr for handle in handles), source.offset, target.offset
    return Command([row("clEnqueueCopyBuffer", QUEUE, *places, source.type.nbytes)], owned=handles)
