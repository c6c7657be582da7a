"""Linked steps, cut into the longest parts that can be replayed on one queue."""

from __future__ import annotations

import bisect
import ctypes
import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from trinn.backends.gpu.commands import Lane
from trinn.backends.gpu.native import NEVER, Rows
from trinn.backends.interface import Span
from trinn.backends.linking import WORD, CommandList, Step


@dataclass(eq=False, slots=True)
class Part:
    """Neighbouring steps for one lane. If it `may_complain`, the report must be read after it."""

    lane: Lane
    positions: list[int]
    rows: Rows
    may_complain: bool


class Task(CommandList, ABC):
    """Steps for the feeder. `seconds` is how long its last whole run took, as the host saw it."""

    def __init__(self, steps: Sequence[Step], queues: Sequence[int]) -> None:
        super().__init__(steps)
        self.seconds = math.inf
        self.complaints: list[tuple[int, str]] = []
        """The step and the message of each complaint. Kernels report its position, counted from 1."""

        runs: list[list[int]] = []  # of the steps that have commands, those that are neighbours on one lane
        for position, (template, _) in enumerate(steps):
            for word in template.queue_words:
                self.words[self.command_starts[position] + word] = queues[template.lane]
            for place, message in template.checks:
                self.complaints.append((position, message))
                struct.pack_into(
                    "i", self.words, self.data_starts[position] * WORD + place, len(self.complaints)
                )
            if template.commands and runs and steps[runs[-1][0]].template.lane == template.lane:
                runs[-1].append(position)
            elif template.commands:
                runs.append([position])
        self.parts = list(map(self._part, runs))

    @abstractmethod
    def start(self, part: Part, stop: ctypes.c_bool = NEVER) -> None:
        """Enqueue a part. Another thread may set `stop`, which skips what is not yet enqueued."""

    def starts_quickly(self) -> bool:
        """Whether enqueuing all of it takes only a few calls, which never block."""
        return False

    @abstractmethod
    def spans(self, part: Part, began: float) -> list[Span]:
        """If it is traced, the times of a part that has ended, which the host `began` to start then."""

    def failed_step(self, part: Part) -> int | None:
        """The position of the step whose command the driver refused, if `start` failed for that reason."""
        word = part.rows.failed_at
        return None if word is None else bisect.bisect_right(self.command_starts, word) - 1

    def _part(self, positions: list[int]) -> Part:
        first, last, template = positions[0], positions[-1], self.steps[positions[-1]].template
        rows = Rows(
            self.words, self.command_starts[first], self.command_starts[last] + len(template.commands)
        )
        may_complain = any(first <= position <= last for position, _ in self.complaints)
        return Part(template.lane, positions, rows, may_complain)
