"""MatMul, on stacks of matrices that broadcast."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from trinn.backends.cpu.kernels import epilogue
from trinn.backends.cpu.kernels.base import CpuKernel
from trinn.backends.cpu.kernels.epilogue import Epilogue, EpilogueTail, Output, complete
from trinn.backends.cpu.kernels.gemm import MAX_TILE_ROWS, PANEL, Tiling, matrix_product, multiply, tiling
from trinn.backends.cpu.kernels.gemv import multiply_row, row_tiling
from trinn.backends.cpu.kernels.packing import Packing, pack_panels, packed_floats, packing_call, panels
from trinn.backends.cpu.kernels.sparse import (
    may_skip_zeros,
    multiply_either_way,
    multiply_sparse,
    sparse_tiling,
)
from trinn.backends.cpu.kernels.tiling import Walk, offset, walk
from trinn.backends.cpu.native import Call, Native
from trinn.backends.cpu.records import Floats, read
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ir import Node
from trinn.graph.ops.views import broadcast_strides


class Arguments(NamedTuple):
    multiply: int
    multiply_sparse: int
    left: Floats
    left_outer: Walk
    pitch: int
    panels: Floats
    panels_outer: Walk
    rows: int
    depth: int
    columns: int
    tiling: Tiling
    output: Output
    remainder: EpilogueTail


@Native
def matmul(arguments: int, tile: int, scratch: int) -> int:
    job = read(Arguments, arguments, 0)
    band, across = divmod(tile, job.tiling.across)
    matrix, down = divmod(band, job.tiling.down)
    row, column = down * job.tiling.rows, across * job.tiling.columns
    rows, columns = min(job.tiling.rows, job.rows - row), min(job.tiling.columns, job.columns - column)
    left = job.left + (offset(job.left_outer, matrix) + row * job.pitch)
    right = job.panels + (offset(job.panels_outer, matrix) + column * job.depth)
    block = matrix * job.rows + row, rows, column, columns
    product = matrix_product(left, job.pitch, job.depth, right, job.depth * PANEL, job.output, block, scratch)
    multiply_either_way(job.multiply, job.multiply_sparse, product, scratch)
    complete(job.remainder, block[0], rows, column, columns, scratch)
    return 0


def _stack(sizes: tuple[int, ...], outer: Sequence[int], matrix_size: int) -> Walk:
    """The walk over a stack of `sizes` that is broadcast to `outer`."""
    if math.prod(sizes) == 1:
        return Walk()
    return walk(outer, [step * matrix_size for step in broadcast_strides(sizes, len(outer))])


def _tiles(matrices: int, rows: int, columns: int, depth: int, threads: int) -> Tiling:
    if rows == 1:
        return row_tiling(matrices, columns, depth, threads)
    return tiling(matrices, rows, columns, depth, threads, row_size=depth, most_rows=MAX_TILE_ROWS)


class MatMul(CpuKernel[ops.MatMul]):
    reads_gaps = writes_gaps = True

    @staticmethod
    def refusal(op: ops.MatMul, node: Node) -> str | None:
        return epilogue.refusal(node)

    def _prepare(self, node: Node) -> None:
        right = node.inputs[1]
        if right.is_constant:
            self.packed = {1: panels(right.type.array)}
        self._pack = 0 if right.is_constant else pack_panels.address
        self._epilogue = Epilogue(node)
        self._kernel = matmul.address
        self._multiply, self._multiply_row = multiply.address, multiply_row.address
        skips_zeros = right.is_constant and may_skip_zeros(node, *right.type.sizes[-2:])
        self._multiply_sparse = multiply_sparse.address if skips_zeros else 0
        self.variant = skips_zeros, self._epilogue.flushes

    def workspace(self, inputs: ops.Types, outputs: ops.Types) -> int:
        *outer, depth, columns = inputs[1].sizes
        return 4 * math.prod(outer) * packed_floats(depth, columns) if self._pack else 0

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        left, right, calls = inputs[0], inputs[1], []
        (*outer, rows, columns), depth = outputs[0].shape, left.shape[-1]
        right_matrices = math.prod(right.shape[:-2])
        if self._pack:
            stack = walk([right_matrices], [depth * columns])
            packing = Packing(right.address, stack, columns, False, depth, columns, workspace.address)
            calls = packing_call(self._pack, packing, right_matrices)
        if right_matrices == 1:
            outer, rows = [], math.prod(outer) * rows
        matrices = math.prod(outer)
        sparse = sparse_tiling(matrices, rows, columns, self.threads) if self._multiply_sparse else None
        tiles = sparse or _tiles(matrices, rows, columns, depth, self.threads)
        arguments = Arguments(
            self._multiply_row if rows == 1 else self._multiply,
            self._multiply_sparse if sparse else 0,
            left.address,
            _stack(left.shape[:-2], outer, rows * left.pitch) if outer else Walk(),
            left.pitch,
            (workspace if self._pack else right).address,
            _stack(right.shape[:-2], outer, packed_floats(depth, columns)),
            rows,
            depth,
            columns,
            tiles,
            *self._epilogue.arguments(inputs, outputs[0]),
        )
        return [*calls, Call(self._kernel, arguments, matrices * tiles.down * tiles.across)]
