"""A trio loop in a thread of its own, which any other thread can call into.

Ctrl-C can land between any two bytecodes of a caller, so a caller never holds a lock that the loop needs.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, suppress
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import trio

from trinn.api.process import Process, green_library, require_native_threads
from trinn.errors import ClosedError

if TYPE_CHECKING:
    from trinn.backends.cpu.baton import Baton

Result = TypeVar("Result")

LINGER_SECONDS = 1e-3
"""How long an idle loop waits for a caller's next call alone, before it goes back to waiting for anything."""


class LoopCall(Generic[Result]):
    """One call of a trio function. `on_end` is called once, in any thread, when `result` is ready.

    If it `recurs`, its caller is likely to make another as soon as it has the result.
    """

    def __init__(
        self, function: Callable[[], Awaitable[Result]], on_end: Callable[[], object], *, recurs: bool = False
    ) -> None:
        self.recurs = recurs
        self.begun = self.ended = self.succeeded = self.cancelled = False
        self.stopped = False
        """Whether it ended before its function could return or raise."""
        self._function, self._on_end = function, on_end
        self._scope: trio.CancelScope | None = None
        self._value: Result | None = None
        self._error: BaseException | None = None

    def result(self) -> Result:
        error, self._error = self._error, None
        if error is None:
            return cast("Result", self._value)
        try:
            raise error
        finally:
            del error  # its traceback holds this frame

    async def _run(self, scope: trio.CancelScope, closed: Callable[[], ClosedError]) -> None:
        """Run the function inside `scope`, which its task has entered."""
        self.begun, self._scope = True, scope
        if self.cancelled:
            return self._stop(closed())
        try:
            self._value = await self._function()
        except trio.Cancelled:
            self._stop(closed())
            raise
        except BaseExceptionGroup as group:  # a nursery may wrap the cancellation
            others = group.split(trio.Cancelled)[1]
            return self._stop(closed()) if others is None else self._end(others)
        except BaseException as error:
            return self._end(error)
        return self._end(None)

    def _interrupt(self) -> None:
        if self._scope is not None and not self.ended:
            self._scope.cancel()

    def _stop(self, error: ClosedError) -> None:
        self.stopped = True
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        self._error, self.succeeded, self.ended = error, error is None, True
        self._on_end()


