"""One request's passage through a plan, and the messages that carry it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import trio

from trinn.actors.frames import Frame, Recording
from trinn.backends.interface import Token
from trinn.backends.tensor import Tensor
from trinn.compiler.plan import Operation
from trinn.errors import Error, KernelError, MemoryLimitError, restated
from trinn.graph.ir import Node


@dataclass(frozen=True, slots=True)
class Firing:
    """An operation that is ready to run for a request, as a scheduling policy sees it."""

    model: str
    """The model's name."""

    request: int
    """A number that rises with each call of `run`, across all models."""

    priority: int

    operation: str
    """The name of the operation's first source operator."""

    critical_path: float
    """Estimated seconds from this operation's start to the model's outputs, along the longest way."""


Policy = Callable[[Firing], Any]


class Ticket(NamedTuple):
    """A call's place in the order. trio shuffles ready tasks, so order comes from numbers."""

    number: int
    priority: int


class Holds:
    """Counts who uses an arena: the caller, each launched task, and any thread that binds.

    Cancelling is not completing, so the arena goes back only when the last of them lets go.
    """

    def __init__(self, release: Callable[[], None]) -> None:
        self._releases = [release]
        self._count = 1

    def when_released(self, callback: Callable[[], None]) -> None:
        if self._count:
            self._releases.append(callback)
        else:
            callback()

    def take(self) -> None:
        self._count += 1

    def drop(self) -> None:
        self._count -= 1
        if not self._count:
            releases, self._releases = self._releases, []
            for release in releases:
                release()


@dataclass(eq=False)
class Detour:
    """Has a request's state skip the host: some uploads read `sources`, and some downloads write `targets`.

    `inputs` and `outputs` are the positions that the host then leaves alone.
    """

    sources: dict[Node, Tensor] = field(default_factory=dict)
    targets: dict[Node, Tensor] = field(default_factory=dict)
    inputs: set[int] = field(default_factory=set)
    outputs: set[int] = field(default_factory=set)
    holds: Holds | None = None

    def when_released(self, callback: Callable[[], None]) -> None:
        """Call it once no device uses those tensors."""
        if self.holds is None:
            callback()
        else:
            self.holds.when_released(callback)

    async def released(self) -> None:
        event = trio.Event()
        self.when_released(event.set)
        if not event.is_set():
            await event.wait()


@dataclass(eq=False, slots=True)
class Request:
    """It has `unfinished` operations, and `is_over` when none is left, or one fails, or its caller leaves."""

    model: str
    ticket: Ticket
    frame: Frame
    holds: Holds
    unfinished: int
    detour: Detour | None = None
    is_over: bool = False
    error: Exception | None = None
    _ended: trio.Event = field(default_factory=trio.Event)

    async def outcome(self) -> None:
        """Wait until it is over, and raise its error if it has one. Cancelling this ends it."""
        try:
            await self._ended.wait()
        finally:
            self.is_over = True
        if self.error is not None:
            raise self.error

    def finish_operation(self) -> None:
        self.unfinished -= 1
        if not self.unfinished:
            self.is_over = True
            self._ended.set()

    def fail(self, error: Exception) -> None:
        if not self.is_over:
            self.error, self.is_over = error, True
            self._ended.set()


class Delivery(NamedTuple):
    """Tensors for an op actor. With a `token` they are still being computed, on that actor's own device."""

    request: Request
    tensors: Mapping[int, Tensor]
    """By their numbers in the request's frame."""

    token: Token | None = None


@dataclass(eq=False, slots=True)
class Submission:
    """A task for a device actor, and what to do once it is launched and once it has ended or is dropped."""

    request: Request
    operation: Operation
    recording: Recording
    model: object
    """The same object for all of one model's submissions: names may repeat."""

    after: list[Token]
    awaited: bool
    """Whether something on the host waits for its end."""

    on_launch: Callable[[Submission, Token], None] | None = None
    on_end: tuple[Callable[[Submission], None], ...] = ()

    fired: float | None = None
    launched: float = 0.0
    """Set only under tracing."""

    @property
    def firing(self) -> Firing:
        request, operation = self.request, self.operation
        return Firing(request.model, *request.ticket, operation.name, operation.critical_path)


def blame(error: Exception, culprit: Node | str) -> Error:
    """`error` as one of trinn's, naming the node or device that it came from."""
    if isinstance(error, Error):
        return restated(error, culprit)
    kind = MemoryLimitError if isinstance(error, MemoryError) else KernelError
    blamed = kind(f"{culprit}: {type(error).__name__}: {error}")
    blamed.__cause__ = error
    return blamed


def failure(token: Token, recording: Recording, device: str) -> Error:
    assert token.error is not None
    return blame(token.error, device if token.failed_step is None else recording.nodes[token.failed_step])
