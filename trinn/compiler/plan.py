"""A compiled stage: what the actors run, for any input sizes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

from trinn.backends.interface import Backend, Kernel
from trinn.graph.ir import Node, Value
from trinn.graph.types import Array

if TYPE_CHECKING:
    from trinn.compiler.layout import Layout

Name = TypeVar("Name", Value, int)

Stow: TypeAlias = Callable[[Array], Any]
"""Takes a constant once it is packed, and gives what a plan holds for it: itself, or its place in a file."""


@dataclass(eq=False)
class Instruction:
    """A node with its backend's kernel. `needs` says which instructions write the values that it reads."""

    node: Node
    backend: Backend
    kernel: Kernel
    reason: str
    seconds: float
    needs: dict[Instruction, list[Value]] = field(default_factory=dict)

    rule: int = 0
    tensors: list[int] = field(default_factory=list)
    """Its numbers in the plan's `Layout`: of its rule, and of its inputs, its outputs and its workspace."""

    has_gaps: bool = False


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
    name: str = ""
    """The name of its first source operator, or else of its first op."""

    @property
    def backend(self) -> Backend:
        return self.instructions[0].backend

    @property
    def seconds(self) -> float:
        return sum(instruction.seconds for instruction in self.instructions)

    def wait_for(self, other: Operation, values: list[Value]) -> None:
        self.after.setdefault(other, []).extend(values)
        self.ancestors |= other.ancestors | 1 << other.index


class View(NamedTuple, Generic[Name]):
    """A value that has no bytes of its own, but lies in `parent`.

    With no `axis` it is all of it. Otherwise it is a part, which starts along that axis at `start` plus
    the sizes of the `preceding` values. If it `has_gaps`, it has its parent's strides.
    """

    parent: Name
    axis: int | None = None
    start: int = 0
    preceding: tuple[Name, ...] = ()
    has_gaps: bool = False


@dataclass(eq=False)
class Allocation:
    """A range of an arena: a value's bytes, or an instruction's workspace. It lies above those `below`."""

    holder: Value | Instruction
    memory: Backend
    nominal_bytes: int
    nominal_offset: int = 0
    below: list[Allocation] = field(default_factory=list)


@dataclass(eq=False)
class Slot:
    """An input or an output of a plan. It lies in the arena, unless a request supplies a buffer for it."""

    value: Value
    root: Value
    """The value in host memory that owns its bytes."""

    is_decisive: bool = False
    """Whether a binding depends on its contents, and not just on its shape."""

    is_in_memory: bool = True
    """Whether it has bytes at all. An input that no kernel reads has none."""

    takes_arrays: bool = False
    """Whether the kernels can work on a caller's array where it lies."""

    transfer: Instruction | None = None
    """The one upload or download that touches it, if a buffer on that device may be supplied instead."""

    device_root: Value | None = None
    """The other end of that transfer, if the kernels can work on such a buffer where it lies. If they
    cannot, the transfer becomes a copy within the device."""

    @property
    def roots(self) -> list[Value]:
        """The values that a buffer on the device takes the place of."""
        return [self.root] if self.device_root is None else [self.root, self.device_root]


class Constant(NamedTuple):
    memory: Backend
    array: Array


@dataclass(eq=False)
class Plan:
    inputs: list[Slot]
    outputs: list[Slot]
    operations: list[Operation]

    worked_out: list[Value]
    """The values that the host works out, and writes into each request's arena."""

    views: dict[Value, View[Value]]

    allocations: list[Allocation]
    """The ranges of the arena, each listed after those below it."""

    layout: Layout

    constants: dict[Value, Constant]
    """The arrays that are handed over to the TensorManager at load."""

    free: list[tuple[Node, str]]
    """The nodes that copy nothing, and why."""
