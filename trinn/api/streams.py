"""An ordered, bounded pipeline from a source of items to their results."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, Literal, Self, TypeAlias, TypeVar, cast, get_args

import numpy as np
import trio

from trinn.actors.copying import ON_THE_LOOP
from trinn.actors.mailbox import Waiter
from trinn.actors.raising import open_plain_nursery, take_error
from trinn.api.intake import Intake, Items, array_bytes, copied, copied_if_possible
from trinn.api.options import require_at_least, require_choice
from trinn.api.process import Process, Unpicklable
from trinn.api.statistics import StreamStatistics
from trinn.errors import ClosedError, needing_memory

Item = TypeVar("Item")
Result = TypeVar("Result")

Overflow: TypeAlias = Literal["wait", "drop_oldest", "drop_newest"]
Errors: TypeAlias = Literal["raise", "return"]

MAP_IN_FLIGHT = 4

LATENCIES_KEPT = 1000
"""Percentiles are of this many latest results, so that an endless stream takes no more memory."""


@dataclass(frozen=True)
class Rules:
    in_flight: int
    overflow: Overflow
    errors: Errors

    def __post_init__(self) -> None:
        require_at_least("in_flight", self.in_flight, 1)
        require_choice("overflow", self.overflow, get_args(Overflow))
        require_choice("errors", self.errors, get_args(Errors))


@dataclass(eq=False)
class _Entry(Generic[Item, Result]):
    item: Item
    arrived: float
    launched: bool = False
    settled: bool = False
    result: Result | None = None
    error: Exception | None = None

    def deliver(self) -> tuple[Item, Result]:
        """Give the item with its result or its error. This can be done once."""
        return self.item, cast("Result", self.result if self.error is None else take_error(self))

    @property
    def outcome(self) -> str:
        return "delivered" if self.error is None else "failed"


@dataclass(frozen=True)
class _Work(Generic[Item, Result]):
    """What a stream does with each item. See `open_stream`."""

    keep: Callable[[Item], Item]
    start: Callable[[Item], Callable[[], Awaitable[Result]]]
    undo: Callable[[Result], None] | None


@dataclass(eq=False)
class Results(Unpicklable, Generic[Item, Result]):
    """The results of a stream, in the order of its items. Cancelling a wait for the next loses nothing.

    An error of the source is raised after the results of the items before it. So is an item's, unless
    errors are returned. Either ends the stream.
    """

    _rules: Rules
    _intake: Intake[Item]
    _work: _Work[Item, Result] = field(init=False)
    _process: Process = field(default_factory=lambda: Process.current)
    _nursery: trio.Nursery = field(init=False)
    _scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    _started: deque[_Entry[Item, Result]] = field(default_factory=deque)
    _waiting: _Entry[Item, Result] | None = None
    _undelivered: list[Item] = field(default_factory=list)
    _ending: Exception | None = None
    _changed: trio.lowlevel.ParkingLot = field(default_factory=trio.lowlevel.ParkingLot)
    _room: Waiter = field(default_factory=Waiter)
    _counts: Counter[str] = field(default_factory=Counter)
    _latencies: deque[float] = field(default_factory=partial(deque, maxlen=LATENCIES_KEPT))

    def __repr__(self) -> str:
        return f"<trinn results: {self.statistics()}>"

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        return (await self._next_entry()).deliver()[1]

    def with_inputs(self) -> AsyncIterator[tuple[Item, Result]]:
        """The same results as `(item, result)` pairs, where the item is the stream's own copy."""
        return _Pairs(self)

    def undelivered(self) -> list[Item]:
        """The items that the stream took from its source and had not delivered when it ended, in order.

        They are the one whose error was raised and those that were cancelled, not those that `overflow`
        dropped. If the source was blocked, the item that it then gives joins them when it comes.
        """
        return [*self._undelivered, *self._intake.late]

    def statistics(self) -> StreamStatistics:
        """A frozen record of what has become of the items so far."""
        reading = self._intake.is_reading  # first, so that it is false only if `late` is complete
        late, known = len(self._intake.late), self._latencies
        p50, p90, p99 = map(float, np.percentile(known, [50, 90, 99])) if known else (None, None, None)
        return StreamStatistics(
            submitted=self._counts["submitted"] + late,
            delivered=self._counts["delivered"],
            dropped=self._counts["dropped"],
            failed=self._counts["failed"],
            cancelled=self._counts["cancelled"] + late,
            pending=len(self._started) + (self._waiting is not None),
            latency_p50=p50,
            latency_p90=p90,
            latency_p99=p99,
            reading=reading,
        )

    @trio.lowlevel.enable_ki_protection
    async def _next_entry(self) -> _Entry[Item, Result]:
        self._process.check("the stream")
        if self._can_answer():
            await trio.lowlevel.checkpoint()
        while not self._can_answer():
            if self._started and not self._started[0].launched:
                self._launch(self._started[0])
            await self._changed.park()
        if self._scope.cancel_called:  # a cancellation comes before the closing that it causes
            await trio.lowlevel.checkpoint_if_cancelled()
        if not self._started:
            raise self._take_ending()
        entry = self._started.popleft()
        self._counts[entry.outcome] += 1
        # What is closed stays closed, so a live source would yield that error for ever.
        if entry.error is not None and (
            self._rules.errors == "raise" or isinstance(entry.error, ClosedError)
        ):
            self._undelivered.append(entry.item)
            self._end(StopAsyncIteration())
            raise take_error(entry)
        self._latencies.append(trio.current_time() - entry.arrived)
        if self._waiting is not None and len(self._started) < self._rules.in_flight:
            waiting, self._waiting = self._waiting, None
            self._begin(waiting)
        self._room.wake()
        return entry

    def _take_ending(self) -> Exception:
        """An error that stayed here once raised would form a cycle, which keeps the consumer's variables."""
        ending = cast("Exception", self._ending)
        self._ending = ClosedError(*ending.args) if isinstance(ending, ClosedError) else StopAsyncIteration()
        return ending

    def _put_back(self, entry: _Entry[Item, Result]) -> None:
        """Return the entry of a consumer that was interrupted before it could take it."""
        self._counts[entry.outcome] -= 1
        if self._scope.cancel_called:
            self._counts["cancelled"] += 1
            self._undelivered.insert(0, entry.item)
        else:
            self._started.appendleft(entry)
            self._changed.unpark_all()

    def _can_answer(self) -> bool:
        return self._started[0].settled if self._started else self._ending is not None

    async def _serve(self, source: Items[Item]) -> None:
        # A generator's clean-up belongs in the task that ran it, and is not cancelled with the items.
        async with aclosing(source) if isinstance(source, AsyncGenerator) else nullcontext():
            with self._scope:
                async with open_plain_nursery() as self._nursery:
                    try:
                        await self._feed()
                        await trio.sleep_forever()  # an item that waits is started when there is room
                    finally:
                        if not self._scope.cancel_called:  # then it was cancelled from outside
                            self._end(ClosedError("the stream is closed"))

    async def _feed(self) -> None:
        try:
            while True:
                await self._take(await anext(self._intake))
                await self._pause()
        except StopAsyncIteration:
            self._ending = self._ending or StopAsyncIteration()
        except Exception as error:
            self._ending = self._ending or error
        self._changed.unpark_all()

    @trio.lowlevel.enable_ki_protection
    async def _pause(self) -> None:
        """Wait for room. If there is some, yield anyway: a source that never waits must not hog the loop."""
        most = self._rules.in_flight if self._rules.overflow == "wait" else math.inf
        if len(self._started) < most:
            await trio.lowlevel.checkpoint()
        while len(self._started) >= most:
            await self._room.wait()

    @trio.lowlevel.enable_ki_protection
    async def _take(self, item: Item) -> None:
        if self._waiting is not None and self._rules.overflow == "drop_newest":
            self._counts.update(["submitted", "dropped"])
            return
        entry: _Entry[Item, Result] = _Entry(item, trio.current_time())
        if array_bytes(item) <= ON_THE_LOOP:
            self._copy(entry)
        else:
            with trio.CancelScope(shield=True):  # the item has been taken, so it must be counted
                await trio.to_thread.run_sync(self._copy, entry, limiter=trio.CapacityLimiter(1))
        self._counts["submitted"] += 1
        if self._scope.cancel_called:
            self._counts["cancelled"] += 1
            self._undelivered.append(entry.item)
            self._discard(entry)
        elif len(self._started) < self._rules.in_flight:
            self._begin(entry)
        else:
            if self._waiting is not None:
                self._counts["dropped"] += 1
                self._discard(self._waiting)
            self._waiting = entry

    def _copy(self, entry: _Entry[Item, Result]) -> None:
        try:
            entry.item = self._work.keep(entry.item)
        except Exception as error:
            entry.item, entry.error = copied_if_possible(entry.item), error

    def _begin(self, entry: _Entry[Item, Result]) -> None:
        self._started.append(entry)
        if self._work.undo is None:
            self._launch(entry)
        else:
            self._changed.unpark_all()  # the consumer launches it

    def _launch(self, entry: _Entry[Item, Result]) -> None:
        entry.launched = True
        work = None if entry.error else self._work.start(entry.item)
        self._nursery.start_soon(self._settle, entry, work, name="trinn item")

    async def _settle(
        self, entry: _Entry[Item, Result], work: Callable[[], Awaitable[Result]] | None
    ) -> None:
        try:
            entry.result = None if work is None else await work()
        except StopAsyncIteration as error:  # it must not pass for the stream's end
            entry.error = RuntimeError("the stream's function raised StopAsyncIteration")
            entry.error.__cause__ = error
        except Exception as error:
            entry.error = error
        entry.settled = True
        if self._scope.cancel_called:
            self._discard(entry)
        self._changed.unpark_all()

    def _discard(self, entry: _Entry[Item, Result]) -> None:
        entry.error = None  # see `take_error`
        if entry.result is not None and self._work.undo is not None:
            self._work.undo(entry.result)

    @trio.lowlevel.enable_ki_protection
    def _end(self, afterwards: Exception) -> None:
        self._scope.cancel()
        for entry in filter(None, [*self._started, self._waiting]):
            self._counts["cancelled"] += 1
            self._undelivered.append(entry.item)
            self._discard(entry)
        self._started.clear()
        self._waiting, self._ending = None, afterwards
        self._intake.close()
        self._changed.unpark_all()


