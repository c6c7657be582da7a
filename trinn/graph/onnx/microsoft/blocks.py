"""Products and look-ups with block-quantised weights."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from trinn.errors import ModelError, UnsupportedError
from trinn.graph import builder, limits
from trinn.graph.blocks import PackedMatrix, join_codes, split_bytes
from trinn.graph.dims import normalize_axis, show
from trinn.graph.ir import Value, constant, elementwise
from trinn.graph.lazy import lazy
from trinn.graph.onnx.domains import MICROSOFT
from trinn.graph.onnx.registry import lowers
from trinn.graph.ops.base import require_shape, same_dtype
from trinn.graph.types import FLOAT32, Array, TensorType
from trinn.graph.widening import narrowed

INT8_ACTIVATIONS = 4
"""The `accuracy_level` that allows them."""

_FP4 = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)
_TABLES = {0: (*_FP4, *(-number for number in _FP4)), 1: _NF4}
"""What the codes of each of bitsandbytes' types stand for."""


def _require_blocks(block_size: int, bits: int, **sizes: int) -> None:
    if block_size < 16 or block_size.bit_count() != 1:
        raise ModelError(f"block_size must be a power of two and at least 16, got {block_size}")
    if bits not in (2, 4, 8):
        raise ModelError(f"bits must be 2, 4 or 8, got {bits}")
    for name, size in sizes.items():
        if size < 1:
            raise ModelError(f"{name} must be positive, got {size}")


def _stored(value: Value, shape: Sequence[int], what: str) -> Array:
    return _in_rows(value, shape, what).array.reshape(shape)


def _in_rows(value: Value, shape: Sequence[int], what: str) -> TensorType:
    """A constant of `shape`, as a matrix. Tools store it in that shape, flattened, or with axes merged."""
    stored = value.type.known()
    if stored.nominal_count != math.prod(shape) or (stored.rank > 1 and stored.sizes[0] != shape[0]):
        raise ModelError(f"{what} must be {show(tuple(shape))}, got {show(stored.sizes)}")
    sizes = shape[0], math.prod(shape[1:])
    return lazy(stored.dtype, sizes, lambda: stored.array.reshape(sizes), stored)


def _dense(numbers: Array, scales: Array, zeros: Array, blocks: Array, axis: int) -> Array:
    """Float32 weights, for a layout that no kernel reads. `blocks` names one for each place on `axis`."""
    limits.spend_bytes(4 * numbers.size)
    factors, offsets = (np.broadcast_to(each, scales.shape).astype(FLOAT32) for each in (scales, zeros))
    with np.errstate(all="ignore"):
        weights: Array = (numbers.astype(FLOAT32) - offsets.take(blocks, axis)) * factors.take(blocks, axis)
    return weights


def _multiply_dense(a: Value, weights: Array, bias: Value | None = None) -> Value:
    product = builder.matmul(builder.cast(a, FLOAT32), weights, bias and builder.cast(bias, FLOAT32))
    return narrowed(product, a.dtype)


