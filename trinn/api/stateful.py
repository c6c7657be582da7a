"""A caller's private state in a shared model."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import trio
from numpy.typing import ArrayLike

from trinn.actors.request import Ticket
from trinn.actors.stages import Data, Runner, drop_all
from trinn.actors.state import State
from trinn.actors.system import ActorSystem
from trinn.api.intake import Items
from trinn.api.process import Unpicklable, when_dropped
from trinn.api.scopes import Lifetime, Line
from trinn.api.serving import Entrance, Outputs, Stream, Work
from trinn.api.signature import Inputs, Signature, TensorInfo, check_inputs, fits, is_plain
from trinn.api.streams import Errors, Overflow, Rules
from trinn.errors import Error, InputError
from trinn.graph.types import Array


class Stateful(Unpicklable, trio.abc.AsyncResource):
    """A handle with state of its own, from `Model.stateful`. Calls run one at a time, in order.

    A step that is cancelled or fails leaves the state as it was.
    """

    def __init__(
        self,
        signature: Signature,
        runner: Runner,
        overriding: Callable[[Sequence[str]], Runner],
        system: ActorSystem,
        model_lifetime: Lifetime,
        feedback: Mapping[str, str],
        initial: Mapping[str, ArrayLike],
    ) -> None:
        self._links = sorted(_links(signature, feedback).items())
        self._initial = _initial_state(signature, feedback, initial)
        self._inputs = tuple(info for info in signature.inputs if info.name not in feedback)
        self._outputs = tuple(info for info in signature.outputs if info.name not in feedback.values())
        self._declared = signature.inputs  # an importer declares of a variable only what cannot change
        self._positions = {info.name: signature.outputs.index(info) for info in self._outputs}
        self._lifetime = Lifetime(f"{signature.model}: the stateful handle", inside=model_lifetime)
        self._entrance = Entrance(signature, self._inputs, system.request_numbers, self._lifetime)
        self._state, self._overriding = State(runner, self._links), overriding
        self._line = Line()
        self._last_outputs: int | None = None
        self._lifetime.on_close = self._state.clear
        when_dropped(self, self._state.clear)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The model's inputs that the caller still gives."""
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._outputs

    @trio.lowlevel.enable_ki_protection
    async def run(self, inputs: Inputs, *, priority: int = 0) -> Outputs:
        """Run one step, as `Model.run` does, less the inputs and outputs that carry state."""
        return await self._run(inputs, self._join(operator.index(priority)))

    def stream(
        self,
        source: Items[Inputs],
        *,
        in_flight: int | None = None,
        overflow: Overflow = "wait",
        errors: Errors = "raise",
    ) -> Stream:
        """Stream as `Model.stream` does, one step at a time, by default only when a result is asked for.

        So however the block is left, the state has seen just the items that were delivered. With `in_flight`,
        steps run that far ahead of the consumer, and the state has seen those too.
        """
        rules = Rules(1 if in_flight is None else in_flight, overflow, errors)
        return self._entrance.stream(source, self._start, rules, self._undo if in_flight is None else None)

    @trio.lowlevel.enable_ki_protection
    async def reset(self) -> None:
        """Go back to the initial state, after the calls that came before."""
        ticket = self._join()
        try:
            with self._lifetime.call():
                await trio.lowlevel.checkpoint()
                await self._line.wait(ticket)
                self._state.clear()
        finally:
            self._line.leave(ticket)

    async def aclose(self) -> None:
        """Free the state. Calls in flight raise `ClosedError`."""
        self._lifetime.close()
        await trio.lowlevel.checkpoint()

    def _join(self, priority: int = 0) -> Ticket:
        """Take a place in the line. However things go, the call must leave it."""
        self._line[ticket := self._entrance.ticket(priority)] = None
        return ticket

    def _start(self, inputs: Inputs) -> Work:
        return partial(self._run, inputs, self._join())

    @trio.lowlevel.enable_ki_protection
    async def _run(self, inputs: Inputs, ticket: Ticket) -> Outputs:
        try:
            self._lifetime.enter(ticket)
            arrays, overridden = self._entrance.checked(inputs)
            try:
                if len(self._line) > 1:
                    await self._line.wait(ticket)
                self._last_outputs, values = None, arrays.copy()
                for position, data in (self._state.current or self._first_state(arrays)).items():
                    values.insert(position, data)
                variant = self._overriding(overridden) if overridden else None
                return self._advance(values, await self._state.step(values, ticket, variant))
            except (Error, MemoryError) as error:
                self._entrance.fail(error, arrays, overridden)
        finally:
            self._lifetime.leave(ticket)
            self._line.leave(ticket)

    def _advance(self, inputs: Sequence[Any], results: Sequence[Any]) -> Outputs:
        """Make a step's results the state, and give the rest of them by name."""
        try:
            state = {}
            for position, output in self._links:
                state[position] = data = results[output]
                if data.shape != inputs[position].shape:
                    self._check(position, data.shape)
            if not self._lifetime.closed:
                self._state.advance(state)
        finally:
            if self._state.keep:
                drop_all(results)
        outputs = {name: results[position] for name, position in self._positions.items()}
        self._last_outputs = id(outputs)
        return outputs

    def _undo(self, outputs: Outputs) -> None:
        """Take back the step that gave these outputs, which no one received, unless another has begun."""
        if self._last_outputs == id(outputs):
            self._state.undo()
            self._last_outputs = None

    def _check(self, position: int, shape: tuple[int, ...]) -> None:
        """Refuse state that has outgrown its input's declared sizes, on which the kernels rely."""
        if position < len(self._declared) and not fits(shape, self._declared[position]):
            raise InputError(f"the state {self._declared[position]}, which became {list(shape)}")

    def _first_state(self, given: Sequence[Array]) -> dict[int, Data]:
        sizes = {
            label: size
            for info, array in zip(self._inputs, given, strict=False)
            if info.container is None and array is not None
            for label, size in zip(info.shape or (), array.shape, strict=False)
        }
        return {
            position: start if isinstance(start, np.ndarray) else _zeros(start, sizes)
            for position, start in self._initial.items()
        }


