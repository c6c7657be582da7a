"""What the planners know of a device."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from trinn.errors import DeviceError

QUAD_BYTES = 16
"""Kernels move four floats at once from addresses that are multiples of this."""

WARP = 32
"""The threads that run in step on NVIDIA's devices."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True, kw_only=True, eq=False)
class Limits:
    """All that the planners know of a device. It is hashed by identity, since it is a key of their caches."""

    is_gpu: bool
    compute_units: int
    group_size: int
    local_bytes: int
    buffer_bytes: int
    parameter_bytes: int
    has_doubles: bool
    has_ptx: bool = False
    """Whether kernels may hold NVIDIA's own instructions, up to those of compute capability 8.0."""

    is_hopper: bool = False
    """Whether they may also hold those of 9.0, and take all of its local memory: see `cuda/hopper.py`."""

    has_fast_doubles: bool = False
    """Whether it is a Hopper whose tensor cores multiply doubles as fast as its other units do floats."""

    shares_memory: bool = False
    """Whether it is an integrated GPU, which can work in the host's memory."""

    @cached_property
    def threads(self) -> int:
        """The size of a work-group outside matrix products: a power of two, with 64 local bytes each."""
        most = min(256 if self.is_gpu else 64, self.group_size, self.local_bytes // 64)
        return 1 << (most.bit_length() - 1)

    @property
    def busy_threads(self) -> int:
        """About how many threads it takes to keep the whole device busy."""
        return self.compute_units * (1024 if self.is_gpu else self.threads)


def too_few_threads(operation: str, group_size: int) -> DeviceError:
    return DeviceError(
        f"{operation}: the driver allows its kernel only {group_size} threads in a work-group; "
        "use `pins` to put it on another backend"
    )
