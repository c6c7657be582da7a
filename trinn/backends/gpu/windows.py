"""Convolutions and pooling. One spatial axis is treated as two, the first of size 1."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from trinn.backends.gpu.context import PlanContext, check_index
from trinn.backends.gpu.elementwise import Epilogue
from trinn.backends.gpu.launches import Argument, Launch, ProgramSource, storage_macro
from trinn.backends.gpu.limits import Limits, ceil_div
from trinn.backends.gpu.products import Product, Windows, multiply
from trinn.backends.gpu.reductions import reduce
from trinn.backends.gpu.strides import Sizes, has_whole_quads
from trinn.backends.gpu.structs import Matrices, pack_divisor
from trinn.backends.gpu.support import Support, floats
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ir import Node
from trinn.graph.types import FLOAT32, Array, TensorType

_UNIT_AXIS = ops.Axis(size=1, output=1, kernel=1, stride=1, dilation=1, before=0, after=0)

LARGE_WINDOW = 32
"""From this many taps, a window that is the whole image is shared by a team of threads."""


MOST_TAPS_AT_ONCE = 9
"""A depthwise thread keeps a row of its windows in registers, if it has no more taps than this."""


def is_depthwise(op: ops.Conv | ops.ConvTranspose, weights: Sequence[int]) -> bool:
    return isinstance(op, ops.Conv) and weights[0] == op.groups and weights[-1] == 1


def as_matrices(op: ops.Conv | ops.ConvTranspose, weights: Sequence[int]) -> tuple[int, int, int]:
    """The weights as they are stored: how many matrices, and the columns and the depth of each."""
    outputs, taps, channels = weights[0], math.prod(weights[1:-1]), weights[-1]
    if is_depthwise(op, weights):
        return 1, outputs, taps
    if isinstance(op, ops.Conv):
        return op.groups, outputs // op.groups, taps * channels
    return op.groups, outputs // op.groups * taps, channels


def pack_weights(op: ops.Conv | ops.ConvTranspose, node: Node) -> dict[int, Array]:
    """Puts the columns innermost, where kernels read four at once."""
    if (weights := node.inputs[1].type.value) is None:
        return {}
    return {1: np.ascontiguousarray(weights.reshape(as_matrices(op, weights.shape)).transpose(0, 2, 1))}


def unless_planar(op: ops.Conv | ops.ConvTranspose | ops.Pool, node: Node, limits: Limits) -> str | None:
    return "windows can have one or two spatial axes" if len(op.strides) > 2 else None


@Support(ops.Conv, floats, objection=unless_planar, has_bias=True, pack=pack_weights)
@Support(
    ops.ConvTranspose,
    floats,
    objection=unless_planar,
    has_bias=True,
    pack=pack_weights,
    has_large_scratch=True,
)
def plan_filter(
    op: ops.Conv | ops.ConvTranspose, context: PlanContext, epilogue: Epilogue, *, packed: bool
) -> Iterator[Launch]:
    x, weights = context.inputs[:2]
    axes = _axes(op, x.shape[1:], weights.shape)
    groups, columns, depth = as_matrices(op, weights.shape)
    b = Matrices(weights, (columns * depth,), *((columns, 1) if packed else (1, depth)))

    def product(rows: int, windows: Windows | None = None, pixels: int = 1) -> Product:
        return Product(
            batch=(groups,),
            rows=rows,
            columns=columns,
            depth=depth,
            a=Matrices(x, (weights.shape[-1],), pixels * x.pitch),
            b=b,
            row_shifts=(0,),
            column_shifts=(columns,),
            windows=windows,
        )

    if is_depthwise(op, weights.shape):
        yield _depthwise(context, axes, b, epilogue)
    elif isinstance(op, ops.Conv):
        windows, pixels = _windows(weights.shape[-1], axes, groups == 1)
        if pixels > 1 and x.gap:  # the workspace was sized for the product of a dense image
            windows, pixels = _windows(weights.shape[-1], axes, False)
            context = replace(context, may_slice=False)
        yield from multiply(context, product(epilogue.rows, windows, pixels), epilogue)
    else:
        pixels = math.prod(x.shape[:-1])
        patches = context.scratch(pixels, groups * columns, dtype=x.dtype)
        if pixels:
            yield from multiply(context, product(pixels), Epilogue(patches, context.overflow))
        count, places = pack_pixels(context.output, axes)
        source = epilogue.source(["pixels", "add_patches"], context.limits.threads)
        yield Launch.over(count, source, "add_patches", [places, patches, epilogue.argument])


@functools.lru_cache(maxsize=1024)
def _axes(op: ops.Conv | ops.ConvTranspose, image: Sizes, weights: Sizes) -> tuple[ops.Axis, ...]:
    """Work out a filter's geometry, which is the same at every batch size."""
    return tuple(op.axes([TensorType(FLOAT32, (1, *image)), TensorType(FLOAT32, weights)]))


