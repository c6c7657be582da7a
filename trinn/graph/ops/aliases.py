"""Ops that give the same bytes another shape. They cost nothing, and no backend sees them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from trinn.errors import ModelError
from trinn.graph.dims import Dim, Shape, differ, normalize_axes, product, show, unknown
from trinn.graph.ops.base import Op, Types, object_array
from trinn.graph.types import Array, NotYetKnown


@dataclass(frozen=True)
class Alias(Op):
    """The output is input 0, in the shape that the rule gives."""

    parameters: ClassVar[tuple[int, ...]] = (1,)

    def symbols(self, inputs: Types) -> Array | None:
        return object_array(inputs[0])


@dataclass(frozen=True)
class Reshape(Alias):
    """Inputs: x, shape. One size may be -1; where `zero_copies`, a 0 keeps the size of that axis of x."""

    zero_copies: bool = False

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        x, wanted = inputs[0], inputs[1].elements()
        if wanted.count(-1) > 1 or any(isinstance(dim, int) and dim < -1 for dim in wanted):
            raise ModelError(f"{show(wanted)} is not a valid shape")
        dims: list[Dim] = []
        for axis, dim in enumerate(wanted):
            if dim == 0 and self.zero_copies and x.dims is not None:
                if axis >= x.rank:
                    raise ModelError(f"cannot reshape {show(x.shape)} to {show(wanted)}")
                dims.append(x.shape[axis])
            else:
                dims.append(unknown() if dim is None or (dim == 0 and self.zero_copies) else dim)
        if -1 in dims:
            rest = [dim for dim in dims if dim != -1]
            dims[dims.index(-1)] = unknown() if x.dims is None else _remaining(x.shape, rest)
        if x.dims is not None and differ(product(x.shape), product(dims)):
            raise ModelError(f"cannot reshape {show(x.shape)} to {show(wanted)}")
        return (tuple(dims),)


def _remaining(shape: Shape, rest: list[Dim]) -> Dim:
    """The size that -1 stands for. Empty axes cancel each other, as equal sizes do."""
    if 0 in rest:
        shape, rest = tuple(dim for dim in shape if dim != 0), [dim for dim in rest if dim != 0]
    return product(shape) // product(rest)


@dataclass(frozen=True)
class Squeeze(Alias):
    """Inputs: x, axes. Removes those axes, or with no axes given every axis of size 1."""

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        x, axes = inputs
        if axes.value is None and axes.elements():
            return (tuple(unknown() for _ in range(x.rank - len(axes.elements()))),)
        if not axes.elements():
            if not x.is_static:
                raise NotYetKnown("any unknown size may be 1")
            return (tuple(dim for dim in x.shape if dim != 1),)
        removed = normalize_axes(axes.integers(), x.rank)
        if any(differ(x.shape[axis], 1) for axis in removed):
            raise ModelError(f"cannot squeeze axes {list(removed)} of {show(x.shape)}")
        return (tuple(dim for axis, dim in enumerate(x.shape) if axis not in removed),)


@dataclass(frozen=True)
class Unsqueeze(Alias):
    """Inputs: x, axes. Those axes of the output are new, and of size 1."""

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        x, axes = inputs
        rank = x.rank + len(axes.elements())
        if axes.value is None:
            return (tuple(unknown() for _ in range(rank)),)
        added, old = normalize_axes(axes.integers(), rank), iter(x.shape)
        return (tuple(1 if axis in added else next(old) for axis in range(rank)),)


@dataclass(frozen=True)
class Switch(Alias):
    """Inputs: x, condition. Lets x into a branch, which runs only when the condition equals `when`.

    Otherwise the output is absent, and so is the output of every op that it reaches, up to a `Merge`.
    """

    when: bool

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        x, condition = inputs
        if condition.is_static and math.prod(condition.sizes) != 1:
            raise ModelError(f"a condition must have one element, got {condition}")
        # Fresh symbols keep the branch's shape arithmetic inside the branch.
        return (tuple(dim if isinstance(dim, int) else unknown(dim.nominal, dim.label) for dim in x.shape),)

    def symbols(self, inputs: Types) -> Array | None:
        return None

    def is_open(self, inputs: Types) -> bool:
        return bool(inputs[1].array.item()) == self.when
