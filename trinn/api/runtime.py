"""The runtime: it owns every actor, thread and allocation."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from types import MappingProxyType
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple, get_args

import trio

from trinn.actors.batcher import Batch
from trinn.actors.ordering import ExecutorName, Policy
from trinn.actors.raising import open_plain_nursery
from trinn.actors.system import ActorSystem
from trinn.actors.threads import import_in_thread, in_thread
from trinn.actors.tracing import Trace
from trinn.api.loading import load_model
from trinn.api.model import Model
from trinn.api.options import (
    LAST_RESORT,
    GranularityName,
    Options,
    PlacementName,
    VariablesName,
    require_at_least,
    require_choice,
    require_list,
)
from trinn.api.process import Process, Unpicklable, require_native_threads
from trinn.api.scopes import Lifetime
from trinn.api.sources import ModelSource
from trinn.api.statistics import BackendStatistics, RuntimeStatistics
from trinn.backends import registry
from trinn.backends.interface import Backend
from trinn.compiler.placement import Precision, Preferences
from trinn.cores import usable_cores
from trinn.errors import DeviceError
from trinn.graph.contents import closing_files

if TYPE_CHECKING:
    from trinn.api.generation.generator import Generator

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


@asynccontextmanager
async def open_runtime(
    *,
    backends: Sequence[str | Backend] | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    policy: Policy | None = None,
    trace: Trace | None = None,
) -> AsyncIterator[Runtime]:
    """Open the backends and start the shared actors. Nothing runs after the block is left.

    `backends` is a preference list of ids or `Backend` objects, to which "reference" is added.
    By default it is a real GPU that passes a known-answer test, then "cpu". `threads` is the number of CPU
    workers, shared by all models. `memory_limit` bounds the bytes of all models' weights, arenas and device
    state together.

    `policy` maps a `Firing` to a sort key, and the least goes first. `trace` is a file to write
    a Chrome trace to, or a function that is given each of its events.
    """
    threads = usable_cores() if threads is None else require_at_least("threads", threads, 1)
    limit = None if memory_limit is None else require_at_least("memory_limit", memory_limit, 1)
    if policy is not None and not callable(policy):
        raise TypeError(f"policy must be a function of a Firing, got {policy!r}")
    wanted = None if backends is None else require_list("backends", backends)
    require_native_threads()
    created = await in_thread(_create_backends, wanted, threads)
    system, process = ActorSystem(created, policy, trace, limit), Process.current
    process.resources.add(system)
    try:
        await in_thread(system.open_backends, () if wanted else registry.GPU_DRIVERS)
        async with open_plain_nursery() as nursery:
            runtime = Runtime(system, threads)
            try:
                await nursery.start(system.serve)
                yield runtime
            finally:
                with trio.CancelScope(shield=True):
                    await runtime._close()
    finally:
        if not process.is_parent:
            process.resources.remove(system)
            with trio.CancelScope(shield=True):
                await system.close_backends(at_exit=process.is_exiting)


def _create_backends(wanted: Sequence[str | Backend] | None, threads: int) -> list[Backend]:
    backends: dict[str, Backend] = {}
    for entry in [*(wanted or registry.default_ids()), LAST_RESORT]:
        if not isinstance(entry, str | Backend):
            raise TypeError(f"a backend is an id or a Backend object, got {entry!r}")
        if isinstance(entry, str):
            backends[entry] = backends.get(entry) or registry.create(entry, threads)
        elif backends.setdefault(entry.id, entry) is not entry:
            raise ValueError(f'two backends have the id "{entry.id}"')
    return list(backends.values())


class Runtime(Unpicklable):
    """The backends and the shared actors, which load and run models. `open_runtime` makes one."""

    def __init__(self, system: ActorSystem, threads: int) -> None:
        self._system, self._threads = system, threads
        self._backends = {backend.id: backend for backend in system.devices}
        self._lifetime = Lifetime("the runtime")
        self._helpers, self._helper_calls = trio.CapacityLimiter(threads), Lifetime("the runtime")
        self._models: list[Lifetime] = []  # not the models themselves, which must be free to be dropped

    @trio.lowlevel.enable_ki_protection
    async def load(
        self,
        source: ModelSource,
        *,
        signature: str | None = None,
        outputs: Sequence[str] | None = None,
        precision: Precision = "float32",
        backends: Sequence[str] | None = None,
        placement: PlacementName = "preferred",
        pins: Mapping[str, str] | None = None,
        fallback: bool = True,
        executor: ExecutorName = "parallel",
        granularity: GranularityName = "auto",
        batch: Batch | None = None,
        max_waiting: int | None = None,
        variables: VariablesName = "refuse",
        cache: bool = True,
    ) -> Model:
        """Import, compile and start a model, off the event loop. Cancelling stops it between kernels.

        `source` is a path, bytes, an `onnx.ModelProto`, a `trinn.graph.Graph` or "hf://owner/repo/file".
        `signature` picks one of a TFLite model's signatures.
        `outputs` names any tensors to compute in place of the model's own outputs.
        With `precision="float16"`, weights and the tensors between operations are stored in float16 on
        backends that gain by it. Sums, inputs and outputs stay float32.

        `backends` is a subset or reordering of the runtime's ids. Each operation goes to the first that
        takes it, or with `placement="measured"` to where timings say that it ends soonest. `pins` maps
        a source operator's type or name, or a model of an nnpackage, to a backend's id. Without `fallback`,
        whatever is not pinned must run on the first backend.

        `executor` says how much runs at once. `granularity="op"` gives each operation an actor of its
        own, where "auto" joins cheap neighbours. Once `max_waiting` requests wait for their turn,
        `run` raises `OverloadedError`. With `batch`, concurrent calls are merged along their first axis,
        and a model whose rows could influence each other is refused.

        A model with variables, such as a TFLite LSTM, runs only through `Model.stateful`, which keeps them.
        With `variables="reset"` it takes plain requests too, and each starts from their initial values.

        A model that comes from a file is kept in the cache, compiled and with its weights, so that the next
        load is quick. With `cache=False` it is neither looked for there nor written.
        """
        options = Options(
            signature=signature,
            outputs=None if outputs is None else require_list("outputs", outputs),
            preferences=await self._preferences(backends, pins, precision, fallback=fallback),
            placement=placement,
            executor=executor,
            granularity=granularity,
            batch=batch,
            variables=variables,
            cache=cache,
            max_waiting=max_waiting,
        )
        with self._lifetime.call(), closing_files():
            model = await load_model(self._system, source, options)
            self._models = [*self._open_models, model._lifetime]
        return model

    @trio.lowlevel.enable_ki_protection
    async def load_generator(
        self,
        source: str | os.PathLike[str],
        *,
        context: int | None = None,
        precision: Precision = "float32",
        backends: Sequence[str] | None = None,
        placement: PlacementName = "preferred",
        pins: Mapping[str, str] | None = None,
        fallback: bool = True,
        executor: ExecutorName = "parallel",
        granularity: GranularityName = "auto",
        max_waiting: int | None = None,
        cache: bool = True,
    ) -> Generator:
        """Load a decoder that generates tokens, as ONNX Runtime GenAI or Optimum exports it.

        `source` is a folder, a model file in one, or either as "hf://owner/repo/...". The tokenizer, the chat
        template and the end tokens come from that folder or its parent. `context` caps a sequence's length.
        The other options are those of `load`.
        """
        context = None if context is None else require_at_least("context", context, 2)
        options = Options(
            preferences=await self._preferences(backends, pins, precision, fallback=fallback),
            placement=placement,
            executor=executor,
            granularity=granularity,
            max_waiting=max_waiting,
            cache=cache,
        )
        with self._lifetime.call(), closing_files():
            await import_in_thread("trinn.api.generation.loading")  # other programs start sooner without it
            from trinn.api.generation.loading import load_generator

            generator = await load_generator(self._system, source, context, options)
            self._models = [*self._open_models, generator._lifetime]
        return generator

    @trio.lowlevel.enable_ki_protection
    async def run_sync(self, function: Callable[[*Arguments], Result], *args: *Arguments) -> Result:
        """Call a blocking function in a thread, with at most `threads` such calls at once.

        A call that has started cannot be stopped, so cancelling it, or leaving the runtime, waits for it.
        """
        with self._helper_calls.call():
            return await in_thread(function, *args, limiter=self._helpers)

    def statistics(self) -> RuntimeStatistics:
        """A frozen record of the actors, requests and memory at this moment."""
        self._lifetime.process.check("the runtime")
        manager = self._system.manager
        backends = {
            backend.id: BackendStatistics(
                device=backend.config.device,
                tasks_waiting=len(device.waiting),
                tasks_launched=len(device.window),
                tasks_completed=device.completed,
                **{f"{kind}_bytes": nbytes for kind, nbytes in manager.ledger.usage(backend).items()},
                peak_bytes=manager.ledger.peak[backend],
            )
            for backend, device in self._system.devices.items()
        }
        return RuntimeStatistics(
            threads=self._threads,
            models=len(self._open_models),
            actors=self._system.op_actors,
            requests_running=manager.requests_running,
            requests_waiting=manager.requests_waiting,
            backends=MappingProxyType(backends),
        )

    @property
    def _open_models(self) -> list[Lifetime]:
        return [model for model in self._models if not model.closed]

    async def _preferences(
        self,
        backends: Sequence[str] | None,
        pins: Mapping[str, str] | None,
        precision: Precision,
        *,
        fallback: bool,
    ) -> Preferences:
        require_choice("precision", precision, get_args(Precision))
        if backends is None:
            backends = await self._working_ids() if fallback else list(self._backends)
        names = dict.fromkeys([*require_list("backends", backends), LAST_RESORT])
        pinned = {key: self._backend(name) for key, name in (pins or {}).items()}
        return Preferences(list(map(self._backend, names)), pinned, fallback, precision)

    async def _working_ids(self) -> list[str]:
        """The runtime's ids, less those of lost devices."""
        working = []
        with self._lifetime.call():
            for backend, device in self._system.devices.items():
                if device.lost is not None or await in_thread(backend.is_lost):
                    registry.warn_of_unused(backend.id, "the device is lost")
                else:
                    working.append(backend.id)
        return working

    def _backend(self, name: str) -> Backend:
        if name not in self._backends:
            raise DeviceError(f'this runtime has no backend "{name}"; it has {", ".join(self._backends)}')
        return self._backends[name]

    @trio.lowlevel.enable_ki_protection
    async def _close(self) -> None:
        """Close the runtime. Callers in other tasks leave first, so that none still touches an arena."""
        try:
            self._lifetime.close()
            self._helper_calls.close()
            if self._lifetime.process.is_parent:
                return
            await self._lifetime.drained()
            await self._helper_calls.drained()
            for model in self._models:
                model.close()
            for model in self._models:
                await model.drained()
        finally:
            self._system.stop()
