"""How kernels tell of a bad index or an overflow: see `Report` in `cl/common.cl`."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from trinn.backends.opencl.devices import pinned_bytes
from trinn.backends.opencl.native import Table, row
from trinn.backends.opencl.tiles import MOST_SLICED_TILES
from trinn.graph.types import Array

_REPORT = np.dtype([("complaint", np.int32), ("detail", np.int64)], align=True)
_SLOTS_AT_ONCE = 64


class Complaint(NamedTuple):
    """What one launch may report. The message has a place for the report's detail."""

    number: int
    message: str


class Slot(NamedTuple):
    """Pinned memory for one report, and the calls that move it there and let later kernels start afresh."""

    report: Array
    fetching: Table


class Reports:
    """The one report that the kernels of `queue` share, since they run in order."""

    def __init__(self, queue: cl.CommandQueue, side_queue: cl.CommandQueue) -> None:
        self._queue, self._side_queue = queue, side_queue
        self._numbers = itertools.count()
        self._slots: list[Slot] = []
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        self.buffer = cl.Buffer(queue.context, flags, hostbuf=bytes(_REPORT.itemsize + 4 * MOST_SLICED_TILES))

    def complaint(self, message: str) -> Complaint:
        """Its number is a positive int, and tells it from the others of a task."""
        return Complaint(1 + next(self._numbers) % (2**31 - 1), message)

    def fetch(self) -> Slot:
        """A slot that holds the report once the queue has done all that it now has."""
        if not self._slots:
            self._add_slots()
        slot = self._slots.pop()
        slot.fetching.replay()
        return slot

    def read(self, slot: Slot) -> tuple[int, int]:
        """Frees a slot that has been filled, and gives the complaint's number, or 0, and the detail."""
        self._slots.append(slot)
        number, detail = slot.report.item()
        return number, detail

    def _add_slots(self) -> None:
        """They are pinned, since a driver may wait for the device before it copies to other memory."""
        memory = pinned_bytes(self._side_queue, _SLOTS_AT_ONCE * _REPORT.itemsize)
        memory[:] = 0
        blank, *reports = memory.view(_REPORT).reshape(-1, 1)
        place = self._queue.int_ptr, self.buffer.int_ptr, False, 0, _REPORT.itemsize
        clear = row("clEnqueueWriteBuffer", *place, blank.ctypes.data)
        for report in reports:
            read = row("clEnqueueReadBuffer", *place, report.ctypes.data)
            self._slots.append(Slot(report, Table([[read, clear]])))
