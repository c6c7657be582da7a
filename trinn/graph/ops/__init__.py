"""The core ops, to which both importers lower every source operator."""

from trinn.graph.ops.algebra import Attention, MatMul, Normalize, Recurrent, Reduce, Softmax
from trinn.graph.ops.aliases import Alias, Reshape, Squeeze, Switch, Unsqueeze
from trinn.graph.ops.base import Op, Types
from trinn.graph.ops.control import Loop
from trinn.graph.ops.elementwise import PRIMITIVES, Fused, Map, Step
from trinn.graph.ops.movement import Concat, Gather, Pad
from trinn.graph.ops.resize import Resize
from trinn.graph.ops.sizes import Measure, Range, ShapeOf, Sizes
from trinn.graph.ops.views import Expand, Merge, Slice, Strided, Transpose, View
from trinn.graph.ops.windows import Axis, Conv, ConvTranspose, Pool

__all__ = [
    "PRIMITIVES",
    "Alias",
    "Attention",
    "Axis",
    "Concat",
    "Conv",
    "ConvTranspose",
    "Expand",
    "Fused",
    "Gather",
    "Loop",
    "Map",
    "MatMul",
    "Measure",
    "Merge",
    "Normalize",
    "Op",
    "Pad",
    "Pool",
    "Range",
    "Recurrent",
    "Reduce",
    "Reshape",
    "Resize",
    "ShapeOf",
    "Sizes",
    "Slice",
    "Softmax",
    "Squeeze",
    "Step",
    "Strided",
    "Switch",
    "Transpose",
    "Types",
    "Unsqueeze",
    "View",
]
