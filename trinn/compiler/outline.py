"""A plan with its repeats taken out, which is all that a binding has to work out.

A network's layers mostly repeat: the same rules meet the same types, and their tensors take the same
places in the arena. Which of them do is learnt from one request. The outline then has each distinct type,
rule, place and tensor once, under a number, and holds for every request that keeps equal types equal.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from trinn.backends.interface import Backend, Repeatable
from trinn.backends.tensor import Tensor
from trinn.compiler.inference import Inference, Outcome
from trinn.compiler.numbering import Numbering
from trinn.compiler.plan import Instruction, Plan, Rule
from trinn.graph.ir import Value
from trinn.graph.types import Array, TensorType

TypeNumber: TypeAlias = int
ShelfNumber: TypeAlias = int
TensorNumber: TypeAlias = int


class Application(NamedTuple):
    """Stands for all the `Rule`s of one kind that meet the same types."""

    rule: Rule
    inputs: list[TypeNumber]
    results: list[TypeNumber]
    """Those of its outputs, and then of its workspace."""


class Shelf(NamedTuple):
    """Stands for all the `Block`s of one type that lie above the same others, and so at one offset."""

    memory: Backend
    type: TypeNumber
    below: frozenset[ShelfNumber]


class Part(NamedTuple):
    """A `Within`, by numbers."""

    parent: TensorNumber
    axis: int | None
    start: int
    preceding: tuple[TypeNumber, ...]
    has_gaps: bool


class Spot(NamedTuple):
    """Where a `Tensor` is: on a shelf, or in another tensor. An op's parameter is in neither."""

    type: TypeNumber
    shelf: ShelfNumber | None = None
    part: Part | None = None
    channels_first: bool = False


class Use(NamedTuple):
    """An `Instruction`, by numbers."""

    instruction: Instruction
    application: int
    tensors: list[TensorNumber]
    """Its inputs, its outputs and then its workspace."""

    has_gaps: bool
    is_repeated: bool
    """Whether its kernel is `Repeatable`, and has twins to share a pattern with."""


class Outline:
    """Tensors are numbered through the `constants`, and on through the `spots`.

    Raises `InputError` if the `arrays` that it learns from break a shape rule.
    """

    def __init__(self, plan: Plan, constants: Mapping[Value, Tensor], arrays: Sequence[Array | None]) -> None:
        self.plan = plan
        self.type_numbers: dict[Value | Instruction, TypeNumber] = {}
        """An instruction's is that of its workspace."""
        self.tensor_numbers = {value: number for number, value in enumerate(constants)}
        self.constants = list(constants.values())
        self.applications: list[Application] = []
        self.shelves = Numbering[Shelf]()
        self.spots = Numbering[Spot]()
        self._types = Numbering[TensorType]()
        self._shelf_numbers: dict[Value | Instruction, ShelfNumber] = {}

        applied = self._apply_rules(arrays)
        self._stack_blocks()
        self.uses = self._uses(applied)
        """For each operation of the plan."""
        for value in (*plan.fed, *plan.outputs):
            self._tensor(value)
        varying = set(self.type_numbers.values()).union(*(each.results for each in self.applications))
        self.known = [None if number in varying else known for known, number in self._types.items()]
        """The types that are the same for every request, by number."""

    def _type(self, value: Value) -> TypeNumber:
        return self.type_numbers[value] if value in self.type_numbers else self._types[value.type]

    def _apply_rules(self, arrays: Sequence[Array | None]) -> dict[Instruction, int]:
        """Gives the number of each instruction's application."""
        inference, plan = Inference(), self.plan
        types = {
            value: inference.given(value.dtype, array, is_decisive)
            for value, array, is_decisive in zip(plan.inputs, arrays, plan.decisive, strict=True)
        }
        self.type_numbers.update((value, self._types[tensor]) for value, tensor in types.items())
        distinct, applied = Numbering[Outcome](), {}
        for rule in plan.rules:
            node = rule.node
            outcome = inference.apply(rule, [types.get(value) or value.type for value in node.inputs])
            if (number := distinct[outcome]) == len(self.applications):
                results = [self._types[tensor] for tensor in (*outcome.outputs, outcome.workspace)]
                self.applications.append(Application(rule, list(map(self._type, node.inputs)), results))
            *outputs, workspace = self.applications[number].results
            types.update(zip(node.outputs, outcome.outputs, strict=True))
            self.type_numbers.update(zip(node.outputs, outputs, strict=True))
            if rule.instruction is not None:
                applied[rule.instruction], self.type_numbers[rule.instruction] = number, workspace
        return applied

    def _stack_blocks(self) -> None:
        numbers = self._shelf_numbers
        for block in self.plan.blocks:
            below = frozenset([numbers[lower.holder] for lower in block.below])
            numbers[block.holder] = self.shelves[Shelf(block.memory, self.type_numbers[block.holder], below)]

    def _uses(self, applied: Mapping[Instruction, int]) -> list[list[Use]]:
        counts, within = Counter(applied.values()), self.plan.within

        def use(instruction: Instruction) -> Use:
            node, number = instruction.node, applied[instruction]
            has_gaps = any(within[value].has_gaps for value in node.inputs + node.outputs if value in within)
            is_repeated = counts[number] > 1 and isinstance(instruction.kernel, Repeatable)
            return Use(instruction, number, self._tensors(instruction), has_gaps, is_repeated)

        return [list(map(use, operation.instructions)) for operation in self.plan.operations]

    def _tensors(self, instruction: Instruction) -> list[TensorNumber]:
        node, size = instruction.node, self.type_numbers[instruction]
        inputs = [
            self._spot(Spot(self._type(value))) if position in node.op.parameters else self._tensor(value)
            for position, value in enumerate(node.inputs)
        ]
        outputs = list(map(self._tensor, node.outputs))
        if instruction in self._shelf_numbers:
            workspace = Spot(size, self._shelf_numbers[instruction])
        else:  # it is empty, but in the right memory
            workspace = Spot(size, part=Part(outputs[0], None, 0, (), False))
        return [*inputs, *outputs, self._spot(workspace)]

    def _tensor(self, value: Value) -> TensorNumber:
        within, numbers = self.plan.within, self.tensor_numbers
        nested = [] if value in numbers else [value]  # no recursion, since Concats may nest very deep
        while nested and nested[-1] in within and within[nested[-1]].parent not in numbers:
            nested.append(within[nested[-1]].parent)
        for inner in reversed(nested):
            shelf, part = self._shelf_numbers.get(inner), None
            if inner in within:
                parent, axis, start, preceding, has_gaps = within[inner]
                part = Part(numbers[parent], axis, start, tuple(map(self._type, preceding)), has_gaps)
            numbers[inner] = self._spot(
                Spot(self._type(inner), shelf, part, inner in self.plan.channels_first)
            )
        return numbers[value]

    def _spot(self, spot: Spot) -> TensorNumber:
        return len(self.constants) + self.spots[spot]
