"""Random numbers. A seed makes a series repeatable, but it is not LiteRT's series."""

from __future__ import annotations

from trinn.graph import builder
from trinn.graph.ir import Value, elementwise
from trinn.graph.ops.base import require_rank
from trinn.graph.tflite.operators.operands import entries, size_of, vector
from trinn.graph.tflite.reader import Tensor
from trinn.graph.tflite.registry import lowers


@lowers("RANDOM_UNIFORM")
def random_uniform(shape: Value, *, output: Tensor, seed: int = 0, seed2: int = 0) -> Value:
    return builder.random("uniform", shape, output.dtype, seed=_joined(seed, seed2))


@lowers("RANDOM_STANDARD_NORMAL")
def random_standard_normal(shape: Value, *, output: Tensor, seed: int = 0, seed2: int = 0) -> Value:
    return builder.random("normal", shape, output.dtype, seed=_joined(seed, seed2))


@lowers("MULTINOMIAL")
def multinomial(logits: Value, count: Value, *, output: Tensor, seed: int = 0, seed2: int = 0) -> Value:
    require_rank(logits.type, 2, "the logits")
    bounds = builder.unsqueeze(builder.cumulative(builder.softmax(logits), "sum", 1), [1])
    shape = vector([size_of(logits, 0), *entries(count, 1, "the number of samples"), 1])
    draws = builder.random("uniform", shape, logits.dtype, seed=_joined(seed, seed2))
    is_past = elementwise("less_equal", bounds, draws * builder.gather(bounds, [-1], axis=2))
    return builder.reduce(builder.cast(is_past, output.dtype), "sum", [2])


def _joined(seed: int, seed2: int) -> int | None:
    """Two zeros ask for a series that differs on every load."""
    return (seed % 2**64 << 64 | seed2 % 2**64) or None
