"""What a planner is given: one node's tensors, the device's limits, and scratch memory to allocate from."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from trinn.backends.gpu.launches import NO_CHECK, Check
from trinn.backends.gpu.limits import Limits, ceil_div
from trinn.backends.gpu.tiles import Problem, Tiling, choose_tiling
from trinn.backends.tensor import Tensor
from trinn.errors import UnsupportedError
from trinn.graph.pages import ALIGNMENT
from trinn.graph.types import FLOAT32, DType, TensorType

MAX_INDEX = 2**31 - 2**16
"""Kernels count in 32 bits, and may look a tile or a work-group past the end."""


@dataclass(slots=True)
class PlanContext:
    """The tensors of one node at one set of sizes. Only their types may decide how much scratch is taken."""

    limits: Limits
    inputs: Sequence[Tensor]
    output: Tensor
    workspace: Tensor
    tunings: Mapping[Problem, Tiling]
    overflow: Check = NO_CHECK
    """The argument for kernels whose results may be too large for float16."""

    may_slice: bool = True
    """Whether products and reductions may be cut into slices, whose partial results take scratch."""

    later_outputs: Sequence[Tensor] = ()
    """The outputs after the first."""

    scratch_bytes: int = 0
    problems: list[Problem] = field(default_factory=list)
    """The products that have been planned with this context, for a tuner."""

    def check_sizes(self, updated: int | None) -> None:
        """Refuse tensors that 32 bits cannot span. Kernels find places in the `updated` input with 64."""
        for position, tensor in enumerate((*self.inputs, self.output)):
            if position == updated:
                continue
            if tensor.view_strides:
                check_index(math.prod(tensor.shape[:-1]) * tensor.pitch)
            else:  # the branch that a Merge does not take may have no sizes
                check_index(tensor.type.nominal_count)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.output, *self.later_outputs

    @property
    def types(self) -> list[TensorType]:
        return [tensor.type for tensor in self.inputs]

    def tiling(self, problem: Problem) -> Tiling:
        """Choose a product's tiling: the tuned one if there is one, or else the cost model's."""
        self.problems.append(problem)
        tiling = self.tunings.get(problem) or choose_tiling(self.limits, problem)
        return tiling if self.may_slice else tiling._replace(slices=1)

    def with_smaller_groups(self, group_size: int) -> PlanContext:
        """Make a context for planning again. The workspace is already sized, so it allows no slices."""
        limits = replace(self.limits, group_size=group_size)
        return replace(self, limits=limits, tunings={}, may_slice=False, scratch_bytes=0, problems=[])

    def scratch(self, *sizes: int, dtype: DType = FLOAT32) -> Tensor:
        """Allocate a tensor in the workspace."""
        check_index(math.prod(sizes))
        offset = self.workspace.offset + self.scratch_bytes
        tensor = Tensor(TensorType(dtype, sizes), self.workspace.buffer, offset)
        self.scratch_bytes += ceil_div(tensor.type.nbytes, ALIGNMENT) * ALIGNMENT
        return tensor


def check_index(count: int) -> None:
    if count > MAX_INDEX:
        raise UnsupportedError(f"OpenCL kernels count in 32 bits, which cannot span {count} elements")
