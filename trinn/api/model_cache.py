"""Keeps compiled models in the cache, under a key that covers all that went into them. Everything blocks.

The key has two steps, since only the model tells which data files it has. A hash of the model's file and
of the circumstances names a list of those files, and that hash with theirs names the compiled model.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import trio
import xxhash

from trinn.api.origins import Origin
from trinn.api.signature import Signature
from trinn.backends import caching
from trinn.backends.caching import Storable
from trinn.compiler.archives import FORMAT, Archive, Stowed, read_archive
from trinn.compiler.flattening import Unstorable
from trinn.compiler.placement import Preferences
from trinn.compiler.plan import Constant
from trinn.compiler.program import Program
from trinn.cores import usable_cores
from trinn.errors import ModelError
from trinn.graph import custom
from trinn.graph.descriptions import Metadata
from trinn.graph.external import Locate
from trinn.graph.ops.random import default_seed

_LIBRARIES = "numpy", "ml_dtypes", "onnx", "tflite"
"""Their releases may change what a file compiles to."""

_PART_BYTES, _READ_BYTES = 1 << 24, 1 << 16
"""A file is hashed in parts, side by side, and each part is read in pieces that stay in the L2 cache.

Each thread's heap keeps room for a piece afterwards, so they are small.
"""

_IMPORTED_AT = time.time()

_log = logging.getLogger(__name__)
_used: ContextVar[list[Path] | None] = ContextVar("used", default=None)


class Prepared(NamedTuple):
    """All that is needed to start a model. `notes` are any further records that its loader wants kept."""

    signature: Signature
    metadata: Metadata
    program: Program
    notes: Any = None


@contextmanager
def noting_entries() -> Iterator[list[Path]]:
    """Give a list that gets the files of each model which is loaded through the cache inside the block."""
    paths: list[Path] = []
    token = _used.set(paths)
    try:
        yield paths
    finally:
        _used.reset(token)


def open_entry(
    path: Path, locate: Locate, name: str, preferences: Preferences, options: object
) -> Entry | None:
    """Find a model's place in the cache, if it can have one. `options` must have a `repr` that says all."""
    if os.environ.get("TRINN_CACHE_MODELS") == "0":
        return None
    limit = caching.size_limit()
    try:
        return Entry(path, locate, name, preferences, options, limit)
    except (OSError, Unstorable) as why:
        _log.debug("%s is not cached: %s", name, why)
        return None


