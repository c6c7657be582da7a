"""Estimates of time, for cutting sequences and for sizing a device's window."""

from __future__ import annotations

from trinn.backends.interface import Config
from trinn.graph import ops


def estimate(op: ops.Op, inputs: ops.Types, outputs: ops.Types, config: Config) -> float:
    """Seconds, with the whole device on it."""
    # A view or a lookup reads no more than it writes, however large its input.
    read = outputs if isinstance(op, ops.View | ops.Gather) else inputs
    moved = sum([tensor.nominal_count * tensor.dtype.itemsize for tensor in (*read, *outputs)])
    return config.overhead + max(op.work(inputs, outputs) / config.flops, moved / config.bandwidth)
