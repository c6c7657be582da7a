"""Lets kernels read a caller's input, and write its output, where the array lies."""

from __future__ import annotations

import mmap

import numpy as np

from trinn.backends.tensor import Buffer
from trinn.graph.pages import ALIGNMENT
from trinn.graph.types import INT32, INT64, Array

FEWEST_BYTES = 1 << 20
"""Copying a smaller array takes less time than relocating to it, in caches that the kernels have emptied."""

_SPARE_BYTES = 4 * ALIGNMENT
"""Vector loads may read past a tensor's end, which is harmless as long as they stay in its last page."""


def borrow(array: Array) -> Buffer | None:
    """Wrap the array's own memory as a buffer, if that is safe and worth it.

    A cancelled request's kernels may read for a moment longer. So the memory must be numpy's own, which a
    reference keeps alive: a caller could unmap a file or a camera's buffer. Nor may it hold indices, which
    the caller could overwrite after a kernel has checked them.
    """
    if array.nbytes < FEWEST_BYTES or array.dtype in (INT32, INT64):
        return None
    owner = array if array.base is None else array.base
    is_plain = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
    if not (is_plain and isinstance(owner, np.ndarray) and owner.flags.owndata):
        return None
    address = array.__array_interface__["data"][0]
    if -(address + array.nbytes) % mmap.PAGESIZE < _SPARE_BYTES:
        return None
    return Buffer(array.reshape(-1).view(np.uint8), array.nbytes, address)
