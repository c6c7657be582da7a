"""Walks a model's operators in order, and builds the graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import trinn.graph.tflite.operators  # noqa: F401 (registers the lowerings)
from trinn.errors import Error, ModelError, UnsupportedError
from trinn.graph.builder import placeholder
from trinn.graph.ir import Graph, Source, Value, attributed_to, constant
from trinn.graph.tflite.reader import Operator, Subgraph, Tensor, read_main_subgraph
from trinn.graph.tflite.registry import find_lowering

_Refusals: TypeAlias = dict[tuple[str, str], list[Source]]
"""The unsupported operators, by their kind and the reason."""

_ABSURD_SIZES = (MemoryError, OverflowError, ValueError)
"""What numpy raises when a damaged file asks it to fold an impossible tensor."""


def import_tflite(model: bytes, *, name: str, outputs: Sequence[str] | None = None) -> Graph:
    """The graph of a TFLite file, with its variables starting from zeros on every run.

    `outputs` picks any tensors by name, and operators that they do not need are left out. `name` starts
    every error message. Call this inside `folding`, so that what is computed from constants is constant.
    """
    try:
        subgraph = read_main_subgraph(model)
        wanted = subgraph.outputs if outputs is None else _find_tensors(subgraph, outputs)
        if not wanted:
            raise ModelError("there are no outputs to compute")
        inputs = {tensor: _placeholder(tensor) for tensor in subgraph.inputs}
        scope = _Scope(inputs)
        scope.lower_all(_needed_operators(subgraph, wanted))
        results = {tensor.name: scope.value(tensor) for tensor in wanted}
    except Error as error:
        raise type(error)(f"{name}: {error}") from error.__cause__
    return Graph(inputs.values(), results, name=name)


def _find_tensors(subgraph: Subgraph, names: Sequence[str]) -> list[Tensor]:
    tensors = {tensor.name: tensor for tensor in subgraph.tensors}
    for name in names:
        if name not in tensors:
            known = ", ".join(f'"{tensor.name}"' for tensor in subgraph.outputs)
            raise ModelError(f'there is no tensor named "{name}"; the outputs are {known}')
    return [tensors[name] for name in names]


def _needed_operators(subgraph: Subgraph, wanted: Iterable[Tensor]) -> list[Operator]:
    needed, operators = set(wanted), []
    for operator in reversed(subgraph.operators):
        inputs = [tensor for tensor in operator.inputs if tensor is not None]
        variables = [tensor for tensor in inputs if tensor.is_variable]
        if needed.intersection(operator.outputs + variables):
            needed.update(inputs)
            operators.append(operator)
    return operators[::-1]


def _placeholder(tensor: Tensor) -> Value:
    return placeholder(tensor.name, tensor.dtype, tensor.signature)


class _Scope:
    """The value of each tensor, as far as the operators have been lowered."""

    def __init__(self, inputs: dict[Tensor, Value]) -> None:
        self._values = dict(inputs)
        self._unavailable: set[Tensor] = set()

    def value(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            # A stand-in lets the walk go on past an unsupported operator, to find the others.
            value = _placeholder(tensor) if tensor in self._unavailable else constant(tensor.contents())
            self._define(tensor, value)
        return self._values[tensor]

    def lower_all(self, operators: Iterable[Operator]) -> None:
        refusals: _Refusals = defaultdict(list)
        for operator in operators:
            source = Source(operator.kind, operator.outputs[0].name if operator.outputs else "")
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
        if not operator.outputs:
            raise ModelError("it has no outputs")
        if any(tensor and tensor.is_quantised for tensor in [*operator.inputs, *operator.outputs]):
            raise UnsupportedError("quantised tensors are not supported")
        inputs = [self.value(tensor) if tensor else None for tensor in operator.inputs]
        results = lowering(operator, inputs)
        variables = [_variable(operator, position) for position in lowering.updates]
        if (count := len(results) - len(variables)) != len(operator.outputs):
            raise ModelError(f"it gives {count} output(s), but the file lists {len(operator.outputs)}")
        for tensor, result in zip(operator.outputs + variables, results, strict=True):
            self._define(tensor, result)

    def _define(self, tensor: Tensor, value: Value) -> None:
        if value.dtype != tensor.dtype:
            raise ModelError(f'it gives {value.dtype}, but "{tensor.name}" is declared as {tensor.dtype}')
        value.name = value.name or tensor.name
        self._values[tensor] = value


def _variable(operator: Operator, position: int) -> Tensor:
    tensor = operator.inputs[position]
    if tensor is None or not tensor.is_variable:
        raise ModelError(f"input {position} must be a variable tensor")
    return tensor


def _describe(refusals: _Refusals) -> str:
    lines = []
    for (_, reason), (first, *others) in refusals.items():
        lines.append(f"{first} and {len(others)} more: {reason}" if others else f"{first}: {reason}")
    if len(lines) > 1:
        lines.insert(0, f"{sum(map(len, refusals.values()))} operators cannot be imported:")
    return "\n  ".join(lines)
