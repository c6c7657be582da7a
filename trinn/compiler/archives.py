"""A file that holds compiled records with their arrays, which are mapped from it and so shared.

It has a line with the format's version, the arrays, the table of `flattening` as JSON, the table's offset,
and a checksum of all that and of the file's name. A file is never written in place, so a process that has
mapped it is not harmed when it is replaced or removed.
"""

from __future__ import annotations

import json
import mmap
import os
import struct
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from io import BufferedReader, BytesIO
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from trinn.backends.caching import reading
from trinn.backends.drafts import Draft
from trinn.backends.tensor import host_buffer
from trinn.compiler.flattening import Unstorable, flatten, unflatten
from trinn.graph.pages import ALIGNMENT, Pages, empty_weights
from trinn.graph.types import Array

FORMAT = 1

SMALLEST_MAPPED = 1 << 14
"""Smaller arrays are copied, so that those which outlive a model's weights do not keep the file mapped."""

_MODE = 0o600 if os.name == "nt" else 0o400
"""Writing in place would change the weights of running models. Windows itself guards a mapped file."""

_HEADER = f"trinn archive {FORMAT}\n".encode().ljust(ALIGNMENT, b"\0")
_OFFSET = struct.Struct("<Q")
_CHECKSUM_BYTES = 16
_LINE_ROWS = 1024
"""The table has this many rows to a line, since parsing a line holds the GIL."""

_READ_BYTES = 1 << 18
"""The checksum reads this much at a time, which stays in the L2 cache."""


@dataclass(frozen=True)
class Stowed:
    """An array that is in the file. Records may hold this in its place, and come back with the array."""

    offset: int
    dtype: str
    shape: tuple[int, ...]
    is_writable: bool


class Archive:
    """A private file that is being written: any arrays that are stowed ahead, and then the records.

    Writing stops at the first error, or when the file would outgrow its `room`. Only `finish` then raises.
    """

    def __init__(self, path: Path, room: int) -> None:
        self.draft = Draft(path, _MODE)
        self.nbytes = 0
        """The size of the file, if all had been written."""

        self._room, self._checksum = room, xxhash.xxh3_128(path.name.encode())
        self._failure: str | None = None
        self._stowed: dict[Hashable, Array | Stowed] = {}
        self._table, self._rows = bytearray(), list[Any]()
        self._write(_HEADER)

    def stow(self, array: Array) -> Array | Stowed:
        """Try to write a large constant now, so that it can be dropped. Equal ones are merged."""
        if array.nbytes < SMALLEST_MAPPED or not _is_numeric(array):
            return array
        array = np.ascontiguousarray(array)
        if (key := _key_of(array)) not in self._stowed:
            stowed = self._add_array(array)
            self._stowed[key] = array if self._failure else stowed
        return self._stowed[key]

    def unstow(self, stowed: Stowed) -> Array:
        """Read an array back. This raises `OSError` if the file no longer has it."""
        array = empty_weights(stowed.shape, stowed.dtype)
        self.draft.read_into(_bytes_of(array), stowed.offset)
        if self._stowed.get(_key_of(array)) is not stowed:
            raise OSError("the file is damaged")
        array.flags.writeable = stowed.is_writable
        return array

    def finish(self, root: object, name_of: Callable[[Any], str | None]) -> None:
        """Write the records, or raise `Unstorable`. `name_of` names the objects that a reader supplies."""
        if not self._failure:
            flatten(root, lambda given: self._place(given) or name_of(given), self._add_row)
            self._end_line()
            start = self.nbytes
            self._write(memoryview(self._table))
            self._write(_OFFSET.pack(start))
            self._write(self._checksum.digest())
        if self._failure:
            raise Unstorable(self._failure)

    def _add_row(self, row: Any) -> None:
        if len(self._rows) == _LINE_ROWS:
            self._end_line()
        self._rows.append(row)

    def _end_line(self) -> None:
        self._table += json.dumps(self._rows, separators=(",", ":")).encode() + b"\n"
        self._rows.clear()

    def _place(self, given: Any) -> list[Any] | None:
        if type(given) is np.ndarray and given.dtype != object:
            given = self._add_array(given)
        return list(vars(given).values()) if type(given) is Stowed else None

    def _add_array(self, array: Array) -> Stowed:
        """Each array lies as in a host buffer: it starts on a cache line, and is followed by a spare one."""
        if not _is_numeric(array):
            raise Unstorable(f"an array of {array.dtype}")
        offset = self.nbytes
        self._write(_bytes_of(array))
        self._write(bytes(-array.nbytes % ALIGNMENT + ALIGNMENT))
        return Stowed(offset, array.dtype.name, array.shape, array.flags.writeable)

    def _write(self, piece: bytes | memoryview) -> None:
        self.nbytes += len(piece)
        if self.nbytes > self._room:
            self._failure = f"it takes more than {self._room:,} bytes"
        if not self._failure:
            self._checksum.update(piece)
            try:
                self.draft.write(piece)
            except OSError as error:
                self._failure = str(error)


def _key_of(array: Array) -> Hashable:
    return array.dtype, array.shape, xxhash.xxh3_128_digest(_bytes_of(array))


def _is_numeric(array: Array) -> bool:
    """Whether its bytes and its type's name say all about it."""
    dtype = array.dtype
    return dtype.kind not in "OSU" and not dtype.names and np.dtype(dtype.name) == dtype


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def read_archive(path: Path, named: Callable[[str], Any]) -> Any:
    """Give the records of a file. It raises `OSError` or `ValueError` if that is missing or damaged."""
    with reading(path) as file:
        size = os.fstat(file.fileno()).st_size
        _require_sound(file, path.name, size)
        mapped = Pages(file.fileno(), size, access=mmap.ACCESS_COPY)
        end = file.seek(size - _CHECKSUM_BYTES - _OFFSET.size)
        start = file.seek(*_OFFSET.unpack(file.read(_OFFSET.size)))
        rows = chain.from_iterable(map(json.loads, BytesIO(file.read(end - start))))
        return unflatten(rows, lambda name: named(name) if type(name) is str else _array(file, mapped, *name))


def _require_sound(file: BufferedReader, name: str, size: int) -> None:
    """The file is read, not mapped, so a failing disk gives an error, and unused weights take no memory."""
    if file.read(len(_HEADER)) != _HEADER:
        raise ValueError("it has another format")
    checksum, left = xxhash.xxh3_128(name.encode() + _HEADER), size - len(_HEADER) - _CHECKSUM_BYTES
    while left > 0 and (piece := file.read(min(left, _READ_BYTES))):
        checksum.update(piece)
        left -= len(piece)
    if file.read() != checksum.digest():
        raise ValueError("it is damaged")


def _array(
    file: BufferedReader, mapped: Pages, offset: int, dtype: str, shape: list[int], is_writable: bool
) -> Array:
    if np.dtype(dtype).hasobject:
        raise ValueError("it has an array of addresses")
    array: Array = np.ndarray(shape, dtype, mapped, offset)
    if array.nbytes < SMALLEST_MAPPED:
        copy = host_buffer(array.nbytes).handle
        file.seek(offset)
        file.readinto(copy)  # touching the mapping would bring in its neighbouring pages too
        array = np.ndarray(shape, dtype, copy)
    array.flags.writeable = is_writable
    return array
