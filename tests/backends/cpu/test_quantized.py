"""Integer products at the edges of their registers and tiles, where answers must be exact."""

import itertools

import numpy as np
import pytest

from tests.backends.cpu.support import around, noise, run
from trinn.backends.cpu.kernels.gemm import PANEL, ROWS
from trinn.backends.cpu.kernels.integer_depthwise import IntegerDepthwise
from trinn.backends.cpu.kernels.quantize import QuantizingMap
from trinn.backends.cpu.kernels.requantization import STEP
from trinn.backends.cpu.kernels.sliding import PIXELS
from trinn.backends.cpu.staging import LANES
from trinn.backends.reference import evaluate
from trinn.graph import ops, placeholder
from trinn.graph.ir import Graph, apply, constant, nodes
from trinn.graph.passes import optimize
from trinn.graph.quantization import dequantize, quantize
from trinn.graph.tflite.quantized.numbers import FixedPoint
from trinn.testing.case import Case, Constant
from trinn.testing.cases.quantized import INT8, MATMUL, UINT8, conv, levels

TWICE = ops.Requantization(INT8, 3, -128, 127, "twice")


def check(cpu, op, x, *constants):
    case = Case(op.name, op, [x, *map(Constant, constants)])
    for gaps in (False, True):
        actual = cpu.run(case.node(), case.feeds, gaps=gaps)
        np.testing.assert_array_equal(*actual, *evaluate(op, [x, *constants]), strict=True)
    return cpu.backend.prepare(case.node())


def check_product(cpu, product, x, weights):
    columns = weights.shape[-1 if product is MATMUL else 0]
    scales = FixedPoint.of(np.linspace(0.2, 1, columns) / (150 * (weights.size / columns) ** 0.5))
    zeros, bias = (levels(x.dtype), levels(weights.dtype, columns)), levels(INT8, columns).astype(np.int32)
    return check(cpu, ops.IntegerProduct(product, TWICE), x, weights, *zeros, bias, *scales)


@pytest.mark.parametrize("columns", around(2, LANES, STEP, 2 * PANEL))
def test_matmul(cpu, columns):
    for rows in range(1, 2 * ROWS + 2):
        check_product(cpu, MATMUL, levels(INT8, rows, STEP + 1), levels(INT8, STEP + 1, columns))


def test_weights_that_are_packed_in_several_bands(cpu):
    check_product(cpu, MATMUL, levels(UINT8, 2, 3, 700), levels(UINT8, 2, 700, 9 * PANEL + 1))


@pytest.mark.parametrize("depth", [43688, 43689, 70001])
@pytest.mark.parametrize("dtype", [INT8, UINT8])
def test_rows_that_are_too_deep_for_scratch_memory(cpu, depth, dtype):
    check_product(cpu, MATMUL, levels(dtype, 2, ROWS + 1, depth), levels(INT8, 2, depth, 3))
    op, zeros = ops.IntegerProduct(MATMUL), (levels(dtype), levels(INT8, 3))
    inputs = [levels(dtype, ROWS + 1, depth), levels(INT8, depth, 3), *zeros, levels(np.int32, 3)]
    case = Case(op.name, op, inputs)
    np.testing.assert_array_equal(*cpu.run(case.node(), case.feeds), *evaluate(op, inputs))


def check_exactly(cpu, build, *arrays):
    inputs = [placeholder(f"x{position}", x.dtype, x.shape) for position, x in enumerate(arrays)]
    (node,) = nodes(optimize(Graph(inputs, {"y": build(*inputs)}), evaluate))
    for gaps in (False, True):
        np.testing.assert_array_equal(*run(cpu, node, *arrays, gaps=gaps), strict=True)
    return cpu.backend.prepare(node)


@pytest.mark.parametrize("channels", [2, *around(LANES, 4 * LANES), 700])
@pytest.mark.parametrize(("dtype", "step"), [(INT8, 0.75), (UINT8, 1)])
def test_what_lies_between_products(cpu, channels, dtype, step):
    shape, zero = (2, 5, 7, channels), constant(9, dtype)
    half, other, step = (constant(scale, np.float32) for scale in (0.5, 0.375, step))
    x, y, ties = levels(dtype, *shape), levels(dtype, *shape), np.round(noise(*shape) * 500) / 8

    def quantized(x):
        return quantize(x, step, zero, dtype)

    def added(x, y):
        return quantized(dequantize(x, half, zero) + dequantize(y, other, zero))

    assert isinstance(check_exactly(cpu, quantized, ties), QuantizingMap)
    assert isinstance(check_exactly(cpu, added, x, y), QuantizingMap)
    check_exactly(cpu, lambda x: apply(ops.Resize((1, 2)), x, constant([11, 4])), x)


