"""A loaded model."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType

import numpy as np
import trio
from numpy.typing import ArrayLike

from trinn.actors.batcher import Batch, Batcher
from trinn.actors.network import MIN_REQUESTS
from trinn.actors.padding import Padding
from trinn.actors.raising import open_plain_nursery
from trinn.actors.request import Ticket
from trinn.actors.stages import Runner
from trinn.actors.system import ActorSystem
from trinn.actors.threads import in_thread
from trinn.api.converting import converting
from trinn.api.explanation import Explanation
from trinn.api.intake import Items, giving_back, read_all
from trinn.api.options import VariablesName
from trinn.api.process import Unpicklable, when_dropped
from trinn.api.scopes import Lifetime
from trinn.api.serving import Entrance, Outputs, Stream
from trinn.api.signature import Inputs, Signature, TensorInfo
from trinn.api.specialising import Frugal, Overridden
from trinn.api.stateful import Stateful
from trinn.api.statistics import BatchStatistics
from trinn.api.streams import Errors, Overflow, Rules
from trinn.api.variants import Compiled
from trinn.errors import Error, InputError, OverloadedError, needing_memory
from trinn.graph.descriptions import Metadata


class Model(Unpicklable, trio.abc.AsyncResource):
    """A network of op actors, made by `Runtime.load`. Any number of tasks may use it at once.

    It is unloaded by `aclose`, or once nothing refers to it: no call, and no open stream or handle.
    """

    def __init__(
        self,
        signature: Signature,
        metadata: Metadata,
        explain: Callable[[], Explanation],
        compiled: Compiled,
        overridden: Overridden | None,
        system: ActorSystem,
        max_waiting: int | None,
        batch: Batch | None,
        padding: Padding,
        variables: VariablesName,
    ) -> None:
        self._signature, self._metadata, self._explain = signature, metadata, explain
        self._compiled, self._overridden, self._system = compiled, overridden, system
        self._runner: Runner = Frugal(compiled.runner, compiled) if compiled.caches else compiled.runner
        self._lifetime = Lifetime(f"{signature.model}: the model")
        self._lifetime.on_close = compiled.stop
        when_dropped(self, self._lifetime.close)
        self._entrance = Entrance(signature, signature.inputs, system.request_numbers, self._lifetime)
        fewest = MIN_REQUESTS if compiled.caches else 1
        self._concurrency = max((network.account.limit for network in compiled.networks), default=fewest)
        self._max_waiting, self._output_names = max_waiting, [info.name for info in signature.outputs]
        self._needs_handle = bool(signature.variables) and variables == "refuse"
        self._batcher = Batcher(system, self._runner, batch, padding, self._concurrency) if batch else None
        self._front = converting(self._batcher or self._runner, signature.boundary)
        self._concurrency *= 1 if batch is None else batch.max_size

    def __repr__(self) -> str:
        return f"<trinn.Model {self._signature.model!r}{', closed' * self._lifetime.closed}>"

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._signature.inputs

    @property
    def defaults(self) -> tuple[TensorInfo, ...]:
        """The further inputs that a request may give, but need not."""
        return tuple(self._signature.defaults.values())

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._signature.outputs

    @property
    def metadata(self) -> Metadata:
        """A new dict of the file's properties. Its attributes give the rest, such as `producer`."""
        return copy.copy(self._metadata)

    def explain(self) -> Explanation:
        """The plan and its reasons, as a frozen record whose `str()` is a table."""
        return self._explain()

    def statistics(self) -> BatchStatistics:
        """A frozen record of what batching has achieved so far. Without `batch`, it counts nothing."""
        if (batcher := self._batcher) is None:
            return BatchStatistics(MappingProxyType({}), 0, 0)
        sizes = MappingProxyType(dict(sorted(batcher.sizes.items())))
        return BatchStatistics(sizes, batcher.positions, batcher.padded_positions)

    async def run(self, inputs: Inputs, *, priority: int = 0) -> Outputs:
        """Run the model on a mapping of inputs by name, or on a bare array if it has one input.

        A higher `priority` goes first. The outputs are the caller's for good, and the inputs may be
        overwritten once this returns. If it is cancelled it returns at once, and the devices stop
        between kernels.
        """
        if self._needs_handle:
            raise self._variables_error()
        if self._max_waiting is not None:
            running = self._concurrency if self._batcher is None else self._batcher.capacity
            if self._lifetime.calls >= running + self._max_waiting:
                raise OverloadedError(
                    f"{self._signature.model}: {running} requests are running, and "
                    f"max_waiting={self._max_waiting} more are waiting"
                )
        return await self._run(inputs, self._entrance.ticket(operator.index(priority)))

    async def run_all(self, many: Iterable[Inputs]) -> list[Outputs]:
        """Run many requests concurrently, and give their outputs in order. An error cancels the rest.

        If `many` is a generator, whatever this raises has the items that were taken from it as `undelivered`.
        """
        self._admit_many(many, "run_all")
        if isinstance(many, list | tuple | np.ndarray):
            return await self._run_all(list(many))

        def keep(inputs: Inputs) -> Inputs:
            inputs = self._entrance.copied(inputs)
            trio.from_thread.check_cancelled()
            return inputs

        with giving_back() as requests:  # a generator may block, and may hand out one buffer again and again
            await in_thread(
                read_all, many, keep, requests, limiter=trio.CapacityLimiter(1), abandon_on_cancel=True
            )
            return await self._run_all(requests)

    async def _run_all(self, requests: Sequence[Inputs]) -> list[Outputs]:
        results: dict[int, Outputs] = {}
        errors: list[Exception] = []
        turns = iter(enumerate(requests))

        async def take_turns() -> None:
            try:
                for position, inputs in turns:
                    results[position] = await self._run(inputs, self._entrance.ticket())
            except Exception as error:
                errors[:] = errors or [error]
                nursery.cancel_scope.cancel()

        async with open_plain_nursery() as nursery:
            for _ in range(min(len(requests), self._concurrency)):
                nursery.start_soon(take_turns)
        if errors:
            raise errors.pop()  # left in the list, it would form a cycle that keeps the model
        return [results[position] for position in range(len(requests))]

    def stream(
        self,
        source: Items[Inputs],
        *,
        in_flight: int | None = None,
        overflow: Overflow = "wait",
        errors: Errors = "raise",
    ) -> Stream:
        """A context manager that gives an async iterator of the outputs for each item of `source`, in order.

        At most `in_flight` items are started and not yet delivered. Beyond that, `overflow="wait"` stops
        reading the source; the other two read on, hold one more item, and drop the older or the newer.
        `errors="return"` yields an item's exception in its place.

        Each item is copied before the next is asked for. A sync source, lists and tuples aside, is read
        in a thread. Leaving the block cancels whatever is still in flight, and closes an async generator.
        `Results.undelivered` gives those items back.
        """
        self._admit_many(source, "stream")
        rules = Rules(self._concurrency if in_flight is None else in_flight, overflow, errors)
        return self._entrance.stream(
            source, lambda item: partial(self._run, item, self._entrance.ticket()), rules
        )

    def stateful(
        self, feedback: Mapping[str, str] | None = None, *, initial: Mapping[str, ArrayLike] | None = None
    ) -> Stateful:
        """A handle that shares the weights, and keeps state of its own from one call to the next.

        `feedback` maps an input to the output that feeds it next time; TFLite variables need no entry.
        State starts from `initial`, by input name, or else as zeros.
        """
        self._lifetime.check()
        feedback, initial = feedback or {}, initial or {}
        fed = [name for name in feedback if name in self._signature.defaults]
        if unset := [name for name in fed if name not in initial]:
            raise InputError(
                f'{self._signature.model}: the state "{unset[0]}" has a default, so say how it starts: '
                f'give it as initial={{"{unset[0]}": array}}'
            )
        overriding = partial(_overriding, self._compiled, self._overridden, self._signature, fed)
        with needing_memory(self._signature.model, "copy the initial state"):
            handle = Stateful(
                self._signature.requiring(fed),
                overriding(()) if fed else converting(self._runner, self._signature.boundary),
                overriding,
                self._system,
                self._lifetime,
                feedback,
                initial,
            )
        handle._lifetime.keeps_alive = self
        return handle

    async def aclose(self) -> None:
        """Unload the model, even if this is cancelled. Requests in flight raise `ClosedError`."""
        self._lifetime.close()
        if self._lifetime.process.is_parent:
            return
        await trio.lowlevel.checkpoint()
        await self._compiled.stopped()

    def _admit_many(self, source: object, method: str) -> None:
        """Refuse a call before it has taken anything from its source."""
        self._entrance.require_many(source, method)
        if self._needs_handle:
            raise self._variables_error()

    def _variables_error(self) -> InputError:
        """The error for a plain request. A file does not say whether requests are frames or sequences."""
        self._lifetime.check()
        first = next(iter(self._signature.variables))
        return InputError(
            f'{self._signature.model}: it has variables, such as "{first}". To keep them from one request to '
            'the next, use model.stateful(); to start each request afresh, use load(variables="reset").'
        )

    @trio.lowlevel.enable_ki_protection
    async def _run(self, inputs: Inputs, ticket: Ticket) -> Outputs:
        self._lifetime.enter(ticket)
        try:
            arrays, overridden = self._entrance.checked(inputs)
            runner = self._front
            if overridden:
                runner = _overriding(self._compiled, self._overridden, self._signature, (), overridden)
            try:
                outputs = await runner.run([*arrays, *self._signature.variables.values()], ticket)
            except (Error, MemoryError) as error:
                self._entrance.fail(error, arrays, overridden)
        finally:
            self._lifetime.leave(ticket)
        return dict(zip(self._output_names, outputs, strict=False))


def _overriding(
    compiled: Compiled,
    overridden: Overridden | None,
    signature: Signature,
    state: Sequence[str],
    given: Sequence[str],
) -> Runner:
    """The runner whose further inputs are the defaults that are `state`, and then those that are `given`."""
    assert overridden is not None
    return converting(Frugal(replace(overridden, names=(*state, *given)), compiled), signature.boundary)