class Entry:
    """A model's place in the cache. If nothing is `kept` there, the model must be imported from `origin`."""

    def __init__(
        self, path: Path, locate: Locate, name: str, preferences: Preferences, options: object, limit: int
    ) -> None:
        self._preferences, self._locate, self._limit = preferences, locate, limit
        self._backends = {backend.id: backend for backend in preferences.every_backend}
        self._custom_uses, self._source = custom.uses(), _source_digest()
        circumstances = _circumstances(preferences), self._source, name, options
        self.origin = Origin(path, self._locate_data, name)
        if not self.origin.is_plain_file or path.stat().st_size > limit:
            raise Unstorable("it is no plain file, or is larger than the cache")
        self._digests = {self.origin.path: _file_digest(self.origin.path)}
        self._data: dict[str, str | None] = {}
        self._key = _hash(FORMAT, circumstances, self._digests[self.origin.path])
        self._list_path = caching.cache_path(caching.MODELS, f"{self._key}.dat")
        self.notes: Any = None
        """What `keep` stores as `Prepared.notes`."""
        self.kept = self._read()

    def _locate_data(self, location: str) -> Path:
        """Hash a data file before the importer reads it. One that cannot be gets None."""
        path = self._locate(location).absolute()
        with suppress(OSError):
            if path not in self._digests and path.stat().st_size <= self._limit:
                self._digests[path] = _file_digest(path)
        self._data[location] = self._digests.get(path)
        return path

    @property
    def _path(self) -> Path:
        return self._list_path.with_name(f"{_hash(self._key, sorted(self._data.items()))}.bin")

    @property
    def _size_path(self) -> Path:
        """Where the size is noted of a model that has outgrown its room, so that it is not written again."""
        return self._path.with_suffix(".dat")

    def _read(self) -> Prepared | None:
        if (listed := caching.read_entry(self._list_path)) is None:
            return None
        try:
            for location in json.loads(listed):
                self.origin.locate(location)
        except ModelError:  # the importer will say so, and name the tensor
            return None
        with self._preferences.preparing(trio.from_thread.check_cancelled):
            try:
                prepared: Prepared = read_archive(self._path, self._named)
            except (OSError, ValueError, LookupError, Unstorable) as why:
                _log.debug("%s is not taken from the cache: %s", self.origin.name, why)
                return None
        caching.note_use(self._path)
        if (used := _used.get()) is not None:
            used += self._list_path, self._path
        return prepared

    def keep(self, signature: Signature, metadata: Metadata, plan: Callable[..., Program]) -> Program:
        """Have a program made, and store it if that can be done. The result is then the stored one.

        Each weight goes to the file as soon as it is packed, so they are never all in memory. If the file
        cannot be finished, they are read back from it.
        """
        try:
            archive = Archive(self._path, room := self._room())
        except (OSError, Unstorable) as why:
            _log.debug("%s is not cached: %s", self.origin.name, why)
            return plan()
        with archive.draft:
            program = plan(stow=archive.stow)
            try:
                archive.finish(Prepared(signature, metadata, program, self.notes), self._name_of)
                kernels = sum(file.nbytes for file in caching.cache_files() if file.is_kernel_in_use)
                if archive.nbytes + kernels > room:
                    raise Unstorable("it would evict kernels that are in use")
                self._require_unchanged()
                archive.draft.publish()
                caching.write_entry(self._list_path, json.dumps(list(self._data)).encode())
                if stored := self._read():
                    return stored.program
            except (OSError, MemoryError, Unstorable) as why:
                _log.debug("%s is not cached: %s", self.origin.name, str(why))
            try:
                _unstow(program, archive)
            except OSError as error:
                raise ModelError(f"its weights went to the cache, and cannot be read back: {error}") from None
        if archive.nbytes > room:
            caching.write_note(self._size_path, str(archive.nbytes).encode())
        return program

    def _room(self) -> int:
        """Give the most bytes that the entry may take, unless it is plain that there can be none."""
        if custom.uses() != self._custom_uses:  # one that ran at load leaves no trace in the program
            raise Unstorable("it may have a custom operator")
        if (folder := caching.cache_folder(caching.MODELS)) is None:
            raise Unstorable("the cache cannot be written")
        caching.sweep_drafts()
        room = min(self._limit, shutil.disk_usage(folder).free // 2)
        likely = caching.read_entry(self._size_path) or sum(path.stat().st_size for path in self._digests)
        if int(likely) > room or None in self._data.values():
            raise Unstorable("it is larger than the cache, or than half of the free disk")
        return room

    def _require_unchanged(self) -> None:
        is_changed = any(_file_digest(path) != digest for path, digest in self._digests.items())
        if is_changed or self.origin.changed_file() or _source_digest() != self._source:
            raise Unstorable("its files changed while it was being loaded")

    def _name_of(self, given: object) -> str | None:
        for backend in self._backends.values():
            assert isinstance(backend, Storable)
            if name := "." if given is backend else backend.name_of(given):
                return f"{backend.id} {name}"
        return None

    def _named(self, words: str) -> object:
        backend_id, _, name = words.rpartition(" ")
        backend = self._backends[backend_id]
        assert isinstance(backend, Storable)
        return backend if name == "." else backend.named(name)


def _unstow(program: Program, archive: Archive) -> None:
    read = cache(archive.unstow)
    for plan in program.plans():
        for value, (memory, array) in plan.constants.items():
            if isinstance(array, Stowed):
                plan.constants[value] = Constant(memory, read(array))


def _circumstances(preferences: Preferences) -> object:
    """List what a compiled model depends on, besides its files, its options and trinn's source."""
    devices = []
    for backend in preferences.every_backend:
        if Storable not in type(backend).__bases__:  # a subclass may compile otherwise
            raise Unstorable(f"the kernels of {backend.id} cannot be stored")
        assert isinstance(backend, Storable)
        config = vars(backend.config) | {"dtypes": sorted(map(str, backend.config.dtypes))}
        devices.append((backend.id, config, backend.identity()))
    order = [backend.id for backend in preferences.backends]
    pins = sorted((key, backend.id) for key, backend in preferences.pins.items())
    releases = sys.version, *map(_release, _LIBRARIES)
    placing = order, pins, preferences.fallback, preferences.precision
    return devices, placing, releases, custom.registered(), default_seed.get()


def _release(library: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(library)
    return None


def _source_digest() -> str:
    """Hash trinn's source, which must be the source that this process runs."""
    digest, tree = xxhash.xxh3_128(), os.walk(Path(__file__).parents[1])
    sources = sorted(f"{top}/{name}" for top, _, names in tree for name in names if name.endswith(".py"))
    for source in sources:
        with open(source, "rb", buffering=0) as file:  # noqa: PTH123  # pathlib would double the time
            digest.update(file.read())
            if _IMPORTED_AT < os.fstat(file.fileno()).st_ctime <= time.time():
                raise Unstorable("trinn has been changed since it was imported")
    if not sources:
        raise Unstorable("trinn is installed without its source")
    return digest.hexdigest()


def _file_digest(path: Path) -> str:
    """Hash a file's contents. Its size and dates would be quicker, but they can stay the same."""

    def digest_from(start: int) -> bytes:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            file.seek(start)
            for _ in range(_PART_BYTES // _READ_BYTES):
                digest.update(file.read(_READ_BYTES))
        return digest.digest()

    starts = range(0, path.stat().st_size, _PART_BYTES)
    if len(starts) > 1:
        # No thread can start when memory is short, or once the main thread has ended.
        with suppress(RuntimeError), ThreadPoolExecutor(usable_cores(), "trinn-hash") as pool:
            return _hash(*pool.map(digest_from, starts))
    return _hash(*map(digest_from, starts))


def _hash(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()