@lowers("MatMulNBits", domain=MICROSOFT, types="T uint8 T uint8|bfloat16|float16|float int32 T -> T")
def matmul_nbits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    _require_blocks(block_size, bits, K=K, N=N)
    if not 0 <= accuracy_level <= INT8_ACTIVATIONS:
        raise ModelError(f"accuracy_level must be from 0 to {INT8_ACTIVATIONS}, got {accuracy_level}")
    if weight_prepacked:
        raise UnsupportedError("weights that are prepacked for CUDA are not supported")
    same_dtype([value.type for value in (a, scales, bias) if value])
    blocks = -(-K // block_size)
    if b.rank == 3 and 0 in b.shape:  # an omitted projection
        require_shape(b.type, _with_zeros_of(b, (N, blocks, block_size * bits // 8)), "B")
        limits.spend_bytes(N * blocks * block_size * bits // 8)
        zeros, g_idx = np.zeros(1), None
        data, factors = TensorType.of(np.zeros((N, 0), np.uint8)), TensorType.of(zeros)
    else:
        data = _in_rows(b, (N, blocks, block_size * bits // 8), "B")
        factors = _in_rows(scales, (N, blocks), "the scales")
        zeros = _zero_points(zero_points, N, blocks, bits)
    if g_idx and not np.array_equal(groups := _groups(g_idx, K, block_size), np.arange(K) // block_size):
        codes, order = split_bytes(data.array, bits)[:, :K], np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], np.arange(K) // block_size):
            return _multiply_dense(a, _dense(codes, factors.array, zeros, groups, 1).T, bias)
        require_shape(a.type, (*a.shape[:-1], K), "A")
        a = builder.gather(a, order, -1)
        data = TensorType.of(join_codes(codes[:, order], bits))
    matrix = PackedMatrix.of(data, factors, zeros, depth=K, bits=bits, block_size=block_size)
    return matrix.multiply(a, bias, may_round=accuracy_level == INT8_ACTIVATIONS)


def _with_zeros_of(value: Value, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(0 if given == 0 else size for given, size in zip(value.shape, shape, strict=True))


def _zero_points(zero_points: Value | None, columns: int, blocks: int, bits: int) -> Array:
    if zero_points is None:
        return np.array([2 ** (bits - 1)])
    if zero_points.dtype != np.uint8:
        return _stored(zero_points, (columns, blocks), "the zero points")
    packed = _stored(zero_points, (columns, -(-blocks * bits // 8)), "the zero points")
    return split_bytes(packed, bits)[:, :blocks]


def _groups(g_idx: Value, depth: int, block_size: int) -> Array:
    """The block whose scale each row of the weights takes. The list may be padded to whole blocks."""
    groups, blocks = g_idx.type.array, -(-depth // block_size)
    if groups.shape not in ((depth,), (blocks * block_size,)):
        raise ModelError(f"g_idx must be {show((depth,))}, got {show(groups.shape)}")
    if not 0 <= groups[:depth].min() <= groups[:depth].max() < blocks:
        raise ModelError(f"g_idx must name blocks from 0 to {blocks - 1}")
    return groups[:depth]


@lowers("MatMulBnb4", domain=MICROSOFT, types="T uint8 T -> T")
def matmul_bnb4(
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    """The blocks run on from one column into the next, and a byte's first code is in its high bits."""
    _require_blocks(block_size, 4, K=K, N=N)
    if quant_type not in _TABLES:
        raise ModelError(f"quant_type must be 0 for FP4 or 1 for NF4, got {quant_type}")
    same_dtype([a.type, absmax.type])
    data, table = _stored(b, ((N * K + 1) // 2,), "B"), _TABLES[quant_type]
    data = data << 4 | data >> 4
    scales = _stored(absmax, (-(-N * K // block_size),), "absmax")
    size = math.gcd(K, block_size)  # so many codes always share both a column and a scale
    if transB and size >= 8:
        scales = scales[np.arange(0, N * K, size) // block_size].reshape(N, -1)
        matrix = PackedMatrix.of(
            data.reshape(N, -1), scales, np.zeros(1), depth=K, bits=4, block_size=size, table=table
        )
        return matrix.multiply(a)
    numbers = np.array(table, FLOAT32)[split_bytes(data, 4)[: N * K]]
    weights = _dense(numbers, scales, np.zeros(1), np.arange(N * K) // block_size, 0).reshape(N, K)
    return _multiply_dense(a, weights.T if transB else weights)


@lowers("GatherBlockQuantized", domain=MICROSOFT, types="uint8|int4|uint4 I T uint8|int4|uint4 -> T")
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Bytes hold several codes along the last axis. An index that is out of range gives zeros."""
    _require_blocks(block_size, bits)
    if zero_points and zero_points.dtype != data.dtype:
        raise ModelError(f"the zero points of {data.dtype} data cannot be {zero_points.dtype}")
    stored, factors = data.type.known(), scales.type.known()
    gather_axis, quantize_axis = (normalize_axis(axis, data.rank) for axis in (gather_axis, quantize_axis))
    if not stored.nbytes:
        raise ModelError(f"the data cannot be empty, got {data.type}")
    per_byte = 8 // bits if data.dtype == np.uint8 else 1
    shape = [*stored.sizes[:-1], stored.sizes[-1] * per_byte]
    depth, shape[quantize_axis] = shape[quantize_axis], -(-shape[quantize_axis] // block_size)
    require_shape(scales.type, tuple(shape), "the scales")
    zeros = np.array([2 ** (bits - 1) if data.dtype == np.uint8 else 0])
    if zero_points:
        require_shape(zero_points.type, (*shape[:-1], -(-shape[-1] // per_byte)), "the zero points")
        zeros = zero_points.type.array
        zeros = split_bytes(zeros, bits)[..., : shape[-1]] if per_byte > 1 else zeros
    if (data.rank, gather_axis, quantize_axis) == (2, 0, 1):
        if data.dtype != np.uint8:
            shift, bits = (8 if data.dtype.name == "int4" else 0), 4
            stored = TensorType.of(join_codes((stored.array.astype(np.int8) + shift).view(np.uint8), bits))
            zeros = zeros.astype(FLOAT32) + shift
        matrix = PackedMatrix.of(stored, factors, zeros, depth=depth, bits=bits, block_size=block_size)
        return narrowed(matrix.look_up(indices, zeros_outside=True), scales.dtype)
    codes = split_bytes(stored.array, bits) if per_byte > 1 else stored.array
    weights = _dense(codes, factors.array, zeros, np.arange(depth) // block_size, quantize_axis)
    return narrowed(_gather_or_zeros(weights, indices, gather_axis), scales.dtype)


def _gather_or_zeros(table: Array, indices: Value, axis: int) -> Value:
    """Reads a table that has zeros at both ends, to which indices that are out of range are clipped."""
    size = table.shape[axis]
    padded = np.pad(table, [(1, 1) if each == axis else (0, 0) for each in range(table.ndim)])
    clipped = builder.clip(indices, -size - 1, size)
    places = elementwise("where", elementwise("less", clipped, 0), clipped - 1, clipped + 1)
    return builder.gather(constant(padded), places, axis)
