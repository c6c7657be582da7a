"""Calls NVIDIA's driver library through ctypes, and frees what it makes."""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from trinn.backends.gpu.forking import is_forked
from trinn.errors import DeviceError

OUT_OF_MEMORY, NO_DEVICE, NOT_READY = 2, 100, 600

_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class NoDriverError(DeviceError):
    """NVIDIA's driver is not installed."""


@functools.cache
def address_of(function: str) -> int:
    try:
        return ctypes.cast(_load()[function], ctypes.c_void_p).value or 0
    except AttributeError as error:
        raise DeviceError(f"NVIDIA's driver has no {function}; update it") from error


def _load() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError as error:
        raise NoDriverError(f"NVIDIA's driver is not installed ({error})") from error


@functools.cache
def _function(address: int, arguments: int, *, holds_gil: bool = False) -> Callable[..., int]:
    """Every argument is passed as a word, be it a number or a pointer."""
    prototype = ctypes.PYFUNCTYPE if holds_gil else ctypes.CFUNCTYPE
    return prototype(ctypes.c_int, *[ctypes.c_void_p] * arguments)(address)


def status_of(function: str, *arguments: Any) -> int:
    return _function(address_of(function), len(arguments))(*arguments)


def check(action: str, status: int) -> None:
    if status:
        name = ctypes.c_char_p(b"status %d" % status)
        status_of("cuGetErrorName", status, ctypes.byref(name))
        kind = MemoryError if status == OUT_OF_MEMORY else DeviceError
        raise kind(f"CUDA could not {action}: {(name.value or b'an unknown error').decode()}")


def ask(action: str, function: str, *arguments: Any) -> int:
    """Call a function that leaves its result at its first argument, and give that result."""
    result = ctypes.c_uint64()
    check(action, status_of(function, ctypes.byref(result), *arguments))
    return result.value


class Context:
    """A device's primary context, which PyTorch and other libraries share. It lasts until exit.

    It is current only inside `with`, so a thread keeps whatever device such a library has given it.
    """

    def __init__(self, device: int, *, overlaps_kernels: bool) -> None:
        self.overlaps_kernels = overlaps_kernels
        """Whether its kernels wait for their inputs themselves, so that a graph may start them early."""

        self.handle = ask("open the device", "cuDevicePrimaryCtxRetain", device)
        # These two never block, and winning the GIL back would take longer than they do.
        self._push = _function(address_of("cuCtxPushCurrent_v2"), 1, holds_gil=True)
        self._pop = _function(address_of("cuCtxPopCurrent_v2"), 1, holds_gil=True)

    def __enter__(self) -> None:
        check("use the device", self._push(self.handle))

    def __exit__(self, *exception: object) -> None:
        self._pop(ctypes.byref(ctypes.c_uint64()))

    def status_of(self, function: str, *arguments: Any) -> int:
        if status := self._push(self.handle):
            return status
        try:
            return status_of(function, *arguments)
        finally:
            self.__exit__()

    def call(self, action: str, function: str, *arguments: Any) -> None:
        check(action, self.status_of(function, *arguments))

    def is_pinned(self, address: int) -> bool:
        """Whether the device can reach this host memory, by the same address."""
        found = ctypes.c_uint64()
        status = self.status_of("cuMemHostGetDevicePointer_v2", ctypes.byref(found), address, 0)
        return not status and found.value == address

    def make(self, action: str, maker: str, destroyer: str, *arguments: Any) -> Handle:
        with self:
            return Handle(self, ask(action, maker, *arguments), destroyer)


class Handle:
    """Something of the driver's. It is destroyed with the last reference to it, or sooner by `release`."""

    def __init__(self, context: Context, value: int, destroyer: str) -> None:
        self.value = value
        self.release = weakref.finalize(self, _destroy, context, value, destroyer)
        self.release.atexit = False


def _destroy(context: Context, value: int, destroyer: str) -> None:
    if not is_forked():
        context.status_of(destroyer, value)  # it fails only if the device is lost, and all with it
