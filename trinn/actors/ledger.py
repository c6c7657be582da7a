"""The TensorManager's books: each allocation, whose it is, and what it counts as."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import trio

from trinn.actors.allocating import allocating, roomy
from trinn.actors.frames import Arena
from trinn.actors.loans import Loans
from trinn.backends.interface import Backend
from trinn.backends.pinning import Pinning
from trinn.backends.tensor import Buffer, Tensor
from trinn.compiler.binding import Binding, Segment
from trinn.compiler.plan import Plan
from trinn.errors import MemoryLimitError

if TYPE_CHECKING:
    from trinn.actors.leases import Lease

IDLE_LEASES = 64
"""A pooled arena is freed once this many leases of its plan have passed it by."""

MOST_PATIENCE = 64
"""A plan that keeps having to replace its arenas holds on to them up to this many times as long."""

OVERSIZE, ALWAYS_SMALL = 8, 16 << 20
"""A request passes over an arena this many times too large, unless it is small anyway, so that it expires."""


class Crowded(MemoryLimitError):
    """The memory that was asked for would fit, but for the paged caches of these accounts."""

    def __init__(self, message: str, caches: Collection[Account] = ()) -> None:
        super().__init__(message)
        self.caches = set(caches)


@dataclass(eq=False)
class Account:
    """The memory of one plan. At most `limit` requests of a priority have an arena at once."""

    model: str
    plan: Plan
    limit: int
    reserved: int = 0
    """The bytes of constants and state that are promised, and not yet allocated."""

    constants: list[Tensor] = field(default_factory=list)
    stored: list[tuple[Backend, Buffer]] = field(default_factory=list)
    pool: list[Arena] = field(default_factory=list)
    granted: set[Lease] = field(default_factory=set)

    held: dict[Buffer, Backend] = field(default_factory=dict)
    spare: dict[Buffer, Backend] = field(default_factory=dict)
    """The buffers of outputs that stay on a device: those in use, and those that wait to be used again."""

    loans: dict[Pinning, Loans] = field(default_factory=dict)
    """Memory that becomes callers' outputs, and so is not counted."""

    resting: Buffer | None = None
    """A spare buffer whose contents are worth keeping through a lull. It goes only if its room is needed."""

    is_cache: bool = False
    """Whether the `held` buffers are a paged cache."""

    pins: int = 0
    """How many of the `held` buffers tasks may be using."""

    last_lease: int = 0
    """The serial number of the plan's latest lease."""

    patience: int = 1
    """A factor on `IDLE_LEASES` and on the size of an arena that suits. It doubles whenever an arena has to
    be made after one has expired, since each costs allocations and its tasks, and it halves with time."""

    has_lost_one: bool = False
    """Whether an arena has expired since the last one was made."""

    closing: bool = False
    closed: trio.Event = field(default_factory=trio.Event)

    @property
    def held_bytes(self) -> int:
        return self.reserved + sum(buffer.nbytes for buffer in self.held)

    def best_fit(self, binding: Binding) -> Arena | None:
        """The most recently used pooled arena that suits, and if possible one that knows this binding."""
        for arena in reversed(self.pool):
            if binding in arena.frames and self._may_take(binding, arena):
                return arena
        suitable = (
            each for each in reversed(self.pool) if each.fits(binding) and self._may_take(binding, each)
        )
        return next(suitable, None)

    def _may_take(self, binding: Binding, arena: Arena) -> bool:
        """The first test is only a shortcut, which spares a short request a percent of its time."""
        return arena.nbytes <= ALWAYS_SMALL or arena.nbytes <= self.patience * _most_bytes(binding)

    def pooled(self) -> Iterator[tuple[Backend, Buffer]]:
        """The buffers that wait to be used again."""
        yield from ((memory, buffer) for buffer, memory in self.spare.items())
        for arena in self.pool:
            yield from ((segment.memory, buffer) for segment, buffer in arena.buffers.items())


