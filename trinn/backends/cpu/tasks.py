"""Calls as the rows that workers read, and tasks as lists of such rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from trinn.backends.cpu import clock
from trinn.backends.cpu import scheduler as board
from trinn.backends.cpu.native import RAISED, Call
from trinn.backends.cpu.records import add_records
from trinn.backends.cpu.scheduler import LINE
from trinn.backends.interface import Span, Token
from trinn.backends.linking import DATA, WORD, CommandList, Step, Template
from trinn.errors import KernelError

_LAST_ROW = (0, 0, 0, 0)
_IDLE_ROW = (0, 0, 1, 0)
"""A task with no calls still waits for its leaders and holds up its followers, so it has one empty tile."""


class CallTemplate(Template):
    """A template with a row for each call that has tiles."""

    def __init__(self, calls: Sequence[Call]) -> None:
        super().__init__()
        self.complaints: list[str] = []
        for kernel, arguments, tiles, complaint in calls:
            if tiles:
                index = len(self.commands) + board.ARGUMENTS // WORD
                self.command_relocations.append((index, DATA, 0, add_records(self, [arguments])))
                self.commands.extend((kernel, 0, tiles, 0))
                self.complaints.append(complaint)


class Task(CommandList):
    """The linked steps that workers run. `timed_workers` is how many leave their times in it."""

    def __init__(self, steps: Sequence[Step], timed_workers: int = 0) -> None:
        has_calls = any(step.template.commands for step in steps)
        super().__init__(steps, _LAST_ROW if has_calls else _IDLE_ROW + _LAST_ROW)
        self._times = None
        if timed_workers:
            self._times = np.zeros((len(self._rows), timed_workers, LINE // WORD), np.int64)
            for row, times in enumerate(self._times):
                self.words[(row * board.ROW_BYTES + board.TIMES) // WORD] = times.ctypes.data

    @cached_property
    def _rows(self) -> list[tuple[int, str]]:
        """The step and the complaint of each row."""
        return [
            (position, text) for position, step in enumerate(self.steps) for text in step.template.complaints
        ]

    def take_spans(self) -> list[Span]:
        if self._times is None:
            return []
        moments = clock.as_perf_counter(self._times[..., 0:4:2], self._times[..., 1:4:2])
        worked = np.argwhere(self._times[..., 0]).tolist()
        self._times[...] = 0
        return [Span(self._rows[row][0], worker, *moments[row, worker].tolist()) for row, worker in worked]

    def blame(self, token: Token, fault: int, row: int) -> None:
        token.failed_step, complaint = self._rows[(row - self.address) // board.ROW_BYTES]
        is_impossible = fault == RAISED
        token.error = KernelError(
            "a kernel was given impossible arguments" if is_impossible else complaint.format(fault)
        )
