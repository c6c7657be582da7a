"""Convolution and pooling, one tap of the window at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from trinn.backends.reference.scalars import lowest
from trinn.graph.ops import Axis, Conv, ConvTranspose, Pool
from trinn.graph.types import Array

Region = tuple[slice, ...]


def _taps(
    axes: Sequence[Axis], *, transposed: bool = False
) -> Iterator[tuple[tuple[int, ...], Region, Region]]:
    """Each tap, with the regions of the input and of the output that it links."""
    for tap in itertools.product(*(range(axis.kernel) for axis in axes)):
        strided, dense = [slice(None)], [slice(None)]
        for position, axis in zip(tap, axes, strict=True):
            long, short = (axis.output, axis.size) if transposed else (axis.size, axis.output)
            shift = position * axis.dilation - axis.before
            first = max(-(shift // axis.stride), 0)
            count = max(min((long - 1 - shift) // axis.stride + 1, short) - first, 0)
            start = first * axis.stride + shift
            strided.append(slice(start, start + count * axis.stride, axis.stride))
            dense.append(slice(first, first + count))
        yield (tap, tuple(dense), tuple(strided)) if transposed else (tap, tuple(strided), tuple(dense))


def convolve(op: Conv | ConvTranspose, axes: Sequence[Axis], x: Array, weights: Array, *bias: Array) -> Array:
    outputs, depth = weights.shape[0], weights.shape[-1]
    if isinstance(op, Conv) and not np.isfinite(weights).all():  # padding is zeros, and makes NaNs of these
        x = np.pad(x, [(0, 0), *((axis.before, axis.after) for axis in axes), (0, 0)])
        axes = [axis._replace(size=size, before=0) for axis, size in zip(axes, x.shape[1:-1], strict=True)]
    result = np.zeros((len(x), *(axis.output for axis in axes), outputs), x.dtype)
    grouped = weights.reshape(op.groups, outputs // op.groups, *weights.shape[1:])
    for tap, source, target in _taps(axes, transposed=isinstance(op, ConvTranspose)):
        patch, matrices = x[source], np.moveaxis(grouped, (0, 1), (-3, -2))[tap]
        if op.groups == 1 and depth > 1:  # where a side is one number, BLAS takes 0 times NaN for 0
            result[target] += np.tensordot(patch, matrices[0], (-1, -1))
        else:
            patch = patch.reshape(*patch.shape[:-1], op.groups, depth)
            result[target] += np.einsum("...gc,goc->...go", patch, matrices).reshape(result[target].shape)
    return result + bias[0] if bias else result


def pool(op: Pool, axes: Sequence[Axis], x: Array) -> Array:
    shape = (len(x), *(axis.output for axis in axes), x.shape[-1])
    result = np.full(shape, lowest(x.dtype), x.dtype) if op.kind == "max" else np.zeros(shape, np.float64)
    combine = np.maximum if op.kind == "max" else np.add
    for _, source, target in _taps(axes):
        result[target] = combine(result[target], x[source])
    if op.kind == "max":
        return result
    if op.count_padding:
        axes = [axis._replace(size=axis.size + axis.before + axis.after, before=0) for axis in axes]
    counts = np.zeros((1, *shape[1:-1], 1), x.dtype)
    for _, _, target in _taps(axes):
        counts[target] += 1
    return np.asarray(result / np.maximum(counts, 1))
