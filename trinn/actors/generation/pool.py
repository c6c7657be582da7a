"""The memory of a paged cache: one tensor of the TensorManager's, which steps update where it lies."""

from __future__ import annotations

from collections.abc import Sequence

from trinn.actors.leases import DeviceTensor
from trinn.actors.network import Network
from trinn.actors.request import Ticket
from trinn.actors.stages import copy_start
from trinn.backends.interface import Backend
from trinn.errors import MemoryLimitError, UnsupportedError
from trinn.graph.ops.paged import WORD
from trinn.graph.types import TensorType

KEPT_BYTES = 256 << 20
"""A pool of up to this size is kept through a lull. Half as much holds prefixes that nobody uses."""


class PagePool:
    """A pool doubles when it is full. While no sequence runs, the TensorManager may take its memory back."""

    def __init__(self, networks: Sequence[Network], host: Backend, words: int) -> None:
        slots = {
            network: slot
            for network in networks
            for slot in network.account.plan.inputs
            if slot.value.name == "pool"
        }
        memories = {
            slot.transfer.backend if slot.transfer and slot.device_root else slot.takes_arrays and host
            for slot in slots.values()
        }
        memory = memories.pop()
        if memories or not memory:
            raise UnsupportedError("its attention layers share one cache, and so must run on one backend")
        network = next(iter(slots))
        self._system, self.account, self._memory = network.system, network.account, memory
        self._words, self.page_bytes = words, words * WORD.itemsize
        self.tensor: DeviceTensor | None = None
        self.pages, self.account.is_cache = 0, True

    @property
    def room(self) -> int:
        """How many pages the pool could have, if no request needed memory."""
        nbytes = self._system.manager.ledger.room + (self.tensor.buffer.nbytes if self.tensor else 0)
        return int(min(nbytes, self._memory.config.largest_buffer or 1 << 60)) // self.page_bytes

    async def grow(self, needed: int, most: int, ticket: Ticket) -> bool:
        """Make room for `needed` pages. False if the contents are lost, for want of room to copy them."""
        old = self.tensor
        self.pages = min(max(needed, 2 * self.pages), most)
        try:
            self.tensor = await self._allocate()
        except MemoryLimitError:
            if old is None:
                raise
            self.tensor = None
            old.discard()
            self.tensor = await self._allocate()
            return False
        if old is not None:
            try:
                await copy_start(self._system, old, self.tensor, ticket)
            finally:
                old.discard()
        return True

    def discard(self) -> None:
        if self.tensor is not None:
            self.tensor.discard()
        self.tensor, self.pages = None, 0

    def rest(self) -> None:
        """Let the TensorManager take the pool's memory back if it needs the room."""
        if self.pages * self.page_bytes > KEPT_BYTES:
            self.discard()
        elif self.tensor is not None:
            self.account.resting = self.tensor.buffer
            self.tensor.drop()
            self.tensor = None

    def wake(self) -> None:
        """Take the pool's memory up again after `rest`. If it has been freed, there are no `pages`."""
        self.tensor = self._system.manager.wake(self.account, self._type)
        self.pages = self.pages if self.tensor else 0

    @property
    def _type(self) -> TensorType:
        return TensorType(WORD, (self.pages, self._words))

    async def _allocate(self) -> DeviceTensor:
        return await self._system.manager.allocate(self.account, self._memory, self._type)
