"""Reduce, in which a team of threads shares each output: see `cl/reduce.cl`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from trinn.backends.gpu.context import MAX_INDEX, PlanContext
from trinn.backends.gpu.expressions import c_type, storage, widening
from trinn.backends.gpu.launches import Argument, Launch, ProgramSource, SharedWith, Struct, storage_macro
from trinn.backends.gpu.limits import Limits, ceil_div
from trinn.backends.gpu.strides import Sizes, has_whole_quads, in_quads, merge_axes
from trinn.backends.gpu.structs import pack_shape, pack_strides
from trinn.backends.gpu.support import Support
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.dims import row_major_strides
from trinn.graph.ops.algebra import Reduction
from trinn.graph.types import FLOAT32, DType

LONGEST_RUN = 64
"""Where each thread of a work-group would have more quads than this, idle groups take slices of the work."""

TURNS = 8
"""So many loads of a thread are on their way at once, on a GPU."""

ACCURATE_RUN = 256
"""A float32 sum of many more numbers than this may drift."""

SHORTEST_SEARCHED = 4096
"""From this length on, the best position in a row of floats is found by a kernel of its own."""

NEIGHBOURING_TEAMS = 4
"""A work-group that keeps rows has at least so many, whose quads fill 64 bytes between them."""


@Support(ops.Reduce, lambda _, dtype, limits: dtype != np.float64 or limits.has_doubles, writes_gaps=False)
def plan_reduce(op: ops.Reduce, context: PlanContext) -> Iterator[Launch]:
    x, axes = context.inputs[0], op.axes(context.types)
    is_long_row = axes == (len(x.shape) - 1,) and x.shape[-1] >= SHORTEST_SEARCHED
    if op.kind.startswith("arg") and is_long_row and x.dtype == FLOAT32 and context.may_slice:
        return _search(context, np.float32(1 if op.kind == "argmax" else -1))
    return reduce(context, op.kind, axes)


def _search(context: PlanContext, sign: np.float32) -> Iterator[Launch]:
    """See `cl/search.cl`. A GPU wants many short slices, and a CPU few long ones."""
    limits, x, y = context.limits, context.inputs[0], context.output
    turns = 8 if limits.is_gpu else 32
    slices = ceil_div(x.shape[-1], 4 * turns * limits.threads)
    found = y if slices == 1 else context.scratch(y.size, slices, dtype=y.dtype)
    source = ProgramSource(("search",), limits.threads, (("TURNS", turns),))
    yield Launch(source, "search", y.size * slices, [x, found, x.shape[-1], x.pitch, slices, sign])
    if slices > 1:
        yield Launch(source, "choose", y.size, [x, found, y, x.pitch, slices, sign])


def reduce(context: PlanContext, kind: Reduction, axes: Sequence[int]) -> Iterator[Launch]:
    """Reduces the context's first input to its output, which has no gaps."""
    x, y = context.inputs[0], context.output
    length = math.prod(x.shape[axis] for axis in axes)
    # A mean of nothing is NaN, or 0 where there is no NaN.
    divisor = max(length, x.dtype.kind != "f") if kind == "mean" else 1
    can_slice = context.may_slice and x.dtype.kind == "f" and not kind.startswith("arg")
    if can_slice and (slices := _slices(context.limits, y.size, length)) > 1:
        partials = context.scratch(slices, y.size, dtype=np.promote_types(x.dtype, FLOAT32))
        yield _call(context.limits, kind, x, axes, partials, slices=slices)
        x, axes = partials, [0]
    yield _call(context.limits, kind, x, axes, y, divisor=divisor)


def _slices(limits: Limits, outputs: int, length: int) -> int:
    """A second launch costs little beside a long run, so slices then make the runs short."""
    quads = outputs * length // 4
    groups = ceil_div(outputs, 4 * NEIGHBOURING_TEAMS)
    if quads <= LONGEST_RUN * groups * limits.threads:
        return 1
    filling = min(limits.busy_threads, 8 * quads // LONGEST_RUN) // (groups * limits.threads)
    return max(filling, length // (ACCURATE_RUN * limits.threads))


def _team_size(limits: Limits, teams: int, length: int) -> int:
    """Enough threads to fill the device and to keep each one's run of quads short, but no idle ones.

    On a GPU short runs keep a team's reads adjacent. Anywhere, they keep rounding errors small.
    """
    longest_run = 4 if limits.is_gpu else ACCURATE_RUN
    wanted = max(limits.busy_threads // teams, length // longest_run)
    return 1 << (max(min(wanted, length // 2, limits.threads), 1).bit_length() - 1)


def _call(
    limits: Limits,
    kind: Reduction,
    x: Tensor,
    axes: Sequence[int],
    y: Tensor,
    *,
    slices: int = 1,
    divisor: int = 1,
) -> Launch:
    kept, kept_strides = _select_axes(x, [axis for axis in range(len(x.shape)) if axis not in axes])
    reduced, reduced_strides = _select_axes(x, axes)
    y_strides = row_major_strides(kept)
    if keeps_rows := kept_strides[-1] == 1:
        width, step = kept[-1], 1
        kept, kept_strides, y_strides = in_quads(kept), _by_quads(kept_strides), _by_quads(y_strides)
    else:
        width, step = reduced[-1], reduced_strides[-1]
        reduced, reduced_strides = in_quads(reduced), _by_quads(reduced_strides)
    teams = math.prod(kept)
    lanes = _team_size(limits, teams * slices, math.prod(reduced) // slices)
    if keeps_rows and kept[-1] >= NEIGHBOURING_TEAMS:
        lanes = min(lanes, ceil_div(limits.threads, NEIGHBOURING_TEAMS))
    fields: list[Argument] = [SharedWith(x, y), y, pack_shape(kept), pack_shape(reduced)]
    fields += map(pack_strides, (kept_strides, reduced_strides, y_strides))
    fields += [keeps_rows, width, step, lanes, slices, y.size // slices, divisor]
    is_whole = (
        step == 1 and x.dtype.itemsize <= 4 and has_whole_quads([x], [width, *kept_strides, *reduced_strides])
    )
    turns = TURNS if limits.is_gpu and is_whole and len(reduced) == 1 else 1
    macros = storage_macro(y), ("TURNS", turns), *_macros(kind, x.dtype, y.dtype)
    source = ProgramSource(("reduce",), limits.threads, macros)
    return Launch(source, "reduce", ceil_div(teams * lanes, limits.threads) * slices, [Struct(fields)])


def _by_quads(strides: Sizes) -> Sizes:
    """A stride that would pass 32 bits belongs to a single quad, and is never taken."""
    return (*strides[:-1], min(4 * strides[-1], MAX_INDEX))


def _select_axes(x: Tensor, axes: Sequence[int]) -> list[Sizes]:
    strides = x.strides
    return merge_axes(tuple(x.shape[axis] for axis in axes), tuple(strides[axis] for axis in axes))


def _macros(kind: Reduction, given: DType, result: DType) -> tuple[tuple[str, str], ...]:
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
        ("WIDEN", widening(given)),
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
