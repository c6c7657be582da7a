"""The cheapest way to give a value another shape, or another order of axes."""

from __future__ import annotations

from collections.abc import Sequence

from trinn.graph import builder, ops
from trinn.graph.dims import Shape, product
from trinn.graph.ir import Node, Value, apply, constant
from trinn.graph.passes.patterns import call, producer
from trinn.graph.passes.rewriting import standing_for
from trinn.graph.types import INT64

RESHAPING = call(ops.Reshape) | call(ops.Squeeze) | call(ops.Unsqueeze)
"""Every alias but Switch, across which nothing may move."""


def reshaping(value: Value) -> Node | None:
    """The node that gives `value`, if it only reshapes."""
    return None if producer(value, ops.Switch) else producer(value, ops.Alias)


def reshaped(x: Value, dims: Shape, replacing: Node | None = None) -> Value | None:
    """`x` with the shape `dims`, by one alias at most. None if that would take shape arithmetic.

    Beside sizes that may be zero a -1 is ambiguous, so one is used there only when `replacing` had one.
    """
    if x.type.dims is None or product(x.shape) != product(dims):
        return None
    if x.shape == dims:
        return x
    if axes := _extra_ones(x.shape, dims):
        return builder.squeeze(x, axes)
    if axes := _extra_ones(dims, x.shape):
        return builder.unsqueeze(x, axes)
    sizes = _constant_sizes(x.shape, dims, may_infer=replacing is not None and _infers(replacing))
    return None if sizes is None else apply(ops.Reshape(zero_copies=0 in sizes), x, constant(sizes, INT64))


def _extra_ones(longer: Shape, shorter: Shape) -> list[int] | None:
    """The axes of size 1 without which `longer` is `shorter`."""
    extra: list[int] = []
    for axis, dim in enumerate(longer):
        position = axis - len(extra)
        if shorter[position : position + 1] != (dim,):
            extra.append(axis)
    fits = len(longer) - len(extra) == len(shorter) and all(longer[axis] == 1 for axis in extra)
    return extra if fits else None


def _infers(alias: Node) -> bool:
    return isinstance(alias.op, ops.Reshape) and -1 in alias.inputs[1].type.elements()


def _constant_sizes(before: Shape, after: Shape, *, may_infer: bool) -> list[int] | None:
    """`after`, with 0 for each symbol that stays on its axis, and -1 for one that does not."""
    sizes = []
    for axis, dim in enumerate(after):
        if isinstance(dim, int):
            sizes.append(dim)
        else:
            sizes.append(0 if before[axis : axis + 1] == (dim,) else -1)
    is_ambiguous = -1 in sizes and 0 in sizes and not may_infer
    return None if 0 in after or sizes.count(-1) > 1 or is_ambiguous else sizes


def transposition(value: Value) -> tuple[Value, tuple[int, ...]]:
    """The value that `value` is a transpose of, and the order; failing that, itself in its own order."""
    node = value.producer
    if node and isinstance(node.op, ops.Transpose) and node.inputs[0].type.dims is not None:
        return node.inputs[0], node.op.order
    return value, tuple(range(value.rank))


def transposed(x: Value, order: Sequence[int]) -> Value:
    """`x` transposed, as one with the transpose that gave it, if any did."""
    source, first = transposition(x)
    if source is x or x.producer is None:
        return builder.transpose(x, order)
    with standing_for(x.producer):
        return builder.transpose(source, [first[axis] for axis in order])


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    """The order that undoes `order`. More generally, the positions of `order` from least to greatest."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def moves_data(dims: Shape, order: Sequence[int]) -> bool:
    """Whether transposing changes the order of the elements, which moving axes of size 1 does not."""
    moved = [axis for axis in order if dims[axis] != 1]
    return moved != sorted(moved)
