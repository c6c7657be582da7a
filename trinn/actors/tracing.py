"""Events in Chrome's trace format, which Perfetto also reads.

Each backend is a process, with a track for each worker or queue. A kernel is a slice on the lane that
ran it, timed by the backend itself. Queue waits, firings and requests overlap, so they are async slices.
"""

from __future__ import annotations

import itertools
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import trio

from trinn.actors.request import Submission, Ticket
from trinn.backends.interface import Backend, Span, Token
from trinn.clocks import offset

FORMAT = 1

Event: TypeAlias = dict[str, Any]
Trace: TypeAlias = str | os.PathLike[str] | Callable[[Event], object]

REQUESTS = 0
"""The process that holds the callers' side and the memory counter."""


@contextmanager
def event_sink(trace: Trace) -> Iterator[Callable[[Event], object]]:
    """Give a function that takes events. A file is written as they come, so a trace takes no memory."""
    if callable(trace):
        yield trace
        return
    with Path(trace).open("w", encoding="utf-8") as file:
        separators = itertools.chain(["\n"], itertools.repeat(",\n"))
        file.write(f'{{"trinnFormat": {FORMAT}, "displayTimeUnit": "ms", "traceEvents": [')
        try:
            yield lambda event: file.write(next(separators) + json.dumps(event))
        finally:
            file.write("\n]}\n")


class Tracer:
    """A tracer makes trace events of what the actors report, and gives each to `emit`."""

    def __init__(self, emit: Callable[[Event], object], backends: list[Backend]) -> None:
        self.error: Exception | None = None
        """The first failure to emit. It ends the trace, not the requests, and is raised at the end."""
        self._emit = emit
        self._start = trio.current_time()
        self._ids = itertools.count()
        self._processes = {backend: number for number, backend in enumerate(backends, start=1)}
        self._name("process", REQUESTS, 0, "requests")
        self._name("thread", REQUESTS, 0, "callers")
        for backend, process in self._processes.items():
            self._name("process", process, 0, backend.id)
            for lane in range(backend.config.lanes):
                self._name(
                    "thread", process, lane, f"{'worker' if backend.config.host_memory else 'queue'} {lane}"
                )

    def call(self, model: str, ticket: Ticket) -> float:
        """Note that a request enters a plan, and give the time."""
        began = trio.current_time()
        self._end_of_flow("s", "call", began, _details(model, ticket))
        return began

    def finish(self, model: str, ticket: Ticket, began: float) -> None:
        """Note that a request leaves a plan."""
        now, details = trio.current_time(), _details(model, ticket)
        self._end_of_flow("f", "return", now, details)
        self._overlapping("request", model, REQUESTS, began, now, details)

    def step(self, model: str, ticket: Ticket, began: float, **sizes: int) -> None:
        """Note that a step of a generator has ended."""
        self._overlapping(
            "step", model, REQUESTS, began, trio.current_time(), _details(model, ticket) | sizes
        )

    def firing(self, backend: Backend, submission: Submission, token: Token) -> None:
        """Emit an ended task's wait in the queue, its time in the window, and its kernels."""
        request, process, now = submission.request, self._processes[backend], trio.current_time()
        details, name = _details(request.model, request.ticket), submission.operation.name
        self._overlapping("queue", name, process, submission.fired, submission.launched, details)
        self._overlapping("firing", name, process, submission.launched, now, details)
        if request.frame is None:  # no op actor fired it, so its steps are no model's kernels
            return
        shift = 0.0 if backend.config.simulated else offset(time.perf_counter, trio.current_time)
        spans = sorted(
            (span._replace(start=span.start + shift, end=span.end + shift) for span in token.spans),
            key=lambda span: span.start,
        )
        for span in spans:
            self._kernel(backend, submission, span, details)
        for first in spans[:1]:
            self._flow("t", process, first.lane, first.start, request.ticket.number)

    def memory(self, backend: Backend, counts: Mapping[str, int]) -> None:
        self._event(
            "C", "memory", f"memory on {backend.id}", REQUESTS, 0, trio.current_time(), args=dict(counts)
        )

    def _kernel(self, backend: Backend, submission: Submission, span: Span, details: Event) -> None:
        assert submission.request.frame is not None
        node, binding = submission.recording.nodes[span.step], submission.request.frame.binding
        outputs = list(map(binding.type_of, node.outputs))
        operator, source = node.sources[0] if node.sources else ("", "")
        about = {
            "backend": backend.id,
            "actor": submission.operation.index,
            "step": span.step,
            "operator": operator,
            "source": source,
            "output": str(outputs[0]),
            "flops": node.op.work(list(map(binding.type_of, node.inputs)), outputs),
        }
        process, duration = self._processes[backend], round((span.end - span.start) * 1e6, 3)
        name = "Copy" if node in binding.copying_transfers else node.op.name
        self._event("X", "kernel", name, process, span.lane, span.start, dur=duration, args=details | about)

    def _end_of_flow(self, phase: str, name: str, at: float, details: Event) -> None:
        self._event("X", "caller", name, REQUESTS, 0, at, dur=0, args=details)
        self._flow(phase, REQUESTS, 0, at, details["request"])

    def _flow(self, phase: str, process: int, lane: int, at: float, request: int) -> None:
        self._event(phase, "flow", "request", process, lane, at, id=request, bp="e")

    def _overlapping(
        self, category: str, name: str, process: int, start: float, end: float, details: Event
    ) -> None:
        number = next(self._ids)
        self._event("b", category, category, process, 0, start, id=number, args=details | {"name": name})
        self._event("e", category, category, process, 0, end, id=number)

    def _name(self, kind: str, process: int, lane: int, name: str) -> None:
        self._event("M", "names", f"{kind}_name", process, lane, self._start, args={"name": name})

    def _event(
        self, phase: str, category: str, name: str, process: int, lane: int, at: float, **more: object
    ) -> None:
        micros = round((at - self._start) * 1e6, 3)
        event = {
            "ph": phase,
            "cat": category,
            "name": name,
            "pid": process,
            "tid": lane,
            "ts": micros,
            **more,
        }
        try:
            if self.error is None:
                self._emit(event)
        except Exception as error:
            self.error = error


def _details(model: str, ticket: Ticket) -> Event:
    return {"model": model, "request": ticket.number, "priority": ticket.priority}
