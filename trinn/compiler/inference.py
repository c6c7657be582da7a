"""Applies a plan's shape rules to the types of requests."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from trinn.backends.reference import evaluate
from trinn.backends.tensor import Tensor
from trinn.compiler.costs import estimate
from trinn.compiler.layout import ShapeRule
from trinn.errors import Error, InputError, KernelError
from trinn.graph import ops
from trinn.graph.dims import Shape
from trinn.graph.limits import check_shape
from trinn.graph.types import Array, DType, StaticType, TensorType

_BYTE = np.dtype(np.uint8)
_NO_WORKSPACE = StaticType(_BYTE, (0,))


class Shaped(Protocol):
    """An input as a binding sees it. One whose contents are decisive is an array."""

    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(slots=True, eq=False)
class Outcome:
    """What follows from a rule's input types."""

    results: tuple[TensorType, ...]
    """The types of the outputs, and then of the workspace."""

    has_work: bool = False
    seconds: float = 0.0
    templates: dict[Hashable, Callable[[Sequence[Tensor]], Any]] = field(default_factory=dict)
    """The template of the first relocatable kernel that is bound, by the strides of its tensors."""


class _Types(dict[tuple[DType, Shape], TensorType]):
    """Types without contents. Each is checked against the limits, and made, only once."""

    def __missing__(self, key: tuple[DType, Shape]) -> TensorType:
        check_shape(key[1])
        return self.setdefault(key, StaticType(*key))


class Inference:
    """An inference applies shape rules. Equal types are one object, and so are like rules' outcomes.

    Those in `absent` stand for the values of a branch that is not taken. They pass for empty tensors
    wherever a kernel is handed one.
    """

    def __init__(self) -> None:
        self.absent: set[TensorType] = set()
        self._distinct: dict[Hashable, TensorType] = {}
        self._types = _Types()
        self._outcomes: dict[Hashable, Outcome] = {}
        self._postponed: dict[TensorType, tuple[ops.Op, ops.Types]] = {}

    def given(self, dtype: DType, array: Shaped | None, is_decisive: bool) -> TensorType:
        """The type of an input."""
        if array is None:
            return self._absent(dtype)
        if is_decisive:
            return self._type_of(np.array(array, dtype))
        try:
            return self._types[dtype, array.shape]
        except Error as error:
            raise InputError(f"an input is too large: {error}") from None

    def apply(self, rule: ShapeRule, types: ops.Types) -> Outcome:
        """Apply a rule to a layout's types, or raise `InputError` if they break it."""
        key = rule.kind, *map(types.__getitem__, rule.varying)
        return self._outcomes.get(key) or self._outcomes.setdefault(
            key, self._work_out(rule, list(map(types.__getitem__, rule.inputs)))
        )

    def contents(self, tensor: TensorType) -> Array:
        """The contents of a value that the host works out."""
        return _evaluate(*self._postponed[tensor])[0] if tensor in self._postponed else tensor.array

    def _work_out(self, rule: ShapeRule, inputs: ops.Types) -> Outcome:
        try:
            outputs = self._outputs(rule, inputs)
            if rule.instruction is None or not any(tensor.nbytes for tensor in outputs):
                return Outcome((*outputs, _NO_WORKSPACE))
            nbytes = rule.instruction.kernel.workspace(inputs, outputs)
        except KernelError as error:
            raise KernelError(f"{rule.node}: {error}") from None
        except Error as error:
            raise InputError(f"{rule.node}: {error}") from None
        seconds = estimate(rule.node.op, inputs, outputs, rule.instruction.backend.config)
        return Outcome((*outputs, StaticType(_BYTE, (nbytes,)) if nbytes else _NO_WORKSPACE), True, seconds)

    def _outputs(self, rule: ShapeRule, inputs: ops.Types) -> tuple[TensorType, ...]:
        op = rule.node.op
        shapes = None if self.absent and self._lacks_input(op, inputs) else op.shapes(inputs)
        if shapes is None or (isinstance(op, ops.Switch) and not op.is_open(inputs)):
            return tuple(map(self._absent, rule.dtypes))
        outputs = tuple(map(self._types.__getitem__, zip(rule.dtypes, shapes, strict=True)))
        if not rule.evaluated:
            return outputs
        if isinstance(op, ops.Range) and not outputs[0].is_small:  # a binding is kept, so must stay small
            postponed = StaticType(outputs[0].dtype, outputs[0].dims)
            self._postponed[postponed] = op, inputs
            return (postponed,)
        return tuple(map(self._type_of, _evaluate(op, inputs)))

    def _lacks_input(self, op: ops.Op, inputs: ops.Types) -> bool:
        if isinstance(op, ops.Merge) and inputs[0] not in self.absent:
            return inputs[op.chosen(inputs)] in self.absent
        return not self.absent.isdisjoint(inputs)

    def _type_of(self, array: Array) -> TensorType:
        return self._distinct.setdefault((array.dtype, array.shape, array.tobytes()), TensorType.of(array))

    def _absent(self, dtype: DType) -> TensorType:
        tensor = self._distinct.setdefault(dtype, TensorType.of(np.empty(0, dtype)))
        self.absent.add(tensor)
        return tensor


def _evaluate(op: ops.Op, inputs: ops.Types) -> list[Array]:
    if isinstance(op, ops.Measure):
        return [np.array(op.symbols(inputs), np.int64)]
    return evaluate(op, [tensor.array for tensor in inputs])
