"""A plan's types, offsets and costs for one set of input shapes."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, cast

from trinn.backends.interface import Backend
from trinn.backends.tensor import Buffer, Tensor
from trinn.compiler.inference import Inference, Outcome, Shaped
from trinn.compiler.plan import Plan, Slot, View
from trinn.errors import InputError, MemoryLimitError
from trinn.graph.ir import Value
from trinn.graph.types import Array, TensorType

_SHARING_BINDINGS = 64
"""So many share one `Inference`, which would otherwise grow with every shape."""


class Segment(NamedTuple):
    """One buffer of an arena. A memory has more than one only where its `largest_buffer` is too small."""

    memory: Backend
    number: int = 0


class Binder:
    """A binder makes the bindings of a plan. It may be used from several threads.

    Bindings share one `Inference`, so a decoder's step works out only what its longer cache changes.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._inference, self._count = Inference(), itertools.count(1)

    def bind(self, inputs: Sequence[Shaped | None], on_device: Collection[Slot]) -> Binding:
        """Bind the plan to these inputs, or raise `InputError` or `MemoryLimitError`."""
        if not next(self._count) % _SHARING_BINDINGS:
            self._inference = Inference()
        return Binding(self._plan, inputs, on_device, self._inference)


class Binding:
    """A plan's `Layout`, filled in. An input is None where it is a value of a branch that is not taken.

    The slots that are `on_device` are supplied by each request, and take no room in the arena.
    """

    def __init__(
        self, plan: Plan, inputs: Sequence[Shaped | None], on_device: Collection[Slot], inference: Inference
    ) -> None:
        self.plan = plan
        self._layout, self._inference = plan.layout, inference
        self._types = cast("list[TensorType]", plan.layout.known.copy())  # the rules fill in the rest
        self.outcomes = self._apply_rules(inputs)
        """The outcome of each rule."""
        # An absent output gets no buffer, but it may be a view of a value that is computed all the same.
        self.on_device = {slot for slot in on_device if not self.is_absent(slot.value)}
        transfers = {slot.transfer.node: slot.device_root for slot in self.on_device if slot.transfer}
        self.skipped_transfers = {node for node, root in transfers.items() if root is not None}
        self.copying_transfers = transfers.keys() - self.skipped_transfers
        self.seconds = sum(
            [self.outcomes[rule].seconds * count for rule, count in plan.layout.repeats.items()]
        )
        self.arena_bytes: dict[Segment, int] = {}
        self._places = self._stack()
        self.nbytes = sum(self.arena_bytes.values())

    def type_of(self, value: Value) -> TensorType:
        number = self._layout.type_numbers.get(value)
        return value.type if number is None else self._types[number]

    def is_absent(self, value: Value) -> bool:
        return self.type_of(value) in self._inference.absent

    def contents(self, value: Value) -> Array:
        """The contents of a value that the host works out."""
        return self._inference.contents(self.type_of(value))

    def tensors(self, constants: Sequence[Tensor], buffers: Mapping[Segment, Buffer]) -> list[Tensor]:
        """The layout's tensors, in an arena of these buffers."""
        tensors, types, absent = [*constants], self._types, self._inference.absent
        for number, place, channels_first in self._layout.tensors:
            channels_first = channels_first and types[number] not in absent
            if isinstance(place, int):
                segment, offset = self._places[place]
                tensors.append(Tensor(types[number], buffers[segment], offset, None, channels_first))
            elif place is None:
                tensors.append(Tensor(types[number], None, 0, None, channels_first))
            else:
                tensors.append(self._view(types[number], tensors[place.parent], place, channels_first))
        return tensors

    def _view(self, type: TensorType, parent: Tensor, view: View[int], channels_first: bool) -> Tensor:
        if view.axis is None or not type.nbytes:
            return Tensor(type, parent.buffer, parent.offset, None, channels_first)
        start = view.start + sum([self._types[number].sizes[view.axis] for number in view.preceding])
        strides = parent.strides
        offset = parent.offset + start * strides[view.axis] * parent.dtype.itemsize
        return Tensor(type, parent.buffer, offset, strides if view.has_gaps else None, channels_first)

    def _apply_rules(self, inputs: Sequence[Shaped | None]) -> list[Outcome]:
        types, outcomes = self._types, []
        for number, (slot, given) in enumerate(zip(self.plan.inputs, inputs, strict=True)):
            types[number] = self._inference.given(slot.value.dtype, given, slot.is_decisive)
        for rule in self._layout.rules:
            outcome = self._inference.apply(rule, types)
            for number, tensor in zip(rule.results, outcome.results, strict=True):
                if types[number] not in (None, tensor):  # kernels would be given sizes that no rule checked
                    raise InputError(f"{rule.node}: its result must be {types[number]}, but is {tensor}")
                types[number] = tensor
            outcomes.append(outcome)
        return outcomes

    def _stack(self) -> list[tuple[Segment, int]]:
        """Give each allocation a segment and an offset. The order of stacking is safe for any sizes.

        Allocations are stacked as if a memory's segments lay end to end, each as long as a buffer can be.
        """
        supplied = {root for slot in self.on_device for root in slot.roots}
        places: list[tuple[Segment, int]] = []
        ends: list[int] = []
        segment = None
        for memory, number, below, root in self._layout.allocations:
            config, start, index = memory.config, 0, 0
            for lower in below:  # on this hot path, comparisons beat calls of `max`
                if ends[lower] > start:
                    start = ends[lower]
            nbytes = 0 if root in supplied else self._types[number].nbytes
            offset, padded = start, nbytes + -nbytes % config.alignment
            if (largest := config.largest_buffer) is not None and start + padded >= largest:
                require_one_buffer(memory, nbytes)  # then take the first place that is within one segment
                index, offset = divmod(start, largest)
                if offset + nbytes > largest:
                    index, offset = index + 1, 0
                start, padded = index * largest + offset, min(padded, largest - offset)
            if segment is None or segment != (memory, index):
                segment = Segment(memory, index)
            places.append((segment, offset))
            ends.append(start + padded)
            if offset + padded >= self.arena_bytes.get(segment, 0):
                self.arena_bytes[segment] = offset + padded
        return places


def require_one_buffer(memory: Backend, nbytes: int) -> None:
    largest = memory.config.largest_buffer
    if largest is not None and nbytes > largest:
        raise MemoryLimitError(
            f"this request needs {nbytes:,} bytes in one piece, but {memory.id} allocates at most "
            f"{largest:,} at once; send smaller inputs, or load the model on another backend"
        )
