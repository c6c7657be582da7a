"""Binds a kernel once for all the layers that repeat it.

The kernel is bound to stand-ins, whose addresses lie far above any memory and say which tensor they are.
A step is then a copy of the packed arguments, with real addresses put in.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

from trinn.backends.cpu.native import Call
from trinn.backends.cpu.records import Packed
from trinn.backends.interface import Pattern, Repeatable
from trinn.backends.tensor import Buffer, Tensor

_SPACING = 1 << 50
"""Between the stand-ins. A process's own addresses are below 2 ** 48."""

_MOST_TENSORS = (1 << 63) // _SPACING - 2


class Relocatable(Repeatable):
    """For a kernel that puts the addresses of tensors only in those fields of records that are pointers."""

    def pattern(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor
    ) -> Pattern | None:
        if len(inputs) + len(outputs) > _MOST_TENSORS:
            return None
        *stand_ins, scratch = [
            Tensor(tensor.type, Buffer(None, 0, number * _SPACING) if tensor.buffer else None, 0, tensor.gap)
            for number, tensor in enumerate((*inputs, *outputs, workspace), 1)
        ]
        return _Relocation(self.bind(stand_ins[: len(inputs)], stand_ins[len(inputs) :], scratch)).step


class _Relocation:
    """All the records of some calls in one block of words, and those of the words that must move."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls, self._words = calls, array("q")
        self._starts: dict[int, int] = {}
        """Where in the block each record went, in bytes, by its address."""
        pointers: list[int] = []
        for call in calls:
            for table in call.tables:
                if isinstance(table, Packed) and table.pointers and table.address not in self._starts:
                    pointers += [len(self._words) + position for position in table.pointers]
                    self._starts[table.address] = self._words.itemsize * len(self._words)
                    self._words += table.words

        self._to_records: list[tuple[int, int]] = []
        self._to_tensors: list[tuple[int, int, int]] = []
        for position in pointers:
            target = self._words[position]
            if target in self._starts:
                self._to_records.append((position, self._starts[target]))
            elif number := (target + _SPACING // 2) // _SPACING:
                self._to_tensors.append((position, number - 1, target - number * _SPACING))

    def step(self, tensors: Sequence[Any]) -> list[Call]:
        """This runs for every layer at every new shape, so it even spares itself `Tensor.address`."""
        words = self._words[:]
        start, _ = words.buffer_info()
        for position, offset in self._to_records:
            words[position] = start + offset
        for position, number, offset in self._to_tensors:
            words[position] = tensors[number].buffer.address + tensors[number].offset + offset
        calls, kept = [], (words, self._calls)
        for kernel, arguments, tiles, _ in self._calls:
            calls.append(Call(kernel, start + self._starts[arguments], tiles, kept))
        return calls
