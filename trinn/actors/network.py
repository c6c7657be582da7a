"""The op actors of one plan, wired together."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping
from functools import partial

import trio

from trinn.actors.frames import Frame
from trinn.actors.leases import Lease
from trinn.actors.ledger import Account, Crowded
from trinn.actors.op_actor import OpActor
from trinn.actors.ordering import OneAtATime
from trinn.actors.request import Delivery, Request, Ticket
from trinn.actors.system import ActorSystem
from trinn.backends.tensor import Tensor
from trinn.compiler.plan import Plan

MIN_REQUESTS = 4
"""A plan admits this many requests at once, or two for each lane of its widest backend if that is more.

Twice as many stream the smallest models 7% faster and the others no faster, with twice the arenas.
"""


class Network:
    """A network holds a plan's op actors and its account, from loading until it is stopped."""

    def __init__(self, system: ActorSystem, account: Account, executor: OneAtATime | None) -> None:
        self.system, self.model, self.account = system, account.model, account
        plan = account.plan
        self.actors = [
            OpActor(op, system.devices[op.backend], executor, plan.layout.in_slots) for op in plan.operations
        ]
        for actor in self.actors:
            for earlier, values in actor.operation.after.items():
                self.actors[earlier.index].lead(actor, list(map(plan.layout.tensor_number, values)))
        self._entrances = [actor for actor in self.actors if not actor.operation.after]
        self._devices = {actor.device for actor in self.actors}
        self._scope, self._actors_ended = trio.CancelScope(), trio.Event()

    @classmethod
    async def start(
        cls, system: ActorSystem, model: str, plan: Plan, executor: OneAtATime | None = None
    ) -> Network:
        """Store the plan's constants and start its actors."""
        lanes = max((operation.backend.config.lanes for operation in plan.operations), default=1)
        try:
            account = await system.manager.open_account(model, plan, limit=max(MIN_REQUESTS, 2 * lanes))
        except Crowded:
            ticket = Ticket(next(system.request_numbers), 0)
            again = partial(cls.start, system, model, plan, executor)
            return await system.manager.claims.retry(ticket, again)
        network = cls(system, account, executor)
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
            self.system.op_actors -= len(self.actors)
            self._actors_ended.set()

    def stop(self) -> None:
        """End the actors, and free the memory once every request has been withdrawn."""
        self._scope.cancel()
        self.system.manager.close_account(self.account)

    async def stopped(self) -> None:
        await self._actors_ended.wait()
        await self.account.closed.wait()

    def carry(self, lease: Lease, frame: Frame, supplied: Mapping[int, Tensor]) -> Awaitable[None]:
        """Send a request to the first actors, and wait until the last have fired and their tasks have ended.

        If it is cancelled or fails, this returns at once, and the devices stop between kernels.
        """
        request = Request(self.model, lease.ticket, lease.turn, lease, frame, len(self.actors))
        for actor in self._entrances:
            actor.send(Delivery(request, {}, supplied))
        return request.outcome(self._abandon) if self.actors else request.ticket.checkpoint()

    def _abandon(self, request: Request) -> None:
        for device in self._devices:
            device.inbox.send(request)
        for actor in self.actors:
            actor.forget(request)
