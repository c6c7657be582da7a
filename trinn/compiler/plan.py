"""A compiled stage: what the actors run, for any input sizes."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from trinn.backends.interface import Backend, Kernel
from trinn.graph.ir import Node, Value
from trinn.graph.types import Array


@dataclass(eq=False)
class Instruction:
    """A node with its backend's kernel. `needs` says which instructions write the values that it reads."""

    node: Node
    backend: Backend
    kernel: Kernel
    reason: str
    seconds: float
    needs: dict[Instruction, list[Value]] = field(default_factory=dict)


@dataclass(eq=False)
class Operation:
    """What one op actor fires: instructions that run in order on one backend.

    `after` holds the operations that it waits for, with the values that each sends it. `ancestors` has
    a bit for the index of each operation that always ends before it starts.
    """

    index: int
    instructions: list[Instruction]
    after: dict[Operation, list[Value]] = field(default_factory=dict)
    ancestors: int = 0
    critical_path: float = 0.0

    @property
    def backend(self) -> Backend:
        return self.instructions[0].backend

    @property
    def seconds(self) -> float:
        return sum(instruction.seconds for instruction in self.instructions)

    @cached_property
    def name(self) -> str:
        """The name of its first source operator."""
        nodes = [instruction.node for instruction in self.instructions]
        return next((node.sources[0].name for node in nodes if node.sources), nodes[0].op.name)

    def wait_for(self, other: Operation, values: list[Value]) -> None:
        self.after.setdefault(other, []).extend(values)
        self.ancestors |= other.ancestors | 1 << other.index


class Within(NamedTuple):
    """Says that a value has no bytes of its own, but lies in `parent`.

    With no `axis` it is all of it. Otherwise it is a part, which starts along that axis at `start` plus
    the sizes of the `preceding` values. If it `has_gaps`, its rows are as far apart as its parent's.
    """

    parent: Value
    axis: int | None = None
    start: int = 0
    preceding: tuple[Value, ...] = ()
    has_gaps: bool = False


@dataclass(eq=False)
class Block:
    """A range of an arena: a value's bytes, or an instruction's workspace. It lies above those `below`."""

    holder: Value | Instruction
    memory: Backend
    nominal_bytes: int
    nominal_offset: int = 0
    below: list[Block] = field(default_factory=list)


class Rule(NamedTuple):
    """A node for binding to apply, and if `evaluated`, to work out on the host too.

    Rules of one `kind` have the same op, kind of kernel and constants but for weights, as repeated
    layers do. Where their `varying` inputs have the same types, so has all that follows from them.
    """

    node: Node
    instruction: Instruction | None
    evaluated: bool
    kind: int
    varying: list[int]


class Constant(NamedTuple):
    memory: Backend
    array: Array


@dataclass(eq=False)
class Plan:
    inputs: list[Value]
    decisive: list[bool]
    """Which inputs a binding depends on by their contents, and not just their shapes."""

    outputs: list[Value]
    operations: list[Operation]

    rules: list[Rule]
    """One for each node, in topological order."""

    fed: list[Value]
    """The inputs and host results that are copied into each request's arena."""

    within: dict[Value, Within]
    channels_first: set[Value]

    blocks: list[Block]
    """Each comes after those below it."""

    constants: dict[Value, Constant]
    """Handed over to the TensorManager at load."""

    free: list[tuple[Node, str]]
    """The nodes that copy nothing, and why."""
