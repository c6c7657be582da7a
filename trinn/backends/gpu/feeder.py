"""The thread that puts work on a device's queues, and that notices when it has ended."""

from __future__ import annotations

import queue
import socket
import sys
import threading
import time
from collections import deque

from trinn.backends.doorbell import ring
from trinn.backends.gpu.commands import Lane
from trinn.backends.gpu.driver import Driver
from trinn.backends.gpu.jobs import Job
from trinn.backends.gpu.reports import Reports
from trinn.backends.interface import Token

# Waiting for an event spins a core on some drivers, and a callback costs a thread, so events are polled.
# A pause is a share of the time that the work has taken so far, which bounds how late its end is seen.
# Pauses also shrink round the time at which it is due.
PAUSE_SHARE = 1 / 32
SHORTEST_PAUSE, LONGEST_PAUSE = 20e-6, 2e-3

POLLS = sys.platform != "win32"
"""Windows rounds a timed wait up to 15.6 ms, so there a thread for each lane waits for its events."""

_WAKE = object()


class _Watcher:
    """A thread that waits for the events of one lane in turn, and wakes the feeder after each."""

    def __init__(self, name: str, driver: Driver, feeder: queue.Queue[object]) -> None:
        self.events: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, args=[driver, feeder], name=name, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.events.put(None)
        self._thread.join()

    def _work(self, driver: Driver, feeder: queue.Queue[object]) -> None:
        while (event := self.events.get()) is not None:
            driver.wait(event)
            feeder.put(_WAKE)


class Feeder:
    """Runs jobs on one in-order queue for each `Lane`, with events between them.

    Nothing waits for the device, so one request's copies overlap another's kernels.
    """

    def __init__(self, name: str, driver: Driver, reports: Reports, doorbell: socket.socket) -> None:
        self._driver = driver
        self._reports = reports
        self._doorbell = doorbell
        self._uncollected: set[Job] = set()
        # Not `SimpleQueue`, whose `get` waits for ever if its timeout runs out before the wait begins.
        self._waiting: queue.Queue[object] = queue.Queue()
        self._watchers = [] if POLLS else [_Watcher(f"{name}-{n}", driver, self._waiting) for n in Lane]
        self._running: list[Job] = []
        self._ended: deque[Job] = deque()
        self._last_progress = 0.0
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return not self._uncollected

    def submit(self, job: Job) -> None:
        """Waking the thread takes longer than launching a graph does, so the caller starts what is quick."""
        if job.is_quick and all(other.is_enqueued for other in self._uncollected):
            job.enqueue(self._driver, self._reports)
        self._uncollected.add(job)
        self._waiting.put(job)

    def collect(self) -> list[Token]:
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        self._uncollected.difference_update(ended)
        return [*ended]

    def run_here(self, job: Job) -> None:
        """Run a job to its end on the calling thread, which may spin. The feeder must be idle."""
        try:
            job.enqueue(self._driver, self._reports)
        finally:  # even after Ctrl-C, memory may be reused only once the device is done with it
            while not job.has_ended(self._driver, self._reports):
                self._driver.wait(job.frontier[0].event)

    def close(self) -> None:
        for job in self._uncollected:
            job.cancelled.value = True
        self._waiting.put(None)
        self._thread.join()
        for watcher in self._watchers:
            watcher.close()

    def _work(self) -> None:
        while self._feed_next():
            self._retire()
        while self._running:
            if self._watchers:
                self._waiting.get()
            else:
                time.sleep(self._pause())
            self._retire()

    def _feed_next(self) -> bool:
        """Start a job if one comes within a pause, or at any time if the device is idle. False at the end."""
        try:
            job = self._waiting.get(timeout=self._pause() if self._running and not self._watchers else None)
        except queue.Empty:
            return True
        if not isinstance(job, Job):
            return job is _WAKE
        if not job.is_enqueued:
            job.enqueue(self._driver, self._reports)
        for lane, event in job.frontier if self._watchers else ():
            self._watchers[lane].events.put(event)
        if not self._running:
            self._last_progress = time.perf_counter()
        self._running.append(job)
        return True

    def _pause(self) -> float:
        now = time.perf_counter()
        pause = min((now - self._last_progress) * PAUSE_SHARE, abs(self._running[0].due - now) / 4)
        return min(max(pause, SHORTEST_PAUSE), LONGEST_PAUSE)

    def _retire(self) -> None:
        """Jobs on one lane end in order, so the first that is still running spares a look at the rest."""
        busy: set[Lane] = set()
        for job in list(self._running):
            lanes = {mark.lane for mark in job.frontier}
            if (busy & lanes if job.has_commands else busy) or not job.has_ended(self._driver, self._reports):
                busy |= lanes
                continue
            self._running.remove(job)
            self._last_progress = time.perf_counter()
            self._ended.append(job)
            has_more = self._running or not (self._watchers or self._waiting.empty())  # a wake is no job
            if job.report or job.error or not has_more:
                ring(self._doorbell)