class Ledger:
    """The ledger holds all accounts. `limit` bounds their bytes, in all memories together."""

    def __init__(self, limit: int | None) -> None:
        self.total, self.constant, self.peak = Counter[Backend](), Counter[Backend](), Counter[Backend]()
        """The bytes in each memory: in all, of weights, and the most that there have been."""
        self.watcher: Callable[[Backend, Mapping[str, int]], None] | None = None
        """A function that is told a memory's `usage` whenever that changes."""
        self.accounts: dict[Account, None] = {}
        self.limit = math.inf if limit is None else limit
        self.pending = 0
        """The bytes of an arena that a thread is allocating."""

    def usage(self, memory: Backend) -> dict[str, int]:
        pooled = sum(
            buffer.nbytes
            for account in self.accounts
            for owner, buffer in account.pooled()
            if owner is memory
        )
        constant = self.constant[memory]
        return {"constant": constant, "live": self.total[memory] - constant - pooled, "pooled": pooled}

    @property
    def lasting(self) -> int:
        """The bytes of weights and state, which outlast the requests in flight."""
        held = sum(account.held_bytes for account in self.accounts)
        return held + self.constant.total()

    @property
    def room(self) -> float:
        """The bytes that the limit leaves beside weights and state."""
        return self.limit - self.lasting

    @property
    def caches(self) -> dict[Account, int]:
        """The part of `lasting` that each paged cache takes."""
        return {each: each.held_bytes for each in self.accounts if each.is_cache and each.held_bytes}

    def refuse_if_hopeless(self, nbytes: int, what: str) -> None:
        """Raise unless `nbytes` would fit once every request in flight has ended."""
        if self.limit != math.inf and self.lasting + nbytes > self.limit:
            message = (
                f"{what} needs {nbytes:,} bytes, but memory_limit is {self.limit:,}, "
                f"of which weights and state take {self.lasting:,}"
            )
            if self.lasting - sum(self.caches.values()) + nbytes <= self.limit:
                raise Crowded(message, self.caches)
            raise MemoryLimitError(message)

    def make_room(self, nbytes: int) -> bool:
        """Free as much of the pools as it takes for `nbytes` more to fit, if that is enough."""
        if self.limit == math.inf:
            return True
        promised = self.pending + sum(account.reserved for account in self.accounts)
        most = self.limit - promised - nbytes
        if (excess := self.total.total() - most) > 0:
            if excess > sum(buffer.nbytes for account in self.accounts for _, buffer in account.pooled()):
                return False
            self.shrink_pools(most)
        return True

    def shrink_pools(self, most: float) -> None:
        """Free pooled memory while more than this is allocated in all."""
        for account in self.accounts:
            while (account.spare or account.pool) and self.total.total() > most:
                if account.spare:
                    self._free_spare(account, next(iter(account.spare)))
                else:
                    self._free_arena(account, account.pool[0])

    def take(self, account: Account, binding: Binding) -> Arena | None:
        """Take a pooled arena for a request, if one suits. None does if its bytes are promised."""
        arena = account.best_fit(binding) if self.make_room(0) else None
        if arena is not None:
            account.pool.remove(arena)
            self._note_lease(account, arena)
            if self.watcher is not None:
                self._count_arena(arena, 0)
        return arena

    def make_way(self, account: Account, binding: Binding) -> Mapping[Segment, int] | None:
        """Make room for a new arena, and give its sizes, or None if other requests must end first."""
        sizes = binding.arena_bytes
        self.refuse_if_hopeless(binding.nbytes, "this request")
        outgrown = next((arena for arena in account.pool if not arena.fits(binding)), None)
        if outgrown is not None:
            self._free_arena(account, outgrown)
            generous = _generous_sizes(binding, outgrown)
            sizes = generous if self.make_room(sum(generous.values())) else sizes
        return sizes if self.make_room(sum(sizes.values())) else None

    def take_new(self, account: Account, arena: Arena) -> None:
        if account.has_lost_one:
            account.patience, account.has_lost_one = min(2 * account.patience, MOST_PATIENCE), False
        self._count_arena(arena, 1)
        self._note_lease(account, arena)

    def give_back(self, account: Account, arena: Arena) -> None:
        account.pool.append(arena)
        if self.watcher is not None:
            self._count_arena(arena, 0)

    def free_surplus(self, account: Account, unused_since: int) -> None:
        """Free what is not worth keeping through a lull: all but the latest arena, if that is small."""
        pool, account.patience, account.has_lost_one = account.pool, max(account.patience // 2, 1), False
        for arena in pool[:-1] if pool and pool[-1].nbytes <= ALWAYS_SMALL else pool[:]:
            if arena.last_lease <= unused_since:
                self._free_arena(account, arena)
        for loans in account.loans.values():
            loans.forget(unused_since)
        for buffer in account.spare.keys() - {account.resting}:
            self._free_spare(account, buffer)

    def _note_lease(self, account: Account, leased: Arena) -> None:
        leased.last_lease = account.last_lease = account.last_lease + 1
        oldest_kept = account.last_lease - IDLE_LEASES * account.patience
        while account.pool and account.pool[0].last_lease < oldest_kept:
            account.has_lost_one = True
            self._free_arena(account, account.pool[0])

    def _count(self, memory: Backend, nbytes: int) -> None:
        """Note that bytes have been allocated or freed, or with 0 that some have changed hands."""
        self.total[memory] += nbytes
        self.peak[memory] = max(self.peak[memory], self.total[memory])
        if self.watcher is not None:
            self.watcher(memory, self.usage(memory))

    def _count_arena(self, arena: Arena, sign: int) -> None:
        for memory in dict.fromkeys(segment.memory for segment in arena.buffers):
            own = (buffer.nbytes for segment, buffer in arena.buffers.items() if segment.memory is memory)
            self._count(memory, sign * sum(own))

    def _free_arena(self, account: Account, arena: Arena) -> None:
        account.pool.remove(arena)
        self._count_arena(arena, -1)
        arena.free()

    def hold_spare(self, account: Account, memory: Backend, nbytes: int) -> Buffer | None:
        """Take a spare buffer that is large enough, and not twice too large."""
        for buffer, owner in account.spare.items():
            if owner is memory and nbytes <= buffer.nbytes <= 2 * nbytes:
                self.hold(account, buffer)
                return buffer
        return None

    def hold(self, account: Account, spare: Buffer) -> Backend:
        memory = account.held[spare] = account.spare.pop(spare)
        self._count(memory, 0)
        return memory

    def free_outgrown(self, account: Account, nbytes: int) -> bool:
        """Free the spare buffers that a tensor of `nbytes` may have outgrown, and say if there were any."""
        outgrown = [buffer for buffer in account.spare if nbytes // 2 <= buffer.nbytes < nbytes]
        for buffer in outgrown:
            self._free_spare(account, buffer)
        return bool(outgrown)

    def hold_new(self, account: Account, memory: Backend, nbytes: int) -> Buffer:
        with allocating(memory, nbytes):
            buffer = memory.allocate(nbytes)
        account.held[buffer] = memory
        self._count(memory, buffer.nbytes)
        return buffer

    def let_go(self, account: Account, buffer: Buffer, *, is_reusable: bool) -> None:
        if memory := account.held.pop(buffer, None):  # unless the runtime has been closed
            account.spare[buffer] = memory
            self._count(memory, 0)
        if not is_reusable and buffer in account.spare:
            self._free_spare(account, buffer)

    def _free_spare(self, account: Account, buffer: Buffer) -> None:
        memory = account.spare.pop(buffer)
        self._count(memory, -buffer.nbytes)
        memory.free(buffer)

    def count_constants(self, account: Account) -> None:
        account.reserved = 0
        for memory, buffer in account.stored:
            self.constant[memory] += buffer.nbytes
            self._count(memory, buffer.nbytes)

    def close(self, account: Account) -> None:
        """Free an account that no task uses, but for its held buffers. Those stay until they are dropped."""
        while account.pool:
            self._free_arena(account, account.pool[0])
        for buffer in list(account.spare):
            self._free_spare(account, buffer)
        while account.stored:
            memory, buffer = account.stored.pop()
            self.constant[memory] -= buffer.nbytes
            self._count(memory, -buffer.nbytes)
            memory.free(buffer)
        account.loans.clear()
        if not account.held:
            self.accounts.pop(account, None)
        account.closed.set()


def constant_bytes(plan: Plan) -> int:
    return sum({(memory, id(array)): array.nbytes for memory, array in plan.constants.values()}.values())


def store_constants(account: Account) -> None:
    """Make one buffer for each array and memory, however many kernels read it. This blocks."""
    constants, account.plan.constants = account.plan.constants, {}
    buffers: dict[tuple[Backend, int], Buffer] = {}
    # Each array is dropped once stored. All existed together, so their ids are distinct.
    for value in account.plan.layout.constants:
        memory, array = constants.pop(value)
        if (memory, id(array)) not in buffers:
            with allocating(memory, array.nbytes):
                buffers[memory, id(array)] = memory.store(array)
            account.stored.append((memory, buffers[memory, id(array)]))
        account.constants.append(Tensor(value.type, buffers[memory, id(array)]))


def _most_bytes(binding: Binding) -> int:
    """The size of the largest arena that a request of this binding may take."""
    return max(OVERSIZE * binding.nbytes, ALWAYS_SMALL)


def _generous_sizes(binding: Binding, outgrown: Arena) -> dict[Segment, int]:
    """Size the arena that replaces an outgrown one.

    Within reason no segment shrinks, or shapes that fill different ones would oust each other.
    """
    grown = {segment: roomy(segment.memory, nbytes) for segment, nbytes in binding.arena_bytes.items()}
    kept = {
        segment: max(buffer.nbytes, grown.get(segment, 0)) for segment, buffer in outgrown.buffers.items()
    }
    both = grown | kept
    return both if sum(both.values()) <= _most_bytes(binding) else grown
