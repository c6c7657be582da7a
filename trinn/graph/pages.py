"""Memory for weights that goes back to the system when they are dropped.

A load reads, packs and drops all its weights in turn. In the C allocator's heap that leaves holes, which
raise the peak, and which are either kept for good or given back in one call that holds the GIL.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from trinn.graph.types import Array

ALIGNMENT = 64
"""A host buffer starts on a cache line, and is followed by a spare one, which vector loads may read."""

_SMALLEST = 1 << 18
"""Bytes. A smaller array is not worth a system call, or one of the process's 65,000 mappings."""


class Pages(mmap.mmap):
    """A mapping, of a file or of none, whose arrays lie as host buffers do. Kernels read them in place."""


def empty_weights(shape: Sequence[int], dtype: DTypeLike) -> Array:
    """Allocate as `np.empty` does, but a large array in pages of its own."""
    if (nbytes := math.prod(shape) * np.dtype(dtype).itemsize) < _SMALLEST:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, new_pages(nbytes + ALIGNMENT))


def copied_weights(array: Array) -> Array:
    """Make a read-only copy, in pages of its own if it is large."""
    copy = empty_weights(array.shape, array.dtype)
    copy[...], copy.flags.writeable = array, False
    return copy


def new_pages(nbytes: int) -> Pages:
    try:
        pages = Pages(-1, nbytes, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(error.strerror) from error
    with suppress(AttributeError, OSError):  # only Linux has huge pages, which are faster to fill and to read
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def lies_in_pages(array: Array) -> bool:
    """Whether an array is the whole of one that was made in `Pages`, and in row-major order."""
    whole, base = array, array.base
    while isinstance(base, np.ndarray | memoryview):
        whole, base = (base, base.base) if isinstance(base, np.ndarray) else (whole, base.obj)
    return isinstance(base, Pages) and array.nbytes == whole.nbytes and array.flags.c_contiguous
