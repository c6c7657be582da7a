"""A plan's types, offsets and costs for one set of input shapes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, TypeAlias, cast

from trinn.backends.interface import Backend
from trinn.backends.tensor import Buffer, Tensor
from trinn.compiler.inference import Inference, Outcome
from trinn.compiler.outline import Outline, Part
from trinn.compiler.plan import Plan
from trinn.errors import MemoryLimitError
from trinn.graph.ir import Value
from trinn.graph.types import Array, TensorType

Arrays: TypeAlias = Sequence[Array | None]
"""A stage's inputs or outputs. None stands for a value of a branch that is not taken."""

SHAPES_KEPT = 64
"""How many bindings a plan remembers, and how many frames an arena does."""


class Bank(NamedTuple):
    """One buffer of an arena. A memory has more than one only where its `largest_buffer` is too small."""

    memory: Backend
    number: int = 0


class Binder:
    """Makes the bindings of a plan whose constants are stored. It may be used from several threads.

    Bindings share one `Inference`, so a decoder's step works out only what its longer cache changes.
    """

    def __init__(self, plan: Plan, constants: Mapping[Value, Tensor]) -> None:
        self._plan, self._constants = plan, constants
        self._outline: Outline | None = None
        self._inference, self._count = Inference(), itertools.count(1)

    def key(self, arrays: Arrays) -> Hashable:
        """Inputs with the same key can share a binding."""
        return tuple(map(_key, arrays, self._plan.decisive))

    def snapshot(self, arrays: Arrays) -> Arrays:
        """The same inputs, of which the caller can no longer change what a binding reads."""
        pairs = zip(arrays, self._plan.decisive, strict=True)
        return [array.copy() if is_decisive and array is not None else array for array, is_decisive in pairs]

    def bind(self, arrays: Arrays) -> Binding:
        """Raises `InputError` if the inputs break a shape rule, or `MemoryLimitError` if no buffer fits."""
        if not next(self._count) % SHAPES_KEPT:  # or it would grow with every shape
            self._inference = Inference()
        if self._outline is not None:
            with suppress(_Unlike):
                return Binding(self._outline, arrays, self._inference)
        outline = self._outline = Outline(self._plan, self._constants, arrays)
        return Binding(outline, arrays, self._inference)


def _key(array: Array | None, is_decisive: bool) -> Hashable:
    if array is None:
        return None
    return (array.shape, array.dtype, array.tobytes()) if is_decisive else array.shape


class _Unlike(Exception):
    """Two types differ that were equal in the request that the outline was learnt from."""


class Binding:
    """Made by a `Binder`. `outcomes` are those of the outline's applications."""

    def __init__(self, outline: Outline, arrays: Arrays, inference: Inference) -> None:
        self.outline = outline
        self._inference = inference
        self._types = cast("list[TensorType]", outline.known.copy())  # the rules fill in the rest
        self.outcomes = self._apply_rules(arrays)
        self.arena_bytes: dict[Bank, int] = {}
        self._places = self._lay_out()

    @cached_property
    def total_seconds(self) -> float:
        return sum(self.outcomes[use.application].seconds for uses in self.outline.uses for use in uses)

    def type_of(self, value: Value) -> TensorType:
        number = self.outline.type_numbers.get(value)
        return value.type if number is None else self._types[number]

    def types_of(self, values: Sequence[Value]) -> list[TensorType]:
        return list(map(self.type_of, values))

    def is_absent(self, value: Value) -> bool:
        return self.type_of(value) in self._inference.absent

    def contents(self, value: Value) -> Array:
        """Of a value that the host works out."""
        return self._inference.contents(self.type_of(value))

    def tensors(self, buffers: Mapping[Bank, Buffer]) -> list[Tensor]:
        """The outline's tensors, in an arena of these buffers."""
        tensors = self.outline.constants.copy()
        for number, shelf, part, channels_first in self.outline.spots:
            tensor = Tensor(self._types[number])
            tensor.channels_first = channels_first and tensor.type not in self._inference.absent
            if shelf is not None:
                bank, tensor.offset = self._places[shelf]
                tensor.buffer = buffers[bank]
            elif part is not None:
                self._place_inside(tensor, tensors[part.parent], part)
            tensors.append(tensor)
        return tensors

    def _place_inside(self, tensor: Tensor, parent: Tensor, part: Part) -> None:
        tensor.buffer, tensor.offset = parent.buffer, parent.offset
        if part.axis is None or 0 in tensor.shape:
            return
        start = part.start + sum([self._types[number].sizes[part.axis] for number in part.preceding])
        if part.axis < len(parent.shape) - 1:
            start *= math.prod(parent.shape[part.axis + 1 : -1]) * parent.pitch
        tensor.offset += start * parent.dtype.itemsize
        tensor.gap = parent.pitch - tensor.shape[-1] if part.has_gaps else 0

    def _apply_rules(self, arrays: Arrays) -> list[Outcome]:
        outline, plan, outcomes = self.outline, self.outline.plan, []
        for value, array, is_decisive in zip(plan.inputs, arrays, plan.decisive, strict=True):
            self._note(outline.type_numbers[value], self._inference.given(value.dtype, array, is_decisive))
        for rule, inputs, results in outline.applications:
            outcome = self._inference.apply(rule, [self._types[number] for number in inputs])
            for number, tensor in zip(results, (*outcome.outputs, outcome.workspace), strict=True):
                self._note(number, tensor)
            outcomes.append(outcome)
        return outcomes

    def _note(self, number: int, tensor: TensorType) -> None:
        if self._types[number] not in (None, tensor):
            raise _Unlike
        self._types[number] = tensor

    def _lay_out(self) -> list[tuple[Bank, int]]:
        """The bank and the offset of each shelf. The order of stacking is safe whatever the sizes.

        Shelves are stacked as if a memory's banks lay end to end, each as long as a buffer can be.
        """
        places: list[tuple[Bank, int]] = []
        ends: list[int] = []
        for memory, number, below in self.outline.shelves:
            start, nbytes = 0, self._types[number].nbytes
            for lower in below:  # on this hot path, comparisons beat calls of `max`
                if ends[lower] > start:
                    start = ends[lower]
            start, bank, offset, nbytes = _settle(memory, start, nbytes)
            places.append((bank, offset))
            ends.append(start + nbytes)
            if offset + nbytes >= self.arena_bytes.get(bank, 0):
                self.arena_bytes[bank] = offset + nbytes
        return places


def _settle(memory: Backend, start: int, nbytes: int) -> tuple[int, Bank, int, int]:
    """The first place from `start` where `nbytes` lie within one bank.

    With it come that bank, the offset in it, and the size with as much padding as the bank has room for.
    """
    alignment, largest = memory.config.alignment, memory.config.largest_buffer
    padded = nbytes + -nbytes % alignment
    if largest is None:
        return start, Bank(memory), start, padded
    if nbytes > largest:
        raise MemoryLimitError(
            f"this request needs {nbytes:,} bytes in one piece, but {memory.id} allocates at most "
            f"{largest:,} at once; send smaller inputs, or load the model on another backend"
        )
    number, offset = divmod(start, largest)
    if offset + nbytes > largest:
        number, offset = number + 1, 0
    return number * largest + offset, Bank(memory, number), offset, min(padded, largest - offset)
