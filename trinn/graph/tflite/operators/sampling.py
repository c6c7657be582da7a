"""Random numbers. A seed makes a series repeatable, but it is not LiteRT's series."""

from __future__ import annotations

from trinn.graph import builder
from trinn.graph.composites import draw_classes
from trinn.graph.ir import Value
from trinn.graph.tflite.operators.operands import counted_entries
from trinn.graph.tflite.records import Tensor
from trinn.graph.tflite.registry import lowers


@lowers("RANDOM_UNIFORM")
def random_uniform(shape: Value, *, output: Tensor, seed: int = 0, seed2: int = 0) -> Value:
    return builder.random("uniform", shape, output.dtype, seed=_joined(seed, seed2))


@lowers("RANDOM_STANDARD_NORMAL")
def random_standard_normal(shape: Value, *, output: Tensor, seed: int = 0, seed2: int = 0) -> Value:
    return builder.random("normal", shape, output.dtype, seed=_joined(seed, seed2))


@lowers("MULTINOMIAL")
def multinomial(logits: Value, count: Value, *, output: Tensor, seed: int = 0, seed2: int = 0) -> Value:
    (samples,) = counted_entries(count, 1, "the number of samples")
    return draw_classes(logits, samples, output.dtype, _joined(seed, seed2))


def _joined(seed: int, seed2: int) -> int | None:
    """Two zeros ask for a series that differs on every load."""
    return (seed % 2**64 << 64 | seed2 % 2**64) or None
