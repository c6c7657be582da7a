"""An ordered, bounded pipeline from a source of items to their results."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar, cast, get_args

import numpy as np
import trio

from trinn.api.options import require_at_least, require_choice
from trinn.api.scopes import open_plain_nursery
from trinn.api.statistics import StreamStatistics
from trinn.errors import ClosedError

Item = TypeVar("Item")
Result = TypeVar("Result")

Source: TypeAlias = Iterable[Item] | AsyncIterable[Item]
Overflow: TypeAlias = Literal["wait", "drop_oldest", "drop_newest"]
Errors: TypeAlias = Literal["raise", "return"]

MAP_IN_FLIGHT = 4

LATENCIES_KEPT = 1000
"""Percentiles are of this many latest results, so that an endless stream takes no more memory."""

_END: Any = object()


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
    settled: bool = False
    result: Result | None = None
    error: Exception | None = None


@dataclass(eq=False)
class Results(Generic[Item, Result]):
    """The results of a stream, in the order of its items. Cancelling a wait for the next loses nothing.

    An error of the source is raised after the results of the items before it. So is an item's, unless
    errors are returned. Either ends the stream.
    """

    _rules: Rules
    _start: Callable[[Item], Callable[[], Awaitable[Result]]]
    _nursery: trio.Nursery = field(init=False)
    _scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    _started: deque[_Entry[Item, Result]] = field(default_factory=deque)
    _waiting: _Entry[Item, Result] | None = None
    _ending: Exception | None = None
    _changed: trio.lowlevel.ParkingLot = field(default_factory=trio.lowlevel.ParkingLot)
    _room: trio.lowlevel.ParkingLot = field(default_factory=trio.lowlevel.ParkingLot)
    _counts: Counter[str] = field(default_factory=Counter)
    _latencies: deque[float] = field(default_factory=partial(deque, maxlen=LATENCIES_KEPT))

    def __repr__(self) -> str:
        return f"<trinn results: {self.statistics()}>"

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        return (await self._next_pair())[1]

    def with_inputs(self) -> AsyncIterator[tuple[Item, Result]]:
        """The same results as `(item, result)` pairs, where the item is the stream's own copy."""
        return _Pairs(self)

    def statistics(self) -> StreamStatistics:
        """A frozen record of what has become of the items so far."""
        known = self._latencies
        p50, p90, p99 = map(float, np.percentile(known, [50, 90, 99])) if known else (None, None, None)
        return StreamStatistics(
            submitted=self._counts["submitted"],
            delivered=self._counts["delivered"],
            dropped=self._counts["dropped"],
            failed=self._counts["failed"],
            cancelled=self._counts["cancelled"],
            pending=len(self._started) + (self._waiting is not None),
            latency_p50=p50,
            latency_p90=p90,
            latency_p99=p99,
        )

    async def _next_pair(self) -> tuple[Item, Result]:
        if self._can_answer():
            await trio.lowlevel.checkpoint()
        while not self._can_answer():
            await self._changed.park()
        if self._scope.cancel_called:  # a cancellation comes before the closing that it causes
            await trio.lowlevel.checkpoint_if_cancelled()
        if not self._started:
            ending = cast("Exception", self._ending)
            self._ending = ending if isinstance(ending, ClosedError) else StopAsyncIteration()
            raise ending
        entry = self._started.popleft()
        self._counts["delivered" if entry.error is None else "failed"] += 1
        # What is closed stays closed, so a live source would yield that error for ever.
        if entry.error is not None and (
            self._rules.errors == "raise" or isinstance(entry.error, ClosedError)
        ):
            self._end(StopAsyncIteration())
            raise entry.error
        self._latencies.append(trio.current_time() - entry.arrived)
        waiting, self._waiting = self._waiting, None
        if waiting is not None:
            self._begin(waiting)
        self._room.unpark()
        return entry.item, cast("Result", entry.result if entry.error is None else entry.error)

    def _can_answer(self) -> bool:
        return self._started[0].settled if self._started else self._ending is not None

    async def _serve(
        self, source: Source[Item], pull: Callable[[], Awaitable[Item]], keep: Callable[[Item], Item]
    ) -> None:
        # A generator's clean-up belongs in the task that ran it, and is not cancelled with the items.
        async with aclosing(source) if isinstance(source, AsyncGenerator) else nullcontext():
            await self._serve_items(pull, keep)

    async def _serve_items(self, pull: Callable[[], Awaitable[Item]], keep: Callable[[Item], Item]) -> None:
        with self._scope:
            async with open_plain_nursery() as self._nursery:
                try:
                    await self._feed(pull, keep)
                    await trio.sleep_forever()  # an item that waits is started when there is room
                finally:
                    if not self._scope.cancel_called:  # then it was cancelled from outside
                        self._end(ClosedError("the stream is closed"))

    async def _feed(self, pull: Callable[[], Awaitable[Item]], keep: Callable[[Item], Item]) -> None:
        try:
            while True:
                while self._rules.overflow == "wait" and len(self._started) >= self._rules.in_flight:
                    await self._room.park()
                item = await pull()
                if self._ending is not None:
                    return
                if item is _END:
                    raise StopAsyncIteration
                self._admit(item, keep)
                await trio.lowlevel.checkpoint()  # a source that never waits must not hog the loop
        except Exception as error:
            self._ending = self._ending or error
            self._changed.unpark_all()

    def _admit(self, item: Item, keep: Callable[[Item], Item]) -> None:
        self._counts["submitted"] += 1
        if self._waiting is not None:
            self._counts["dropped"] += 1
            if self._rules.overflow == "drop_newest":
                return
        entry = _Entry[Item, Result](item, trio.current_time())
        try:
            entry.item = keep(item)
        except Exception as error:
            entry.error = error
        if len(self._started) < self._rules.in_flight:
            self._begin(entry)
        else:
            self._waiting = entry

    def _begin(self, entry: _Entry[Item, Result]) -> None:
        self._started.append(entry)
        self._nursery.start_soon(self._settle, entry, None if entry.error else self._start(entry.item))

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
        self._changed.unpark_all()

    def _end(self, afterwards: Exception) -> None:
        self._scope.cancel()
        self._counts["cancelled"] += len(self._started) + (self._waiting is not None)
        self._started.clear()
        self._waiting, self._ending = None, afterwards
        self._changed.unpark_all()


