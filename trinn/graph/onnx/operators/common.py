"""What the operator families share."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from trinn.errors import ModelError
from trinn.graph import builder, control, ops
from trinn.graph.control import Enter, Turn
from trinn.graph.dims import normalize_axis, show
from trinn.graph.ir import Operand, Value, apply, as_value, constant, elementwise
from trinn.graph.types import FLOAT32, INT64

T = TypeVar("T")

Size: TypeAlias = int | Value
"""A number if it is known at load, or else an int64 scalar."""

LOWEST = -(2**63)
MOST_UNROLLED = 8


def size_of(x: Value, axis: int) -> Size:
    if x.type.dims is not None and isinstance(dim := x.shape[normalize_axis(axis, x.rank)], int):
        return dim
    return builder.gather(builder.shape_of(x), axis)


def sizes_of(x: Value) -> list[Size]:
    return [size_of(x, axis) for axis in range(x.rank)]


def scalar(x: Value) -> Value:
    """The one element of `x`, as an int64."""
    return builder.reshape(builder.cast(x, INT64), [])


def size_from(x: Value) -> Size:
    return x.type.array.astype(INT64).item() if x.is_constant and x.type.array.size == 1 else scalar(x)


def entries(vector: Value) -> list[Size]:
    """The elements of a vector of integers, whose length must be known."""
    return [
        known if isinstance(known, int) else builder.cast(builder.gather(vector, position), INT64)
        for position, known in enumerate(vector.type.elements())
    ]


def as_vector(sizes: Iterable[Size]) -> Value:
    parts = [
        builder.unsqueeze(size, [0]) if isinstance(size, Value) else constant([size], INT64) for size in sizes
    ]
    return builder.concat(parts, 0) if parts else constant([], INT64)


def total(sizes: Sequence[Size]) -> Size:
    """The product of `sizes`."""
    return functools.reduce(operator.mul, sizes) if sizes else 1


def quotient(size: Size, divisor: int) -> Size:
    return size // divisor if isinstance(size, int) else size / divisor


def reshaped(x: Value, *sizes: Size) -> Value:
    return builder.reshape(x, as_vector(sizes))


def merge_from(x: Value, axis: int) -> Value:
    """`x` with `axis` and all later axes made one."""
    sizes = sizes_of(x)
    return x if axis == x.rank - 1 else reshaped(x, *sizes[:axis], total(sizes[axis:]))


def shaped_like(x: Value, model: Value) -> Value:
    return x if x.shape == model.shape else builder.reshape(x, builder.shape_of(model))


def along(vector: Value, axis: int, rank: int) -> Value:
    """`vector`, shaped to broadcast along `axis` of a tensor of `rank`."""
    trailing = range(vector.rank, rank - axis)
    return builder.unsqueeze(vector, trailing) if trailing else vector


def positions(size: Size) -> Value:
    """0, 1, 2 and so on, up to `size`."""
    return apply(ops.Range(), *(as_value(bound, INT64) for bound in (0, size, 1)))


def around(x: Value, axis: Value) -> tuple[Value, Value]:
    """x as [before, `axis`, after], for an axis that only a request may tell, and a flag for each axis."""
    sizes, every = builder.shape_of(x), positions(x.rank)
    chosen = builder.gather(every, scalar(axis))
    groups = (
        elementwise("less", every, chosen),
        elementwise("equal", every, chosen),
        elementwise("less", chosen, every),
    )
    merged = (builder.reduce(elementwise("where", flags, sizes, 1), "prod", [0]) for flags in groups)
    return reshaped(x, *merged), groups[1]


def stacked(parts: Sequence[Value], axis: int) -> Value:
    return builder.concat([builder.unsqueeze(part, [axis]) for part in parts], axis)


def where_less(a: Operand, b: Operand, if_less: Operand, otherwise: Operand) -> Value:
    return elementwise("where", elementwise("less", a, b), if_less, otherwise)


def repeat(
    body: Callable[[Value, list[Value], Enter], Turn],
    first: Sequence[Value],
    count: Size,
    *,
    unroll: bool = True,
) -> list[Value]:
    """`control.loop` for exactly `count` turns. A few are laid end to end, which is far quicker to run.

    A body from a file is not to be unrolled: each copy of a seeded random operator would draw the same.
    """
    if unroll and isinstance(count, int) and 0 < count <= MOST_UNROLLED:
        carried, scanned = list(first), []
        for number in range(count):
            turn = body(constant(number, INT64), carried, lambda value: value)
            carried = list(turn.carried)
            scanned.append(turn.scanned)
        return [*carried, *(stacked(each, 0) for each in zip(*scanned, strict=True))]
    results = control.loop(body, first, limit=count)
    stacks = [
        x if x.type.dims is None else reshaped(x, count, *sizes_of(x)[1:]) for x in results[len(first) :]
    ]
    return results[: len(first)] + stacks


def per_axis(attribute: str, given: Sequence[int], count: int, default: int) -> Sequence[int]:
    if given and len(given) != count:
        raise ModelError(f"{attribute} must have {count} element(s), got {show(given)}")
    return given or [default] * count


def diagonals(x: Value) -> Value:
    """For each place in the matrices of `x`, how far it is above the main diagonal."""
    return positions(size_of(x, -1)) - along(positions(size_of(x, -2)), 0, 2)


def is_zero(x: Value) -> bool:
    return x.is_constant and not x.type.array.any()


def flip(x: Value, axis: int) -> Value:
    return builder.slice_(x, [-1], [LOWEST], [axis], [-1])


def filled(element: Operand, like: Value, *sizes: Size) -> Value:
    """A tensor of `sizes` that repeats `element`, with the dtype of `like`."""
    return builder.expand(as_value(element, like.dtype), as_vector(sizes))


def choice(attribute: str, given: Any, options: Mapping[Any, T]) -> T:
    if given not in options:
        raise ModelError(f"{attribute} must be one of {', '.join(map(str, options))}, got {given!r}")
    return options[given]


def in_floats(function: Callable[..., Value]) -> Callable[..., Value]:
    """Run a formula of several steps in float32 for float16, and in float64 for integers.

    Its steps would otherwise each round, or overflow, where the operator rounds once.
    """

    @functools.wraps(function)
    def widened(x: Value, *others: Value | None, **attributes: Any) -> Value:
        wide = np.promote_types(x.dtype, FLOAT32) if x.dtype.kind == "f" else np.dtype(np.float64)
        inputs = [
            builder.cast(value, wide) if value is not None and value.dtype.kind == "f" else value
            for value in others
        ]
        return builder.cast(function(builder.cast(x, wide), *inputs, **attributes), x.dtype)

    return widened
