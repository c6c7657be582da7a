"""Sparse constants, which are made dense as they are read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tflite

from trinn.errors import ModelError
from trinn.graph import limits
from trinn.graph.dims import show
from trinn.graph.tflite.options import read_union, read_vector
from trinn.graph.types import Array


@dataclass(frozen=True)
class _Compressed:
    """Below node `i` of the level above, it stores the positions `indices[segments[i]:segments[i + 1]]`."""

    segments: Array
    indices: Array


@dataclass(frozen=True)
class Sparsity:
    """The stored elements are the leaves of a tree, which has one level for each axis in `order`.

    The axes past the tensor's own run inside a block, along the tensor's `blocked_axes`.
    A level that stores every position is given by its size.
    """

    order: list[int]
    blocked_axes: list[int]
    levels: list[int | _Compressed]

    def densify(self, stored: Array, shape: Sequence[int]) -> Array:
        sizes = self._sizes(shape)
        offsets = np.zeros(1, np.int64)
        for level, axis in zip(self.levels, self.order, strict=True):
            offsets = _descend(offsets, level, sizes[axis])
        if offsets.size != stored.size:
            raise ModelError(f"its indices place {offsets.size} element(s), but it has {stored.size}")
        tree = np.zeros(math.prod(shape), stored.dtype)
        tree[offsets] = stored
        tree = tree.reshape([sizes[axis] for axis in self.order])
        # Each axis of a block goes just after the axis that it subdivides.
        owners = [*range(len(shape)), *self.blocked_axes]
        axes = sorted(range(len(owners)), key=owners.__getitem__)
        return tree.transpose([self.order.index(axis) for axis in axes]).reshape(shape)

    def _sizes(self, shape: Sequence[int]) -> list[int]:
        """The number of blocks along each axis of the tensor, and then the size of a block."""
        count = len(shape) + len(self.blocked_axes)
        if sorted(self.order) != list(range(count)) or len(self.levels) != count:
            raise ModelError(f"its traversal order and its levels must each cover {count} axes")
        sizes = list(shape)
        for inner, axis in enumerate(self.blocked_axes, len(shape)):
            block = self.levels[self.order.index(inner)]
            if not (0 <= axis < len(shape) and isinstance(block, int) and block > 0) or sizes[axis] % block:
                raise ModelError(f"its blocks must be dense, and must tile {show(shape)}")
            sizes[axis] //= block
            sizes.append(block)
        return sizes


def _descend(parents: Array, level: int | _Compressed, size: int) -> Array:
    """From the offsets of one level's nodes to those of the next, in a tree with nothing left out."""
    if isinstance(level, int):
        if level != size:
            raise ModelError(f"a dense level of {level} stands for an axis of {size}")
        limits.spend_bytes(parents.nbytes * size)
        return np.ravel(parents[:, None] * size + np.arange(size))
    counts = np.diff(level.segments)
    if (
        level.segments.size != parents.size + 1
        or (level.segments[0], level.segments[-1]) != (0, level.indices.size)
        or (counts < 0).any()
    ):
        raise ModelError("its segments do not fit its indices")
    if ((level.indices < 0) | (level.indices >= size)).any():
        raise ModelError(f"an index is out of range for an axis of {size}")
    return np.asarray(np.repeat(parents, counts) * size + level.indices)


def read_sparsity(table: tflite.SparsityParameters | None) -> Sparsity | None:
    if table is None:
        return None
    levels = [_read_level(table.DimMetadata(index)) for index in range(table.DimMetadataLength())]
    limits.spend_nodes(len(levels))  # many tensors can share one list of levels
    return Sparsity(read_vector(table, "TraversalOrder"), read_vector(table, "BlockMap"), levels)


def _read_level(table: tflite.DimensionMetadata) -> int | _Compressed:
    if table.Format() == tflite.DimensionType.DENSE:
        return int(table.DenseSize())
    return _Compressed(_read_indices(table, "ArraySegments"), _read_indices(table, "ArrayIndices"))


def _read_indices(level: tflite.DimensionMetadata, accessor: str) -> Array:
    vector = read_union(level, accessor, tflite.SparseIndexVector)
    if vector is None:
        raise ModelError("the file is damaged: a sparse tensor lacks its indices")
    return np.array(read_vector(vector, "Values"), np.int64)
