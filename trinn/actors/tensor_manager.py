"""The actor that owns every allocation, and decides who gets memory when."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import trio

from trinn.actors.frames import Arena, Frame
from trinn.actors.ledger import Account, Ledger, constant_bytes, store_constants
from trinn.actors.mailbox import Mailbox
from trinn.actors.request import Holds, Ticket
from trinn.backends.interface import Backend
from trinn.backends.tensor import Buffer
from trinn.compiler.binding import Binding
from trinn.compiler.plan import Plan
from trinn.errors import Error

IDLE_SECONDS = 30
"""Surplus arenas are freed once they have been unused for between one and two times this long."""


class Lease:
    """A request's claim on a whole arena. Leasing all at once, never piecemeal, rules out deadlock.

    The arena goes back, or the claim is withdrawn, once every one of its `holds` is dropped.
    """

    def __init__(
        self, account: Account, binding: Binding, ticket: Ticket, release: Callable[[Lease], None]
    ) -> None:
        self.account, self.binding, self.ticket = account, binding, ticket
        self.holds = Holds(partial(release, self))
        self.answered = trio.Event()
        self.arena: Arena | None = None
        self.error: Error | None = None

    async def frame(self) -> Frame:
        """Wait for the arena."""
        if self.answered.is_set():
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await self.answered.wait()
        if self.error is not None:
            raise self.error
        arena = self.arena
        assert arena is not None
        return arena.frames.get(self.binding) or arena.frames.put(
            self.binding, Frame(self.binding, arena.buffers)
        )

    def __lt__(self, other: Lease) -> bool:
        return (-self.ticket.priority, self.ticket.number) < (-other.ticket.priority, other.ticket.number)


class TensorManager:
    """Admits requests by priority and then by age, across all models.

    Whatever allocates an arena, or might have to wait, goes through its inbox. While no one waits, a pooled
    arena changes hands at once, which spares a short request two messages.
    """

    def __init__(self, backends: list[Backend], memory_limit: int | None) -> None:
        self._ledger = Ledger(backends, memory_limit)
        self.usage = self._ledger.usage
        self._inbox = Mailbox[Callable[[], None]]()
        self._granted: dict[Account, set[Lease]] = defaultdict(set)
        self._waiting: dict[Account, list[Lease]] = {}
        self._unanswered: set[Lease] = set()
        self._room_changed = trio.lowlevel.ParkingLot()
        self._has_surplus = trio.Event()

    @property
    def requests_running(self) -> int:
        return sum(map(len, self._granted.values()))

    @property
    def requests_waiting(self) -> int:
        return len(self._unanswered)

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        while True:
            self._handle(await self._inbox.receive())

    def _handle(self, messages: list[Callable[[], None]]) -> None:
        for message in messages:
            message()
        self._room_changed.unpark_all()
        self._admit()

    @trio.lowlevel.enable_ki_protection
    async def tidy(self) -> None:
        """The actor's other half: shrink the pools after a spike, even if no request follows it."""
        while True:
            await self._has_surplus.wait()
            self._has_surplus = trio.Event()
            leases = {account: account.leases for account in self._ledger.accounts}
            await trio.sleep(IDLE_SECONDS)
            while leases:
                self._ledger.free_surplus(*leases.popitem())

    async def open_account(self, plan: Plan, limit: int) -> Account:
        """Store the plan's constants. If this fails or is cancelled, nothing stays allocated."""
        self._ledger.refuse_if_hopeless(nbytes := constant_bytes(plan), "loading it")
        account = Account(plan, limit, reserved=nbytes)
        self._ledger.accounts[account] = None
        try:
            await self._make_reserved_room()
            await trio.to_thread.run_sync(store_constants, account)
        except BaseException:
            self.close_account(account)
            raise
        finally:
            self._ledger.count_constants(account)
        return account

    def close_account(self, account: Account) -> None:
        """Free all of it as soon as its leases are back, and then set `account.closed`."""
        account.closing = True
        self._inbox.send(partial(self._close_if_idle, account))

    def lease(self, account: Account, binding: Binding, ticket: Ticket) -> Lease:
        """Ask for an arena. The caller has the lease's first hold, and must drop it."""
        lease = Lease(account, binding, ticket, self._release)
        is_at_hand = self._is_quiet and self._has_turn(lease) and account.best_fit(binding)
        if is_at_hand and self._grant(lease):
            return lease
        self._ledger.refuse_if_hopeless(sum(binding.arena_bytes.values()), "this request")
        self._unanswered.add(lease)
        self._inbox.send(partial(self._enqueue, lease))
        return lease

    def idle_frame(self, account: Account, binding: Binding) -> Frame | None:
        """A pooled frame. The caller may use it up to its next checkpoint, before which none is leased."""
        if (arena := account.best_fit(binding)) is None:
            return None
        self._ledger.note_use(account, arena)
        self._note_surplus(account)
        return arena.frames.get(binding)

    async def allocate_dynamic(self, account: Account, memory: Backend, least: int, most: int) -> Buffer:
        """A buffer that outlives requests, as state does. The caller must hold no lease."""
        if not self._ledger.make_room(most):
            self._ledger.refuse_if_hopeless(most := least, "its state")
            account.reserved += least  # or requests would take the room as soon as it is free
            try:
                await self._make_reserved_room()
            finally:
                account.reserved -= least
                self._inbox.send(self._admit)
        return self._ledger.allocate_dynamic(account, memory, most)

    def free_dynamic(self, account: Account, buffer: Buffer) -> None:
        self._ledger.free_dynamic(account, buffer)
        self._inbox.send(self._admit)

    def free_everything(self) -> None:
        """For when every backend has stopped."""
        for usage in self.usage.values():
            usage.watcher = None
        for account in list(self._ledger.accounts):
            account.closing = True
            for lease in list(self._granted[account]):
                self._take_back(lease)
            self._close_if_idle(account)

    async def _make_reserved_room(self) -> None:
        while not self._ledger.make_room(0):
            await self._room_changed.park()

    @property
    def _is_quiet(self) -> bool:
        return not self._unanswered and not self._room_changed

    def _release(self, lease: Lease) -> None:
        """Return a lease that no device uses any more, or withdraw one that still waits. One way."""
        if self._is_quiet:
            self._take_back(lease)
        else:
            self._unanswered.discard(lease)
            self._inbox.send(partial(self._take_back, lease))

    def _enqueue(self, lease: Lease) -> None:
        heapq.heappush(self._waiting.setdefault(lease.account, []), lease)

    def _admit(self) -> None:
        """The first in line that lacks memory holds up the rest, or small ones would starve it."""
        while heads := [head for account in list(self._waiting) if (head := self._next_of(account))]:
            if not self._grant(min(heads)):
                return

    def _next_of(self, account: Account) -> Lease | None:
        waiting = self._waiting[account]
        while waiting and waiting[0] not in self._unanswered:
            heapq.heappop(waiting)
        if not waiting:
            del self._waiting[account]
        return waiting[0] if waiting and self._has_turn(waiting[0]) else None

    def _has_turn(self, lease: Lease) -> bool:
        """An urgent request does not wait for lesser ones to finish, within twice the limit."""
        account = lease.account
        granted = self._granted.get(account, ())
        if account.closing or len(granted) < account.limit:
            return not account.closing
        rivals = sum(other.ticket.priority >= lease.ticket.priority for other in granted)
        return rivals < account.limit and len(granted) < 2 * account.limit

    def _grant(self, lease: Lease) -> bool:
        """Answer it, unless it must wait for memory."""
        try:
            lease.arena = self._ledger.take(lease.account, lease.binding)
            if lease.arena is None:
                return False
            self._granted[lease.account].add(lease)
        except Error as error:
            lease.error = error
        self._unanswered.discard(lease)
        lease.answered.set()
        return True

    def _take_back(self, lease: Lease) -> None:
        if lease.arena is not None and lease in self._granted.get(lease.account, ()):
            self._granted[lease.account].remove(lease)
            self._ledger.give_back(lease.account, lease.arena)
            self._note_surplus(lease.account)
            self._close_if_idle(lease.account)

    def _note_surplus(self, account: Account) -> None:
        if not self._has_surplus.is_set() and account.surplus:
            self._has_surplus.set()

    def _close_if_idle(self, account: Account) -> None:
        if account.closing and not self._granted.get(account):
            self._granted.pop(account, None)
            self._ledger.close(account)
