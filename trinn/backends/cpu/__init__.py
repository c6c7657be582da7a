"""Vectorised numba kernels, replayed natively on the runtime's own worker threads."""
