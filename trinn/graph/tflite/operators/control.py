"""Operators that run other subgraphs, and those that read and write resource variables."""

from __future__ import annotations

import functools

import numpy as np

from trinn.errors import ModelError
from trinn.graph import control
from trinn.graph.control import unchanged
from trinn.graph.ir import Value, constant
from trinn.graph.tflite.records import Operator, Subgraph
from trinn.graph.tflite.registry import lowers
from trinn.graph.tflite.scope import call
from trinn.graph.tflite.variables import State, changing_variables, resource_name


@lowers("IF")
def if_(
    condition: Value, *arguments: Value, then_subgraph: Subgraph, else_subgraph: Subgraph, state: State
) -> list[Value]:
    changing = changing_variables(state, then_subgraph.operators + else_subgraph.operators)

    def arm(subgraph: Subgraph, enter: control.Enter) -> list[Value]:
        inner = {variable: enter(value) for variable, value in state.items()}
        results = call(subgraph, list(map(enter, arguments)), inner)
        return [*(inner[variable] for variable in changing), *results]

    arms = (functools.partial(arm, subgraph) for subgraph in (then_subgraph, else_subgraph))
    results = control.branch(condition, *arms)
    state.update(zip(changing, results, strict=False))
    return results[len(changing) :]


@lowers("WHILE")
def while_(*first: Value, cond_subgraph: Subgraph, body_subgraph: Subgraph, state: State) -> list[Value]:
    """Weights and handles go round the loop untouched. They are not carried, so that they stay constants."""
    if not len(first) == len(body_subgraph.inputs) == len(body_subgraph.outputs):
        raise ModelError(f"the body must take and give {len(first)} tensor(s)")
    pairs = zip(body_subgraph.inputs, body_subgraph.outputs, strict=True)
    moving = [position for position, (taken, given) in enumerate(pairs) if taken is not given]
    changing = changing_variables(state, cond_subgraph.operators + body_subgraph.operators)

    def pack(values: list[Value], variables: State) -> list[Value]:
        return [*(values[position] for position in moving), *(variables[variable] for variable in changing)]

    def unpack(carried: list[Value], enter: control.Enter) -> tuple[list[Value], State]:
        moved = dict(zip(moving, carried, strict=False))
        changed = dict(zip(changing, carried[len(moving) :], strict=True))
        return (
            [moved.get(position) or enter(value) for position, value in enumerate(first)],
            {variable: changed.get(variable) or enter(value) for variable, value in state.items()},
        )

    def iteration(_: Value, carried: list[Value], enter: control.Enter) -> control.Iteration:
        values, variables = unpack(carried, enter)
        values = call(body_subgraph, values, variables)
        again = _condition(cond_subgraph, values, variables)
        return control.Iteration(pack(values, variables), condition=again)

    condition = _condition(cond_subgraph, list(first), state)
    last = control.loop(iteration, pack(list(first), state), condition=condition)
    results, variables = unpack(last, unchanged)
    state.update(variables)
    return results


def _condition(subgraph: Subgraph, values: list[Value], state: State) -> Value:
    if len(subgraph.outputs) != 1:
        raise ModelError(f"the condition must give one tensor, got {len(subgraph.outputs)}")
    return call(subgraph, values, state)[0]


@lowers("STABLEHLO_COMPOSITE")
def composite(*arguments: Value, decomposition_subgraph: Subgraph, state: State) -> list[Value]:
    return call(decomposition_subgraph, arguments, state)


@lowers("CALL_ONCE")
def call_once(*, init_subgraph: Subgraph) -> list[Value]:
    """The importer has run it already, for the variables' initial values."""
    return []


@lowers("VAR_HANDLE")
def var_handle(*, container: bytes = b"", shared_name: bytes = b"", operator: Operator) -> Value:
    """A handle is a constant that spells the variable's name, so it passes into subgraphs like any other."""
    return constant(np.frombuffer(resource_name(operator).encode(), np.uint8))


@lowers("READ_VARIABLE")
def read_variable(handle: Value, *, state: State) -> Value:
    if (name := _name(handle)) not in state:
        raise ModelError(f'the variable "{name}" has no initial value')
    return state[name]


@lowers("ASSIGN_VARIABLE")
def assign_variable(handle: Value, value: Value, *, state: State) -> list[Value]:
    name = _name(handle)
    if name in state and state[name].dtype != value.dtype:
        raise ModelError(f'the variable "{name}" is {state[name].dtype}, got {value.dtype}')
    state[name] = value
    return []


def _name(handle: Value) -> str:
    return handle.type.array.tobytes().decode(errors="replace")
