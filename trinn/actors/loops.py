"""Takes a request round a loop."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, cast

import numpy as np
import trio

from trinn.actors.copying import ON_THE_LOOP
from trinn.actors.leases import DeviceTensor
from trinn.actors.request import Ticket
from trinn.actors.stages import Data, Runner, drop_all, make_own, retain_all
from trinn.actors.system import ActorSystem
from trinn.actors.threads import in_thread
from trinn.backends.interface import Backend
from trinn.compiler.program import LoopSignature
from trinn.errors import InputError
from trinn.graph.dims import differ, show
from trinn.graph.types import Array

_BYTES_PER_ARRAY = 2048
"""An array counts for so many more bytes, since stacking even the smallest takes 0.25 µs."""


class LoopRunner(Runner):
    """A stage that runs a loop. Each iteration is a request to the body's actors, and can be cancelled.

    Its inputs are the limit, the condition, the carried values and those that every iteration reads. The body
    takes the iteration's number in place of the first two, and gives the condition before its other outputs.
    """

    def __init__(self, system: ActorSystem, signature: LoopSignature, body: Runner) -> None:
        self._system, self._signature, self._body = system, signature, body
        self._staying = body.keeps([(1 + number, 1 + number) for number in range(len(signature.carried))])

    def accepts(self, position: int, memory: Backend) -> bool:
        return position >= 2 and self._body.accepts(position - 1, memory)

    def offers(self, position: int) -> Backend | None:
        return self._body.offers(1 + position) if 1 + position in self._staying else None

    async def run(self, inputs: Sequence[Data], ticket: Ticket, keep: Collection[int] = ()) -> list[Any]:
        await trio.lowlevel.checkpoint()
        count, nothing = len(self._signature.carried), self._signature.nothing
        if any(data is None for data in inputs):  # it is in a branch that is not taken
            return [None] * (count + len(nothing))
        limit, condition, *values = inputs
        carried, shared, iterations = values[:count], values[count:], list[list[Array]]()
        hands_over = bool(self._staying) and self._system.manager.start_handing_over()
        retain_all(carried)
        try:
            iteration, last = 0, self._scalar(limit)
            self._check(carried)
            while iteration < last and self._scalar(condition):
                condition, *results = await self._body.run(
                    [np.array(iteration, np.int64), *carried, *shared],
                    ticket,
                    self._staying if hands_over else (),
                )
                drop_all(carried)
                carried = results[:count]
                self._check(carried)
                if nothing:
                    iterations.append(results[count:])
                iteration += 1
            # No iteration knows that it is the last, so none has downloaded its results.
            outputs = carried.copy()
            staying = [at for at in keep if at < count and _lies_in(carried[at], self.offers(at))]
            await make_own(self._system, outputs, range(count), ticket, staying)
            scanned = [await self._stacked(arrays) for arrays in zip(*iterations, strict=True)]
            outputs += scanned if iterations else map(np.copy, nothing)
            retain_all(outputs)
            return outputs
        finally:
            drop_all(carried)
            if hands_over:
                self._system.manager.end_handing_over()

    def _scalar(self, data: Data) -> int:
        array = cast("Array", data)
        if array.size != 1:
            raise InputError(
                f"{self._signature.name}: a limit or a condition has the shape {show(array.shape)}"
            )
        return int(array.item())

    def _check(self, carried: Sequence[Any]) -> None:
        """Refuse carried values that have left their declared sizes, on which the body's kernels rely."""
        for data, declared in zip(carried, self._signature.carried, strict=True):
            dims = data.shape if declared.dims is None else declared.dims
            if len(data.shape) != len(dims) or any(map(differ, data.shape, dims)):
                raise InputError(f"{self._signature.name}: a carried {declared} became {show(data.shape)}")

    async def _stacked(self, arrays: Sequence[Array]) -> Array:
        if len({array.shape for array in arrays}) > 1:
            raise InputError(f"{self._signature.name}: a scanned value changes its shape between iterations")
        if len(arrays) * (arrays[0].nbytes + _BYTES_PER_ARRAY) <= ON_THE_LOOP:
            return np.stack(arrays)
        return await in_thread(np.stack, arrays, abandon_on_cancel=True)


def _lies_in(data: Data, memory: Backend | None) -> bool:
    return isinstance(data, DeviceTensor) and data.memory is memory