def test_zero_points(cpu):
    """`test_targets` runs this without VNNI too. The weights are packed at load, and then at each run."""
    products = [(MATMUL, (9, 67), (67, 70)), (conv(groups=2), (1, 4, 5, 6), (8, 3, 3, 3))]
    products += [(conv(groups=2), (2, 3, 3, 10), (8, 1, 1, 5))]
    for (product, x_shape, shape), *dtypes in itertools.product(products, [INT8, UINT8], [INT8, UINT8]):
        op, columns = ops.IntegerProduct(product), shape[-1 if product is MATMUL else 0]
        x, weights, bias = levels(dtypes[0], *x_shape), levels(dtypes[1], *shape), levels(np.int32, columns)
        symmetric = np.full(columns, 128 * (weights.dtype == UINT8), weights.dtype)
        for zeros in (symmetric, levels(weights.dtype, columns)):
            inputs = [x, weights, levels(x.dtype), zeros, bias]
            check(cpu, op, *inputs)
            case = Case(op.name, op, inputs)
            np.testing.assert_array_equal(*cpu.run(case.node(), case.feeds), *evaluate(op, inputs))


@pytest.mark.parametrize("channels", [1, 3, STEP + 1])
@pytest.mark.parametrize("window", [(1, 1), (3, 1), (2, 3)])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 2)])
def test_convolution(cpu, channels, window, stride, dilation):
    product = conv(stride=stride, dilation=dilation, padding=((2, 1), (1, 3)))
    check_product(cpu, product, levels(UINT8, 2, 9, 12, channels), levels(INT8, 5, *window, channels))


@pytest.mark.parametrize("channels", [1, *around(LANES, 64), STEP + 1])
@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"), [(3, 1, 1), (3, 2, 1), (5, 1, 1), (5, 2, 1), (7, 1, 1), (2, 3, 2)]
)
def test_depthwise(cpu, channels, kernel, stride, dilation):
    product = conv(stride=stride, dilation=dilation, groups=channels)
    for width in [1, *around(PIXELS * stride), 257 * stride]:
        dtype = (INT8, UINT8)[width % 2]
        x, weights = levels(dtype, 2, 11, width, channels), levels(dtype, channels, kernel, kernel, 1)
        assert isinstance(check_product(cpu, product, x, weights), IntegerDepthwise)


@pytest.mark.parametrize("channels", around(LANES, 64))
@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize(("dtype", "zero"), [(INT8, 0), (UINT8, 128), (UINT8, 127), (INT8, 1)])
def test_depthwise_weights_that_just_fit_a_byte_and_just_do_not(cpu, channels, stride, dtype, zero):
    product, limits = conv(stride=stride, groups=channels), np.iinfo(dtype)
    weights = levels(dtype, channels, 3, 3, 1)
    weights[0], weights[-1] = limits.min, limits.max
    zeros, bias = np.full(channels, zero, dtype), np.arange(channels, dtype=np.int32) * 1000
    for width in around(PIXELS * stride):
        x = levels(dtype, 2, 7, width, channels)
        check(cpu, ops.IntegerProduct(product), x, weights, np.array(limits.max - 5, dtype), zeros, bias)


@pytest.mark.parametrize("taps", [257, 258, 259, 1001])
@pytest.mark.parametrize(("level", "zero"), [(255, 0), (0, 255)])
def test_depthwise_sums_at_the_limit_of_a_float(cpu, taps, level, zero):
    x, weights = np.full((1, taps, 2), level, UINT8), np.full((2, taps, 1), 255, UINT8)
    constants = weights, np.array(zero, UINT8), np.zeros(2, UINT8), np.array([1, 2**30 + 1], np.int32)
    check(cpu, ops.IntegerProduct(conv(1, groups=2)), x, *constants)


@pytest.mark.parametrize("result", [TWICE, ops.Requantization(UINT8, 7, 7, 255, "twice")])
@pytest.mark.parametrize("multiplier", [0, 2**30, 3 * 2**29, 1234567891, 2**31 - 1])
def test_rounding_twice_with_shifts_to_the_right(cpu, result, multiplier):
    """Round ties, for every shift, and round the largest sums."""
    shifts = np.repeat(np.arange(-31, 0), 6)
    ties = np.tile([0, 3, -3, 41, -41, 2**40], 31) * 2.0 ** (30 - shifts) / max(multiplier, 1)
    bias = np.clip(ties, -(2**31) + 128, 2**31 - 128).astype(np.int32)
    x, weights = np.arange(-128, 128).astype(INT8)[:, None], np.ones((1, len(bias)), INT8)
    zeros = np.zeros((), INT8), np.zeros(len(bias), INT8)
    scales = np.full(len(bias), multiplier, np.int32), shifts.astype(np.int32)
    check(cpu, ops.IntegerProduct(MATMUL, result), x, weights, *zeros, bias, *scales)
