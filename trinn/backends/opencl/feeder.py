"""The one thread that puts work on a device's queues, and that notices when it has ended."""

from __future__ import annotations

import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyopencl as cl

from trinn.backends.interface import Span, Token
from trinn.backends.opencl.commands import Fault, Lane, Step
from trinn.backends.opencl.devices import translating_errors
from trinn.backends.threaded import ring
from trinn.errors import DeviceError

# Waiting for an event spins a core on some drivers, and a callback costs a thread, so events are polled.
# A pause is a share of the time that the work has taken so far, which bounds how late its end is seen.
PAUSE_SHARE = 1 / 32
SHORTEST_PAUSE, LONGEST_PAUSE = 20e-6, 2e-3


class Mark(NamedTuple):
    """An enqueued command: its queue, its event, its step in the job, and when the host enqueued it."""

    lane: Lane
    event: cl.Event
    step: int
    enqueued: float


@dataclass(slots=True, eq=False)
class Job(Token):
    steps: Sequence[Step] = ()
    after: Sequence[Job] = ()
    report: bool = False
    cancelled: bool = False
    frontier: list[Mark] = field(default_factory=list)
    """What its next command must follow: its last one, or before that, the last ones of `after`."""

    marks: list[Mark] = field(default_factory=list)
    """Kept to the end, because dropping the event of an unfinished copy blocks with the GIL held."""

    faults: list[tuple[int, Fault]] = field(default_factory=list)

    def take_spans(self) -> None:
        """The device's own times, moved to the host's clock by the moment that both saw: the enqueue."""
        shift = max((mark.enqueued - mark.event.profile.queued * 1e-9 for mark in self.marks), default=0.0)
        self.spans += [
            Span(step, lane, event.profile.start * 1e-9 + shift, event.profile.end * 1e-9 + shift)
            for lane, event, step, _ in self.marks
        ]

    def fail(self, error: Exception, step: int | None = None) -> None:
        if self.error is None:
            self.error, self.failed_step = error, step


class Feeder:
    """Runs jobs on one in-order queue for each `Lane`, with events between them.

    Nothing waits for the device, so one request's copies overlap another's kernels.
    `side_queue` reads fault reports without getting in line behind later kernels.
    """

    def __init__(self, name: str, side_queue: cl.CommandQueue, doorbell: socket.socket, traced: bool) -> None:
        timing = cl.command_queue_properties.PROFILING_ENABLE if traced else 0
        self._queues = [cl.CommandQueue(side_queue.context, properties=timing) for _ in Lane]  # type: ignore[arg-type]
        self._traced = traced
        self._side_queue = side_queue
        self._doorbell = doorbell
        # Not `SimpleQueue`, whose `get` waits for ever if its timeout runs out before the wait begins.
        self._waiting: queue.Queue[Job | None] = queue.Queue()
        self._running: list[Job] = []
        self._ended: deque[Token] = deque()
        self._last_progress = 0.0
        self._closing = False
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._waiting.put(job)

    def collect(self) -> list[Token]:
        return [self._ended.popleft() for _ in range(len(self._ended))]

    def close(self) -> None:
        self._closing = True
        self._waiting.put(None)
        self._thread.join()

    def _work(self) -> None:
        while self._feed_next():
            self._retire()
        while self._running:
            time.sleep(self._pause())
            self._retire()

    def _feed_next(self) -> bool:
        """Start a job if one comes within a pause, or at any time if the device is idle. False at the end."""
        try:
            job = self._waiting.get(timeout=self._pause() if self._running else None)
        except queue.Empty:
            return True
        if job is None:
            return False
        self._enqueue(job)
        if not self._running:
            self._last_progress = time.perf_counter()
        self._running.append(job)
        return True

    def _enqueue(self, job: Job) -> None:
        job.frontier = [mark for earlier in job.after for mark in earlier.frontier]
        job.after = ()
        position = None
        try:
            with translating_errors("start an operation"):
                try:
                    for position, step in enumerate(job.steps):
                        if job.cancelled or self._closing:
                            return
                        self._start(job, position, step)
                finally:
                    if job.marks:
                        self._queues[job.marks[-1].lane].flush()
        except Exception as error:
            job.fail(error, position)

    def _start(self, job: Job, position: int, step: Step) -> None:
        for command in step:
            lane, awaited = command.lane, []
            for mark in job.frontier:
                if mark.lane != lane:
                    self._queues[mark.lane].flush()  # or the other queue might wait for ever
                    awaited.append(mark.event)
            enqueued = time.perf_counter()
            job.frontier = [Mark(lane, command.enqueue(self._queues[lane], awaited), position, enqueued)]
            job.marks += job.frontier
            if command.fault:
                job.faults.append((position, command.fault))

    def _pause(self) -> float:
        elapsed = time.perf_counter() - self._last_progress
        return min(max(elapsed * PAUSE_SHARE, SHORTEST_PAUSE), LONGEST_PAUSE)

    def _retire(self) -> None:
        """Jobs on one lane end in order, so the first that is still running spares a look at the rest."""
        busy: set[Lane] = set()
        for job in list(self._running):
            lanes = {mark.lane for mark in job.frontier}
            if (busy & lanes if job.marks else busy) or not self._has_ended(job):
                busy |= lanes
                continue
            self._running.remove(job)
            self._last_progress = time.perf_counter()
            self._ended.append(job)
            if job.report or job.error or (not self._running and self._waiting.empty()):
                ring(self._doorbell)
            job.steps, job.frontier, job.marks, job.faults = (), [], [], []  # slow, so after the ring

    def _has_ended(self, job: Job) -> bool:
        """Whether the device is done with all of `job` that was enqueued. If so, its errors are noted."""
        try:
            with translating_errors("finish an operation"):
                statuses = [mark.event.command_execution_status for mark in job.frontier]
                if any(status > cl.command_execution_status.COMPLETE for status in statuses):
                    return False
                if any(statuses):
                    raise DeviceError(f"an OpenCL kernel failed with status {min(statuses)}")
                if self._traced:
                    job.take_spans()
                for position, fault in job.faults:
                    if error := fault.take(self._side_queue):
                        job.fail(error, position)
        except Exception as error:
            job.fail(error)
        return True
