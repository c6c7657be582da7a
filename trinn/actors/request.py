"""A call's ticket, its passage through one plan, and the messages that actors send about it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import trio

from trinn.actors.frames import Frame, Recording
from trinn.actors.mailbox import Waiter
from trinn.actors.raising import take_error
from trinn.backends.interface import Token
from trinn.backends.tensor import Tensor
from trinn.compiler.plan import Operation
from trinn.errors import ClosedError

if TYPE_CHECKING:
    from trinn.actors.leases import Pin


class Ticket(Waiter):
    """A call's place in the order, and where its task waits for the actors.

    trio shuffles ready tasks, so order comes from numbers. Closing a model cancels the tickets of its calls,
    since a cancel scope round each call would cost as much as two messages.
    """

    _scope: trio.CancelScope | None = None

    def __init__(self, number: int, priority: int) -> None:
        self.number, self.priority, self.is_cancelled = number, priority, False

    def __lt__(self, other: Ticket) -> bool:
        return (-self.priority, self.number) < (-other.priority, other.number)

    def cancel(self) -> None:
        """From now on `wait`, `checkpoint` and `interruptible` raise `ClosedError`."""
        self.is_cancelled = True
        if self._scope is not None:
            self._scope.cancel()
        self.wake()

    def wait(self) -> Awaitable[None]:
        return self.checkpoint() if self.is_cancelled else Waiter.wait(self)

    async def checkpoint(self) -> None:
        # The caller's own cancellation goes first, since it may be what has closed the model.
        await (trio.lowlevel.checkpoint_if_cancelled() if self.is_cancelled else trio.lowlevel.checkpoint())
        if self.is_cancelled:
            raise ClosedError

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Enclose a wait for anything but the ticket, unless it ends by itself as a copy does."""
        outer = self._scope
        with trio.CancelScope() as scope:
            self._scope = outer or scope
            if self.is_cancelled:
                scope.cancel()
            try:
                yield
            finally:
                self._scope = outer
        if scope.cancelled_caught:
            raise ClosedError


@dataclass(eq=False, slots=True)
class Request:
    """A request is over when none of its operations is `unfinished`, or one fails, or its caller leaves."""

    model: str
    ticket: Ticket
    turn: float
    """The request's place among those of its priority: see `TensorManager`."""

    memory: Pin
    """The lease or the pin for the request's memory. Each launched task holds a reference."""

    frame: Frame | None
    unfinished: int
    is_over: bool = False
    error: Exception | None = None

    async def outcome(self, abandon: Callable[[Request], None]) -> None:
        """Wait until the request is over, and raise its error if it has one.

        If it fails or is cancelled this returns at once, and `abandon` is to stop the rest of its work.
        """
        try:
            while not self.is_over:
                await self.ticket.wait()
            if self.error is not None:
                raise take_error(self)
        except BaseException:
            self.is_over, self.error = True, None  # see `take_error`
            if self.unfinished:
                abandon(self)
            raise

    def finish_operation(self) -> None:
        self.unfinished -= 1
        if not self.unfinished:
            self.is_over = True
            self.ticket.wake()

    def fail(self, error: Exception) -> None:
        if not self.is_over:
            self.error, self.is_over = error, True
            self.ticket.wake()


@dataclass(eq=False, slots=True)
class Delivery:
    """Tensors for an op actor to compute on, by their numbers in the plan's layout."""

    request: Request

    results: Mapping[int, Tensor]
    """The sender's results. With a `token` they are still being computed, on the receiver's device."""

    supplied: Mapping[int, Tensor]
    """The inputs, outputs and state, in the arena or in buffers of their own. Actors pass them on."""

    token: Token | None = None


@dataclass(eq=False, slots=True)
class Submission:
    """A task for a device actor, and what to do once it is launched and once it has ended or is dropped."""

    request: Request
    operation: Operation
    recording: Recording
    after: Sequence[Token]

    awaited: bool
    """Whether something on the host waits for the task's end."""

    supplied: Mapping[int, Tensor]
    on_launch: Callable[[Submission, Token], None] | None = None
    on_end: tuple[Callable[[Submission], None], ...] = ()

    key: Any = None
    """The submission's place in the order, which a `Queue` gives it."""

    fired: float = 0.0
    launched: float = 0.0
    """The times of the firing and of the launch, which are taken only under tracing."""
