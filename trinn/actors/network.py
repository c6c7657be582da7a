"""The op actors of one plan, wired together, and the way in and out for a request."""

from __future__ import annotations

import trio

from trinn.actors.executors import Executor
from trinn.actors.frames import Recent
from trinn.actors.ledger import Account
from trinn.actors.op_actor import OpActor
from trinn.actors.request import Delivery, Detour, Request, Ticket
from trinn.actors.system import ActorSystem
from trinn.compiler.binding import Arrays, Binder, Binding
from trinn.compiler.plan import Plan

IN_PLACE_SECONDS = 0.5e-3
"""A plan of one operation and less work than this for one lane runs on the loop: messages would double it."""

MIN_REQUESTS = 4
"""A plan admits this many requests at once, or two for each lane of its widest backend if that is more."""

RULES_ON_THE_LOOP = 500
"""Binding takes up to 50 µs a rule, where none repeats; a longer plan is bound in a thread."""


class Network:
    def __init__(
        self, system: ActorSystem, model: str, account: Account, executor: Executor, in_place: bool
    ) -> None:
        self.account, self._model = account, model
        self._system, self._manager, self._plan = system, system.manager, account.plan
        self.actors = [OpActor(op, system.devices[op.backend], executor) for op in self._plan.operations]
        for actor in self.actors:
            for earlier in actor.operation.after:
                self.actors[earlier.index].lead(actor)
        self._entrances = [actor for actor in self.actors if not actor.operation.after]
        self._devices = {actor.device for actor in self.actors}
        self._in_place = in_place and len(self.actors) == 1
        self._running = 0
        self._binder = Binder(self._plan, account.constants)
        self._bindings = Recent[Binding]()
        self._scope, self._actors_ended = trio.CancelScope(), trio.Event()

    @classmethod
    async def start(
        cls, system: ActorSystem, model: str, plan: Plan, executor: Executor, *, in_place: bool
    ) -> Network:
        """Store the plan's constants and start its actors."""
        lanes = max((operation.backend.config.lanes for operation in plan.operations), default=1)
        account = await system.manager.open_account(plan, limit=max(MIN_REQUESTS, 2 * lanes))
        network = cls(system, model, account, executor, in_place)
        system.op_actors += len(network.actors)
        system.spawn(network._serve, model)
        return network

    @trio.lowlevel.enable_ki_protection
    async def _serve(self) -> None:
        try:
            with self._scope:
                async with trio.open_nursery() as nursery:
                    for actor in self.actors:
                        nursery.start_soon(actor.serve, name=f"trinn op {actor.operation.name}")
        finally:
            self._system.op_actors -= len(self.actors)
            self._actors_ended.set()

    def stop(self) -> None:
        """End the actors, and free the memory once every request has been withdrawn."""
        self._scope.cancel()
        self._manager.close_account(self.account)

    async def stopped(self) -> None:
        await self._actors_ended.wait()
        await self.account.closed.wait()

    async def run(self, arrays: Arrays, ticket: Ticket, detour: Detour | None = None) -> Arrays:
        """If cancelled, this returns at once; the devices stop between kernels, and then free the arena."""
        self._running += 1
        try:
            if self._system.tracer is None:
                return await self._run(arrays, ticket, detour)
            with self._system.tracer.request(self._model, ticket):
                return await self._run(arrays, ticket, detour)
        finally:
            self._running -= 1

    async def _run(self, arrays: Arrays, ticket: Ticket, detour: Detour | None) -> Arrays:
        binding = await self.bind(arrays)
        if self._in_place and detour is None and self._suits_the_loop(binding):
            await trio.lowlevel.checkpoint()
            if (outputs := self._run_in_place(binding, arrays)) is not None:
                return outputs
        lease = self._manager.lease(self.account, binding, ticket)
        try:
            frame = await lease.frame()
            if detour is not None:
                detour.holds = lease.holds
            frame.write_inputs(arrays, detour.inputs if detour else ())
            if self.actors:
                await self._pass_through(
                    Request(self._model, ticket, frame, lease.holds, len(self.actors), detour)
                )
            return frame.read_outputs(detour.outputs if detour else ())
        finally:
            lease.holds.drop()

    async def _pass_through(self, request: Request) -> None:
        for actor in self._entrances:
            actor.inbox.send(Delivery(request, {}))
        try:
            await request.outcome()
        finally:
            if request.unfinished:
                self._abandon(request)

    def _suits_the_loop(self, binding: Binding) -> bool:
        """A device with its own memory works beside the loop, so several requests had better overlap."""
        config = self.actors[0].device.backend.config
        if not config.host_memory:
            return self._running == 1
        return binding.total_seconds * config.lanes < IN_PLACE_SECONDS

    def _run_in_place(self, binding: Binding, arrays: Arrays) -> Arrays | None:
        """The outputs, if the one actor has left its task in a frame that is idle now."""
        (actor,) = self.actors
        frame = self._manager.idle_frame(self.account, binding)
        if frame is None or actor.operation not in frame.recordings or not self._suits_the_loop(binding):
            return None
        recording = frame.recordings[actor.operation]
        if not actor.device.backend.can_run_in_place(recording.task):
            return None
        frame.write_inputs(arrays)
        actor.device.run_in_place(recording)
        return frame.read_outputs()

    async def bind(self, arrays: Arrays) -> Binding:
        key = self._binder.key(arrays)
        if binding := self._bindings.get(key):
            return binding
        if len(self._plan.rules) > RULES_ON_THE_LOOP:
            binding = await trio.to_thread.run_sync(self._binder.bind, self._binder.snapshot(arrays))
            return self._bindings.put(key, binding)
        return self._bindings.put(key, self._binder.bind(arrays))

    def _abandon(self, request: Request) -> None:
        for device in self._devices:
            device.abandon(request)
        for actor in self.actors:
            actor.forget(request)
