"""The state of a model: its variable tensors, and the resource variables that handles name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from trinn.graph import limits
from trinn.graph.ir import Value
from trinn.graph.tflite.records import Operator, Subgraph, Tensor

Variable: TypeAlias = Tensor | str
"""A variable tensor, or the name of a resource variable."""

State: TypeAlias = dict[Variable, Value]

_ANY_RESOURCE = ""


def needed_operators(subgraph: Subgraph, wanted: Iterable[Tensor]) -> list[Operator]:
    """Those that `wanted` depends on, in this run or, through a variable, in a later one."""
    touched = {operator: _touched(operator) for operator in subgraph.operators}
    writers: defaultdict[Variable, list[Operator]] = defaultdict(list)
    for operator in subgraph.operators:
        for written in [*operator.outputs, *touched[operator]]:
            writers[written].append(operator)
    needed: set[Operator] = set()
    stack: list[Variable] = list(wanted)
    while stack:
        for operator in writers.pop(stack.pop(), []):
            if operator not in needed:
                needed.add(operator)
                stack += [*filter(None, operator.inputs), *touched[operator]]
    return [operator for operator in subgraph.operators if operator in needed]


def _touched(operator: Operator) -> list[Variable]:
    """Only the lowering follows handles, so here all the resource variables count as one."""
    uses_resource = any(inner.kind in ("READ_VARIABLE", "ASSIGN_VARIABLE") for inner in walk([operator]))
    return [*variable_tensors([operator]), *([_ANY_RESOURCE] if uses_resource else [])]


def walk(operators: Iterable[Operator], depth: int = 0) -> Iterator[Operator]:
    """The operators, and all those that they may run on every request."""
    limits.check_nesting(depth)
    for operator in operators:
        yield operator
        if operator.kind != "CALL_ONCE":
            for subgraph in operator.subgraphs:
                limits.spend_nodes(1 + len(subgraph.operators) // 4)
                yield from walk(subgraph.operators, depth + 1)


def variable_tensors(operators: Iterable[Operator]) -> list[Tensor]:
    inputs = (tensor for operator in walk(operators) for tensor in operator.inputs)
    return list(dict.fromkeys(tensor for tensor in inputs if tensor and tensor.is_variable))


def changing_variables(state: State, operators: Sequence[Operator]) -> list[Variable]:
    """Those that `operators` may write. A handle that was passed in may be that of any resource variable."""
    inner = list(walk(operators))
    names = {tensor: resource_name(op) for op in inner if op.kind == "VAR_HANDLE" for tensor in op.outputs}
    handles = [tensor for op in inner if op.kind == "ASSIGN_VARIABLE" for tensor in op.inputs[:1] if tensor]
    written = {*variable_tensors(operators), *(names.get(handle, _ANY_RESOURCE) for handle in handles)}
    return [
        variable
        for variable in state
        if variable in written or (isinstance(variable, str) and _ANY_RESOURCE in written)
    ]


def resource_name(operator: Operator) -> str:
    """The name of the variable that a VAR_HANDLE refers to."""
    parts = [operator.options[key].value for key in ("container", "shared_name") if key in operator.options]
    return "/".join(part.decode(errors="replace") for part in parts if part) or "variable"
