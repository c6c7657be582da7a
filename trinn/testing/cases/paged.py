"""Attention over a paged cache. Each backend lays the cache out in its own way, so each case starts empty."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from trinn.graph import ops
from trinn.graph.ops.paged import PAGE
from trinn.graph.types import Array
from trinn.testing.case import CPU, OUTSIDE, Case, Constant, sample

_Q, _K, _V, _POOL, _START, _PLACES, _TABLE, _SINKS = range(8)


def _coarse(*shape: int) -> Array:
    """Numbers whose products are exact, so that all backends round a turned key to the same float16."""
    return np.asarray(np.round(sample(*shape) * 32) / 32, np.float32)


def _case(name: str, op: ops.PagedAttention, lengths: Sequence[int], *, pairs: int = 0) -> Case:
    counts = [-(-length // PAGE) for length in lengths]
    firsts = np.cumsum([0, *counts])
    places = [(position, firsts[at]) for at, length in enumerate(lengths) for position in range(length)]
    widths = op.heads * op.depth, op.kv_heads * op.depth, op.kv_heads * op.width
    inputs = [
        *(_coarse(len(places), width) for width in widths),
        np.full((sum(counts) + 1, op.words + 16), 0xFFFFFFFF, np.uint32),  # NaN in either width
        Constant(np.array(16, np.int32)),
        np.array(places, np.int32),
        np.arange(sum(counts), 0, -1, dtype=np.int32),
        Constant(np.full(op.heads, -np.inf, np.float32)),
        *(_coarse(len(places), pairs).clip(-1, 1) for _ in range(2 if pairs else 0)),
    ]
    return Case(f"paged-{name}", op, inputs)


def _with(case: Case, name: str, operand: int, where: int | tuple[int, ...], value: float | Array) -> Case:
    """A case with part of one operand changed."""
    arrays = [array.copy() for array in case.arrays]
    arrays[operand][where] = value
    return replace(case, name=f"paged-{name}", inputs=arrays)


def paged_cases() -> Iterator[Case]:
    plain = ops.PagedAttention(6, 2, 16, 16, 0.25)
    odd = ops.PagedAttention(5, 1, 23, 70, 0.2, window=21, softcap=1.5, interleaved=True, is_half=True)
    grouped = _case("grouped", plain, [1, 35, 16], pairs=8)
    yield grouped
    yield _case("one token", replace(plain, heads=3, kv_heads=3), [1], pairs=8)
    yield _case("few tokens", replace(plain, heads=10, depth=44, width=36, window=45), [60], pairs=8)
    yield _case("edges of pages", plain, [15, 17, 1, 1, 64, 65])
    yield _case("several blocks of keys", replace(plain, heads=3, kv_heads=1), [275], pairs=3)
    yield _case("window", replace(plain, heads=2, window=3), [70, 2], pairs=8)
    yield _case("window of one", replace(plain, window=1), [19], pairs=8)
    yield _case("soft cap", replace(plain, softcap=2.0), [20])
    yield _case("odd sizes", odd, [3, 50], pairs=9)
    yield _with(grouped, "sinks", _SINKS, (), np.array([-np.inf, -3, 0, 1, 4, 200]))
    yield _with(grouped, "a later value of NaN", _V, 20, np.nan)
    yield _with(grouped, "a later key of NaN", _K, 20, np.nan)
    order = np.random.default_rng(0).permutation(len(grouped.arrays[_Q]))
    yield _with(grouped, "tokens in any order", _PLACES, (), grouped.arrays[_PLACES][order])
    halves = _case("float16", replace(plain, is_half=True), [3, 50], pairs=5)
    narrowed = [array.astype(np.float16) for array in halves.arrays[:_POOL]]
    yield replace(halves, inputs=[*narrowed, *halves.inputs[_POOL:]], refused_by=CPU)
    faults: dict[str, tuple[int, int | tuple[int, ...], int]] = {
        "a negative start": (_START, (), -16),
        "a late start": (_START, (), 32),
        "a negative position": (_PLACES, (4, 0), -1),
        "a position beyond the table": (_PLACES, (51, 0), PAGE),
        "a sequence before the table": (_PLACES, (0, 1), -1),
        "a sequence beyond the table": (_PLACES, (30, 1), 2**31 - 1),
        "a negative page": (_TABLE, 1, -1),
        "a page beyond the pool": (_TABLE, 2, 6),
    }
    for name, fault in faults.items():
        yield replace(_with(grouped, name, *fault), fails=OUTSIDE)