class _Pairs(Generic[Item, Result]):
    def __init__(self, results: Results[Item, Result]) -> None:
        self._results = results

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Item, Result]:
        return (await self._results._next_entry()).deliver()


@asynccontextmanager
async def open_stream(
    source: Items[Item],
    keep: Callable[[Item], Item],
    start: Callable[[Item], Callable[[], Awaitable[Result]]],
    rules: Rules,
    undo: Callable[[Result], None] | None = None,
) -> AsyncIterator[Results[Item, Result]]:
    """Open a stream over `source`.

    `keep` copies an item before the next is asked for. `start` is called in order, and gives the item's work.

    `undo` is for work that has an effect. Then an item is started only when its result is asked for, and
    `undo` is given a result that is never delivered.
    """
    results = Results[Item, Result](rules, source if isinstance(source, Intake) else Intake(source))
    results._work = _Work(keep, start, undo)
    try:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(results._serve, source)
            try:
                yield results
            finally:
                results._end(ClosedError("the stream is closed"))
    finally:
        del results._work  # results that are kept for their statistics must not keep a model loaded


def map_(
    function: Callable[[Item], Awaitable[Result]],
    source: Items[Item],
    *,
    in_flight: int | None = None,
    overflow: Overflow = "wait",
    errors: Errors = "raise",
) -> AbstractAsyncContextManager[Results[Item, Result]]:
    """Apply an async function to each item of `source`, several at once, and give the results in order.

    This is `Model.stream` for any function, with the same options. The arrays in an item are copied
    before the next is asked for, with the dicts, lists, tuples and dataclasses that hold them. Anything else
    is passed as it is.
    """
    rules = Rules(MAP_IN_FLIGHT if in_flight is None else in_flight, overflow, errors)
    keep = needing_memory("trinn.map", "copy an item")(copied)
    return open_stream(source, keep, lambda item: partial(function, item), rules)