class Portal:
    """Calls begin in the order of their submission. Once it is closed, they raise `ClosedError`."""

    nursery: trio.Nursery
    baton: Baton | None = None
    """What spares calls that recur the waking of either thread, where it can be had."""

    def __init__(self, description: str) -> None:
        require_native_threads()
        self._description, self.process = description, Process.current
        self._recurring: SimpleQueue[LoopCall[Any] | None] = SimpleQueue()
        """Calls that recur, where a lingering loop finds them. None says that another call has come."""
        self._calls: deque[LoopCall[Any]] = deque()
        """Those that have a task on its way."""
        self._is_lingering = False
        started: SimpleQueue[trio.lowlevel.TrioToken | Exception] = SimpleQueue()
        self._is_wanted = SimpleQueue[bool]()
        self._thread = threading.Thread(target=self._main, args=[started], name="trinn loop", daemon=True)
        token = None
        try:
            self._thread.start()
            token = started.get()
        finally:  # after a Ctrl-C, nobody would ever end the loop
            self._is_wanted.put(token is not None)
        if isinstance(token, Exception):
            raise token
        self._token = token

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def is_reachable(self) -> bool:
        """The loop is gone in a forked child or a finalising interpreter, and stalls on green threads."""
        return not (self.process.is_parent or sys.is_finalizing() or green_library())

    def check(self) -> None:
        """Raise, if a call would never be answered."""
        if not self.is_reachable:
            self.process.check(self._description)
            require_native_threads()
            raise self._closed()

    def submit(self, call: LoopCall[Any]) -> None:
        self._recurring.put(call if call.recurs else None)
        if call.recurs and self._is_lingering:
            if self.baton is not None:
                self.baton.await_answer()
            return
        plain = [] if call.recurs else [call]  # these keep their place among trio's other callbacks
        try:
            self._token.run_sync_soon(self._begin, *plain)
        except trio.RunFinishedError:
            for each in (*plain, *self._take_recurring()):
                each._stop(self._closed())

    def start(self, function: Callable[[], Awaitable[None]]) -> None:
        """Submit a call that no one waits for. This never blocks, so a finaliser may use it."""
        if self.is_reachable:
            self.submit(LoopCall(function, lambda: None))

    def cancel(self, call: LoopCall[Any]) -> None:
        """If the call has not `begun` when this returns, its function is never called."""
        call.cancelled = True
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(call._interrupt)

    def run_sync(self, function: Callable[[], Result]) -> Result:
        """Call a quick function between the steps of the loop's tasks, or right here once they are gone."""
        if self.is_current:
            return function()
        self.check()

        async def on_the_loop() -> Result:
            return function()

        ended: SimpleQueue[None] = SimpleQueue()
        self.submit(call := LoopCall(on_the_loop, lambda: ended.put(None)))
        ended.get()
        if not call.stopped:
            return call.result()
        self.join()
        return function()

    def join(self) -> None:
        """Wait for the thread to end. At exit it may never, since the caller's functions are abandoned."""
        if self.is_reachable and not self.is_current and not self.process.is_exiting:
            self._thread.join()

    def _main(self, started: SimpleQueue[trio.lowlevel.TrioToken | Exception]) -> None:
        async def serve() -> None:
            async with trio.open_nursery() as self.nursery:
                started.put(trio.lowlevel.current_trio_token())
                if self._is_wanted.get():
                    await trio.sleep_forever()

        try:
            trio.run(serve)
        except OSError as error:  # the loop cannot start, for want of file descriptors
            started.put(error)

    def _take_recurring(self) -> Iterator[LoopCall[Any]]:
        with suppress(Empty):
            while True:
                if call := self._recurring.get_nowait():
                    yield call

    def _begin(self, *plain: LoopCall[Any]) -> None:
        for call in (*plain, *self._take_recurring()):
            if self.nursery.cancel_scope.cancel_called:
                call._stop(self._closed())
            else:
                self._calls.append(call)
                self.nursery.start_soon(self._run_oldest)

    async def _run_oldest(self) -> None:
        """trio shuffles new tasks, so none is tied to a call before it runs."""
        call: LoopCall[Any] | None = self._calls.popleft()
        with trio.CancelScope() as scope:
            while call is not None:
                await call._run(scope, self._closed)
                lingers = call.recurs and call.succeeded and not scope.cancel_called
                del call
                # If the only other task is the one that holds the runtime, no call or stream is held up.
                call = self._linger() if lingers and len(self.nursery.child_tasks) <= 2 else None

    def _linger(self) -> LoopCall[Any] | None:
        """Block the idle loop for a moment, and give the next call if one comes.

        A call that wakes trio costs a socket, a task and two turns of the loop, in each of which the threads
        pass the GIL to and fro. That is as much as a small model's whole request. This costs one wake at
        most.
        """
        self._is_lingering = True
        try:
            if self.baton is not None and self._recurring.empty():
                self.baton.await_call()
            return self._recurring.get(timeout=LINGER_SECONDS)
        except Empty:
            return None
        finally:
            self._is_lingering = False
            if not self._recurring.empty():
                self._begin()

    def _closed(self) -> ClosedError:
        return ClosedError(f"{self._description} is closed")


class Held(Generic[Result]):
    """A trio context manager, kept open by a task from one call to a later one.

    Its user calls `enter` through the portal, then however that went `leave`, and then `finish`.
    Given a description in place of a portal, it has a portal of its own, which closes with it.
    """

    def __init__(self, portal: Portal | str, make: Callable[[], AbstractAsyncContextManager[Result]]) -> None:
        self.portal = Portal(portal) if isinstance(portal, str) else portal
        self._owns_portal = isinstance(portal, str)
        self._make = make
        self._is_open = False
        self._leaving, self._left = trio.Event(), trio.Event()
        self._error: BaseException | None = None

    async def enter(self) -> Result:
        return cast("Result", await self.portal.nursery.start(self._hold))

    async def leave(self) -> None:
        self._leaving.set()
        if self._is_open:
            await self._left.wait()
        if self._owns_portal:
            self.portal.nursery.cancel_scope.cancel()

    def finish(self) -> None:
        """Raise whatever the context manager raised after it was entered."""
        if self._owns_portal:
            self.portal.join()
        error, self._error = self._error, None
        try:
            if error is not None and self.portal.is_reachable:
                raise error
        finally:
            del error  # its traceback holds this frame

    async def _hold(self, task_status: trio.TaskStatus[Result]) -> None:
        try:
            async with self._make() as value:
                self._is_open = True
                task_status.started(value)
                await self._leaving.wait()
        except BaseException as error:
            if isinstance(error, trio.Cancelled) or not self._is_open:
                raise
            self._error = error
        finally:
            self._left.set()
