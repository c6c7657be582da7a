"""Arenas, and the tensors and tasks that a binding has in one."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from trinn.backends.tensor import Buffer, Tensor
from trinn.compiler.binding import Binding, Segment
from trinn.compiler.plan import Operation, Plan, Slot
from trinn.graph.ir import Node, Value
from trinn.graph.types import Array

Item = TypeVar("Item")

FEWEST_SHAPES, MOST_SHAPES, SHAPES_BYTES = 8, 256, 40_000_000


def shapes_kept(plan: Plan) -> int:
    """How many bindings a plan remembers, and how many frames each of its arenas does.

    A shape takes about 2.5 kB a rule and 0.6 kB an instruction. A text encoder's are small, and it meets many
    lengths. A decoder's are large and do not recur, and each full garbage collection would stop the loop to
    walk through them all.
    """
    nbytes = 2500 * len(plan.layout.rules) + 600 * plan.layout.repeats.total()
    return max(min(SHAPES_BYTES // max(nbytes, 1), MOST_SHAPES), FEWEST_SHAPES)


class Recent(dict[Hashable, Item], Generic[Item]):
    """A cache that forgets what was used longest ago."""

    def find(self, key: Hashable) -> Item | None:
        if (item := self.pop(key, None)) is not None:
            self[key] = item
        return item

    def add(self, key: Hashable, item: Item, limit: int) -> Item:
        self[key] = item
        if len(self) > limit:
            del self[next(iter(self))]
        return item


class Arena:
    """All the memory of one request: a buffer for each segment of each memory that its plan uses."""

    def __init__(self, buffers: dict[Segment, Buffer]) -> None:
        self.buffers = buffers
        self.nbytes = sum(buffer.nbytes for buffer in buffers.values())
        self.frames = Recent[Frame]()
        self.last_lease = 0

    def fits(self, binding: Binding) -> bool:
        return all(
            segment in self.buffers and self.buffers[segment].nbytes >= nbytes
            for segment, nbytes in binding.arena_bytes.items()
        )

    def free(self) -> None:
        for frame in self.frames.values():
            frame.clear()
        for (memory, _), buffer in self.buffers.items():
            memory.free(buffer)


@dataclass(eq=False, slots=True)
class Recording:
    """An operation's task in a frame, its steps, and the node behind each."""

    task: Any
    steps: list[Any]
    nodes: Sequence[Node] = ()
    seconds: float = 0.0

    received: Mapping[int, Tensor] = field(default_factory=dict)
    """The tensors from messages that the steps now point to."""

    results: Sequence[Mapping[int, Tensor]] = ()
    """The tensors to send to each follower."""


class Frame:
    """A binding in an arena. It outlives its request, so the next one of its shape binds nothing.

    `inputs` and `outputs` have the arena's array for each slot, or None if the host has none. `slots` has
    the tensors that lie in any slot, by number, for a request that supplies no buffers of its own.
    """

    def __init__(
        self, binding: Binding, constants: Sequence[Tensor], buffers: Mapping[Segment, Buffer]
    ) -> None:
        self.binding = binding
        self.tensors = binding.tensors(constants, buffers)
        self.recordings: dict[Operation, Recording] = {}
        self._moved: dict[Value, tuple[Buffer, dict[int, Tensor]]] = {}
        plan = binding.plan
        for slot in (*plan.inputs, *plan.outputs):
            self._share(slot)
        self.slots = {number: self.tensors[number] for number in plan.layout.in_slots}
        self.inputs, self.outputs = list(map(self._array, plan.inputs)), list(map(self._array, plan.outputs))
        self.worked_out = [
            (value, self.tensor(value).array) for value in plan.worked_out if not binding.is_absent(value)
        ]
        self.slot_bytes = sum(array.nbytes for array in self.inputs + self.outputs if array is not None)

    def clear(self) -> None:
        """Drop the arrays and tasks that keep host memory alive, since a traceback may keep the frame."""
        self.recordings, self.inputs, self.outputs, self.worked_out = {}, [], [], []
        self.tensors, self.slots = [], {}

    def tensor(self, value: Value) -> Tensor:
        return self.tensors[self.binding.plan.layout.tensor_number(value)]

    def moved(self, root: Value, buffer: Buffer) -> dict[int, Tensor]:
        """Give the tensors that lie in `root`, as they are if it lies at the start of `buffer`.

        For the same buffer as last time they are the same objects, so that no task is relocated.
        """
        if (last := self._moved.get(root)) and last[0] is buffer:
            return last[1]
        moved, start = {}, self.tensor(root).offset
        for number in self.binding.plan.layout.sharers[root]:
            old = self.tensors[number]
            moved[number] = Tensor(old.type, buffer, old.offset - start, old.view_strides, old.channels_first)
        self._moved[root] = buffer, moved
        return moved

    def _share(self, slot: Slot) -> None:
        """Lay a slot over the other end of its transfer, if the host can see that. Then no byte moves."""
        if slot.device_root is None or slot in self.binding.on_device or slot.device_root.is_constant:
            return
        twin = self.tensor(slot.device_root)
        if twin.buffer is not None and twin.buffer.on_host is not None:
            memory = twin.buffer.on_host[twin.offset :]
            buffer = Buffer(memory, memory.size, memory.ctypes.data)
            for number, tensor in self.moved(slot.root, buffer).items():
                self.tensors[number] = tensor

    def _array(self, slot: Slot) -> Array | None:
        is_there = slot.is_in_memory and slot not in self.binding.on_device
        return self.tensor(slot.value).array if is_there and not self.binding.is_absent(slot.value) else None
