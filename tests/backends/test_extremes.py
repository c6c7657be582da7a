"""The fast backends against float64, on values that break careless kernels."""

import itertools
import math
from functools import partial

import numpy as np
import pytest

from tests.backends.cpu.support import built, noise
from trinn import graph
from trinn.backends.reference import evaluate
from trinn.graph import builder, clip, elementwise, ops
from trinn.graph.ir import apply

LARGEST = np.finfo(np.float32).max
SIZES = [0, 1e-39, 1e-20, 1e-4, 1, 3.9, 4, 6, 9, 9.1, 20, 88, 89, 104, 1e4, 1e9, 1e19, LARGEST, np.inf]
EXTREMES = np.array([*SIZES, *np.negative(SIZES), np.nan], np.float32)


@pytest.fixture(params=["cpu", "opencl"])
def bench(request):
    return request.getfixturevalue(request.param)


def computed(bench, node, *arrays):
    return bench.run(node, {f"x{position}": array for position, array in enumerate(arrays)})[0]


def exact(node, *arrays):
    """What the reference makes of `node` in float64."""
    given = iter(arrays)
    contents = [value.type.array if value.is_constant else next(given) for value in node.inputs]
    return evaluate(node.op, [x.astype(np.float64) if x.dtype.kind == "f" else x for x in contents])[0]


def assert_exact(bench, build, *arrays, rtol=2e-5, atol=2e-5):
    node = built(build, *arrays)
    np.testing.assert_allclose(computed(bench, node, *arrays), exact(node, *arrays), rtol=rtol, atol=atol)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


erf = np.vectorize(math.erf)
FUNCTIONS = {
    **{
        name: (partial(elementwise, name), function)
        for name, function in [("tanh", np.tanh), ("erf", erf), ("sigmoid", sigmoid), ("atan", np.arctan)]
    },
    "gelu": (builder.gelu, lambda x: x / 2 * (1 + erf(x / 2**0.5))),
    "approximate gelu": (
        partial(builder.gelu, approximate=True),
        lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    ),
    "swish": (lambda x: x * elementwise("sigmoid", x), lambda x: x * sigmoid(x)),
}


@pytest.mark.parametrize(("build", "function"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_functions_reach_their_limits(bench, build, function):
    with np.errstate(all="ignore"):
        expected = function(EXTREMES.astype(np.float64))
    actual = computed(bench, built(build, EXTREMES), EXTREMES)
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=5e-7)


@pytest.mark.parametrize(
    ("quotient", "expected"),
    [
        (lambda x: clip(x, 0, 164) / 41, [1, 2, 4]),
        (lambda x: x * clip(x, 0, 1) / 41, [1, 2, 12]),
        (lambda x: x * (clip(x, 0, 41) / 41), [41, 82, 500]),
        (lambda x: x * clip(x / 41, 0, 4), [41, 164, 2000]),
    ],
)
def test_an_exact_quotient_stays_exact(bench, quotient, expected):
    x = np.float32([41, 82, 500])
    assert computed(bench, built(lambda x: elementwise("floor", quotient(x)), x), x).tolist() == expected


def test_a_gate_keeps_a_shift_apart_from_its_scale(bench):
    x, mean = np.float32([9.80665, 9.80667]), np.float32(9.80666)
    actual = computed(bench, built(lambda x: x * clip((x - mean) * 1e5, -2, 2), x), x)
    np.testing.assert_allclose(actual, x * ((x - mean) * 1e5), rtol=1e-6)


@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e3, 1e4, 1e6, 1e9, -LARGEST])
@pytest.mark.parametrize(("size", "channels", "outputs"), [(56, 64, 64), (14, 19, 70), (13, 16, 16)])
def test_a_value_changes_only_the_outputs_that_read_it(cpu, size, channels, outputs, outlier):
    x = noise(1, size, size, channels)
    x[0, ::7, ::6, -1] = outlier
    weights = noise(outputs, 3, 3, channels) / np.float32(3 * channels**0.5)
    build = partial(graph.conv, weights=weights, bias=noise(outputs), padding=1)
    assert_exact(cpu, build, x, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e9])
def test_a_weight_changes_only_the_outputs_that_it_must(cpu, outlier):
    x, weights = np.maximum(noise(1, 18, 18, 16), 0), noise(16, 3, 3, 16) / 12
    weights[3, 0, 1, 5] = outlier
    assert_exact(cpu, partial(graph.conv, weights=weights), x)


