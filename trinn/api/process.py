"""What ties a runtime to its process: threads, which no fork or pickle copies, and which end at exit."""

from __future__ import annotations

import _thread
import atexit
import ctypes
import importlib
import os
import queue
import select
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import ClassVar, NoReturn

import trio

from trinn.errors import ClosedError, Error, UnsupportedError

_IMPORTED_LATE = ("trinn.", "huggingface_hub", "jinja2", "re2", "tokenizers")


class Process:
    """The process that an object was made in. A forked child has a `current` one of its own."""

    current: ClassVar[Process]

    def __init__(self) -> None:
        self.is_parent = False
        """Whether this is seen from a forked child, where none of its threads exists."""
        self.is_exiting = False
        self.resources: set[object] = set()
        """What a forked child must never finalise: it would flush the parent's files, or call a driver."""
        self.watched: set[weakref.ref[object]] = set()
        self.at_exit: set[Callable[[], None]] = set()

    def check(self, description: str) -> None:
        if self.is_parent:
            raise ClosedError(
                f"{description} was made before this process was forked, and threads do not survive a fork. "
                'Open a new runtime in the child, or start it with multiprocessing\'s "spawn" method.'
            )


def _finish_imports() -> None:
    """Wait for what a load is importing in another thread, or the child would wait for that for ever."""
    finished: set[str] = set()
    while names := {name for name in sys.modules.copy() if name.startswith(_IMPORTED_LATE)} - finished:
        for name in names:
            with suppress(ImportError):
                importlib.import_module(name)
        finished |= names


def _after_fork() -> None:
    parent, Process.current = Process.current, Process()
    parent.is_parent = True
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(parent))  # so that its resources outlive the interpreter


def _exit() -> None:
    Process.current.is_exiting = True
    with ExitStack() as closers:  # each is called, even if another fails
        for close in Process.current.at_exit.copy():
            closers.callback(close)


Process.current = Process()
atexit.register(_exit)  # on import, so that the handlers which a program registers can still use its runtimes
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_imports, after_in_child=_after_fork)


class _PicklingError(Error, TypeError):
    """A refusal to be pickled or copied, as the `TypeError` that callers of those expect."""


class Unpicklable:
    def __reduce__(self) -> NoReturn:
        raise _PicklingError(
            f"a trinn {type(self).__name__} cannot be pickled or copied, since it runs on this process's "
            "threads. Share it between threads as it is; to another process, send the model's path or bytes, "
            "and load that in a runtime opened there."
        )


def when_dropped(owner: object, close: Callable[[], object]) -> None:
    """Call `close` on the current trio loop once `owner` is garbage. It must not refer to `owner`."""
    loop, process = trio.lowlevel.current_trio_token(), Process.current

    @trio.lowlevel.enable_ki_protection  # Python ignores what a callback raises, so a Ctrl-C would be lost
    def close_soon(reference: weakref.ref[object]) -> None:
        process.watched.remove(reference)
        if not (process.is_parent or process.is_exiting):
            with suppress(trio.RunFinishedError):
                loop.run_sync_soon(close)

    process.watched.add(weakref.ref(owner, close_soon))


def green_library() -> str | None:
    """The library that has monkey-patched what trio and the workers need in order to wait, if any has."""
    for primitive in (_thread.start_new_thread, select.select, queue.SimpleQueue):
        if primitive.__module__.startswith(("gevent", "eventlet")):
            return primitive.__module__.partition(".")[0]
    return None


def require_native_threads() -> None:
    if library := green_library():
        raise UnsupportedError(
            f"trinn needs native threads, and {library} has monkey-patched them. Leave the modules thread, "
            "select and queue unpatched, or run trinn in a process of its own."
        )
