"""The actor that owns every allocation: constants, arenas and the pools they wait in."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial

import trio

from trinn.actors.frames import Arena, Frame
from trinn.actors.mailbox import Mailbox
from trinn.actors.request import Holds, Ticket
from trinn.backends.interface import Backend
from trinn.backends.tensor import Buffer
from trinn.compiler.binding import Binding
from trinn.compiler.plan import Plan
from trinn.errors import DeviceError, Error, MemoryLimitError
from trinn.graph.ir import Value

IDLE_LEASES = 64
"""A pooled arena is freed once this many leases of its plan have passed it by."""

OVERSIZE, ALWAYS_SMALL = 8, 16 << 20
"""A request passes over an arena this many times too large, unless it is small anyway, so that it expires."""


@dataclass(eq=False)
class Account:
    """What the manager holds for one plan. At most `limit` requests of a priority have an arena at once."""

    plan: Plan
    limit: int
    constants: dict[Value, Buffer] = field(default_factory=dict)
    stored: list[tuple[Backend, Buffer]] = field(default_factory=list)
    dynamic: dict[Buffer, Backend] = field(default_factory=dict)
    pool: list[Arena] = field(default_factory=list)
    granted: set[Lease] = field(default_factory=set)
    waiting: list[Lease] = field(default_factory=list)
    leases: int = 0
    closing: bool = False
    closed: trio.Event = field(default_factory=trio.Event)


@dataclass(eq=False)
class Lease:
    """A request's claim on a whole arena. Leasing all at once, never piecemeal, rules out deadlock."""

    account: Account
    binding: Binding
    ticket: Ticket
    answered: trio.Event = field(default_factory=trio.Event)
    arena: Arena | None = None
    error: Error | None = None
    returned: bool = False

    def __lt__(self, other: Lease) -> bool:
        return (-self.ticket.priority, self.ticket.number) < (-other.ticket.priority, other.ticket.number)


@dataclass
class Usage:
    """Bytes in one backend's memory."""

    constant: int = 0
    live: int = 0
    pooled: int = 0
    peak: int = 0
    watcher: Callable[[Mapping[str, int]], None] | None = None

    def change(self, *, constant: int = 0, live: int = 0, pooled: int = 0) -> None:
        self.constant += constant
        self.live += live
        self.pooled += pooled
        self.peak = max(self.peak, self.constant + self.live + self.pooled)
        if self.watcher is not None:
            self.watcher({"constant": self.constant, "live": self.live, "pooled": self.pooled})


