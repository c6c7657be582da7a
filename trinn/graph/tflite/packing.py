"""circle's weights of under a byte each, and its GGML blocks, in the forms that the core ops read."""

from __future__ import annotations

import math

import numpy as np

from trinn.errors import ModelError, UnsupportedError
from trinn.graph import limits
from trinn.graph.blocks import PackedMatrix, join_codes, split_bytes
from trinn.graph.dims import show

GGML_BITS = {"GGML_Q4_0": 4, "GGML_Q8_0": 8}
WIDER_TYPES = {"INT4": "INT8", "UINT4": "UINT8"}

_BLOCK = 32
_SCALE_BYTES = 2


def ggml_matrix(name: str, bits: int, shape: list[int], data: memoryview) -> PackedMatrix:
    """Each row of `shape` is blocks of a float16 scale and 32 codes, and becomes a column of the matrix."""
    if len(shape) != 2:
        raise UnsupportedError(f'"{name}" has GGML blocks, so it must be a matrix, but is {show(shape)}')
    rows, depth = shape
    if min(shape) < 1 or depth % _BLOCK:
        raise ModelError(f'tensor "{name}" is {show(shape)}, whose rows are not blocks of {_BLOCK}')
    _require_bytes(name, shape, data, rows * depth // _BLOCK * (_SCALE_BYTES + _BLOCK * bits // 8))
    blocks = np.frombuffer(data, np.uint8).reshape(rows, depth // _BLOCK, -1)
    scales, codes = blocks[..., :_SCALE_BYTES].view("<f2")[..., 0], blocks[..., _SCALE_BYTES:]
    if bits == 4:  # the low halves of the bytes are a block's first 16 codes, and the high halves the rest
        codes = join_codes(np.concatenate([codes & 15, codes >> 4], -1).reshape(rows, depth), bits)
    else:  # from signed bytes to codes about 128
        codes = np.bitwise_xor(codes, 128).reshape(rows, depth)
    zero = np.array(1 << bits - 1)
    return PackedMatrix.of(codes, scales, zero, depth=depth, bits=bits, block_size=_BLOCK)


def widened_nibbles(name: str, kind: str, shape: list[int], data: memoryview) -> memoryview:
    """A byte for each number of an INT4 or UINT4 tensor. The file has the first of two in the low half."""
    limits.check_shape(shape)
    count = math.prod(shape)
    _require_bytes(name, shape, data, (count + 1) // 2)
    codes = split_bytes(np.frombuffer(data, np.uint8), 4)[:count]
    return ((codes ^ 8) - 8 if kind == "INT4" else codes).data


def _require_bytes(name: str, shape: list[int], data: memoryview, needed: int) -> None:
    if len(data) != needed:
        raise ModelError(f'tensor "{name}" is {show(shape)}, which takes {needed} bytes, but has {len(data)}')
