"""One run of a task: how it is put on the queues, and what is learnt when it has ended."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from trinn.backends.gpu.commands import Lane
from trinn.backends.gpu.driver import Driver
from trinn.backends.gpu.reports import Receipt, Reports
from trinn.backends.gpu.tasks import Part, Task
from trinn.backends.interface import Span, Token
from trinn.errors import DeviceError, KernelError


class Mark(NamedTuple):
    """An event that follows all that a job has put on one lane."""

    lane: Lane
    event: object


class _Enqueued(NamedTuple):
    """A part of a task, when the host began it, and the receipt for its report."""

    part: Part
    began: float
    receipt: Receipt | None


def moved_between(spans: Sequence[Span], began: float, ended: float) -> list[Span]:
    """Move spans into the time that the host waited, since a busy machine upsets the matching of clocks."""
    first, last = min(span.start for span in spans), max(span.end for span in spans)
    shift = max(began - first, min(ended - last, 0.0))
    return [span._replace(start=span.start + shift, end=span.end + shift) for span in spans]


class Job(Token):
    def __init__(self, task: Task, after: Sequence[Job] = (), *, report: bool = False) -> None:
        super().__init__()
        self.report = report
        self.cancelled = ctypes.c_bool(False)
        self.frontier: list[Mark] = []
        """What comes next must follow these: its own last mark, or before that, those of `after`."""

        self.is_enqueued = False
        self.due = math.inf
        """When it will end if it takes as long as the task's last run."""

        self._task = task
        self._after = after
        self._enqueued: list[_Enqueued] = []

    @property
    def has_commands(self) -> bool:
        return bool(self._enqueued)

    @property
    def is_quick(self) -> bool:
        return self._task.starts_quickly()

    def enqueue(self, driver: Driver, reports: Reports) -> None:
        """Once it fails or is cancelled, nothing more of it is enqueued."""
        self.frontier = [mark for earlier in self._after for mark in earlier.frontier]
        self._after, self.due = (), time.perf_counter() + self._task.seconds
        try:
            for part in self._task.parts:
                if not self.cancelled and self.error is None:
                    self._enqueue(part, driver, reports)
        except Exception as error:  # no mark may follow its commands, so only a wait shows their end
            self._fail(error)
            driver.finish()
        self.is_enqueued = True

    def _enqueue(self, part: Part, driver: Driver, reports: Reports) -> None:
        if awaited := [mark.event for mark in self.frontier if mark.lane != part.lane]:
            driver.follow(part.lane, awaited)
        began = time.perf_counter()
        try:
            self._task.start(part, self.cancelled)
        except (DeviceError, MemoryError) as error:
            self._fail(error, self._task.failed_step(part))
        finally:  # whatever happens, the job must outlast what the device is doing for it
            receipt = reports.fetch() if part.may_complain else None
            self.frontier = [Mark(part.lane, driver.mark(part.lane))]
            self._enqueued.append(_Enqueued(part, began, receipt))

    def has_ended(self, driver: Driver, reports: Reports) -> bool:
        """Whether the device is done with all that was enqueued. If so, its errors and spans are noted."""
        try:
            if not all(driver.has_happened(mark.event) for mark in self.frontier):
                return False
            self._take_results(reports)
        except Exception as error:
            self._fail(error)
            driver.finish()  # another lane may still be at work
        self.frontier, self._enqueued = [], []
        return True

    def _take_results(self, reports: Reports) -> None:
        for part, began, receipt in self._enqueued:
            number, detail = (0, 0) if receipt is None else reports.read(receipt)
            if number:
                step, message = self._task.complaints[number - 1]
                self._fail(KernelError(message.format(detail)), step)
            if spans := self._task.spans(part, began):
                self.spans += moved_between(spans, began, time.perf_counter())
        if self._enqueued and not self.cancelled and self.error is None:
            self._task.seconds = time.perf_counter() - self._enqueued[0].began

    def _fail(self, error: Exception, step: int | None = None) -> None:
        if self.error is None:
            self.error, self.failed_step = error, step
