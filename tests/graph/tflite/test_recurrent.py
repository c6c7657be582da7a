import numpy as np
import pytest

from tests.graph.tflite.harness import assert_agrees, floats, load, run_litert
from tests.graph.tflite.writer import Writer, options
from tests.support import interpret
from trinn.errors import ModelError, UnsupportedError

STEPS, BATCH, DEPTH, UNITS = 5, 2, 4, 3


def new_states(writer, batch=BATCH):
    return [writer.tensor(name, shape=[batch, UNITS], variable=True) for name in ("hidden", "cell")]


def add_lstm(writer, x, states, name="y", *, replaced=None, count=24, **fields):
    """`replaced` gives other arrays, or None, for some inputs by position."""
    rng = np.random.default_rng(1)
    shapes = {
        **dict.fromkeys(range(1, 5), (UNITS, DEPTH)),
        **dict.fromkeys(range(5, 9), (UNITS, UNITS)),
        **dict.fromkeys(range(12, 16), (UNITS,)),
    }
    arrays = {position: rng.uniform(-1, 1, shape).astype(np.float32) for position, shape in shapes.items()}
    arrays |= replaced or {}
    inputs = {position: writer.constant(array) for position, array in arrays.items() if array is not None}
    inputs |= {0: x, 18: states[0], 19: states[1]}
    table = options("UnidirectionalSequenceLSTM", **{"fused_activation_function": "TANH", **fields})
    return writer.apply("UNIDIRECTIONAL_SEQUENCE_LSTM", [inputs.get(n) for n in range(count)], name, table)


def lstm(shape=(BATCH, STEPS, DEPTH), *, batch=BATCH, signature=None, **details):
    writer = Writer()
    x = writer.input("x", np.float32, shape, signature=signature)
    return writer.finish([add_lstm(writer, x, new_states(writer, batch), **details)])


@pytest.mark.parametrize("details", [{}, {"time_major": True}, {"cell_clip": 0.3}, {"count": 20}], ids=str)
def test_agrees_with_litert(details):
    shape = (STEPS, BATCH, DEPTH) if details.get("time_major") else (BATCH, STEPS, DEPTH)
    assert_agrees(lstm(shape, **details), {"x": floats(*shape)})


def test_every_run_and_every_row_of_a_dynamic_batch_starts_from_zeros():
    graph = load(lstm((1, 1, DEPTH), batch=1, signature=[-1, -1, DEPTH]))
    feeds = {"x": floats(BATCH, STEPS, DEPTH)}
    for _ in range(2):
        np.testing.assert_allclose(interpret(graph, feeds)["y"], run_litert(lstm(), feeds)["y"], atol=1e-6)


def test_later_operators_see_the_updated_variables():
    writer = Writer()
    x, states = writer.input("x", np.float32, [BATCH, STEPS, DEPTH]), new_states(writer)
    add_lstm(writer, x, states, "unused")
    y = add_lstm(writer, x, states)
    assert_agrees(
        writer.finish([y, writer.apply("NEG", states[1:], "z")]), {"x": floats(BATCH, STEPS, DEPTH)}
    )


@pytest.mark.parametrize(
    ("details", "error", "message"),
    [
        ({"replaced": {10: floats(UNITS), 11: floats(UNITS)}}, UnsupportedError, "peepholes"),
        ({"replaced": {16: floats(UNITS, UNITS)}}, UnsupportedError, "a projection"),
        ({"replaced": {21: floats(UNITS)}}, UnsupportedError, "layer normalisation"),
        ({"replaced": dict.fromkeys([1, 5, 12])}, UnsupportedError, "coupled input and forget gates"),
        ({"fused_activation_function": "RELU"}, UnsupportedError, "the activation RELU"),
        ({"diagonal_recurrent_tensors": True}, UnsupportedError, "diagonal_recurrent_tensors=True"),
        ({"replaced": {13: None}}, ModelError, "input 13 is missing"),
        ({"replaced": {12: floats(2), 13: floats(4)}}, ModelError, "one row for each unit"),
    ],
)
def test_refusals(details, error, message):
    with pytest.raises(error, match=message):
        load(lstm(**details))
