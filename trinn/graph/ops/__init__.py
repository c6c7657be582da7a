"""The core ops, to which both importers lower every source operator."""

from trinn.graph.ops.algebra import Attention, Cumulative, MatMul, Normalize, Reduce, Softmax
from trinn.graph.ops.aliases import Alias, Reshape, Squeeze, Switch, Unsqueeze
from trinn.graph.ops.base import Op, Precision, Types
from trinn.graph.ops.blocks import BlockFormat, BlockGather, BlockMatMul
from trinn.graph.ops.control import Deferred, Loop
from trinn.graph.ops.custom import Custom, Host
from trinn.graph.ops.elementwise import PRIMITIVES, Fused, Map, Narrow, ScalarOp
from trinn.graph.ops.forests import Forest
from trinn.graph.ops.movement import Append, BitCast, Concat, Gather, Pad, Scatter
from trinn.graph.ops.paged import PagedAttention
from trinn.graph.ops.quantized import Dequantize, IntegerProduct, Quantize, Requantization, Rounding
from trinn.graph.ops.random import Random
from trinn.graph.ops.recurrent import LinearAttention, Recurrent
from trinn.graph.ops.resize import Resize
from trinn.graph.ops.selection import Suppress, TopK
from trinn.graph.ops.sizes import Measure, Range, ShapeOf, Sizes
from trinn.graph.ops.views import Expand, Merge, Slice, Strided, Transpose, View
from trinn.graph.ops.windows import Axis, Conv, ConvTranspose, Pool

__all__ = [
    "PRIMITIVES",
    "Alias",
    "Append",
    "Attention",
    "Axis",
    "BitCast",
    "BlockFormat",
    "BlockGather",
    "BlockMatMul",
    "Concat",
    "Conv",
    "ConvTranspose",
    "Cumulative",
    "Custom",
    "Deferred",
    "Dequantize",
    "Expand",
    "Forest",
    "Fused",
    "Gather",
    "Host",
    "IntegerProduct",
    "LinearAttention",
    "Loop",
    "Map",
    "MatMul",
    "Measure",
    "Merge",
    "Narrow",
    "Normalize",
    "Op",
    "Pad",
    "PagedAttention",
    "Pool",
    "Precision",
    "Quantize",
    "Random",
    "Range",
    "Recurrent",
    "Reduce",
    "Requantization",
    "Reshape",
    "Resize",
    "Rounding",
    "ScalarOp",
    "Scatter",
    "ShapeOf",
    "Sizes",
    "Slice",
    "Softmax",
    "Squeeze",
    "Strided",
    "Suppress",
    "Switch",
    "TopK",
    "Transpose",
    "Types",
    "Unsqueeze",
    "View",
]
