"""Steps, joined into the longest tables that can be replayed on one queue."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from trinn.backends.opencl.commands import Command, Lane, Step
from trinn.backends.opencl.native import Table

_QUEUE_COLUMN, _EVENT_COLUMN = 1, 9
"""Every function that enqueues a command takes the queue first, and last where to leave an event."""


class Stretch:
    """Neighbouring commands for one lane, each with the position of its step in the task."""

    def __init__(self, commands: Sequence[tuple[int, Command]], queue: cl.CommandQueue, traced: bool) -> None:
        self.lane = commands[0][1].lane
        self.table = Table([command.rows for _, command in commands])
        self.complaints = {
            command.complaint.number: (step, command.complaint.message)
            for step, command in commands
            if command.complaint
        }
        self._commands = commands
        self._last_rows = [
            end - 1 for end in itertools.accumulate(len(command.rows) for _, command in commands)
        ]
        self._events = np.zeros(len(commands) if traced else 0, np.uintp)
        self.table.words[self._last_rows, _QUEUE_COLUMN] = queue.int_ptr
        if traced:
            cells = self._events.ctypes.data + self._events.itemsize * np.arange(len(commands))
            self.table.words[self._last_rows, _EVENT_COLUMN] = cells

    @property
    def failed_step(self) -> int:
        """After a replay that failed."""
        return self._commands[bisect.bisect_left(self._last_rows, self.table.rows_done)][0]

    def take_events(self) -> list[tuple[int, cl.Event]]:
        """If it is traced, the step and the event of each command that the last replay enqueued."""
        handles = self._events.tolist()
        self._events[:] = 0
        return [
            (self._commands[position][0], cl.Event.from_int_ptr(handle, retain=False))
            for position, handle in enumerate(handles)
            if handle
        ]


class Task:
    """`seconds` is how long its last whole run took, from its first launch until its end was seen."""

    def __init__(self, steps: Sequence[Step], queues: Sequence[cl.CommandQueue], traced: bool) -> None:
        commands = [(position, command) for position, step in enumerate(steps) for command in step]
        self.stretches = [
            Stretch(list(neighbours), queues[lane], traced)
            for lane, neighbours in itertools.groupby(commands, _lane_of)
        ]
        self.seconds = math.inf


def _lane_of(numbered: tuple[int, Command]) -> Lane:
    return numbered[1].lane
