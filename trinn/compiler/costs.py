"""Estimates of time, for cutting sequences and for sizing a device's window."""

from __future__ import annotations

from trinn.backends.interface import Config
from trinn.graph import ops


def estimate(op: ops.Op, inputs: ops.Types, outputs: ops.Types, config: Config) -> float:
    """Estimate an op's seconds, with the whole device working on it."""
    computing = op.work(inputs, outputs) / config.flops
    if isinstance(op.anchor if isinstance(op, ops.Fused) else op, ops.IntegerProduct):
        computing /= config.integer_speedup
    elif op.precision is ops.Precision.LEADS and outputs[0].dtype.itemsize == 2:
        computing /= config.half_speedup
    return config.overhead + max(computing, op.traffic(inputs, outputs) / config.bandwidth)
