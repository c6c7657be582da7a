"""Two small pieces of structured concurrency."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio

from trinn.errors import ClosedError


@asynccontextmanager
async def open_plain_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery from which a single error arrives as itself, not inside an `ExceptionGroup`."""
    try:
        async with trio.open_nursery(strict_exception_groups=True) as nursery:
            yield nursery
        return
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
    # Raising must not put the group into the error's context, nor lose the context that it had.
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context


class Lifetime:
    """The calls in progress on something that can be closed, from whichever tasks they come."""

    def __init__(self, description: str) -> None:
        self.closed = False
        self._description = description
        self._calls: set[trio.CancelScope] = set()
        self._drained = trio.Event()

    def check(self) -> None:
        if self.closed:
            raise ClosedError(f"{self._description} is closed")

    @contextmanager
    def call(self) -> Iterator[None]:
        """Closing cancels the body, which then raises `ClosedError`."""
        self.check()
        try:
            with trio.CancelScope() as scope:
                self._calls.add(scope)
                yield
        finally:
            self._calls.discard(scope)
            self._note_if_drained()
        if scope.cancelled_caught:
            self.check()

    def close(self) -> None:
        self.closed = True
        for scope in self._calls:
            scope.cancel()
        self._note_if_drained()

    async def drained(self) -> None:
        """Wait until it is closed and the last call has left."""
        await self._drained.wait()

    def _note_if_drained(self) -> None:
        if self.closed and not self._calls:
            self._drained.set()
