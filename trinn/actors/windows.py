"""How far a device actor launches ahead. Whatever does not fit its window waits, and can be overtaken."""

from __future__ import annotations

import bisect

from trinn.actors.ordering import Policy, Queue, key_of, may_start
from trinn.actors.request import Submission, Ticket
from trinn.backends.interface import Backend, Config, Token

WINDOW_SECONDS = 8e-3
"""A device that cannot preempt is kept this far ahead of Python, with at least two tasks for each lane.

An urgent request waits for what is launched. Twice as long a window gains a stream at most 5%.
"""


class Window(dict[Token, Submission]):
    """The tasks that are launched and not yet collected.

    Each kind says whether it `has_room` for a task, and `wants_report` of its end to bring a refill.
    """

    def __init__(self, backend: Backend, policy: Policy | None) -> None:
        self._backend, self._has_policy = backend, policy is not None

    def outranks(self, submission: Submission) -> bool:
        """Whether the window holds a task of a higher priority."""
        priority = submission.request.ticket.priority
        return any(launched.request.ticket.priority > priority for launched in self.values())

    def reorder(self, ticket: Ticket) -> None:
        """Rank a ticket's tasks by its new priority, if the backend can."""


class RankedWindow(Window):
    """The window of a backend that keeps the order itself. It is deep enough for most whole requests.

    A task is held back by those that rank before it, and by lesser work only if that fills many levels.
    """

    def __init__(self, backend: Backend, policy: Policy | None) -> None:
        super().__init__(backend, policy)
        self._capacity = backend.config.capacity
        self._depth = self._capacity // 4
        self._order = Queue(policy)
        self._tokens: dict[Submission, Token] = {}
        self._position = 0

    def has_room(self, submission: Submission) -> bool:
        self._position = bisect.bisect(self._order, submission.key, key=key_of)
        return may_start(self._position, self._depth, self._capacity - len(self))

    def wants_report(self, submission: Submission, *, others_wait: bool) -> bool:
        """Ask for a refill twice in each depth, and after every task once free places are scarce."""
        is_crowded = self._capacity - len(self) <= self._depth
        return is_crowded or not (submission.operation.index + 1) % (self._depth // 2)

    def add(self, token: Token, submission: Submission) -> None:
        """Add a launched task at the position that `has_room` has just found, and rank it."""
        self[token], self._tokens[submission] = submission, token
        self._order.insert(self._position, submission)
        if self._has_policy:
            self._rank_all()
        else:
            self._backend.prioritize(token, submission.key[:2])

    def reorder(self, ticket: Ticket) -> None:
        self._order.reorder(ticket)
        self._rank_all()

    def remove(self, token: Token) -> Submission:
        self._order.remove(submission := self.pop(token))
        del self._tokens[submission]
        return submission

    def _rank_all(self) -> None:
        """A policy's keys can be anything, so its ranks are their positions."""
        for level, launched in enumerate(self._order):
            if not launched.request.is_over:  # or else it is cancelled, and must end at once
                rank = (level, 0.0) if self._has_policy else launched.key[:2]
                self._backend.prioritize(self._tokens[launched], rank)


class TimedWindow(Window):
    """The window of a backend that runs tasks as they come, so that none in it can be overtaken."""

    def __init__(self, backend: Backend, policy: Policy | None) -> None:
        super().__init__(backend, policy)
        self._launched, self._unreported = _Load(backend.config, 1), _Load(backend.config, 1 / 2)

    def has_room(self, submission: Submission) -> bool:
        """Whether a task fits. Lesser work waits, since an urgent request's next task is a message away."""
        return not self._launched.is_full and (self._has_policy or not self.outranks(submission))

    def wants_report(self, submission: Submission, *, others_wait: bool) -> bool:
        """Ask for a refill twice a window and no more, since each report costs the loop a wake-up."""
        if not self:
            self._unreported.clear()
        self._unreported.change(1, submission.recording.seconds)
        # What is left of this request fits in the window with room to spare, so it needs no refill.
        is_last_batch = submission.operation.critical_path < WINDOW_SECONDS * 3 / 4 and not others_wait
        if wanted := submission.awaited or (self._unreported.is_full and not is_last_batch):
            self._unreported.clear()
        return wanted

    def add(self, token: Token, submission: Submission) -> None:
        self[token] = submission
        self._launched.change(1, submission.recording.seconds)

    def remove(self, token: Token) -> Submission:
        submission = self.pop(token)
        self._launched.change(-1, -submission.recording.seconds)
        return submission


class _Load:
    """An amount of work, measured against a share of a timed window."""

    def __init__(self, config: Config, share: float) -> None:
        self.tasks, self.seconds = 0, 0.0
        self._fewest, self._most = share * 2 * config.lanes, share * config.capacity
        self._enough = share * WINDOW_SECONDS
        self.is_full = False

    def change(self, tasks: int, seconds: float) -> None:
        self.tasks += tasks
        self.seconds = self.seconds + seconds if self.tasks else 0.0
        self.is_full = self.tasks >= self._most or (
            self.tasks >= self._fewest and self.seconds >= self._enough
        )

    def clear(self) -> None:
        self.change(-self.tasks, 0.0)
