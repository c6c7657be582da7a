"""The actor that alone submits work to one backend, for all models."""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextlib import suppress

import trio

from trinn.actors.frames import Recording
from trinn.actors.mailbox import Mailbox
from trinn.actors.ordering import Queue
from trinn.actors.request import Policy, Request, Submission, blame, failure
from trinn.actors.tracing import Tracer
from trinn.backends.interface import Backend, Token
from trinn.errors import DeviceError

WINDOW_SECONDS = 8e-3
"""The device is kept this far ahead of Python, and with at least two tasks for each of its lanes.

What waits beyond the window can still be overtaken or dropped.
"""


class DeviceActor:
    def __init__(self, backend: Backend, doorbell: socket.socket, policy: Policy | None) -> None:
        self.backend = backend
        self.waiting = Queue(policy)
        self.window: dict[Token, Submission] = {}
        self.completed = 0
        self.tracer: Tracer | None = None
        self._doorbell = doorbell
        self._lost: DeviceError | None = None
        self._by_priority = policy is None
        self._inbox = Mailbox[Submission | Request]()
        self._unreported: list[Submission] = []

    def submit(self, submission: Submission) -> None:
        self._inbox.send(submission)

    def abandon(self, request: Request) -> None:
        """Stop whatever still runs for a request that is over."""
        self._inbox.send(request)

    def when_settled(self, callback: Callable[[], None]) -> None:
        """Make a decision that should see all that happens at this moment. In real time that is now."""
        callback()

    def run_in_place(self, recording: Recording) -> bool:
        """Run a task here and now if the backend can, which is quicker than waking a worker."""
        token = self.backend.run_in_place(recording.task)
        if token is None:
            return False
        self.completed += 1
        if error := failure(token, recording, self.backend.id):
            raise error
        return True

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        while True:
            for message in await self._inbox.receive():
                if isinstance(message, Submission):
                    self.waiting.add(message)
                else:
                    self._cancel(message)
            self.when_settled(self._fill_window)

    @trio.lowlevel.enable_ki_protection
    async def listen(self) -> None:
        """The actor's other half: answer the backend's doorbell."""
        while True:
            await trio.lowlevel.wait_readable(self._doorbell)
            with suppress(BlockingIOError):
                self._doorbell.recv(4096)
            for token in self._collect():
                self._end(token)
            self._fill_window()

    def _collect(self) -> list[Token]:
        """A backend that cannot say what has ended is lost, with all that it was running."""
        try:
            return [token for token in self.backend.collect() if token in self.window]
        except Exception as error:
            self._lost = DeviceError(f"the device is lost ({error})")
            for token in self.window:
                token.error, token.failed_step = self._lost, None
            return list(self.window)

    def _cancel(self, request: Request) -> None:
        for token, submission in self.window.items():
            if submission.request is request:
                with suppress(Exception):  # then the task just runs to its end
                    self.backend.cancel(token)

    def _fill_window(self) -> None:
        while self.waiting:
            submission = self.waiting.next()
            if not submission.request.over.is_set() and not self._has_room_for(submission):
                return
            self.waiting.remove(submission)
            if submission.request.over.is_set() or not self._launch(submission):
                submission.end()

    def _has_room_for(self, submission: Submission) -> bool:
        launched = list(self.window.values())
        # An urgent request's next operation is only a message away; lesser work must not take its place.
        if self._by_priority and any(
            other.firing.priority > submission.firing.priority for other in launched
        ):
            return False
        return not self._fills(launched, 1)

    def _fills(self, submissions: list[Submission], share: float) -> bool:
        """Whether they would take up that share of the window."""
        config = self.backend.config
        seconds = sum(submission.recording.seconds for submission in submissions)
        return len(submissions) >= share * config.capacity or (
            len(submissions) >= share * 2 * config.lanes and seconds >= share * WINDOW_SECONDS
        )

    def _launch(self, submission: Submission) -> bool:
        after = [token for token in submission.after if token in self.window]
        if self._lost is not None:
            submission.request.fail(blame(self._lost, self.backend.id))
            return False
        try:
            token = self.backend.launch(
                submission.recording.task, after, report=self._must_report(submission)
            )
        except Exception as error:
            submission.request.fail(blame(error, self.backend.id))
            return False
        self.window[token] = submission
        if self.tracer is not None:
            submission.launched = trio.current_time()
        submission.request.holds.take()
        if submission.on_launch is not None:
            submission.on_launch(submission, token)
        return True

    def _must_report(self, submission: Submission) -> bool:
        """Each report takes a core from the workers, so refills are asked for twice a window, no more."""
        self._unreported = [*self._unreported, submission] if self.window else [submission]
        is_last_batch = not self.waiting and submission.firing.critical_path < WINDOW_SECONDS * 3 / 4
        wants_refill = not is_last_batch and self._fills(self._unreported, 1 / 2)
        report = submission.awaited or wants_refill or self.tracer is not None
        if report:
            self._unreported = []
        return report

    def _end(self, token: Token) -> None:
        submission = self.window.pop(token)
        self.completed += 1
        if self.tracer is not None and submission.fired is not None:
            self.tracer.firing(self.backend, submission, token)
        if error := failure(token, submission.recording, self.backend.id):
            submission.request.fail(error)
        submission.request.finish_operation()
        submission.end()
        submission.request.holds.drop()
