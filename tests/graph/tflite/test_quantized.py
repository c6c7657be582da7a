"""Quantised operators against LiteRT's reference kernels."""

from typing import NamedTuple

import numpy as np
import pytest

from tests.graph.tflite.harness import load, runs_of_litert
from tests.graph.tflite.quantized import Levels, write_operator
from tests.graph.tflite.writer import options
from tests.support import interpret, interpret_with_state, relative_error
from trinn.backends.reference import evaluate
from trinn.errors import ModelError, UnsupportedError
from trinn.graph import ops
from trinn.graph.ir import nodes
from trinn.graph.passes import optimize

_rng = np.random.default_rng(0)


def ints(*values):
    return np.array(values, np.int32)


def random(dtype, *shape, scale=0.05, zero=0, **details):
    """`zero` is counted from the middle of the dtype's range."""
    limits = np.iinfo(dtype)
    array = _rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return Levels(array, scale, zero + 128 * (dtype == np.uint8), **details)


def result(dtype, scale=0.05, zero=0):
    return random(dtype, scale=scale, zero=zero)


def weights(dtype, *shape, axis=None, fed=False):
    if dtype == np.uint8:
        return random(dtype, *shape, scale=0.0031, zero=-7, fed=fed)
    scale = 0.0031 if axis is None else _rng.uniform(0.001, 0.005, shape[axis])
    kernel = random(np.int8, *shape, scale=scale, axis=axis or 0, fed=fed)
    return kernel._replace(array=np.maximum(kernel.array, -127))  # the format forbids -128 in weights


def bias(x, kernel, count, dtype=np.int32):
    return Levels(_rng.integers(-3000, 3000, count, dtype), x.scale * np.float32(kernel.scale), fed=False)


class Case(NamedTuple):
    """`steps` is how far from LiteRT's an output may be."""

    kind: str
    operands: list
    output: object
    options: object = None
    steps: int = 0


def window(table, padding="SAME", stride=1, activation="NONE", **fields):
    strides = {"stride_w": stride, "stride_h": stride}
    return options(table, padding=padding, fused_activation_function=activation, **strides, **fields)


def _products(dtype):
    x, y = random(dtype, 2, 9, 8, 6, scale=0.023, zero=11), result(dtype, 0.041, -20)
    steps, wide = (1, np.int64) if dtype == np.int16 else (0, np.int32)
    if dtype == np.int16:
        x, y = x._replace(zero=0), result(dtype, 0.3)

    def case(kind, kernel, count, table, source=x):
        return Case(kind, [source, kernel, bias(x, kernel, count, wide)], y, table, steps)

    for axis in (None, 0):
        yield case("CONV_2D", weights(dtype, 5, 3, 3, 6, axis=axis), 5, window("Conv2D", activation="RELU6"))
        dense = options("FullyConnected", fused_activation_function="RELU")
        yield case("FULLY_CONNECTED", weights(dtype, 40, 12, axis=axis), 40, dense)
    yield case("FULLY_CONNECTED", weights(dtype, 7, 6), 7, options("FullyConnected", keep_num_dims=True))
    yield case("FULLY_CONNECTED", weights(dtype, 7, 12, fed=True), 7, dense, x._replace(fed=False))
    yield case("CONV_2D", weights(dtype, 4, 2, 3, 3, axis=0), 4, window("Conv2D", "VALID", 2))
    for multiplier in (1, 2):
        table = window("DepthwiseConv2D", stride=2, activation="RELU_N1_TO_1", depth_multiplier=multiplier)
        yield case(
            "DEPTHWISE_CONV_2D", weights(dtype, 1, 3, 3, 6 * multiplier, axis=3), 6 * multiplier, table
        )
    kernel = weights(dtype, 4, 3, 3, 6, axis=0)
    operands = [ints(2, 18, 16, 4), kernel, x, bias(x, kernel, 4, wide)]
    yield Case("TRANSPOSE_CONV", operands, y, window("TransposeConv", stride=2), steps)
    if dtype == np.int8:
        other = random(dtype, 9, 7, 6, scale=0.004, zero=-5)
        yield Case("BATCH_MATMUL", [x, other], y, options("BatchMatMul", adj_y=True))


