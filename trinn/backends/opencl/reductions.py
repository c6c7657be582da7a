"""Reduce, Softmax and Normalize, in which a team of threads shares each output or row."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from trinn.backends.opencl.calls import (
    ABSENT,
    Argument,
    Beside,
    Call,
    Site,
    Sizes,
    Source,
    Struct,
    broadcast_strides_of,
    has_whole_quads,
    merge_axes,
    pack_shape,
    pack_strides,
    storage_macro,
    strides_of,
)
from trinn.backends.opencl.devices import WARP, Limits
from trinn.backends.opencl.expressions import c_type, storage
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ops.algebra import Reduction
from trinn.graph.types import DType


def _team_size(limits: Limits, teams: int, length: int) -> int:
    """Enough threads to fill the device and to keep each one's run short, but no idle ones.

    On a GPU short runs keep a team's reads adjacent. Anywhere, they keep rounding errors small.
    """
    longest_run = 16 if limits.is_gpu else 4096
    wanted = max(limits.busy_threads // teams, length // longest_run)
    return 1 << (max(min(wanted, length // 4, limits.threads), 1).bit_length() - 1)


def plan_reduce(op: ops.Reduce, site: Site) -> Iterator[Call]:
    yield reduce(site, op.kind, op.axes(site.types))


def reduce(site: Site, kind: Reduction, axes: Sequence[int]) -> Call:
    """Reduces the site's first input to its output, which has no gaps."""
    x, y = site.inputs[0], site.output
    kept, kept_strides = _select_axes(x, [axis for axis in range(len(x.shape)) if axis not in axes])
    reduced, reduced_strides = _select_axes(x, axes)
    length = math.prod(reduced)
    lanes = _team_size(site.limits, y.size, length)
    spacing = site.limits.threads // lanes if kept_strides[-1] == 1 else 1
    # A mean of nothing is NaN, or 0 where there is no NaN.
    divisor = max(length, x.dtype.kind != "f") if kind == "mean" else 1
    source = Source(
        ("reduce",), site.limits.threads, (storage_macro(x), *_reduction_macros(kind, x.dtype, y.dtype))
    )
    arguments: list[Argument] = [pack_shape(kept), pack_shape(reduced), lanes, spacing, divisor]
    arguments += [x, pack_strides(kept_strides), pack_strides(reduced_strides), y]
    return Call.over(y.size * lanes, source, "reduce", arguments)


def _select_axes(x: Tensor, axes: Sequence[int]) -> list[Sizes]:
    strides = strides_of(x)
    return merge_axes(tuple(x.shape[axis] for axis in axes), tuple(strides[axis] for axis in axes))


def _reduction_macros(kind: Reduction, given: DType, result: DType) -> tuple[tuple[str, str], ...]:
    element = c_type(given)
    lowest, highest = _extremes(given)
    action, function, identity = {
        "sum": ("COMBINE", "SUM", "0"),
        "mean": ("COMBINE", "SUM", "0"),
        "prod": ("COMBINE", "PRODUCT", "1"),
        "max": ("COMBINE", "MAXIMUM", lowest),
        "min": ("COMBINE", "MINIMUM", highest),
        "argmax": ("BEATS", "IS_LARGER", lowest),
        "argmin": ("BEATS", "IS_SMALLER", highest),
    }[kind]
    wraps = given.kind != "f" and function in ("SUM", "PRODUCT")
    return (
        ("ELEMENT", storage(given)),
        ("TOTAL", "ulong" if wraps else element),
        ("MEAN", "long" if given.kind == "i" else "TOTAL"),
        ("RESULT", storage(result)),
        ("IDENTITY", identity),
        (action, function),
    )


def _extremes(dtype: DType) -> tuple[str, str]:
    if dtype.kind == "f":
        return "-INFINITY", "INFINITY"
    name = c_type(dtype).upper()
    return f"{name}_MIN" if dtype.kind == "i" else "0", "1" if dtype.kind == "b" else f"{name}_MAX"


def _row_team_size(limits: Limits, rows: int, width: int) -> int:
    """A team within one warp needs no barriers, which is worth a longer run for each thread."""
    lanes = _team_size(limits, rows, width)
    return min(lanes, WARP) if limits.has_ptx and width <= 32 * WARP else lanes


def plan_softmax(op: ops.Softmax, site: Site) -> Iterator[Call]:
    yield softmax(site.limits, site.inputs[0], site.output, log=op.log)


def softmax(
    limits: Limits, x: Tensor, y: Tensor, *, log: bool = False, scale: float = 1, mask: Tensor = ABSENT
) -> Call:
    """Of `x * scale + mask`. `y` may be `x`."""
    *mask_strides, mask_step = broadcast_strides_of(mask, len(x.shape))
    rows, row_strides = merge_axes(x.shape[:-1], tuple(mask_strides))
    count, width = math.prod(rows), x.shape[-1]
    lanes = _row_team_size(limits, count, width)
    arguments: list[Argument] = [pack_shape(rows), width, lanes, log, np.float32(scale)]
    arguments += [x, x.pitch, y, y.pitch, mask, pack_strides(row_strides), mask_step]
    source = Source(("rows", "softmax"), limits.threads, (storage_macro(x),))
    return Call.over(count * lanes, source, "softmax", arguments)


def plan_normalize(op: ops.Normalize, site: Site) -> Iterator[Call]:
    (x, scale, bias), y = site.inputs, site.output
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    lanes = _row_team_size(site.limits, rows, width)
    fields: list[Argument] = [Beside(x, y), y, scale, bias, site.overflow, x.pitch, y.pitch]
    fields += [rows, width, lanes, op.center, np.float32(op.epsilon)]
    is_whole = site.limits.is_gpu and has_whole_quads([x, y, scale, bias], [width, x.pitch, y.pitch])
    macros = (storage_macro(x), ("WHOLE_QUADS", int(is_whole)))
    source = Source(("rows", "normalize"), site.limits.threads, macros)
    yield Call.over(rows * lanes, source, "normalize_rows", [Struct(fields)])
