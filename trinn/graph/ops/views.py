"""Ops that copy a strided view of an input. A backend needs one kernel for them all."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trinn.errors import ModelError
from trinn.graph.dims import (
    Dim,
    Shape,
    broadcast,
    derived,
    nominal,
    normalize_axes,
    row_major_strides,
    unknown,
)
from trinn.graph.ops.base import (
    Op,
    Precision,
    Types,
    nominal_bytes,
    object_array,
    requested_shape,
    require_one_element,
    require_rank,
    same_dtype,
)
from trinn.graph.ops.batching import (
    PLACES,
    READS_COUNT,
    Batch,
    Rows,
    Unbatchable,
    broadcast_rows,
    common_rows,
)
from trinn.graph.types import Array, DType, NotYetKnown


@dataclass(frozen=True)
class Strided:
    """Output element `index` is element `offset + index · strides` of input number `source`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    source: int = 0


@dataclass(frozen=True)
class View(Op):
    precision = Precision.MOVES
    work_per_element = 1

    def strided(self, inputs: Types) -> Strided:
        """The view, for the static types of a binding. Strides may be zero or negative."""
        raise NotImplementedError

    def traffic(self, inputs: Types, outputs: Types) -> int:
        """It reads no more than it writes, however large its input."""
        return 2 * nominal_bytes(outputs)


@dataclass(frozen=True)
class Transpose(View):
    """Axis `i` of the output is axis `order[i]` of the input."""

    order: tuple[int, ...]

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        (x,) = inputs
        if sorted(self.order) != list(range(len(self.order))):
            raise ModelError(f"{list(self.order)} is not a permutation")
        if x.dims is None:
            return (tuple(unknown() for _ in self.order),)
        require_rank(x, len(self.order), "the input")
        return (tuple(x.dims[axis] for axis in self.order),)

    def strided(self, inputs: Types) -> Strided:
        sizes = inputs[0].sizes
        strides = row_major_strides(sizes)
        return Strided(tuple(sizes[axis] for axis in self.order), tuple(strides[axis] for axis in self.order))

    def rows(self, batch: Batch) -> Rows:
        rows = batch.first()
        return rows.at(self.order.index(rows.axis))


@dataclass(frozen=True)
class Slice(View):
    """Inputs: x, starts, ends, axes, steps. Negative positions count from the end, and all are clamped."""

    parameters = (1, 2, 3, 4)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        x, starts, ends, axes, steps = inputs
        if axes.value is None:
            return (tuple(unknown(nominal(dim)) for dim in x.shape),)
        columns = starts.elements(), ends.elements(), steps.elements()
        if any(len(column) != axes.value.size for column in columns) or 0 in columns[2]:
            raise ModelError("each sliced axis needs one start, one end and one step that is not 0")
        dims = list(x.shape)
        for axis, start, end, step in zip(normalize_axes(axes.integers(), x.rank), *columns, strict=True):
            dims[axis] = _sliced(dims[axis], start, end, step)
        return (tuple(dims),)

    def ranges(self, inputs: Types) -> list[range]:
        """The positions that are kept along every axis."""
        sizes = inputs[0].sizes
        ranges = [range(size) for size in sizes]
        for start, end, axis, step in zip(*(tensor.integers() for tensor in inputs[1:]), strict=True):
            ranges[axis] = _positions(sizes[axis], start, end, step)
        return ranges

    def strided(self, inputs: Types) -> Strided:
        axes = list(zip(self.ranges(inputs), row_major_strides(inputs[0].sizes), strict=True))
        return Strided(
            tuple(len(kept) for kept, _ in axes),
            tuple(kept.step * stride if len(kept) > 1 else 0 for kept, stride in axes),
            sum(kept.start * stride for kept, stride in axes),
        )

    def symbols(self, inputs: Types) -> Array | None:
        return object_array(inputs[0])[np.ix_(*self.ranges(inputs))]

    def rows(self, batch: Batch) -> Rows:
        """The shape rule keeps a size that it does not know only where the whole axis is kept, in order."""
        rows = batch.first()
        size = batch.output.shape[rows.axis]
        if isinstance(size, int) or size != batch.inputs[0].shape[rows.axis]:
            raise Unbatchable(PLACES)
        return rows


def _positions(size: int, start: int, end: int, step: int) -> range:
    start, end = (position + size if position < 0 else position for position in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def _sliced(size: Dim, start: Dim | None, end: Dim | None, step: Dim | None) -> Dim:
    """How many of `size` positions a range keeps. A bound is None if it comes from data."""
    guess = min(nominal(size), nominal(end or size))
    if start is None or end is None or step is None:
        return unknown(guess)
    if isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        guess = len(_positions(nominal(size), start, end, step))
        if isinstance(size, int):
            return guess
    is_whole = (start, step) == (0, 1) and (end == size or (isinstance(end, int) and end >= 2**31 - 1))
    return size if is_whole else derived(":", size, start, end, step, guess=guess)


@dataclass(frozen=True)
class Expand(View):
    """Inputs: x, shape. Broadcasts x and the shape against each other."""

    parameters = (1,)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        wanted = requested_shape(inputs[1])
        return (broadcast(inputs[0].shape, wanted),)

    def strided(self, inputs: Types) -> Strided:
        shape = self.infer(inputs)[0].sizes
        return Strided(shape, broadcast_strides(inputs[0].sizes, len(shape)))

    def rows(self, batch: Batch) -> Rows:
        x, shape = batch.inputs
        wanted = tuple(unknown() if size is None else size for size in shape.elements())
        growing = [Rows(int(axis), unknown()) for axis in np.flatnonzero(batch.mask(1))]
        return broadcast_rows([x.shape, wanted], [batch.roles[0], common_rows(growing) if growing else None])


def broadcast_strides(sizes: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """The strides that read a contiguous tensor as one of a higher rank: 0 along what is repeated."""
    strides = (0 if size == 1 else step for size, step in zip(sizes, row_major_strides(sizes), strict=True))
    return (0,) * (rank - len(sizes)) + tuple(strides)


@dataclass(frozen=True)
class Merge(View):
    """Inputs: condition, the value if true, the value if false. The other value may be absent."""

    precision = Precision.BRANCHES
    parameters = (0,)

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        return (same_dtype(inputs[1:]),)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        condition, first, second = inputs
        require_one_element(condition, "a condition")
        if condition.value is not None:
            return (inputs[self.chosen(inputs)].shape,)
        if first.rank != second.rank:
            raise NotYetKnown("the branches differ in rank")
        pairs = zip(first.shape, second.shape, strict=True)
        return (tuple(left if left == right else unknown(nominal(left)) for left, right in pairs),)

    def chosen(self, inputs: Types) -> int:
        return 1 if inputs[0].array.item() else 2

    def strided(self, inputs: Types) -> Strided:
        source = self.chosen(inputs)
        return Strided(inputs[source].sizes, row_major_strides(inputs[source].sizes), source=source)

    def rows(self, batch: Batch) -> Rows:
        condition, *branches = batch.roles
        if condition:
            raise Unbatchable(READS_COUNT)
        rows = common_rows(branches)
        widths = {role.width for role in branches if isinstance(role, Rows)}
        return rows if len(widths) == 1 else Rows(rows.axis, unknown())
