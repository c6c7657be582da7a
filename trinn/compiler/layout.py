"""A plan's types, shape rules, allocations and tensors as numbered tables, which a binding fills in.

A network's layers mostly repeat. Values whose sizes have the same symbols share one type, nodes of one kind
that meet the same types share one rule, and so on for allocations and tensors. So the work of a new shape
grows with the number of distinct layers, and not with the network's depth.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from trinn.backends.interface import Backend
from trinn.compiler.memory import root_of
from trinn.compiler.numbering import Numbering
from trinn.compiler.plan import Allocation, Instruction, Slot, View
from trinn.compiler.transfers import Located
from trinn.graph import ops
from trinn.graph.ir import Node, Value
from trinn.graph.types import DType, TensorType


class ShapeRule(NamedTuple):
    """A node for binding to apply, and if `evaluated`, to work out on the host too.

    Nodes of one `kind` have the same op, kind of kernel and constants but for weights. Where their `varying`
    inputs have the same types, so has all that follows from them. The outputs' `dtypes` are settled at load.
    """

    node: Node
    instruction: Instruction | None
    evaluated: bool
    kind: int
    dtypes: list[DType]
    varying: list[int]
    inputs: list[int]
    results: list[int]
    """Type numbers: of the inputs that are not constants; of all; and of the outputs and the workspace."""


AllocationRow: TypeAlias = tuple[Backend, int, frozenset[int], Value | None]
"""An allocation's memory, its type, those below it, and its value if a request may supply that."""

TensorRow: TypeAlias = tuple[int, int | View[int] | None, bool]
"""A tensor's type; its allocation, its view, or None for a parameter; and whether it is channels first."""


