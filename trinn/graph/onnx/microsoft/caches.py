"""The cache of GroupQueryAttention: where each row's keys and values lie in it, and how they are stored."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from trinn.errors import ModelError
from trinn.graph import builder, ops
from trinn.graph.composites import checked_below, stacked
from trinn.graph.ir import Value, apply, as_value, constant, elementwise
from trinn.graph.onnx.operators.common import choice
from trinn.graph.ops.base import require_rank
from trinn.graph.sizes import (
    Size,
    as_vector,
    merge_from,
    merge_leading,
    positions,
    quotient,
    reshaped,
    size_from,
    size_of,
    sizes_of,
)
from trinn.graph.types import FLOAT32, INT64, DType


@dataclass(frozen=True)
class Rows:
    """Where the tokens of each row lie. `cached` and `lengths` count them before and after this step."""

    cached: Value
    lengths: Value
    query_positions: Value

    @classmethod
    def of(cls, q: Value, k: Value, last: Value, counts: Value | None, total: Size) -> Rows:
        """A row that has fewer tokens than there are queries is padded at its end."""
        batch, queries = size_of(q, 0), size_of(q, 2)
        lengths = checked_below(reshaped(builder.cast(last, INT64), batch, 1), total) + 1
        counts = counts and reshaped(builder.cast(counts, INT64), batch, 1)
        valid = builder.clip(lengths, None, counts or queries)
        cached = lengths - builder.clip(valid, None, size_of(k, 2))
        return cls(cached, lengths, lengths - valid + positions(queries))


@dataclass(frozen=True)
class Cache:
    """The layout of the keys that one step attends to.

    For each row, `first` is the position of its first key, and `held` counts those that come from the past.
    A sliding cache has room for the step's keys as well, so its `present` is a part of it. Attention reads
    only the first `used` keys. In a growing cache all layers use as many, so they share one mask.
    """

    capacity: Size
    used: Size
    first: Value
    held: Value
    present: tuple[Value, Size] | None = None

    @classmethod
    def growing(cls, rows: Rows, past: Size, total: Size) -> Cache:
        capacity = size_from(builder.clip(as_value(total, INT64), past, None))
        return cls(capacity, total, constant([[0]], INT64), rows.cached)

    @classmethod
    def sliding(cls, rows: Rows, past: Size, new: Size, window: int) -> Cache:
        """When it is full, it drops all the positions that are outside the window at once."""
        if window < 1:
            raise ModelError("sliding_window_cache needs a local_window_size")
        slack = checked_below(as_value(past, INT64) - window, past) + 1

        def dropped(lengths: Value) -> Value:
            return (builder.relu(lengths - past) + slack - 1) / slack * slack

        first = dropped(rows.cached)
        return cls(past + new, past + new, first, rows.cached - first, (dropped(rows.lengths) - first, past))

    @property
    def key_positions(self) -> Value:
        return self.first + positions(self.used)

    def attended(self, past: Value, new: Value) -> Value:
        """The keys or values in use, in the layout that attention reads."""
        joined = apply(ops.Append(by_position=True), past, new, self.held, as_value(self.used, INT64))
        return builder.move_axis(joined, 1, 2)

    def kept(self, past: Value, new: Value) -> Value:
        """The keys or values for the next step."""
        joined = apply(ops.Append(), past, new, self.held, as_value(self.capacity, INT64))
        if self.present is None:
            return joined
        start, count = self.present
        return _taken(joined, builder.clip(start + positions(count), None, self.capacity - 1))

    def columns(self, bias: Value) -> Value:
        """The columns of a bias [batch, heads, queries, positions] that belong to these keys."""
        require_rank(bias.type, 4, "attention_bias")
        bias = builder.expand(bias, as_vector([size_of(self.first, 0), 1, 1, 1]))
        places = builder.clip(self.key_positions, None, size_of(bias, 3) - 1)
        return builder.move_axis(_taken(builder.move_axis(bias, 3, 2), places), 2, 3)


@dataclass(frozen=True)
class Codec:
    """How the cache holds keys or values: as they are, or divided by `scale` and rounded to `bits`.

    Two numbers of four bits share a byte, the first in its low half, and each is 8 more than it stands for.
    """

    scale: Value | None
    bits: int

    @classmethod
    def of(cls, kind: str, scale: Value | None, bits: int, x: Value) -> Codec:
        _, heads, _, depth = sizes_of(x)
        shapes: dict[str, list[Size] | None] = {
            "NONE": None,
            "PER_TENSOR": [],
            "PER_CHANNEL": [heads, 1, depth],
        }
        if (shape := choice("a cache's quant_type", kind, shapes)) is None:
            return cls(None, 0)
        if scale is None:
            raise ModelError("a quantised cache needs a scale")
        return cls(reshaped(scale, *shape), choice("kv_cache_bit_width", bits, {4: 4, 8: 8}))

    def encoded(self, x: Value) -> Value:
        if self.scale is None:
            return x
        limit = 1 << self.bits - 1
        steps = builder.clip(elementwise("round", builder.cast(x, FLOAT32) / self.scale), -limit, limit - 1)
        if self.bits == 8:
            return builder.cast(steps, np.int8)
        *leading, depth = sizes_of(x)
        pairs = reshaped(steps + limit, *leading, quotient(depth, 2), 2)
        return builder.cast(builder.gather(pairs, 0, 4) + builder.gather(pairs, 1, 4) * 16, np.uint8)

    def decoded(self, x: Value, dtype: DType) -> Value:
        if self.scale is None:
            return x
        steps = builder.cast(x, FLOAT32)
        if self.bits == 4:
            high = elementwise("floor", steps / 16)
            steps = merge_from(stacked([steps - high * 16, high], 4), 3) - 8
        return builder.cast(steps * self.scale, dtype)


def _taken(x: Value, places: Value) -> Value:
    """From x [batch, heads, positions, depth], the positions that `places` [batch, count] lists."""
    batch, heads, length, _ = sizes_of(x)
    starts = reshaped(positions(batch * heads), batch, heads, 1) * length
    return builder.gather(merge_leading(x, 3), starts + builder.unsqueeze(places, [1]))
