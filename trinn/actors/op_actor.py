"""The actor that stands for one operation of a plan."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

import trio

from trinn.actors.device import DeviceActor
from trinn.actors.frames import Recording
from trinn.actors.ordering import OneAtATime
from trinn.actors.recorder import Recorder
from trinn.actors.request import Delivery, Request, Submission
from trinn.actors.threads import in_thread
from trinn.backends.interface import Token
from trinn.backends.tensor import Tensor
from trinn.compiler.plan import Operation


class OpActor:
    """An op actor fires an operation's kernels once for each request, on the tensors that it is sent.

    A follower on the same device hears as soon as the task is launched, with a token in place of
    finished data, so the device never waits for Python. Any other follower hears when it has ended.
    """

    def __init__(
        self, operation: Operation, device: DeviceActor, executor: OneAtATime | None, in_slots: set[int]
    ) -> None:
        self.operation = operation
        self.device = device
        self._sender, self._inbox = trio.open_memory_channel[Delivery](math.inf)
        self._unread = 0
        self.followers: list[OpActor] = []
        self._submit = device.inbox.send if executor is None else partial(executor.submit, device)
        self._recorder = Recorder(operation)
        self._pending: dict[Request, tuple[Delivery, ...]] = {}
        self._has_far_followers = False
        self._slots = in_slots & {number for each in operation.instructions for number in each.tensors}
        """The numbers of the tensors in slots that the actor computes on or sends."""
        self._in_slots = in_slots

    def lead(self, follower: OpActor, tensors: list[int]) -> None:
        """Make this actor send `follower` the tensors with these numbers."""
        self.followers.append(follower)
        self._recorder.sent.append(tensors)
        self._slots |= self._in_slots.intersection(tensors)
        self._has_far_followers |= follower.device is not self.device

    def send(self, delivery: Delivery) -> None:
        """Put a message on the actor's channel. Admission bounds the requests that can pile up there."""
        self._unread += 1
        self._sender.send_nowait(delivery)

    def forget(self, request: Request) -> None:
        """Drop the inputs of a request that is over, if some have come and the rest never will."""
        if request in self._pending:
            self.send(Delivery(request, {}, {}))

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        """Fire once per request, as soon as its last input arrives. A burst costs one trip through trio."""
        while True:
            await self._handle(await self._inbox.receive())
            while self._unread:
                await self._handle(self._inbox.receive_nowait())

    async def _handle(self, delivery: Delivery) -> None:
        self._unread -= 1
        request, supplied = delivery.request, delivery.supplied
        earlier = self._pending.pop(request, ()) if self._pending else ()
        if request.is_over:
            return
        if len(earlier) + 1 < len(self.operation.after):
            self._pending[request] = *earlier, delivery
            return
        received, after = {}, []
        for number in self._slots:
            received[number] = supplied[number]
        for each in (*earlier, delivery):
            received |= each.results
            if each.token is not None:
                after.append(each.token)
        assert request.frame is not None
        recording = request.frame.recordings.get(self.operation)
        if recording is None or recording.received != received:
            recording = await self._record(request, received)
        if recording is not None:
            self._fire(request, recording, after, supplied)

    async def _record(self, request: Request, received: Mapping[int, Tensor]) -> Recording | None:
        """Bind the kernels the first time that a frame comes by, and later point them to other tensors."""
        frame = request.frame
        assert frame is not None
        known = frame.recordings.pop(self.operation, None)  # it is spoilt if this fails half-way
        request.memory.retain()
        try:
            if known is not None:
                recording = self._recorder.relocate(known, frame, received)
            elif self.device.backend.config.binds_slowly:
                recording = await in_thread(self._recorder.record, frame, received)
            else:
                recording = self._recorder.record(frame, received)
            frame.recordings[self.operation] = recording
            return recording
        except Exception as error:
            request.fail(error)
            return None
        finally:
            request.memory.drop()

    def _fire(
        self, request: Request, recording: Recording, after: list[Token], supplied: Mapping[int, Tensor]
    ) -> None:
        awaited = self._has_far_followers or not self.followers
        submission = Submission(request, self.operation, recording, after, awaited, supplied)
        if self.followers:
            submission.on_launch = self._forward
        if self._has_far_followers:
            submission.on_end = (self._forward,)
        if self.device.tracer is not None:
            submission.fired = trio.current_time()
        self._submit(submission)

    def _forward(self, submission: Submission, token: Token | None = None) -> None:
        if submission.request.is_over:
            return
        for follower, results in zip(self.followers, submission.recording.results, strict=True):
            if (follower.device is self.device) == (token is not None):
                follower.send(Delivery(submission.request, results, submission.supplied, token))
