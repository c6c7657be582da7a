"""A model's bytes, in memory or on disk."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TypeAlias, cast, overload

import numpy as np

from trinn.errors import ModelError
from trinn.graph.lazy import FEWEST_BYTES, lazy
from trinn.graph.pages import empty_weights
from trinn.graph.types import Array, TensorType

_opened: ContextVar[ExitStack | None] = ContextVar("opened", default=None)


@contextmanager
def closing_files() -> Iterator[None]:
    """Close the files that are opened inside at the end, although an error's traceback may hold them."""
    with ExitStack() as files:
        files.callback(_opened.reset, _opened.set(files))
        yield


class OnDisk:
    """A file that is indexed as bytes are, and is open until this is dropped. Opening may raise `OSError`.

    It is not mapped, since a mapped file that is rewritten crashes the process. Reading is an error once
    the file no longer has the `stamp`, which by default is the one that it has now.
    """

    def __init__(self, path: Path, stamp: tuple[int, ...] | None = None) -> None:
        self._file, self._reading = path.open("rb"), threading.Lock()
        close = weakref.finalize(self, self._file.close)
        self.stamp = stamp or self._stamp_now()
        if (files := _opened.get()) is not None:
            files.callback(close)

    def _stamp_now(self) -> tuple[int, ...]:
        """What changes when a file is written to, but not when another takes its name."""
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns, status.st_ino

    def __len__(self) -> int:
        return self.stamp[0]

    @overload
    def __getitem__(self, where: int) -> int: ...
    @overload
    def __getitem__(self, where: slice) -> memoryview: ...
    def __getitem__(self, where: int | slice) -> int | memoryview:
        """Read a byte, or a range into an array of its own.

        It is read-only, as kernels may come to share it.
        """
        if isinstance(where, int):
            return self._read(where, memoryview(bytearray(1)))[0]
        start, stop, _ = where.indices(len(self))
        data = self._read(start, empty_weights([max(stop - start, 0)], np.uint8).data)
        if self._stamp_now() != self.stamp:
            raise ModelError("it was rewritten while it was being read; load it again")
        return data.toreadonly()

    def _read(self, start: int, target: memoryview) -> memoryview:
        try:
            with self._reading:
                self._file.seek(start)
                count = self._file.readinto(target)
        except OSError as error:
            raise ModelError(f"cannot read it: {error.strerror}") from error
        if count < len(target):
            raise ModelError("it was cut short while it was being read")
        return target


Contents: TypeAlias = memoryview | OnDisk

_whole: ContextVar[tuple[OnDisk, Array] | None] = ContextVar("whole", default=None)


@contextmanager
def read_whole(contents: Contents) -> Iterator[memoryview]:
    """Give all the bytes, for a format that is read in place. Inside, `detached` lets go of them."""
    whole = contents[:].toreadonly()
    token = _whole.set((contents, cast("Array", whole.obj)) if isinstance(contents, OnDisk) else None)
    try:
        yield whole
    finally:
        _whole.reset(token)


def detached(array: Array) -> TensorType:
    """The type of a constant. If it is a range of a file that is read whole, that range is read again."""
    if not (found := _whole.get()) or not np.may_share_memory(array, found[1]):
        return TensorType.of(array)
    file, whole, dtype, shape = found[0], weakref.ref(found[1]), array.dtype, array.shape
    where = slice(start := array.ctypes.data - found[1].ctypes.data, start + array.nbytes)
    if array.nbytes < FEWEST_BYTES:
        return TensorType.of(array.copy())

    def read() -> Array:
        held = whole()  # by the importer, or for good by an operator that is deferred
        return np.frombuffer((file if held is None else held.data.toreadonly())[where], dtype).reshape(shape)

    return lazy(dtype, shape, read)
