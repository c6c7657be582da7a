"""Keeps quantised weights packed where they meet float activations, and stores equal ones once."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable
from functools import cache

import numpy as np

from trinn.graph import builder, ops
from trinn.graph.blocks import SMALLEST_PACKED, PackedMatrix, join_codes
from trinn.graph.ir import Graph, Node, Value, apply, nodes
from trinn.graph.lazy import LazyType
from trinn.graph.passes.layout import transposition
from trinn.graph.passes.patterns import Capture, Constant, call, producer
from trinn.graph.passes.rewriting import Match, Rule, rewrite
from trinn.graph.types import EIGHT_BITS, FLOAT32, Array

_words = Capture("words", Constant())

_SHORTEST_BLOCK = 8
"""With fewer codes to a scale and a zero point, packing saves next to nothing."""


def pack_weights(graph: Graph, *, on_host: bool) -> Graph:
    """Products with, and look-ups in, a dequantised constant matrix read its codes instead.

    Whole columns of 8 bits are packed for a product only `on_host`. A GPU would unpack them for each request.
    """
    pack = cache(_pack)

    def multiply(match: Match) -> Value | None:
        x, weights, *bias = match.node.inputs
        if x.is_constant or not (found := _dequantised(weights)):
            return None
        matrix = pack(*found)
        if matrix is None or (matrix.format.bits == 8 and matrix.format.blocks == 1 and not on_host):
            return None
        return matrix.multiply(x, *bias) if x.type.dims is not None else None

    def look_up(match: Match) -> Value | None:
        table, indices = match.node.inputs
        if match.node.op not in (ops.Gather(0), ops.Gather(-2)) or not (found := _dequantised(table)):
            return None
        matrix = None if indices.is_constant else pack(found[0], 1 - found[1])
        return builder.cast(matrix.look_up(indices), table.dtype) if matrix else None

    return rewrite(graph, Rule(call(ops.MatMul), multiply), Rule(call(ops.Gather), look_up))


def _dequantised(matrix: Value) -> tuple[Value, int] | None:
    """The float32 matrix that `matrix` rounds or transposes, and which of its axes is `matrix`'s first."""
    if matrix.type.dims is None or matrix.rank != 2 or matrix.dtype.kind != "f":
        return None
    source, order = transposition(matrix)
    if narrowing := producer(source, ops.Narrow):
        source = narrowing.inputs[0]
    return (source, order[0]) if _dequantize_of(source) else None


def _dequantize_of(matrix: Value) -> Node | None:
    reshape = producer(matrix, ops.Reshape)
    node = producer(reshape.inputs[0] if reshape else matrix, ops.Dequantize)
    if node is None or matrix.dtype != FLOAT32 or not matrix.type.is_static:
        return None
    is_stored = all(value.is_constant for value in node.inputs) and node.inputs[0].dtype in EIGHT_BITS
    return node if is_stored and node.inputs[0].shape == node.outputs[0].shape else None


def _pack(matrix: Value, depth_axis: int) -> PackedMatrix | None:
    """`matrix`, if its scales are shared along runs of `depth_axis`, in as few bits as its levels need.

    Blocks, which have an axis of their own, are packed however few they are.
    """
    node = _dequantize_of(matrix)
    assert node is not None
    depth, columns = matrix.type.sizes[depth_axis], matrix.type.sizes[1 - depth_axis]
    shape = node.inputs[0].type.sizes
    is_wanted = len(shape) == 3 or (len(shape) == 2 and depth * columns >= SMALLEST_PACKED)
    if not is_wanted or 0 in shape or shape[depth_axis - 1] != columns:
        return None

    def by_column(value: Value) -> Array:
        """[columns, blocks, block size], or 1 for any of them."""
        array = value.type.array
        array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
        array = np.moveaxis(array, depth_axis - 1, 0)
        return array if array.ndim == 3 else array[:, None]

    levels, scales, zeros = map(by_column, node.inputs)
    size, least = levels.shape[2], int(levels.min())
    if max(scales.shape[2], zeros.shape[2]) > 1 or size < _SHORTEST_BLOCK or not np.isfinite(scales).all():
        return None
    widths = (bits for bits in (2, 4, 8) if int(levels.max()) - least < 2**bits)
    bits = next((bits for bits in widths if size == depth or size * bits % 32 == 0), None)
    if bits is None:
        return None
    codes = levels.reshape(columns, depth).view(np.uint8) - np.uint8(least % 256)
    offsets = zeros[..., 0].astype(FLOAT32) - least
    data = join_codes(codes, bits)
    return PackedMatrix.of(data, scales[..., 0], offsets, depth=depth, bits=bits, block_size=size)


def share_packed_weights(graph: Graph) -> Graph:
    """Each operator packs its own, so a tied embedding and its output layer start with one copy each."""
    matrices = [
        node.inputs[1] for node in nodes(graph) if isinstance(node.op, ops.BlockMatMul | ops.BlockGather)
    ]
    alike: defaultdict[Hashable, list[Value]] = defaultdict(list)
    for words in dict.fromkeys(value for value in matrices if value.is_constant):
        alike[words.shape, words.type.mark if isinstance(words.type, LazyType) else None].append(words)
    shared: dict[Value, Value] = {}
    for group in alike.values():
        first: dict[bytes, Value] = {}
        for words in group if len(group) > 1 else ():
            digest = hashlib.sha256(np.ascontiguousarray(words.type.array).data).digest()
            shared[words] = first.setdefault(digest, words)

    def share(match: Match, x: Value, words: Value) -> Value | None:
        other = shared.get(words, words)
        return None if other is words else apply(match.node.op, x, other, *match.node.inputs[2:])

    pattern = call(ops.BlockMatMul, Capture("x"), _words) | call(ops.BlockGather, Capture("x"), _words)
    return rewrite(graph, Rule(pattern, share))
