"""The event loop's side of the scheduler: worker threads, and the tokens of their tasks."""

from __future__ import annotations

import ctypes
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trinn.backends.cpu import clock
from trinn.backends.cpu import scheduler as board
from trinn.backends.cpu.baton import pass_baton
from trinn.backends.cpu.native import SCRATCH_BYTES, Native
from trinn.backends.cpu.preparing import load_all
from trinn.backends.cpu.scheduler import LINE, WORD
from trinn.backends.cpu.tasks import Task
from trinn.backends.interface import Rank, Token
from trinn.backends.tensor import host_buffer


@dataclass(slots=True, eq=False)
class Launched(Token):
    task: Task | None = None
    index: int = 0
    seat: int = 0


class Workers:
    """Threads that enter native code once, and take the GIL again only to end.

    They are not pinned to cores, nor scheduled as `SCHED_BATCH`: neither makes them faster.
    """

    def __init__(self, count: int, capacity: int, doorbell: socket.socket) -> None:
        functions = board.serve, board.launch, board.replay, board.stop, board.rank, board.has_ended
        load_all([*functions, pass_baton], count)  # so that a cache which has these has that too
        self._launch, self._stop = _callable(board.launch), _callable(board.stop)
        self._rank, self._replay = _callable(board.rank), _callable(board.replay)
        self._has_ended = _callable(board.has_ended)
        serve = _callable(board.serve, releases_gil=True)

        self._set_words = -(-capacity // board.BITS)
        set_bytes = -(-self._set_words * WORD // LINE) * LINE
        self._seat_bytes = board.SHARES + count * LINE + set_bytes
        self._first_seat = board.HEADER_BYTES + count * LINE + set_bytes
        self._memory = host_buffer(self._first_seat + capacity * self._seat_bytes)
        self._memory.handle[:] = 0
        self._words = memoryview(self._memory.handle).cast("q")
        self._scratch = host_buffer((count + 1) * SCRATCH_BYTES)  # the first share is the loop's
        self._locks = [_held_lock() for _ in range(count)]
        self._write_header(doorbell)

        self._free = list(reversed(range(capacity)))
        self._faulty_call = ctypes.c_int64()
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
        """Plain stores are enough, since the threads start after them."""
        system = ctypes.CDLL("ws2_32" if sys.platform == "win32" else None)
        self._set(board.WORKERS, self._memory.address + board.HEADER_BYTES)
        self._set(board.WORKER_COUNT, len(self._locks))
        self._set(board.SEATS, self._memory.address + self._first_seat)
        self._set(board.SEAT_BYTES, self._seat_bytes)
        self._set(board.STARTED, self._memory.address + board.HEADER_BYTES + len(self._locks) * LINE)
        self._set(board.SET_WORDS, self._set_words)
        self._set(board.ACQUIRE, _address(ctypes.pythonapi.PyThread_acquire_lock))
        self._set(board.RELEASE, _address(ctypes.pythonapi.PyThread_release_lock))
        self._set(board.SEND, _address(system.send))
        self._set(board.DOORBELL, doorbell.fileno())
        self._set(board.READ_CLOCK, _address(clock.READ))
        self._set(board.CLOCK, clock.NAME)
        for index, lock in enumerate(self._locks):
            worker = board.HEADER_BYTES + index * LINE
            self._set(worker + board.LOCK, lock)
            self._set(worker + board.SCRATCH, self._scratch.address + (index + 1) * SCRATCH_BYTES)

    def _get(self, offset: int) -> int:
        return self._words[offset // WORD]

    def _set(self, offset: int, value: int) -> None:
        self._words[offset // WORD] = value

    def launch(self, task: Task, after: Sequence[Launched], report: bool) -> Token:
        index = self._free.pop()
        leaders = {token.index for token in after}
        self._leaders[: len(leaders)] = list(leaders)
        self._launch(self._memory.address, index, task.address, report, self._leaders_address, len(leaders))
        token = Launched(task=task, index=index, seat=self._first_seat + index * self._seat_bytes)
        self._launched.append(token)
        return token

    def prioritize(self, token: Launched, rank: Rank) -> None:
        level = max(min(rank[0], board.LAST_LEVEL), -board.LAST_LEVEL)
        self._rank(self._memory.address, token.index, level, min(int(rank[1] * 1e6), board.LAST_LEVEL))

    def cancel(self, token: Launched) -> None:
        # A plain store is enough: the flag hands on no data, and the swaps of the new rank publish it.
        self._set(token.seat + board.SKIP, 1)
        # Skipping takes a worker no time, and until one has come by, the task holds its memory.
        self.prioritize(token, (-board.LAST_LEVEL, 0.0))

    def collect(self) -> list[Token]:
        ended: list[Token] = []
        launched, self._launched = self._launched, []
        for token in launched:
            # The plain load only spares a call. On Arm, loads of the fault and the results could pass it.
            is_likely = self._words[(token.seat + board.STATE) // WORD] == board.ENDED
            if not (is_likely and self._has_ended(self._memory.address + token.seat)):
                self._launched.append(token)
                continue
            task, token.task = token.task, None
            assert task is not None
            token.spans = task.take_spans()
            if fault := self._get(token.seat + board.FAULT):
                task.blame(token, fault, self._get(token.seat + board.FAULTY_CALL))
            self._free.append(token.index)
            ended.append(token)
        return ended

    def replay(self, task: Task) -> Token:
        """Run `task` on the event loop's thread. A trace shows it as the first worker's.

        Workers' results reach it through `collect`, and its own reach them through `launch`.
        """
        row = self._faulty_call
        fault = self._replay(self._memory.address, task.address, self._scratch.address, ctypes.addressof(row))
        token = Token(None, None, task.take_spans())
        if fault:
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
