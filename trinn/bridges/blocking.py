"""Between blocking code and a portal, in both directions."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import trio

from trinn.actors import threads
from trinn.actors.raising import open_plain_nursery
from trinn.bridges.exiting import quiet_at_exit
from trinn.bridges.portal import Held, LoopCall, Portal
from trinn.errors import ClosedError

Item = TypeVar("Item")
Result = TypeVar("Result")

SIGNAL_CHECK_SECONDS = 0.1
"""A signal that comes just before a wait begins does not interrupt it, and on Windows none does."""


class Canceller:
    """Blocking code cannot be stopped, but any thread can cancel the calls into trinn that it makes."""

    def __init__(self) -> None:
        self.cancelled = False
        self._calls: dict[LoopCall[Any], Portal] = {}

    @contextmanager
    def covering(self) -> Iterator[None]:
        """Once this is cancelled, the calls inside the block raise `ClosedError`."""
        token = _canceller.set(self)
        try:
            yield
        finally:
            _canceller.reset(token)

    def cancel(self) -> None:
        self.cancelled = True
        for call, portal in self._calls.copy().items():
            portal.cancel(call)

    def _add(self, portal: Portal, call: LoopCall[Any]) -> None:
        self._calls[call] = portal
        if self.cancelled:
            portal.cancel(call)


_canceller: ContextVar[Canceller | None] = ContextVar("canceller", default=None)


def call(
    portal: Portal,
    function: Callable[[], Awaitable[Result]],
    *,
    cancellable: bool = True,
    recurs: bool = False,
    undo: Callable[[Result], object] | None = None,
) -> Result:
    """Block until `function` has ended. Ctrl-C cancels it and waits for that; a second Ctrl-C does not.

    If it had already ended, `undo` is called on the loop with the result that the caller will never see.
    """
    portal.check()
    if portal.is_current:
        raise RuntimeError("a policy or a trace callback cannot wait for the runtime that calls it")
    ended: SimpleQueue[None] = SimpleQueue()
    pending = LoopCall(function, partial(ended.put, None), recurs=recurs)
    outer = _canceller.get() if cancellable else None
    try:
        if outer is not None:
            outer._add(portal, pending)
        portal.submit(pending)
        _wait(pending, ended)
        if pending.succeeded:
            return pending.result()
    except BaseException:
        if cancellable:
            portal.cancel(pending)
        if pending.begun:
            _wait(pending, ended)
        if undo is not None and pending.succeeded:
            portal.run_sync(partial(undo, pending.result()))
        raise
    finally:
        if outer is not None:
            outer._calls.pop(pending, None)
    if pending.stopped and outer is not None and outer.cancelled:
        raise ClosedError("the stream that called this function is closed")
    with quiet_at_exit() if outer is None and cancellable else nullcontext():
        return pending.result()


def _wait(pending: LoopCall[Any], ended: SimpleQueue[None]) -> None:
    while not pending.ended:
        try:
            ended.get(timeout=SIGNAL_CHECK_SECONDS)
        except Empty:
            continue


def close(portal: Portal, function: Callable[[], Awaitable[None]]) -> None:
    """Closing goes on whatever interrupts it, and there is nothing left to close behind a closed portal."""
    if portal.is_current:  # the garbage collector may run a caller's clean-up in any thread
        portal.start(function)
    elif portal.is_reachable:
        with suppress(ClosedError):
            call(portal, function, cancellable=False)


@contextmanager
def entered(held: Held[Result]) -> Iterator[Result]:
    try:
        yield call(held.portal, held.enter)
    finally:
        leave(held)


def leave(held: Held[Any]) -> None:
    close(held.portal, held.leave)
    held.finish()


async def in_thread(function: Callable[[Item], Result], item: Item) -> Result:
    """From trio. If this is cancelled it waits for `function`, whose calls into trinn raise `ClosedError`."""
    _canceller.set(outer := Canceller())

    async def pass_on_cancellation() -> None:
        try:
            await trio.sleep_forever()
        finally:
            outer.cancel()

    async with open_plain_nursery() as nursery:
        nursery.start_soon(pass_on_cancellation)
        try:
            # The caller bounds the threads. trio's shared limit would cap that, and starve the source.
            result = await threads.in_thread(function, item, limiter=trio.CapacityLimiter(math.inf))
        finally:
            await trio.lowlevel.checkpoint_if_cancelled()  # what cancelling made it raise is no error
            nursery.cancel_scope.cancel()  # if an error did this, trio would tie it into a cycle
    return result
