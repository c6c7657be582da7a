"""Reading the operands that give sizes and axes, and building such operands."""

from __future__ import annotations

from collections.abc import Sequence

from trinn.errors import ModelError
from trinn.graph import builder
from trinn.graph.ir import Value, as_value, constant
from trinn.graph.types import INT64, NotYetKnown


def integer(x: Value, what: str) -> int:
    """The only element of a constant."""
    elements = x.type.integers()
    if len(elements) != 1:
        raise ModelError(f"{what} must be one number, got {x.type}")
    return elements[0]


def fixed_size(x: Value, axis: int, what: str) -> int:
    size = x.shape[axis]
    if not isinstance(size, int):
        raise NotYetKnown(f"{what} must be known when the model is loaded")
    return size


def size_of(x: Value, axis: int) -> Value:
    """A scalar, which is a constant unless the size is dynamic."""
    size = x.shape[axis]
    return constant(size, INT64) if isinstance(size, int) else builder.gather(builder.shape_of(x), axis)


def vector(entries: Sequence[int | Value]) -> Value:
    """An int64 vector of numbers and scalar values."""
    parts = [builder.reshape(builder.cast(as_value(entry, INT64), INT64), [1]) for entry in entries]
    return builder.concat(parts, 0) if parts else constant([], INT64)
