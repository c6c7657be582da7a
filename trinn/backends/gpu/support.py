"""How a planner states which nodes its kernels take."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from trinn.backends.gpu.launches import Launch
from trinn.backends.gpu.limits import Limits
from trinn.backends.gpu.structs import MAX_RANK
from trinn.graph.ir import Node
from trinn.graph.ops import Op
from trinn.graph.types import Array, DType

Plan = TypeVar("Plan", bound=Callable[..., Iterator[Launch]])


def float32_only(op: Op, dtype: DType, limits: Limits) -> bool:
    return bool(dtype == np.float32)


def floats(op: Op, dtype: DType, limits: Limits) -> bool:
    return dtype in (np.float32, np.float16)


def any_dtype(op: Op, dtype: DType, limits: Limits) -> bool:
    return True


@dataclass(frozen=True)
class Support:
    """Decorates the function that plans the ops of one `kind`, as `plan(op, context)`.

    For an op that `takes_epilogue` the function also gets an `Epilogue`.
    """

    kind: type[Op]
    takes: Callable[[Any, DType, Limits], bool] = float32_only
    """Whether an operand or a result may have a dtype."""
    most_axes: Callable[[Any], int] = lambda op: MAX_RANK
    objection: Callable[[Any, Node, Limits], str | None] = lambda op, node, limits: None
    """Any other reason not to run a node."""
    gapped_inputs: int = 1
    """How many leading inputs may have gaps."""
    writes_gaps: bool = True
    has_large_scratch: bool = False
    """Whether its workspace may be larger than any of its tensors."""
    has_bias: bool = False
    """Whether input 2, if there is one, is a bias for the epilogue to add."""
    pack: Callable[[Any, Node], Mapping[int, Array]] | None = None
    """Rearranges constant inputs, by position. The function is then told whether any are `packed`."""

    def __call__(self, plan: Plan) -> Plan:
        PLANNERS[self.kind] = self, plan
        return plan


PLANNERS: dict[type[Op], tuple[Support, Callable[..., Iterator[Launch]]]] = {}
