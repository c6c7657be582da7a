"""The actor that stands for one operation of a plan."""

from __future__ import annotations

import trio

from trinn.actors.device import DeviceActor
from trinn.actors.executors import Executor
from trinn.actors.frames import Frame, Recording
from trinn.actors.mailbox import Mailbox
from trinn.actors.request import Delivery, Detour, Request, Submission, blame
from trinn.backends.interface import Token
from trinn.backends.tensor import Tensor
from trinn.compiler.plan import Operation


class OpActor:
    """Holds an operation's kernels, and fires them once for each request.

    A follower on the same device hears as soon as the task is launched, with a token in place of
    finished data, so the device never waits for Python. Any other follower hears when it has ended.
    """

    def __init__(self, operation: Operation, device: DeviceActor, executor: Executor) -> None:
        self.operation = operation
        self.device = device
        self.inbox = Mailbox[Delivery]()
        self.followers: list[OpActor] = []
        self._executor = executor
        self._pending: dict[Request, list[Delivery]] = {}
        self._has_far_followers = False

    def lead(self, follower: OpActor) -> None:
        self.followers.append(follower)
        self._has_far_followers |= follower.device is not self.device

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        """Fire once per request, as soon as its last input arrives."""
        while True:
            await self._handle(await self.inbox.receive())

    async def _handle(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            if inputs := self._match(delivery):
                await self._fire(delivery.request, inputs)

    def forget(self, request: Request) -> None:
        """Drop the inputs of a request that is over, if some have come and the rest never will."""
        if request in self._pending:
            self.inbox.send(Delivery(request, {}))

    def _match(self, delivery: Delivery) -> list[Delivery] | None:
        inputs = [*self._pending.pop(delivery.request, []), delivery]
        if delivery.request.is_over:
            return None
        if len(inputs) < len(self.operation.after):
            self._pending[delivery.request] = inputs
            return None
        return inputs

    async def _fire(self, request: Request, inputs: list[Delivery]) -> None:
        recording = request.frame.recordings.get(self.operation) or await self._record(request, inputs)
        if recording is None:
            return
        if request.detour is not None:
            try:
                recording = self._redirected(recording, request.frame, request.detour)
            except Exception as error:
                request.fail(blame(error, self.device.backend.id))
                return
        submission = Submission(
            request,
            self.operation,
            recording,
            model=self._executor,
            after=[delivery.token for delivery in inputs if delivery.token is not None],
            awaited=self._has_far_followers or not self.followers,
            on_launch=self._forward,
            on_end=(self._forward,) if self._has_far_followers else (),
        )
        if self.device.tracer is not None:
            submission.fired = trio.current_time()
        self._executor.submit(submission, self.device)

    def _forward(self, submission: Submission, token: Token | None = None) -> None:
        if submission.request.is_over:
            return
        for follower, tensors in zip(self.followers, submission.recording.parcels, strict=True):
            if (follower.device is self.device) == (token is not None):
                follower.inbox.send(Delivery(submission.request, tensors, token))

    def _redirected(self, recording: Recording, frame: Frame, detour: Detour) -> Recording:
        backend, steps = self.device.backend, list(recording.steps)
        for position, node in enumerate(recording.nodes):
            if node in detour.sources:
                steps[position] = backend.copy(detour.sources[node], frame.tensor(node.outputs[0]))
            elif node in detour.targets:  # the state may be a reshaping of what is downloaded
                source = frame.tensor(node.inputs[0])
                steps[position] = backend.copy(source, Tensor(source.type, detour.targets[node].buffer))
        return recording._replace(task=backend.record(steps), steps=steps)

    async def _record(self, request: Request, inputs: list[Delivery]) -> Recording | None:
        """Bind the kernels to the tensors, the first time that a frame comes by."""
        received = {number: tensor for delivery in inputs for number, tensor in delivery.tensors.items()}
        request.holds.take()
        try:
            if self.device.backend.config.binds_slowly:
                recording = await trio.to_thread.run_sync(self._bind_all, request.frame, received)
            else:
                recording = self._bind_all(request.frame, received)
        except Exception as error:
            request.fail(error)
            return None
        finally:
            request.holds.drop()
        request.frame.recordings[self.operation] = recording
        return recording

    def _bind_all(self, frame: Frame, received: dict[int, Tensor]) -> Recording:
        outline, outcomes, own = frame.binding.outline, frame.binding.outcomes, frame.tensors
        uses = [use for use in outline.uses[self.operation.index] if outcomes[use.application].has_work]
        steps = []
        for use in uses:
            try:
                steps.append(frame.step(use, [received.get(number) or own[number] for number in use.tensors]))
            except Exception as error:
                raise blame(error, use.instruction.node) from error
        try:
            task = self.device.backend.record(steps)
        except Exception as error:
            raise blame(error, self.device.backend.id) from error
        sent = [follower.operation.after[self.operation] for follower in self.followers]
        parcels = [{at: own[at] for at in map(outline.tensor_numbers.__getitem__, values)} for values in sent]
        seconds = sum([outcomes[use.application].seconds for use in uses])
        return Recording(task, steps, [use.instruction.node for use in uses], seconds, parcels)
