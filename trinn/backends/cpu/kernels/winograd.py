"""3 by 3 convolution at stride 1, by Winograd's F(4, 3): 36 products for 16 pixels in place of 144.

Each patch of 6 by 6 inputs is evaluated at six points each way. At each of the 36 positions the channels
meet the transformed weights in an ordinary product, and the results are interpolated back to 4 by 4
outputs. Rounding errors are a few times those of a direct sum, but every input of a patch brings its own
to all 16 outputs. So a patch that holds a NaN, an infinity or an outlier is summed directly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from trinn.backends.cpu.kernels import epilogue
from trinn.backends.cpu.kernels.base import CpuKernel
from trinn.backends.cpu.kernels.epilogue import (
    Epilogue,
    EpilogueTail,
    Output,
    complete,
    finish,
    load_bias,
    plain_output,
)
from trinn.backends.cpu.kernels.gemm import MATRIX_SCRATCH, PANEL, ROWS, Product, multiply, multiply_matrix
from trinn.backends.cpu.kernels.images import Images, images, locate
from trinn.backends.cpu.kernels.interpreter import FREE_SCRATCH
from trinn.backends.cpu.kernels.outliers import INPUTS, OUTPUTS, are_even, is_even_patch, tap_energies
from trinn.backends.cpu.kernels.packing import panels
from trinn.backends.cpu.kernels.tiling import TILES_PER_THREAD, ceil_div, even_block, round_up, rows_per_tile
from trinn.backends.cpu.native import Call, Native
from trinn.backends.cpu.records import (
    BYTES,
    FLOATS,
    TABLE,
    WORDS,
    Bytes,
    Floats,
    exists,
    invoke,
    pointer,
    read,
)
from trinn.backends.cpu.simd import (
    LINE,
    flush_subnormals,
    fma,
    load,
    prefetch,
    restore_subnormals,
    stack,
    store,
)
from trinn.backends.cpu.staging import LANES, Integer, Pointer, Shape, Vector, inline, staged
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.dims import nominal
from trinn.graph.ir import Node
from trinn.graph.pages import empty_weights
from trinn.graph.types import Array

_POSITIONS = INPUTS * INPUTS
_OUTPUT_ROW = Shape(OUTPUTS, 1)

_NEAR, _FAR = 0.75, 1.5
"""The points are 0, plus and minus each of these, and infinity. They lose less than the usual 1 and 2."""

_COLUMNS = max(32, PANEL)
"""The output channels that are taken together."""

_FEWEST_CHANNELS, _FEWEST_PATCHES = 16, 9
"""With fewer, the transforms, or fetching weights four times the size, cost more than is saved."""

_BLAS_COLUMNS = 512
"""A wider product would wake numpy's own threads, which then spin for far longer than it takes."""

_MOST_PATCHES = 9 * ROWS
_CACHED_FLOATS = 1 << 16
"""Half of a 512 KB L2 cache, for the transformed inputs and the products of one tile."""

_SUMS_PITCH = _MOST_PATCHES * _COLUMNS + LINE
_VERDICTS_START = MATRIX_SCRATCH + 4 * _POSITIONS * _SUMS_PITCH
_INPUTS_START = _VERDICTS_START + round_up(_MOST_PATCHES, 4 * LINE)
assert _INPUTS_START + 4 * (_CACHED_FLOATS + _POSITIONS * LINE) <= FREE_SCRATCH


class Patches(NamedTuple):
    """The input as patches, `down` by `across` to an image. `gains` are each channel's weights' energy."""

    source: Images
    zeros: Floats
    gains: Floats
    channels: int
    down: int
    across: int


class Transform(NamedTuple):
    """The arguments for transforming `number` patches from `first` on.

    Position `p` of the `i`th goes to `target[p * pitch + i * row]`.

    `is_even[i]` says whether the patch is fit for Winograd's method.
    """

    patches: Patches
    first: int
    number: int
    target: Floats
    is_even: Bytes
    pitch: int
    row: int


