"""The actor that gathers the sequences of all callers into each step of a decoder."""

from __future__ import annotations

import bisect
import math

import trio

from trinn.actors.claims import StepTicket
from trinn.actors.generation.pages import Pages, pages_for
from trinn.actors.generation.pool import KEPT_BYTES, PagePool
from trinn.actors.generation.sequence import Counts, Sequence
from trinn.actors.generation.steps import DecoderStep, choose
from trinn.actors.ledger import Crowded
from trinn.actors.mailbox import Mailbox
from trinn.actors.request import Ticket
from trinn.actors.stages import Runner
from trinn.actors.system import ActorSystem
from trinn.errors import MemoryLimitError
from trinn.graph.ops.paged import PAGE

MOST_SEQUENCES = 64

FEW_CALLERS = 4
"""Reading a token takes a caller about 50 µs. So few delay the next step less than it could delay them."""

CHUNK, CHUNK_BESIDE_STREAMS = 256, 64
"""How many tokens of prompts a step takes. More would gain little, and would keep the streams waiting."""


class Scheduler:
    """Sequences stand in order of priority and then of age, and take pages from those behind them.

    So the first can always go on. One that has given way is computed again later, from what is still cached.
    All give way together to a claim from outside that ranks above the first.
    A step only writes beyond what is committed, so callers may leave at any time.
    """

    def __init__(self, system: ActorSystem, name: str, runner: Runner, pool: PagePool, context: int) -> None:
        self._system, self._name, self._runner, self.pool = system, name, runner, pool
        self._kept = min(2 * pages_for(context), KEPT_BYTES // pool.page_bytes // 2)
        self.sequences: list[Sequence] = []
        self.pages, self.counts = Pages(self._kept), Counts()
        self._arrived, self._claims = trio.lowlevel.ParkingLot(), system.manager.claims
        self._ticket: StepTicket | None = None
        """The ticket of the step that is under way."""
        self._news = Mailbox[Sequence]()
        self._suspects: set[Sequence] = set()
        """The sequences of a failed step. Each goes alone until it has a token, to show which is at fault."""
        self._most_tokens = self._most_pages = math.inf
        """The limits on a step and on the cache that running out of memory has set since the last lull."""
        self._room = 0
        """The pool's room when its share was last decided."""

    def join(self, sequence: Sequence) -> None:
        bisect.insort(self.sequences, sequence)
        self._inherit(sequence.ticket)
        self._arrived.unpark_all()
        self._claims.changed.unpark_all()

    def leave(self, sequence: Sequence) -> None:
        position = bisect.bisect_left(self.sequences, sequence)
        if sequence in self.sequences[position : position + 1]:
            del self.sequences[position]
            self._suspects.discard(sequence)
            self.pages.take_back(sequence)
            self._claims.discard(sequence)

    def _inherit(self, waiting: Ticket) -> None:
        """Give the step the priority of what waits for it, or other models' lesser work would starve both."""
        if self._ticket is not None and waiting.priority > self._ticket.priority:
            self._ticket.priority = waiting.priority
            for device in self._system.devices.values():
                device.inbox.send(self._ticket)

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._announce)
            await self._schedule()

    @trio.lowlevel.enable_ki_protection
    async def _announce(self) -> None:
        """Wake many callers only once the next step has reached its device, so that the two overlap."""
        while True:
            await _wake_after_a_checkpoint(await self._news.receive())

    async def _schedule(self) -> None:
        self._claims.watchers.add(self._inherit)
        try:
            while True:
                while self.sequences:
                    await self._advance()
                self.pool.rest()
                await self._arrived.park()
                self.pool.wake()
                self._most_tokens = self._most_pages = math.inf
                if not self.pool.pages:
                    self._start_over()
        finally:
            self._claims.watchers.remove(self._inherit)
            self.pool.discard()
            for sequence in self.sequences:
                self._claims.discard(sequence)
            self._claims.changed.unpark_all()  # it may have been waiting for room, with no sequence left

    async def _advance(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._claims.must_wait(self.sequences[0], self.sequences[0].ticket, self.pool.account):
            self.counts.preemptions += sum(bool(sequence.pages) for sequence in self.sequences)
            self.pool.discard()
            self._start_over()
            return await self._claims.changed.park()
        first = min(self._suspects, default=self.sequences[0])
        if not self._make_room_for(first):
            return None
        step = DecoderStep(self._gather([first] if self._suspects else self.sequences[:MOST_SEQUENCES]))
        priority = self.sequences[0].ticket.priority
        ticket = self._ticket = StepTicket(next(self._system.request_numbers), priority)
        is_running = False
        try:
            wanted = max(self.pages.count, self._kept)  # it would soon grow that far, and copy itself
            if self.pages.count > self.pool.pages and not await self.pool.grow(
                wanted, self.pages.most, ticket
            ):
                return self._start_over()
            is_running = True
            await self._run(step, ticket)
        except Exception as error:
            self._recover(error, step, first, is_running=is_running)
        finally:
            self._ticket = None

    def _make_room_for(self, first: Sequence) -> bool:
        """The cache may take what the first sequence needs, and half of the room beyond that."""
        needed, room = pages_for(len(first.tokens)), self.pool.room
        if room > 2 * self._room:  # another model has gone
            self._most_tokens = self._most_pages = math.inf
        elif needed <= self.pages.most:
            return True
        if needed > max(room, self.pool.pages):
            self._fail(first, self._too_long(first))
            return False
        share = (int(min(room, self._most_pages)) - needed) // 2
        self._room, self.pages.most = room, max(needed, needed + share, self.pool.pages, self.pages.count)
        return True

    def _gather(self, candidates: list[Sequence]) -> dict[Sequence, int]:
        """Count each sequence's tokens in the step: one of each stream, and then chunks of prompts."""
        is_streaming = any(len(each.tokens) - each.computed == 1 for each in candidates)
        chunk, left = CHUNK_BESIDE_STREAMS if is_streaming else CHUNK, self._most_tokens
        counts: dict[Sequence, int] = {}
        under_way: set[bytes | None] = set()
        for sequence in candidates:
            self.counts.reused += self.pages.reuse(sequence)
            wanted, digest = len(sequence.tokens) - sequence.computed, self.pages.next_digest(sequence)
            count = int(min(wanted, left, 1 if wanted == 1 else chunk))
            if count < wanted and counts:  # whole pages, which others may be waiting to share
                count -= (sequence.computed + count) % PAGE
            if count <= 0 or (digest and digest in under_way):
                continue
            if not self._provide(sequence, counts):
                break
            counts[sequence] = count
            under_way.add(digest)
            chunk, left = chunk - (count if wanted > 1 else 0), left - count
        return counts

    def _provide(self, sequence: Sequence, gathered: dict[Sequence, int]) -> bool:
        """Find pages for a sequence, if need be from the last ones behind it."""
        others = reversed(self.sequences)
        while not self.pages.provide(sequence):
            other = next(others)
            if other is sequence and gathered:
                return False
            if other is not sequence and other.pages:
                self.counts.preemptions += 1
                self.pages.take_back(other)
        return True

    async def _run(self, step: DecoderStep, ticket: Ticket) -> None:
        began = trio.current_time()
        outputs = await self._runner.run([self.pool.tensor, *step.inputs], ticket)
        choices = dict(zip(step.ending, await choose(step.ending, *outputs), strict=True))
        for sequence, count in step.counts.items():
            if sequence.pages:  # or else it has left
                self.pages.commit(sequence, count)
                if sequence in choices:
                    sequence.add(choices[sequence])
                    if len(choices) > FEW_CALLERS:
                        self._news.send(sequence)
                    else:
                        sequence.changed.unpark_all()
                    self._suspects.discard(sequence)
                    if sequence.has_outgrown_short_context:
                        self.pages.take_back(sequence)
                if sequence.is_over:
                    self.leave(sequence)
        tokens = sum(step.counts.values())
        self.counts.batch_sizes[len(step.counts)] += 1
        self.counts.computed += tokens
        if (tracer := self._system.tracer) is not None:
            tracer.step(self._name, ticket, began, sequences=len(step.counts), tokens=tokens)

    def _recover(self, error: Exception, step: DecoderStep, first: Sequence, *, is_running: bool) -> None:
        """Try again with less, until one sequence fails alone."""
        tokens, pages = sum(step.counts.values()), self.pool.pages
        lacks_memory = isinstance(error, MemoryLimitError)
        if lacks_memory and is_running and tokens > 1:
            self._most_tokens = tokens // 2
            return
        if lacks_memory and pages > pages_for(len(first.tokens)):
            self._most_pages = pages - 1
        elif lacks_memory or len(step.counts) == 1:
            self._fail(first, error)
        else:
            self._suspects.update(sequence for sequence in step.counts if sequence.pages)
        self.pool.discard()  # a device may still be writing to it
        self._start_over()

    def _start_over(self) -> None:
        for sequence in self.sequences:
            self.pages.take_back(sequence)
        self.pages = Pages(self._kept)

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        """If another generator's cache is to blame, claim its room instead."""
        if self.sequences and isinstance(error, Crowded) and error.caches - {self.pool.account}:
            self._claims.add(self.sequences[0], self.sequences[0].ticket)
        elif sequence in self.sequences:
            sequence.fail(error)
            self.leave(sequence)

    def _too_long(self, sequence: Sequence) -> MemoryLimitError:
        nbytes = pages_for(len(sequence.tokens)) * self.pool.page_bytes
        message = (
            f"the cache of {len(sequence.tokens):,} tokens needs {nbytes:,} bytes, and there is no room for "
            "that beside the weights and a step; raise memory_limit, or send fewer tokens"
        )
        caches = self._system.manager.ledger.caches
        others = {each: n for each, n in caches.items() if each is not self.pool.account}
        could_fit = nbytes < (self.pool.room + 1) * self.pool.page_bytes + sum(others.values())
        return Crowded(message, others if could_fit else ())


async def _wake_after_a_checkpoint(sequences: list[Sequence]) -> None:
    await trio.lowlevel.checkpoint()
    for sequence in sequences:
        sequence.changed.unpark_all()