@functools.lru_cache(maxsize=1024)
def _windows(channels: int, axes: Sequence[ops.Axis], is_dense: bool) -> tuple[Windows | None, int]:
    """Describe a convolution's windows, unless it is a plain product, and say how many pixels count as one.

    Where windows tile a dense image, a row of one is a pixel of many channels, which wide loads can fetch.
    """
    *others, across = axes
    is_tiled = across[2:] == (across.kernel, across.kernel, 1, 0, 0) and across.size % across.kernel == 0
    pixels = across.kernel if is_dense and is_tiled else 1
    if pixels > 1:
        axes = [*others, _UNIT_AXIS._replace(size=across.output, output=across.output)]
    is_pointwise = all(axis[2:] == _UNIT_AXIS[2:] for axis in axes)
    return None if is_pointwise else Windows(pixels * channels, pack_axes(axes)), pixels


def _depthwise(context: PlanContext, axes: Sequence[ops.Axis], b: Matrices, epilogue: Epilogue) -> Launch:
    """On a CPU, what a program for each kind of window would gain is less than building it costs."""
    x, y, limits, across = context.inputs[0], context.output, context.limits, axes[-1]
    is_whole = epilogue.has_whole_quads and has_whole_quads([x], [x.pitch]) and b.has_runs_of(4)
    run = taps = stride = 1
    down = axes[0].kernel if len(axes) > 1 else 1
    overlaps = across.dilation == 1 and across.stride <= 2 and 1 < across.kernel <= MOST_TAPS_AT_ONCE
    if limits.is_gpu and is_whole and overlaps:
        taps, stride = across.kernel, across.stride
        run = 7 if across.output % 7 == 0 else 8
        run = 2 if y.size < run * limits.busy_threads else 4 if stride > 1 else run
    count, pixels = pack_pixels(y, [*axes[:-1], across._replace(output=ceil_div(across.output, run))])
    macros = {"RUN": run, "TAPS": taps, "STRIDE": stride, "WHOLE_QUADS": int(limits.is_gpu and is_whole)}
    macros["TAPS_DOWN"] = down if run > 1 and down <= 3 else 0
    source = epilogue.source(["pixels", "depthwise"], min(limits.threads, 128), **macros)
    arguments: list[Argument] = [pixels, across.output, x, x.pitch, b.tensor, b.pitch, b.step]
    return Launch.over(count, source, "depthwise", [*arguments, epilogue.argument])


@Support(ops.Pool, floats, objection=unless_planar)
def plan_pool(op: ops.Pool, context: PlanContext) -> Iterator[Launch]:
    x, y = context.inputs[0], context.output
    axes = op.axes(context.types)
    is_global = all(axis.kernel == axis.size and axis.output == 1 and axis[4:] == (1, 0, 0) for axis in axes)
    if is_global and math.prod(op.kernel) >= LARGE_WINDOW and not y.gap:
        yield from reduce(context, "max" if op.kind == "max" else "mean", range(1, 1 + len(axes)))
        return
    count, pixels = pack_pixels(y, axes)
    arguments: list[Argument] = [pixels, op.kind == "average", op.count_padding, x, x.pitch, y, y.pitch]
    source = ProgramSource(("pixels", "pool"), context.limits.threads, (storage_macro(y),))
    yield Launch.over(count, source, "pool", arguments)


def pack_pixels(y: Tensor, axes: Sequence[ops.Axis]) -> tuple[int, bytes]:
    """The number of threads, and the `Pixels` of `cl/pixels.cl`."""
    quads = ceil_div(y.shape[-1], 4)
    count = y.shape[0] * math.prod(axis.output for axis in axes) * quads
    return count, struct.pack("ii", count, y.shape[-1]) + pack_divisor(quads) + pack_axes(axes)


def pack_axes(axes: Sequence[ops.Axis]) -> bytes:
    return b"".join(map(_pack_axis, [_UNIT_AXIS, *axes][-2:]))


def _pack_axis(axis: ops.Axis) -> bytes:
    extent = (axis.kernel - 1) * axis.dilation
    check_index(max(axis.size, axis.output) + extent + abs(axis.before) + abs(axis.after))
    divisors = b"".join(map(pack_divisor, (axis.output, axis.kernel, axis.stride)))
    return struct.pack("i36s3i", axis.size, divisors, axis.dilation, axis.before, axis.after)
