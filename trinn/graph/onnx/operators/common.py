"""What the operator families share: checks of attributes, short loops, and wider arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from trinn.errors import ModelError
from trinn.graph import builder, control
from trinn.graph.composites import stacked
from trinn.graph.control import Enter, Iteration, unchanged
from trinn.graph.dims import show
from trinn.graph.ir import Value, constant, elementwise
from trinn.graph.narrow import kind_of, wide_dtype
from trinn.graph.sizes import Size, along, positions, reshaped, scalar, size_of, sizes_of
from trinn.graph.types import INT64
from trinn.graph.widening import narrowed

T = TypeVar("T")


_MOST_UNROLLED = 8


def grouped_around(x: Value, axis: Value) -> tuple[Value, Value]:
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


def repeat(
    body: Callable[[Value, list[Value], Enter], Iteration],
    first: Sequence[Value],
    count: Size,
    *,
    unroll: bool = True,
) -> list[Value]:
    """`control.loop` for exactly `count` iterations. A few are laid end to end, which is far quicker to run.

    A body from a file is not to be unrolled: each copy of a seeded random operator would draw the same.
    """
    if unroll and isinstance(count, int) and 0 < count <= _MOST_UNROLLED:
        carried, scanned = list(first), []
        for number in range(count):
            iteration = body(constant(number, INT64), carried, unchanged)
            carried = list(iteration.carried)
            scanned.append(iteration.scanned)
        return [*carried, *(stacked(each, 0) for each in zip(*scanned, strict=True))]
    results = control.loop(body, first, limit=count)
    last, stacks = results[: len(first)], results[len(first) :]
    # The loop cannot tell how long its stacks are, so a reshape says it.
    return last + [x if x.type.dims is None else reshaped(x, count, *sizes_of(x)[1:]) for x in stacks]


def per_axis(attribute: str, given: Sequence[int], count: int, default: int) -> Sequence[int]:
    if given and len(given) != count:
        raise ModelError(f"{attribute} must have {count} element(s), got {show(given)}")
    return given or [default] * count


def steps_of(
    strides: Sequence[int], dilations: Sequence[int], rank: int
) -> tuple[Sequence[int], Sequence[int]]:
    """A window's strides and dilations, which are 1 where they are left out."""
    return per_axis("strides", strides, rank, 1), per_axis("dilations", dilations, rank, 1)


def diagonals(x: Value) -> Value:
    """For each place in the matrices of `x`, how far it is above the main diagonal."""
    return positions(size_of(x, -1)) - along(positions(size_of(x, -2)), 0, 2)


def is_zero(x: Value) -> bool:
    return x.is_constant and not x.type.array.any()


def choice(attribute: str, given: Any, options: Mapping[Any, T]) -> T:
    if given not in options:
        raise ModelError(f"{attribute} must be one of {', '.join(map(str, options))}, got {given!r}")
    return options[given]


def in_floats(function: Callable[..., Value]) -> Callable[..., Value]:
    """Run a formula of several steps in float32 for narrower floats, and in float64 for integers.

    Its steps would otherwise each round, or overflow, where the operator rounds once.
    """

    @functools.wraps(function)
    def wrapper(x: Value, *others: Value | None, **attributes: Any) -> Value:
        wide = wide_dtype(x.dtype) if kind_of(x.dtype) == "f" else np.dtype(np.float64)
        inputs = [
            builder.cast(value, wide) if value is not None and kind_of(value.dtype) == "f" else value
            for value in others
        ]
        return narrowed(function(builder.cast(x, wide), *inputs, **attributes), x.dtype)

    return wrapper
