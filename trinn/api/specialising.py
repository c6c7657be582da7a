"""Runs the models that cannot be compiled whole at load, by compiling more as requests tell more."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from functools import partial

from trinn.actors.loops import LoopRunner
from trinn.actors.request import Ticket
from trinn.actors.stages import Runs
from trinn.actors.system import ActorSystem
from trinn.api.variants import Compiled, MakeGraph, Variants
from trinn.compiler.program import LoopSignature
from trinn.compiler.remainder import Remainder
from trinn.errors import MemoryLimitError
from trinn.graph import ops
from trinn.graph.ir import Graph, Node
from trinn.graph.types import Array


@dataclass
class Specialised:
    """A runner for a remainder, which uses the variant that suits each request."""

    remainder: Remainder
    variants: Variants

    def variant_for(self, inputs: Sequence[Array]) -> AbstractAsyncContextManager[Runs]:
        def recipe() -> MakeGraph:
            return partial(self.remainder.specialised, self.remainder.types_for(inputs))

        return self.variants.using(self.remainder.key(inputs), recipe)

    async def run(self, inputs: Sequence[Array], ticket: Ticket) -> list[Array]:
        async with self.variant_for(inputs) as runner:
            return await runner.run(inputs, ticket)


@dataclass(frozen=True)
class Overridden:
    """A runner with the defaults `names` as further inputs. Each set of them is imported anew."""

    reimport: Callable[[Sequence[str]], Graph]
    variants: Variants
    names: tuple[str, ...] = ()

    async def run(self, inputs: Sequence[Array], ticket: Ticket) -> list[Array]:
        async with self.variants.using(self.names, lambda: partial(self.reimport, self.names)) as runner:
            return await runner.run(inputs, ticket)


class SpecialisedLoop(LoopRunner):
    """A loop whose body is specialised for each turn, so that even a rank may change from one to the next."""

    def __init__(self, system: ActorSystem, node: Node, variants: Variants) -> None:
        assert isinstance(node.op, ops.Loop)
        super().__init__(system, LoopSignature.of(node), Specialised(Remainder(node.op.body), variants))
        self.input_count = len(node.inputs)


@dataclass
class Staged:
    """A runner for the pieces of a `Cut`. `head` is None where it has nothing to compute."""

    operator: str
    head: Runs | None
    loop: SpecialisedLoop | None
    taken: Sequence[int]
    remainder: Specialised

    async def run(self, inputs: Sequence[Array], ticket: Ticket) -> list[Array]:
        """Go from cut to cut in a loop, since there may be more than Python can recurse through."""
        runner: Runs = self
        async with AsyncExitStack() as variants:
            while isinstance(runner, Staged):
                inputs = await runner._up_to_the_cut(inputs, ticket)
                runner = await variants.enter_async_context(runner.remainder.variant_for(inputs))
            return await runner.run(inputs, ticket)

    async def _up_to_the_cut(self, inputs: Sequence[Array], ticket: Ticket) -> list[Array]:
        heads = [] if self.head is None else await self.head.run(inputs, ticket)
        looped = [] if self.loop is None else await self.loop.run(heads[: self.loop.input_count], ticket)
        known = [*inputs, *heads, *looped]
        return [known[position] for position in self.taken]


@dataclass
class Frugal:
    """A runner that, when memory runs out, unloads the idle variants of `compiled` and tries again."""

    runner: Runs
    compiled: Compiled

    async def run(self, inputs: Sequence[Array], ticket: Ticket) -> list[Array]:
        with ticket.interruptible():
            try:
                return await self.runner.run(inputs, ticket)
            except MemoryLimitError:
                if not await self.compiled.free_idle():
                    raise
            return await self.runner.run(inputs, ticket)
