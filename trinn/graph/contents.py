"""A model's bytes, in memory or on disk."""

from __future__ import annotations

from io import BufferedReader
from typing import TypeAlias, overload

import numpy as np

from trinn.errors import ModelError
from trinn.graph.pages import empty_weights


class OnDisk:
    """An open file that is indexed as bytes are. An importer that copies its tensors so never holds it whole.

    It is not mapped, since a mapped file that is rewritten crashes the process.
    """

    def __init__(self, file: BufferedReader, size: int) -> None:
        self._file, self._size = file, size

    def __len__(self) -> int:
        return self._size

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
        start, stop, _ = where.indices(self._size)
        return self._read(start, empty_weights([max(stop - start, 0)], np.uint8).data).toreadonly()

    def _read(self, start: int, target: memoryview) -> memoryview:
        try:
            self._file.seek(start)
            count = self._file.readinto(target)
        except OSError as error:
            raise ModelError(f"cannot read it: {error.strerror}") from error
        if count < len(target):
            raise ModelError("it was cut short while it was being read")
        return target


Contents: TypeAlias = memoryview | OnDisk
