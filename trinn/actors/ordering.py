"""Which work goes next: policies, and the queue that applies them."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trinn.actors.messages import Submission
from trinn.actors.request import Request


@dataclass(frozen=True, slots=True)
class Firing:
    """An operation that is ready to run for a request, as a scheduling policy sees it."""

    model: str
    """The model's name."""

    request: int
    """A number that rises with each call of `run`, across all models."""

    priority: int

    operation: str
    """The name of the operation's first source operator."""

    critical_path: float
    """Estimated seconds from this operation's start to the model's outputs, along the longest way."""


Policy = Callable[[Firing], Any]

key_of = operator.attrgetter("key")


class Queue(list[Submission]):
    """Submissions in order: by a policy's keys, least first, and then oldest first.

    With no policy: the highest priority, then the earliest turn, then the longest way still to go.
    """

    def __init__(self, policy: Policy | None) -> None:
        self._policy = policy

    def add(self, submission: Submission) -> None:
        """Insert a submission. A policy that raises, or whose keys do not compare, fails its request."""
        request, operation = submission.request, submission.operation
        number, priority = request.ticket.number, request.ticket.priority
        try:
            if self._policy is None:
                submission.key = -priority, request.turn, number, -operation.critical_path, operation.index
            else:
                firing = Firing(request.model, number, priority, operation.name, operation.critical_path)
                submission.key = self._policy(firing), number, operation.index
            bisect.insort(self, submission, key=key_of)
        except Exception as error:
            request.fail(error)
            submission.key = ()
            self.insert(0, submission)

    def bring_forward(self, request: Request) -> None:
        """Put the submissions of a request that is over first, so that they are dropped at once."""
        for submission in self:
            if submission.request is request:
                submission.key = ()
        self.sort(key=lambda submission: bool(submission.key))