class Shared(NamedTuple):
    """A `Transform` of every patch, `tile_patches` at a time."""

    transform: int
    whole: Transform
    tile_patches: int


class Arguments(NamedTuple):
    """A convolution's arguments. A tile transforms its own patches, unless `shared` holds them all.

    It also multiplies them, unless `sums` holds the products of all, for one block of columns after another.
    """

    multiply: int
    shared: Shared
    weights: Floats
    plain_weights: Floats
    columns: int
    tile_patches: int
    tile_columns: int
    sums: Floats
    output: Output
    remainder: EpilogueTail


def _evaluate(d: Sequence[Vector]) -> list[Vector]:
    def end(first: int) -> Vector:
        middle = fma(d[first + 2], -(_NEAR**2 + _FAR**2), d[first + 4])
        return fma(d[first], (_NEAR * _FAR) ** 2, middle)

    def pair(point: float, other: float) -> list[Vector]:
        even, odd = fma(d[2], -(other**2), d[4]), fma(d[1], -(other**2), d[3])
        return [fma(odd, point, even), fma(odd, -point, even)]

    return [end(0), *pair(_NEAR, _FAR), *pair(_FAR, _NEAR), end(1)]


def _interpolate(m: Sequence[Vector]) -> list[Vector]:
    near_even, near_odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + near_even + far_even,
        fma(near_odd, _NEAR, far_odd * _FAR),
        fma(near_even, _NEAR**2, far_even * _FAR**2),
        fma(near_odd, _NEAR**3, fma(far_odd, _FAR**3, m[5])),
    ]


