"""Operators that copy elements to other places."""

from __future__ import annotations

from collections.abc import Sequence

from trinn.errors import ModelError
from trinn.graph import builder
from trinn.graph.composites import split_evenly, split_into, tiled
from trinn.graph.dims import normalize_axes
from trinn.graph.ir import Operand, Value, constant, elementwise
from trinn.graph.onnx.operators.common import choice
from trinn.graph.onnx.registry import lowers
from trinn.graph.ops.movement import PadMode
from trinn.graph.sizes import along, block_image_sizes, entries, positions, quotient, reshaped, size_of
from trinn.graph.types import INT64

_PAD_MODES: dict[str, PadMode] = {
    "constant": "constant",
    "reflect": "reflect",
    "edge": "edge",
    "wrap": "wrap",
}


@lowers("Transpose", since=1)
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return builder.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@lowers("Concat", since=4)
def concat(*parts: Value, axis: int) -> Value:
    return builder.concat(parts, axis)


@lowers("Expand", since=8)
def expand(x: Value, shape: Value) -> Value:
    return builder.expand(x, shape)


@lowers("Gather", since=1)
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return builder.gather(x, indices, axis)


@lowers("Slice", since=1)
def slice_1(x: Value, *, starts: list[int], ends: list[int], axes: list[int] | None = None) -> Value:
    return builder.slice_(x, starts, ends, range(len(starts)) if axes is None else axes)


@lowers("Slice", since=10)
def slice_(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    return builder.slice_(x, starts, ends, positions(size_of(starts, 0)) if axes is None else axes, steps)


@lowers("Split", since=2)
def split_2(x: Value, *, axis: int = 0, split: list[int] | None = None, output_count: int) -> list[Value]:
    return split_13(x, constant(split, INT64) if split else None, axis=axis, output_count=output_count)


@lowers("Split", since=13)
def split_13(x: Value, split: Value | None = None, *, axis: int = 0, output_count: int) -> list[Value]:
    if split is None:
        return split_evenly(x, axis, output_count)
    lengths = entries(split)
    if len(lengths) != output_count:
        raise ModelError(f"it has {output_count} output(s), but {len(lengths)} length(s)")
    return split_into(x, axis, lengths)


@lowers("Split", since=18)
def split_18(
    x: Value, split: Value | None = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> list[Value]:
    """Without lengths, the last part may be shorter than the others."""
    if split is not None and num_outputs is None:
        return split_13(x, split, axis=axis, output_count=output_count)
    if split is not None or num_outputs != output_count:
        raise ModelError(f"it needs either the lengths or a num_outputs of {output_count}")
    size, others = size_of(x, axis), output_count - 1
    length = quotient(size + others, output_count)
    return split_into(x, axis, [length] * others + [size - length * others])


@lowers("Pad", since=2)
def pad_2(x: Value, *, pads: list[int], mode: str = "constant", value: float = 0.0) -> Value:
    return _pad(x, _pairs(constant(pads, INT64)), mode, value)


@lowers("Pad", since=11)
def pad(
    x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None, *, mode: str = "constant"
) -> Value:
    widths = _pairs(pads)
    if axes is not None:
        every = positions(x.rank)
        is_chosen = elementwise("equal", along(every, 0, 2), builder.gather(every, axes))
        widths = builder.matmul(builder.cast(is_chosen, INT64), widths)
    return _pad(x, widths, mode, 0 if fill is None else fill)


def _pairs(pads: Value) -> Value:
    """ONNX lists every width before, and then every width after."""
    count, is_odd = divmod(len(pads.type.elements()), 2)
    if is_odd:
        raise ModelError(f"each axis needs two widths, got {pads.type}")
    return builder.gather(pads, along(positions(count), 0, 2) + constant([0, count], INT64))


def _pad(x: Value, widths: Value, mode: str, fill: Operand) -> Value:
    return builder.pad(x, widths, mode=choice("mode", mode, _PAD_MODES), fill=fill)


@lowers("CenterCropPad", since=18)
def center_crop_pad(x: Value, shape: Value, *, axes: Sequence[int] = ()) -> Value:
    """Integer division rounds towards zero, so an odd element is added or removed at the end."""
    chosen = constant(normalize_axes(axes or range(x.rank), x.rank), INT64)
    growth = builder.cast(shape, INT64) - builder.gather(builder.shape_of(x), chosen)
    before = growth / 2
    return pad(x, builder.concat([before, growth - before], 0), None, chosen)


@lowers("Tile", since=6)
def tile(x: Value, repeats: Value) -> Value:
    counts = entries(repeats)
    if len(counts) != x.rank:
        raise ModelError(f"{x.type} needs {x.rank} repeats, got {len(counts)}")
    return tiled(x, counts)


@lowers("DepthToSpace", since=1)
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = block_image_sizes(x, blocksize)
    depth = quotient(channels, blocksize**2)
    layouts = {
        "DCR": ((blocksize, blocksize, depth), (0, 3, 4, 1, 5, 2)),
        "CRD": ((depth, blocksize, blocksize), (0, 1, 4, 2, 5, 3)),
    }
    blocks, order = choice("mode", mode, layouts)
    moved = builder.transpose(reshaped(x, batch, *blocks, height, width), order)
    return reshaped(moved, batch, depth, height * blocksize, width * blocksize)


@lowers("SpaceToDepth", since=1)
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = block_image_sizes(x, blocksize)
    rows, columns = quotient(height, blocksize), quotient(width, blocksize)
    order = choice("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    moved = builder.transpose(reshaped(x, batch, channels, rows, blocksize, columns, blocksize), order)
    return reshaped(moved, batch, channels * blocksize**2, rows, columns)
