"""Sequences of tensors. The core has only tensors, so a sequence exists only while a model is imported."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from trinn.errors import ModelError
from trinn.graph import builder, control
from trinn.graph.composites import checked_indices, where_less
from trinn.graph.control import Enter, Iteration
from trinn.graph.ir import Value, constant
from trinn.graph.onnx.compounds import Compound, declared_type
from trinn.graph.types import INT64, DType

_END = np.iinfo(INT64).max


@dataclass(frozen=True)
class Tensors(Compound):
    """A sequence. `parts` are the values that it is made of, and positions are int64 scalars."""

    parts: tuple[Value, ...]

    @property
    def declared(self) -> onnx.TypeProto:
        return onnx.helper.make_sequence_type_proto(declared_type(constant([], self.dtype)))

    @property
    @abstractmethod
    def length(self) -> Value: ...

    @abstractmethod
    def at(self, position: Value) -> Value: ...

    @abstractmethod
    def packed(self) -> Packed: ...

    def with_inserted(self, x: Value, position: Value | None) -> Tensors:
        return self.packed().with_inserted(x, position)

    def without(self, position: Value) -> Tensors:
        return self.packed().without(position)


class Listed(Tensors):
    """Its parts are its tensors, so it costs nothing while the positions are known at load."""

    @property
    def length(self) -> Value:
        return constant(len(self.parts), INT64)

    def at(self, position: Value) -> Value:
        return self.parts[self._index(position)] if position.is_constant else self.packed().at(position)

    def packed(self) -> Packed:
        return functools.reduce(Packed.with_inserted, self.parts, Packed.empty(self.dtype))

    def with_inserted(self, x: Value, position: Value | None) -> Tensors:
        if position is not None and not position.is_constant:
            return super().with_inserted(x, position)
        index = len(self.parts) if position is None else self._index(position, or_end=True)
        return replace(self, parts=(*self.parts[:index], x, *self.parts[index:]))

    def without(self, position: Value) -> Tensors:
        if not position.is_constant:
            return super().without(position)
        index = self._index(position)
        return replace(self, parts=self.parts[:index] + self.parts[index + 1 :])

    def _index(self, position: Value, *, or_end: bool = False) -> int:
        (index,), count = position.type.integers(), len(self.parts)
        if not -count <= index < count + or_end:
            raise ModelError(f"position {index} is out of range for a sequence of {count}")
        return index + count if index < 0 else index


@dataclass(frozen=True)
class Computed(Tensors):
    """Its first part is its length. `element` makes a tensor from a position and the other parts."""

    element: Callable[..., Value]

    @property
    def length(self) -> Value:
        return self.parts[0]

    def at(self, position: Value) -> Value:
        return self.element(position, *self.parts[1:])

    def packed(self) -> Packed:
        like = Packed.empty(self.dtype).with_inserted(self.at(constant(0, INT64)))

        def append(iteration: Value, parts: list[Value], enter: Enter) -> Iteration:
            x = self.element(iteration, *map(enter, self.parts[1:]))
            return Iteration(replace(like, parts=tuple(parts)).with_inserted(x).parts)

        parts = control.loop(append, Packed.empty(self.dtype).parts, limit=self.length)
        return replace(like, parts=tuple(parts))


@dataclass(frozen=True)
class Packed(Tensors):
    """Any sequence as three tensors, which can pass through branches and loops.

    They hold all the elements, all the sizes, and for each tensor a row with how many of those are its own.
    `ranks` are those that its tensors may have, with None for an unknown one.
    """

    ranks: frozenset[int | None]

    @classmethod
    def empty(cls, dtype: DType) -> Packed:
        elements, sizes, counts = constant([], dtype), constant([], INT64), constant(np.empty((0, 2)), INT64)
        return cls(dtype, (elements, sizes, counts), frozenset())

    @property
    def length(self) -> Value:
        return builder.gather(builder.shape_of(self.parts[2]), 0)

    def at(self, position: Value) -> Value:
        elements, sizes, _ = self._between(*self._bounds(position))
        if len(self.ranks) == 1 and (rank := next(iter(self.ranks))) is not None:
            sizes = builder.reshape(sizes, [rank])
        return builder.reshape(elements, sizes)

    def packed(self) -> Packed:
        return self

    def with_inserted(self, x: Value, position: Value | None = None) -> Packed:
        elements, sizes = builder.reshape(x, [-1]), builder.shape_of(x)
        counts = builder.concat([builder.shape_of(elements), builder.shape_of(sizes)], 0)
        new = elements, sizes, builder.unsqueeze(counts, [0])
        grown = replace(self, ranks=self.ranks | {None if x.type.dims is None else x.rank})
        if position is None:
            return grown._joined(self.parts, new)
        # There is one more gap than there are tensors, but -1 is still the gap before the last.
        gap = where_less(position, 0, position - 1, position)
        start = self._start(checked_indices(gap, self.length + 1))
        return grown._joined(self._before(start), new, self._after(start))

    def without(self, position: Value) -> Packed:
        start, end = self._bounds(position)
        return self._joined(self._before(start), self._after(end))

    def _bounds(self, position: Value) -> tuple[Value, Value]:
        index = checked_indices(position, self.length)
        return self._start(index), self._start(index + 1)

    def _start(self, index: Value) -> Value:
        """Where a tensor starts in each of the parts."""
        row = builder.unsqueeze(index, [0])
        earlier_counts = builder.slice_(self.parts[2], [0], row, [0])
        return builder.concat([builder.reduce(earlier_counts, "sum", [0]), row], 0)

    def _between(self, starts: Value, ends: Value) -> list[Value]:
        return [
            builder.slice_(part, builder.gather(starts, [place]), builder.gather(ends, [place]), [0])
            for place, part in enumerate(self.parts)
        ]

    def _before(self, ends: Value) -> list[Value]:
        return self._between(constant([0] * 3, INT64), ends)

    def _after(self, starts: Value) -> list[Value]:
        return self._between(starts, constant([_END] * 3, INT64))

    def _joined(self, *pieces: Sequence[Value]) -> Packed:
        return replace(self, parts=tuple(builder.concat(each, 0) for each in zip(*pieces, strict=True)))

    def allowing(self, other: Packed) -> Packed:
        return replace(self, ranks=self.ranks | other.ranks)
