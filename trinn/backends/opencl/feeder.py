"""The one thread that puts work on a device's queue, and that notices when it has ended."""

from __future__ import annotations

import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyopencl as cl

from trinn.backends.interface import Span, Token
from trinn.backends.opencl.commands import Copy, Fault, Launch, Step, Transfer
from trinn.backends.opencl.devices import translating_errors
from trinn.backends.threaded import ring
from trinn.errors import DeviceError

# Waiting for an event spins a core on some drivers, and a callback costs a thread, so events are polled.
# A pause is a share of the time that the work has taken so far, which bounds how late its end is seen.
PAUSE_SHARE = 1 / 32
SHORTEST_PAUSE, LONGEST_PAUSE = 20e-6, 2e-3


@dataclass(slots=True, eq=False)
class Job(Token):
    steps: Sequence[Step] = ()
    report: bool = False
    cancelled: bool = False
    last_event: cl.Event | None = None
    faults: list[tuple[int, Fault]] = field(default_factory=list)
    timed: list[tuple[int, cl.Event, float]] = field(default_factory=list)
    """Under tracing, each command's step, its event, and when the host enqueued it."""

    def take_spans(self) -> None:
        """The device's own times, moved to the host's clock by the moment that both saw: the enqueue."""
        shift = max((at - event.profile.queued * 1e-9 for _, event, at in self.timed), default=0.0)
        self.spans += [
            Span(step, 0, event.profile.start * 1e-9 + shift, event.profile.end * 1e-9 + shift)
            for step, event, _ in self.timed
        ]

    def fail(self, error: Exception, step: int | None = None) -> None:
        if self.error is None:
            self.error, self.failed_step = error, step


class Feeder:
    """Runs jobs in order on one in-order queue, which satisfies every dependency.

    Kernels are enqueued without waiting, so the device does not wait for Python between them.
    `side_queue` reads fault reports without getting in line behind later kernels.
    """

    def __init__(self, name: str, side_queue: cl.CommandQueue, doorbell: socket.socket, traced: bool) -> None:
        timing = cl.command_queue_properties.PROFILING_ENABLE if traced else 0
        self._queue = cl.CommandQueue(side_queue.context, properties=timing)  # type: ignore[arg-type]
        self._traced = traced
        self._side_queue = side_queue
        self._doorbell = doorbell
        # Not `SimpleQueue`, whose `get` waits for ever if its timeout runs out before the wait begins.
        self._waiting: queue.Queue[Job | None] = queue.Queue()
        self._running: deque[Job] = deque()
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
        if not self._running:
            self._last_progress = time.perf_counter()
        self._enqueue(job)
        self._running.append(job)
        return True

    def _enqueue(self, job: Job) -> None:
        position = None
        try:
            with translating_errors("start an operation"):
                try:
                    for position, step in enumerate(job.steps):
                        for command in step:
                            if isinstance(command, Transfer):
                                self._drain(job)
                            if job.cancelled or job.error or self._closing:
                                return
                            self._start(job, position, command)
                finally:
                    self._queue.flush()
        except Exception as error:
            job.fail(error, position)

    def _start(self, job: Job, position: int, command: Launch | Copy | Transfer) -> None:
        before = time.perf_counter()
        job.last_event = command.enqueue(self._queue)
        if self._traced:
            job.timed.append((position, job.last_event, before))
        if command.fault:
            job.faults.append((position, command.fault))

    def _drain(self, current: Job) -> None:
        """Wait for the queue to empty. A copy would wait too, but spinning, and with no job reported."""
        self._queue.flush()
        self._retire()
        while self._running or not self._has_ended(current):
            time.sleep(self._pause())
            self._retire()

    def _pause(self) -> float:
        elapsed = time.perf_counter() - self._last_progress
        return min(max(elapsed * PAUSE_SHARE, SHORTEST_PAUSE), LONGEST_PAUSE)

    def _retire(self) -> None:
        while self._running and self._has_ended(self._running[0]):
            job = self._running.popleft()
            job.steps = ()
            self._last_progress = time.perf_counter()
            self._ended.append(job)
            if job.report or job.error or (not self._running and self._waiting.empty()):
                ring(self._doorbell)

    def _has_ended(self, job: Job) -> bool:
        """Whether the device is done with all of `job` that was enqueued. If so, its errors are noted."""
        try:
            with translating_errors("finish an operation"):
                status = job.last_event.command_execution_status if job.last_event else 0
                if status > cl.command_execution_status.COMPLETE:
                    return False
                if status < 0:
                    raise DeviceError(f"an OpenCL kernel failed with status {status}")
                job.take_spans()
                for position, fault in job.faults:
                    if error := fault.take(self._side_queue):
                        job.fail(error, position)
        except Exception as error:
            job.fail(error)
        job.last_event, job.faults, job.timed = None, [], []
        return True