def _arithmetic(dtype):
    """Between them, a column and a row make every pair of levels."""
    every = np.arange(256).astype(dtype)
    a = random(dtype, scale=0.037, zero=-9)._replace(array=every[:, None])
    b = random(dtype, scale=0.021, zero=30)._replace(array=every[None])
    y = result(dtype, 0.053, 5)
    yield Case("ADD", [a, b], y, options("Add", fused_activation_function="RELU"))
    yield Case("ADD", [a, b._replace(fed=False)], y, options("Add"))
    yield Case("SUB", [a, b], y, options("Sub"))
    yield Case("MUL", [a, b], y, options("Mul", fused_activation_function="RELU6"))
    yield Case("PRELU", [a._replace(array=np.tile(a.array, 256)), b._replace(fed=False)], y)
    yield Case("LEAKY_RELU", [a], y, options("LeakyRelu", alpha=0.3))
    yield from (Case(kind, [a], y) for kind in ("RELU", "RELU6", "RELU_N1_TO_1"))
    yield from (Case("QUANTIZE", [a], result(target, 0.074, 3)) for target in (np.int8, np.uint8))
    yield Case("QUANTIZE", [Levels(_rng.uniform(-9, 9, 999).astype(np.float32))], y)
    yield Case("DEQUANTIZE", [a], Levels(np.float32(0)))
    for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        yield Case(kind, [a, b], Levels(np.bool_(0)))
    yield from (Case(kind, [a, a._replace(array=b.array)], a) for kind in ("MAXIMUM", "MINIMUM"))
    yield Case("LOGISTIC", [a], result(dtype, 1 / 256, -128), steps=1)
    yield Case("TANH", [a], result(dtype, 1 / 128), steps=1)
    yield Case("HARD_SWISH", [a], y, steps=1)
    yield Case("GELU", [a], y, options("Gelu"), steps=1)
    if dtype == np.int8:
        yield Case("SQUARED_DIFFERENCE", [a, b], result(dtype, 0.2, -128))
        yield from (Case(kind, [a], y, steps=1) for kind in ("ABS", "ELU", "EXP", "RELU_0_TO_1"))
        yield Case("RSQRT", [a._replace(zero=-128)], y, steps=1)


def _along_axes(dtype):
    x = random(dtype, 2, 20, 15, 7, zero=-13)
    for axes in (ints(1, 2), ints(-1), ints(0, 2)):
        yield Case("MEAN", [x, axes], result(dtype, 0.013, 4), options("Reducer", keep_dims=True))
        yield Case("SUM", [x, axes], result(dtype, 1.7, 4), options("Reducer"))
    yield from (Case(kind, [x, ints(1)], x, options("Reducer")) for kind in ("REDUCE_MAX", "REDUCE_MIN"))
    yield Case("ARG_MAX", [x, ints(2)], Levels(np.int32(0)), options("ArgMax", output_type="INT32"))
    for kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D"):
        yield Case(
            kind, [x], x, window("Pool2D", stride=2, activation="RELU", filter_width=2, filter_height=3)
        )
        yield Case(kind, [x], x, window("Pool2D", "VALID", filter_width=2, filter_height=2))
    yield Case("SOFTMAX", [x], result(dtype, 1 / 256, -128), options("Softmax", beta=0.7), steps=1)
    yield Case("LOG_SOFTMAX", [x], result(dtype, 1 / 16, 127), steps=1)
    yield Case("L2_NORMALIZATION", [x], result(dtype, 1 / 128), options("L2Norm"), steps=1)
    yield Case("RESIZE_BILINEAR", [x, ints(40, 30)], x, options("ResizeBilinear"), steps=1)
    centred = options("ResizeBilinear", half_pixel_centers=True)
    yield Case("RESIZE_BILINEAR", [x, ints(224, 224)], x, centred, steps=1)
    yield Case("RESIZE_NEAREST_NEIGHBOR", [x, ints(9, 31)], x, options("ResizeNearestNeighbor"))


