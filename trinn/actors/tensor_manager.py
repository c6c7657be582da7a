"""The actor that owns every allocation, and decides who gets memory when."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Mapping
from functools import partial

import trio

from trinn.actors.allocating import new_arena, roomy
from trinn.actors.claims import Claims
from trinn.actors.frames import Arena
from trinn.actors.leases import DeviceTensor, Lease
from trinn.actors.ledger import ALWAYS_SMALL, Account, Ledger, constant_bytes, store_constants
from trinn.actors.loans import Loans
from trinn.actors.mailbox import Mailbox
from trinn.actors.ordering import PLACES_PER_LIMIT, may_start
from trinn.actors.request import Ticket
from trinn.actors.threads import in_thread
from trinn.backends.interface import Backend
from trinn.backends.pinning import Pinning
from trinn.backends.tensor import Buffer
from trinn.compiler.binding import Binding, Segment, require_one_buffer
from trinn.compiler.plan import Plan
from trinn.errors import Error, MemoryLimitError
from trinn.graph.types import Array, TensorType

IDLE_SECONDS = 30
"""Surplus memory is freed once it has been unused for between one and two times this long."""

MOST_HANDING_OVER = 32
"""How many requests may hold tensors on a device between two stages. Any more go through the host."""


class TensorManager:
    """The TensorManager admits requests by priority and then by age, across all models.

    Whatever allocates an arena, or might have to wait, goes through its inbox. While no one waits, a pooled
    arena changes hands at once, which spares a short request two messages.

    An admitted request gets a turn, by weighted fair queuing, so that a heavy model cannot starve a light
    one. The turn is when it would end if its plan had the device to itself, on a clock that follows those
    that do end.
    """

    def __init__(self, memory_limit: int | None) -> None:
        self.ledger = Ledger(memory_limit)
        self.claims = Claims(self.ledger)
        self.live_leases = 0
        """How many leases are granted or waiting."""
        self._inbox = Mailbox[Callable[[], None] | None]()
        self._waiting: dict[Account, list[Lease]] = {}
        self._unanswered: set[Lease] = set()
        self._handing_over = 0
        self._clock = 0.0
        self._room_changed = trio.lowlevel.ParkingLot()
        self._has_surplus = trio.Event()

    @property
    def requests_running(self) -> int:
        return sum(len(account.granted) for account in self.ledger.accounts)

    @property
    def requests_waiting(self) -> int:
        return len(self._unanswered)

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        while True:
            self._handle(await self._inbox.receive())
            await self._admit()

    def _handle(self, messages: list[Callable[[], None] | None]) -> None:
        """Carry out the messages. None only says that there may be more room."""
        for message in filter(None, messages):
            message()
        self._room_changed.unpark_all()

    @trio.lowlevel.enable_ki_protection
    async def tidy(self) -> None:
        """Shrink the pools after a spike, even if no request follows it."""
        while True:
            await self._has_surplus.wait()
            self._has_surplus = trio.Event()
            last_leases = {account: account.last_lease for account in self.ledger.accounts}
            await trio.sleep(IDLE_SECONDS)
            while last_leases:
                self.ledger.free_surplus(*last_leases.popitem())

    async def open_account(self, model: str, plan: Plan, limit: int) -> Account:
        """Store the plan's constants. If this fails or is cancelled, nothing stays allocated."""
        self.ledger.refuse_if_hopeless(nbytes := constant_bytes(plan), "loading it")
        account = Account(model, plan, limit, reserved=nbytes)
        self.ledger.accounts[account] = None
        try:
            await self._make_reserved_room()
            await in_thread(store_constants, account)
        except BaseException:
            self.close_account(account)
            raise
        finally:
            self.ledger.count_constants(account)
        return account

    def close_account(self, account: Account) -> None:
        """Have the ledger `close` an account as soon as no task uses it. That sets `account.closed`."""
        account.closing = True
        self._inbox.send(partial(self.close_if_idle, account))

    def close_if_idle(self, account: Account) -> None:
        if account.closing and not account.pins and not account.granted:
            self.ledger.close(account)

    def lease(self, account: Account, binding: Binding, ticket: Ticket) -> Lease:
        """Ask for an arena. The caller has the lease's first reference, and must drop it."""
        lease = Lease(self, account, binding, ticket)
        if self._is_quiet and self._may_admit(lease) and (arena := self.ledger.take(account, binding)):
            self._grant(lease, arena)
        else:
            self.ledger.refuse_if_hopeless(binding.nbytes, "this request")
            self._unanswered.add(lease)
            self._inbox.send(partial(self._enqueue, lease))
        self.live_leases += 1
        return lease

    def end_turn(self, lease: Lease) -> None:
        """Note that a request has run to its end."""
        self._clock = max(self._clock, lease.turn)

    def release(self, lease: Lease) -> None:
        """Take back a lease that no device uses any more, or withdraw one that still waits."""
        self.live_leases -= 1
        if self._is_quiet:
            self._take_back(lease)
        else:
            self._unanswered.discard(lease)
            self._inbox.send(partial(self._take_back, lease))

    async def allocate(self, account: Account, memory: Backend, tensor: TensorType) -> DeviceTensor:
        """Allocate a tensor that outlives its request, as state does. The caller must hold no lease."""
        await trio.lowlevel.checkpoint_if_cancelled()  # a closed account is out of the books
        ledger, nbytes = self.ledger, tensor.nbytes
        if (buffer := ledger.hold_spare(account, memory, nbytes)) is None:
            require_one_buffer(memory, nbytes)
            wanted = roomy(memory, nbytes) if ledger.free_outgrown(account, nbytes) else nbytes
            if not ledger.make_room(wanted):
                ledger.refuse_if_hopeless(wanted := nbytes, "its state")
                account.reserved += nbytes  # or requests would take the room as soon as it is free
                try:
                    await self._make_reserved_room()
                finally:
                    account.reserved -= nbytes
                    self._inbox.send(None)
            try:
                buffer = ledger.hold_new(account, memory, wanted)
            except MemoryLimitError:
                ledger.shrink_pools(0)
                buffer = ledger.hold_new(account, memory, nbytes)
        return DeviceTensor(self, account, memory, tensor, buffer)

    async def lend(self, account: Account, device: Backend, like: Array) -> tuple[Array, Buffer] | None:
        """Give an output that a device can write into, with its buffer, if there is no limit to keep."""
        if not isinstance(device, Pinning) or self.ledger.limit != math.inf:
            return None
        self._has_surplus.set()
        loans = account.loans.get(device) or account.loans.setdefault(device, Loans(device))
        return await loans.lend(like, account.last_lease)

    def wake(self, account: Account, tensor: TensorType) -> DeviceTensor | None:
        """The account's `resting` buffer with its contents, unless it has been freed."""
        buffer, account.resting = account.resting, None
        if buffer is None or buffer not in account.spare:
            return None
        return DeviceTensor(self, account, self.ledger.hold(account, buffer), tensor, buffer)

    def take_back_tensor(self, tensor: DeviceTensor) -> None:
        self.ledger.let_go(tensor.account, tensor.buffer, is_reusable=tensor.is_reusable)
        self.close_if_idle(tensor.account)
        if tensor.account.is_cache:
            self.claims.changed.unpark_all()
        self._has_surplus.set()
        if not self._is_quiet:
            self._inbox.send(None)

    def start_handing_over(self) -> bool:
        """Whether a request may hold tensors on a device between stages. If so, it must say when it ends.

        Under a limit none may: it would wait for its next arena while it holds memory, which can deadlock.
        """
        is_allowed = self.ledger.limit == math.inf and self._handing_over < MOST_HANDING_OVER
        self._handing_over += is_allowed
        return is_allowed

    def end_handing_over(self) -> None:
        self._handing_over -= 1

    def free_everything(self) -> None:
        """Close every account, once every backend has stopped."""
        self.ledger.watcher = None
        for account in list(self.ledger.accounts):
            account.closing, account.pins = True, 0
            for buffer in list(account.held):
                self.ledger.let_go(account, buffer, is_reusable=False)
            for lease in list(account.granted):
                self._take_back(lease)
            self.close_if_idle(account)

    async def _make_reserved_room(self) -> None:
        while not self.ledger.make_room(0):
            await self._room_changed.park()

    @property
    def _is_quiet(self) -> bool:
        return not (self._unanswered or self.ledger.pending or self._room_changed)

    def _enqueue(self, lease: Lease) -> None:
        heapq.heappush(self._waiting.setdefault(lease.account, []), lease)

    async def _admit(self) -> None:
        """Grant waiting leases. One that lacks memory holds up the rest, or small ones would starve it."""
        while heads := [head for account in list(self._waiting) if (head := self._next_of(account))]:
            lease = min(heads)
            try:
                if (
                    arena := self.ledger.take(lease.account, lease.binding) or await self._grow(lease)
                ) is None:
                    return
                self._grant(lease, arena)
            except Error as error:
                lease.error = error
            self._unanswered.discard(lease)
            lease.ticket.wake()

    def _next_of(self, account: Account) -> Lease | None:
        waiting = self._waiting[account]
        while waiting and waiting[0] not in self._unanswered:
            heapq.heappop(waiting)
        if not waiting:
            del self._waiting[account]
        return waiting[0] if waiting and self._may_admit(waiting[0]) else None

    def _may_admit(self, lease: Lease) -> bool:
        """Whether the plan may admit a lease. An urgent one passes lesser ones, while there are places."""
        account, granted = lease.account, lease.account.granted
        if account.closing or len(granted) < account.limit:
            return not account.closing
        rivals = sum(other.ticket.priority >= lease.ticket.priority for other in granted)
        return may_start(rivals, account.limit, PLACES_PER_LIMIT * account.limit - len(granted))

    async def _grow(self, lease: Lease) -> Arena | None:
        """Allocate an arena for a lease, or give None if it must wait for memory."""
        if (sizes := self.ledger.make_way(lease.account, lease.binding)) is None:
            return None
        try:
            arena = await self._new_arena(sizes)
        except MemoryLimitError:
            self.ledger.shrink_pools(0)
            arena = await self._new_arena(lease.binding.arena_bytes)
        self.ledger.take_new(lease.account, arena)
        return arena

    async def _new_arena(self, sizes: Mapping[Segment, int]) -> Arena:
        """Allocate an arena, in a thread if a driver has so much to pin that it would stall the loop."""
        if sum(sizes.values()) <= ALWAYS_SMALL or all(segment.memory.config.host_memory for segment in sizes):
            return new_arena(sizes)
        self.ledger.pending = sum(sizes.values())
        try:
            return await in_thread(new_arena, sizes, limiter=trio.CapacityLimiter(1))
        finally:
            self.ledger.pending = 0
            self._room_changed.unpark_all()

    def _grant(self, lease: Lease, arena: Arena) -> None:
        turn, granted = self._clock + lease.binding.seconds, lease.account.granted
        for other in granted:
            if other.ticket.priority == lease.ticket.priority:
                turn += other.binding.seconds
        lease.arena, lease.turn = arena, turn
        granted.add(lease)

    def _take_back(self, lease: Lease) -> None:
        account, arena = lease.account, lease.arena
        if arena is not None and lease in account.granted:
            account.granted.remove(lease)
            self.ledger.give_back(account, arena)
            if len(account.pool) > 1 or arena.nbytes > ALWAYS_SMALL:
                self._has_surplus.set()
            if account.closing:
                self.close_if_idle(account)
