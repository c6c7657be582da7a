"""The calling convention of CPU kernels, and their compilation and disk cache."""

from __future__ import annotations

import hashlib
import re
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding
import numba

from trinn.backends.caching import cache_folder, progress
from trinn.graph.types import Array

SCRATCH_BYTES = 1 << 20
"""What each worker has to itself, aligned to a cache line."""

FAULTS = {1: "an index is out of range"}
"""What a kernel's result means, if it is not 0."""


class Call(NamedTuple):
    """A kernel and its arguments. A step of this backend is a list of calls, which run one after another.

    Workers call `kernel(address of arguments, tile, address of scratch)` for each of `tiles` tiles, in
    any order and several at once. `tables` keeps alive whatever else the arguments point to.
    """

    kernel: int
    arguments: Array
    tiles: int
    tables: object = None


class Native:
    """A function of 64-bit integers that is compiled, or read from the cache, when first needed."""

    _compiling = threading.Lock()

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: Any = None
        self.arity = function.__code__.co_argcount

    @property
    def address(self) -> int:
        return int(self._load().address)

    def _load(self) -> Any:
        if self._compiled is None:
            with self._compiling:
                self._compiled = self._compiled or _compile(self._function)
        return self._compiled


def _compile(function: Callable[..., Any]) -> Any:
    signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
    folder = cache_folder("cpu", _fingerprint(Path(function.__code__.co_filename)))
    name = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"
    if folder is None or not any(folder.glob(f"*/{name}-*.nbi")):
        progress.info("compiling cpu kernel %s", function.__name__)
    # numba has no setting for one function's cache folder, and reads this one as it makes the function.
    usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder or "")
    try:
        return numba.cfunc(signature, cache=folder is not None, error_model="numpy")(function)
    finally:
        numba.config.CACHE_DIR = usual


@cache
def _fingerprint(source: Path) -> str:
    """Changes with anything that a file's compiled code depends on; numba notices only the file itself."""
    target = numba.config.CPU_NAME, numba.config.CPU_FEATURES, llvmlite.binding.get_host_cpu_name()
    digest = hashlib.blake2b(f"{numba.__version__}{target}".encode(), digest_size=8)
    for path in sorted(_imported_by(source)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _imported_by(source: Path) -> set[Path]:
    """`source`, and each file of this backend whose name stands in its imports, or in theirs."""
    modules = list(Path(__file__).parent.rglob("*.py"))
    found, unread = {source}, [source]
    while unread:
        imports = re.findall(
            r"(?m)^\s*(?:from|import) trinn\.backends\.cpu\b(?:.*\([^)]*|.*)", unread.pop().read_text("utf-8")
        )
        names = set(re.findall(r"\w+", " ".join(imports)))
        unread += [path for path in modules if path.stem in names and path not in found]
        found.update(unread)
    return found