class _Pairs(Generic[Item, Result]):
    def __init__(self, results: Results[Item, Result]) -> None:
        self._results = results

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Item, Result]:
        return await self._results._next_pair()


def _puller(source: Source[Item]) -> Callable[[], Awaitable[Item]]:
    """Any sync source but a list or a tuple may block, as a camera does, and so is read in a thread."""
    if isinstance(source, AsyncIterable):
        return partial(anext, aiter(source), _END)
    pull = partial(next, iter(source), _END)
    if not isinstance(source, list | tuple):
        # A source that hangs must not hang the stream's exit too, nor use up trio's own threads.
        return partial(trio.to_thread.run_sync, pull, abandon_on_cancel=True, limiter=trio.CapacityLimiter(1))

    async def pull_here() -> Item:
        return cast("Item", pull())

    return pull_here


@asynccontextmanager
async def open_stream(
    source: Source[Item],
    keep: Callable[[Item], Item],
    start: Callable[[Item], Callable[[], Awaitable[Result]]],
    rules: Rules,
) -> AsyncIterator[Results[Item, Result]]:
    """`keep` copies an item before the next is asked for. `start` is called in order, and gives its work."""
    results, pull = Results(rules, start), _puller(source)
    async with open_plain_nursery() as nursery:
        nursery.start_soon(results._serve, source, pull, keep)
        try:
            yield results
        finally:
            results._end(ClosedError("the stream is closed"))


def copy_if_array(item: Item) -> Item:
    return cast("Item", item.copy()) if isinstance(item, np.ndarray) else item


def map_(
    function: Callable[[Item], Awaitable[Result]],
    source: Source[Item],
    *,
    in_flight: int | None = None,
    overflow: Overflow = "wait",
    errors: Errors = "raise",
) -> AbstractAsyncContextManager[Results[Item, Result]]:
    """Apply an async function to each item of `source`, several at once, and give the results in order.

    This is `Model.stream` for any function, with the same options. An item that is a bare array is
    copied before the next is asked for; any other item is passed as it is.
    """
    rules = Rules(MAP_IN_FLIGHT if in_flight is None else in_flight, overflow, errors)
    return open_stream(source, copy_if_array, lambda item: partial(function, item), rules)
