"""Copies between the caller's arrays and an arena. Beside a GPU they can take longer than the model."""

from __future__ import annotations

import queue
from functools import partial
from typing import Any

import numpy as np
import trio

from trinn.cores import usable_cores
from trinn.graph.types import Array

BYTES_PER_THREAD = 1 << 20
"""Copying this much takes longer than waking a thread."""

MOST_THREADS = min(usable_cores() // 2, 8)
"""One core cannot use all the bandwidth of a large machine's memory, but a few can."""


def copy_into(target: Array, source: Array) -> None:
    """The arrays have one shape. It returns when all is copied, so there is nothing to cancel."""
    count = min(target.nbytes // BYTES_PER_THREAD, MOST_THREADS)
    if count < 2 or not (target.flags.c_contiguous and source.flags.c_contiguous):
        target[...] = source
        return
    own, *others = zip(*(np.array_split(array.reshape(-1), count) for array in (target, source)), strict=True)
    outcomes = queue.SimpleQueue[Any]()
    for parts in others:
        trio.lowlevel.start_thread_soon(partial(np.copyto, *parts), outcomes.put)
    try:
        np.copyto(*own)
    finally:
        for outcome in [outcomes.get() for _ in others]:
            outcome.unwrap()


def copy_of(array: Array) -> Array:
    copy = np.empty(array.shape, array.dtype)
    copy_into(copy, array)
    return copy
