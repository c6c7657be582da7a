"""Random numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from trinn.errors import ModelError
from trinn.graph.dims import Shape, differ, product, show, unknown
from trinn.graph.ops.base import Op, Types, same_dtype
from trinn.graph.types import DType

Distribution: TypeAlias = Literal["uniform", "normal"]


@dataclass(frozen=True)
class Random(Op):
    """Inputs: shape, and two scalars: the bounds of [low, high), or the mean and the standard deviation.

    Every run draws afresh. Each node has a generator of its own, so no two are ever taken for the same.
    """

    parameters = (0,)
    is_pure = False
    distribution: Distribution
    generator: np.random.Generator

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        return (same_dtype(inputs[1:], "f"),)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        wanted = inputs[0].elements()
        if any(isinstance(dim, int) and dim < 0 for dim in wanted):
            raise ModelError(f"{show(wanted)} is not a valid shape")
        if any(differ(product(scalar.shape), 1) for scalar in inputs[1:]):
            raise ModelError("a distribution's parameters must each have one element")
        return (tuple(unknown() if dim is None else dim for dim in wanted),)
