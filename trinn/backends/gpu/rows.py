"""Softmax and Normalize, in which a team of threads shares each row: see `cl/rows.cl`."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from trinn.backends.gpu.context import PlanContext
from trinn.backends.gpu.elementwise import Epilogue
from trinn.backends.gpu.launches import (
    ABSENT,
    Argument,
    Launch,
    ProgramSource,
    SharedWith,
    Struct,
    storage_macro,
)
from trinn.backends.gpu.limits import WARP, Limits, ceil_div
from trinn.backends.gpu.strides import broadcast_strides_of, has_whole_quads, merge_axes
from trinn.backends.gpu.structs import pack_shape, pack_strides
from trinn.backends.gpu.support import Support, floats
from trinn.backends.tensor import Tensor
from trinn.graph import ops

HELD = 4
"""The quads that a thread keeps in registers, so a work-group of 256 reads a row of 4,096 only once.

With 8, an H200 holds fewer threads at a time, and is slower at nearly every width.
"""

MOST_HELD = 6
"""The same for a norm that takes each row in one turn, and holds its scale and bias too."""

LINE_QUADS = 8
"""So many threads read a whole cache line between them."""


def _team_size(limits: Limits, rows: int, width: int) -> int:
    """Enough threads to hold the row, and more to fill the device, but no idle ones.

    A team within one warp needs no barriers, which is worth more than a device that is full.
    """
    holding = ceil_div(width, 4 * HELD)
    wanted = max(limits.busy_threads // rows, LINE_QUADS)
    filling = min(wanted, width // 4, WARP if limits.has_ptx else limits.threads)
    return min(1 << (max(holding, filling, 1) - 1).bit_length(), limits.threads)


def _one_turn(limits: Limits, rows: int, quads: int) -> tuple[int, int]:
    """Choose a team that holds a whole row, and each thread's quads: many, unless the device stands idle."""
    held = MOST_HELD if rows * quads > limits.busy_threads else 1
    lanes = min(1 << (max(ceil_div(quads, held), LINE_QUADS) - 1).bit_length(), limits.threads)
    return lanes, ceil_div(quads, lanes)


def _source(limits: Limits, name: str, is_whole: bool, **flags: int) -> ProgramSource:
    """On a CPU the checks that whole quads spare cost less than building a second program does."""
    values = {"HELD": HELD, "WHOLE_QUADS": limits.is_gpu and is_whole, **flags}
    macros = tuple((macro, int(value)) for macro, value in values.items())
    return ProgramSource(("rows", name), limits.threads, macros)


@Support(ops.Softmax, floats)
def plan_softmax(op: ops.Softmax, context: PlanContext) -> Iterator[Launch]:
    yield softmax(context.limits, context.inputs[0], context.output, log=op.log)


def softmax(
    limits: Limits, x: Tensor, y: Tensor, *, log: bool = False, scale: float = 1, mask: Tensor = ABSENT
) -> Launch:
    """Of `x * scale + mask`. `y` may be `x`."""
    *mask_strides, mask_step = broadcast_strides_of(mask, len(x.shape))
    rows, row_strides = merge_axes(x.shape[:-1], tuple(mask_strides))
    count, width = math.prod(rows), x.shape[-1]
    lanes = _team_size(limits, count, width)
    fields: list[Argument] = [
        SharedWith(x, y),
        y,
        mask,
        pack_shape(rows),
        pack_strides(row_strides),
        mask_step,
    ]
    fields += [x.pitch, y.pitch, width, lanes, np.float32(scale)]
    is_masked = mask is not ABSENT
    is_whole = not is_masked and has_whole_quads([x, y], [width, x.pitch, y.pitch])
    source = _source(limits, "softmax", is_whole, **dict([storage_macro(x)]), LOG=log, MASKED=is_masked)
    return Launch.over(count * lanes, source, "softmax", [Struct(fields)])


@Support(ops.Normalize, floats)
def plan_normalize(op: ops.Normalize, context: PlanContext, epilogue: Epilogue) -> Iterator[Launch]:
    x, scale, shift = context.inputs[:3]
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    is_whole = epilogue.has_whole_quads and has_whole_quads([x, scale, shift], [x.pitch])
    lanes, macros = _team_size(context.limits, rows, width), {"LANES": 0}
    if context.limits.is_gpu and is_whole and 0 < width <= 4 * MOST_HELD * context.limits.threads:
        lanes, held = _one_turn(context.limits, rows, width // 4)
        macros = {"LANES": lanes, "HELD": held, "CENTER": op.center}
    fields: list[Argument] = [SharedWith(x, epilogue.output), scale, shift, x.pitch]
    fields += [rows, width, lanes, op.center, np.float32(op.epsilon)]
    source = epilogue.specialize(_source(context.limits, "normalize", is_whole, **macros))
    yield Launch.over(rows * lanes, source, "normalize_rows", [Struct(fields), epilogue.argument])