def _movement(dtype):
    x, widths = random(dtype, 1, 4, 6, 4, zero=-13), ints([0, 0], [1, 1], [2, 0], [0, 1])
    yield Case("PAD", [x, widths], x)
    yield Case("PADV2", [x, widths, random(dtype, zero=-13, fed=False)], x)
    yield Case("MIRROR_PAD", [x, widths], x, options("MirrorPad", mode="REFLECT"))
    yield Case("SPACE_TO_BATCH_ND", [x, ints(2, 2), widths[1:3]], x)
    yield Case("CONCATENATION", [x, x], x, options("Concatenation", axis=2))
    yield Case("TRANSPOSE", [x, ints(0, 3, 1, 2)], x)
    yield Case("RESHAPE", [x, ints(-1, 8)], x)
    yield Case("GATHER", [x, ints(3, 0)], x, options("Gather", axis=1))
    yield Case("DEPTH_TO_SPACE", [x], x, options("DepthToSpace", block_size=2))
    if dtype == np.uint8:
        yield Case("CONCATENATION", [x, x._replace(scale=0.031)], x, options("Concatenation"), steps=1)


def _sixteen_bits():
    a, b, y = (random(np.int16, 500, scale=scale) for scale in (0.0003, 0.0005, 0.0007))
    yield Case("ADD", [a, b], y, options("Add", pot_scale_int16=False), steps=1)
    yield Case("QUANTIZE", [a], result(np.int8), steps=1)
    yield Case("DEQUANTIZE", [a], Levels(np.float32(0)))


CASES = [
    *(
        case
        for dtype in (np.int8, np.uint8)
        for family in (_products, _arithmetic, _along_axes, _movement)
        for case in family(dtype)
    ),
    *_products(np.int16),
    *_sixteen_bits(),
]


def written(case):
    return write_operator(case.kind, case.operands, case.output, case.options)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.kind}-{case.output.array.dtype}")
def test_an_operator_agrees_with_litert(case):
    model, feeds = written(case)
    (expected,) = runs_of_litert(model, [feeds])
    for graph in (load(model), optimize(load(model), evaluate)):
        actual = interpret(graph, feeds)["y"]
        assert (actual.dtype, actual.shape) == (expected["y"].dtype, expected["y"].shape)
        assert np.abs(actual.astype(np.float64) - expected["y"]).max() <= case.steps


