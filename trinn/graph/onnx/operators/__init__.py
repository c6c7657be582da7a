"""One function for each meaning of each ONNX operator, by family.

A function takes the node's inputs by position, with None for one that is left out, and its attributes
by keyword under their ONNX names. With a keyword `output_count`, it is told how many outputs the node has.
"""

from trinn.graph.onnx.operators import (
    activations,
    arithmetic,
    control,
    creation,
    einsum,
    indexing,
    losses,
    movement,
    norms,
    products,
    quantization,
    recurrent,
    reductions,
    resizing,
    rotary,
    shapes,
    windows,
)

__all__ = [
    "activations",
    "arithmetic",
    "control",
    "creation",
    "einsum",
    "indexing",
    "losses",
    "movement",
    "norms",
    "products",
    "quantization",
    "recurrent",
    "reductions",
    "resizing",
    "rotary",
    "shapes",
    "windows",
]
