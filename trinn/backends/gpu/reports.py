"""How kernels tell of a bad index or an overflow: see `Report` in `cl/common.cl`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from trinn.backends.gpu.commands import CommandTemplate, Direction
from trinn.backends.gpu.driver import Driver
from trinn.backends.gpu.tasks import Task
from trinn.backends.gpu.tiles import MOST_SLICED_TILES
from trinn.backends.tensor import Buffer, Tensor
from trinn.graph.types import Array, TensorType

_REPORT = np.dtype([("complaint", np.int32), ("detail", np.int64)], align=True)
_BYTES = TensorType(np.dtype(np.uint8), (_REPORT.itemsize,))
_RECEIPTS_AT_ONCE = 64


class Receipt(NamedTuple):
    """Pinned memory for one report, and the task that moves it there and lets later kernels start afresh."""

    report: Array
    fetching: Task


class Reports:
    """The one report that a device's kernels share, since they run in order."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._receipts: list[Receipt] = []
        nbytes = _REPORT.itemsize + 4 * MOST_SLICED_TILES
        self.buffer = driver.allocate(nbytes, np.zeros(nbytes, np.uint8))

    def fetch(self) -> Receipt:
        """A receipt that holds the report once the kernels' queue has done all that it now has."""
        if not self._receipts:
            self._add_receipts()
        receipt = self._receipts.pop()
        receipt.fetching.start(receipt.fetching.parts[0])
        return receipt

    def read(self, receipt: Receipt) -> tuple[int, int]:
        """Frees a receipt that has been filled, and gives the complaint's number, or 0, and the detail."""
        number, detail = receipt.report.item()
        self._receipts.append(receipt)  # only now, since another thread may take it at once
        return number, detail

    def _add_receipts(self) -> None:
        """They are pinned, since a driver may wait for the device before it copies to other memory."""
        memory = self._driver.pin(_RECEIPTS_AT_ONCE * _REPORT.itemsize)
        memory[:] = 0
        blank, *reports = memory.view(_REPORT).reshape(-1, 1)
        read, clear, on_device = CommandTemplate(), CommandTemplate(), Tensor(_BYTES, self.buffer)
        self._driver.write_copy(read, Direction.DOWN, _REPORT.itemsize)
        self._driver.write_copy(clear, Direction.UP, _REPORT.itemsize)
        for report in reports:
            steps = [read([on_device, _on_host(report)]), clear([_on_host(blank), on_device])]
            self._receipts.append(Receipt(report, self._driver.record(steps, traced=False)))


def _on_host(report: Array) -> Tensor:
    return Tensor(_BYTES, Buffer(report, report.nbytes, report.ctypes.data))
