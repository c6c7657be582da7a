"""Operators that reshape, join or pad."""

from __future__ import annotations

from collections.abc import Sequence

from trinn.graph import builder
from trinn.graph.ir import Value
from trinn.graph.tflite.operators.activations import activate
from trinn.graph.tflite.registry import lowers


@lowers("RESHAPE")
def reshape(x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()) -> Value:
    """Old files give the shape as an option, in which [0] stands for a scalar."""
    if shape is not None and shape.rank == 1:
        return builder.reshape(x, shape)
    return builder.reshape(x, [] if list(new_shape) == [0] else new_shape)


@lowers("CONCATENATION")
def concatenation(*parts: Value, axis: int = 0, fused_activation_function: str = "NONE") -> Value:
    return activate(builder.concat(parts, axis), fused_activation_function)


@lowers("PAD", "PADV2")
def pad(x: Value, widths: Value, fill: Value | None = None) -> Value:
    return builder.pad(x, widths, fill=0 if fill is None else fill)
