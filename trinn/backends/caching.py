"""Where compiled kernels and models are kept, how much of them, and how compilation is announced."""

from __future__ import annotations

import hashlib
import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import platformdirs

from trinn.backends.drafts import SUFFIX, Draft, sweep
from trinn.files import temporary_folder

progress = logging.getLogger("trinn.compile")
"""Gets one INFO record, such as "compiling cpu kernel gemm", before each compilation that no cache spares."""

_DIGEST_BYTES = hashlib.sha256().digest_size

DEFAULT_LIMIT = "10GB"

_IN_USE_SECONDS = 7 * 24 * 3600

MODELS = "compiled"
KINDS = {
    MODELS: "models",
    **dict.fromkeys(["cpu", "opencl", "cuda"], "kernels"),
    **dict.fromkeys(["gpu", "profiles"], "timings"),
}
"""The cache's folders, and what each holds."""

_ENTRY_NAME = re.compile(r"(\w+-)*[0-9a-f]{16,64}\.(bin|dat|json|\w+\.draft)")
"""`TRINN_CACHE` may name a folder that has other things too, so only such files are ever removed."""

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


class Storable:
    """A base for those of trinn's own backends whose kernels are plain records, which can be cached."""

    def identity(self) -> str:
        """Describe whatever its kernels depend on, besides its config and trinn's source."""
        return ""

    def name_of(self, given: object) -> str | None:
        """Give a word for something of its own that a kernel refers to, and that another process has too."""
        return None

    def named(self, name: str) -> object:
        """Give what `name_of` gave this word for. It is called inside `Backend.preparing`."""
        raise LookupError(name)


class CacheFile(NamedTuple):
    path: Path
    kind: str
    nbytes: int
    last_used: float

    @property
    def is_kernel_in_use(self) -> bool:
        """Whether it is a kernel that some process has loaded lately. It is tiny, and slow to make again."""
        return self.kind == "kernels" and time.time() - self.last_used < _IN_USE_SECONDS


def cache_path(*parts: str) -> Path:
    """A place under `TRINN_CACHE` or the user's cache, which need not exist or be writable."""
    return Path(os.environ.get("TRINN_CACHE") or platformdirs.user_cache_dir("trinn"), *parts)


def cache_folder(name: str) -> Path | None:
    """A writable folder in the cache, or None if there can be none."""
    try:
        _make_folder(folder := cache_path(name))
        with temporary_folder(folder):
            return folder
    except OSError:
        return None


def _make_folder(folder: Path) -> None:
    """Entries hold code, so no other user may write here, whatever the umask. Models are private too."""
    folder.parent.mkdir(0o755, parents=True, exist_ok=True)
    folder.mkdir(0o700 if folder == cache_path(MODELS) else 0o755, exist_ok=True)


@contextmanager
def reading(path: Path) -> Iterator[BufferedReader]:
    """Open an entry. It may hold code, so it must be this user's, root's, or that of the cache's owner."""
    with path.open("rb") as file:
        if sys.platform != "win32":
            owner = os.fstat(file.fileno()).st_uid
            if owner not in (os.geteuid(), 0) and owner != cache_path().stat().st_uid:
                raise PermissionError(f"{path} is another user's")
        yield file


def read_entry(path: Path) -> bytes | None:
    """Read an entry or a note, unless it is missing or damaged, as code must never be."""
    try:
        with reading(path) as file:
            contents = file.read()
    except OSError:
        return None
    note_use(path)
    digest, entry = contents[:_DIGEST_BYTES], contents[_DIGEST_BYTES:]
    return entry if hashlib.sha256(entry).digest() == digest else None


def write_entry(path: Path, entry: bytes) -> None:
    """Write a cache file, and evict what is then beyond the limit."""
    write_note(path, entry)
    _trim()


def write_note(path: Path, entry: bytes) -> None:
    """Write a cache file, which other processes see whole or not at all. Failing to is no error."""
    with suppress(OSError):
        _make_folder(path.parent)
        with Draft(path, 0o644) as draft:
            draft.write(hashlib.sha256(entry).digest() + entry)
            draft.publish()


def note_use(path: Path) -> None:
    """Make a file the last to be evicted, if the cache can be written."""
    with suppress(OSError):
        os.utime(path, (now := time.time(), now))


def size_limit() -> int:
    """Give the most bytes that the cache may hold."""
    text = os.environ.get("TRINN_CACHE_LIMIT") or DEFAULT_LIMIT
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([kmgt]?)b?", text.strip().lower())):
        raise ValueError(f'TRINN_CACHE_LIMIT must be a size such as "500MB" or "20GB", got "{text}"')
    return int(float(match[1]) * _UNITS[match[2]])


def cache_files() -> list[CacheFile]:
    """List the files that trinn has written to the cache."""
    files = []
    for folder, kind in KINDS.items():
        with suppress(OSError), os.scandir(cache_path(folder)) as found:
            for each in found:
                with suppress(OSError):  # another process may have removed it
                    if _ENTRY_NAME.fullmatch(each.name):
                        status, held = each.stat(), "timings" if each.name.startswith("tunings-") else kind
                        files.append(CacheFile(Path(each), held, status.st_size, status.st_mtime))
    return files


def removable_files() -> list[CacheFile]:
    """List the models and kernels. Timings are tiny, and only the user can have tunings made again."""
    return [file for file in cache_files() if file.kind != "timings"]


def sweep_drafts() -> list[CacheFile]:
    """Remove abandoned drafts, and list the files that count against the limit."""
    return [file for file in removable_files() if not (file.path.suffix == SUFFIX and sweep(file.path))]


def _trim() -> None:
    """Remove the least recently used files, and kernels in use last, until the rest are within the limit."""
    files = sweep_drafts()
    excess = sum(file.nbytes for file in files) - size_limit()
    for file in sorted(files, key=lambda file: (file.is_kernel_in_use, file.last_used)):
        if excess <= 0:
            return
        with suppress(OSError):
            file.path.unlink(missing_ok=True)
            excess -= file.nbytes
