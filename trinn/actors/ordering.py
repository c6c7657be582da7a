"""Which work goes next: policies, the queue that applies them, and executors."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from trinn.actors.request import Request, Submission, Ticket

if TYPE_CHECKING:
    from trinn.actors.device import DeviceActor

ExecutorName: TypeAlias = Literal["parallel", "dataflow", "linear"]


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

PLACES_PER_LIMIT = 3
"""A model runs this many times as many requests or batches in all as it does of one priority."""


def may_start(rivals: int, limit: int, free: int) -> bool:
    """Whether work may take one of the `free` places, when so many `rivals` that rank no lower have one.

    Rivals get at most `limit` places, and at most half of those that lesser work has left. So some remain
    for whatever is more urgent still.
    """
    return rivals < limit and rivals < free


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

    def reorder(self, ticket: Ticket) -> None:
        """Give new places to the submissions of a ticket whose priority has changed."""
        for submission in [each for each in self if each.request.ticket is ticket]:
            if not submission.request.is_over:
                self.remove(submission)
                self.add(submission)

    def bring_forward(self, request: Request) -> None:
        """Put the submissions of a request that is over first, so that they are dropped at once."""
        for submission in self:
            if submission.request is request:
                submission.key = ()
        self.sort(key=lambda submission: bool(submission.key))


class OneAtATime:
    """The `dataflow` executor. It serves `linear` too, whose plan chains the operations.

    `parallel` needs none: its op actors send whatever is ready straight to their devices.
    """

    def __init__(self, policy: Policy | None) -> None:
        self._ready = Queue(policy)
        self._devices: dict[Submission, DeviceActor] = {}
        self._busy = False

    def submit(self, device: DeviceActor, submission: Submission) -> None:
        self._ready.add(submission)
        self._devices[submission] = device
        if not self._busy:
            self._busy = True
            device.when_settled(self._start_next)

    def _start_next(self) -> None:
        self._busy = bool(self._ready)
        if self._busy:
            submission = self._ready.pop(0)
            device = self._devices.pop(submission)
            submission.awaited = True
            submission.on_end += (lambda _: device.when_settled(self._start_next),)
            device.inbox.send(submission)
