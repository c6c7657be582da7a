"""Operators that choose what runs, or pass a tensor on."""

from __future__ import annotations

from trinn.errors import ModelError, UnsupportedError
from trinn.graph import builder
from trinn.graph.control import branch
from trinn.graph.ir import Value, constant
from trinn.graph.onnx.operators.common import is_zero
from trinn.graph.onnx.registry import lowers
from trinn.graph.onnx.scope import Subgraph


@lowers("If", since=1)
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph, output_count: int) -> list[Value]:
    if not output_count <= len(then_branch.graph.output) == len(else_branch.graph.output):
        raise ModelError("each branch must have as many outputs as the node")
    return branch(condition, then_branch.inline, else_branch.inline)


@lowers("Identity", since=1)
def identity(x: Value) -> Value:
    return x


@lowers("Dropout", since=7)
def dropout_7(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return x, builder.expand(constant(1, x.dtype), builder.shape_of(x))


@lowers("Dropout", since=10)
def dropout_10(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return dropout(x)


@lowers("Dropout", since=12)
def dropout(
    x: Value, ratio: Value | None = None, training_mode: Value | None = None, *, seed: int = 0
) -> tuple[Value, Value]:
    if not (training_mode is None or is_zero(training_mode) or (ratio is not None and is_zero(ratio))):
        raise UnsupportedError("training mode is not supported")
    return x, builder.expand(constant(True), builder.shape_of(x))
