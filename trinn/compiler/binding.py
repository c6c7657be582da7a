"""A plan's types, offsets and costs for one set of input shapes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from trinn.backends.reference import evaluate
from trinn.compiler.costs import estimate
from trinn.compiler.memory import lay_out
from trinn.compiler.plan import Block, Instruction, Operation, Plan, Rule, Within
from trinn.errors import Error, InputError
from trinn.graph import ops
from trinn.graph.ir import Node, Value
from trinn.graph.types import Array, TensorType

Arrays: TypeAlias = Sequence[Array | None]
"""A stage's inputs or outputs. None stands for a value of a branch that is not taken."""


def decisive_inputs(plan: Plan) -> list[bool]:
    """Which inputs a binding depends on by their contents, and not just their shapes."""
    read = {value for rule in plan.rules for value in rule.node.parameters}
    read.update(value for rule in plan.rules if rule.evaluated for value in rule.node.operands)
    return [value in read for value in plan.inputs]


def binding_key(arrays: Arrays, decisive: Sequence[bool]) -> Hashable:
    return tuple(
        None if array is None else (array.shape, array.dtype, array.tobytes()) if matters else array.shape
        for array, matters in zip(arrays, decisive, strict=True)
    )


class _Outcome(NamedTuple):
    """What follows from a rule's input types. With no `outputs`, they are absent."""

    outputs: tuple[TensorType, ...] = ()
    has_work: bool = False
    workspace: int = 0
    seconds: float = 0.0


class Binding:
    """Raises `InputError` if the inputs break a shape rule.

    Equal types are one object here, so that a repeated layer finds its outcome already worked out.
    """

    def __init__(self, plan: Plan, arrays: Arrays, decisive: Sequence[bool]) -> None:
        self.absent: set[Value] = set()
        self._types: dict[Value, TensorType] = {}
        self._distinct: dict[Hashable, TensorType] = {}
        self._postponed: dict[Value, tuple[ops.Op, ops.Types]] = {}
        self._outcomes: dict[Instruction, _Outcome] = {}
        for value, array, matters in zip(plan.inputs, arrays, decisive, strict=True):
            if array is None:
                self._omit([value])
            elif matters:
                self._types[value] = TensorType.of(array.astype(value.dtype))
            else:
                self._types[value] = self._shared(TensorType(value.dtype, array.shape))
        self._apply(plan.rules)
        offsets, self.arena_bytes = lay_out(plan.blocks, self._nbytes)
        self.places = {block.holder: (block.memory, offset) for block, offset in offsets.items()}

    def type_of(self, value: Value) -> TensorType:
        return self._types.get(value) or value.type

    def types_of(self, values: Sequence[Value]) -> list[TensorType]:
        return [self._types.get(value) or value.type for value in values]

    def contents(self, value: Value) -> Array:
        """Of a value that the host works out."""
        return _evaluate(*self._postponed[value])[0] if value in self._postponed else self._types[value].array

    def has_work(self, instruction: Instruction) -> bool:
        return self._outcomes[instruction].has_work

    def workspace_bytes(self, instruction: Instruction) -> int:
        return self._outcomes[instruction].workspace

    def seconds(self, operation: Operation) -> float:
        return sum([self._outcomes[instruction].seconds for instruction in operation.instructions])

    def start_of(self, part: Within, pitch: int) -> int:
        """How many elements into its parent, whose rows are `pitch` apart, a part starts."""
        assert part.axis is not None
        sizes = self.type_of(part.parent).sizes
        start = part.start + sum(tensor.sizes[part.axis] for tensor in self.types_of(part.behind))
        return start if part.axis == len(sizes) - 1 else start * math.prod(sizes[part.axis + 1 : -1]) * pitch

    def _nbytes(self, block: Block) -> int:
        holder = block.holder
        return self._types[holder].nbytes if isinstance(holder, Value) else self._outcomes[holder].workspace

    def _apply(self, rules: Sequence[Rule]) -> None:
        known: dict[Hashable, _Outcome] = {}
        types = self._types
        for rule in rules:
            key = (rule.kind, *map(types.__getitem__, rule.varying))
            if rule.evaluated or (outcome := known.get(key)) is None:
                try:
                    outcome = known[key] = self._work_out(rule)
                except Error as error:
                    raise InputError(f"{rule.node}: {error}") from None
            if len(outcome.outputs) == 1:
                types[rule.node.outputs[0]] = outcome.outputs[0]
            elif outcome.outputs:
                types.update(zip(rule.node.outputs, outcome.outputs, strict=True))
            else:
                self._omit(rule.node.outputs)
            if rule.instruction is not None:
                self._outcomes[rule.instruction] = outcome

    def _work_out(self, rule: Rule) -> _Outcome:
        op, inputs = rule.node.op, self.types_of(rule.node.inputs)
        if self.absent and self._lacks_input(rule.node, inputs):
            return _Outcome()
        outputs = op.infer(inputs)
        if isinstance(op, ops.Switch) and not op.is_open(inputs):
            return _Outcome()
        if rule.evaluated and isinstance(op, ops.Range) and not outputs[0].is_small:
            self._postponed[rule.node.outputs[0]] = op, inputs  # a binding is kept, so it holds nothing large
        elif rule.evaluated:
            return _Outcome(tuple(self._shared(TensorType.of(array)) for array in _evaluate(op, inputs)))
        outputs = tuple(map(self._shared, outputs))
        if rule.instruction is None or all(0 in tensor.sizes for tensor in outputs):
            return _Outcome(outputs)
        kernel, config = rule.instruction.kernel, rule.instruction.backend.config
        return _Outcome(
            outputs, True, kernel.workspace(inputs, outputs), estimate(op, inputs, outputs, config)
        )

    def _shared(self, tensor: TensorType) -> TensorType:
        contents = None if tensor.value is None else tensor.value.tobytes()
        return self._distinct.setdefault((tensor.dtype, tensor.dims, contents), tensor)

    def _lacks_input(self, node: Node, inputs: ops.Types) -> bool:
        if isinstance(node.op, ops.Merge) and node.inputs[0] not in self.absent:
            return node.inputs[node.op.chosen(inputs)] in self.absent
        return not self.absent.isdisjoint(node.inputs)

    def _omit(self, values: Sequence[Value]) -> None:
        """An absent value passes for an empty one wherever a kernel is handed it."""
        self.absent.update(values)
        self._types.update((value, TensorType.of(np.empty(0, value.dtype))) for value in values)


def _evaluate(op: ops.Op, inputs: ops.Types) -> list[Array]:
    if isinstance(op, ops.Measure):
        return [np.array(op.symbols(inputs), np.int64)]
    return evaluate(op, [tensor.array for tensor in inputs])
