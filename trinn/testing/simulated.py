"""A device that takes virtual time, for experiments with scheduling."""

from __future__ import annotations

import math
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from trinn.backends.interface import Config, Kernel, Simulation, Span, Token
from trinn.backends.reference import evaluate
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ir import Node
from trinn.testing.traces import KernelName, kernel_times


@dataclass(frozen=True)
class Work:
    """One operation at one request's sizes, for a cost function to put a time on."""

    op: str
    operator: str
    """The type of its first source operator, such as "Conv"; empty if it has none."""

    source: str
    """That operator's name."""

    output: str
    flops: int
    nbytes: int


Cost: TypeAlias = float | Mapping[str, float] | Callable[[Work], float]

DEFAULT_FLOPS = 50e9


class _Step(NamedTuple):
    seconds: float
    run: Callable[[], None]


@dataclass(slots=True, eq=False)
class _Job(Token):
    steps: Sequence[_Step] = ()
    after: Sequence[Token] = ()
    end: float = math.inf
    cancelled: bool = False


class SimulatedBackend(Simulation):
    """Runs a real model's actors in virtual time: under `trio.testing.MockClock(autojump_threshold=0)`
    an experiment takes no real waiting, and gives the same schedule every time.

    `lanes` tasks can run at once. `cost` is the seconds of each operation: a number, a mapping by source
    operator type, or a function of `Work`. `profile` is a trace of a real run, and the times that it has
    for a backend with this `id` come first. Whatever has no cost runs at 50 GFLOP/s.

    With a `transfer` cost, in seconds or as a function of `Work`, the device has memory of its own, and
    so it has if the profile shows transfers. Answers come from the reference backend's arithmetic;
    `compute=False` skips that, and every result is zeros.
    """

    def __init__(
        self,
        id: str = "simulated",
        *,
        lanes: int = 1,
        cost: Cost | None = None,
        transfer: float | Callable[[Work], float] | None = None,
        profile: str | os.PathLike[str] | None = None,
        compute: bool = True,
    ) -> None:
        if lanes < 1:
            raise ValueError(f"lanes must be at least 1, got {lanes}")
        self.id = id
        self._cost, self._transfer, self._compute = cost, transfer, compute
        self._measured = {} if profile is None else kernel_times(Path(profile), id)
        has_memory = transfer is not None or any(name.op == "Upload" for name in self._measured)
        self.config = Config(
            device=f"simulated, {lanes} lane(s)",
            host_memory=not has_memory,
            lanes=lanes,
            shares_cores=False,
            simulated=True,
            flops=DEFAULT_FLOPS,
            bandwidth=DEFAULT_FLOPS,
            overhead=0.0,
        )

    def open(self, doorbell: socket.socket) -> None:
        self._lanes: list[_Job | None] = [None] * self.config.lanes
        self._waiting: list[_Job] = []
        self._ended: list[Token] = []

    def close(self) -> None:
        self._waiting.clear()

    def supports(self, node: Node) -> bool | str:
        return True

    def prepare(self, node: Node) -> Kernel:
        operator, source = node.sources[0] if node.sources else ("", "")
        return _SimulatedKernel(self, node.op, operator, source)

    def upload(self, source: Tensor, target: Tensor) -> _Step:
        return self._copy("Upload", source, target)

    def download(self, source: Tensor, target: Tensor) -> _Step:
        return self._copy("Download", source, target)

    def launch(self, task: Sequence[_Step], after: Sequence[Token], *, report: bool) -> Token:
        self._waiting.append(job := _Job(steps=task, after=after))
        return job

    def cancel(self, token: Token) -> None:
        assert isinstance(token, _Job)
        token.cancelled = True

    def collect(self) -> list[Token]:
        ended, self._ended = self._ended, []
        return ended

    def advance(self, now: float) -> float:
        for lane, job in enumerate(self._lanes):
            if job is not None and job.end <= now:
                self._lanes[lane] = None
                self._ended.append(job)
        for job in list(self._waiting):
            is_ready = not any(token in self._waiting or token in self._lanes for token in job.after)
            if is_ready and None in self._lanes:
                self._waiting.remove(job)
                self._start(job, self._lanes.index(None), now)
        return min((job.end for job in self._lanes if job is not None), default=math.inf)

    def _start(self, job: _Job, lane: int, now: float) -> None:
        self._lanes[lane] = job
        job.end, job.after = now, ()
        for position, step in enumerate(() if job.cancelled else job.steps):
            job.spans.append(Span(position, lane, job.end, job.end + step.seconds))
            job.end += step.seconds
            try:
                if step not in job.steps[:position]:  # timing repeats a step
                    step.run()
            except Exception as error:
                job.error, job.failed_step = error, position
                return

    def _copy(self, name: str, source: Tensor, target: Tensor) -> _Step:
        work = Work(name, "", "", str(target.type), 0, target.type.nbytes)
        seconds = self._seconds(work, self._transfer or 0.0)
        return _Step(seconds, lambda: np.copyto(target.array, source.array))

    def _seconds(self, work: Work, cost: Cost | None) -> float:
        seconds = self._measured.get(KernelName(work.op, work.source, work.output))
        if seconds is None:
            seconds = _declared(cost, work)
        if seconds is not None and not 0 <= seconds < math.inf:
            raise ValueError(f"a cost must be a number of seconds, got {seconds}")
        return work.flops / DEFAULT_FLOPS if seconds is None else seconds


def _declared(cost: Cost | None, work: Work) -> float | None:
    if callable(cost):
        return cost(work)
    return cost.get(work.operator) if isinstance(cost, Mapping) else cost


@dataclass
class _SimulatedKernel(Kernel):
    backend: SimulatedBackend
    op: ops.Op
    operator: str
    source: str

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> _Step:
        read, written = [tensor.type for tensor in inputs], [tensor.type for tensor in outputs]
        nbytes = sum(tensor.nbytes for tensor in read + written)
        work = Work(
            self.op.name, self.operator, self.source, str(written[0]), self.op.work(read, written), nbytes
        )

        def run() -> None:
            arrays = [tensor.array for tensor in inputs]
            results = evaluate(self.op, arrays) if self.backend._compute else [0] * len(outputs)
            for tensor, result in zip(outputs, results, strict=True):
                tensor.array[...] = result

        return _Step(self.backend._seconds(work, self.backend._cost), run)
