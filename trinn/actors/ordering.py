"""Which waiting submission goes next."""

from __future__ import annotations

import itertools
from typing import Any

from trinn.actors.request import Policy, Submission


class Queue:
    """Submissions by a policy's keys, least first, and then oldest first.

    With no policy: the highest priority; then the model that has waited longest for its turn, so that
    a heavy model cannot starve a light one; then its oldest request; then the longest way still to go.
    """

    def __init__(self, policy: Policy | None) -> None:
        self._policy = policy
        self._keys: dict[Submission, Any] = {}
        self._turns: dict[object, int] = {}
        self._clock = itertools.count(1)

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, submission: Submission) -> None:
        """A policy that raises fails the request, which `next` then gives first, to be dropped."""
        self._keys[submission] = None
        if self._policy is not None:
            try:
                key = self._policy(submission.firing)
                self._keys[submission] = key, submission.request.ticket.number, submission.operation.index
            except Exception as error:
                submission.request.fail(error)

    def next(self) -> Submission:
        """The one to `remove` next."""
        for submission in self._keys:
            if submission.request.is_over or len(self._keys) == 1:
                return submission
        try:
            return min(self._keys, key=self._default_key if self._policy is None else self._keys.__getitem__)
        except Exception as error:  # the policy's keys do not compare
            newest = next(reversed(self._keys))
            newest.request.fail(error)
            return newest

    def remove(self, submission: Submission) -> None:
        del self._keys[submission]
        if self._keys:
            self._turns[submission.model] = next(self._clock)
        elif len(self._turns) > 64:  # models come and go
            self._turns.clear()

    def _default_key(self, submission: Submission) -> tuple[float, ...]:
        (number, priority), operation = submission.request.ticket, submission.operation
        turn = self._turns.get(submission.model, 0)
        return -priority, turn, number, -operation.critical_path, operation.index
