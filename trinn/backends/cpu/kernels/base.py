"""What every kernel of this backend has."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar, cast, get_args

from trinn.backends.cpu.native import Call
from trinn.backends.cpu.tasks import CallTemplate
from trinn.backends.linking import RelocatableKernel
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ir import Node
from trinn.graph.types import FLOAT32

Op = TypeVar("Op", bound=ops.Op)


def anchor(node: Node) -> ops.Op:
    """A node's op, without its epilogue."""
    return node.op.anchor if isinstance(node.op, ops.Fused) else node.op


class CpuKernel(RelocatableKernel, Generic[Op]):
    """A kernel for nodes whose op, or anchor, is an `Op`. Subclassing `CpuKernel[SomeOp]` registers it."""

    kind: ClassVar[type[ops.Op]]
    is_special: ClassVar[bool] = False
    """Whether it is quicker for some nodes of its op, and so is asked before the general kernel."""

    def __init_subclass__(cls) -> None:
        (cls.kind,) = get_args(cls.__orig_bases__[0])  # type: ignore[attr-defined]
        KERNELS.append(cls)

    def __init__(self, node: Node, threads: int) -> None:
        self.op = cast("Op", anchor(node))
        self.threads = threads
        self._prepare(node)

    @staticmethod
    def refusal(op: Op, node: Node) -> str | None:
        """The reason why this kernel cannot run `node`, or None if it can."""
        return "the kernel takes no epilogue" if isinstance(node.op, ops.Fused) else unless_float32(node)

    @abstractmethod
    def _prepare(self, node: Node) -> None:
        """Compile, and pack constants, so that planning is quick."""

    @abstractmethod
    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        """The calls that compute `outputs`. The tensors are slots, whose addresses go only into pointers."""

    def plan(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> CallTemplate:
        return CallTemplate(self.calls(inputs, outputs, workspace))


KERNELS: list[type[CpuKernel[Any]]] = []


def unless_float32(node: Node) -> str | None:
    for value in (*node.operands, *node.outputs):
        if value.dtype != FLOAT32:
            return f"there is no {value.dtype} kernel"
    return None
