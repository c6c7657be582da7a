"""The walk that lowers a subgraph's operators in order, and gives its tensors their values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TypeAlias

from trinn.errors import Error, ModelError, UnsupportedError
from trinn.graph import limits
from trinn.graph.builder import placeholder
from trinn.graph.contents import detached
from trinn.graph.control import may_be_skipped
from trinn.graph.deferral import deferring
from trinn.graph.ir import Source, Value, attributed_to
from trinn.graph.tflite.quantized import QuantizedCall, lower_quantized
from trinn.graph.tflite.records import Operator, Subgraph, Tensor
from trinn.graph.tflite.registry import Lowering, find_lowering
from trinn.graph.tflite.variables import State

_Refusals: TypeAlias = dict[tuple[str, str], list[Source]]
"""The unsupported operators, by their kind and the reason."""

_ON_RESOURCES = ("ASSIGN_VARIABLE", "READ_VARIABLE")

_ABSURD_SIZES = (ArithmeticError, ValueError)
"""What numpy or Python raises when a damaged file asks for an impossible size."""


def call(subgraph: Subgraph, arguments: Sequence[Value], state: State) -> list[Value]:
    """The outputs of a subgraph, which may update `state`."""
    if [value.dtype for value in arguments] != [tensor.dtype for tensor in subgraph.inputs]:
        raise ModelError(
            "the tensors that it passes to a subgraph differ in number or dtype from those taken"
        )
    limits.spend_nodes(1 + len(subgraph.operators))
    scope = Scope(dict(zip(subgraph.inputs, arguments, strict=True)), state)
    scope.lower_all(subgraph.operators)
    return [scope.value(tensor) for tensor in subgraph.outputs]


def placeholder_for(tensor: Tensor) -> Value:
    value = placeholder(tensor.name, tensor.dtype, tensor.signature)
    value.quantization = tensor.quantization
    return value


class Scope:
    """The value of each tensor, as far as the operators have been lowered."""

    def __init__(self, inputs: dict[Tensor, Value], state: State) -> None:
        self._state = state
        self._values = dict(inputs)
        self._unavailable: set[Tensor] = set()

    def value(self, tensor: Tensor) -> Value:
        if tensor in self._state:
            return self._state[tensor]
        if tensor not in self._values:
            if tensor.is_packed:
                return tensor.matrix.words
            # A stand-in lets the walk go on past an unsupported operator, to find the others.
            is_missing = tensor in self._unavailable
            self._define(
                tensor, placeholder_for(tensor) if is_missing else Value(detached(tensor.contents()))
            )
        return self._values[tensor]

    def lower_all(self, operators: Iterable[Operator]) -> None:
        refusals: _Refusals = defaultdict(list)
        for operator in operators:
            source = operator.source
            try:
                with attributed_to(source):
                    self._lower(operator)
            except UnsupportedError as error:
                refusals[operator.kind, str(error)].append(source)
                self._unavailable.update(operator.outputs)
            except (Error, *_ABSURD_SIZES) as error:
                if not refusals:
                    raise ModelError(f"{source}: {error}") from error
                self._unavailable.update(operator.outputs)  # a stand-in may be to blame
        if refusals:
            raise UnsupportedError(_describe(refusals))

    def _lower(self, operator: Operator) -> None:
        lowering = find_lowering(operator)
        inputs = [self.value(tensor) for tensor in operator.inputs if tensor]
        if operator.subgraphs or operator.kind in _ON_RESOURCES:  # these work on the state as it is now
            results = _results(operator, lowering, self._state, inputs)
        else:
            results = deferring(
                partial(_results, operator, lowering, {}),
                inputs,
                lambda: [tensor.dtype for tensor in _written(operator, lowering)],
                may_misfit=may_be_skipped(),
            )
        for tensor, result in zip(_written(operator, lowering), results, strict=True):
            self._define(tensor, result)

    def _define(self, tensor: Tensor, value: Value) -> None:
        value.name = value.name or tensor.name
        value.quantization = value.quantization or tensor.quantization
        if tensor in self._state:
            self._state[tensor] = value
        else:
            self._values[tensor] = value


def _results(operator: Operator, lowering: Lowering, state: State, given: Sequence[Value]) -> Sequence[Value]:
    """The values of the tensors that the operator writes, from those of the inputs that it does not omit."""
    rest = iter(given)
    inputs = [next(rest) if tensor else None for tensor in operator.inputs]
    if any(tensor and tensor.is_quantised for tensor in [*operator.inputs, *operator.outputs]):
        results = lower_quantized(QuantizedCall(operator, inputs, lowering, state))
    else:
        results = lowering(operator, inputs, state)
    written = _written(operator, lowering)
    if (count := len(results) - len(lowering.updates)) != len(operator.outputs):
        raise ModelError(f"it gives {count} output(s), but the file lists {len(operator.outputs)}")
    for tensor, value in zip(written, results, strict=True):
        if value.dtype != tensor.dtype:
            raise ModelError(f'it gives {value.dtype}, but "{tensor.name}" is declared as {tensor.dtype}')
    return results


def _written(operator: Operator, lowering: Lowering) -> list[Tensor]:
    return [*operator.outputs, *(_variable(operator, position) for position in lowering.updates)]


def _variable(operator: Operator, position: int) -> Tensor:
    tensor = operator.inputs[position]
    # A cache may also be a constant or another operator's result, which later operators then see updated.
    if tensor is None or not (tensor.is_variable or operator.kind == "ATTENTION"):
        raise ModelError(f"input {position} must be a variable tensor")
    return tensor


def _describe(refusals: _Refusals) -> str:
    lines = []
    for (_, reason), (first, *others) in refusals.items():
        lines.append(f"{first} and {len(others)} more: {reason}" if others else f"{first}: {reason}")
    if len(lines) > 1:
        lines.insert(0, f"{sum(map(len, refusals.values()))} operators cannot be imported:")
    return "\n  ".join(lines)
