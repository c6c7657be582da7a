"""Copies between the caller's arrays and an arena. Beside a GPU they can take longer than the model."""

from __future__ import annotations

import math
import os
import threading
from typing import ClassVar

import numpy as np

from trinn.cores import usable_cores
from trinn.graph.types import Array

BYTES_PER_THREAD = 1 << 18
"""Each helper delays a copy as much as these bytes would, so the best number of them is a square root."""

HEAD_START = 1 << 20
"""The caller copies this much more than a helper, so that it seldom has to sleep and be woken in turn."""

MOST_THREADS = min(usable_cores() // 2, 8)
"""One core cannot use all the bandwidth of a large machine's memory, but a few can."""

IDLE_SECONDS = 1.0


class _Helper:
    """A thread that copies, and ends once it has been idle for a while.

    trio's threads hold the GIL longer before each job, so several of them sleep on it one after another.
    """

    idle: ClassVar[dict[_Helper, bool]] = {}

    def __init__(self) -> None:
        self._jobs: list[tuple[Array, Array, threading.Lock]] = []
        self._has_job = _held_lock()
        self._thread = threading.Thread(target=self._serve, name="trinn-copy", daemon=True)
        self._thread.start()

    @classmethod
    def start(cls, target: Array, source: Array) -> threading.Lock:
        """A lock that is released when the copy has ended."""
        try:
            helper, _ = cls.idle.popitem()
        except KeyError:
            helper = cls()
        ended = _held_lock()
        helper._jobs.append((target, source, ended))
        helper._has_job.release()
        return ended

    def dismiss(self) -> None:
        if self.idle.pop(self, False):  # or else it is ending, or another runtime has just taken it
            self._has_job.release()
            self._thread.join()

    def _serve(self) -> None:
        while True:
            if self._has_job.acquire(timeout=IDLE_SECONDS):
                if not self._jobs:
                    return
                self._copy(*self._jobs.pop())
            elif self.idle.pop(self, False):  # or else a caller has just taken it
                return

    def _copy(self, target: Array, source: Array, ended: threading.Lock) -> None:
        try:
            np.copyto(target, source)
            self.idle[self] = True
        finally:
            ended.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Helper.idle.clear)


def end_helpers() -> None:
    """Runtimes share them, and one that is still open starts others when it needs them. This blocks."""
    for helper in list(_Helper.idle):
        helper.dismiss()


def _held_lock() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock


def copy_into(target: Array, source: Array) -> None:
    """The arrays have one shape. It returns when all is copied, so there is nothing to cancel."""
    shared = max(target.nbytes - HEAD_START, 0)
    count = min(math.isqrt(shared // BYTES_PER_THREAD), MOST_THREADS)
    if count < 2 or not (target.flags.c_contiguous and source.flags.c_contiguous):
        target[...] = source
        return
    target, source = target.reshape(-1), source.reshape(-1)
    share = shared // target.itemsize // count
    own = (count - 1) * share
    ends = []
    try:  # if a thread cannot start, those that have must still be waited for
        for at in range(0, own, share):
            ends.append(_Helper.start(target[at : at + share], source[at : at + share]))
        np.copyto(target[own:], source[own:])
    finally:
        for ended in ends:
            ended.acquire()


def copy_of(array: Array) -> Array:
    copy = np.empty(array.shape, array.dtype)
    copy_into(copy, array)
    return copy