def _packed_weights(weights: Array) -> Array:
    """Pack weights [outputs, 3, 3, channels].

    The results are panels for [blocks of columns, positions], plain panels, and gains.
    """
    points = 0, _NEAR, -_NEAR, _FAR, -_FAR
    rows = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    matrix = np.kron(*[np.array([*rows, [0, 0, 1]])] * 2).astype(np.float32)
    outputs, _, _, channels = weights.shape
    by_tap = weights.reshape(outputs, 9, channels).transpose(1, 2, 0)
    if outputs % _COLUMNS:
        by_tap = np.pad(by_tap, [(0, 0), (0, 0), (0, -outputs % _COLUMNS)])
    # Packing comes first, while the weights are a quarter of their final size.
    piece = math.gcd(channels * _COLUMNS, _BLAS_COLUMNS)
    packed = panels(by_tap)
    pieces = packed.reshape(9, -1, channels * _COLUMNS // piece, piece).transpose(1, 2, 0, 3)
    ends = [by_tap.size // 9 * _POSITIONS, by_tap.size // 9 * (_POSITIONS + 9)]
    result = empty_weights([ends[-1] + channels + LANES], np.float32)
    transformed, plain, gains = np.split(result, ends)
    gains[...] = np.pad(tap_energies(weights).sum(0), (0, LANES))
    np.matmul(matrix, pieces, out=transformed.reshape(len(pieces), _POSITIONS, -1, piece).swapaxes(1, 2))
    plain.reshape(-1, 9, channels, PANEL)[...] = packed.swapaxes(0, 1)
    return result


def _both_ways(
    transform: Callable[[Sequence[Vector]], list[Vector]], source: Callable[[int], Vector]
) -> list[list[Vector]]:
    """Rows of results, from a patch that `source` loads by position."""
    columns = [transform([source(y * INPUTS + x) for y in range(INPUTS)]) for x in range(INPUTS)]
    return [transform(row) for row in zip(*columns, strict=True)]


@staged
def _evaluate_patch(
    table: Pointer, channel: Integer, target: Pointer, pitch: Integer, ahead: Integer
) -> None:
    """Transform one patch, and fetch the pixels that the next adds, which are `ahead` floats on."""
    for position in range(_POSITIONS):
        if position % INPUTS >= INPUTS - OUTPUTS:
            prefetch(table[position] + (channel + ahead))
    rows = _both_ways(_evaluate, lambda position: load(table[position] + channel))
    for position, value in enumerate(value for row in rows for value in row):
        store(target + pitch * position, value)


@staged
def _interpolate_patch(sums: Pointer) -> tuple[Vector, ...]:
    return tuple(map(stack, _both_ways(_interpolate, lambda position: load(sums + position * _SUMS_PITCH))))


@inline
def _corner(patches: Patches, index: int) -> tuple[int, int, int]:
    """The image, the row and the column of a patch's first output."""
    line, x = divmod(index, patches.across)
    image, y = divmod(line, patches.down)
    return image, y * OUTPUTS, x * OUTPUTS


@Native
def transform(arguments: int, scratch: int) -> int:
    job = read(Transform, arguments, 0)
    source, table = job.patches.source, pointer(scratch, TABLE)
    ahead = OUTPUTS * source.pitch
    for index in range(job.number):
        image, top, left = _corner(job.patches, job.first + index)
        for y in range(INPUTS):
            source_y, source_x = top + y - source.y.before, left - source.x.before
            locate(source, image, source_y, source_x, 1, 0, job.patches.zeros, table + y * INPUTS, INPUTS)
        for channel in range(0, job.patches.channels, LANES):
            _evaluate_patch(table, channel, job.target + (index * job.row + channel), job.pitch, ahead)
        rows, columns = source.y.output - top, source.x.output - left
        job.is_even[index] = is_even_patch(table, job.patches.gains, job.patches.channels, rows, columns)
    return 0


@Native
def transform_all(arguments: int, tile: int, scratch: int) -> int:
    job = read(Shared, arguments, 0)
    whole, first = job.whole, tile * job.tile_patches
    count, target = min(job.tile_patches, whole.number - first), whole.target + first * whole.row
    part = Transform(whole.patches, first, count, target, whole.is_even + first, whole.pitch, whole.row)
    invoke(job.transform, part, scratch)
    return 0


@inline
def _store_patch(job: Arguments, index: int, sums: Floats, column: int, columns: int, scratch: int) -> None:
    patches = job.shared.whole.patches
    image, top, left = _corner(patches, index)
    height, width = patches.source.y.output, patches.source.x.output
    first, pixels = (image * height + top) * width + left, min(OUTPUTS, width - left)
    rows = min(OUTPUTS, height - top)
    for channel in range(0, columns, LANES):
        results = _interpolate_patch(sums + channel)
        bias = load_bias(_OUTPUT_ROW, job.output, column + channel, columns - channel)
        for y in range(rows):
            row = first + y * width
            finish(
                results[y] + bias,
                _OUTPUT_ROW,
                job.output,
                row,
                1,
                pixels,
                column + channel,
                columns - channel,
            )
    for y in range(rows):
        complete(job.remainder, first + y * width, pixels, column, columns, scratch)


@inline
def _sum_patch(job: Arguments, index: int, column: int, columns: int, scratch: int) -> None:
    """Sum a patch as a direct convolution would, a row of outputs at a time."""
    patches = job.shared.whole.patches
    source, depth, output = patches.source, patches.channels, job.output
    image, top, left = _corner(patches, index)
    pixels, weights = min(OUTPUTS, source.x.output - left), job.plain_weights + column * 9 * depth
    offsets, table = pointer(scratch, WORDS), pointer(scratch + 8 * 9, TABLE)
    for y in range(top, min(top + OUTPUTS, source.y.output)):
        for tap in range(9):
            offsets[tap] = tap * depth
            source_y, source_x = y + tap // 3 - source.y.before, left + tap % 3 - source.x.before
            locate(source, image, source_y, source_x, 1, 0, patches.zeros, table + tap * pixels, pixels)
        row, size = (image * source.y.output + y) * source.x.output + left, 9 * depth * PANEL
        product = Product(table, offsets, 9, depth, weights, size, output, row, 1, pixels, column, columns)
        invoke(job.multiply, product, scratch)
        complete(job.remainder, row, pixels, column, columns, scratch)


@inline
def _multiply(
    job: Arguments, left: Floats, count: int, column: int, position: int, sums: Floats, scratch: int
) -> None:
    """Multiply one position of `count` patches by its weights for a block of columns."""
    row, depth = job.shared.whole.row, job.shared.whole.patches.channels
    block = 0, count, 0, ceil_div(min(_COLUMNS, job.columns - column), LANES) * LANES
    right = job.weights + (column * _POSITIONS + position * _COLUMNS) * depth
    output = plain_output(sums + position * _SUMS_PITCH, _COLUMNS, pointer(0, FLOATS))
    mode = flush_subnormals(job.output.flushes)  # a patch that holds a huge number is not even
    multiply_matrix(job.multiply, left, row, depth, right, depth * PANEL, output, block, scratch)
    restore_subnormals(mode)


@Native
def multiply_position(arguments: int, tile: int, scratch: int) -> int:
    job = read(Arguments, arguments, 0)
    whole, (block, position) = job.shared.whole, divmod(tile, _POSITIONS)
    left, sums = whole.target + position * whole.pitch, job.sums + block * _POSITIONS * _SUMS_PITCH
    _multiply(job, left, whole.number, block * _COLUMNS, position, sums, scratch)
    return 0


@Native
def winograd(arguments: int, tile: int, scratch: int) -> int:
    job = read(Arguments, arguments, 0)
    whole = job.shared.whole
    band, stretch = divmod(tile, ceil_div(job.columns, job.tile_columns))
    first = band * job.tile_patches
    count = min(job.tile_patches, whole.number - first)
    inputs, pitch, is_even = whole.target + first * whole.row, whole.pitch, whole.is_even + first
    if not exists(whole.target):
        inputs, pitch = pointer(scratch + _INPUTS_START, FLOATS), count * whole.row + LINE
        is_even = pointer(scratch + _VERDICTS_START, BYTES)
        own = Transform(whole.patches, first, count, inputs, is_even, pitch, whole.row)
        invoke(job.shared.transform, own, scratch)

    sums = pointer(scratch + MATRIX_SCRATCH, FLOATS)
    start = stretch * job.tile_columns
    for column in range(start, min(start + job.tile_columns, job.columns), _COLUMNS):
        columns = min(_COLUMNS, job.columns - column)
        if exists(job.sums):
            sums = job.sums + (column // _COLUMNS * _POSITIONS * _SUMS_PITCH + first * _COLUMNS)
        else:
            for position in range(_POSITIONS):
                _multiply(job, inputs + position * pitch, count, column, position, sums, scratch)
        for index in range(count):
            if is_even[index]:
                _store_patch(job, first + index, sums + index * _COLUMNS, column, columns, scratch)
            else:
                _sum_patch(job, first + index, column, columns, scratch)
    return 0


def _count_patches(shape: Sequence[int]) -> int:
    return shape[0] * ceil_div(shape[1], OUTPUTS) * ceil_div(shape[2], OUTPUTS)


class Winograd(CpuKernel[ops.Conv]):
    is_special = True
    reads_gaps = writes_gaps = True

    @staticmethod
    def refusal(op: ops.Conv, node: Node) -> str | None:
        weights, dims = node.inputs[1], node.outputs[0].type.dims
        if not weights.is_constant or dims is None:
            return "the weights or the rank are not fixed"
        outputs, *window, channels = weights.type.sizes
        if (window, op.strides, op.dilations, op.groups) != ([3, 3], (1, 1), (1, 1), 1):
            return "it is not a plain 3 by 3 convolution"
        if (
            min(outputs, channels) < _FEWEST_CHANNELS
            or _count_patches([*map(nominal, dims)]) < _FEWEST_PATCHES
        ):
            return "it is too small"
        if reason := epilogue.refusal(node):
            return reason
        return None if are_even(weights.type.array) else "its weights hold an outlier"

    def _prepare(self, node: Node) -> None:
        weights = node.inputs[1].type.array
        self.packed = {1: _packed_weights(weights)}
        self._columns, self._row = len(weights), round_up(weights.shape[-1], LANES)
        self._zeros = np.zeros(self._row, np.float32)
        matrix_bytes = 4 * round_up(self._columns, _COLUMNS) * weights.shape[-1]
        self._plain_start, self._gains_start = _POSITIONS * matrix_bytes, (_POSITIONS + 9) * matrix_bytes
        self._epilogue = Epilogue(node)
        self.variant = self._epilogue.flushes
        self._kernel, self._multiply = winograd.address, multiply.address
        self._transform, self._transform_all = transform.address, transform_all.address
        self._multiply_position = multiply_position.address

    def _private_patches(self, count: int) -> int:
        """How many patches a tile transforms for itself, or 0 if all are better transformed first."""
        fitting = _CACHED_FLOATS // (_POSITIONS * (self._row + _COLUMNS)) // ROWS * ROWS
        patches = min(fitting, _MOST_PATCHES, count // (self.threads * TILES_PER_THREAD * ROWS) * ROWS)
        return patches if patches >= 2 * ROWS else 0  # fewer would wait for the weights

    def _shared_sums(self, count: int) -> int:
        """The bytes of all the products, if threads are to share them out by position, and else 0.

        Or else several threads would each read a whole block of columns' weights, for a few patches.
        """
        blocks = ceil_div(self._columns, _COLUMNS)
        is_spread = (
            blocks < self.threads and ROWS < count <= _MOST_PATCHES and not self._private_patches(count)
        )
        return 4 * blocks * _POSITIONS * _SUMS_PITCH if is_spread else 0

    def workspace(self, inputs: ops.Types, outputs: ops.Types) -> int:
        if self._private_patches(count := _count_patches(outputs[0].sizes)):
            return 0
        return self._shared_sums(count) + 4 * _POSITIONS * (count * self._row + LINE) + count

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        source, count = images(self.op, inputs), _count_patches(outputs[0].shape)
        grid = ceil_div(source.y.output, OUTPUTS), ceil_div(source.x.output, OUTPUTS)
        gains = inputs[1].address + self._gains_start
        patches = Patches(source, self._zeros, gains, inputs[0].shape[-1], *grid)
        private, sums_bytes = self._private_patches(count), self._shared_sums(count)
        pitch, target = count * self._row + LINE, workspace.address + sums_bytes
        targets = (0, 0) if private else (target, target + 4 * _POSITIONS * pitch)
        whole = Transform(patches, 0, count, *targets, pitch, self._row)
        shared = Shared(self._transform, whole, rows_per_tile(count, _POSITIONS * self._row, self.threads))
        if private:
            calls, tile_patches, tile_columns = [], private, round_up(self._columns, _COLUMNS)
        else:
            calls = [Call(self._transform_all, shared, ceil_div(count, shared.tile_patches))]
            bands = ceil_div(2 * self.threads, ceil_div(self._columns, _COLUMNS))
            step = 1 if sums_bytes else ROWS
            limit = min(max(ceil_div(count, bands), step), _MOST_PATCHES)
            tile_patches, tile_columns = even_block(count, limit, step), _COLUMNS
        arguments = Arguments(
            self._multiply,
            shared,
            inputs[1].address,
            inputs[1].address + self._plain_start,
            self._columns,
            tile_patches,
            tile_columns,
            workspace.address if sums_bytes else 0,
            *self._epilogue.arguments(inputs, outputs[0]),
        )
        if sums_bytes:
            calls.append(
                Call(self._multiply_position, arguments, ceil_div(self._columns, _COLUMNS) * _POSITIONS)
            )
        tiles = ceil_div(count, tile_patches) * ceil_div(self._columns, tile_columns)
        return [*calls, Call(self._kernel, arguments, tiles)]
