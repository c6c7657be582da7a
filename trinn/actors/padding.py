"""Which calls of different lengths are worth one run, and how their inputs grow and their outputs shrink."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from trinn.graph.types import Array


class Buckets:
    """Sorts lengths into numbered buckets for the CPU, where padding costs as much as any other position.

    What a merged call saves there is one pass over the weights, which takes as long as a few positions.
    """

    waits: ClassVar[bool] = False
    """Whether a call waits for company even though the model could run it."""

    allowance: ClassVar[int] = 2
    """The positions of padding that a run may have for each call that joins its first."""

    enough: ClassVar[float] = 256
    """A run of this many positions gains nothing from more, and its tensors would leave the cache."""

    neighbours: ClassVar[Sequence[int]] = (0, -1, 1, -2, 2, -3, 3, -4, 4, -5, 5, -6, 6)
    """Where a run looks for calls, from the bucket of its first."""

    def number(self, length: int) -> int:
        return length

    def rounded(self, rows: int, length: int) -> tuple[int, int]:
        """The sizes that a run is given, if it needs these."""
        return rows, length


class CoarseBuckets(Buckets):
    """Buckets for a GPU, where a run costs as much as hundreds of positions, and a new shape several runs."""

    waits, allowance, enough, neighbours = True, 128, math.inf, (0, -1, -2, -3, 1, -4, 2, 3)

    def number(self, length: int) -> int:
        return (length - 1).bit_length()

    def rounded(self, rows: int, length: int) -> tuple[int, int]:
        """A power of two, and a multiple of 16 or of an eighth of the next such power."""
        step = max(16, (1 << self.number(length)) // 8)
        return 1 << self.number(rows), length + -length % step


class Form(NamedTuple):
    """What follows from the shapes of a call's inputs."""

    rows: int
    length: int
    bucket: int

    kind: Hashable
    """Calls of one kind can be merged."""

    corners: Sequence[tuple[slice, ...]]
    """The part that each input takes of its rows in a run."""

    cuts: Sequence[tuple[slice, ...]]
    """The part of each output's rows that is not padding."""


@dataclass(frozen=True)
class Padding:
    """The inputs at the positions in `fills` grow along `axis`. `carried` has each output's axes that do."""

    axis: int
    fills: Mapping[int, Array]
    carried: Sequence[Sequence[int]]
    buckets: Buckets

    def form(self, *shapes: tuple[int, ...]) -> Form | None:
        """Describe a call. Give None if it is empty, or its inputs differ in their rows or their length."""
        rows, *others = {shape[0] for shape in shapes}
        length, *other_lengths = {shapes[position][self.axis] for position in self.fills} or {1}
        if others or other_lengths or not rows * length:
            return None
        kind = tuple(self.shape(position, shape, 0) for position, shape in enumerate(shapes))
        corners = [tuple(map(slice, shape[1:])) for shape in shapes]
        return Form(rows, length, self.buckets.number(length), kind, corners, self.cuts(length))

    def cuts(self, length: int) -> list[tuple[slice, ...]]:
        """For each output, the index that leaves out what padding beyond `length` gave it."""
        return [
            tuple(slice(length if axis in axes else None) for axis in range(max(axes, default=0) + 1))
            for axes in self.carried
        ]

    def shape(self, position: int, shape: tuple[int, ...], length: int) -> tuple[int, ...]:
        """The shape of one row of an input, once it is padded to `length`."""
        if position not in self.fills:
            return shape[1:]
        return *shape[1 : self.axis], length, *shape[self.axis + 1 :]

    def blank(self, position: int, array: Array, rows: int, length: int) -> Array:
        """An input for a whole run, which holds nothing but padding yet."""
        shape, dtype = (rows, *self.shape(position, array.shape, length)), array.dtype.newbyteorder("=")
        fill = self.fills.get(position)
        return np.empty(shape, dtype) if fill is None else np.full(shape, fill, dtype)

    def can_trim(self, outputs: Sequence[Array], length: int) -> bool:
        """Whether outputs have the padded `length` wherever those of the samples at load had."""
        pairs = zip(outputs, self.carried, strict=False)
        return all(output.shape[axis] == length for output, axes in pairs for axis in axes)


NO_PADDING = Padding(1, {}, (), Buckets())
