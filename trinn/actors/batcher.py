"""Merges concurrent calls into one run."""

from __future__ import annotations

import heapq
import itertools
import math
import operator
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np
import trio

from trinn.actors.copying import AT_ONCE, Copier
from trinn.actors.ordering import PLACES_PER_LIMIT, may_start
from trinn.actors.padding import Form, Padding
from trinn.actors.raising import take_error
from trinn.actors.request import Ticket
from trinn.actors.stages import Runner
from trinn.actors.system import ActorSystem
from trinn.graph.types import Array

FORMS_KEPT = 256


@dataclass(frozen=True, kw_only=True)
class Batch:
    """How `load` is to merge concurrent calls along the first axis.

    A run starts once it has `max_size` rows, or once its first call has waited `max_wait` seconds for
    company. Only calls that agree in priority and in all their other sizes are merged.

    With `pad`, which maps inputs to their fills, calls of similar length along `axis` are merged too, and
    the outputs that carry that axis are trimmed. `load` refuses a model that does not mask such padding.
    On the CPU these calls gather only while the model is busy, whatever `max_wait` is.
    """

    max_size: int = 16
    max_wait: float = 0.002
    pad: Mapping[str, float] | None = field(default=None, hash=False)
    axis: int = 1

    def __post_init__(self) -> None:
        if operator.index(self.max_size) < 1:
            raise ValueError(f"max_size must be at least 1, got {self.max_size}")
        if not 0 <= self.max_wait < math.inf:
            raise ValueError(f"max_wait must be a finite number of seconds, at least 0, got {self.max_wait}")
        if operator.index(self.axis) < 1:
            raise ValueError(f"axis must be at least 1, since the rows lie along the first, got {self.axis}")
        if self.pad is not None and (
            not isinstance(self.pad, Mapping) or any(map(np.ndim, self.pad.values()))
        ):
            raise TypeError(f'pad must map inputs to numbers, such as {{"input_ids": 0}}, got {self.pad!r}')


@dataclass(eq=False)
class _Call:
    arrays: Sequence[Array]
    ticket: Ticket
    form: Form
    run: _Run | None = None
    being_read: trio.Event | None = None
    """An event that exists while a run copies the call's arrays, and is set when that ends."""

    is_answered: bool = False
    outputs: list[Array] | None = None
    error: Exception | None = None


@dataclass(eq=False)
class _Group:
    """The waiting calls that can be merged, oldest first, and their rows in all."""

    kind: Hashable
    calls: OrderedDict[_Call, None] = field(default_factory=OrderedDict)
    buckets: dict[int, OrderedDict[_Call, None]] = field(default_factory=partial(defaultdict, OrderedDict))
    """The same calls, by the number of their length's bucket."""

    rows: int = 0
    place: tuple[int, int, int, _Group] | None = None
    """The group's entry in the heap of those that are ready. Its other entries are out of date."""


