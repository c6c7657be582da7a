"""What a model has compiled: its networks, and caches of the variants that requests have called for."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import trio

from trinn.actors.network import Network
from trinn.actors.ordering import OneAtATime
from trinn.actors.program_runner import ProgramRunner
from trinn.actors.stages import Runner
from trinn.actors.system import ActorSystem
from trinn.api.options import Options
from trinn.compiler.plan import Plan
from trinn.compiler.program import Program
from trinn.errors import MemoryLimitError
from trinn.graph.ir import Graph

VARIANTS_KEPT = 8
"""How many variants stay for each cut. More stay only while requests are using them."""

MakeGraph: TypeAlias = Callable[[], Graph]
"""A function that makes a graph. It blocks, and so is called in a thread."""


@dataclass(eq=False)
class Compiled:
    """A graph that can be run, with the networks that it has now and the caches in which it gets more."""

    runner: Runner
    networks: list[Network]
    caches: list[Variants] = field(default_factory=list)

    def all_networks(self) -> list[Network]:
        return [network for compiled in self._tree() for network in compiled.networks]

    def stop(self) -> None:
        """End the actors and any compiling, and free the memory once every request has been withdrawn."""
        for variant in self._all_variants():
            variant.scope.cancel()
        for network in self.all_networks():
            network.stop()

    async def stopped(self) -> None:
        for variant in self._all_variants():
            await variant.ready.wait()
        for network in self.all_networks():
            await network.stopped()

    async def free_idle(self) -> bool:
        """Unload the variants that no request is using, and say whether there were any."""
        dropped = [each for compiled in self._tree() for cache in compiled.caches for each in cache.trim(0)]
        for compiled in dropped:
            await compiled.stopped()
        return bool(dropped)

    def _all_variants(self) -> list[_Variant]:
        return [variant for compiled in self._tree() for cache in compiled.caches for variant in cache]

    def _tree(self) -> Iterator[Compiled]:
        """This graph and its variants at any depth. There may be more cuts than Python can recurse."""
        stack = [self]
        while stack:
            yield (compiled := stack.pop())
            variants = [variant for cache in compiled.caches for variant in cache]
            stack += [variant.compiled for variant in reversed(variants) if variant.compiled]


async def start(system: ActorSystem, name: str, program: Program, options: Options) -> Compiled:
    """Start the actors of each of a program's plans, or else of none."""
    executor = None if options.executor == "parallel" else OneAtATime(system.policy)
    networks: dict[Plan, Network] = {}
    try:
        for plan in program.plans():
            networks[plan] = await Network.start(system, name, plan, executor)
    except BaseException:
        for network in networks.values():
            network.stop()
        raise
    return Compiled(ProgramRunner(system, program, networks), list(networks.values()))


@dataclass(eq=False)
class _Variant:
    """A variant. Once `ready`, it is `compiled` or has an `error`, unless it was stopped first."""

    users: int = 0
    compiled: Compiled | None = None
    error: Exception | None = None
    ready: trio.Event = field(default_factory=trio.Event)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class Variants:
    """The compiled variants of one graph by key, the least recently used first.

    Each is compiled by a task of its own. So a request that is cancelled returns at once, and one that
    comes again under the same deadline finds the work done.
    """

    def __init__(
        self, system: ActorSystem, compile_graph: Callable[[MakeGraph], Awaitable[Compiled]]
    ) -> None:
        self._system, self._compile = system, compile_graph
        self._variants: dict[Hashable, _Variant] = {}

    def __iter__(self) -> Iterator[_Variant]:
        return iter(self._variants.values())

    @asynccontextmanager
    async def using(self, key: Hashable, recipe: Callable[[], MakeGraph]) -> AsyncIterator[Runner]:
        """The variant for `key`, which stays loaded inside the block. `recipe` is called if it is new."""
        await trio.lowlevel.checkpoint_if_cancelled()  # nothing starts once the model is closed
        if (variant := self._variants.pop(key, None)) is None:
            variant = _Variant()
            self._system.spawn(partial(self._build, key, variant, recipe()), "compiler")
        self._variants[key] = variant
        variant.users += 1
        try:
            if not variant.ready.is_set():
                await variant.ready.wait()
            if variant.compiled is None:
                await trio.lowlevel.checkpoint_if_cancelled()
                assert variant.error is not None
                raise variant.error
            yield variant.compiled.runner
        finally:
            variant.users -= 1
            if not variant.users:
                variant.error = None  # its traceback refers to the variant, and to the model

    def trim(self, most: int) -> list[Compiled]:
        """Stop idle variants until at most so many are left, and give those that were stopped."""
        dropped = []
        for key, variant in list(self._variants.items()):
            if len(self._variants) > most and variant.compiled and not variant.users:
                del self._variants[key]
                variant.compiled.stop()
                dropped.append(variant.compiled)
        return dropped

    @trio.lowlevel.enable_ki_protection
    async def _build(self, key: Hashable, variant: _Variant, make_graph: MakeGraph) -> None:
        try:
            with variant.scope:
                compiled = await self._compile(make_graph)
                self.trim(VARIANTS_KEPT)
                variant.compiled = compiled
                if variant.scope.cancel_called:  # too late to interrupt it
                    compiled.stop()
        except Exception as error:
            no_memory = MemoryLimitError("there is not enough memory to compile it")
            if variant.users:
                variant.error = no_memory if isinstance(error, MemoryError) else error
            del self._variants[key]
        finally:
            variant.ready.set()
