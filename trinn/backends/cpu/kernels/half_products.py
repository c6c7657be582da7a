"""MatMul with weights that float16 or bfloat16 holds exactly, which stay in 16 bits.

So does a float32 export of a model that was trained in bfloat16. The arithmetic is float32.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from trinn.backends.cpu.kernels.base import CpuKernel
from trinn.backends.cpu.kernels.block_gemm import BFLOAT16, FLOAT16
from trinn.backends.cpu.kernels.blocks import PackedProduct, product_refusal
from trinn.backends.cpu.kernels.packing import bands
from trinn.backends.cpu.kernels.sparse import may_skip_zeros
from trinn.backends.cpu.kernels.tiling import round_up
from trinn.backends.cpu.native import Call
from trinn.backends.cpu.staging import LANES
from trinn.backends.cpu.target import TARGET
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.blocks import SMALLEST_PACKED
from trinn.graph.ir import Node
from trinn.graph.ops.blocks import GROUP
from trinn.graph.pages import empty_weights
from trinn.graph.types import FLOAT32, Array

_BEYOND_FLOAT16, _BEYOND_BFLOAT16 = 0x1FFF, 0xFFFF
"""The bits of a float32 that no such number sets."""


class _HalfFormat(ops.BlockFormat):
    """One block with a scale of 1, whose lines hold two rows each.

    A register has one row's float16 numbers and then the next's, but a word has a bfloat16 of each.
    """

    def __post_init__(self) -> None:
        """Only this backend reads codes of 16 bits."""


def _layout(depth: int, columns: int) -> ops.BlockFormat:
    return _HalfFormat(depth, columns, 16, round_up(depth, 2), 0.0)


def _meaning(weights: Array) -> int | None:
    """The 16-bit float that holds all the weights, if one does. A few rows rule most matrices out."""
    bits = weights.view(np.uint32)
    sampled = np.bitwise_or.reduce(bits[:: len(bits) // 4 + 1], None)
    if not sampled & _BEYOND_BFLOAT16 and not np.bitwise_or.reduce(bits, None) & _BEYOND_BFLOAT16:
        return BFLOAT16
    if not TARGET.converts_halves or sampled & _BEYOND_FLOAT16:
        return None
    with np.errstate(all="ignore"):
        parts = (weights[band] for band in bands(*weights.shape))
        return FLOAT16 if all(np.array_equal(part.astype(np.float16), part) for part in parts) else None


def _words(weights: Array, layout: ops.BlockFormat, meaning: int) -> Array:
    words = empty_weights(layout.shape, FLOAT32)
    for band in bands(len(words), layout.depth * GROUP):
        _pack_band(weights[:, band.start * GROUP : band.stop * GROUP], words[band], meaning)
    return words


def _pack_band(weights: Array, words: Array, meaning: int) -> None:
    (depth, columns), groups, run = weights.shape, len(words), LANES if meaning == FLOAT16 else 1
    halves = np.zeros((round_up(depth, 2), groups * GROUP), np.uint16)
    if meaning == FLOAT16:
        halves.view(np.float16)[:depth, :columns] = weights
    else:
        np.right_shift(weights.view(np.uint32), 16, halves[:depth, :columns], casting="unsafe")
    words[:, 0, 0] = 1
    lines = words[:, 0, 1:].view(np.uint16).reshape(groups, -1, GROUP // run, 2, run)
    for row in range(2):
        lines[..., row, :] = halves[row::2].reshape(-1, groups, GROUP // run, run).swapaxes(0, 1)


class HalfMatMul(CpuKernel[ops.MatMul]):
    is_special = reads_gaps = writes_gaps = True

    @staticmethod
    def refusal(op: ops.MatMul, node: Node) -> str | None:
        right = node.inputs[1]
        if not right.is_constant or right.rank != 2 or right.dtype != FLOAT32:
            return "it needs a constant matrix"
        weights = right.type.array
        if weights.size < SMALLEST_PACKED or _meaning(weights) is None:
            return "it needs many weights, which all fit 16 bits"
        if may_skip_zeros(node, *weights.shape):
            return "skipping zeros is quicker"
        return product_refusal(_layout(*weights.shape), node)

    def _prepare(self, node: Node) -> None:
        weights = node.inputs[1].type.array
        layout, meaning = _layout(*weights.shape), _meaning(weights)
        assert meaning is not None
        self.packed = {1: _words(weights, layout, meaning)}
        self._product = PackedProduct(layout, meaning, node, self.threads)

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        return self._product.calls(inputs, outputs)