class TensorManager:
    def __init__(self, backends: list[Backend]) -> None:
        self.usage = {backend: Usage() for backend in backends}
        self._accounts: set[Account] = set()
        self._inbox = Mailbox[Lease | Account]()

    @property
    def requests(self) -> Counter[str]:
        """How many requests hold an arena, and how many wait for one."""
        counts = Counter[str]()
        for account in self._accounts:
            counts["running"] += len(account.granted)
            counts["waiting"] += sum(not lease.returned for lease in account.waiting)
        return counts

    async def open_account(self, plan: Plan, limit: int) -> Account:
        """Store the plan's constants. If this fails or is cancelled, nothing stays allocated."""
        account = Account(plan, limit)
        self._accounts.add(account)
        try:
            await trio.to_thread.run_sync(_store_constants, account)
        except BaseException:
            self.close_account(account)
            raise
        finally:
            for memory, buffer in account.stored:
                self.usage[memory].change(constant=buffer.nbytes)
        return account

    def close_account(self, account: Account) -> None:
        """Free all of it as soon as its leases are back, and then set `account.closed`."""
        if not account.closing:
            account.closing = True
            self._inbox.send(account)

    @asynccontextmanager
    async def leased(self, lease: Lease) -> AsyncIterator[tuple[Frame, Holds]]:
        """Wait for an arena. It goes back once the block is left and every other hold is dropped."""
        holds = Holds(partial(self._release, lease))
        self._inbox.send(lease)
        try:
            await lease.answered.wait()
            if lease.arena is None:
                raise lease.error or AssertionError
            account, arena = lease.account, lease.arena
            frame = arena.frames.get(lease.binding) or arena.frames.put(
                lease.binding, Frame(account.plan, lease.binding, arena.buffers, account.constants)
            )
            yield frame, holds
        finally:
            holds.drop()

    def _release(self, lease: Lease) -> None:
        """Return a lease that no device uses any more, or withdraw one that still waits. One way."""
        lease.returned = True
        self._inbox.send(lease)

    def allocate_dynamic(self, account: Account, memory: Backend, nbytes: int) -> Buffer:
        """A buffer that outlives requests, as state does. It goes with the account at the latest."""
        with _allocating(memory, nbytes):
            buffer = memory.allocate(nbytes)
        account.dynamic[buffer] = memory
        self.usage[memory].change(live=buffer.nbytes)
        return buffer

    def free_dynamic(self, account: Account, buffer: Buffer) -> None:
        if memory := account.dynamic.pop(buffer, None):
            self.usage[memory].change(live=-buffer.nbytes)
            memory.free(buffer)

    def idle_frame(self, account: Account, binding: Binding) -> Frame | None:
        """A pooled frame. The caller may use it up to its next checkpoint, before which none is leased."""
        arena = next((arena for arena in reversed(account.pool) if binding in arena.frames), None)
        if arena is None or _is_oversized(arena, binding):
            return None
        self._note_use(account, arena)
        return arena.frames.get(binding)

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        while True:
            touched: dict[Account, None] = {}
            for message in await self._inbox.receive():
                account = message if isinstance(message, Account) else message.account
                touched[account] = None
                if isinstance(message, Lease) and not message.returned:
                    heapq.heappush(account.waiting, message)
                elif isinstance(message, Lease) and message in account.granted:
                    self._take_back(message)
            for account in touched:
                self._admit(account)
                if account.closing and not account.granted:
                    self._free_account(account)

    def free_everything(self) -> None:
        """For when every backend has stopped."""
        for usage in self.usage.values():
            usage.watcher = None
        for account in list(self._accounts):
            for lease in list(account.granted):
                self._take_back(lease)
            self._free_account(account)

    def _admit(self, account: Account) -> None:
        while account.waiting:
            lease = account.waiting[0]
            # An urgent request does not wait for lesser ones to finish, within twice the limit.
            rivals = sum(other.ticket.priority >= lease.ticket.priority for other in account.granted)
            if not lease.returned and (rivals >= account.limit or len(account.granted) >= 2 * account.limit):
                return
            heapq.heappop(account.waiting)
            if not lease.returned and not account.closing:
                self._grant(lease)

    def _grant(self, lease: Lease) -> None:
        account = lease.account
        try:
            lease.arena = _best_fit(account.pool, lease.binding) or self._grow(account, lease.binding)
        except Error as error:
            lease.error = error
        else:
            account.pool.remove(lease.arena)
            account.granted.add(lease)
            self._note_use(account, lease.arena)
            for memory, buffer in lease.arena.buffers.items():
                self.usage[memory].change(live=buffer.nbytes, pooled=-buffer.nbytes)
        lease.answered.set()

    def _note_use(self, account: Account, used: Arena) -> None:
        used.last_lease = account.leases = account.leases + 1
        for arena in [arena for arena in account.pool if account.leases - arena.last_lease > IDLE_LEASES]:
            self._free_arena(account, arena)

    def _grow(self, account: Account, binding: Binding) -> Arena:
        """A new pooled arena, in place of one that is too small."""
        outgrown = next((arena for arena in account.pool if not arena.fits(binding)), None)
        if outgrown is not None:
            self._free_arena(account, outgrown)
        arena = Arena({})
        account.pool.append(arena)
        try:
            for memory, nbytes in binding.arena_bytes.items():
                # Sizes that have grown once tend to grow again, as a decoder's cache does.
                with _allocating(memory, nbytes):
                    arena.buffers[memory] = _allocate(
                        binding, memory, nbytes + (nbytes // 4 if outgrown else 0)
                    )
                self.usage[memory].change(pooled=arena.buffers[memory].nbytes)
        except Error:
            self._free_arena(account, arena)
            raise
        return arena

    def _take_back(self, lease: Lease) -> None:
        assert lease.arena is not None
        lease.account.granted.remove(lease)
        lease.account.pool.append(lease.arena)
        for memory, buffer in lease.arena.buffers.items():
            self.usage[memory].change(live=-buffer.nbytes, pooled=buffer.nbytes)

    def _free_arena(self, account: Account, arena: Arena) -> None:
        account.pool.remove(arena)
        for memory, buffer in arena.buffers.items():
            self.usage[memory].change(pooled=-buffer.nbytes)
            memory.free(buffer)

    def _free_account(self, account: Account) -> None:
        for arena in list(account.pool):
            self._free_arena(account, arena)
        for buffer in list(account.dynamic):
            self.free_dynamic(account, buffer)
        while account.stored:
            memory, buffer = account.stored.pop()
            self.usage[memory].change(constant=-buffer.nbytes)
            memory.free(buffer)
        self._accounts.discard(account)
        account.closed.set()


def _allocate(binding: Binding, memory: Backend, nbytes: int) -> Buffer:
    """An arena's buffer. Where a plain host buffer would do, a device that copies from it may supply it."""
    if type(memory).allocate is Backend.allocate:
        for device in binding.arena_bytes:
            if not device.config.host_memory and (staging := device.allocate_staging(nbytes)):
                return staging
    return memory.allocate(nbytes)


def _best_fit(pool: list[Arena], binding: Binding) -> Arena | None:
    """The most recently used arena that suits, and if possible one that knows this binding."""
    suitable = [
        arena for arena in reversed(pool) if arena.fits(binding) and not _is_oversized(arena, binding)
    ]
    return min(suitable, key=lambda arena: binding not in arena.frames, default=None)


def _is_oversized(arena: Arena, binding: Binding) -> bool:
    return arena.nbytes > max(OVERSIZE * sum(binding.arena_bytes.values()), ALWAYS_SMALL)


def _store_constants(account: Account) -> None:
    """One buffer for each array and memory, however many kernels read it."""
    constants, account.plan.constants = account.plan.constants, {}
    buffers: dict[tuple[Backend, int], Buffer] = {}
    # Each array is dropped once stored. All existed together, so their ids are distinct.
    while constants:
        value, (memory, array) = constants.popitem()
        if (memory, id(array)) not in buffers:
            with _allocating(memory, array.nbytes):
                buffers[memory, id(array)] = memory.store(array)
            account.stored.append((memory, buffers[memory, id(array)]))
        account.constants[value] = buffers[memory, id(array)]


@contextmanager
def _allocating(memory: Backend, nbytes: int) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise MemoryLimitError(f"{memory.id} cannot allocate {nbytes:,} bytes") from error
    except Error:
        raise
    except Exception as error:
        raise DeviceError(f"{memory.id} failed to allocate {nbytes:,} bytes: {error}") from error
