"""Small pieces of structured concurrency."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

import trio

from trinn.actors.request import Ticket
from trinn.api.process import Process
from trinn.errors import ClosedError


class Lifetime:
    """The calls in progress on something that can be closed, from whichever tasks they come."""

    def __init__(self, description: str, inside: Lifetime | None = None) -> None:
        self.closed, self.process = False, Process.current
        self.on_close: Callable[[], object] | None = None
        self.keeps_alive: object = None
        """Whatever must not be dropped before this is closed."""
        self._description, self._outer = description, inside
        self._calls: set[Ticket | trio.CancelScope] = set()
        self._drained = trio.Event()
        self._inner = WeakSet[Lifetime]()
        if inside is not None:
            inside._inner.add(self)

    @property
    def calls(self) -> int:
        return len(self._calls)

    def check(self) -> None:
        if self._outer is not None:
            self._outer.check()
        if self.closed or self.process.is_parent:
            self.process.check(self._description)
            raise ClosedError(f"{self._description} is closed") from None

    def enter(self, call: Ticket | trio.CancelScope) -> None:
        """Admit a call, which closing this, or the one that it is inside, cancels. `leave` must follow."""
        if self.closed or self.process.is_parent:
            self.check()
        if self._outer is not None:
            self._outer.enter(call)
        self._calls.add(call)

    def leave(self, call: Ticket | trio.CancelScope) -> None:
        self._calls.discard(call)
        if self._outer is not None:
            self._outer.leave(call)
        if self.closed:
            self._note_if_drained()

    @contextmanager
    def call(self) -> Iterator[None]:
        """A block that closing cancels, and that then raises `ClosedError`."""
        self.enter(scope := trio.CancelScope())
        try:
            with scope:
                yield
        finally:
            self.leave(scope)
        if scope.cancelled_caught:
            self.check()

    @trio.lowlevel.enable_ki_protection
    def close(self) -> None:
        self.closed = True
        if not self.process.is_parent:
            for call in self._calls:
                call.cancel()
            for inner in list(self._inner):
                inner.close()
            if self.on_close is not None:
                self.on_close()
        self.on_close = self.keeps_alive = None
        self._note_if_drained()

    def abandon(self) -> None:
        """Close the lifetime, and let no one wait for its calls to leave."""
        self.close()
        self._drained.set()

    async def drained(self) -> None:
        """Wait until the lifetime is closed and the last call has left."""
        await self._drained.wait()

    def _note_if_drained(self) -> None:
        if not self._calls:
            self._drained.set()


class Line(dict[Ticket, None]):
    """A queue of calls. Unlike with a lock, a place can be taken before its task has started."""

    async def wait(self, ticket: Ticket) -> None:
        while next(iter(self)) is not ticket or ticket.is_cancelled:
            await ticket.wait()

    def leave(self, ticket: Ticket) -> None:
        del self[ticket]
        if self:
            next(iter(self)).wake()
