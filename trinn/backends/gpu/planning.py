"""Which nodes have kernels, and which planner serves each. Each planner states its own `Support`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from trinn.backends.gpu.context import MAX_INDEX, PlanContext
from trinn.backends.gpu.elementwise import UNCHANGED, Epilogue
from trinn.backends.gpu.expressions import risky_divisors, translate
from trinn.backends.gpu.launches import ABSENT, Launch
from trinn.backends.gpu.limits import Limits
from trinn.backends.gpu.support import PLANNERS, Support
from trinn.backends.tensor import Tensor
from trinn.errors import UnsupportedError
from trinn.graph import ops
from trinn.graph.ir import Node
from trinn.graph.types import Array

# Bounds on the bytes of arguments, padding included: a kernel's own, an operand's, and a literal's.
_FIXED_BYTES, _OPERAND_BYTES, _LITERAL_BYTES = 544, 56, 8


@dataclass(frozen=True)
class Planner:
    """Plans the launches that compute one node, at any sizes."""

    plan: Callable[[PlanContext], Iterator[Launch]]
    support: Support
    packed: Mapping[int, Array]


def _registered(op: ops.Op) -> tuple[Support, Callable[..., Iterator[Launch]]] | None:
    return next((PLANNERS[kind] for kind in type(op).__mro__ if kind in PLANNERS), None)


def planner_for(node: Node) -> Planner:
    op, arity, expression = node.op, len(node.inputs), UNCHANGED
    if isinstance(op, ops.Fused):
        arity, expression = op.arity, translate(op.epilogue, anchored=True, is_narrowed=node.is_narrowed)
        op = op.anchor
    entry = _registered(op)
    assert entry is not None, op
    support, function = entry
    packed = support.pack(op, node) if support.pack else {}
    options = {"packed": bool(packed)} if support.pack else {}
    plan = partial(function, translate(op) if isinstance(op, ops.Map) else op, **options)

    def launches(context: PlanContext) -> Iterator[Launch]:
        context.check_sizes(op.updates)
        if not op.takes_epilogue:
            return plan(context)
        operands = [context.inputs[arity + position - 1] for position in expression.operands]
        bias = context.inputs[2] if support.has_bias and arity > 2 else ABSENT
        return plan(context, Epilogue(context.output, context.overflow, bias, expression, operands))

    return Planner(launches, support, packed)


def known_types(node: Node) -> tuple[ops.Types, ops.Types] | None:
    """Those of its inputs and its outputs, if they are the same for every request."""
    inputs, outputs = node.input_types, [value.type for value in node.outputs]
    is_static = all(tensor.is_static for tensor in inputs + outputs)
    return (inputs, outputs) if is_static and all(value.is_constant for value in node.parameters) else None


def objection(node: Node, limits: Limits) -> str | None:
    """Why no kernel can run `node`, if none can."""
    op = node.op.anchor if isinstance(node.op, ops.Fused) else node.op
    if (entry := _registered(op)) is None:
        return f"there is no kernel for {op.name}"
    support = entry[0]
    most_axes = support.most_axes(op)
    updated = None if op.updates is None else node.inputs[op.updates]
    for value in [*node.operands, *node.outputs]:
        if not support.takes(op, value.dtype, limits):
            return f"there is no {value.dtype} kernel for {op.name}"
        if len(value.type.dims or ()) > most_axes:
            return f"{op.name} can have at most {most_axes} axes"
        if value is not updated and value.type.is_static and value.type.nominal_count > MAX_INDEX:
            return f"kernels count in 32 bits, which cannot span {value.type}"
    if reason := support.objection(op, node, limits):
        return reason
    if support.has_large_scratch and (reason := _scratch_objection(node, limits)):
        return reason
    expression = node.op.epilogue if isinstance(node.op, ops.Fused) else op
    if not isinstance(expression, ops.Map):
        return None
    if risky_divisors(expression) and (node.is_narrowed or expression is not op):
        return "only a Map in its own precision checks for division by zero"
    return _expression_objection(expression, limits)


def _scratch_objection(node: Node, limits: Limits) -> str | None:
    if (types := known_types(node)) is None or not types[1][0].nbytes:
        return None
    inputs, (output, *later) = ([Tensor(tensor) for tensor in side] for side in types)
    context = PlanContext(limits, inputs, output, ABSENT, {}, later_outputs=later)
    try:
        list(planner_for(node).plan(context))
    except UnsupportedError as refusal:
        return str(refusal)
    if context.scratch_bytes > limits.buffer_bytes:
        return f"its workspace of {context.scratch_bytes:,} bytes is more than the device allocates at once"
    return None


def _expression_objection(op: ops.Map, limits: Limits) -> str | None:
    if not limits.has_doubles and any(step.dtype == np.float64 for step in op.steps):
        return "the device has no float64"
    operands = len({step.constant for step in op.steps if step.primitive == "input"})
    literals = sum(step.primitive == "literal" for step in op.steps)
    if _FIXED_BYTES + operands * _OPERAND_BYTES + literals * _LITERAL_BYTES > limits.parameter_bytes:
        return f"{operands} inputs and {literals} literals are more arguments than the device takes"
    return None
