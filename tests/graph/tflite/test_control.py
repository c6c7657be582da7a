import numpy as np
import pytest

from tests.graph.tflite import programs
from tests.graph.tflite.harness import assert_runs_agree, floats, load
from tests.graph.tflite.programs import PROGRAMS, add_if, handle, initialise, read
from tests.graph.tflite.writer import Writer
from trinn.errors import ModelError
from trinn.graph import ops
from trinn.graph.ir import nodes


@pytest.mark.parametrize("program", PROGRAMS)
def test_agrees_with_litert(program):
    assert_runs_agree(*program())


def test_weights_that_go_round_a_loop_stay_constant():
    model, _ = programs.loop_with_weights()
    (loop,) = (node.op for node in nodes(load(model)) if isinstance(node.op, ops.Loop))
    (product,) = (node for node in nodes(loop.body) if isinstance(node.op, ops.MatMul))
    assert product.inputs[1].is_constant
    assert product.outputs[0].shape == (2, 3)


def test_only_a_variable_that_is_assigned_is_state():
    graph = load(programs.running_total()[0])
    assert list(graph.variables) == ["total"]
    assert [value.name for value in graph.inputs] == ["x", "total"]
    assert list(graph.outputs) == ["y", "total"]


def test_a_variable_gives_way_to_a_tensor_of_its_name():
    assert list(load(programs.variable_in_a_branch()[0]).outputs) == ["total", "total_state"]


def test_a_variable_needs_a_value_before_it_is_read():
    writer = Writer()
    model = writer.finish([read(writer, handle(writer, "total"))])
    with pytest.raises(ModelError, match='the variable "total" has no initial value'):
        load(model)


def test_a_variable_keeps_its_dtype():
    writer = Writer()
    initialise(writer, total=floats(3))
    total = handle(writer, "total")
    writer.operator("ASSIGN_VARIABLE", [total, writer.input("x", np.int32, [3])], [])
    with pytest.raises(ModelError, match='the variable "total" is float32, got int32'):
        load(writer.finish([read(writer, total)]))


@pytest.mark.parametrize(
    ("subgraph", "problem"),
    [
        (0, "subgraphs call themselves"),
        (2, "it refers to subgraph 2, but has 2"),
        (1, "differ in number or dtype"),
    ],
)
def test_a_subgraph_that_cannot_be_called(subgraph, problem):
    writer = Writer()
    arm = writer.subgraph()
    arm.close([arm.input("x", np.float32, [2])])
    y = add_if(writer, [writer.input("flag", np.bool_, [1])], subgraph, subgraph)
    with pytest.raises(ModelError, match=problem):
        load(writer.finish([y]))
