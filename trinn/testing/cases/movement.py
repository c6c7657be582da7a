"""Ops that move elements and compute nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from trinn.graph import ops
from trinn.graph.ops.movement import PadMode
from trinn.graph.types import Array
from trinn.testing.case import CPU, OUTSIDE, Case, Constant, integers, sample, weights


def view_cases() -> Iterator[Case]:
    for shape, order in [
        ((37, 53), (1, 0)),
        ((2, 3, 19, 23), (0, 2, 3, 1)),
        ((2, 9, 7, 40), (0, 3, 1, 2)),
        ((2, 11, 3, 16), (0, 2, 1, 3)),
        ((2, 3, 2, 3, 2, 3, 2), (6, 4, 2, 0, 5, 3, 1)),
        ((1, 1, 1), (2, 0, 1)),
        ((3, 0, 2), (2, 1, 0)),
    ]:
        yield Case(f"transpose-{shape}", ops.Transpose(order), [sample(*shape)])
    for dtype in (bool, np.float16, np.int64):
        yield Case(f"transpose-{dtype.__name__}", ops.Transpose((2, 0, 1)), [sample(3, 5, 7, dtype=dtype)])
    for name, columns in {
        "channels": [[4], [20], [2], [1]],
        "odd-channels": [[3], [10], [-1], [1]],
        "stepped": [[1, 0], [9, 99], [0, 1], [2, 3]],
        "reversed": [[-1, -2], [-(2**63), 0], [2, 0], [-1, -2]],
        "one": [[1, 2, 3], [2, 3, 4], [0, 1, 2], [1, 1, 1]],
        "nothing": [[3], [3], [1], [1]],
    }.items():
        yield Case(f"slice-{name}", ops.Slice(), [sample(5, 7, 24), *(integers(*row) for row in columns)])
    yield Case("expand", ops.Expand(), [sample(3, 1, 5), integers(2, 3, 4, 5)])
    yield Case("expand-last-axis", ops.Expand(), [sample(3, 1, dtype=np.int32), integers(1, 12)])
    yield Case("expand-scalar", ops.Expand(), [sample(dtype=np.uint8), integers(3, 7)])
    for condition in (True, False):
        yield Case(f"merge-{condition}", ops.Merge(), [np.array(condition), sample(2, 3), sample(4, 5)])


def movement_cases() -> Iterator[Case]:
    joined: list[tuple[int, list[tuple[int, ...]]]] = [
        (0, [(2, 5), (1, 5), (4, 5)]),
        (1, [(2, 3, 8), (2, 0, 8), (2, 6, 8)]),
        (-1, [(2, 5, 16), (2, 5, 8)]),
        (-1, [(7, 3), (7, 1), (7, 6)]),
    ]
    for axis, shapes in joined:
        yield Case(f"concat-{axis}-{shapes[0]}", ops.Concat(axis), [sample(*shape) for shape in shapes])
    yield Case("concat-int64", ops.Concat(0), [integers(1, 2), Constant(integers(2**40))])
    yield Case("concat-bool", ops.Concat(1), [sample(3, 2, dtype=bool), sample(3, 5, dtype=bool)])

    def appended(
        name: str, past: Array, count: int, held: list[int], length: int, **options: Any
    ) -> Iterator[Case]:
        new = sample(*past.shape[:2], count, past.shape[3], dtype=past.dtype.type)
        inputs = [past, new, integers(*held).reshape(-1, 1), np.array(length)]
        yield Case(f"append-{name}", ops.Append(), inputs, **options)
        yield Case(f"append-{name}-by-position", ops.Append(by_position=True), inputs, **options)

    yield from appended("ragged", sample(4, 3, 6, 8), 2, [6, 0, 3, -1], 8)
    yield from appended("cut", sample(2, 2, 9, 5), 3, [9, 4], 6)
    yield from appended("long", sample(1, 2, 700, 64), 1, [699], 701)
    yield from appended("no-past", sample(2, 1, 0, 4), 3, [0, 0], 3)
    yield from appended("nothing-new", sample(1, 2, 3, 3, dtype=np.int8), 0, [2], 4)
    for count in (4, 2**32 + 1):
        yield from appended(f"bad-{count}", sample(2, 1, 3, 4), 1, [3, count], 5, fails=OUTSIDE)

    def padded(name: str, mode: PadMode, x: Array, widths: list[tuple[int, int]], **options: Any) -> Case:
        fill = Constant(np.array(3, x.dtype))
        return Case(f"pad-{name}", ops.Pad(mode), [x, np.array(widths, np.int64), fill], **options)

    yield padded("picture", "constant", sample(2, 5, 6, 8), [(0, 0), (1, 2), (0, 3), (0, 0)])
    yield padded("channels", "constant", sample(1, 4, 4, 12), [(0, 0), (0, 0), (0, 0), (0, 4)])
    yield padded("crop", "constant", sample(6, 7), [(-1, 2), (3, -2)])
    yield padded("nothing", "constant", sample(0, 3), [(1, 1), (0, 2)])
    yield padded("int8", "constant", sample(3, 5, dtype=np.int8), [(1, 0), (2, 2)])
    yield Case("pad-computed-fill", ops.Pad(), [sample(3, 4), np.array([(1, 1), (0, 2)]), sample(1)])
    for mode in ("edge", "reflect", "symmetric", "wrap"):
        yield padded(mode, mode, sample(2, 5, 4), [(0, 0), (2, 3), (1, 0)])
        yield padded(f"{mode}-far", mode, sample(1, 5, 3), [(2, 1), (-1, 11), (7, 0)], refused_by=CPU)

    yield Case("gather-rows", ops.Gather(0), [weights(50, 24), np.array([[3, 49, 0], [-1, -50, 3]])])
    yield Case("gather-middle", ops.Gather(1), [sample(3, 6, 5), np.array([5, 0, -2, 0], np.int32)])
    yield Case("gather-last", ops.Gather(-1), [sample(4, 9, dtype=np.int64), Constant(integers(8, 1))])
    yield Case("gather-scalar", ops.Gather(1), [sample(2, 3, 4, dtype=np.uint8), np.array(2)])
    yield Case("gather-nothing", ops.Gather(0), [sample(3, 4), integers()])
    for index in (5, -6, 2**32 + 1, -(2**63)):
        yield Case(f"gather-bad-{index}", ops.Gather(0), [sample(5, 8), integers(1, index, 2)], fails=OUTSIDE)
    yield Case("gather-bad-int32", ops.Gather(1), [sample(2, 3), np.array([3], np.int32)], fails=OUTSIDE)
    yield Case("gather-from-nothing", ops.Gather(0), [sample(0, 3), integers(0)], fails=OUTSIDE)
