"""What a model means. The names here are public: the graph builder, custom operators, and the nodes and
ops that a backend in another package can be asked to run.
"""

from trinn.graph.builder import (
    cast,
    clip,
    concat,
    conv,
    conv_transpose,
    expand,
    gather,
    layer_norm,
    matmul,
    pad,
    placeholder,
    pool,
    reduce,
    relu,
    reshape,
    shape_of,
    slice_,
    softmax,
    transpose,
)
from trinn.graph.custom import custom_operator
from trinn.graph.ir import Graph, Node, Value, constant, elementwise
from trinn.graph.ops import Conv, MatMul, Pool, Softmax

__all__ = [
    "Conv",
    "Graph",
    "MatMul",
    "Node",
    "Pool",
    "Softmax",
    "Value",
    "cast",
    "clip",
    "concat",
    "constant",
    "conv",
    "conv_transpose",
    "custom_operator",
    "elementwise",
    "expand",
    "gather",
    "layer_norm",
    "matmul",
    "pad",
    "placeholder",
    "pool",
    "reduce",
    "relu",
    "reshape",
    "shape_of",
    "slice_",
    "softmax",
    "transpose",
]
