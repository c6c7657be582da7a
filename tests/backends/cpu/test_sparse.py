"""Products that skip the zeros of a ReLU, or of padding."""

from functools import partial

import numpy as np
import pytest

import trinn
from tests.backends.cpu.support import around, assert_close, built, noise, run, with_epilogue
from trinn import graph
from trinn.backends.cpu.kernels.gemm import PANEL, ROWS
from trinn.backends.cpu.kernels.sparse import BLOCK_DEPTH, FEWEST_ROWS, may_skip_zeros, sparse_tiling
from trinn.graph import Node, relu
from trinn.graph.passes.fusion import fuse_maps

OUTPUTS = 3 * PANEL + 16


def sparse(*shape, density=0.1):
    return noise(*shape) * (np.random.default_rng(0).random(shape) < density)


def fed_by(activation, node):
    """`node`, whose first input seems to come from `activation`. Its contents are still the test's."""
    (x,) = fuse_maps(graph.Graph(node.inputs[:1], {"y": activation(node.inputs[0])})).outputs.values()
    x.name = "x0"
    fed = Node(node.op, (x, *node.inputs[1:]), node.sources)
    fed.outputs = node.outputs
    return fed


def convolution(x, outputs, window=(1, 1), groups=1, **options):
    weights = noise(outputs, *window, x.shape[-1] // groups)
    return built(partial(graph.conv, weights=weights, bias=noise(outputs), groups=groups, **options), x)


def skips_zeros(node):
    outputs, *_, channels = node.inputs[1].shape
    return may_skip_zeros(node, channels, outputs)


@pytest.mark.parametrize("channels", [32, 33, 39, *around(2 * BLOCK_DEPTH), 300])
@pytest.mark.parametrize("outputs", [*around(5 * PANEL), 6 * PANEL - 3, 7 * PANEL, OUTPUTS, 300])
def test_edges(cpu, channels, outputs):
    for width in (FEWEST_ROWS, FEWEST_ROWS + 1, 101):
        x = sparse(1, 1, width, channels)
        node = fed_by(relu, convolution(x, outputs))
        assert skips_zeros(node)
        assert_close(cpu, node, x)


@pytest.mark.parametrize("density", [0, 0.1, 0.6, 1])
def test_answers_are_those_of_the_dense_kernel(cpu, density):
    x = sparse(2, 13, 11, 140, density=density)
    x[0, :2] = noise(2, 11, 140)
    x[1, 4, 4, 69] = np.nan
    node = convolution(x, 4 * OUTPUTS + 2, (3, 2), groups=2, strides=2, padding=1)
    node = with_epilogue(node, lambda y, other: relu(y + other) * other, noise(*node.outputs[0].shape))
    np.testing.assert_array_equal(run(cpu, fed_by(relu, node), x)[0], run(cpu, node, x)[0])


@pytest.mark.parametrize("weights", [(200, OUTPUTS), (2, 200, OUTPUTS)])
def test_matmul(cpu, weights):
    x = sparse(2, 101, 200)
    node = fed_by(relu, built(partial(graph.matmul, b=noise(*weights), bias=noise(OUTPUTS)), x))
    assert may_skip_zeros(node, 200, OUTPUTS)
    assert_close(cpu, node, x)


def test_a_weight_that_is_not_finite_meets_the_zeros(cpu):
    x, weights = np.zeros((1, 5, 5, 32), np.float32), noise(OUTPUTS, 1, 1, 32)
    weights[5, 0, 0, 7] = np.inf
    node = fed_by(relu, built(partial(graph.conv, weights=weights), x))
    assert np.isnan(cpu.run(node, {"x0": x})[0][..., 5]).all()


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (relu, True),
        (lambda x: graph.reshape(relu(graph.reshape(x, [9, 32])), x.shape), True),
        (lambda x: x * x, False),
        (lambda x: graph.clip(x, 0, 6), True),
        (lambda x: graph.clip(x, -1, 1), False),
        (lambda x: x, False),
    ],
)
def test_zeros_are_looked_for_only_after_a_relu(activation, expected):
    assert skips_zeros(fed_by(activation, convolution(noise(1, 3, 3, 32), OUTPUTS))) == expected


@pytest.mark.parametrize("threads", [2, 16])
@pytest.mark.parametrize(("rows", "columns"), [(49, 512), (196, 256), (3136, OUTPUTS)])
def test_every_worker_gets_a_tile(rows, columns, threads):
    tiles = sparse_tiling(1, rows, columns, threads)
    assert tiles.down * tiles.across >= threads if threads == 2 or rows > 1000 else tiles is None


async def test_a_layer_does_not_skip_zeros_because_its_twin_may():
    x, weights = graph.placeholder("x", np.float32, (2 * FEWEST_ROWS, 64)), noise(2, 64, OUTPUTS)
    weights[1, 5, 7] = np.inf
    twins = {name: graph.matmul(relu(x), matrix) for name, matrix in zip("ab", weights, strict=True)}
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        model = await runtime.load(graph.Graph([x], twins), executor="linear")
        outputs = await model.run(np.zeros(x.shape, np.float32))
    assert not outputs["a"].any()
    assert np.isnan(outputs["b"][:, 7]).all()


@pytest.mark.parametrize("channels", [3, 40])
@pytest.mark.parametrize("width", [1, 2, *around(ROWS)])
@pytest.mark.parametrize(
    "geometry", [{"padding": 1}, {"padding": 1, "strides": 2}, {"padding": 4, "dilations": 4}]
)
def test_taps_that_meet_only_padding(cpu, channels, width, geometry):
    x = noise(1, 1, width, 2 * channels)
    assert_close(cpu, convolution(x, OUTPUTS, (3, 3), groups=2, **geometry), x)
    assert_close(cpu, convolution(x, OUTPUTS, (3, 3), **geometry), x)


@pytest.mark.parametrize("width", [1, *range(FEWEST_ROWS, 3 * FEWEST_ROWS, 5)])
def test_tiles_that_meet_only_padding(cpu, width):
    x = sparse(1, 1, 1, 64)
    assert_close(cpu, fed_by(relu, convolution(x, OUTPUTS, (1, 2), padding=[(0, 0), (0, width)])), x)
    assert_close(cpu, convolution(x, OUTPUTS, (1, 2), padding=[(0, 0), (2, 0)], strides=2), x)


async def test_a_weight_that_is_not_finite_meets_the_padding_though_its_twin_does_not():
    x, weights = graph.placeholder("x", np.float32, (1, 1, 16)), noise(2, OUTPUTS, 3, 16)
    weights[1, 7, 0, 5] = np.inf
    twins = {name: graph.conv(x, kernel, padding=1) for name, kernel in zip("ab", weights, strict=True)}
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        model = await runtime.load(graph.Graph([x], twins), executor="linear")
        outputs = await model.run(np.ones(x.shape, np.float32))
    assert np.isfinite(outputs["a"]).all()
    assert np.flatnonzero(np.isnan(outputs["b"])).tolist() == [7]