@pytest.mark.parametrize("kind", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL"])
def test_a_product_is_one_integer_op(kind):
    model, _ = written(next(case for case in CASES if case.kind == kind))
    computed = [node.op for node in nodes(load(model)) if not isinstance(node.op, ops.Alias | ops.Transpose)]
    assert list(map(type, computed)) == [ops.IntegerProduct]


@pytest.mark.parametrize("axis", [None, 0])
def test_int8_weights_meet_float_activations(axis):
    x = Levels(_rng.uniform(-1, 1, (1, 5, 5, 8)).astype(np.float32))
    operands = [x, weights(np.int8, 6, 3, 3, 8, axis=axis), np.ones(6, np.float32)]
    model, feeds = write_operator("CONV_2D", operands, x, window("Conv2D"))
    (expected,) = runs_of_litert(model, [feeds])
    assert relative_error(interpret(load(model), feeds)["y"], expected["y"]) < 0.01


def test_early_files_declare_such_weights_as_uint8():
    x, kernel = Levels(_rng.uniform(-1, 1, (3, 40)).astype(np.float32)), weights(np.int8, 6, 40)
    operands = [x, kernel._replace(array=kernel.array.view(np.uint8)), np.ones(6, np.float32)]
    model, feeds = write_operator("FULLY_CONNECTED", operands, x, options("FullyConnected"))
    (expected,) = runs_of_litert(model, [feeds])
    assert relative_error(interpret(load(model), feeds)["y"], expected["y"]) < 0.01


def test_bilinear_resizing_stays_inside_where_litert_reads_the_next_row():
    """Rounded to 1/1024, 299 steps of 40 / 300 pass 40."""
    x = random(np.int8, 1, 2, 40, 1)
    model, feeds = write_operator("RESIZE_BILINEAR", [x, ints(2, 300)], x, options("ResizeBilinear"))
    assert interpret(load(model), feeds)["y"][0, :, -1].tolist() == x.array[0, :, -1].tolist()


def test_a_tiny_quotient_is_zero_and_an_infinite_one_saturates():
    a, b = Levels(np.int8([1, -1, 4, 100]), 0.05), Levels(np.int8([100, 100, 4, 0]), 0.05)
    model, feeds = write_operator("DIV", [a, b], result(np.int8), options("Div"))
    assert interpret(load(model), feeds)["y"].tolist() == [0, 0, 20, 127]


def lstm(steps, *, coupled=False, cell_clip=0.0, peepholes=False):
    x, hidden = random(np.int8, 2, steps, 9, scale=0.06, zero=-20), result(np.int8, 0.0075, 2)
    forward = [weights(np.int8, 12, 9)._replace(scale=scale) for scale in (0.004, 0.003, 0.005, 0.002)]
    recurrent = [weights(np.int8, 12, 12)._replace(scale=0.006) for _ in range(4)]
    biases = [bias(x, kernel, 12) for kernel in forward]
    if coupled:
        forward[0] = recurrent[0] = biases[0] = None
    peeping = [random(np.int16, 12, fed=False) if peepholes else None] * 3
    states = [hidden._replace(array=np.zeros((2, 12), np.int8)), Levels(np.zeros((2, 12), np.int16), 2**-12)]
    operands = [x, *forward, *recurrent, *peeping, *biases, None, None]
    operands += [*(state._replace(variable=True) for state in states), *[None] * 4]
    table = options("UnidirectionalSequenceLSTM", fused_activation_function="TANH", cell_clip=cell_clip)
    intermediates = [Levels(np.int16(0), 2**-12)] * 4 + [hidden]
    return write_operator("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, hidden, table, intermediates)


@pytest.mark.parametrize("variant", [{}, {"cell_clip": 0.75}, {"coupled": True}], ids=str)
@pytest.mark.parametrize("steps", [1, 10])
def test_an_lstm_agrees_with_litert_from_run_to_run(steps, variant):
    model, feeds = lstm(steps, **variant)
    graph = load(model)
    state = graph.variables
    for expected in runs_of_litert(model, [feeds] * 3):
        actual, state = interpret_with_state(graph, feeds, state)
        assert np.abs(actual["y"].astype(int) - expected["y"]).max() <= 1


def test_an_lstm_with_peepholes_is_refused():
    with pytest.raises(UnsupportedError, match="integer LSTM with peepholes"):
        load(lstm(2, peepholes=True)[0])


_X = random(np.int8, 2, 3)


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (_X._replace(scale=-1), _X, ModelError, "negative or not finite"),
        (_X._replace(scale=np.nan), _X, ModelError, "negative or not finite"),
        (_X._replace(zero=200), _X, ModelError, "one int8 zero point"),
        (_X._replace(scale=[1, 2], axis=1), _X, ModelError, "2 scales along axis 1"),
        (_X._replace(scale=[1, 2]), _X, UnsupportedError, "only weights"),
        (_X, _X._replace(scale=1e-20), UnsupportedError, "scales are more than"),
    ],
)
def test_unusable_scales_are_refused(x, y, error, message):
    with pytest.raises(error, match=message):
        load(write_operator("RELU", [x], y)[0])


def test_damage_gives_a_trinn_error_or_a_graph():
    rng, refused = np.random.default_rng(0), 0
    models = [written(case)[0] for case in {case.kind: case for case in CASES[::-1]}.values()]
    for model in [*models, lstm(2)[0]] * 4:
        damaged = np.frombuffer(model, np.uint8).copy()
        damaged[rng.integers(8, len(model), 2)] = rng.choice([0, 1, 2, 127, 128, 255], 2)
        try:
            load(damaged.tobytes())
        except (ModelError, UnsupportedError):
            refused += 1
    assert refused