class Layout:
    """A plan's layout. Tensors are numbered through the `constants`, and on through `tensors`."""

    def __init__(
        self,
        stage: Located,
        kinds: Mapping[Node, int],
        instructions: Mapping[Node, Instruction],
        allocations: Sequence[Allocation],
        views: Mapping[Value, View[Value]],
        constants: Collection[Value],
        slots: Collection[Slot],
    ) -> None:
        self.rules: list[ShapeRule] = []
        self.allocations = Numbering[AllocationRow]()
        self.tensors = Numbering[TensorRow]()
        self.constants = list(constants)
        self._views = views
        self._channels_first = {value for value, place in stage.locations.items() if place.channels_first}
        self._types = Numbering[Hashable]()
        self.type_numbers: dict[Value | Instruction, int] = {
            value: self._types[value] for value in stage.inputs
        }
        """The type number of each value but the constants, and of each instruction's workspace."""
        self._small_constants: dict[Hashable, TensorType] = {}
        self._anchors: dict[Backend, int] = {}
        self._tensor_numbers = {value: number for number, value in enumerate(constants)}
        self._allocation_numbers: dict[Value | Instruction, int] = {}

        roots = {root for slot in slots if slot.takes_arrays or slot.transfer for root in slot.roots}
        self._add_rules(stage, kinds, instructions)
        self._add_allocations(allocations, roots)
        for instruction in instructions.values():
            memory = stage.locations[instruction.node.outputs[0]].memory
            instruction.tensors = self._add_operands(instruction, memory)
            values = *instruction.node.operands, *instruction.node.outputs
            instruction.has_gaps = any(views[value].has_gaps for value in values if value in views)
        for value in [
            *stage.outputs,
            *(each.holder for each in allocations if isinstance(each.holder, Value)),
        ]:
            self.tensor_number(value)

        self.known = [key if isinstance(key, TensorType) else None for key in self._types]
        """By number, the types of the constants. The rest are None."""
        self.repeats = Counter(instruction.rule for instruction in instructions.values())
        """How many instructions each rule stands for."""
        self.sharers: dict[Value, set[int]] = defaultdict(set)
        """For each root of a slot, the tensors that lie in it."""
        every_root = {root for slot in slots for root in slot.roots}
        for value, number in self._tensor_numbers.items():
            if (root := root_of(value, views)) in every_root:
                self.sharers[root].add(number)
        self.in_slots = set[int]().union(*self.sharers.values())

    def _type_number(self, value: Value) -> int:
        return self.type_numbers[value] if value in self.type_numbers else self._constant_number(value.type)

    def _constant_number(self, constant: TensorType) -> int:
        if constant.is_constant and constant.is_small:
            contents = constant.dtype, constant.shape, constant.array.tobytes()
            constant = self._small_constants.setdefault(contents, constant)
        return self._types[constant]

    def tensor_number(self, value: Value) -> int:
        views, numbers = self._views, self._tensor_numbers
        nested = [] if value in numbers else [value]  # no recursion, since Concats may nest very deep
        while nested and nested[-1] in views and views[nested[-1]].parent not in numbers:
            nested.append(views[nested[-1]].parent)
        for inner in reversed(nested):
            place: int | View[int] | None = self._allocation_numbers.get(inner)
            if inner in views:
                parent, axis, start, preceding, has_gaps = views[inner]
                place = View(numbers[parent], axis, start, tuple(map(self._type_number, preceding)), has_gaps)
            channels_first = inner in self._channels_first
            numbers[inner] = self._add_tensor((self._type_number(inner), place, channels_first))
        return numbers[value]

    def _add_rules(
        self, stage: Located, kinds: Mapping[Node, int], instructions: Mapping[Node, Instruction]
    ) -> None:
        distinct = Numbering[Hashable]()
        conditional = set(stage.conditional_inputs)
        for node in stage.nodes:
            instruction, evaluated = instructions.get(node), node in stage.host
            if is_conditional := isinstance(node.op, ops.Switch) or not conditional.isdisjoint(node.inputs):
                conditional.update(node.outputs)
            varying = [self.type_numbers[value] for value in node.inputs if value in self.type_numbers]
            number = distinct[kinds[node], *varying]
            if number == len(self.rules):
                # Sizes do not tell a value's contents, nor whether its branch is taken.
                keys = [
                    value
                    if evaluated or is_conditional or value.type.dims is None
                    else (value.dtype, value.shape)
                    for value in node.outputs
                ]
                inputs = list(map(self._type_number, node.inputs))
                results = [self._types[key] for key in (*keys, node)]
                dtypes = [value.dtype for value in node.outputs]
                self.rules.append(
                    ShapeRule(node, instruction, evaluated, kinds[node], dtypes, varying, inputs, results)
                )
            *outputs, workspace = self.rules[number].results
            self.type_numbers.update(zip(node.outputs, outputs, strict=True))
            if instruction is not None:
                instruction.rule, self.type_numbers[instruction] = number, workspace

    def _add_allocations(self, allocations: Sequence[Allocation], roots: Collection[Value]) -> None:
        """Number the allocations. A row lists only those directly below it, so that more rows are equal."""
        numbers = self._allocation_numbers
        beneath: list[int] = []  # for each row, a bit for each row that it lies above
        for allocation in allocations:
            holder, lower = allocation.holder, {numbers[other.holder] for other in allocation.below}
            covered = functools.reduce(operator.or_, [beneath[number] for number in lower], 0)
            below = frozenset(number for number in lower if not covered >> number & 1)
            root = holder if isinstance(holder, Value) and holder in roots else None
            numbers[holder] = self.allocations[allocation.memory, self.type_numbers[holder], below, root]
            if numbers[holder] == len(beneath):
                beneath.append(covered | sum(1 << number for number in below))

    def _add_operands(self, instruction: Instruction, memory: Backend) -> list[int]:
        node = instruction.node
        inputs = [
            self._add_tensor((self._type_number(value), None, False))
            if position in node.op.parameters
            else self.tensor_number(value)
            for position, value in enumerate(node.inputs)
        ]
        outputs = list(map(self.tensor_number, node.outputs))
        if (place := self._allocation_numbers.get(instruction)) is not None:
            return [*inputs, *outputs, self._add_tensor((self.type_numbers[instruction], place, False))]
        # Workspaces that are always empty are one tensor, which still lies in the right memory.
        empty = self._constant_number(TensorType.of(np.empty(0, np.uint8)))
        anchor = View(self._anchors.setdefault(memory, outputs[0]))
        return [*inputs, *outputs, self._add_tensor((empty, anchor, False))]

    def _add_tensor(self, row: TensorRow) -> int:
        return len(self.constants) + self.tensors[row]
