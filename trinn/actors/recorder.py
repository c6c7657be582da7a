"""Binds an operation's kernels to tensors, and records the steps as a task for its backend."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from trinn.actors.frames import Frame, Recording
from trinn.actors.raising import blame
from trinn.backends.tensor import Tensor
from trinn.compiler.binding import Binding
from trinn.compiler.plan import Instruction, Operation


class Recorder:
    """A recorder makes an operation's tasks, on the tensors that messages bring or else the frame's.

    `sent` has the numbers of the tensors for each follower.
    """

    def __init__(self, operation: Operation) -> None:
        self.sent: list[list[int]] = []
        self._backend = operation.backend
        self._instructions = {
            instruction.node: (instruction, operator.itemgetter(*instruction.tensors))
            for instruction in operation.instructions
        }
        """Each node's instruction, and a function that picks its tensors from a frame's."""

    def record(self, frame: Frame, received: Mapping[int, Tensor]) -> Recording:
        binding, tensors = frame.binding, _merged(frame, received)
        steps, nodes, seconds = [], [], 0.0
        for node, (instruction, pick) in self._instructions.items():
            outcome = binding.outcomes[instruction.rule]
            if outcome.has_work and node not in binding.skipped_transfers:
                steps.append(self._step(instruction, binding, pick(tensors)))
                nodes.append(node)
                seconds += outcome.seconds
        try:
            task = self._backend.record(steps)
        except Exception as error:
            raise blame(error, self._backend.id) from error
        return Recording(task, steps, nodes, seconds, received, self._results(tensors))

    def relocate(self, recording: Recording, frame: Frame, received: Mapping[int, Tensor]) -> Recording:
        """Point an idle recording to other tensors. Only relocatable kernels and transfers ever meet any."""
        before, tensors, changed = recording.received, _merged(frame, received), []
        moved = {
            number for number in {**before, **received} if before.get(number) is not received.get(number)
        }
        for position, (instruction, pick) in enumerate(map(self._instructions.__getitem__, recording.nodes)):
            if not moved.isdisjoint(instruction.tensors):
                recording.steps[position] = self._step(instruction, frame.binding, pick(tensors))
                changed.append(position)
        try:
            if changed:
                recording.task = self._backend.relocate(recording.task, recording.steps, changed)
        except Exception as error:
            raise blame(error, self._backend.id) from error
        recording.received, recording.results = received, self._results(tensors)
        return recording

    def _results(self, tensors: Sequence[Tensor]) -> list[Mapping[int, Tensor]]:
        return [{number: tensors[number] for number in numbers} for numbers in self.sent]

    def _step(self, instruction: Instruction, binding: Binding, tensors: Sequence[Tensor]) -> Any:
        templates = binding.outcomes[instruction.rule].templates
        strides = tuple([tensor.view_strides for tensor in tensors]) if instruction.has_gaps else None
        try:
            if strides not in templates:
                if instruction.node in binding.copying_transfers:
                    return self._backend.copy(tensors[0], tensors[1])
                count = len(instruction.node.inputs)
                arguments = list(tensors[:count]), list(tensors[count:-1]), tensors[-1]
                if not instruction.kernel.is_relocatable:
                    return instruction.kernel.bind(*arguments)
                templates[strides] = instruction.kernel.template(*arguments)
            return templates[strides](tensors)
        except Exception as error:
            raise blame(error, instruction.node) from error


def _merged(frame: Frame, received: Mapping[int, Tensor]) -> list[Tensor]:
    if all(tensor is frame.tensors[number] for number, tensor in received.items()):
        return frame.tensors
    tensors = frame.tensors.copy()
    for number, tensor in received.items():
        tensors[number] = tensor
    return tensors
