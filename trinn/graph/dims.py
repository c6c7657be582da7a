"""Sizes that are not known until a request arrives.

A shape rule computes with `Dim`s, so one rule serves both loading, where some sizes are symbols,
and binding, where all are integers. Equal symbols are equal sizes; unequal ones may be too.
"""

from __future__ import annotations

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from trinn.errors import ModelError

_serials = itertools.count()

_MOST_FACTORS, _LARGEST = 64, 1 << 62
"""A product or a broadcast beyond these becomes opaque, or its name could grow without end."""


@dataclass(frozen=True, slots=True)
class Symbol:
    """An unknown size: `scale` times a product of opaque factors.

    The factor of a broadcast is named after its sources, as "a|b". Broadcasting it against one of them again
    changes nothing, so the layers of a network that all meet one mask keep the same symbols.

    `nominal` is a guess, for estimating cost and memory at load. `label` is the model's name for it.
    `is_positive` says that no valid request makes it 0. `original` is a size from which this one differs only
    by being more than 1 where that is 0, so the two broadcast against each other only if they are equal.
    """

    scale: int
    factors: tuple[str, ...]
    nominal: int = field(compare=False)
    label: str | None = field(default=None, compare=False)
    is_positive: bool = field(default=False, compare=False)
    original: Symbol | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return self.label or "?"

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        if other == self:
            return self * 2
        return derived("+", self, other, guess=self.nominal + nominal(other))

    __radd__ = __add__

    def __sub__(self, other: int) -> Dim:
        return self + -other

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, Symbol):
            scale, factors = self.scale * other.scale, tuple(sorted(self.factors + other.factors))
        elif other in (0, 1):
            return self if other else 0
        else:
            scale, factors = self.scale * other, self.factors
        guess = min(self.nominal * nominal(other), _LARGEST)
        if len(factors) > _MOST_FACTORS or abs(scale) > _LARGEST:
            return derived("*", self, other, guess=guess)
        return Symbol(scale, factors, guess, is_positive=self.is_positive and is_positive(other))

    __rmul__ = __mul__

    def __floordiv__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        guess = self.nominal // max(nominal(other), 1)
        scale, factors = (other.scale, other.factors) if isinstance(other, Symbol) else (other, ())
        if scale and self.scale % scale == 0 and Counter(factors) <= Counter(self.factors):
            left = tuple(sorted((Counter(self.factors) - Counter(factors)).elements()))
            return Symbol(self.scale // scale, left, max(guess, 1)) if left else self.scale // scale
        return derived("/", self, other, guess=guess)

    def __rfloordiv__(self, other: int) -> Dim:
        return derived("/", other, self, guess=other // self.nominal)


Dim: TypeAlias = int | Symbol
Shape: TypeAlias = tuple[Dim, ...]


def unknown(nominal: int = 1, label: str | None = None) -> Symbol:
    """A size that is equal to no other."""
    return Symbol(1, (f"#{next(_serials)}",), max(nominal, 1), label)


def derived(operator: str, *operands: Dim, guess: int) -> Symbol:
    """Give the same symbol whenever the same operator meets the same operands."""
    keys = [(dim.scale, dim.factors) if isinstance(dim, Symbol) else dim for dim in operands]
    digest = hashlib.blake2b(f"{operator}{keys}".encode(), digest_size=12).hexdigest()
    return Symbol(1, (digest,), max(guess, 1))


def nominal(dim: Dim) -> int:
    return dim.nominal if isinstance(dim, Symbol) else dim


def is_positive(dim: Dim) -> bool:
    return dim.is_positive if isinstance(dim, Symbol) else dim > 0


def known_positive(dim: Dim) -> Dim:
    return replace(dim, is_positive=True) if isinstance(dim, Symbol) else dim


def factors_of(dim: Dim) -> set[str]:
    """Name what a symbol was multiplied and broadcast from. It is 0 exactly if one of those is."""
    return (
        {name for factor in dim.factors for name in factor.split("|")} if isinstance(dim, Symbol) else set()
    )


def _sources_of(dim: Symbol) -> set[str]:
    """Name the sizes that `dim` was broadcast from, or else `dim` itself."""
    is_plain = dim.scale == 1 and len(dim.factors) == 1
    return factors_of(dim if is_plain else derived("=", dim, guess=1))


def unless_zero(size: Symbol, otherwise: Dim) -> Symbol:
    """The size that is `otherwise` where `size` is 0."""
    original = size if isinstance(otherwise, int) and otherwise > 1 else None
    either = derived("or", size, otherwise, guess=size.nominal)
    return replace(either, is_positive=is_positive(otherwise), original=original)


def fills(shape: Shape, result: Shape) -> bool:
    """Whether an operand of `shape` is as large as the `result` of broadcasting it, in any valid request."""
    return len(shape) == len(result) and all(map(_stands_for, shape, result))


def _stands_for(dim: Dim, other: Dim) -> bool:
    return dim == other or (isinstance(dim, Symbol) and dim.original == other)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def differ(left: Dim, right: Dim) -> bool:
    """Whether two sizes are known to be different."""
    return left != right and isinstance(left, int) and isinstance(right, int)


def unify(left: Dim, right: Dim, what: str) -> Dim:
    """The better known of two sizes that must be equal."""
    if differ(left, right):
        raise ModelError(f"{what} must be equal, got {left} and {right}")
    return right if isinstance(right, int) else left


def broadcast(*shapes: Shape) -> Shape:
    """numpy's broadcasting rule."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape == result or not shape:
            continue
        pairs = list(itertools.zip_longest(reversed(result), reversed(shape), fillvalue=1))
        if any(differ(left, right) and 1 not in (left, right) for left, right in pairs):
            raise ModelError(f"shapes {' and '.join(map(show, shapes))} do not broadcast")
        result = tuple(_broadcast_dim(left, right) for left, right in reversed(pairs))
    return result


def _broadcast_dim(left: Dim, right: Dim) -> Dim:
    if _stands_for(right, left) or right == 1:
        return left
    if _stands_for(left, right) or left == 1 or isinstance(right, int):
        return right
    if isinstance(left, int):
        return left
    sources = _sources_of(left) | _sources_of(right)
    if known := [dim for dim in (left, right) if _sources_of(dim) == sources]:
        return known[0]
    both = Symbol(1, ("|".join(sorted(sources)),), min(left.nominal, right.nominal), left.label)
    return both if len(sources) <= _MOST_FACTORS else derived("=", both, guess=both.nominal)


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    result = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(result)) != len(result):
        raise ModelError(f"axes {list(result)} repeat")
    return result


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a contiguous tensor, in elements."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(strides[::-1])


def show(shape: Iterable[object]) -> str:
    return f"[{', '.join(map(str, shape))}]"
