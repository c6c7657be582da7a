"""An ordered, bounded pipeline from a source of items to their results."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Self, TypeVar, cast

import trio

from trinn.api.scopes import open_plain_nursery
from trinn.errors import ClosedError

Item = TypeVar("Item")
Result = TypeVar("Result")

_END: Any = object()


@dataclass(eq=False)
class _Place(Generic[Result]):
    """An item's place in the order."""

    settled: trio.Event = field(default_factory=trio.Event)
    result: Result | None = None
    error: Exception | None = None

    def fail(self, error: Exception) -> None:
        self.error = error
        self.settled.set()


class Results(Generic[Result]):
    """The results of a stream, in the order of its items.

    An item's error, or the source's, is raised in that item's place, and ends the stream. Cancelling
    a wait for the next result loses nothing.
    """

    def __init__(self, in_flight: int, scope: trio.CancelScope) -> None:
        self._room = trio.Semaphore(in_flight)
        self._places: deque[_Place[Result]] = deque([_Place()])  # the last awaits the next item
        self._scope = scope

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        place = self._places[0]
        await place.settled.wait()
        while place is not self._places[0]:  # another task took it
            place = self._places[0]
            await place.settled.wait()
        if place.error is not None:
            self._end(place.error if isinstance(place.error, ClosedError) else StopAsyncIteration())
            raise place.error
        self._places.popleft()
        self._room.release()
        return cast("Result", place.result)

    def _end(self, afterwards: Exception) -> None:
        self._scope.cancel()
        waited_for, self._places = self._places[0], deque([_Place()])
        self._places[0].fail(afterwards)
        waited_for.settled.set()

    async def _feed(
        self, pull: Callable[[], Awaitable[Item]], start: Callable[[Item], Callable[[], Awaitable[Result]]]
    ) -> None:
        with self._scope:
            async with trio.open_nursery() as nursery:
                while True:
                    await self._room.acquire()
                    place = self._places[-1]
                    try:
                        item = await pull()
                        if item is _END:
                            raise StopAsyncIteration
                        nursery.start_soon(_settle, place, start(item))
                    except Exception as error:
                        place.fail(error)
                        return
                    self._places.append(_Place())


async def _settle(place: _Place[Result], work: Callable[[], Awaitable[Result]]) -> None:
    try:
        place.result = await work()
    except Exception as error:
        place.error = error
    place.settled.set()


def _puller(source: Iterable[Item] | AsyncIterable[Item]) -> Callable[[], Awaitable[Item]]:
    """Any sync source but a list or a tuple may block, as a camera does, and so is read in a thread."""
    if isinstance(source, AsyncIterable):
        return partial(anext, aiter(source), _END)
    pull = partial(next, iter(source), _END)
    if not isinstance(source, list | tuple):
        # A source that hangs must not hang the stream's exit too.
        return partial(trio.to_thread.run_sync, pull, abandon_on_cancel=True)

    async def pull_here() -> Item:
        return cast("Item", pull())

    return pull_here


@asynccontextmanager
async def open_stream(
    source: Iterable[Item] | AsyncIterable[Item],
    start: Callable[[Item], Callable[[], Awaitable[Result]]],
    in_flight: int,
) -> AsyncIterator[Results[Result]]:
    """`start` takes what it needs of an item before the next is asked for, and gives the work to do."""
    results = Results[Result](in_flight, trio.CancelScope())
    pull = _puller(source)
    async with open_plain_nursery() as nursery:
        nursery.start_soon(results._feed, pull, start)
        try:
            yield results
        finally:
            results._end(ClosedError("the stream is closed"))
