"""A whole model: its stages, the bodies of its loops, and the plans for them all."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from trinn.compiler.plan import Plan
from trinn.compiler.routing import Routing
from trinn.graph import ops
from trinn.graph.ir import Node
from trinn.graph.types import Array, TensorType


@dataclass
class LoopSignature:
    """A loop's types: `carried` has those that the body takes, and `nothing` the stacks of no iteration."""

    name: str
    carried: list[TensorType]
    nothing: list[Array]

    @classmethod
    def of(cls, node: Node) -> LoopSignature:
        op = node.op
        assert isinstance(op, ops.Loop)
        return cls(
            str(node), [value.type for value in op.body.inputs[1 : 1 + op.carried]], op.nothing_scanned()
        )


@dataclass
class LoopPlan:
    signature: LoopSignature
    body: Program


@dataclass
class Program:
    routing: Routing
    steps: list[Plan | LoopPlan]

    def plans(self) -> Iterator[Plan]:
        for step in self.steps:
            yield from [step] if isinstance(step, Plan) else step.body.plans()
