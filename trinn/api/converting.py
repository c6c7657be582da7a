"""Runs the models that take or give strings, sequences, maps or optionals."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from trinn.actors.request import Ticket
from trinn.actors.stages import Link, Runner, drop_all
from trinn.actors.threads import in_thread
from trinn.graph.boundary import Boundary, first_tensor

_MOST_ON_THE_LOOP = 1 << 16
"""Making or reading this many Python objects takes a few milliseconds. More go to a thread."""


@dataclass
class Converting(Runner):
    """Turns a request's checked values into plain tensors for `runner`, and its results back."""

    runner: Runner
    boundary: Boundary

    def keeps(self, links: Collection[Link]) -> list[int]:
        inputs, outputs = self.boundary.inputs, self.boundary.outputs
        inner = [(first_tensor(inputs, target), first_tensor(outputs, origin)) for target, origin in links]
        kept = self.runner.keeps(inner)
        return list({origin for _, origin in links if first_tensor(outputs, origin) in kept})

    async def run(self, inputs: Sequence[Any], ticket: Ticket, keep: Collection[int] = ()) -> list[Any]:
        boundary = self.boundary
        is_small = boundary.elements_to_encode(inputs) <= _MOST_ON_THE_LOOP
        tensors = boundary.encode(inputs) if is_small else await in_thread(boundary.encode, inputs)
        outputs = await self.runner.run(tensors, ticket, [first_tensor(boundary.outputs, at) for at in keep])
        try:
            if sum([math.prod(data.shape) for data in outputs]) <= _MOST_ON_THE_LOOP:
                return boundary.decode(outputs)
            return await in_thread(boundary.decode, outputs, abandon_on_cancel=True)
        except BaseException:
            drop_all(outputs)
            raise


def converting(runner: Runner, boundary: Boundary | None) -> Runner:
    return runner if boundary is None else Converting(runner, boundary)
