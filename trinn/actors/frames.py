"""Arenas, and the tensors and tasks that a binding has in one."""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np

from trinn.actors.copying import copy_into, copy_of
from trinn.backends.interface import Backend
from trinn.backends.tensor import Buffer, Tensor
from trinn.compiler.binding import Arrays, Binding
from trinn.compiler.plan import Instruction, Operation, Plan, Within
from trinn.graph.ir import Node, Value
from trinn.graph.types import Array, TensorType

SHAPES_KEPT = 64
"""How many bindings a plan remembers, and how many frames an arena does."""

_NO_BYTES = TensorType(np.dtype(np.uint8), (0,))

Item = TypeVar("Item")


class Recent(Generic[Item]):
    """A cache that forgets what was used longest ago."""

    def __init__(self) -> None:
        self._items: dict[Hashable, Item] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._items

    def get(self, key: Hashable) -> Item | None:
        if key in self._items:
            self._items[key] = self._items.pop(key)
        return self._items.get(key)

    def put(self, key: Hashable, item: Item) -> Item:
        self._items[key] = item
        if len(self._items) > SHAPES_KEPT:
            del self._items[next(iter(self._items))]
        return item


@dataclass(eq=False)
class Arena:
    """All the memory of one request: a buffer in each memory that its plan uses."""

    buffers: dict[Backend, Buffer]
    frames: Recent[Frame] = field(default_factory=Recent)
    last_lease: int = 0

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers.values())

    def fits(self, binding: Binding) -> bool:
        return all(self.buffers[memory].nbytes >= nbytes for memory, nbytes in binding.arena_bytes.items())


class Recording(NamedTuple):
    """An operation's task in a frame, its steps, the node behind each, and the tensors for each follower."""

    task: Any
    steps: list[Any]
    nodes: list[Node]
    seconds: float
    parcels: list[dict[Value, Tensor]]


class Frame:
    """A binding in an arena. It outlives its request, so the next one of its shape binds nothing."""

    def __init__(
        self,
        plan: Plan,
        binding: Binding,
        buffers: Mapping[Backend, Buffer],
        constants: Mapping[Value, Tensor],
    ) -> None:
        self.binding = binding
        self.recordings: dict[Operation, Recording] = {}
        self._plan, self._buffers, self._tensors = plan, buffers, dict(constants)
        positions = {value: position for position, value in enumerate(plan.inputs)}
        fed = [(value, self.tensor(value).array) for value in plan.fed if value not in binding.absent]
        self._inputs = [(positions[value], view) for value, view in fed if value in positions]
        self._worked_out = [(value, view) for value, view in fed if value not in positions]
        self._outputs = [
            None if value in binding.absent else self.tensor(value).array for value in plan.outputs
        ]

    def write_inputs(self, arrays: Arrays, skip: Container[int] = ()) -> None:
        for position, view in self._inputs:
            if position not in skip:
                copy_into(view, cast("Array", arrays[position]))
        for value, view in self._worked_out:
            view[...] = self.binding.contents(value)

    def read_outputs(self, skip: Container[int] = ()) -> Arrays:
        return [
            view if view is None or at in skip else copy_of(view) for at, view in enumerate(self._outputs)
        ]

    def tensor(self, value: Value) -> Tensor:
        if value in self._tensors:
            return self._tensors[value]
        if value not in self._plan.within:
            tensor = self._tensors[value] = self._whole(value)
            return tensor
        nested = [value]  # in a loop, since Concats may nest deeper than Python recurses
        while (
            parent := self._plan.within[nested[-1]].parent
        ) in self._plan.within and parent not in self._tensors:
            nested.append(parent)
        for inner in reversed(nested):
            self._tensors[inner] = self._inside(inner, self._plan.within[inner])
        return self._tensors[value]

    def workspace(self, instruction: Instruction) -> Tensor:
        if instruction not in self.binding.places:
            return Tensor(_NO_BYTES, self.tensor(instruction.node.outputs[0]).buffer)
        raw = TensorType(_NO_BYTES.dtype, (self.binding.workspace_bytes(instruction),))
        memory, offset = self.binding.places[instruction]
        return Tensor(raw, self._buffers[memory], offset)

    def _whole(self, value: Value) -> Tensor:
        memory, offset = self.binding.places[value]
        return self._at(value, self._buffers[memory], offset)

    def _inside(self, value: Value, within: Within) -> Tensor:
        parent = self.tensor(within.parent)
        if within.axis is None or 0 in self.binding.type_of(value).sizes:
            return self._at(value, parent.buffer, parent.offset)
        offset = parent.offset + self.binding.start_of(within, parent.pitch) * parent.dtype.itemsize
        gap = parent.pitch - self.binding.type_of(value).sizes[-1] if within.has_gaps else 0
        return self._at(value, parent.buffer, offset, gap)

    def _at(self, value: Value, buffer: Buffer | None, offset: int, gap: int = 0) -> Tensor:
        channels_first = value in self._plan.channels_first and value not in self.binding.absent
        return Tensor(self.binding.type_of(value), buffer, offset, gap, channels_first)
