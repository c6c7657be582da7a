"""Ops that rearrange elements in ways that no single view can."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from trinn.errors import ModelError
from trinn.graph.dims import Dim, Shape, differ, nominal, normalize_axis, product, show, unify, unknown
from trinn.graph.ops.base import (
    Op,
    Precision,
    Types,
    nominal_bytes,
    object_array,
    require_one_element,
    require_rank,
    require_shape,
    same_dtype,
)
from trinn.graph.ops.batching import PLACES, Batch, Rows, Unbatchable, common_rows
from trinn.graph.types import INT32, INT64, Array, DType

PadMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
Combination: TypeAlias = Literal["replace", "add", "mul", "max", "min"]


@dataclass(frozen=True)
class Concat(Op):
    precision = Precision.MOVES
    work_per_element = 1
    axis: int

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        return (same_dtype(inputs),)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        dims = list(inputs[0].shape)
        joined = normalize_axis(self.axis, len(dims))
        for part in inputs[1:]:
            require_rank(part, len(dims), "every input")
            for axis, dim in enumerate(part.shape):
                dims[axis] = dims[axis] + dim if axis == joined else unify(dims[axis], dim, "other sizes")
        return (tuple(dims),)

    def symbols(self, inputs: Types) -> Array | None:
        return np.concatenate([object_array(part) for part in inputs], self.axis)

    def rows(self, batch: Batch) -> Rows:
        return common_rows(batch.roles).apart_from([normalize_axis(self.axis, batch.inputs[0].rank)], PLACES)

    def counts(self, batch: Batch) -> Array:
        return np.concatenate(batch.masks(), self.axis)


@dataclass(frozen=True)
class Append(Op):
    """Inputs: past and new, each [batch, heads, positions, depth]; held [batch, 1]; and one length.

    Each row gets the first `held` positions of its past, then the new ones, and then zeros, up to that
    length. A negative count is 0, and kernels must report one that exceeds the past. The result has the
    inputs' layout, or `by_position` that of attention's keys: [batch, positions, heads, depth].
    """

    precision = Precision.MOVES
    work_per_element = 1
    parameters = (3,)
    by_position: bool = False

    @property
    def axis(self) -> int:
        """The result's axis of positions."""
        return 1 if self.by_position else 2

    @staticmethod
    def complaint(past_length: int) -> str:
        return f"a row's {{}} earlier positions are out of range for a cache of {past_length}"

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        if inputs[2].dtype != INT64:
            raise ModelError(f"the counts must be int64, got {inputs[2].dtype}")
        return (same_dtype(inputs[:2]),)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        past, new, held, length = inputs
        for part in (past, new):
            require_rank(part, 4, "a cache")
        require_rank(held, 2, "the counts")
        dims = [unify(new.shape[axis], past.shape[axis], "a cache's other sizes") for axis in (0, 1, 3)]
        require_shape(held, (held.shape[0], 1), "the counts")
        unify(held.shape[0], dims[0], "the batch sizes")
        require_one_element(length, "the length")
        (size,) = length.elements()
        if isinstance(size, int) and size < 0:
            raise ModelError(f"a cache's length cannot be negative, got {size}")
        dims.insert(self.axis, unknown() if size is None else size)
        return (tuple(dims),)

    def traffic(self, inputs: Types, outputs: Types) -> int:
        return 2 * nominal_bytes(outputs)

    def rows(self, batch: Batch) -> Rows:
        return common_rows(batch.roles[:3]).apart_from([1, 2, 3], PLACES)


