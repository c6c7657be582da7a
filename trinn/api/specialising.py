"""Runs the models that cannot be compiled whole at load, by compiling more as requests tell more."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from trinn.actors.leases import DeviceTensor
from trinn.actors.loops import LoopRunner
from trinn.actors.request import Ticket
from trinn.actors.stages import Data, Link, Runner, download, drop_all
from trinn.actors.system import ActorSystem
from trinn.api.variants import Compiled, MakeGraph, Variants
from trinn.backends.interface import Backend
from trinn.compiler.program import LoopSignature
from trinn.compiler.remainder import Remainder
from trinn.errors import MemoryLimitError
from trinn.graph import ops
from trinn.graph.ir import Graph, Node
from trinn.graph.types import Array


@dataclass
class _Varying(Runner):
    """A runner whose placement only a request tells. It takes any tensor, and downloads it if need be."""

    system: ActorSystem

    def accepts(self, position: int, memory: Backend) -> bool:
        return True

    def keeps(self, links: Collection[Link]) -> list[int]:
        """Under a limit it keeps nothing, since a request would hold tensors while it waits at a cut."""
        return list({origin for _, origin in links}) if self.system.manager.ledger.limit == math.inf else []

    async def _hand_to(
        self, runner: Runner, inputs: Sequence[Data], ticket: Ticket, keep: Collection[int]
    ) -> list[Data]:
        return await runner.run(await self._downloaded(inputs, ticket, runner.accepts), ticket, keep)

    async def _downloaded(
        self, inputs: Sequence[Data], ticket: Ticket, may_stay: Callable[[int, Backend], bool]
    ) -> list[Any]:
        return [
            await download(self.system, data, ticket)
            if isinstance(data, DeviceTensor) and not may_stay(position, data.memory)
            else data
            for position, data in enumerate(inputs)
        ]


@dataclass
class Specialised(_Varying):
    """A runner for a remainder, which uses the variant that suits each request."""

    remainder: Remainder
    variants: Variants

    async def readable(self, inputs: Sequence[Data], ticket: Ticket) -> list[Any]:
        """Give the inputs, with those on the host whose contents choose the variant."""
        return await self._downloaded(inputs, ticket, lambda position, _: not self.remainder.reads(position))

    def variant_for(self, inputs: Sequence[Array]) -> AbstractAsyncContextManager[Runner]:
        def recipe() -> MakeGraph:
            return partial(self.remainder.specialised, self.remainder.types_for(inputs))

        return self.variants.using(self.remainder.key(inputs), recipe)

    async def run(self, inputs: Sequence[Data], ticket: Ticket, keep: Collection[int] = ()) -> list[Any]:
        async with self.variant_for(inputs := await self.readable(inputs, ticket)) as runner:
            return await self._hand_to(runner, inputs, ticket, keep)


@dataclass
class Overridden(_Varying):
    """A runner with the defaults `names` as further inputs. Each set of them is imported anew."""

    reimport: Callable[[Sequence[str]], Graph]
    variants: Variants
    names: tuple[str, ...] = ()

    async def run(self, inputs: Sequence[Data], ticket: Ticket, keep: Collection[int] = ()) -> list[Any]:
        async with self.variants.using(self.names, lambda: partial(self.reimport, self.names)) as runner:
            return await self._hand_to(runner, inputs, ticket, keep)


class SpecialisedLoop(LoopRunner):
    """A loop whose body is specialised for each iteration, so that even a rank may change between them."""

    def __init__(self, system: ActorSystem, node: Node, variants: Variants) -> None:
        assert isinstance(node.op, ops.Loop)
        body = Specialised(system, Remainder(node.op.body), variants)
        super().__init__(system, LoopSignature.of(node), body)
        self.input_count = len(node.inputs)


@dataclass
class Staged(_Varying):
    """A runner for the pieces of a `Cut`. `head` is None where it has nothing to compute."""

    operator: str
    head: Runner | None
    loop: SpecialisedLoop | None
    taken: Sequence[int]
    passed: Mapping[int, int]
    remainder: Specialised

    async def run(self, inputs: Sequence[Data], ticket: Ticket, keep: Collection[int] = ()) -> list[Any]:
        """Go from cut to cut in a loop, since there may be more than Python can recurse through."""
        runner: Runner = self
        async with AsyncExitStack() as held:
            while isinstance(runner, Staged):
                inputs = await runner._up_to_the_cut(inputs, ticket, keep, held)
                runner = await held.enter_async_context(runner.remainder.variant_for(inputs))
            return await self._hand_to(runner, inputs, ticket, keep)

    async def _up_to_the_cut(
        self, inputs: Sequence[Data], ticket: Ticket, keep: Collection[int], held: AsyncExitStack
    ) -> list[Any]:
        kept = {self.passed[output] for output in keep if output in self.passed}
        heads = [] if self.head is None else await self._hand_to(self.head, inputs, ticket, kept)
        held.callback(drop_all, [heads[position] for position in kept])
        looped = [] if self.loop is None else await self.loop.run(heads[: self.loop.input_count], ticket)
        known = [*inputs, *heads, *looped]
        return await self.remainder.readable([known[position] for position in self.taken], ticket)


@dataclass
class Frugal(Runner):
    """A runner that, when memory runs out, unloads the idle variants of `compiled` and tries again."""

    runner: Runner
    compiled: Compiled

    def keeps(self, links: Collection[Link]) -> list[int]:
        return self.runner.keeps(links)

    async def run(self, inputs: Sequence[Data], ticket: Ticket, keep: Collection[int] = ()) -> list[Any]:
        with ticket.interruptible():
            try:
                return await self.runner.run(inputs, ticket, keep)
            except MemoryLimitError:
                if not await self.compiled.free_idle():
                    raise
            return await self.runner.run(inputs, ticket, keep)
