"""Operators that join, pad, repeat or reorder."""

from __future__ import annotations

import math
from collections.abc import Sequence

from trinn.errors import ModelError, UnsupportedError
from trinn.graph import builder
from trinn.graph.composites import cut, stacked, tiled
from trinn.graph.dims import normalize_axes
from trinn.graph.ir import Value
from trinn.graph.ops.base import require_rank
from trinn.graph.ops.movement import PadMode
from trinn.graph.sizes import Size, as_vector, block_image_sizes, quotient, reshaped, sizes_of
from trinn.graph.tflite.operators.activations import activate
from trinn.graph.tflite.operators.operands import counted_entries, non_negative
from trinn.graph.tflite.registry import lowers

_MIRRORS: dict[str, PadMode] = {"REFLECT": "reflect", "SYMMETRIC": "symmetric"}
_SWAP_MIDDLE_AXES = (0, 1, 3, 2, 4, 5)


@lowers("CONCATENATION")
def concatenation(*parts: Value, axis: int = 0, fused_activation_function: str = "NONE") -> Value:
    return activate(builder.concat(parts, axis), fused_activation_function)


@lowers("PACK")
def pack(*parts: Value, axis: int = 0) -> Value:
    return stacked(parts, axis)


@lowers("PAD", "PADV2")
def pad(x: Value, widths: Value, fill: Value | None = None) -> Value:
    return builder.pad(x, non_negative(widths, "a width"), fill=0 if fill is None else fill)


@lowers("MIRROR_PAD")
def mirror_pad(x: Value, widths: Value, *, mode: str) -> Value:
    if mode not in _MIRRORS:
        raise UnsupportedError(f"the option mode={mode} is not supported")
    return builder.pad(x, non_negative(widths, "a width"), mode=_MIRRORS[mode])


@lowers("DILATE")
def dilate(x: Value, dilations: Value, fill: Value) -> Value:
    steps = counted_entries(dilations, x.rank, "the dilations")
    return _spread(x, non_negative(as_vector([step - 1 for step in steps]), "a gap"), fill)


@lowers("STABLEHLO_PAD")
def stablehlo_pad(
    x: Value,
    fill: Value,
    *,
    edge_padding_low: Sequence[int],
    edge_padding_high: Sequence[int],
    interior_padding: Sequence[int],
) -> Value:
    """A negative width at an edge crops."""
    spread = _spread(x, non_negative(as_vector(interior_padding), "a gap"), fill)
    return builder.pad(spread, list(zip(edge_padding_low, edge_padding_high, strict=True)), fill=fill)


def _spread(x: Value, gaps: Value, fill: Value) -> Value:
    """Put `gaps[axis]` copies of `fill` between the neighbours along each axis."""
    for axis, gap in enumerate(counted_entries(gaps, x.rank, "the gaps")):
        if gap != 0:
            sizes = sizes_of(x)
            widths = as_vector([0] * (2 * axis + 2) + [gap] + [0] * (2 * (x.rank - axis) - 1))
            x = builder.pad(builder.unsqueeze(x, [axis + 1]), widths, fill=fill)
            sizes[axis] *= gap + 1
            x = cut(reshaped(x, *sizes), axis, gap, sizes[axis])
    return x


@lowers("TRANSPOSE")
def transpose(x: Value, order: Value) -> Value:
    return builder.transpose(x, normalize_axes(order.type.integers(), x.rank))


@lowers("TILE")
def tile(x: Value, multiples: Value) -> Value:
    return tiled(x, counted_entries(multiples, x.rank, "the multiples"))


@lowers("SPACE_TO_DEPTH")
def space_to_depth(x: Value, *, block_size: int) -> Value:
    batch, height, width, channels = block_image_sizes(x, block_size)
    rows, columns = quotient(height, block_size), quotient(width, block_size)
    blocks = reshaped(x, batch, rows, block_size, columns, block_size, channels)
    moved = builder.transpose(blocks, _SWAP_MIDDLE_AXES)
    return reshaped(moved, batch, rows, columns, channels * block_size**2)


@lowers("DEPTH_TO_SPACE")
def depth_to_space(x: Value, *, block_size: int) -> Value:
    batch, rows, columns, depth = block_image_sizes(x, block_size)
    height, width, channels = rows * block_size, columns * block_size, quotient(depth, block_size**2)
    blocks = reshaped(x, batch, rows, columns, block_size, block_size, channels)
    return reshaped(builder.transpose(blocks, _SWAP_MIDDLE_AXES), batch, height, width, channels)


@lowers("SPACE_TO_BATCH_ND")
def space_to_batch_nd(x: Value, block_shape: Value, widths: Value) -> Value:
    block = _block(x, block_shape)
    x = builder.pad(x, _spatial_widths(x, widths))
    batch, *spatial, channels = sizes_of(x)
    outer = [quotient(size, step) for size, step in zip(spatial, block, strict=True)]
    split: list[Size] = [size for pair in zip(outer, block, strict=True) for size in pair]
    blocks = builder.transpose(reshaped(x, batch, *split, channels), _blocks_first(len(block)))
    return reshaped(blocks, batch * math.prod(block), *outer, channels)


@lowers("BATCH_TO_SPACE_ND")
def batch_to_space_nd(x: Value, block_shape: Value, crops: Value) -> Value:
    block = _block(x, block_shape)
    count, *outer, channels = sizes_of(x)
    batch, order = quotient(count, math.prod(block)), _blocks_first(len(block))
    blocks = reshaped(x, *block, batch, *outer, channels)
    blocks = builder.transpose(blocks, [order.index(axis) for axis in range(len(order))])
    spatial = [size * step for size, step in zip(outer, block, strict=True)]
    return builder.pad(reshaped(blocks, batch, *spatial, channels), -_spatial_widths(x, crops))


def _block(x: Value, block_shape: Value) -> list[int]:
    block = block_shape.type.integers()
    require_rank(x.type, len(block) + 2, "the input")
    if min(block, default=0) < 1:
        raise ModelError(f"the block's sizes must be positive, got {block}")
    return block


def _spatial_widths(x: Value, widths: Value) -> Value:
    return as_vector(
        [0, 0, *counted_entries(non_negative(widths, "a width"), 2 * (x.rank - 2), "the widths"), 0, 0]
    )


def _blocks_first(count: int) -> list[int]:
    """Takes [batch, outer, inner, outer, inner..., channels] to [*inners, batch, *outers, channels]."""
    channels = 2 * count + 1
    return [*range(2, channels, 2), 0, *range(1, channels, 2), channels]
