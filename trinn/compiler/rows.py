"""Whether requests can be stacked along their first axis without changing each other's answers.

It follows the batch through the graph. Each value is one of three things: `Rows`, `Counts`, or None for
what depends neither on the rows nor on how many there are. A node that gives anything else is refused, and
so is an op that has no rule here.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import TypeAlias

import numpy as np

from trinn.backends.reference import evaluate
from trinn.errors import UnsupportedError
from trinn.graph import ops
from trinn.graph.dims import Dim, Shape, normalize_axes, normalize_axis, product, unknown
from trinn.graph.ir import Graph, Node, Value, nodes
from trinn.graph.types import Array, NotYetKnown


@dataclass(frozen=True)
class Rows:
    """For a batch, the value is those of its rows, joined along `axis`. Each has `width` entries there."""

    axis: int
    width: Dim = 1


@dataclass(frozen=True, eq=False)
class Counts:
    """A small tensor of sizes. Those marked in `mask` are multiples of the number of rows."""

    mask: Array


Role: TypeAlias = Rows | Counts | None
Roles: TypeAlias = Sequence[Role]


class _Refusal(Exception):
    """Says what an operator does to the batch."""


_MIXES = "combines different rows"
_PLACES = "treats a row according to its place in the batch"
_READS_COUNT = "computes with the number of rows"


def require_independent_rows(graph: Graph) -> None:
    """Raise `UnsupportedError`, with the reason, unless stacking requests is certain to be harmless."""
    if reason := _unfit_inputs(graph) or _unfit_computation(graph):
        raise UnsupportedError(f"it cannot be batched: {reason}. Load it without batch=.")


def _unfit_inputs(graph: Graph) -> str | None:
    if graph.variables:
        return f'it keeps state in the variable "{next(iter(graph.variables))}"'
    for value in graph.inputs:
        if not value.type.dims:
            return f'input "{value.name}" is {value.type}, with no first axis to stack along'
        if isinstance(value.shape[0], int):
            return f'the first axis of input "{value.name}" is fixed at {value.shape[0]}'
    return None if graph.inputs else "it has no inputs"


def _unfit_computation(graph: Graph) -> str | None:
    roles: dict[Value, Role] = dict.fromkeys(graph.inputs, Rows(0))
    for node in nodes(graph):
        try:
            roles.update(zip(node.outputs, _follow(node, [roles.get(x) for x in node.inputs]), strict=True))
        except _Refusal as refusal:
            return f"{node} {refusal}"
        except NotYetKnown:
            return f"{node} has ranks or axes that only a request decides"
    for name, value in graph.outputs.items():
        role, origin = roles.get(value), f" of {value.producer}" if value.producer else ""
        if not isinstance(role, Rows):
            return f'output "{name}"{origin} does not have a row for each row of the inputs'
        if role.axis:
            return f'output "{name}"{origin} has its rows along axis {role.axis}, not the first'
    return None


def _follow(node: Node, roles: Roles) -> Roles:
    if not node.op.is_pure:
        raise _Refusal("gives something new on every run, which the rows of a batch would share")
    if not any(roles):
        return [None] * len(node.outputs)
    if isinstance(node.op, ops.Measure):
        return [_measured(node, roles)]
    if any(isinstance(roles[position], Rows) for position in node.op.parameters):
        raise _Refusal("takes its sizes or its condition from the contents of the rows")
    if any(isinstance(roles[position], Counts) for position in node.op.operands(len(roles))):
        return [_counted(node, roles)]
    if isinstance(node.op, ops.Recurrent):
        return _recurrent(roles)
    return [_rule(node.op, node, roles)] * len(node.outputs)


# Arithmetic on shapes


def _counts(mask: Array) -> Counts | None:
    return Counts(mask) if mask.any() else None


def _mask(value: Value, role: Role) -> Array:
    if isinstance(role, Rows) or not value.type.is_small:
        raise _Refusal(_READS_COUNT)
    return np.zeros(value.type.sizes, bool) if role is None else role.mask


def _measured(node: Node, roles: Roles) -> Counts | None:
    marked = {(position, role.axis) for position, role in enumerate(roles) if isinstance(role, Rows)}
    if isinstance(node.op, ops.Sizes):
        return _counts(np.array([entry in marked for entry in node.op.entries], bool))
    if isinstance(node.op, ops.ShapeOf):
        return _counts(np.array([(0, axis) in marked for axis in range(node.inputs[0].rank)], bool))
    raise _Refusal(_READS_COUNT)


def _counted(node: Node, roles: Roles) -> Counts | None:
    """Sizes may be moved about, and multiplied by anything but each other."""
    op, (first, *others) = node.op, node.inputs
    if isinstance(op, ops.Map):
        return _counts(_multiplied(op, list(map(_mask, node.inputs, roles))))
    if isinstance(op, ops.Concat):
        return _counts(np.concatenate(list(map(_mask, node.inputs, roles)), op.axis))
    moves = isinstance(op, ops.Reshape | ops.Squeeze | ops.Unsqueeze | ops.Slice | ops.Gather)
    if moves and all(value.is_constant for value in others):
        return _counts(evaluate(op, [_mask(first, roles[0]), *(value.type.array for value in others)])[0])
    raise _Refusal(_READS_COUNT)


def _multiplied(op: ops.Map, inputs: Sequence[Array]) -> Array:
    """The mask of the result. `powers` says how often the number of rows is a factor of each element."""
    inputs = np.broadcast_arrays(*inputs)
    steps: list[Array] = []
    for step in op.steps:
        powers = sum((steps[position] for position in step.arguments), np.zeros(inputs[0].shape, int))
        keeps_multiples = step.primitive in ("mul", "cast") and step.dtype in (np.int32, np.int64)
        if (powers > int(keeps_multiples)).any():
            raise _Refusal(_READS_COUNT)
        steps.append(inputs[int(step.constant)] if step.primitive == "input" else np.asarray(powers > 0))
    return steps[-1]


# Rules for the ops that carry rows


@singledispatch
def _rule(op: ops.Op, node: Node, roles: Roles) -> Rows:
    raise _Refusal(f"is a {op.name}, which is not known to keep rows apart")


def _first(roles: Roles) -> Rows:
    """The rows of input 0, for an op whose other inputs apply to all of them."""
    if any(isinstance(role, Counts) for role in roles):
        raise _Refusal(_READS_COUNT)
    if any(roles[1:]) or not isinstance(roles[0], Rows):
        raise _Refusal(_MIXES)
    return roles[0]


def _broadcast(shapes: Sequence[Shape], roles: Roles) -> Rows:
    """All rows must line up, and everything else must be the same for each row."""
    rank = max(map(len, shapes))
    found = [
        replace(role, axis=role.axis + rank - len(shape))
        for shape, role in zip(shapes, roles, strict=True)
        if isinstance(role, Rows)
    ]
    rows = _common(found)
    for shape, role in zip(shapes, roles, strict=True):
        if role is None and ((1,) * (rank - len(shape)) + shape)[rows.axis] != 1:
            raise _Refusal(_PLACES)
    return rows


def _common(roles: Roles) -> Rows:
    """The rows that every one of them must have, along one axis."""
    found = [role for role in roles if isinstance(role, Rows)]
    if len(found) < len(roles):
        raise _Refusal(_PLACES)
    if len({rows.axis for rows in found}) != 1:
        raise _Refusal(_MIXES)
    return max(found, key=lambda rows: isinstance(rows.width, int))


def _apart_from(rows: Rows, axes: Sequence[int], reason: str = _MIXES) -> Rows:
    """`rows`, unless they lie along one of the `axes` that an op works across."""
    if rows.axis in axes:
        raise _Refusal(reason)
    return rows


def _without(rows: Rows, axes: Sequence[int]) -> Rows:
    """The same rows, once `axes` have been removed."""
    return replace(rows, axis=rows.axis - sum(axis < rows.axis for axis in axes))


def _shapes(node: Node) -> list[Shape]:
    return [value.shape for value in node.inputs]


@_rule.register
def _map(op: ops.Map, node: Node, roles: Roles) -> Rows:
    return _broadcast(_shapes(node), roles)


def _inner(op: ops.Op, arity: int, node: Node, roles: Roles) -> Rows:
    """For `op` on the first inputs, and then something elementwise on its result and the rest."""
    inner = replace(node, op=op, inputs=node.inputs[:arity])
    (result,) = _follow(inner, roles[:arity])
    return _broadcast([node.outputs[0].shape, *_shapes(node)[arity:]], [result, *roles[arity:]])


@_rule.register
def _fused(op: ops.Fused, node: Node, roles: Roles) -> Rows:
    return _inner(op.anchor, op.arity, node, roles)


@_rule.register
def _integer_product(op: ops.IntegerProduct, node: Node, roles: Roles) -> Rows:
    if any(roles[2:]):
        raise _Refusal(_MIXES)
    return _inner(op.product, 2, node, roles)


@_rule.register
def _windowed(op: ops.Conv | ops.ConvTranspose | ops.Pool, node: Node, roles: Roles) -> Rows:
    return _apart_from(_first(roles), range(1, node.inputs[0].rank))


@_rule.register
def _along_last_axis(op: ops.Softmax | ops.Normalize | ops.TopK, node: Node, roles: Roles) -> Rows:
    return _apart_from(_first(roles), [node.inputs[0].rank - 1])


@_rule.register
def _reduce(op: ops.Reduce, node: Node, roles: Roles) -> Rows:
    axes = op.axes(node.input_types)
    rows = _apart_from(_first(roles), axes)
    return rows if op.keep_axes else _without(rows, axes)


@_rule.register
def _matmul(op: ops.MatMul, node: Node, roles: Roles) -> Rows:
    a, b, *bias = _shapes(node)
    for role, depth in zip(roles, (len(a) - 1, len(b) - 2), strict=False):
        if isinstance(role, Rows):
            _apart_from(role, [depth])
    return _broadcast([(*a[:-1], 1), (*b[:-2], 1, b[-1]), *bias], roles)


@_rule.register
def _attention(op: ops.Attention, node: Node, roles: Roles) -> Rows:
    _common(roles[:3])
    return _apart_from(_broadcast(_shapes(node), roles), [1, 2, 3])


def _recurrent(roles: Roles) -> Roles:
    gates, state = _apart_from(_first(roles[:2]), [0, 2]), _apart_from(_common(roles[2:]), [1])
    return [gates, state, state]


@_rule.register
def _concat(op: ops.Concat, node: Node, roles: Roles) -> Rows:
    return _apart_from(_common(roles), [normalize_axis(op.axis, node.inputs[0].rank)], _PLACES)


@_rule.register
def _pad(op: ops.Pad, node: Node, roles: Roles) -> Rows:
    rows, widths = _first(roles), node.inputs[1].type.elements()
    if widths[2 * rows.axis : 2 * rows.axis + 2] != [0, 0]:
        raise _Refusal(_PLACES)
    return rows


@_rule.register
def _gather(op: ops.Gather, node: Node, roles: Roles) -> Rows:
    x, indices = node.inputs
    axis = normalize_axis(op.axis, x.rank)
    if roles[0] is None:
        rows = _first(roles[1:])
        return replace(rows, axis=axis + rows.axis)
    rows = _apart_from(_first(roles), [axis], _PLACES)
    return rows if rows.axis < axis else replace(rows, axis=rows.axis + indices.rank - 1)


@_rule.register
def _slice(op: ops.Slice, node: Node, roles: Roles) -> Rows:
    """The shape rule keeps a size that it does not know only where the whole axis is kept, in order."""
    rows = _first(roles)
    size = node.outputs[0].shape[rows.axis]
    if isinstance(size, int) or size != node.inputs[0].shape[rows.axis]:
        raise _Refusal(_PLACES)
    return rows


@_rule.register
def _resize(op: ops.Resize, node: Node, roles: Roles) -> Rows:
    (x, target), rows = node.inputs, _first(roles[:1])
    marked = _mask(target, roles[1])
    if marked.tolist() != [marked.any() and axis == rows.axis for axis in normalize_axes(op.axes, x.rank)]:
        raise _Refusal(_READS_COUNT)
    if node.outputs[0].shape[rows.axis] != x.shape[rows.axis]:
        raise _Refusal(_MIXES)
    return rows


@_rule.register
def _transpose(op: ops.Transpose, node: Node, roles: Roles) -> Rows:
    rows = _first(roles)
    return replace(rows, axis=op.order.index(rows.axis))


@_rule.register
def _squeeze(op: ops.Squeeze, node: Node, roles: Roles) -> Rows:
    x, given = node.inputs
    rows = _first(roles)
    axes = normalize_axes(given.type.integers(), x.rank) or [rows.axis]
    return _without(_apart_from(rows, axes, "needs a batch of one row"), axes)


@_rule.register
def _unsqueeze(op: ops.Unsqueeze, node: Node, roles: Roles) -> Rows:
    rows, rank = _first(roles), node.outputs[0].rank
    added = normalize_axes(node.inputs[1].type.integers(), rank)
    return replace(rows, axis=[axis for axis in range(rank) if axis not in added][rows.axis])


@_rule.register
def _reshape(op: ops.Reshape, node: Node, roles: Roles) -> Rows:
    """One new axis must grow with the batch, and have as many elements ahead of it as the old one had."""
    (x, shape), rows = node.inputs, _first(roles[:1])
    wanted, old, new = shape.type.elements(), x.shape, node.outputs[0].shape
    growing = np.flatnonzero(_mask(shape, roles[1])).tolist()
    if op.zero_copies and wanted[rows.axis : rows.axis + 1] == [0]:
        growing.append(rows.axis)
    is_inferred = not growing
    if is_inferred and -1 not in wanted:
        raise _Refusal("gives a shape that does not follow the number of rows")
    axis, *others = growing or [wanted.index(-1)]
    elements, behind = rows.width * product(old[rows.axis + 1 :]), product(new[axis + 1 :])
    if others or behind == 0 or product(old[: rows.axis]) != product(new[:axis]):
        raise _Refusal(_MIXES)
    if is_inferred and elements // behind * behind != elements:
        raise _Refusal(_MIXES)
    return Rows(axis, elements // behind)


@_rule.register
def _expand(op: ops.Expand, node: Node, roles: Roles) -> Rows:
    x, shape = node.inputs
    wanted = tuple(unknown() if size is None else size for size in shape.type.elements())
    growing = [Rows(int(axis), unknown()) for axis in np.flatnonzero(_mask(shape, roles[1]))]
    return _broadcast([x.shape, wanted], [roles[0], _common(growing) if growing else None])


@_rule.register
def _switch(op: ops.Switch, node: Node, roles: Roles) -> Rows:
    return _first(roles)


@_rule.register
def _merge(op: ops.Merge, node: Node, roles: Roles) -> Rows:
    if roles[0]:
        raise _Refusal(_READS_COUNT)
    widths = {role.width for role in roles[1:] if isinstance(role, Rows)}
    rows = _common(roles[1:])
    return rows if len(widths) == 1 else replace(rows, width=unknown())
