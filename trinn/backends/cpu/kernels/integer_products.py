"""IntegerProduct: how convolutions and matrix products are put to `integer_gemm`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trinn.backends.cpu.integers import LANE_TERMS
from trinn.backends.cpu.kernels import expressions
from trinn.backends.cpu.kernels.base import CpuKernel
from trinn.backends.cpu.kernels.epilogue import Epilogue
from trinn.backends.cpu.kernels.gemm import PANEL, ROWS, Tiling, tiling
from trinn.backends.cpu.kernels.images import images, unless_planar
from trinn.backends.cpu.kernels.integer_gemm import (
    HAS_BYTE_TERMS,
    HEADER_ROWS,
    MAX_ROWS,
    MAX_TERMS,
    Arguments,
    Levels,
    Packing,
    integer_product,
    pack_terms,
)
from trinn.backends.cpu.kernels.packing import bands, packed_floats, panels
from trinn.backends.cpu.kernels.requantization import requantize, scaling
from trinn.backends.cpu.kernels.tiling import Walk, ceil_div, round_up, walk
from trinn.backends.cpu.native import Call
from trinn.backends.cpu.staging import LANES
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ir import Node
from trinn.graph.ops.views import broadcast_strides
from trinn.graph.pages import empty_weights
from trinn.graph.types import Array

_MAX_DEPTH = MAX_TERMS // ROWS // 4 * 4
"""A register tile of such rows fits in scratch memory."""


class _Stack(NamedTuple):
    """The products of one binding. `left` and `right` count the elements and the matrices between them."""

    sizes: Sequence[int]
    left: Sequence[int]
    right: Sequence[int]
    rows: int
    y: ops.Axis
    x: ops.Axis


def flip_of(tensor: Tensor) -> int:
    """The bits to flip so that 8-bit numbers, read as unsigned, are in order."""
    return 128 if tensor.dtype == np.int8 else 0


def _levels(tensor: Tensor, zeros: Tensor, outer: Walk) -> Levels:
    return Levels(tensor.address, outer, zeros.address, flip_of(tensor))


def _centres(zeros: Array) -> Array:
    """What is taken off each column's weights to make terms of them."""
    if not HAS_BYTE_TERMS:
        return zeros.astype(np.int16)
    return np.full(zeros.shape, 128 if zeros.dtype == np.uint8 else 0, np.int16)


def _in_panels(matrices: Array, zeros: Array) -> Array:
    """Pack weights [..., columns, depth] with zero points [..., columns, 1]. A lane passes for a float."""
    *outer, columns, depth = matrices.shape
    result = empty_weights((*outer, ceil_div(columns, PANEL), _packed_rows(depth), PANEL), np.float32)
    for band in bands(result.shape[-3], math.prod(outer) * depth * PANEL):
        taken = slice(band.start * PANEL, band.stop * PANEL)
        result[..., band, :, :] = _band_in_panels(matrices[..., taken, :], zeros[..., taken, :])
    return result


def _band_in_panels(matrices: Array, zeros: Array) -> Array:
    *outer, depth = matrices.shape
    terms = np.zeros((*outer, round_up(depth, LANE_TERMS)), np.int8 if HAS_BYTE_TERMS else np.int16)
    np.subtract(matrices, _centres(zeros), out=terms[..., :depth], casting="unsafe")
    rest = np.subtract(zeros, _centres(zeros), dtype=np.int32)
    header = np.broadcast_arrays(depth * rest - terms.sum(-1, np.int32, keepdims=True), -rest)
    return panels(np.concatenate([*header, terms.view(np.int32)], -1).view(np.float32).swapaxes(-1, -2))


def _packed_rows(depth: int) -> int:
    return HEADER_ROWS + ceil_div(depth, LANE_TERMS)


def _packed_words(depth: int, columns: int) -> int:
    return packed_floats(_packed_rows(depth), columns)


def _takes_each_pixel(axis: ops.Axis) -> bool:
    return (axis.kernel, axis.stride, axis.before, axis.output) == (1, 1, 0, axis.size)


