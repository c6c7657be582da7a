"""A node, prepared for a device: it is planned for each shape, in work-groups that the driver allows."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from trinn.backends.gpu.context import PlanContext
from trinn.backends.gpu.driver import Driver
from trinn.backends.gpu.launches import ABSENT, NO_CHECK, OVERFLOW, Launch
from trinn.backends.gpu.planning import planner_for
from trinn.backends.gpu.programs import Programs
from trinn.backends.gpu.reports import Reports
from trinn.backends.gpu.templates import LaunchTemplate
from trinn.backends.gpu.tiles import Problem, Tiling
from trinn.backends.linking import RelocatableKernel, Template, slot_buffer
from trinn.backends.tensor import Buffer, Tensor
from trinn.graph.ir import Node
from trinn.graph.ops import Types

_LAYOUT = operator.attrgetter("type", "view_strides")


class DeviceResources(NamedTuple):
    """What the kernels of one open device share."""

    driver: Driver
    tunings: Mapping[Problem, Tiling]
    programs: Programs
    reports: Reports


class _Draft(NamedTuple):
    """The launches for slots without gaps, which are planned to learn the size of the workspace."""

    context: PlanContext
    launches: list[Launch]

    def suits(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
        drafted = *self.context.inputs, *self.context.outputs
        return list(map(_LAYOUT, drafted)) == list(map(_LAYOUT, (*inputs, *outputs)))


class GpuKernel(RelocatableKernel):
    def __init__(self, node: Node, resources: DeviceResources) -> None:
        planner = planner_for(node)
        self.packed = planner.packed
        self.reads_gaps, self.writes_gaps = planner.support.gapped_inputs > 0, planner.support.writes_gaps
        self.gapped_inputs = planner.support.gapped_inputs
        self._plan = planner.plan
        self._resources = resources
        self._overflow = OVERFLOW if node.is_narrowed else NO_CHECK
        self._buffers: list[Buffer | None] = [
            *map(slot_buffer, range(len(node.inputs) + len(node.outputs) + 1))
        ]
        for position in node.op.parameters:
            self._buffers[position] = None
        self._draft: _Draft | None = None

    def workspace(self, inputs: Types, outputs: Types) -> int:
        """Plan the launches, and keep them, since a template for the same types is usually asked for next."""
        context = self.dense_context(inputs, outputs)
        draft = _Draft(context, self.launches(context))
        if all(not tensor.is_constant or tensor.is_small for tensor in inputs):  # weights must not be kept
            self._draft = draft
        return context.scratch_bytes

    def template(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> Template:
        draft, self._draft = self._draft, None
        if draft is not None and draft.suits(inputs, outputs):
            return self.make_template(*draft)
        return super().template(inputs, outputs, workspace)

    def plan(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> LaunchTemplate:
        return self.make_template(self.context(inputs, outputs, workspace))

    def context(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor = ABSENT
    ) -> PlanContext:
        limits, tunings = self._resources.driver.limits, self._resources.tunings
        return PlanContext(
            limits, inputs, outputs[0], workspace, tunings, self._overflow, later_outputs=outputs[1:]
        )

    def dense_context(self, inputs: Types, outputs: Types) -> PlanContext:
        """Make a context of slots that have these types, and no gaps."""
        *tensors, workspace = map(Tensor, (*inputs, *outputs, ABSENT.type), self._buffers)
        return self.context(tensors[: len(inputs)], tensors[len(inputs) :], workspace)

    def launches(self, context: PlanContext) -> list[Launch]:
        """Plan the launches, as far as the device's limits tell. This takes scratch, and builds nothing."""
        return list(self._plan(context)) if any(output.size for output in context.outputs) else []

    def build(self, context: PlanContext, launches: list[Launch] | None = None) -> list[Launch]:
        """Build the launches' programs, and plan again if the driver then tells of a lower limit."""
        launches = launches or self.launches(context)
        while group_size := self._lower_limit(launches):
            smaller = context.with_smaller_groups(group_size)
            launches = self.launches(smaller)
            if smaller.scratch_bytes > context.scratch_bytes:
                # The workspace is sized already. Requests can share this one, since kernels run in order.
                own = Tensor(ABSENT.type, self._resources.driver.allocate(smaller.scratch_bytes))
                launches = self.launches(replace(smaller, workspace=own, scratch_bytes=0))
        return launches

    def is_allowed(self, context: PlanContext) -> bool:
        """Whether the driver lets the node run as it is first planned."""
        return self._lower_limit(self.launches(context)) is None

    def make_template(self, context: PlanContext, launches: list[Launch] | None = None) -> LaunchTemplate:
        driver, _, programs, reports = self._resources
        return LaunchTemplate(self.build(context, launches), driver, programs, reports)

    def _lower_limit(self, launches: Sequence[Launch]) -> int | None:
        """Find the limit of the first kernel that is not allowed the threads that it was written for."""
        for source, entry, _, _ in launches:
            if (allowed := self._resources.programs.most_threads(source, entry)) < source.threads:
                return allowed
        return None
