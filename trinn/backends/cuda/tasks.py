"""A task of CUDA calls, which are replayed at its first run, and launched as graphs from then on."""

from __future__ import annotations

import ctypes
import itertools
import time
from collections.abc import Collection, Iterator, Sequence

from trinn.backends.cuda.graphs import COPIES, Command, Graph
from trinn.backends.cuda.library import Context, Handle, address_of, check
from trinn.backends.gpu.native import NEVER, ROW_WORDS
from trinn.backends.gpu.tasks import Part, Task
from trinn.backends.interface import Span
from trinn.backends.linking import Step

FEWEST_NODES = 3
"""Fewer commands are enqueued as fast as a graph is."""

FEW_MOVED = 8
"""So many steps of a graph are updated sooner than a thread wakes."""


class CudaTask(Task):
    """A shape that comes only once never pays for a graph.

    It is traced if it has a `clock`, which is an idle stream. Then even its first run is a graph.
    """

    def __init__(
        self, steps: Sequence[Step], context: Context, streams: Sequence[int], clock: int | None
    ) -> None:
        super().__init__(steps, streams)
        self._context, self._streams, self._clock = context, streams, clock
        self._unchecked, self._is_pinned = set(range(len(steps))), True
        self._has_run: set[Part] = set()
        self._graphs: dict[Part, _PartGraph] = {}

    def relocate(self, steps: Sequence[Step], changed: Collection[int]) -> bool:
        """The graphs hear of it at their next launch, which spares the event loop."""
        for graph in self._graphs.values():
            graph.moved.update(changed)
        self._unchecked.update(changed)
        return super().relocate(steps, changed)

    def start(self, part: Part, stop: ctypes.c_bool = NEVER) -> None:
        if self._clock is not None or (part in self._has_run and len(part.rows) >= FEWEST_NODES):
            graph = self._graphs.pop(part, None)  # it is spoilt if this fails half-way
            if graph is None or not graph.update(self):
                graph = _PartGraph(self._context, self, part, self._clock)
            graph.launch(self._streams[part.lane])
            self._graphs[part] = graph
        else:
            with self._context:
                check("start an operation", part.rows.replay(stop))
            self._has_run.add(part)

    def starts_quickly(self) -> bool:
        """A kernel's first launch may wait for the device, and so does a copy that is not pinned."""
        for part in self.parts:
            if part not in (self._has_run if len(part.rows) < FEWEST_NODES else self._graphs):
                return False
        if any(len(graph.moved) > FEW_MOVED for graph in self._graphs.values()):
            return False
        while self._unchecked and self._is_pinned:
            commands = self.commands_of(self._unchecked.pop())
            self._is_pinned = all(map(self._is_reachable, commands))
        return self._is_pinned

    def _is_reachable(self, command: Command) -> bool:
        """Whether it is a launch or a copy, and touches only the device's memory and pinned memory."""
        function, target, source = command[:3]
        if function == address_of("cuLaunchKernel"):
            return True
        up, down, within = (address_of(name) for name, _, _ in COPIES.values())
        if function in (up, down):
            return self._context.is_pinned(source if function == up else target)
        return function == within

    def spans(self, part: Part, began: float) -> list[Span]:
        if self._clock is None or part not in self._graphs:
            return []
        times = itertools.pairwise(self._graphs[part].times())
        return [Span(step, part.lane, *span) for step, span in zip(part.positions, times, strict=True)]

    def commands_of(self, position: int) -> Iterator[Command]:
        start = self.command_starts[position]
        for word in range(start, start + len(self.steps[position].template.commands), ROW_WORDS):
            yield self.words[word : word + ROW_WORDS]


class _PartGraph:
    """The graph of a part's steps. With a `clock`, it records an event before each and after the last."""

    def __init__(self, context: Context, task: CudaTask, part: Part, clock: int | None) -> None:
        self.moved: set[int] = set()
        """The positions of the steps that have other tensors than the graph knows."""

        self._context, self._clock = context, clock
        self._first_nodes: dict[int, int] = {}
        self._events: list[Handle] = []
        commands = self._tick()
        for position in part.positions:
            self._first_nodes[position] = len(commands)
            commands += *task.commands_of(position), *self._tick()
        self._graph = Graph(context, commands)
        self._origin, self._launched = None if clock is None else self._new_event(), 0.0

    def update(self, task: CudaTask) -> bool:
        moved, self.moved = self.moved & self._first_nodes.keys(), set()
        return not moved or self._graph.update(
            node
            for position in moved
            for node in enumerate(task.commands_of(position), self._first_nodes[position])
        )

    def launch(self, stream: int) -> None:
        if self._origin is not None:  # a moment that both the host and the device see
            self._launched = time.perf_counter()  # after the call, it could wait long for the GIL
            self._context.call("time an operation", "cuEventRecord", self._origin.value, self._clock)
        self._graph.launch(stream)

    def times(self) -> Iterator[float]:
        """Give the time of each event of a run that has ended, by the host's clock."""
        assert self._origin is not None
        action, origin, milliseconds = "time an operation", self._origin.value, ctypes.c_float()
        self._context.call(action, "cuEventSynchronize", origin)
        for event in self._events:
            self._context.call(action, "cuEventElapsedTime", ctypes.byref(milliseconds), origin, event.value)
            yield self._launched + milliseconds.value * 1e-3

    def _tick(self) -> list[Command]:
        if self._clock is None:
            return []
        self._events.append(self._new_event())
        return [(address_of("cuEventRecord"), self._events[-1].value)]

    def _new_event(self) -> Handle:
        return self._context.make("time an operation", "cuEventCreate", "cuEventDestroy_v2", 0)
