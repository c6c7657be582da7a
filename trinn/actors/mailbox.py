"""How a task sleeps until another has something for it."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Generic, TypeVar

import trio
from trio.lowlevel import Abort, current_task, reschedule, wait_task_rescheduled

Message = TypeVar("Message")


class Waiter:
    """A place where one task at a time sleeps. Unlike a `trio.Event`, it costs nothing to make or to reuse.

    A wake that finds no one asleep is lost, so wait in a loop that checks what is awaited. Wait only in
    code that is protected from Ctrl-C, which could otherwise leave a task listed that never fell asleep.
    """

    _task: trio.lowlevel.Task | None = None

    def wait(self) -> Awaitable[None]:
        self._task = current_task()
        return wait_task_rescheduled(self._abort)

    @trio.lowlevel.enable_ki_protection
    def wake(self) -> None:
        if (task := self._task) is not None:
            self._task = None
            reschedule(task)

    def _abort(self, _: object) -> Abort:
        self._task = None
        return Abort.SUCCEEDED


class Mailbox(Waiter, Generic[Message]):
    """An unbounded inbox. Admission bounds the requests in flight, and so what can pile up here."""

    def __init__(self) -> None:
        self._messages: list[Message] = []

    def send(self, message: Message) -> None:
        self._messages.append(message)
        self.wake()

    async def receive(self) -> list[Message]:
        """Receive all the messages that have arrived, so that a burst costs one trip through trio.

        Handle them in a function of their own: a loop's variable would keep a request's arena alive.
        """
        await (trio.lowlevel.checkpoint() if self._messages else self.wait())
        messages, self._messages = self._messages, []
        return messages
