"""What can run a request, and the data that passes between stages, iterations and a handle's steps."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

from trinn.actors.copying import Copier
from trinn.actors.leases import DeviceTensor, Pin
from trinn.actors.request import Ticket
from trinn.actors.system import ActorSystem
from trinn.backends.interface import Backend
from trinn.backends.tensor import Tensor, host_buffer
from trinn.graph.types import Array

Data: TypeAlias = Array | DeviceTensor | None
"""An input or an output of a stage. None stands for a value of a branch that is not taken."""

Link: TypeAlias = tuple[int, int]
"""The positions of an input, and of the output that feeds it next time."""


class Runner:
    """A runner takes a request's inputs, and gives outputs that are the caller's own.

    Most can also take tensors that are on a device, and leave their outputs there.
    """

    async def run(self, inputs: Sequence[Any], ticket: Ticket, keep: Collection[int] = ()) -> list[Any]:
        """Run a request. The outputs in `keep` may be device tensors, which the caller must drop."""
        raise NotImplementedError

    def accepts(self, position: int, memory: Backend) -> bool:
        """Whether this input may be given in that device's memory."""
        return False

    def offers(self, position: int) -> Backend | None:
        """The device on which this output can stay, if that is known before a request."""
        return None

    def keeps(self, links: Collection[Link]) -> list[int]:
        """The outputs to `keep`, if these feed the next request."""
        return [
            output
            for output in dict.fromkeys(origin for _, origin in links)
            if (device := self.offers(output))
            and all(self.accepts(position, device) for position, origin in links if origin == output)
        ]


def retain_all(values: Iterable[Data]) -> None:
    for data in values:
        if isinstance(data, DeviceTensor):
            data.retain()


def drop_all(values: Iterable[Data]) -> None:
    for data in values:
        if isinstance(data, DeviceTensor):
            data.drop()


async def make_own(
    system: ActorSystem, values: list[Any], positions: Iterable[int], ticket: Ticket, keep: Collection[int]
) -> None:
    """Replace these values by arrays that nothing else refers to. Device tensors to `keep` stay."""
    copier = Copier()
    for position in positions:
        if not isinstance(data := values[position], DeviceTensor):
            values[position] = await copier.copy_of(data)
        elif position not in keep:
            values[position] = await download(system, data, ticket)


async def download(system: ActorSystem, tensor: DeviceTensor, ticket: Ticket) -> Array:
    """Fetch a tensor that was left on its device before anyone knew that the host would want it."""
    backend, target = tensor.memory, Tensor(tensor.type, host_buffer(tensor.type.nbytes))
    steps = [backend.download(Tensor(tensor.type, tensor.buffer), target)] if target.size else []
    await _perform(system, "Download", steps, [tensor], ticket)
    return target.array


async def copy_start(system: ActorSystem, source: DeviceTensor, target: DeviceTensor, ticket: Ticket) -> None:
    """Copy a tensor to the start of a larger one in the same memory."""
    backend, old, new = source.memory, Tensor(source.type, source.buffer), Tensor(source.type, target.buffer)
    if backend.config.host_memory:
        await Copier().copy_into(new.array, old.array)
    else:
        await _perform(system, "Copy", [backend.copy(old, new)], [source, target], ticket)


async def _perform(
    system: ActorSystem, name: str, steps: list[Any], tensors: list[DeviceTensor], ticket: Ticket
) -> None:
    backend, pin = tensors[0].memory, Pin(system.manager)
    for tensor in tensors:
        pin.add(tensor)
    try:
        await system.devices[backend].perform(tensors[0].account.model, name, steps, pin, ticket)
    finally:
        pin.drop()
