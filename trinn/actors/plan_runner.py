"""Takes a request through one plan: bind, lease an arena, fill the slots, and send it to the actors."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from trinn.actors.borrowing import FEWEST_BYTES, borrow
from trinn.actors.claims import StepTicket
from trinn.actors.copying import Copier
from trinn.actors.frames import Frame, Recent, shapes_kept
from trinn.actors.leases import DeviceTensor, Lease
from trinn.actors.ledger import Crowded
from trinn.actors.network import Network
from trinn.actors.request import Ticket
from trinn.actors.stages import Data, Runner
from trinn.actors.threads import in_thread
from trinn.backends.interface import Backend
from trinn.backends.tensor import Buffer, Tensor
from trinn.compiler.binding import Binder, Binding
from trinn.compiler.plan import Slot
from trinn.graph.types import Array

RULES_ON_THE_LOOP = 500
"""Binding takes up to 50 µs a rule; a plan with more distinct rules than this is bound in a thread."""


class PlanRunner(Runner):
    """A stage that is one network of actors."""

    def __init__(self, network: Network) -> None:
        self._network, self._account, self._plan = network, network.account, network.account.plan
        self._system, self._manager = network.system, network.system.manager
        self._binder = Binder(self._plan)
        self._bindings = Recent[Binding]()
        self._decisive = [position for position, slot in enumerate(self._plan.inputs) if slot.is_decisive]

    def accepts(self, position: int, memory: Backend) -> bool:
        slot = self._plan.inputs[position]
        return not (slot.is_in_memory or slot.is_decisive) or _device_of(slot) is memory

    def offers(self, position: int) -> Backend | None:
        return _device_of(self._plan.outputs[position])

    async def run(self, inputs: Sequence[Data], ticket: Ticket, keep: Collection[int] = ()) -> list[Data]:
        """Run one request through the plan.

        If cancelled, this returns at once; the devices stop between kernels, and then free the arena.
        """
        tracer = self._system.tracer
        kept: dict[int, DeviceTensor] = {}
        began = 0.0 if tracer is None else tracer.call(self._network.model, ticket)
        try:
            binding = self._bindings.find(self._key(inputs, keep)) or await self.bind(inputs, keep)
            if keep:
                with ticket.interruptible():
                    for position in keep:
                        await self._allocate(binding, position, kept)
            lease = self._manager.lease(self._account, binding, ticket)
            try:
                outputs = await self._pass_through(lease, inputs, kept)
            finally:
                lease.drop()
            kept = {}  # they are the caller's now
            return outputs
        except Crowded:
            if isinstance(ticket, StepTicket):
                raise
        finally:
            for tensor in kept.values():
                tensor.drop()
            if tracer is not None:
                tracer.finish(self._network.model, ticket, began)
        return await self._manager.claims.retry(ticket, partial(self.run, inputs, ticket, keep))

    async def bind(self, inputs: Sequence[Data], keep: Collection[int] = ()) -> Binding:
        key = self._key(inputs, keep)
        return self._bindings.find(key) or self._bindings.add(
            key, await self._bind_anew(inputs, keep), shapes_kept(self._plan)
        )

    async def _bind_anew(self, inputs: Sequence[Data], keep: Collection[int]) -> Binding:
        plan = self._plan
        on_device = {plan.outputs[position] for position in keep}
        for slot, data in zip(plan.inputs, inputs, strict=True):
            if isinstance(data, DeviceTensor) and slot.is_in_memory:
                on_device.add(slot)
        if len(plan.layout.rules) <= RULES_ON_THE_LOOP:
            return self._binder.bind(inputs, on_device)
        fixed = list(inputs)  # the caller must not be able to change what the thread reads
        for position in self._decisive:
            fixed[position] = None if inputs[position] is None else np.array(inputs[position])
        return await in_thread(self._binder.bind, fixed, on_device)

    def _key(self, inputs: Sequence[Data], keep: Collection[int]) -> Hashable:
        """Make a key that is equal for requests that can share a binding."""
        key: list[Any] = [None if data is None else (data.shape, type(data)) for data in inputs]
        for position in self._decisive:
            if isinstance(array := inputs[position], np.ndarray):
                key += array.dtype, array.tobytes()
        return *key, *keep

    async def _allocate(self, binding: Binding, position: int, kept: dict[int, DeviceTensor]) -> None:
        slot = self._plan.outputs[position]
        if (memory := _device_of(slot)) and not binding.is_absent(slot.value):
            kept[position] = await self._manager.allocate(self._account, memory, binding.type_of(slot.value))

    async def _pass_through(
        self, lease: Lease, inputs: Sequence[Data], kept: dict[int, DeviceTensor]
    ) -> list[Data]:
        frame = lease.frame_in(lease.arena or await lease.granted())
        for value, target in frame.worked_out:
            target[...] = frame.binding.contents(value)
        supplied = frame.slots
        results: list[Data] = [None] * len(frame.outputs)
        if is_large := frame.binding.on_device or frame.slot_bytes >= FEWEST_BYTES:
            await self._supply(lease, frame, inputs, results, kept, supplied := supplied.copy())
        else:
            for position, array in enumerate(frame.inputs):
                if array is not None:
                    array[...] = inputs[position]
        await self._network.carry(lease, frame, supplied)
        self._manager.end_turn(lease)
        if not is_large:
            return [None if array is None else array.copy() for array in frame.outputs]
        copier = Copier()
        for position, array in enumerate(frame.outputs):
            if array is not None and results[position] is None:
                results[position] = await copier.copy_of(array)
        return results

    async def _supply(
        self,
        lease: Lease,
        frame: Frame,
        inputs: Sequence[Data],
        results: list[Data],
        kept: dict[int, DeviceTensor],
        supplied: dict[int, Tensor],
    ) -> None:
        """Give each slot a buffer of its own if it can have one, and copy the other inputs to the arena."""

        def supply(slot: Slot, data: Data, lent: Buffer | None = None) -> bool:
            if isinstance(data, DeviceTensor):
                lease.add(data)
                for root in slot.roots:
                    supplied.update(frame.moved(root, data.buffer))
            elif buffer := lent or (borrow(data) if slot.takes_arrays and data is not None else None):
                lease.borrowed += (buffer,)
                supplied.update(frame.moved(slot.root, buffer))
            else:
                return False
            return True

        for position, (slot, array) in enumerate(zip(self._plan.outputs, frame.outputs, strict=True)):
            result: Data = kept.get(position)
            lent = None
            if array is not None and array.nbytes >= FEWEST_BYTES:
                if slot.takes_arrays:
                    result = np.empty(array.shape, array.dtype)
                elif frame.recordings and (device := _device_of(slot)):  # pinning pays only if shapes recur
                    result, lent = await self._manager.lend(self._account, device, array) or (None, None)
            if supply(slot, result, lent):
                results[position] = result
        copier = Copier()
        for slot, array, data in zip(self._plan.inputs, frame.inputs, inputs, strict=True):
            if slot.is_in_memory and not supply(slot, data) and array is not None:
                await copier.copy_into(array, cast("Array", data))


def _device_of(slot: Slot) -> Backend | None:
    return None if slot.transfer is None else slot.transfer.backend
