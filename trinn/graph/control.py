"""Branches and loops, whose insides are given as functions that add nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

import numpy as np

from trinn.errors import ModelError
from trinn.graph import ops
from trinn.graph.dims import Shape, nominal, unknown
from trinn.graph.ir import Graph, Operand, Value, apply, apply_all, as_value, confined, enclosing_branch
from trinn.graph.ops.base import require_one_element
from trinn.graph.types import BOOL, INT64, TensorType

Enter: TypeAlias = Callable[[Value], Value]
"""Gives what stands for an outer value inside a branch or a loop. All that is read there goes through it."""

Arm: TypeAlias = Callable[[Enter], Sequence[Value]]

_NO_LIMIT = np.iinfo(np.int64).max

_may_be_skipped = ContextVar("may_be_skipped", default=False)


def may_be_skipped() -> bool:
    """Whether the nodes being added are in a branch, or in a loop that may take no iteration."""
    return _may_be_skipped.get()


def unchanged(value: Value) -> Value:
    """The `Enter` of code that is laid in line, and so enters nothing."""
    return value


def holds(condition: Value) -> bool:
    """Whether a constant condition is true."""
    require_one_element(condition.type, "a condition")
    return bool(condition.type.array.item())


def branch(condition: Value, if_true: Arm, if_false: Arm) -> list[Value]:
    """The results of one arm, and only that one runs."""
    if condition.is_constant:
        arm = if_true if holds(condition) else if_false
        return list(arm(unchanged))
    firsts, seconds = _build_arm(if_true, condition, True), _build_arm(if_false, condition, False)
    if len(firsts) != len(seconds):
        raise ModelError(f"one branch has {len(firsts)} output(s), and the other {len(seconds)}")
    return [
        first if first is second else apply(ops.Merge(), condition, first, second)
        for first, second in zip(firsts, seconds, strict=True)
    ]


def _build_arm(arm: Arm, condition: Value, when: bool) -> Sequence[Value]:
    with _guarded_by((condition, when), is_skippable=True):
        return arm(functools.cache(functools.partial(_switch, condition, when)))


@contextmanager
def _guarded_by(guard: tuple[Value, bool] | None, *, is_skippable: bool) -> Iterator[None]:
    guarded, skippable = enclosing_branch.set(guard), _may_be_skipped.set(is_skippable or may_be_skipped())
    try:
        yield
    finally:
        enclosing_branch.reset(guarded)
        _may_be_skipped.reset(skippable)


def _switch(condition: Value, when: bool, x: Value) -> Value:
    return x if x.is_constant else apply(ops.Switch(when), x, condition)


class Iteration(NamedTuple):
    """What one iteration of a loop gives. `condition` says whether there is another."""

    carried: Sequence[Value]
    scanned: Sequence[Value] = ()
    condition: Operand = True


def loop(
    body: Callable[[Value, list[Value], Enter], Iteration],
    first: Sequence[Value],
    *,
    limit: Operand = _NO_LIMIT,
    condition: Operand = True,
) -> list[Value]:
    """The last carried values, and then the stack of each scanned value.

    `body` is given the iteration's number and the carried values. It may be called more than once.
    """
    number = Value(TensorType(INT64, ()), name="iteration")
    shared: dict[Value, Value] = {}
    limit, condition = as_value(limit, INT64), as_value(condition, BOOL)
    must_run = all(bound.is_constant and (bound.type.array > 0).all() for bound in (limit, condition))

    def enter(outer: Value) -> Value:
        if not outer.is_constant and outer not in shared:
            shared[outer] = Value(TensorType(outer.dtype, outer.type.dims), name=f"shared {len(shared)}")
        return shared.get(outer, outer)

    def step(carried: list[Value]) -> list[Value]:
        with _guarded_by(None, is_skippable=not must_run):
            iteration = body(number, carried, enter)
        return [*iteration.carried, *iteration.scanned, as_value(iteration.condition, BOOL)]

    names = [f"carried {position}" for position in range(len(first))]
    carried, (*results, again) = feed_back(step, first, names)
    outputs = {"condition": again} | {f"result {position}": value for position, value in enumerate(results)}
    op = ops.Loop(Graph([number, *carried, *shared.values()], outputs, name="loop"), len(first))
    if limit.is_constant:  # a loop on constants alone must stay in its branch too
        limit = confined(limit)
    return list(apply_all(op, limit, condition, *first, *shared))


def feed_back(
    step: Callable[[list[Value]], list[Value]], first: Sequence[Value], names: Sequence[str]
) -> tuple[list[Value], list[Value]]:
    """Placeholders for some state, and the results of `step` on them, which start with the next state.

    The placeholders keep each size of `first` that no step changes. Finding those may take several calls.
    """
    shapes = [_common(value.type.dims, value.type.dims) for value in first]
    while True:
        state = [
            Value(TensorType(value.dtype, shape), name=name)
            for value, shape, name in zip(first, shapes, names, strict=True)
        ]
        results = step(state)
        looser = [_common(shape, result.type.dims) for shape, result in zip(shapes, results, strict=False)]
        if list(map(_known, looser)) == list(map(_known, shapes)):
            return state, results
        shapes = looser


def _common(left: Shape | None, right: Shape | None) -> Shape | None:
    if left is None or right is None or len(left) != len(right):
        return None
    pairs = zip(left, right, strict=True)
    return tuple(a if isinstance(a, int) and a == b else unknown(nominal(a)) for a, b in pairs)


def _known(shape: Shape | None) -> list[int | None] | None:
    return None if shape is None else [dim if isinstance(dim, int) else None for dim in shape]
