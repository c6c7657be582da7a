"""BlockMatMul and BlockGather, whose weights stay packed: see `cl/blocks.cl`."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trinn.backends.gpu.context import PlanContext
from trinn.backends.gpu.elementwise import Epilogue
from trinn.backends.gpu.launches import (
    ABSENT,
    NO_CHECK,
    Argument,
    Check,
    Launch,
    ProgramSource,
    storage_macro,
)
from trinn.backends.gpu.limits import Limits, ceil_div
from trinn.backends.gpu.products import Product, multiply, stream
from trinn.backends.gpu.structs import Matrices, pack_divisor
from trinn.backends.gpu.support import Support, any_dtype
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ops.blocks import GROUP
from trinn.graph.types import INT64, DType, TensorType

_MOST_STREAMED_ROWS = 16
"""For more, the weights are unpacked into the workspace, and the tiled product reads them there."""

_UNPACKED_AT_ONCE = 1 << 23
"""How many weights the workspace holds: 32 MB of float32, which stay in a large GPU's L2 cache."""


def _weights(layout: ops.BlockFormat, words: Tensor) -> list[Argument]:
    """A kernel's `WEIGHTS`."""
    sizes = struct.pack(
        "4if", layout.depth, layout.columns, layout.blocks, layout.header_lines, layout.zero or 0
    )
    return [sizes + pack_divisor(layout.code_lines), words, np.array(layout.table or [0], np.float32)]


def _macros(layout: ops.BlockFormat) -> dict[str, int]:
    return {"BITS": layout.bits, "HAS_TABLE": int(bool(layout.table)), "LINE_QUADS": GROUP // 4}


def _source(limits: Limits, layout: ops.BlockFormat, target: Tensor) -> ProgramSource:
    return ProgramSource(("blocks",), limits.threads, (storage_macro(target), *_macros(layout).items()))


def _takes(op: ops.BlockMatMul, dtype: DType, limits: Limits) -> bool:
    return dtype in (np.float32, np.float16, np.uint32)


@Support(ops.BlockMatMul, takes=_takes, has_bias=True, has_large_scratch=True)
def plan_block_matmul(op: ops.BlockMatMul, context: PlanContext, epilogue: Epilogue) -> Iterator[Launch]:
    (x, words), layout, rows = context.inputs[:2], op.format, epilogue.rows
    if rows > _MOST_STREAMED_ROWS or context.limits.threads < GROUP // 4:
        yield from _unpack_and_multiply(layout, context, epilogue)
        return
    left, is_whole = Matrices(x, (), x.pitch), layout.depth % 4 == 0
    weights, macros = _weights(layout, words), _macros(layout)
    yield stream(context.limits, left, "blocks", weights, epilogue, is_whole=is_whole, LINES=2, **macros)


def _unpack_and_multiply(
    layout: ops.BlockFormat, context: PlanContext, epilogue: Epilogue
) -> Iterator[Launch]:
    x, words = context.inputs[:2]
    parts = ceil_div(layout.columns * layout.depth, _UNPACKED_AT_ONCE)
    width = ceil_div(layout.columns, parts * GROUP) * GROUP
    matrix = context.scratch(layout.depth, width, dtype=x.dtype)
    source = _source(context.limits, layout, matrix)
    for first in range(0, layout.columns, width):
        columns = min(layout.columns - first, width)
        quads = ceil_div(columns, GROUP) * GROUP // 4
        pieces = ceil_div(layout.depth, layout.codes_per_word) * quads
        yield Launch.over(pieces, source, "unpack_blocks", [*_weights(layout, words), matrix, first, quads])
        product = Product(
            batch=(),
            rows=epilogue.rows,
            columns=columns,
            depth=layout.depth,
            a=Matrices(x, (), x.pitch),
            b=Matrices(matrix, (), 4 * quads),
            row_shifts=(),
            column_shifts=(),
        )
        output, bias, *operands = (
            _columns(tensor, first, columns)
            for tensor in (epilogue.output, epilogue.bias, *epilogue.operands)
        )
        yield from multiply(context, product, replace(epilogue, output=output, bias=bias, operands=operands))


def _columns(tensor: Tensor, first: int, count: int) -> Tensor:
    if tensor is ABSENT:
        return tensor
    part = TensorType(tensor.dtype, (*tensor.shape[:-1], count))
    return Tensor(part, tensor.buffer, tensor.offset + first * tensor.dtype.itemsize, tensor.strides)


@Support(ops.BlockGather, takes=any_dtype, gapped_inputs=0, writes_gaps=False)
def plan_block_gather(op: ops.BlockGather, context: PlanContext) -> Iterator[Launch]:
    (indices, words), y, layout = context.inputs, context.output, op.format
    check = (
        NO_CHECK if op.zeros_outside else Check(f"index {{}} is out of range for a size of {layout.columns}")
    )
    arguments = [*_weights(layout, words), indices, indices.dtype == INT64, y, y.size, check]
    yield Launch.over(y.size, _source(context.limits, layout, y), "gather_blocks", arguments)
