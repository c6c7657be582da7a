"""The Fourier transform and complex numbers. Graphs have no complex dtype, so a uint64 holds the bits."""

from __future__ import annotations

import numpy as np

from trinn.errors import ModelError, UnsupportedError
from trinn.graph import builder, limits
from trinn.graph.composites import stacked
from trinn.graph.ir import Value, constant, elementwise
from trinn.graph.ops.base import require_rank
from trinn.graph.sizes import as_vector, size_of
from trinn.graph.tflite.operators.bits import reinterpret
from trinn.graph.tflite.records import COMPLEX_BITS
from trinn.graph.tflite.registry import lowers
from trinn.graph.types import FLOAT32

_LONGEST_TRANSFORM = 4096
"""A transform is a matrix product, and at this length its matrices take 67 MB."""


@lowers("RFFT2D")
def rfft2d(x: Value, lengths: Value) -> Value:
    """The last two axes are first cropped, or padded with zeros, to `lengths`."""
    require_rank(x.type, 2, "the input", or_more=True)
    sizes = lengths.type.integers()
    if len(sizes) != 2 or min(sizes) < 1:
        raise ModelError(f"two positive lengths are needed, got {sizes}")
    if max(sizes) > _LONGEST_TRANSFORM:
        raise UnsupportedError(f"a transform longer than {_LONGEST_TRANSFORM} is not supported")
    height, width = sizes
    x = builder.pad(
        x, as_vector([0] * (2 * x.rank - 3) + [height - size_of(x, -2), 0, width - size_of(x, -1)])
    )
    reals, imaginaries = (builder.matmul(x, wave) for wave in _waves(width, width // 2 + 1))
    if height > 1:
        cosines, sines = _waves(height, height)
        reals, imaginaries = (
            builder.matmul(cosines, reals) - builder.matmul(sines, imaginaries),
            builder.matmul(cosines, imaginaries) + builder.matmul(sines, reals),
        )
    return reinterpret(stacked([reals, imaginaries], -1), COMPLEX_BITS)


def _waves(length: int, frequencies: int) -> tuple[Value, Value]:
    limits.spend_bytes(2 * length * frequencies * FLOAT32.itemsize)
    angles = np.outer(np.arange(length), np.arange(frequencies)) % length * (-2 * np.pi / length)
    return constant(np.cos(angles), FLOAT32), constant(np.sin(angles), FLOAT32)


@lowers("REAL")
def real(z: Value) -> Value:
    return builder.gather(_parts(z), 0, axis=-1)


@lowers("IMAG")
def imag(z: Value) -> Value:
    return builder.gather(_parts(z), 1, axis=-1)


@lowers("COMPLEX_ABS")
def complex_abs(z: Value) -> Value:
    parts = _parts(z)
    return elementwise("sqrt", builder.reduce(parts * parts, "sum", [-1]))


def _parts(z: Value) -> Value:
    if z.dtype != COMPLEX_BITS:
        raise ModelError(f"the input must be complex, got {z.dtype}")
    return reinterpret(z, FLOAT32)
