"""The kernels of the `cpu` backend, and the choice among them."""

from __future__ import annotations

from typing import Any

from trinn.backends.cpu.kernels.attention import Attention
from trinn.backends.cpu.kernels.base import CpuKernel, anchor
from trinn.backends.cpu.kernels.convolution import Convolution
from trinn.backends.cpu.kernels.copies import Concat, View
from trinn.backends.cpu.kernels.depthwise import Depthwise
from trinn.backends.cpu.kernels.elementwise import Elementwise
from trinn.backends.cpu.kernels.indexing import Gather, Pad
from trinn.backends.cpu.kernels.integer_depthwise import IntegerDepthwise
from trinn.backends.cpu.kernels.integer_products import IntegerProduct
from trinn.backends.cpu.kernels.integers import IntegerMap
from trinn.backends.cpu.kernels.lookup import Lookup
from trinn.backends.cpu.kernels.matmul import MatMul
from trinn.backends.cpu.kernels.normalization import Normalize, Softmax
from trinn.backends.cpu.kernels.pooling import Pooling
from trinn.backends.cpu.kernels.recurrent import Recurrent
from trinn.backends.cpu.kernels.reduction import Reduction
from trinn.backends.cpu.kernels.resize import Resize
from trinn.backends.cpu.kernels.upsampling import Upsampling
from trinn.backends.cpu.kernels.winograd import Winograd
from trinn.backends.interface import Kernel
from trinn.graph import ops
from trinn.graph.ir import Node

_KERNELS: list[tuple[type[ops.Op], type[CpuKernel[Any]]]] = [
    (ops.Attention, Attention),
    (ops.Concat, Concat),
    (ops.Conv, Depthwise),
    (ops.Conv, Winograd),
    (ops.Conv, Convolution),
    (ops.ConvTranspose, Upsampling),
    (ops.ConvTranspose, Convolution),
    (ops.Gather, Lookup),
    (ops.Gather, Gather),
    (ops.IntegerProduct, IntegerDepthwise),
    (ops.IntegerProduct, IntegerProduct),
    (ops.Map, Elementwise),
    (ops.Map, IntegerMap),
    (ops.MatMul, MatMul),
    (ops.Normalize, Normalize),
    (ops.Pad, Pad),
    (ops.Pool, Pooling),
    (ops.Recurrent, Recurrent),
    (ops.Reduce, Reduction),
    (ops.Resize, Resize),
    (ops.Softmax, Softmax),
    (ops.View, View),
]
"""Where an op has several, the most general comes last."""


def _choose(node: Node) -> type[CpuKernel[Any]] | str:
    """The first kernel that can run `node`, or else the last one's reason."""
    op = anchor(node)
    reason = f"there is no {op.name} kernel"
    for kind, kernel in _KERNELS:
        if isinstance(op, kind):
            refusal = kernel.refusal(op, node)
            if refusal is None:
                return kernel
            reason = refusal
    return reason


def supports(node: Node) -> bool | str:
    choice = _choose(node)
    return choice if isinstance(choice, str) else True


def prepare(node: Node, threads: int) -> Kernel:
    choice = _choose(node)
    assert not isinstance(choice, str), choice
    return choice(node, threads)
