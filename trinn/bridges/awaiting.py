"""Between an asyncio loop and a portal, in both directions."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Generic, Self, TypeVar, cast

import trio

from trinn.actors.raising import take_error
from trinn.api.intake import Intake, Items
from trinn.bridges.exiting import quiet_at_exit
from trinn.bridges.portal import Held, LoopCall, Portal
from trinn.errors import ClosedError

Item = TypeVar("Item")
Result = TypeVar("Result")


async def call(
    portal: Portal, function: Callable[[], Awaitable[Result]], *, cancellable: bool = True
) -> Result:
    """Wait until `function` has ended, even if cancelled, so that it no longer reads its arguments.

    As in trio, a call either is cancelled or happens: if it ends before a cancellation reaches it, its
    result stands, and the task is cancelled at its next `await`.
    """
    portal.check()
    ended = asyncio.Event()
    pending = LoopCall(function, partial(_soon, asyncio.get_running_loop(), ended.set))
    portal.submit(pending)
    await _wait_out(
        ended,
        on_cancel=lambda: portal.cancel(pending) if cancellable else None,
        was_stopped=lambda: pending.stopped,
    )
    with quiet_at_exit() if cancellable else nullcontext():
        return pending.result()


async def close(portal: Portal, function: Callable[[], Awaitable[None]]) -> None:
    """Closing goes on whatever interrupts it, and there is nothing left to close behind a closed portal."""
    if portal.is_reachable:
        with suppress(ClosedError):
            await call(portal, function, cancellable=False)


@asynccontextmanager
async def entered(held: Held[Result]) -> AsyncIterator[Result]:
    try:
        yield await call(held.portal, held.enter)
    finally:
        await leave(held)


async def leave(held: Held[Any]) -> None:
    await close(held.portal, held.leave)
    held.finish()


async def _wait_out(
    ended: asyncio.Event, *, on_cancel: Callable[[], object], was_stopped: Callable[[], bool]
) -> None:
    """Wait for `ended` in spite of cancellation, which is then raised if the work was stopped, or put off."""
    cancellation: asyncio.CancelledError | None = None
    requests = 0
    while not ended.is_set():
        try:
            await ended.wait()
        except asyncio.CancelledError as error:
            cancellation, requests = error, _task().cancelling()
            on_cancel()
    if cancellation is None:
        return
    try:
        if was_stopped():
            raise cancellation
        asyncio.get_running_loop().call_soon(_cancel_again, _task(), requests, *cancellation.args[:1])
    finally:
        del cancellation  # its traceback holds this frame


def _task() -> asyncio.Task[Any]:
    """The current task. Kept in a variable, it would form a cycle with the error that ends it."""
    return cast("asyncio.Task[Any]", asyncio.current_task())


def _cancel_again(task: asyncio.Task[Any], requests: int, message: object = None) -> None:
    """Unless the request has been withdrawn, as `asyncio.timeout` does at the end of its block."""
    if task.cancelling() >= requests and task.cancel(message):
        task.uncancel()  # it is the same request, and must not count twice


def _soon(loop: asyncio.AbstractEventLoop, function: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # the loop is closed, so nothing waits on it
        loop.call_soon_threadsafe(function)


class HomeLoop:
    """The caller's asyncio loop, for trio to run the caller's code on. Leaving it ends all of that code."""

    def __init__(self) -> None:
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._tasks: dict[object, asyncio.Task[None]] = {}
        self._cancelled: set[object] = set()
        self._idle = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        for key in self._tasks:
            self._cancel(key)
        if self._tasks:
            await _wait_out(self._idle, on_cancel=lambda: None, was_stopped=lambda: True)

    async def call(self, function: Callable[[Item], Awaitable[Result]], item: Item) -> Result:
        """From trio: await `function(item)` in an asyncio task, and cancel that if this is cancelled."""
        reply = _Reply[Result]()
        _soon(self._loop, lambda: self._spawn(reply, reply.answer(partial(function, item))))
        try:
            return await reply.received()
        except trio.Cancelled:
            _soon(self._loop, partial(self._cancel, reply))
            raise

    def source(self, source: Items[Item]) -> Items[Item]:
        """The same items, for trio to read."""
        if not isinstance(source, AsyncIterable):
            return source
        reader = _Reader(self._loop, source)
        self._spawn(reader, reader.serve())
        return reader

    def _spawn(self, key: object, coroutine: Coroutine[Any, Any, None]) -> None:
        self._idle.clear()
        self._tasks[key] = self._loop.create_task(coroutine, context=self._context.copy())
        self._tasks[key].add_done_callback(lambda _: self._forget(key))

    def _cancel(self, key: object) -> None:
        """Once only, since a second time would cut the task's clean-up short."""
        if key in self._tasks and key not in self._cancelled:
            self._cancelled.add(key)
            self._tasks[key].cancel()

    def _forget(self, key: object) -> None:
        del self._tasks[key]
        self._cancelled.discard(key)
        if not self._tasks:
            self._idle.set()


class _Reader(Intake[Item]):
    """One task reads all the items, as a generator with a timeout or a task group inside it needs.

    It reads none ahead, since the source may overwrite an item as soon as it is asked for the next.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, source: AsyncIterable[Item]) -> None:
        super().__init__(source)
        self._loop = loop
        self._wanted: asyncio.Queue[_Reply[None]] = asyncio.Queue()

    async def serve(self) -> None:
        items = self._items
        try:
            while not _task().cancelling():  # a source may swallow its cancellation
                await (await self._wanted.get()).answer(self._read_async)
        finally:
            if isinstance(items, AsyncGenerator):
                await items.aclose()

    async def _read(self) -> None:
        reply = _Reply[None]()
        _soon(self._loop, partial(self._wanted.put_nowait, reply))
        await reply.received()


class _Reply(Generic[Result]):
    """What an asyncio task owes to a trio task. Unlike a future, it keeps no error in a cycle."""

    def __init__(self) -> None:
        self._token, self._answered = trio.lowlevel.current_trio_token(), trio.Event()
        self._value: Result | None = None
        self.error: Exception | None = None

    async def answer(self, function: Callable[[], Awaitable[Result]]) -> None:
        """From asyncio."""
        try:
            self._send(await function(), None)
        except Exception as error:
            self._send(None, error)
        except BaseException as error:
            self._send(None, _ended_by(error))
            raise

    async def received(self) -> Result:
        """From trio."""
        try:
            await self._answered.wait()
            if self.error is not None:
                raise take_error(self)
            return cast("Result", self._value)
        finally:
            self.error = None
            self._answered.set()  # so a later answer is dropped

    def _send(self, value: Result | None, error: Exception | None) -> None:
        def arrive() -> None:
            if not self._answered.is_set():
                self._value, self.error = value, error
                self._answered.set()

        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(arrive)


def _ended_by(error: BaseException) -> RuntimeError:
    failure = RuntimeError(f"the stream's asyncio task was ended by {error!r}")
    failure.__cause__ = error
    return failure
