"""A loaded decoder."""

from __future__ import annotations

import math
import operator
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import trio

from trinn.actors.generation import sequence
from trinn.actors.generation.sampling import Sampler
from trinn.actors.generation.scheduler import MOST_SEQUENCES
from trinn.actors.request import Ticket
from trinn.api.explanation import Explanation
from trinn.api.generation.prompts import Prompt, Reader
from trinn.api.generation.spelling import Speller
from trinn.api.generation.tokens import Tokens
from trinn.api.model import Model
from trinn.api.options import require_at_least
from trinn.api.process import Unpicklable, when_dropped
from trinn.api.scopes import Lifetime
from trinn.api.signature import Inputs
from trinn.api.statistics import GeneratorStatistics
from trinn.errors import InputError, OverloadedError, restated

if TYPE_CHECKING:
    from trinn.api.generation.engines import Engine


class Generator(Unpicklable, trio.abc.AsyncResource):
    """Made by `Runtime.load_generator`. Any number of tasks may use it at once.

    It is unloaded by `aclose`, or once nothing refers to it.
    """

    def __init__(
        self,
        *,
        explanation: Explanation,
        engine: Engine,
        reader: Reader,
        greedy: Sampler,
        ends: frozenset[int],
        short_context: int,
        max_waiting: int | None,
        numbers: Iterator[int],
        lifetime: Lifetime,
        models: Sequence[Model],
    ) -> None:
        self._explanation, self._engine, self._reader = explanation, engine, reader
        self._greedy, self._ends, self._max_waiting, self._numbers = greedy, ends, max_waiting, numbers
        self._lifetime, self._models, self._short_context = lifetime, models, short_context
        self._starting = 0
        """How many callers wait for the tokenizer or the encoder, before they join the engine."""
        when_dropped(self, lifetime.close)

    def __repr__(self) -> str:
        return f"<trinn.Generator {self._explanation.name!r}{', closed' * self._lifetime.closed}>"

    @property
    def context(self) -> int:
        """The most tokens that a sequence can have, its prompt included."""
        return self._reader.context

    def explain(self) -> Explanation:
        """The plan of a step, as `Model.explain` gives it. Its `cache` says that it is paged, or why not."""
        return self._explanation

    def statistics(self) -> GeneratorStatistics:
        """A frozen record of the sequences, steps and pages so far."""
        joined = self._engine.statistics()
        return replace(joined, sequences_waiting=joined.sequences_waiting + self._starting)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        priority: int = 0,
        inputs: Inputs | None = None,
    ) -> AbstractAsyncContextManager[Tokens]:
        """A context manager that gives an async iterator of tokens. Leaving the block cancels the rest.

        `prompt` is text, chat messages or token ids. The stream ends at an end token, which is not given
        unless `ignore_eos`; at one of the `stop` strings; after `max_tokens`; or when the context is full.
        A `temperature` of 0 is greedy. Any other samples, from the `top_k` tokens and then the `top_p` share.
        A higher `priority` goes first. `inputs` feed the encoder of an encoder-decoder.
        """
        self._lifetime.check()
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, got {temperature}")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
        stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(each, str) and each for each in stops):
            raise ValueError(f"stop strings must be text that is not empty, got {stop!r}")
        sampler = replace(
            self._greedy,
            temperature=temperature,
            top_k=None if top_k is None else require_at_least("top_k", top_k, 1),
            top_p=None if top_p == 1 else top_p,
            random=np.random.default_rng(None if seed is None else operator.index(seed) % (1 << 128)),
        )
        most = self.context if max_tokens is None else require_at_least("max_tokens", max_tokens, 1)
        ends = frozenset() if ignore_eos else self._ends
        return _Generating(partial(self._start, prompt, inputs, most, ends, sampler, stops, priority))

    async def aclose(self) -> None:
        """Unload. Streams in progress raise `ClosedError`. If this is cancelled, unloading still goes on."""
        self._lifetime.close()
        for model in self._models:
            await model.aclose()

    @trio.lowlevel.enable_ki_protection
    async def _start(
        self,
        prompt: Prompt,
        inputs: Inputs | None,
        most: int,
        ends: frozenset[int],
        sampler: Sampler,
        stops: Sequence[str],
        priority: int,
    ) -> Tokens:
        name, ticket = self._explanation.name, Ticket(next(self._numbers), operator.index(priority))
        with self._lifetime.call():
            await trio.lowlevel.checkpoint()
            self._refuse_overload()
            self._starting += 1
            try:
                if stops:
                    self._reader.tokenizer()
                start = await self._reader.read(prompt, inputs, priority)
            except InputError as error:
                raise restated(error, name) from error.__cause__
            finally:
                self._starting -= 1
        limit = min(len(start.ids) + most, self.context)
        own = sequence.Sequence(list(start.ids), limit, ends, sampler, ticket, self._short_context)
        speller = Speller(self._reader.decode, start.continued, stops)
        lifetime = Lifetime(f"{name}: the stream of tokens", inside=self._lifetime)
        lifetime.keeps_alive = self
        self._engine.join(own, start.encoded)
        return Tokens(name, self._engine, own, speller, lifetime)

    def _refuse_overload(self) -> None:
        if self._max_waiting is None:
            return
        now = self.statistics()
        if now.sequences_running + now.sequences_waiting >= MOST_SEQUENCES + self._max_waiting:
            raise OverloadedError(
                f"{self._explanation.name}: {MOST_SEQUENCES} sequences are under way, and "
                f"max_waiting={self._max_waiting} more are waiting"
            )


class _Generating:
    def __init__(self, start: Callable[[], Awaitable[Tokens]]) -> None:
        self._start = start
        self._entered: list[Tokens] = []

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> Tokens:
        self._entered.append(await self._start())
        return self._entered[-1]

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *exception: object) -> None:
        self._entered.pop()._close()
