"""Takes a request through a program, one stage after another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from trinn.actors.loops import LoopRunner
from trinn.actors.network import Network
from trinn.actors.plan_runner import PlanRunner
from trinn.actors.request import Ticket
from trinn.actors.stages import Data, Runner, drop_all, make_own, retain_all
from trinn.actors.system import ActorSystem
from trinn.backends.interface import Backend
from trinn.compiler.plan import Plan
from trinn.compiler.program import Program


class ProgramRunner(Runner):
    """A runner goes through a program's stages. Between them it holds device tensors, but no arena."""

    def __init__(self, system: ActorSystem, program: Program, networks: Mapping[Plan, Network]) -> None:
        self._system, self._manager, self._routing = system, system.manager, program.routing
        self._stages: list[Runner] = [
            PlanRunner(networks[step])
            if isinstance(step, Plan)
            else LoopRunner(system, step.signature, ProgramRunner(system, step.body, networks))
            for step in program.steps
        ]
        self._devices = {
            position: device
            for stage, positions in zip(self._stages, self._routing.stage_outputs, strict=True)
            for output, position in enumerate(positions)
            if (device := stage.offers(output)) and self.accepts(position, device)
        }
        """The results that every later stage can read on the device that computes them, by position."""
        self._repeats = Counter(self._routing.outputs)
        self._hands_over = bool(self._devices.keys() - self._repeats.keys())

    def accepts(self, position: int, memory: Backend) -> bool:
        """Whether all stages can read a value in that memory: an input or a result, by `Routing` position."""
        return all(
            stage.accepts(number, memory)
            for stage, positions in zip(self._stages, self._routing.stage_inputs, strict=True)
            for number, read in enumerate(positions)
            if read == position
        )

    def offers(self, position: int) -> Backend | None:
        origin = self._routing.outputs[position]
        return self._devices.get(origin) if self._repeats[origin] == 1 else None

    async def run(self, inputs: Sequence[Data], ticket: Ticket, keep: Collection[int] = ()) -> list[Any]:
        routing = self._routing
        values = [*inputs, *routing.constants]
        hands_over = self._hands_over and self._manager.start_handing_over()
        try:
            if not self._stages:
                await ticket.checkpoint()
            for number, stage in enumerate(self._stages):
                kept = self._kept(number, keep, hands_over) if keep or hands_over else ()
                values += await stage.run([values[at] for at in routing.stage_inputs[number]], ticket, kept)
            # No model outputs a value of a branch that is not taken, but a comparison of backends does.
            outputs = [np.empty(0) if values[at] is None else values[at] for at in routing.outputs]
            if routing.shared_outputs:
                await make_own(self._system, outputs, routing.shared_outputs, ticket, keep)
            if keep:
                retain_all(outputs[output] for output in keep)
            return outputs
        finally:
            if keep or hands_over:
                drop_all(values[len(inputs) :])
            if hands_over:
                self._manager.end_handing_over()

    def _kept(self, stage: int, keep: Collection[int], hands_over: bool) -> list[int]:
        """Which of a stage's outputs stay on their device."""
        wanted = {self._routing.outputs[output] for output in keep if self.offers(output)}
        return [
            number
            for number, position in enumerate(self._routing.stage_outputs[stage])
            if position in wanted
            or (hands_over and position in self._devices and not self._repeats[position])
        ]
