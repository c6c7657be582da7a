"""Lets a device write a large output straight into the array that the caller gets.

Copying it out of the arena's pinned memory would take twice as long as the download. So the array lies in
pinned pages of its own, which serve again once the caller has dropped it and every view of it.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from dataclasses import dataclass
from typing import cast

import numpy as np

from trinn.actors.threads import in_thread
from trinn.backends.pinning import Pinning
from trinn.backends.tensor import Buffer
from trinn.graph.pages import Pages, new_pages
from trinn.graph.types import Array

MOST_BLOCKS, MOST_BYTES = 16, 256 << 20
"""What one plan may pin. Beyond it, as for a caller that keeps all its outputs, they are copied."""

_forks = 0


def _note_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_note_fork)


@dataclass(eq=False)
class _Block:
    """The pages stay pinned for as long as `pin` lives. If that failed, they are never lent."""

    pages: Pages
    pin: object = None
    loan: weakref.ref[object] | None = None
    last_lease: int = 0

    def suits(self, nbytes: int) -> bool:
        return bool(self.pin) and nbytes <= len(self.pages) <= 2 * nbytes and not (self.loan and self.loan())


class Loans:
    """The pinned pages of one plan on one device. An array that outlives this is in ordinary memory."""

    def __init__(self, device: Pinning) -> None:
        self._device, self._forks = device, _forks
        self._blocks: list[_Block] = []

    async def lend(self, like: Array, lease: int) -> tuple[Array, Buffer] | None:
        """Give an array of that type, and its buffer, which keeps it pinned until the `handle` is dropped."""
        if self._forks != _forks:  # on older systems, the device's pages might now be the child's
            self._blocks, self._forks = [], _forks
        nbytes = like.nbytes
        block = next((each for each in self._blocks if each.suits(nbytes)), None) or await self._add(nbytes)
        if block is None:
            return None
        memory = (ctypes.c_uint8 * len(block.pages)).from_buffer(block.pages)
        block.loan, block.last_lease = weakref.ref(memory), lease
        buffer = Buffer((memory, block.pin), nbytes, ctypes.addressof(memory))
        return np.ndarray(like.shape, like.dtype, cast("bytes", memory)), buffer

    def forget(self, unused_since: int) -> None:
        """Unpin the pages that no later lease has used, whether a caller has them or not."""
        self._blocks = [block for block in self._blocks if block.last_lease > unused_since]

    async def _add(self, nbytes: int) -> _Block | None:
        nbytes += nbytes // 8  # so that outputs of nearly one size share their blocks
        if len(self._blocks) == MOST_BLOCKS or nbytes + sum(len(b.pages) for b in self._blocks) > MOST_BYTES:
            return None
        self._blocks.append(block := _Block(new_pages(nbytes)))
        block.pin = await in_thread(self._device.pin_pages, block.pages)
        return block if block.pin else None