@dataclass(frozen=True)
class Pad(Op):
    """Inputs: x, widths [rank, 2], and one fill value. The modes are numpy's.

    A negative width crops, before anything is added.
    """

    precision = Precision.MOVES
    work_per_element = 1
    parameters = (1,)
    mode: PadMode = "constant"

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        return (same_dtype([inputs[0], inputs[2]]),)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        x, widths, fill = inputs
        flat = widths.elements()
        if len(flat) != 2 * x.rank or differ(product(fill.shape), 1):
            raise ModelError(f"{x} needs two widths for each axis and one fill value")
        dims: list[Dim] = []
        for size, before, after in zip(x.shape, flat[::2], flat[1::2], strict=True):
            if not (isinstance(before, int) and isinstance(after, int)):
                dims.append(unknown(nominal(size)))
                continue
            if isinstance(size, int):
                kept = size + min(before, 0) + min(after, 0)
                has_no_source = self.mode != "constant" and kept <= 0 and max(before, after) > 0
                if size + before + after < 0 or has_no_source:
                    raise ModelError(f"cannot pad {show(x.shape)} by {show(flat)} in mode {self.mode}")
            dims.append(size + (before + after))
        return (tuple(dims),)

    def widths(self, inputs: Types) -> list[tuple[int, int]]:
        """For the static types of a binding. Cropping more than there is takes from the other end's fill."""
        flat, pairs = inputs[1].integers(), []
        for size, before, after in zip(inputs[0].sizes, flat[::2], flat[1::2], strict=True):
            shift = max(-size - before, 0) - max(-size - after, 0)
            pairs.append((before + shift, after - shift))
        return pairs

    def rows(self, batch: Batch) -> Rows:
        rows, widths = batch.first(), batch.inputs[1].elements()
        if widths[2 * rows.axis : 2 * rows.axis + 2] != [0, 0]:
            raise Unbatchable(PLACES)
        return rows


@dataclass(frozen=True)
class BitCast(Op):
    """The same bits as another dtype of the same width."""

    precision = Precision.FULL
    work_per_element = 1
    rows = Op.rows
    dtype: DType

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        if inputs[0].dtype.itemsize != self.dtype.itemsize:
            raise ModelError(f"{inputs[0].dtype} and {self.dtype} differ in width")
        return (self.dtype,)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        return (inputs[0].shape,)


@dataclass(frozen=True)
class Gather(Op):
    """Inputs: x, indices. numpy's `take`; kernels must report an index outside [-size, size)."""

    precision = Precision.MOVES
    work_per_element = 1
    axis: int

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        if inputs[1].dtype not in (INT32, INT64):
            raise ModelError(f"indices must be int32 or int64, got {inputs[1].dtype}")
        return (inputs[0].dtype,)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        x, indices = inputs
        axis = normalize_axis(self.axis, x.rank)
        size, known = x.shape[axis], indices.value
        if isinstance(size, int) and known is not None:
            outside = known[(known < -size) | (known >= size)]
            if outside.size:
                raise ModelError(f"index {outside[0]} is out of range for axis {axis} of {show(x.shape)}")
        return ((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]),)

    def symbols(self, inputs: Types) -> Array | None:
        return np.asarray(np.take(object_array(inputs[0]), inputs[1].array, self.axis), object)

    def traffic(self, inputs: Types, outputs: Types) -> int:
        """It reads no more than it writes, however large its input."""
        return 2 * nominal_bytes(outputs)

    def rows(self, batch: Batch) -> Rows:
        x, indices = batch.inputs
        axis = normalize_axis(self.axis, x.rank)
        if batch.roles[0] is None:
            rows = batch[1:].first()
            return rows.at(axis + rows.axis)
        rows = batch.first().apart_from([axis], PLACES)
        return rows if rows.axis < axis else rows.at(rows.axis + indices.rank - 1)


@dataclass(frozen=True)
class Scatter(Op):
    """Inputs: x, indices, updates. Gives x, with each update combined into what `Gather` would have read.

    The updates apply in order, so the last to replace an element stays. Kernels must report an index
    outside [-size, size).
    """

    precision = Precision.FULL
    rows = Op.rows
    axis: int
    combination: Combination = "replace"

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        Gather(self.axis).dtypes(inputs[:2])
        return (same_dtype([inputs[0], inputs[2]]),)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        x, indices, updates = inputs
        (wanted,) = Gather(self.axis).shapes([x, indices])
        require_shape(updates, wanted, "the updates")
        return (x.shape,)

    def work(self, inputs: Types, outputs: Types) -> int:
        return outputs[0].nominal_count + inputs[2].nominal_count
