import numpy as np
import pytest

from tests.graph.tflite.harness import (
    Case,
    Variable,
    assert_equal_outputs,
    assert_runs_agree,
    floats,
    load,
    runs_of_litert,
)
from tests.graph.tflite.recurrent_cases import (
    BATCH,
    DEPTH,
    STEPS,
    UNITS,
    lstm_operands,
    lstm_weights,
    sequence,
)
from tests.graph.tflite.writer import Writer, options
from tests.support import interpret_with_state
from trinn.errors import ModelError
from trinn.graph import ops
from trinn.graph.ir import nodes

KIND = "UNIDIRECTIONAL_SEQUENCE_LSTM"
TABLE = options("UnidirectionalSequenceLSTM", fused_activation_function="TANH")


def test_the_variables_start_as_zeros():
    graph = load(Case(KIND, lstm_operands(sequence(False)), TABLE).model())
    assert_equal_outputs(graph.variables, dict.fromkeys(["x18", "x19"], np.zeros((BATCH, UNITS), np.float32)))
    assert [value.shape for value in graph.inputs[1:]] == [(BATCH, UNITS)] * 2


@pytest.mark.parametrize("features", ["", "coupled"])
def test_a_common_lstm_needs_no_loop(features):
    graph = load(Case(KIND, lstm_operands(sequence(False), features), TABLE).model())
    assert sum(isinstance(node.op, ops.Recurrent) for node in nodes(graph)) == 1


@pytest.mark.parametrize("features", ["", "peepholes"])
def test_the_variables_grow_with_a_dynamic_batch(features):
    fixed = Case(KIND, lstm_operands(sequence(False), features), TABLE)
    free = Case(KIND, [*fixed.operands[:18], *[Variable((1, UNITS))] * 2], TABLE, dynamic_axes=range(2))
    graph = load(free.model(dynamic=True))
    state = graph.variables
    for expected in runs_of_litert(fixed.model(), [fixed.feeds] * 2):
        actual, state = interpret_with_state(graph, fixed.feeds, state)
        assert_equal_outputs(actual, expected)
    assert not any(isinstance(value.shape[0], int) for value in graph.inputs)


@pytest.mark.parametrize("read_first", [False, True])
def test_other_operators_see_the_variables_as_they_are_at_their_turn(read_first):
    writer = Writer()
    x = writer.input("x", np.float32, [BATCH, STEPS, DEPTH])
    states = [writer.tensor(name, shape=[BATCH, UNITS], variable=True) for name in ("hidden", "cell")]
    weights = [None if array is None else writer.constant(array) for array in lstm_weights("")[0]]
    for name in ("first", "second"):
        writer.apply(KIND, [x, *weights, *states], name, TABLE)
    y = writer.apply("NEG", states[1:], "y")
    if read_first:
        writer.operators.insert(0, writer.operators.pop())
    assert_runs_agree(writer.finish([y]), [{"x": floats(BATCH, STEPS, DEPTH)} for _ in range(3)])


@pytest.mark.parametrize(
    ("position", "operand", "message"),
    [
        (13, None, "input 13 is missing"),
        (12, floats(2), r"each gate's bias, peephole and normalisation must be \[3\], got \[2\]"),
        (6, floats(3, 2), r"each gate's recurrent weights must be \[3, 3\], got \[3, 2\]"),
        (18, floats(BATCH, UNITS), "input 18 must be a variable tensor"),
    ],
)
def test_refusals(position, operand, message):
    operands = lstm_operands(sequence(False))
    operands[position] = operand
    with pytest.raises(ModelError, match=message):
        load(Case(KIND, operands, TABLE).model())
