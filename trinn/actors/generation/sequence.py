"""One caller's tokens."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import trio

from trinn.actors.generation.sampling import Sampler
from trinn.actors.request import Ticket
from trinn.errors import KernelError
from trinn.graph.types import Array

FinishReason: TypeAlias = Literal["stop", "length"]


class Choice(NamedTuple):
    token: int
    logprob: float


@dataclass(eq=False)
class Sequence:
    """A prompt, which grows until it has `limit` tokens or one of the `ends` is chosen.

    Once it is longer than a `short_context` that is not 0, LongRoPE rotates all its positions in another way.
    """

    tokens: list[int]
    limit: int
    ends: Container[int]
    sampler: Sampler
    ticket: Ticket
    short_context: int = 0

    generated: int = 0
    unread: deque[Choice] = field(default_factory=deque)
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    changed: trio.lowlevel.ParkingLot = field(default_factory=trio.lowlevel.ParkingLot)

    computed: int = 0
    """How many of the `tokens` are in the cache."""

    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    """For each full page, a hash of all the tokens up to its end."""

    def __lt__(self, other: Sequence) -> bool:
        return self.ticket < other.ticket

    @property
    def is_over(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def offset(self) -> int:
        """The row of the table of angles at which the sequence's positions begin."""
        return self.short_context if len(self.tokens) > self.short_context else 0

    @property
    def has_outgrown_short_context(self) -> bool:
        """Whether the last token took the sequence beyond the short context, so that its cache is stale."""
        return 0 < self.short_context == len(self.tokens) - 1

    def sample(self, logprobs: Array) -> Choice:
        token = self.sampler.choose(logprobs, is_first=not self.generated)
        return Choice(token, float(logprobs[token]))

    def add(self, choice: Choice) -> None:
        """Take a token. Whoever chose it then wakes those that are parked in `changed`."""
        if math.isnan(choice.logprob):
            self.error = KernelError(f"the logits after {len(self.tokens)} tokens are NaN or infinite")
        elif choice.token in self.ends:
            self.finish_reason = "stop"
        else:
            self.tokens.append(choice.token)
            self.unread.append(choice)
            self.generated += 1
            self.finish_reason = "length" if len(self.tokens) >= self.limit else None

    def fail(self, error: Exception) -> None:
        self.error = error
        self.changed.unpark_all()


@dataclass
class Counts:
    """What a generator has done so far. `batch_sizes` counts the steps by their number of sequences."""

    batch_sizes: Counter[int] = field(default_factory=Counter)
    computed: int = 0
    reused: int = 0
    preemptions: int = 0
