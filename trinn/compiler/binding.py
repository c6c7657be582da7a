"""A plan's types, offsets and costs for one set of input shapes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import TypeAlias

import numpy as np

from trinn.backends.reference import evaluate
from trinn.compiler.costs import estimate
from trinn.compiler.memory import lay_out
from trinn.compiler.plan import Block, Instruction, Operation, Plan, Within
from trinn.errors import Error, InputError
from trinn.graph import ops
from trinn.graph.ir import Node, Value
from trinn.graph.types import Array, TensorType

Arrays: TypeAlias = Sequence[Array | None]
"""A stage's inputs or outputs. None stands for a value of a branch that is not taken."""


def decisive_inputs(plan: Plan) -> list[bool]:
    """Which inputs a binding depends on by their contents, and not just their shapes."""
    read = {value for node in plan.rules for value in node.parameters}
    read.update(value for node in plan.host for value in node.operands)
    return [value in read for value in plan.inputs]


def binding_key(arrays: Arrays, decisive: Sequence[bool]) -> Hashable:
    return tuple(
        None if array is None else (array.shape, array.dtype, array.tobytes()) if matters else array.shape
        for array, matters in zip(arrays, decisive, strict=True)
    )


class Binding:
    """Raises `InputError` if the inputs break a shape rule."""

    def __init__(self, plan: Plan, arrays: Arrays, decisive: Sequence[bool]) -> None:
        self._types: dict[Value, TensorType] = {}
        self.absent: set[Value] = set()
        for value, array, matters in zip(plan.inputs, arrays, decisive, strict=True):
            if array is None:
                self._omit([value])
            else:
                self._types[value] = TensorType(
                    value.dtype, array.shape, array.astype(value.dtype) if matters else None
                )
        for node in plan.rules:
            try:
                self._apply(node, evaluated=node in plan.host)
            except Error as error:
                raise InputError(f"{node}: {error}") from None

        self._workspaces: dict[Instruction, int] = {}
        self._seconds: dict[Operation, float] = {}
        offsets, self.arena_bytes = lay_out(plan.blocks, self._nbytes)
        self.places = {block.holder: (block.memory, offset) for block, offset in offsets.items()}

    def type_of(self, value: Value) -> TensorType:
        return self._types.get(value) or value.type

    def types_of(self, values: Sequence[Value]) -> list[TensorType]:
        return [self._types.get(value) or value.type for value in values]

    def has_work(self, instruction: Instruction) -> bool:
        return any(0 not in tensor.sizes for tensor in self.types_of(instruction.node.outputs))

    def workspace_bytes(self, instruction: Instruction) -> int:
        return self._workspaces.get(instruction, 0)

    def seconds(self, operation: Operation) -> float:
        if operation not in self._seconds:
            self._seconds[operation] = sum(map(self._estimate, operation.instructions))
        return self._seconds[operation]

    def start_of(self, part: Within, pitch: int) -> int:
        """How many elements into its parent, whose rows are `pitch` apart, a part starts."""
        assert part.axis is not None
        sizes = self.type_of(part.parent).sizes
        start = part.start + sum(tensor.sizes[part.axis] for tensor in self.types_of(part.behind))
        return start if part.axis == len(sizes) - 1 else start * math.prod(sizes[part.axis + 1 : -1]) * pitch

    def _estimate(self, instruction: Instruction) -> float:
        node = instruction.node
        if not self.has_work(instruction):
            return 0.0
        return estimate(
            node.op, self.types_of(node.inputs), self.types_of(node.outputs), instruction.backend.config
        )

    def _nbytes(self, block: Block) -> int:
        if isinstance(block.holder, Value):
            return self.type_of(block.holder).nbytes
        instruction, node = block.holder, block.holder.node
        if self.has_work(instruction):
            inputs, outputs = self.types_of(node.inputs), self.types_of(node.outputs)
            self._workspaces[instruction] = instruction.kernel.workspace(inputs, outputs)
        return self.workspace_bytes(instruction)

    def _apply(self, node: Node, *, evaluated: bool) -> None:
        op, inputs = node.op, self.types_of(node.inputs)
        if self.absent and self._lacks_input(node, inputs):
            return self._omit(node.outputs)
        outputs = op.infer(inputs)
        if isinstance(op, ops.Switch) and not op.is_open(inputs):
            return self._omit(node.outputs)
        if evaluated:
            outputs = tuple(map(TensorType.of, _evaluate(op, inputs)))
        return self._types.update(zip(node.outputs, outputs, strict=True))

    def _lacks_input(self, node: Node, inputs: ops.Types) -> bool:
        if isinstance(node.op, ops.Merge) and node.inputs[0] not in self.absent:
            return node.inputs[node.op.chosen(inputs)] in self.absent
        return not self.absent.isdisjoint(node.inputs)

    def _omit(self, values: Sequence[Value]) -> None:
        """An absent value passes for an empty one, so its instruction has no work."""
        self.absent.update(values)
        self._types.update((value, TensorType.of(np.empty(0, value.dtype))) for value in values)


def _evaluate(op: ops.Op, inputs: ops.Types) -> list[Array]:
    if isinstance(op, ops.Measure):
        return [np.array(op.symbols(inputs), np.int64)]
    return evaluate(op, [tensor.array for tensor in inputs])
