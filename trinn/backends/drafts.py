"""Cache files that are still being written."""

from __future__ import annotations

import os
import secrets
import sys
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

SUFFIX = ".draft"


class Draft:
    """A new file that may take an entry's place, so that other processes see it whole or not at all.

    It is locked while it is open, which tells it from one that a killed process has left.
    """

    def __init__(self, entry: Path, mode: int) -> None:
        self._entry = entry
        self._path = entry.with_suffix(f".{secrets.token_hex(8)}{SUFFIX}")
        self._file = open(self._path, "x+b", opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
        if sys.platform != "win32":
            with suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_EX)

    def __enter__(self) -> Draft:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # after a failed write, closing tries it again
            self._file.close()
        if self._path != self._entry:
            with suppress(OSError):
                self._path.unlink()

    def write(self, piece: bytes | memoryview) -> None:
        self._file.write(piece)
        self._file.flush()

    def publish(self) -> None:
        """Take the entry's place. A link there is not followed."""
        if sys.platform == "win32":  # it renames no open file
            self._file.close()
        self._path = self._path.replace(self._entry)

    def read_into(self, target: memoryview, offset: int) -> None:
        """Read what was written, even if the file has been removed since."""
        is_closed = self._file.closed
        with open(self._path if is_closed else self._file.fileno(), "rb", closefd=is_closed) as file:
            file.seek(offset)
            file.readinto(target)


def sweep(draft: Path) -> bool:
    """Remove a draft unless it is still being written. False means that there is no telling."""
    try:
        if sys.platform != "win32":  # it removes no open file
            with draft.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        draft.unlink()
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return True
