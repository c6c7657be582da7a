"""Vectorised numba kernels, replayed natively on the runtime's own worker threads."""

from trinn.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
