"""A loaded model."""

from __future__ import annotations

import operator
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial

import numpy as np
import trio

from trinn.actors.network import Network
from trinn.actors.system import ActorSystem
from trinn.api.explanation import Explanation
from trinn.api.scopes import Lifetime, open_plain_nursery
from trinn.api.signature import Inputs, TensorInfo, check_inputs, misfit
from trinn.api.streams import Results, open_stream
from trinn.compiler.routing import Routing
from trinn.errors import Error, InputError
from trinn.graph.types import Array


class Model(trio.abc.AsyncResource):
    """A network of op actors, made by `Runtime.load`. Any number of tasks may use it at once."""

    def __init__(
        self, explanation: Explanation, routing: Routing, networks: Sequence[Network], system: ActorSystem
    ) -> None:
        self._explanation, self._routing, self._networks = explanation, routing, networks
        self._name = explanation.name
        self._numbers = system.request_numbers
        self._lifetime = Lifetime(f"{self._name}: the model")
        self._concurrency = max(network.account.limit for network in networks)

    def __repr__(self) -> str:
        return f"<trinn.Model {self._name!r}{', closed' * self._lifetime.closed}>"

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._explanation.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._explanation.outputs

    def explain(self) -> Explanation:
        """The plan and its reasons, as a frozen record whose `str()` is a table."""
        return self._explanation

    async def run(self, inputs: Inputs, *, priority: int = 0) -> dict[str, Array]:
        """The outputs by name, for a mapping of inputs by name, or for a bare array if there is one input.

        A higher `priority` goes first. The outputs are the caller's for good, and the inputs may be
        overwritten once this returns. If it is cancelled it returns at once, and the devices stop
        between kernels.
        """
        self._lifetime.check()
        return await self._run(self._checked(inputs), operator.index(priority))

    async def run_all(self, many: Iterable[Inputs]) -> list[dict[str, Array]]:
        """The results of `run` for each, in order, computed concurrently. An error cancels the rest."""
        self._lifetime.check()
        _refuse_one_request(many, "run_all")
        # A generator may hand out one buffer again and again.
        take = self._checked if isinstance(many, list | tuple | np.ndarray) else self._copied
        requests = [take(inputs) for inputs in many]
        results: dict[int, dict[str, Array]] = {}
        errors: list[Exception] = []
        turns = iter(enumerate(requests))

        async def take_turns() -> None:
            try:
                for position, arrays in turns:
                    results[position] = await self._run(arrays, 0)
            except Exception as error:
                errors.append(error)
                nursery.cancel_scope.cancel()

        async with open_plain_nursery() as nursery:
            for _ in range(min(len(requests), self._concurrency)):
                nursery.start_soon(take_turns)
        if errors:
            raise errors[0]
        return [results[position] for position in range(len(requests))]

    def stream(
        self, source: Iterable[Inputs] | AsyncIterable[Inputs], *, in_flight: int | None = None
    ) -> AbstractAsyncContextManager[Results[dict[str, Array]]]:
        """A context manager that gives an async iterator of the outputs for each item of `source`, in order.

        At most `in_flight` items are started and not yet delivered. Each is copied before the next is
        asked for. A sync source, lists and tuples aside, is read in a thread. Leaving the block
        cancels whatever is still in flight.
        """
        self._lifetime.check()
        _refuse_one_request(source, "stream")
        if in_flight is not None and operator.index(in_flight) < 1:
            raise ValueError(f"in_flight must be at least 1, got {in_flight}")
        return open_stream(source, self._start, in_flight or self._concurrency)

    async def aclose(self) -> None:
        """Unload. Requests in flight raise `ClosedError`. If this is cancelled, unloading still goes on."""
        self._close()
        for network in self._networks:
            await network.stopped()

    def _close(self) -> None:
        self._lifetime.close()
        for network in self._networks:
            network.stop()

    def _checked(self, inputs: Inputs) -> list[Array]:
        return check_inputs(self._name, self.inputs, inputs)

    def _copied(self, inputs: Inputs) -> list[Array]:
        return [array.copy() for array in self._checked(inputs)]

    def _start(self, inputs: Inputs) -> Callable[[], Awaitable[dict[str, Array]]]:
        return partial(self._run, self._copied(inputs), 0, next(self._numbers))

    async def _run(self, inputs: list[Array], priority: int, number: int | None = None) -> dict[str, Array]:
        number = next(self._numbers) if number is None else number
        arrays: list[Array | None] = [*inputs]
        with self._lifetime.call():
            try:
                for stage, network in enumerate(self._networks):
                    arrays += await network.run(self._routing.inputs_of(stage, arrays), number, priority)
            except InputError as error:
                raise misfit(self._name, self.inputs, inputs, error) from None
            except Error as error:
                raise type(error)(f"{self._name}: {error}") from error.__cause__
        return self._routing.outputs(arrays)


def _refuse_one_request(source: object, method: str) -> None:
    if isinstance(source, Mapping):
        raise TypeError(f"{method} takes many requests, but got one mapping; use run, or put it in a list")
