"""What the TensorManager hands out: leases of arenas, and tensors that stay on a device."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trinn.actors.frames import Arena, Frame, shapes_kept
from trinn.actors.ledger import Account
from trinn.actors.raising import take_error
from trinn.actors.request import Ticket
from trinn.backends.interface import Backend
from trinn.backends.tensor import Buffer
from trinn.compiler.binding import Binding
from trinn.errors import Error
from trinn.graph.types import TensorType

if TYPE_CHECKING:
    from trinn.actors.tensor_manager import TensorManager


class Counted:
    """An object that starts with one reference, and is released when the last is dropped.

    Cancelling is not completing: a caller that has left drops its reference at once, and each of its launched
    tasks drops its own when the device is done with it.
    """

    _references = 1

    def retain(self) -> None:
        self._references += 1

    def drop(self) -> None:
        self._references -= 1
        if not self._references:
            self._release()

    def _release(self) -> None:
        raise NotImplementedError


class DeviceTensor(Counted):
    """An output that stays in a device's memory, for a later stage, iteration of a loop, or request."""

    is_reusable = True

    def __init__(
        self, manager: TensorManager, account: Account, memory: Backend, type: TensorType, buffer: Buffer
    ) -> None:
        self._manager, self.account, self.memory = manager, account, memory
        self.type, self.shape, self.buffer = type, type.sizes, buffer

    def discard(self) -> None:
        """Drop the tensor, and let its buffer be freed instead of waiting for another use."""
        self.is_reusable = False
        self.drop()

    def _release(self) -> None:
        self._manager.take_back_tensor(self)


class Pin(Counted):
    """A pin keeps device tensors alive while tasks may use them, and the closing of their model waits."""

    _tensors: tuple[DeviceTensor, ...] = ()

    def __init__(self, manager: TensorManager) -> None:
        self._manager = manager

    def add(self, tensor: DeviceTensor) -> None:
        tensor.retain()
        tensor.account.pins += 1
        self._tensors += (tensor,)

    def _release(self) -> None:
        for tensor in self._tensors:
            tensor.account.pins -= 1
            tensor.drop()
            self._manager.close_if_idle(tensor.account)


class Lease(Pin):
    """A request's claim on a whole arena. Leasing all at once, never piecemeal, rules out deadlock.

    With its last reference the arena goes back, or the claim is withdrawn.
    """

    arena: Arena | None = None
    error: Error | None = None
    turn = 0.0

    borrowed: tuple[Buffer, ...] = ()
    """The caller's arrays. Tasks outlive their request, and must not keep those alive."""

    def __init__(self, manager: TensorManager, account: Account, binding: Binding, ticket: Ticket) -> None:
        self._manager, self.account, self.binding, self.ticket = manager, account, binding, ticket

    def __lt__(self, other: Lease) -> bool:
        return self.ticket < other.ticket

    async def granted(self) -> Arena:
        while self.arena is None:
            if self.error is not None:
                raise take_error(self)
            await self.ticket.wait()
        return self.arena

    def frame_in(self, arena: Arena) -> Frame:
        frames, binding = arena.frames, self.binding
        return frames.find(binding) or frames.add(
            binding, Frame(binding, self.account.constants, arena.buffers), shapes_kept(binding.plan)
        )

    def _release(self) -> None:
        for buffer in self.borrowed:
            buffer.handle = None
        self._manager.release(self)
        if self._tensors:
            super()._release()