class IntegerProduct(CpuKernel[ops.IntegerProduct]):
    reads_gaps = writes_gaps = True

    @staticmethod
    def refusal(op: ops.IntegerProduct, node: Node) -> str | None:
        if isinstance(op.product, ops.Conv) and (reason := unless_planar(op.product)):
            return reason
        return expressions.refusal(node.op.epilogue) if isinstance(node.op, ops.Fused) else None

    def _prepare(self, node: Node) -> None:
        weights, zeros = node.inputs[1].type.value, node.inputs[3].type.value
        self._conv = self.op.product if isinstance(self.op.product, ops.Conv) else None
        self._pack = 0
        self._is_asymmetric = HAS_BYTE_TERMS if zeros is None else bool((zeros != _centres(zeros)).any())
        if weights is None or zeros is None:
            self._pack = pack_terms.address
        else:
            self.packed = {1: self._packed(weights, zeros)}
        self.variant = self._is_asymmetric, bool(self._pack)
        self._epilogue = Epilogue(node)
        self._kernel, self._requantize = integer_product.address, requantize.address

    def _packed(self, weights: Array, zeros: Array) -> Array:
        if self._conv is None:
            return _in_panels(weights.swapaxes(-1, -2), zeros[:, None])
        groups, depth, columns = self._matrices(weights.shape)
        return _in_panels(weights.reshape(groups, columns, depth), zeros.reshape(groups, columns, 1))

    def _matrices(self, weights: Sequence[int]) -> tuple[int, int, int]:
        """How many matrices the weights are, and the depth and the columns of each."""
        if self._conv is None:
            return math.prod(weights[:-2]), weights[-2], weights[-1]
        groups = self._conv.groups
        return groups, math.prod(weights[1:]), weights[0] // groups

    def workspace(self, inputs: ops.Types, outputs: ops.Types) -> int:
        """Weights that are packed at each run, and then rows that are too deep for scratch memory."""
        _, depth, columns = self._matrices(inputs[1].sizes)
        rows = math.prod(outputs[0].sizes) // max(columns, 1) if depth > _MAX_DEPTH else 0
        return self._packing_bytes(inputs[1].sizes) + 4 * rows * (ceil_div(depth, LANE_TERMS) + LANES)

    def _packing_bytes(self, weights: Sequence[int]) -> int:
        matrices, depth, columns = self._matrices(weights)
        return 4 * matrices * _packed_words(depth, columns) if self._pack else 0

    def _tiling(self, matrices: int, rows: int, columns: int, depth: int) -> Tiling:
        if depth > _MAX_DEPTH:
            return Tiling(ROWS, columns, ceil_div(rows, ROWS), 1)
        steps = ceil_div(depth, LANE_TERMS)
        most_rows = min(MAX_ROWS, MAX_TERMS // max(steps * LANE_TERMS, 1) // ROWS * ROWS)
        return tiling(matrices, rows, columns, steps, self.threads, row_size=steps, most_rows=most_rows)

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        (x, weights, x_zero, _, bias, *_) = inputs
        _, depth, columns = self._matrices(weights.shape)
        stack, matrix_size = self._stack(inputs, outputs[0]), _packed_words(depth, columns)
        matrices = math.prod(stack.sizes)
        tiles = self._tiling(matrices, stack.rows, columns, depth)
        arguments = Arguments(
            self._requantize,
            _levels(x, x_zero, walk(stack.sizes, stack.left)),
            x.pitch,
            stack.y,
            stack.x,
            weights.shape[-1] if self._conv else depth,
            all(map(_takes_each_pixel, (stack.y, stack.x))),
            self._is_asymmetric,
            workspace.address + self._packing_bytes(weights.shape) if depth > _MAX_DEPTH else 0,
            (workspace if self._pack else weights).address,
            walk(stack.sizes, [step * matrix_size for step in stack.right]),
            stack.rows,
            columns,
            *((0, columns) if self._conv else (stack.rows, 0)),
            tiles,
            bias.address,
            scaling(self.op, inputs),
            *self._epilogue.arguments(inputs, outputs[0]),
        )
        multiplying = Call(self._kernel, arguments, matrices * tiles.down * tiles.across)
        return [self._packing(inputs, workspace), multiplying] if self._pack else [multiplying]

    def _stack(self, inputs: Sequence[Tensor], output: Tensor) -> _Stack:
        x, weights = inputs[:2]
        matrices, *_ = self._matrices(weights.shape)
        *outer, rows, _ = output.shape
        if self._conv:
            source = images(self._conv, inputs)
            return _Stack([matrices], [weights.shape[-1]], [1], math.prod(outer) * rows, source.y, source.x)
        if matrices == 1:
            outer, rows, left, right = [], math.prod(outer) * rows, [], []
        else:
            left = [step * rows * x.pitch for step in broadcast_strides(x.shape[:-2], len(outer))]
            right = list(broadcast_strides(weights.shape[:-2], len(outer)))
        return _Stack(outer, left, right, rows, *(ops.Axis(size, size, 1, 1, 1, 0, 0) for size in (1, rows)))

    def _packing(self, inputs: Sequence[Tensor], workspace: Tensor) -> Call:
        (matrices, depth, columns) = self._matrices(inputs[1].shape)
        source = _levels(inputs[1], inputs[3], walk([matrices], [depth * columns]))
        layout = (columns, 1, depth) if self._conv else (0, columns, 1)
        packing = Packing(source, *layout, depth, columns, workspace.address)
        return Call(self._pack, packing, matrices * ceil_div(columns, PANEL))
