"""Reductions, ops along rows, and matrix products."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from trinn.graph import ops
from trinn.graph.ops.algebra import Reduction
from trinn.graph.types import Array
from trinn.testing.case import CPU, OPENCL, Case, integers, sample, spoilt, weights


def reduce_cases() -> Iterator[Case]:
    def reduced(
        kind: Reduction, x: Array, axes: list[int], keep_axes: bool = False, name: str = "", **options: Any
    ) -> Case:
        name = f"reduce-{kind}-{x.dtype}-{x.shape}-{axes}{name}"
        return Case(name, ops.Reduce(kind, keep_axes), [x, integers(*axes)], **options)

    kind: Reduction
    for kind in ("sum", "mean", "max", "min"):
        yield reduced(kind, sample(5, 131), [-1], keep_axes=True)
        yield reduced(kind, sample(2, 9, 7, 21), [1, 2])
        yield reduced(kind, spoilt(sample(9, 11)), [1], name="-nan")
        yield reduced(kind, sample(3, 0), [1])
    yield reduced("mean", sample(1, 64, 64, 16), [1, 2], keep_axes=True)
    yield reduced("mean", sample(3, 50, 70), [0, 1, 2])
    yield reduced("mean", sample(2, 3), [])
    yield reduced("sum", sample(3, 4, 5, 6), [0, 2])
    yield reduced("mean", sample(300, 2, 1, 5), [0, 3])
    yield reduced("max", sample(3, 2, 0), [0, 2])
    yield reduced("prod", sample(4, 5), [0], refused_by=CPU)
    yield reduced("max", spoilt(sample(40, 3), -np.inf), [0], name="-inf")
    for kind in ("argmax", "argmin"):
        yield reduced(kind, sample(4, 300).round(), [1], name="-ties")
        yield reduced(kind, spoilt(sample(70, 6)), [0], name="-nan")
        yield reduced(kind, sample(2, 150_001).clip(-4, 4), [1], keep_axes=True, name="-vocabulary")
        yield reduced(kind, np.full((1, 70_000), np.inf * (kind == "argmin" or -1), np.float32), [1])
        yield reduced(kind, spoilt(sample(3, 4099).clip(-2, 2)), [1], name="-nan")
        yield reduced(kind, spoilt(sample(90, 21), -np.nan), [1], name="-short")
        yield reduced(kind, sample(2, 5, 1100).round(), [1], name="-columns")
        yield reduced(kind, sample(40, 3, 2, scale=0.2).round(), [1], name="-zeros")
    yield reduced("argmax", np.arange(9001, dtype=np.float32), [0], name="-last")
    for kind in ("sum", "prod", "min", "argmax"):
        yield reduced(kind, sample(4, 7, dtype=np.int32), [1])
    yield reduced("mean", sample(4, 7, dtype=np.int32), [1], refused_by=CPU)
    yield reduced("min", sample(3, 0, dtype=np.int32), [1])
    yield reduced("sum", sample(3, 4, 5, 2, dtype=np.int64), [2, 1])
    yield reduced("sum", sample(3, 4, 5, dtype=np.int64), [0, 2], refused_by=CPU)
    yield reduced("max", sample(6, 2, dtype=bool), [1])


def row_cases() -> Iterator[Case]:
    for shape in [(1, 1), (3, 7), (2, 3, 128), (5, 1001), (2, 6625), (0, 4)]:
        width = shape[-1]
        yield Case(f"softmax-{shape}", ops.Softmax(), [sample(*shape, scale=4)])
        yield Case(
            f"normalize-{shape}", ops.Normalize(1e-5), [sample(*shape), weights(width), weights(width)]
        )
    yield Case("softmax-log", ops.Softmax(log=True), [sample(4, 37, scale=30)])
    yield Case("softmax-large", ops.Softmax(), [sample(4, 37) + 1e4])
    yield Case("softmax-masked", ops.Softmax(), [spoilt(sample(6, 20), -np.inf)])
    yield Case("softmax-all-masked", ops.Softmax(), [np.full((2, 5), -np.inf, np.float32)])
    yield Case("softmax-nan", ops.Softmax(), [spoilt(sample(6, 20))])
    yield Case("softmax-float64", ops.Softmax(), [sample(2, 5, dtype=np.float64)], refused_by=CPU + OPENCL)
    yield Case("normalize-rms", ops.Normalize(0.1, center=False), [sample(3, 50), sample(50), sample(50)])
    yield Case("normalize-offset", ops.Normalize(1e-12), [sample(3, 384) + 30, weights(384), weights(384)])

    def attention(
        name: str, batch: int, queries: int, keys: int, heads: int, depth: int, width: int, *mask: Array
    ) -> Case:
        shapes = [(queries, heads, depth), (keys, heads, depth), (keys, heads, width)]
        return Case(
            f"attention-{name}", ops.Attention(depth**-0.5), [*(sample(batch, *s) for s in shapes), *mask]
        )

    yield attention("plain", 2, 16, 16, 3, 32, 32)
    yield attention("odd", 1, 5, 37, 2, 15, 7)
    yield attention("long", 1, 70, 257, 2, 64, 64)
    yield attention("one-query", 2, 1, 9, 1, 8, 130)
    yield attention("no-keys", 1, 3, 0, 2, 4, 4)
    yield attention("padding-mask", 2, 9, 40, 3, 16, 16, spoilt(sample(2, 1, 1, 40), -np.inf))
    yield attention("wide-masked", 2, 3, 10, 2, 132, 4, spoilt(sample(2, 1, 3, 10), -np.inf))
    yield attention("whole-mask", 2, 6, 7, 3, 8, 8, sample(2, 3, 6, 7))
    yield attention("mask-by-query", 1, 6, 7, 2, 8, 8, sample(6, 1))
    late_keys_only = np.triu(np.ones((70, 70))) == 0
    yield attention("triangle", 1, 70, 70, 1, 8, 8, np.where(late_keys_only, -np.inf, 0).astype(np.float32))

    def uneven(name: str, depth: int, *shapes: tuple[int, ...], group: int = 1) -> Case:
        inputs = [*(sample(*shape, depth) for shape in shapes[:3]), sample(*shapes[3])]
        return Case(f"attention-{name}-{depth}", ops.Attention(depth**-0.5, group, broadcasts=True), inputs)

    for depth in (16, 132):
        yield uneven("shared-heads", depth, (2, 35, 6), (2, 70, 2), (2, 70, 2), (2, 6, 35, 70), group=3)
        yield uneven("one-head-of-keys", depth, (2, 1, 3), (2, 9, 1), (2, 9, 1), (9,))
        yield uneven("one-head-of-values", depth, (2, 4, 1), (2, 9, 3), (2, 9, 1), (9,))
        yield uneven("repeated-queries", depth, (1, 1, 1), (3, 9, 2), (3, 9, 2), (35, 9), group=2)
        yield uneven("repeated-keys", depth, (3, 5, 4), (1, 1, 1), (3, 70, 4), (5, 70))
        yield uneven("repeated-by-mask", depth, (1, 5, 1), (1, 9, 1), (1, 9, 1), (3, 2, 1, 9))


def matmul_cases() -> Iterator[Case]:
    for rows, depth, columns in [
        (1, 1, 1),
        (1, 2048, 100),
        (3, 5, 7),
        (6, 16, 16),
        (64, 64, 64),
        (65, 33, 67),
        (130, 100, 132),
        (49, 1030, 40),
        (300, 24, 2),
        (4, 0, 5),
        (0, 3, 5),
    ]:
        inputs = [sample(rows, depth), weights(depth, columns, depth=depth), weights(columns)]
        yield Case(f"matmul-{rows}x{depth}x{columns}", ops.MatMul(), inputs)
    yield Case("matmul-stack-of-rows", ops.MatMul(), [sample(2, 3, 9, 20), weights(20, 12)], open_axes=(0, 2))
    yield Case("matmul-computed-bias", ops.MatMul(), [sample(5, 8), sample(8, 11), sample(11)])
    yield Case("matmul-constant-left", ops.MatMul(), [weights(7, 12), sample(3, 12, 5)])
    yield Case("matmul-constant-stack", ops.MatMul(), [sample(3, 7, 12), weights(3, 12, 5)])
    yield Case("matmul-nan", ops.MatMul(), [spoilt(sample(20, 9)), weights(9, 5)])
    for left, right in [
        ((4, 17, 32), (4, 32, 20)),
        ((2, 1, 5, 6), (3, 6, 7)),
        ((2, 1, 3, 4, 5), (1, 2, 1, 5, 3)),
    ]:
        yield Case(f"matmul-{left}-{right}", ops.MatMul(), [sample(*left), sample(*right)])
    on_integers = [sample(3, 4, dtype=np.int32), sample(4, 5, dtype=np.int32)]
    yield Case("matmul-int32", ops.MatMul(), on_integers, refused_by=CPU + OPENCL)
