"""The event loop's side of the scheduler: worker threads, and the tokens of their tasks."""

from __future__ import annotations

import ctypes
import heapq
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trinn.backends.cpu import scheduler as board
from trinn.backends.cpu.native import SCRATCH_BYTES, Native
from trinn.backends.cpu.scheduler import LINE, WORD
from trinn.backends.cpu.tasks import Task
from trinn.backends.interface import Token
from trinn.backends.tensor import host_buffer

HAS_CLOCK = hasattr(time, "clock_gettime")
"""Whether workers can time their tiles; on Windows they cannot."""


@dataclass(slots=True, eq=False)
class Launched(Token):
    task: Task | None = None
    index: int = 0
    slot: int = 0


class Workers:
    """Threads that enter native code once, and take the GIL again only to end."""

    def __init__(self, count: int, capacity: int, doorbell: socket.socket) -> None:
        self._launch, self._stop = _callable(board.launch), _callable(board.stop)
        self._replay = _callable(board.replay)
        serve = _callable(board.serve, releases_gil=True)

        self._slot_bytes = board.SHARES + count * LINE + -(-capacity * WORD // LINE) * LINE
        self._first_slot = board.HEADER_BYTES + count * LINE
        self._memory = host_buffer(self._first_slot + capacity * self._slot_bytes)
        self._memory.handle[:] = 0
        self._words = memoryview(self._memory.handle).cast("q")
        self._scratch = host_buffer((count + 1) * SCRATCH_BYTES)  # the first share is the loop's
        self._locks = [_held_lock() for _ in range(count)]
        self._write_header(doorbell)

        self._free = list(range(capacity))
        self._leaders = (ctypes.c_int64 * capacity)()
        self._leaders_address = ctypes.addressof(self._leaders)
        self._launched: list[Launched] = []
        self._threads = [
            threading.Thread(
                target=serve, args=[self._memory.address, me], name=f"trinn-cpu-{me}", daemon=True
            )
            for me in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def _write_header(self, doorbell: socket.socket) -> None:
        system = ctypes.CDLL("ws2_32" if sys.platform == "win32" else None)
        self._set(board.WORKERS, self._memory.address + board.HEADER_BYTES)
        self._set(board.WORKER_COUNT, len(self._locks))
        self._set(board.SLOTS, self._memory.address + self._first_slot)
        self._set(board.SLOT_BYTES, self._slot_bytes)
        self._set(board.ACQUIRE, _address(ctypes.pythonapi.PyThread_acquire_lock))
        self._set(board.RELEASE, _address(ctypes.pythonapi.PyThread_release_lock))
        self._set(board.SEND, _address(system.send))
        self._set(board.DOORBELL, doorbell.fileno())
        if HAS_CLOCK:
            self._set(board.READ_CLOCK, _address(system.clock_gettime))
            self._set(board.CLOCK, time.CLOCK_MONOTONIC)
        for index, lock in enumerate(self._locks):
            worker = board.HEADER_BYTES + index * LINE
            self._set(worker + board.LOCK, lock)
            self._set(worker + board.SCRATCH, self._scratch.address + (index + 1) * SCRATCH_BYTES)

    def _get(self, offset: int) -> int:
        return self._words[offset // WORD]

    def _set(self, offset: int, value: int) -> None:
        self._words[offset // WORD] = value

    def launch(self, task: Task, after: Sequence[Launched], report: bool) -> Token:
        index = heapq.heappop(self._free)  # low slots first: workers scan all that were ever used
        leaders = {token.index for token in after}
        self._leaders[: len(leaders)] = list(leaders)
        self._launch(self._memory.address, index, task.address, report, self._leaders_address, len(leaders))
        token = Launched(task=task, index=index, slot=self._first_slot + index * self._slot_bytes)
        self._launched.append(token)
        return token

    def cancel(self, token: Launched) -> None:
        self._set(token.slot + board.SKIP, 1)

    def collect(self) -> list[Token]:
        ended: list[Token] = []
        launched, self._launched = self._launched, []
        for token in launched:
            if self._words[(token.slot + board.STATE) // WORD] != board.ENDED:
                self._launched.append(token)
                continue
            task, token.task = token.task, None
            assert task is not None
            token.spans = task.take_spans()
            if fault := self._get(token.slot + board.FAULT):
                task.blame(token, fault, self._get(token.slot + board.FAULTY_CALL))
            heapq.heappush(self._free, token.index)
            ended.append(token)
        return ended

    def replay(self, task: Task) -> Token:
        """Run `task` on the event loop's thread."""
        token, row = Token(), ctypes.c_int64()
        if fault := self._replay(task.address, self._scratch.address, ctypes.addressof(row)):
            task.blame(token, fault, row.value)
        return token

    def close(self) -> None:
        self._stop(self._memory.address)
        for thread in self._threads:
            thread.join()
        for lock in self._locks:
            _python_api("PyThread_free_lock", None, ctypes.c_void_p)(lock)


def _callable(function: Native, *, releases_gil: bool = False) -> Callable[..., int]:
    prototype = ctypes.CFUNCTYPE if releases_gil else ctypes.PYFUNCTYPE
    return prototype(ctypes.c_int64, *[ctypes.c_int64] * function.arity)(function.address)


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _python_api(name: str, *types: type | None) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))  # type: ignore[arg-type]


def _held_lock() -> int:
    """CPython's own lock is portable, as fast as a futex, and needs no GIL."""
    lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)()
    _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
    return lock