@dataclass(eq=False)
class _Run:
    """One merged request. Its `calls` are those whose callers still wait."""

    calls: dict[_Call, None]
    ticket: Ticket
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class Batcher(Runner):
    """A batcher stands before a runner whose rows are independent, and merges calls into runs.

    At most `limit` runs of a priority are in progress, and thrice that in all. More would only wait for an
    arena, and here their calls go on gathering. Each run has a task of its own, so that no caller's
    cancellation ends it.
    """

    def __init__(
        self, system: ActorSystem, runner: Runner, batch: Batch, padding: Padding, limit: int
    ) -> None:
        self._system, self._runner, self._batch, self._limit = system, runner, batch, limit
        self._padding, self._buckets = padding, padding.buckets
        self._form = lru_cache(FORMS_KEPT)(padding.form)
        self._waits = self._buckets.waits or not padding.fills
        if not self._waits:  # a run for each core and one to spare, which leaves more calls to choose from
            self._limit = limit // 2 + 1
        self._groups: dict[Hashable, _Group] = {}
        self._early: OrderedDict[_Call, tuple[float, _Group]] = OrderedDict()
        """The calls that are not due yet, oldest first, with the time at which they will be."""
        self._timer = trio.CancelScope()
        self._ready: list[tuple[int, int, int, _Group]] = []
        self._serials = itertools.count()
        self._runs: set[_Run] = set()
        self._longest = 0
        """The greatest length that has run. The model may have a limit, so no length is rounded beyond it."""

        self.sizes = Counter[int]()
        """How many runs have ended well, by the rows that their callers gave."""

        self.positions = self.padded_positions = 0

    @property
    def capacity(self) -> int:
        """How many calls the runs in progress hold, and those that could start would."""
        room = max(self._limit - len(self._runs), 0) * self._batch.max_size
        return room + sum(len(run.calls) for run in self._runs)

    async def run(self, arrays: Sequence[Array], ticket: Ticket, keep: Collection[int] = ()) -> list[Array]:
        """Run a call as part of a batch. If a merged run fails, each of its callers tries again alone."""
        if (form := self._form(*[array.shape for array in arrays])) is None:
            return await self._runner.run(arrays, ticket)  # only the model can tell what that means
        call = _Call(arrays, ticket, form)
        if not self._waits and not self._groups and len(self._runs) < self._limit:
            return await self._run_at_once(call)
        await trio.lowlevel.checkpoint_if_cancelled()
        kind = ticket.priority, form.kind
        group = self._groups.get(kind) or self._groups.setdefault(kind, _Group(kind))
        group.calls[call] = group.buckets[form.bucket][call] = None
        group.rows += call.form.rows
        if self._waits:
            if not self._early:
                self._timer = trio.CancelScope()
                self._system.spawn(partial(self._keep_time, self._timer), "batch timer")
            self._early[call] = trio.current_time() + self._batch.max_wait, group
        try:
            self._reconsider(group)
            while not call.is_answered:
                await ticket.wait()
        finally:
            await self._withdraw(call, group)
        if call.error is not None:
            raise take_error(call)
        return await self._runner.run(arrays, ticket) if call.outputs is None else call.outputs

    async def _run_at_once(self, call: _Call) -> list[Array]:
        """While the model has room, a call that would not wait costs no more than it does unbatched."""
        self._runs.add(run := _Run({call: None}, call.ticket))
        try:
            outputs = await self._runner.run(call.arrays, call.ticket)
        finally:
            self._runs.remove(run)
            self._dispatch()
        self._count([call], call.form.rows, call.form.length)
        return outputs

    @trio.lowlevel.enable_ki_protection
    async def _keep_time(self, scope: trio.CancelScope) -> None:
        """Make calls due as their time comes. One timer for all costs less than a cancel scope for each."""
        with scope:
            while self._early and not scope.cancel_called:
                await trio.sleep_until(next(iter(self._early.values()))[0])
                self._note_due(trio.current_time())

    def _note_due(self, now: float) -> None:
        for call in list(itertools.takewhile(lambda call: self._early[call][0] <= now, self._early)):
            self._note_if_ready(self._early.pop(call)[1])
        self._dispatch()

    async def _withdraw(self, call: _Call, group: _Group) -> None:
        if call.run is None:
            self._remove(call, group)
            self._reconsider(group)  # the next may be due already
            return
        del call.run.calls[call]
        if not call.run.calls:
            call.run.scope.cancel()
        if call.being_read is not None:  # the arrays are the caller's again as soon as this returns
            with trio.CancelScope(shield=True):
                await call.being_read.wait()

    def _remove(self, call: _Call, group: _Group) -> None:
        del group.calls[call], group.buckets[call.form.bucket][call]
        if not group.buckets[call.form.bucket]:
            del group.buckets[call.form.bucket]
        group.rows -= call.form.rows
        if not group.calls:
            del self._groups[group.kind]
        if self._early.pop(call, None) and not self._early:
            self._timer.cancel()

    def _reconsider(self, group: _Group) -> None:
        self._note_if_ready(group)
        self._dispatch()

    def _note_if_ready(self, group: _Group) -> None:
        """Queue a group for a run if it fills one, or if its first call has waited long enough."""
        first = next(iter(group.calls), None)
        if first is None or (first in self._early and group.rows < self._batch.max_size):
            group.place = None
        elif group.place is None or group.place[1] != first.ticket.number:
            group.place = -first.ticket.priority, first.ticket.number, next(self._serials), group
            heapq.heappush(self._ready, group.place)
        if len(self._ready) > 2 * len(self._groups):  # most entries are out of date
            self._ready = sorted(entry for entry in self._ready if entry is entry[-1].place)

    def _dispatch(self) -> None:
        while self._ready:
            negated_priority, _, _, group = entry = self._ready[0]
            if entry is not group.place:
                heapq.heappop(self._ready)
                continue
            rivals = sum(run.ticket.priority >= -negated_priority for run in self._runs)
            if not may_start(rivals, self._limit, PLACES_PER_LIMIT * self._limit - len(self._runs)):
                return
            self._start_run(group)

    def _start_run(self, group: _Group) -> None:
        calls = self._choose(group)
        run = _Run(dict.fromkeys(calls), Ticket(calls[0].ticket.number, calls[0].ticket.priority))
        for call in calls:
            self._remove(call, group)
            call.run = run
        self._note_if_ready(group)
        self._runs.add(run)
        self._system.spawn(partial(self._serve, run), "batch")

    def _choose(self, group: _Group) -> list[_Call]:
        """The oldest call, and those of the nearest lengths while they fit and pay. No call is ever split."""
        first, buckets = next(iter(group.calls)), self._buckets
        chosen, (rows, length, bucket, *_) = [first], first.form
        filled = rows * length
        for offset in buckets.neighbours if self._padding.fills else [0]:
            for call in group.buckets.get(bucket + offset, ()):
                if call is first:
                    continue
                more_rows, longer = rows + call.form.rows, max(length, call.form.length)
                positions = more_rows * longer
                wasted = positions - filled - call.form.rows * call.form.length
                is_worth_it = wasted <= buckets.allowance * len(chosen) and positions <= buckets.enough
                if more_rows > self._batch.max_size or (self._padding.fills and not is_worth_it):
                    break
                chosen.append(call)
                rows, length, filled = more_rows, longer, positions - wasted
        return chosen

    @trio.lowlevel.enable_ki_protection
    async def _serve(self, run: _Run) -> None:
        calls = list(run.calls)
        try:
            with run.scope:
                if calls:
                    await self._compute(run, calls)
        except Exception as error:
            if len(calls) == 1 and self._sizes_for(calls) == (calls[0].form.rows, calls[0].form.length):
                calls[0].error = error
        finally:
            for call in calls:
                call.is_answered = True
                call.ticket.wake()
            self._runs.remove(run)
            self._dispatch()

    def _sizes_for(self, calls: Sequence[_Call]) -> tuple[int, int]:
        """The rows and the length of a run of these calls."""
        rows, length = sum(call.form.rows for call in calls), max(call.form.length for call in calls)
        more_rows, longer = self._buckets.rounded(rows, length)
        return max(rows, min(more_rows, self._batch.max_size)), max(length, min(longer, self._longest))

    async def _compute(self, run: _Run, calls: Sequence[_Call]) -> None:
        padding, (rows, length) = self._padding, self._sizes_for(calls)
        stacked = [padding.blank(*each, rows, length) for each in enumerate(calls[0].arrays)]
        if not (merged := await _stack(run, calls, stacked)):
            return
        outputs = await self._runner.run(stacked, run.ticket)
        if not padding.can_trim(outputs, length):
            return
        self._count(merged, rows, length)
        if (merged[0].form.rows, merged[0].form.length) == (rows, length):
            merged[0].outputs = outputs
            return
        # A view would keep the whole batch alive, and show its owner the other callers' answers.
        answers: list[list[Array]] = [[] for _ in merged]
        copier, is_small = Copier(), _are_small(outputs)
        for position, output in enumerate(outputs):
            width, start = len(output) // rows, 0
            for call, answer in zip(merged, answers, strict=True):
                part = output[start : (start := start + call.form.rows * width)]
                part = part[call.form.cuts[position]] if padding.fills else part
                answer.append(part.copy() if is_small else await copier.copy_of(part))
        for call, answer in zip(merged, answers, strict=True):
            call.outputs = answer

    def _count(self, calls: Sequence[_Call], rows: int, length: int) -> None:
        self.sizes[sum(call.form.rows for call in calls)] += 1
        self.positions += rows * length
        self.padded_positions += rows * length - sum(call.form.rows * call.form.length for call in calls)
        self._longest = max(self._longest, length)


def _are_small(arrays: Sequence[Array]) -> bool:
    return sum([array.nbytes for array in arrays]) <= AT_ONCE


async def _stack(run: _Run, calls: Sequence[_Call], stacked: Sequence[Array]) -> list[_Call]:
    """Copy the calls' arrays into `stacked`, and give those whose callers had not left before their copy."""
    merged, start, copier, is_small = [], 0, Copier(), _are_small(stacked)
    for call in filter(run.calls.__contains__, calls):
        rows = slice(start, start + call.form.rows)
        try:
            for target, array, corner in zip(stacked, call.arrays, call.form.corners, strict=True):
                if is_small:
                    target[rows, *corner] = array
                else:
                    call.being_read = call.being_read or trio.Event()
                    await copier.copy_into(target[rows, *corner], array)
        finally:
            if call.being_read is not None:
                call.being_read.set()
                call.being_read = None
        merged.append(call)
        start += call.form.rows
    for target in stacked:
        if 0 < start < len(target):  # rows of mere padding might be invalid, where a caller's are not
            await copier.copy_into(target[start:], np.broadcast_to(target[0], target[start:].shape))
    return merged