def _links(signature: Signature, feedback: Mapping[str, str]) -> dict[int, int]:
    """The position of each input that is state, and of the output that feeds it."""
    inputs = [info.name for info in signature.inputs]
    outputs = [info.name for info in signature.outputs]
    links = {}
    for target, origin in feedback.items():
        for kind, name, names in (("input", target, inputs), ("output", origin, outputs)):
            if name not in names:
                raise InputError(
                    f'{signature.model}: there is no {kind} "{name}" for state; they are {names}'
                )
        taken, given = signature.inputs[inputs.index(target)], signature.outputs[outputs.index(origin)]
        if not (is_plain(given) and is_plain(taken)):
            raise InputError(
                f"{signature.model}: state must be a tensor of numbers, but {given} would feed {taken}"
            )
        if not _may_feed(given, taken):
            raise InputError(f"{signature.model}: output {given} cannot feed input {taken}")
        links[inputs.index(target)] = outputs.index(origin)
    return links | {len(inputs) + index: len(outputs) + index for index in range(len(signature.variables))}


def _may_feed(given: TensorInfo, taken: TensorInfo) -> bool:
    if given.shape is None or taken.shape is None:
        return given.dtype == taken.dtype
    pairs = zip(given.shape, taken.shape, strict=False)
    clash = any(one != other and isinstance(one, int) and isinstance(other, int) for one, other in pairs)
    return given.dtype == taken.dtype and len(given.shape) == len(taken.shape) and not clash


def _initial_state(
    signature: Signature, feedback: Mapping[str, str], initial: Mapping[str, ArrayLike]
) -> dict[int, Array | TensorInfo]:
    """The first state by position: an array, or a description to make zeros from once sizes are known."""
    variables = [TensorInfo(name, array.dtype, array.shape) for name, array in signature.variables.items()]
    names = [*feedback, *signature.variables]
    if unknown := [name for name in initial if name not in names]:
        raise InputError(f'{signature.model}: "{unknown[0]}" is not state; the state is {names}')
    given = [info for info in signature.inputs if info.name not in feedback]
    told = {size for info in given if not info.optional for size in info.shape or () if isinstance(size, str)}
    state: dict[int, Array | TensorInfo] = {}
    for position, info in enumerate([*signature.inputs, *variables]):
        if info.name in initial:
            (array,) = check_inputs(signature.model, [info], {info.name: initial[info.name]})
            state[position] = array.astype(info.dtype)
        elif info.name in names:
            if info.shape is None or not all(isinstance(size, int) or size in told for size in info.shape):
                raise InputError(
                    f"{signature.model}: the size of the state {info} cannot be known; "
                    f'give it as initial={{"{info.name}": array}}'
                )
            state[position] = signature.variables.get(info.name, info)
    return state


def _zeros(info: TensorInfo, sizes: Mapping[int | str | None, int]) -> Array:
    return np.zeros([size if isinstance(size, int) else sizes[size] for size in info.shape or ()], info.dtype)
