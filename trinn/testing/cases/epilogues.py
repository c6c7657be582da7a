"""Products, convolutions and norms with elementwise work fused on."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from trinn import graph
from trinn.graph import builder, ops
from trinn.graph.ir import Value
from trinn.graph.types import FLOAT32
from trinn.testing.case import Case, expression, sample, weights


def fused(anchor: Case, name: str, function: Callable[..., Value], *extras: str) -> Case:
    """`anchor` with an epilogue. Each of `extras` is "whole" or "vector"."""
    (result,) = anchor.op.infer([graph.constant(array).type for array in anchor.arrays])
    more = [sample(*result.sizes) if extra == "whole" else weights(result.sizes[-1]) for extra in extras]
    op = ops.Fused(anchor.op, len(anchor.inputs), expression(function, *[FLOAT32] * (1 + len(extras))))
    return Case(f"fused-{anchor.name}-{name}", op, [*anchor.inputs, *more])


def fused_cases(cases: list[Case]) -> Iterator[Case]:
    def residual(x: Value, shortcut: Value) -> Value:
        return graph.relu(x + shortcut)

    anchors = {case.name: case for case in cases}
    for name in [
        "matmul-65x33x67",
        "matmul-49x1030x40",
        "conv-pointwise",
        "conv-3x3-wide",
        "conv-grouped",
        "conv-depthwise",
        "conv_transpose-2x2",
    ]:
        yield fused(anchors[name], "residual", residual, "whole")
    yield fused(anchors["matmul-(4, 17, 32)-(4, 32, 20)"], "residual", residual, "whole")
    yield fused(anchors["matmul-nan"], "residual", residual, "whole")
    yield fused(anchors["matmul-130x100x132"], "gelu", builder.gelu)
    yield fused(anchors["normalize-offset"], "modulated", lambda x, a, b: x * a + b, "vector", "whole")
    yield fused(anchors["normalize-rms"], "gelu", builder.gelu)
    yield fused(anchors["conv-3x3"], "relu6", lambda x: graph.clip(x, 0, 6))
    yield fused(anchors["conv-stem"], "prelu", builder.prelu, "vector")
    yield fused(
        anchors["conv-depthwise-odd"],
        "scaled-swish",
        lambda x, a, b: builder.hard_swish(x) * a + b,
        "vector",
        "vector",
    )
    yield fused(
        anchors["conv_transpose-to-one-channel"], "sigmoid", lambda x: graph.elementwise("sigmoid", x)
    )