PRODUCTS = {
    "matmul": ((13, 20), (20, 20), graph.matmul),
    "one row": ((1, 20), (20, 20), graph.matmul),
    "direct": ((1, 3, 3, 20), (20, 1, 1, 20), graph.conv),
    "depthwise": ((1, 5, 5, 20), (20, 3, 3, 1), partial(graph.conv, groups=20)),
    "winograd": ((1, 14, 14, 20), (20, 3, 3, 20), graph.conv),
}


@pytest.mark.parametrize(("shape", "weights_shape", "product"), PRODUCTS.values(), ids=PRODUCTS)
def test_a_subnormal_number_counts_beside_a_huge_one(cpu, shape, weights_shape, product):
    for left, right in itertools.permutations([1e-39, 1e38]):
        x, weights = np.full(shape, left, np.float32), np.full(weights_shape, right, np.float32)
        assert_exact(cpu, lambda x, weights=weights: product(x, weights), x)


@pytest.mark.parametrize("width", [3, 770, 1 << 20])
@pytest.mark.parametrize(("mean", "spread"), [(1e6, 1), (10000.3, 0), (-3e15, 1e10)])
def test_normalising_about_a_large_mean(bench, width, mean, spread):
    x = np.sign(noise(2, width)) * np.float32(spread * 1.1) + np.float32(mean)
    assert_exact(bench, partial(graph.layer_norm, scale=np.ones(width, np.float32), bias=noise(width)), x)


@pytest.mark.parametrize(
    "build", [graph.softmax, partial(graph.reduce, kind="mean", axes=[1])], ids=["softmax", "mean"]
)
def test_a_long_sum_does_not_drift(bench, build):
    x = np.full((1, 1 << 22), 0.1, np.float32)
    x[0, 0] = 1
    assert_exact(bench, build, x, atol=0)


def test_softmax_keeps_subnormal_shares(cpu):
    """Their logarithms would be infinite otherwise."""
    assert_exact(cpu, graph.softmax, np.float32([[0, -80, -88, -95, -200, -np.inf]]), atol=2e-45)


def test_a_wide_average_does_not_drift(bench):
    x = np.full((1, 301, 300, 2), 0.1, np.float32)
    actual = computed(bench, built(partial(graph.pool, kind="average", kernel=(300, 300)), x), x)
    np.testing.assert_allclose(actual, 0.1, rtol=2e-5)


def test_each_product_of_an_expression_is_rounded(bench):
    x = noise(64)
    assert not computed(bench, built(lambda a, b: a * a - b * b, x, x), x, x).any()


def test_attention_averages_huge_values(bench):
    arrays = noise(1, 3, 2, 8) / 9, noise(1, 40, 2, 8), np.full((1, 40, 2, 8), 1e38, np.float32)
    assert_exact(bench, partial(apply, ops.Attention(0.3)), *arrays)


@pytest.mark.parametrize("hidden", [-np.inf, -LARGEST, -1e9])
@pytest.mark.parametrize("keys", [5, 1100])
def test_masks_of_any_size(bench, hidden, keys):
    """Query 0 sees nothing, query 1 only the last key, and query 2 only the first."""
    mask = np.full((3, keys), hidden, np.float32)
    mask[1, -1] = mask[2, 0] = 0
    q, k, v = noise(1, 3, 2, 8), noise(1, keys, 2, 8), noise(1, keys, 2, 8)
    node = built(partial(apply, ops.Attention(0.3)), q, k, v, mask)
    nothing = v.mean(1) if np.isfinite(hidden) else v[:, 0] * np.nan
    expected = np.stack([nothing, v[:, -1], v[:, 0]], 1)
    np.testing.assert_allclose(computed(bench, node, q, k, v, mask), expected, atol=1e-6)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resizing_leaves_out_what_has_no_weight(bench, mode):
    x = noise(1, 4, 5, 3)
    x[0, 1, 2, 0] = np.inf
    resize = ops.Resize((1, 2), mode=mode, coordinates="asymmetric")
    node = built(lambda x: apply(resize, x, graph.constant(np.float32([2, 2]))), x)
    for result in (computed(bench, node, x), exact(node, x)):
        np.testing.assert_allclose(result[:, ::2, ::2], x, atol=1e-6)


@pytest.mark.parametrize(("x", "weights"), [([0], [np.inf, np.nan]), ([np.inf, np.nan], [0])])
def test_a_lone_zero_makes_nan_in_a_convolution(bench, x, weights):
    x, weights = np.float32(x).reshape(1, -1, 1), np.float32(weights).reshape(-1, 1, 1)
    node = built(partial(graph.conv, weights=weights), x)
    assert np.isnan(computed(bench, node, x)).all()
    assert np.isnan(exact(node, x)).all()
