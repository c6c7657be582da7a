"""The linker that the fast backends share.

A kernel plans its native calls on slots, which are tensors that have no address yet. The result is a
template: commands and their arguments as 64-bit words, with a relocation for each word that an address goes
into. Linking joins the templates of a task into one command list, and fills those words in.
"""

from __future__ import annotations

from abc import abstractmethod
from array import array
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias, cast

from trinn.backends.interface import Kernel
from trinn.backends.tensor import Buffer, Tensor

WORD = 8

DATA, ADDRESS, OFFSET, BUFFER, OTHER_BUFFER = range(5)
"""What a relocation writes, before its addend is added:

DATA          the address of the step's own data
ADDRESS       the address of a slot's tensor, in host memory
OFFSET        the offset of a slot's tensor in its buffer
BUFFER        the address of a slot's buffer
OTHER_BUFFER  the same, or 0 if it is also the buffer of the slot that the addend names
"""

Relocation: TypeAlias = tuple[int, int, int, int]
"""The index of a word, what to write there, the slot, and the addend."""


class Address:
    """The address of a slot's tensor, plus `offset` bytes. Kernels use it as they would a number."""

    __slots__ = "offset", "slot"

    def __init__(self, slot: int, offset: int = 0) -> None:
        self.slot, self.offset = slot, offset

    def __add__(self, nbytes: int) -> Address:
        return Address(self.slot, self.offset + nbytes) if nbytes else self

    def __sub__(self, nbytes: int) -> Address:
        return self + -nbytes


@cache
def slot_buffer(slot: int) -> Buffer:
    return Buffer(slot, 0, cast("int", Address(slot)))


def slots(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors with the types and strides of these. The handle of each one's buffer is its position."""
    return [
        Tensor(tensor.type, tensor.buffer and slot_buffer(slot), 0, tensor.view_strides)
        for slot, tensor in enumerate(tensors)
    ]


class Template:
    """The `commands` that compute one node, and the `data` that they point to, for tensors at any address."""

    def __init__(self) -> None:
        self.commands, self.data = array("q"), array("q")
        self.command_relocations: list[Relocation] = []
        self.data_relocations: list[Relocation] = []
        self.retained: list[object] = []
        """Whatever else the words point to, which must live as long as they do."""

    def __call__(self, tensors: Sequence[Tensor]) -> Step:
        return tuple.__new__(Step, (self, tensors))  # this spares each step a call of Python


class Step(NamedTuple):
    """A template, and a tensor for each of its slots."""

    template: Any
    tensors: Sequence[Tensor]


class RelocatableKernel(Kernel):
    """A kernel that plans a `Template`, and leaves all addresses to the linker."""

    @abstractmethod
    def plan(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> Template:
        """Plan the commands for these slots."""

    def template(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> Template:
        tensors = slots([*inputs, *outputs, workspace])
        return self.plan(tensors[: len(inputs)], tensors[len(inputs) : -1], tensors[-1])

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> Step:
        return Step(self.template(inputs, outputs, workspace), [*inputs, *outputs, workspace])


class CommandList:
    """Linked steps. `words` holds all their commands, then the `ending`, and then all their data."""

    def __init__(self, steps: Sequence[Step], ending: Sequence[int] = ()) -> None:
        self.steps = list(steps)
        self.words = words = array("q")
        self.command_starts: list[int] = []
        self.data_starts: list[int] = []
        for template, _ in steps:
            self.command_starts.append(len(words))
            words += template.commands
        words.extend(ending)
        for template, _ in steps:
            self.data_starts.append(len(words))
            words += template.data
        self.address = words.buffer_info()[0]
        self._link(range(len(steps)))

    def relocate(self, steps: Sequence[Step], changed: Collection[int]) -> bool:
        """Point the `changed` steps to their new tensors, or answer False if they need other templates."""
        for position in changed:
            if steps[position].template is not self.steps[position].template:
                return False
            self.steps[position] = steps[position]
        self._link(changed)
        return True

    def _link(self, positions: Iterable[int]) -> None:
        words = memoryview(self.words)  # it stores quicker than an array does
        for position in positions:
            template, tensors = self.steps[position]
            data = self.data_starts[position]
            data_address = self.address + data * WORD
            for start, relocations in (
                (self.command_starts[position], template.command_relocations),
                (data, template.data_relocations),
            ):
                for index, kind, slot, addend in relocations:
                    if kind == DATA:
                        words[start + index] = data_address + addend
                    elif kind == ADDRESS:
                        words[start + index] = tensors[slot].address + addend
                    elif kind == OFFSET:
                        words[start + index] = tensors[slot].offset + addend
                    elif kind == BUFFER or tensors[slot].buffer is not tensors[addend].buffer:
                        words[start + index] = tensors[slot].buffer.address
                    else:
                        words[start + index] = 0
