"""The GPU backend's side of the interface, over either driver."""

from __future__ import annotations

import socket
from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from typing import cast

import numpy as np

from trinn.backends.gpu.commands import LARGE_TRANSFER, CommandTemplate, Direction, Lane
from trinn.backends.gpu.driver import Driver
from trinn.backends.gpu.feeder import Feeder
from trinn.backends.gpu.forking import keep_after_fork
from trinn.backends.gpu.jobs import Job
from trinn.backends.gpu.kernel import DeviceResources, GpuKernel
from trinn.backends.gpu.planning import known_types, objection
from trinn.backends.gpu.programs import Programs
from trinn.backends.gpu.reports import Reports
from trinn.backends.gpu.tasks import Task
from trinn.backends.gpu.tunings import tunings_of
from trinn.backends.interface import Backend, Kernel, Token
from trinn.backends.linking import Step
from trinn.backends.tensor import Buffer, Tensor, aligned_buffer, host_buffer
from trinn.errors import DeviceError
from trinn.graph.ir import Node
from trinn.graph.pages import ALIGNMENT
from trinn.graph.types import Array, TensorType

MOST_PINNED = 1 << 30
"""The system cannot page pinned memory out, so a larger arena is left in ordinary memory."""

LONGEST_INLINE = 1.5e-3
"""A task whose last run took longer must not hold the event loop, and goes to the feeder.

Running on the loop spares two hand-overs between threads, which take 0.1 ms or more.
"""


class GpuBackend(Backend):
    def __init__(self, driver: Driver, id: str) -> None:
        self.id, self.driver, self.limits = id, driver, driver.limits
        # A task is relocated only while its templates stay the same objects.
        self._copy_template = lru_cache(maxsize=512)(partial(_copy_template, driver))

    def open(self, doorbell: socket.socket) -> None:
        keep_after_fork(self)
        self.config = self.driver.open(traced=self.traced)
        tunings, reports = tunings_of(self.driver), Reports(self.driver)
        self._resources = DeviceResources(self.driver, tunings, Programs(self.driver), reports)
        self._feeder = Feeder(f"trinn-{self.id}", self.driver, reports, doorbell)

    def close(self) -> None:
        self._feeder.close()
        self.driver.close()

    def is_lost(self) -> bool:
        """Try the device, since no status tells: drivers report a loss as they report a shortage."""
        try:
            byte = Tensor(TensorType(np.dtype(np.uint8), ()), self.allocate(1))
            if not self._feeder.is_idle:  # the copy would wait for the running requests
                return False
            job = Job(self.record([self.download(byte, Tensor(byte.type, host_buffer(1)))]))
        except (DeviceError, MemoryError) as error:
            return isinstance(error, DeviceError)
        self._feeder.run_here(job)
        return isinstance(job.error, DeviceError)

    def supports(self, node: Node) -> bool | str:
        return objection(node, self.limits) or True

    def prepare(self, node: Node) -> Kernel:
        """Where sizes are still unknown, they decide the programs, and `bind` builds them."""
        kernel = GpuKernel(node, self._resources)
        if types := known_types(node):
            kernel.build(kernel.dense_context(*types))
        return kernel

    def allocate(self, nbytes: int) -> Buffer:
        return self._create(nbytes, None)

    def allocate_staging(self, nbytes: int) -> Buffer | None:
        if nbytes > MOST_PINNED or self.limits.shares_memory:
            return None
        try:
            return aligned_buffer(self.driver.pin(nbytes + 2 * ALIGNMENT))
        except (DeviceError, MemoryError):
            return None

    def store(self, array: Array) -> Buffer:
        return self._create(array.nbytes, np.ascontiguousarray(array))

    def _create(self, nbytes: int, contents: Array | None) -> Buffer:
        if nbytes > (most := self.limits.buffer_bytes):
            raise MemoryError(f"{self.config.device} allocates at most {most} bytes at once, not {nbytes}")
        if self.limits.shares_memory and contents is None:
            return self.driver.share(nbytes)
        return self.driver.allocate(nbytes, contents)

    def free(self, buffer: Buffer) -> None:
        handle, buffer.handle, buffer.on_host = buffer.handle, None, None
        if handle is not None:
            handle.release()

    def upload(self, source: Tensor, target: Tensor) -> Step:
        return Step(self._copy_template(Direction.UP, source.type.nbytes), (source, target))

    def download(self, source: Tensor, target: Tensor) -> Step:
        return Step(self._copy_template(Direction.DOWN, source.type.nbytes), (source, target))

    def copy(self, source: Tensor, target: Tensor) -> Step:
        return Step(self._copy_template(Direction.WITHIN, source.type.nbytes), (source, target))

    def record(self, steps: Sequence[Step]) -> Task:
        return self.driver.record(steps, traced=self.traced)

    def relocate(self, task: Task, steps: Sequence[Step], changed: Collection[int]) -> Task:
        return task if task.relocate(steps, changed) else self.record(steps)

    def launch(self, task: Task, after: Sequence[Token], *, report: bool) -> Token:
        job = Job(task, cast("Sequence[Job]", after), report=report)
        self._feeder.submit(job)
        return job

    def cancel(self, token: Token) -> None:
        assert isinstance(token, Job)
        token.cancelled.value = True

    def collect(self) -> list[Token]:
        return self._feeder.collect()

    def can_run_inline(self, task: Task) -> bool:
        return self._feeder.is_idle and task.seconds < LONGEST_INLINE

    def run_inline(self, task: Task) -> Token:
        job = Job(task)
        self._feeder.run_here(job)
        return job


def _copy_template(driver: Driver, direction: Direction, nbytes: int) -> CommandTemplate:
    # Nothing else may use a buffer while it is copied onto itself, which one queue ensures.
    overlaps = nbytes >= LARGE_TRANSFER and not driver.limits.shares_memory
    template = CommandTemplate(Lane(direction) if overlaps else Lane.KERNELS)
    if nbytes:
        driver.write_copy(template, direction, nbytes)
    return template
