"""Valid models of one recurrent layer each."""

import itertools

from numpy import float32

from tests.graph.tflite.harness import Case, Variable, computed, fed, floats
from tests.graph.tflite.writer import options

STEPS, BATCH, DEPTH, UNITS, PROJECTED = 5, 2, 4, 3, 2
ONLY_STEPS = {True: range(1), False: range(1, 2)}
"""The axis that may vary, by `time_major`. LiteRT cannot resize a variable to another batch."""


def weights(*shape):
    return floats(*shape, low=-1, high=1)


def sequence(time_major, depth=DEPTH):
    return fed(*((STEPS, BATCH) if time_major else (BATCH, STEPS)), depth)


def gates(features, *shape):
    return [None if "coupled" in features else weights(*shape), *(weights(*shape) for _ in range(3))]


def lstm_weights(features):
    """The 17 operands of one direction, and its two states."""
    width = PROJECTED if "projection" in features else UNITS
    recurrent = gates(features, UNITS) if "diagonal" in features else gates(features, UNITS, width)
    peepholes = gates(features, UNITS)[:3] if "peepholes" in features else [None] * 3
    projection = weights(width, UNITS) if "projection" in features else None
    bias = weights(width) if "bias" in features else None
    operands = [
        *gates(features, UNITS, DEPTH),
        *recurrent,
        *peepholes,
        *gates(features, UNITS),
        projection,
        bias,
    ]
    if "computed" in features:
        operands = [None if operand is None else computed(operand) for operand in operands]
    return operands, [Variable((BATCH, width)), Variable((BATCH, UNITS))]


def lstm_operands(x, features=""):
    operands, states = lstm_weights(features)
    return [x, *operands, *states, *(gates(features, UNITS) if "norms" in features else [])]


def lstms():
    for time_major, (features, fields) in zip(
        itertools.cycle([False, True]),
        [
            ("", {}),
            ("", {"cell_clip": 0.3}),
            ("coupled", {}),
            ("peepholes", {"cell_clip": 0.3}),
            ("projection", {}),
            ("norms", {}),
            ("coupled peepholes projection bias norms", {"proj_clip": 0.4}),
            ("peepholes projection bias computed", {}),
            ("", {"fused_activation_function": "RELU6"}),
        ],
    ):
        fields = {"fused_activation_function": "TANH", **fields}
        operands = lstm_operands(fed(BATCH, DEPTH), features)
        yield Case("LSTM", operands, options("LSTM", **fields), dynamic_axes=())
        table = options("UnidirectionalSequenceLSTM", time_major=time_major, **fields)
        operands = lstm_operands(sequence(time_major), features)
        yield Case("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, table, dynamic_axes=ONLY_STEPS[time_major])
    fields = {"fused_activation_function": "TANH", "diagonal_recurrent_tensors": True}
    operands = lstm_operands(sequence(False), "diagonal")
    table = options("UnidirectionalSequenceLSTM", **fields)
    yield Case("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, table, dynamic_axes=ONLY_STEPS[False])


def two_way_case(kind, operands, time_major, merge, **fields):
    fields |= {"fused_activation_function": "TANH", "time_major": time_major, "merge_outputs": merge}
    table, outputs = options(f"BidirectionalSequence{kind}", **fields), [float32] * (1 if merge else 2)
    return Case(f"BIDIRECTIONAL_SEQUENCE_{kind}", operands, table, outputs, ONLY_STEPS[time_major])


def bidirectional_lstms():
    """With merged outputs that are batch major, LiteRT reads past the end of the hidden states."""
    for features, time_major, merge in [
        ("", True, False),
        ("coupled peepholes projection bias", False, False),
        ("auxiliary", False, False),
        ("auxiliary joined", True, True),
    ]:
        (forward, forward_states), (backward, backward_states) = (lstm_weights(features) for _ in range(2))
        auxiliary = sequence(time_major) if "auxiliary" in features else None
        joined = [weights(UNITS, DEPTH) if "joined" in features else None for _ in range(8)]
        operands = [sequence(time_major), *forward, *backward, *forward_states, *backward_states, auxiliary]
        yield two_way_case("LSTM", operands + joined, time_major, merge, cell_clip=0.6)


def rnn_weights():
    return [weights(UNITS, DEPTH), weights(UNITS, UNITS), weights(UNITS), Variable((BATCH, UNITS))]


def rnns():
    for activation, time_major in [("TANH", True), ("RELU", False), ("SIGN_BIT", False)]:
        table = options("RNN", fused_activation_function=activation)
        yield Case("RNN", [fed(BATCH, DEPTH), *rnn_weights()], table, dynamic_axes=())
        table = options("SequenceRNN", fused_activation_function=activation, time_major=time_major)
        operands = [sequence(time_major), *rnn_weights()]
        yield Case("UNIDIRECTIONAL_SEQUENCE_RNN", operands, table, dynamic_axes=ONLY_STEPS[time_major])
    for auxiliary, time_major, merge in [
        ([None] * 3, False, True),
        ([sequence(True), None, None], True, False),
        ([sequence(False, 2), weights(UNITS, 2), weights(UNITS, 2)], False, False),
    ]:
        operands = [sequence(time_major), *rnn_weights(), *rnn_weights(), *auxiliary]
        yield two_way_case("RNN", operands, time_major, merge)
    for rank, bias, activation in [(1, None, "NONE"), (2, weights(UNITS), "RELU")]:
        filters = UNITS * rank
        operands = [fed(BATCH, DEPTH), weights(filters, DEPTH), weights(filters, 2), bias]
        table = options("SVDF", rank=rank, fused_activation_function=activation)
        yield Case("SVDF", [*operands, Variable((BATCH, 2 * filters))], table, dynamic_axes=())


FAMILIES = [lstms, bidirectional_lstms, rnns]
