"""The two ways to advance a sequence: in shared steps over a paged cache, or in requests of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Protocol

import numpy as np
import trio

from trinn.actors.generation.scheduler import Scheduler
from trinn.actors.generation.sequence import Counts, Sequence
from trinn.actors.generation.steps import choose, sampled_rows
from trinn.actors.raising import take_error
from trinn.actors.system import ActorSystem
from trinn.api.model import Model
from trinn.api.stateful import Stateful
from trinn.api.statistics import GeneratorStatistics
from trinn.compiler.decoders import ports
from trinn.compiler.decoders.choosing import CHOICES, SAMPLED
from trinn.graph.types import Array


class Engine(Protocol):
    def join(self, sequence: Sequence, encoded: Mapping[str, Array]) -> None:
        """`leave` must follow. `encoded` has the decoder's inputs that come from an encoder."""

    async def advance(self, sequence: Sequence) -> None:
        """Wait for news of a sequence. Cancelling this loses nothing.

        If another task has made it leave, there is no news, and the wait ends only by being cancelled.
        """

    def leave(self, sequence: Sequence) -> None: ...

    def statistics(self) -> GeneratorStatistics: ...


class Paged:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def join(self, sequence: Sequence, encoded: Mapping[str, Array]) -> None:
        self._scheduler.join(sequence)

    async def advance(self, sequence: Sequence) -> None:
        await sequence.changed.park()

    def leave(self, sequence: Sequence) -> None:
        self._scheduler.leave(sequence)

    def statistics(self) -> GeneratorStatistics:
        sequences, pages = self._scheduler.sequences, self._scheduler.pages
        running = sum(bool(sequence.pages) for sequence in sequences)
        used, cached = len(pages.users), len(pages.cached)
        return _statistics(self._scheduler.counts, running, len(sequences) - running, used, cached)


@dataclass
class _Progress:
    """What a sequence gives the decoder at every step, and the handle that keeps its cache."""

    fixed: dict[str, Array]
    handle: Stateful | None = None
    step: trio.CancelScope | None = None
    """The scope of the step that is under way."""
    error: Exception | None = None
    """The last step's error, until the reader takes it."""


@dataclass
class Unpaged:
    """`first` takes the prompt and the `empty` cache, and `later` each further token. They may be one model.

    A step starts only when its token is asked for. It has a task of its own, to outlast a cancelled wait.
    """

    system: ActorSystem
    first: Model
    later: Model
    empty: Mapping[str, Array]
    _progress: dict[Sequence, _Progress] = field(default_factory=dict)
    _counts: Counts = field(default_factory=Counts)

    def join(self, sequence: Sequence, encoded: Mapping[str, Array]) -> None:
        self._progress[sequence] = _Progress(dict(encoded))

    async def advance(self, sequence: Sequence) -> None:
        progress = self._progress.get(sequence)
        if progress and progress.error:
            raise take_error(progress)
        if progress and not progress.step:
            progress.step = trio.CancelScope()
            self.system.spawn(partial(self._step, sequence, progress, progress.step), "step of a sequence")
        await sequence.changed.park()

    def leave(self, sequence: Sequence) -> None:
        if progress := self._progress.pop(sequence, None):
            progress.error = None  # see `take_error`
            if progress.step:
                progress.step.cancel()
            if progress.handle:
                progress.handle._lifetime.close()

    def statistics(self) -> GeneratorStatistics:
        return _statistics(self._counts, len(self._progress), 0, 0, 0)

    @trio.lowlevel.enable_ki_protection
    async def _step(self, sequence: Sequence, progress: _Progress, scope: trio.CancelScope) -> None:
        try:
            with scope:
                await self._add_token(sequence, progress)
        except Exception as error:
            progress.error = None if scope.cancel_called else error
        progress.step = None
        sequence.changed.unpark_all()

    async def _add_token(self, sequence: Sequence, progress: _Progress) -> None:
        decoder, new = progress.handle or self.first, sequence.tokens[sequence.computed :]
        dtypes = {info.name: info.dtype for info in decoder.inputs}
        known = {**self.empty, **progress.fixed, SAMPLED: sampled_rows([sequence])}
        known |= dict.fromkeys(ports.TOKENS, np.array([new]))
        known |= ports.describing(
            {info.name: info.shape for info in decoder.inputs}, sequence.computed, len(new)
        )
        feeds = {name: known[name].astype(dtypes[name], copy=False) for name in dtypes.keys() & known.keys()}
        outputs = await decoder.run(feeds, priority=sequence.ticket.priority)
        if self.empty:
            progress.handle = progress.handle or self._handle(progress, outputs)
            sequence.computed += len(new)
        self._counts.batch_sizes[1] += 1
        self._counts.computed += len(new)
        sequence.add(*await choose([sequence], *(outputs[name] for name in CHOICES)))
        if sequence.has_outgrown_short_context and progress.handle:
            progress.handle._lifetime.close()
            progress.handle, sequence.computed = None, 0

    def _handle(self, progress: _Progress, outputs: Mapping[str, Array]) -> Stateful:
        """Go on from the prompt's cache. That of cross-attention never changes again."""
        presents = {info.name: ports.present_of(info.name) for info in self.later.inputs}
        cache = {name: outputs[present] for name, present in presents.items() if present in outputs}
        progress.fixed |= {name: cache.pop(name) for name in list(cache) if ports.is_cross_attention(name)}
        return self.later.stateful({name: presents[name] for name in cache}, initial=cache)


def _statistics(counts: Counts, running: int, waiting: int, used: int, cached: int) -> GeneratorStatistics:
    return GeneratorStatistics(
        sequences_running=running,
        sequences_waiting=waiting,
        batch_sizes=MappingProxyType(dict(sorted(counts.batch_sizes.items()))),
        pages_used=used,
        pages_cached=cached,
        tokens_computed=counts.computed,
        tokens_reused=counts.reused,
        preemptions=counts.preemptions,
    )
