"""The actor that alone submits work to one backend, for all models."""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import trio

from trinn.actors.frames import Recording
from trinn.actors.leases import Pin
from trinn.actors.mailbox import Mailbox
from trinn.actors.ordering import Policy, Queue
from trinn.actors.raising import blame, take_error
from trinn.actors.request import Request, Submission, Ticket
from trinn.actors.tensor_manager import TensorManager
from trinn.actors.tracing import Tracer
from trinn.actors.windows import RankedWindow, TimedWindow
from trinn.backends.interface import Backend, Token
from trinn.compiler.plan import Operation
from trinn.errors import DeviceError

INLINE_REQUEST_SECONDS, INLINE_TASK_SECONDS = 500e-6, 30e-6
"""A request or a task with less work than this for one core runs on the loop, sooner than a worker wakes."""


class DeviceActor:
    """A device actor starts one backend's tasks in order, and passes on their ends.

    Its `inbox` takes submissions; requests that are over, and whose work is to stop; tickets whose priority
    has risen; and None, to go on.
    """

    def __init__(
        self, backend: Backend, doorbell: socket.socket, policy: Policy | None, manager: TensorManager
    ) -> None:
        self.backend = backend
        self.inbox = Mailbox[Submission | Request | Ticket | None]()
        self.waiting = Queue(policy)
        window = RankedWindow if backend.config.preempts else TimedWindow
        self.window: RankedWindow | TimedWindow = window(backend, policy)
        self.completed = 0
        self.tracer: Tracer | None = None
        self._doorbell, self._manager, self._has_policy = doorbell, manager, policy is not None
        self.lost: DeviceError | None = None

    async def perform(self, model: str, name: str, steps: list[Any], memory: Pin, ticket: Ticket) -> float:
        """Run steps that no op actor fires, as a request of their own, and give their time in seconds."""
        request = Request(model, ticket, 0.0, memory, None, unfinished=1)
        recording, started = Recording(self.backend.record(steps), steps), trio.current_time()
        operation = Operation(0, [], name=name)
        self.inbox.send(Submission(request, operation, recording, (), True, {}, fired=started))
        await request.outcome(self.inbox.send)
        return trio.current_time() - started

    def when_settled(self, callback: Callable[[], None]) -> None:
        """Make a decision that should see all that happens at this moment. In real time that is now."""
        callback()

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        while True:
            self._handle(await self.inbox.receive())

    @trio.lowlevel.enable_ki_protection
    async def listen(self) -> None:
        """Collect the tasks that have ended whenever the backend rings its doorbell."""
        while True:
            await trio.lowlevel.wait_readable(self._doorbell)
            with suppress(BlockingIOError):
                self._doorbell.recv(4096)
            self._end_all(self._collect())
            self._dispatch()

    def _handle(self, messages: list[Submission | Request | Ticket | None]) -> None:
        for message in messages:
            if isinstance(message, Submission):
                self.waiting.add(message)
            elif isinstance(message, Ticket):
                self.waiting.reorder(message)
                self.window.reorder(message)
            elif message is not None:
                self._abandon(message)
        self.when_settled(self._dispatch)

    def _abandon(self, request: Request) -> None:
        self.waiting.bring_forward(request)
        for token, submission in self.window.items():
            if submission.request is request:
                with suppress(Exception):  # then the task just runs to its end
                    self.backend.cancel(token)

    def _dispatch(self) -> None:
        """Start what waits, in order, while there is room. After an inline task, the loop goes first."""
        while self.waiting:
            submission = self.waiting[0]
            request, is_inline = submission.request, False
            try:
                if self.lost is not None:
                    raise DeviceError(*self.lost.args)  # one error would gather every traceback
                if request.is_over:
                    self._notify(submission)
                elif is_inline := self._suits_the_loop(submission):
                    self._run_inline(submission)
                elif self.window.has_room(submission):
                    self._launch(submission)
                else:
                    return
            except Exception as error:
                request.fail(blame(error, self.backend.id))
                self._notify(submission)
            del self.waiting[0]
            if is_inline and self.waiting:
                self.inbox.send(None)
                return

    def _suits_the_loop(self, submission: Submission) -> bool:
        config, frame = self.backend.config, submission.request.frame
        if frame is None or (self.window and self._must_follow(submission)):
            return False
        if config.host_memory:
            is_short = (
                submission.recording.seconds * config.lanes < INLINE_TASK_SECONDS
                or frame.binding.seconds * config.lanes < INLINE_REQUEST_SECONDS
            )
        else:  # such a device works beside the loop, so several tasks had better overlap
            is_short = self._manager.live_leases == 1 == len(frame.binding.plan.operations)
        return is_short and self.backend.can_run_inline(submission.recording.task)

    def _must_follow(self, submission: Submission) -> bool:
        """Whether some launched task may have to come before `submission`."""
        is_awaiting = any(token in self.window for token in submission.after)
        return is_awaiting or self._has_policy or self.window.outranks(submission)

    def _run_inline(self, submission: Submission) -> None:
        if self.tracer is not None:
            submission.launched = trio.current_time()
        token = self.backend.run_inline(submission.recording.task)
        if submission.on_launch is not None and token.error is None:
            submission.on_launch(submission, token)
        self._end(submission, token)

    def _launch(self, submission: Submission) -> None:
        after = [token for token in submission.after if token in self.window]
        wants_refill = self.window.wants_report(submission, others_wait=len(self.waiting) > 1)
        report = wants_refill or submission.awaited or self.tracer is not None
        token = self.backend.launch(submission.recording.task, after, report=report)
        submission.request.memory.retain()
        self.window.add(token, submission)
        if self.tracer is not None:
            submission.launched = trio.current_time()
        if submission.on_launch is not None:
            submission.on_launch(submission, token)

    def _collect(self) -> list[Token]:
        """Collect the tokens that have ended. A backend that fails to is lost, with all its tasks."""
        try:
            return [token for token in self.backend.collect() if token in self.window]
        except Exception as error:
            self.lost = DeviceError(f"the device is lost ({error})")
            for token in self.window:
                token.error, token.failed_step = self.lost, None
            return list(self.window)

    def _end_all(self, tokens: list[Token]) -> None:
        for token in tokens:
            submission = self.window.remove(token)
            self._end(submission, token)
            submission.request.memory.drop()

    def _end(self, submission: Submission, token: Token) -> None:
        self.completed += 1
        if self.tracer is not None:
            self.tracer.firing(self.backend, submission, token)
        if token.error is not None:
            nodes, step = submission.recording.nodes, token.failed_step
            culprit = nodes[step] if nodes and step is not None else self.backend.id
            submission.request.fail(blame(take_error(token), culprit))
        submission.request.finish_operation()
        if submission.on_end:
            self._notify(submission)

    def _notify(self, submission: Submission) -> None:
        for callback in submission.on_end:
            callback(submission)
