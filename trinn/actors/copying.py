"""Copies of callers' arrays. Large ones are made in threads, since they would stall the event loop."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from functools import partial

import numpy as np
import trio

from trinn.actors.threads import in_thread
from trinn.cores import usable_cores
from trinn.graph.types import Array

MOST_THREADS = max(min(usable_cores() // 2, 8), 1)
"""One core cannot use all the bandwidth of a large machine's memory, but a few can."""

ON_THE_LOOP = MOST_THREADS * (4 << 20)
"""The largest copy on the event loop. It takes about a millisecond, and a thread would add half as much."""

BYTES_PER_THREAD = 1 << 18
"""Starting a helper delays a copy as much as these bytes would, so the best number is a square root."""

AT_ONCE = 4 * BYTES_PER_THREAD
"""The largest copy that is one plain assignment, with no helper threads."""


class Copier:
    """A copier makes a series of copies. Small ones add up, and then it yields to the loop between them."""

    _bytes_since_checkpoint = 0

    async def copy_into(self, target: Array, source: Array) -> None:
        """Copy `source` to a `target` of its shape. Neither is touched once this has returned or raised.

        Only a copy that is large enough for a thread can be cancelled.
        """
        if target.nbytes > ON_THE_LOOP:
            await in_thread(_copy_in_pieces, target, source)
            return
        if target.nbytes > AT_ONCE:
            _copy_together(target, source)
        else:
            target[...] = source
        self._bytes_since_checkpoint += target.nbytes
        if self._bytes_since_checkpoint > ON_THE_LOOP:
            self._bytes_since_checkpoint = 0
            await trio.lowlevel.cancel_shielded_checkpoint()

    async def copy_of(self, array: Array) -> Array:
        """Copy an array into row-major order and this machine's byte order."""
        copy = np.empty(array.shape, array.dtype.newbyteorder("="))
        await self.copy_into(copy, array)
        return copy


def copy_now(array: Array) -> Array:
    """Do as `array.copy()` does, but on several cores if that is quicker. This blocks."""
    if array.nbytes <= AT_ONCE or type(array) is not np.ndarray or array.dtype.kind not in "biuf":
        return array.copy()
    _copy_together(copy := np.empty(array.shape, array.dtype), array)
    return copy


def _copy_in_pieces(target: Array, source: Array) -> None:
    for piece in _pieces(target, source, ON_THE_LOOP):
        _copy_together(*piece)
        trio.from_thread.check_cancelled()


def _copy_together(target: Array, source: Array) -> None:
    """Copy on this thread and some of trio's. It waits only for those that have woken in time to help."""
    count = max(min(math.isqrt(target.nbytes // BYTES_PER_THREAD) - 1, MOST_THREADS), 1)
    pieces = iter(list(_pieces(target, source, -(-target.nbytes // count))))  # threads may share this kind
    locks = [threading.Lock() for _ in range(count)]

    def copy(lock: threading.Lock) -> None:
        with lock:
            for piece in pieces:
                np.copyto(*piece)

    try:
        for lock in locks[1:]:
            trio.lowlevel.start_thread_soon(partial(copy, lock), lambda _: None)
    finally:
        for lock in locks:
            copy(lock)


def _pieces(target: Array, source: Array, nbytes: int) -> Iterator[tuple[Array, Array]]:
    """Cut both arrays alike along their first axes, into pieces of about `nbytes` or less."""
    if target.nbytes // len(target) > nbytes:
        for pair in zip(target, source, strict=True):
            yield from _pieces(*pair, nbytes)
        return
    rows = -(-nbytes * len(target) // target.nbytes)
    for start in range(0, len(target), rows):
        yield target[start : start + rows], source[start : start + rows]
