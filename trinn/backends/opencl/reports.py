"""How kernels tell of a bad index or an overflow: see `Report` in `cl/common.cl`."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from trinn.backends.opencl.devices import pinned_bytes
from trinn.backends.opencl.native import Table, row
from trinn.graph.types import Array

_REPORT = np.dtype([("complaint", np.int32), ("detail", np.int64)], align=True)
_SLOTS_AT_ONCE = 256


class Complaint(NamedTuple):
    """What one launch may report. The message has a place for the report's detail."""

    number: int
    message: str


class Reports:
    """The one report that a device's kernels share, since they run in order."""

    def __init__(self, side_queue: cl.CommandQueue) -> None:
        self._side_queue = side_queue
        self._numbers = itertools.count()
        self._slots: list[Array] = []
        self._blank = self._take_slot()
        self._blank[...] = 0
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        self.buffer = cl.Buffer(side_queue.context, flags, hostbuf=bytes(_REPORT.itemsize))

    def complaint(self, message: str) -> Complaint:
        """Its number is a positive int, and tells it from the others of a task."""
        return Complaint(1 + next(self._numbers) % (2**31 - 1), message)

    def fetch(self, queue: cl.CommandQueue) -> Array:
        """A slot to which `queue` will move the report, so that later kernels start afresh."""
        slot = self._take_slot()
        place = queue.int_ptr, self.buffer.int_ptr, False, 0, _REPORT.itemsize
        read = row("clEnqueueReadBuffer", *place, slot.ctypes.data)
        clear = row("clEnqueueWriteBuffer", *place, self._blank.ctypes.data)
        Table([[read, clear]]).replay()
        return slot

    def read(self, slot: Array) -> tuple[int, int]:
        """Frees a slot that has been filled, and gives the complaint's number, or 0, and the detail."""
        self._slots.append(slot)
        number, detail = slot.item()
        return number, detail

    def _take_slot(self) -> Array:
        """Slots are pinned, since a driver may wait for the device before it copies to other memory."""
        if not self._slots:
            memory = pinned_bytes(self._side_queue, _SLOTS_AT_ONCE * _REPORT.itemsize)
            self._slots += list(memory.view(_REPORT).reshape(-1, 1))
        return self._slots.pop()
