"""Which tensors `precision="float16"` halves, and that the answers stay close."""

import dataclasses

import numpy as np
import pytest

import trinn
from tests.compiler.plans import placed
from trinn import graph
from trinn.backends.reference import ReferenceBackend
from trinn.graph import ops
from trinn.graph.ir import apply
from trinn.testing.case import sample, weights


class Halving(ReferenceBackend):
    """The reference, as a backend that wants float16 for all but the ops in `lacking`."""

    def __init__(self, *lacking):
        super().__init__()
        self.id, self._lacking = "halving", lacking

    def open(self, doorbell):
        super().open(doorbell)
        self.config = dataclasses.replace(self.config, half_precision=True)

    def supports(self, node):
        is_lacking = isinstance(node.op, self._lacking) and node.outputs[0].dtype == np.float16
        return "no float16" if is_lacking else super().supports(node)


class WithoutSigmoid(Halving):
    def supports(self, node):
        return "no sigmoid" if "sigmoid" in node.op.name else super().supports(node)


def dense(x, scale=1.0):
    return apply(ops.MatMul(), x, graph.constant(weights(8, 8, depth=8).array * np.float32(scale)))


def norm(x):
    return apply(ops.Normalize(1e-5), x, graph.constant(sample(8)), graph.constant(sample(8)))


def masked_attention(x):
    heads = graph.reshape(dense(x), (1, 4, 2, 4))
    everything_hidden = graph.constant(np.full(4, np.finfo(np.float32).min, np.float32))
    return apply(ops.Attention(0.5), heads, heads, heads, everything_hidden)


def masked_softmax(x):
    return dense(-apply(ops.Softmax(), dense(x) + graph.elementwise("max", x, 0.0) * -1e9))


def sum_of_large_squares(x):
    large = dense(x, scale=1000)
    return apply(ops.Reduce("sum"), large * large, graph.constant([0])) + large


def mean_of_large_squares(x):
    large = dense(x, scale=1000)
    return dense(large / graph.elementwise("sqrt", graph.reduce(large * large, "mean", [0])))


def variance_from_means(x):
    shifted = dense(x) + 20.0
    mean = graph.reduce(shifted, "mean", [1])
    return graph.reduce(shifted * shifted, "mean", [1]) - mean * mean


def mean_beside_large_numbers(x):
    return graph.concat([graph.reduce(dense(x), "mean", [1], keep_axes=True), x * 6e4], 1)


async def compared(build, backend):
    """The kind and the dtype of each operation in float16, whose answer is checked against float32's."""
    x, feed = graph.placeholder("x", np.float32, (4, 8)), sample(4, 8)
    source = graph.Graph([x], {"y": build(x)})
    async with trinn.open_runtime(backends=[backend, "reference"]) as runtime:
        half = await runtime.load(source, precision="float16")
        actual, expected = (await half.run(feed))["y"], (await (await runtime.load(source)).run(feed))["y"]
    assert actual.dtype == np.float32
    assert np.linalg.norm(actual - expected) < 5e-3 * np.linalg.norm(expected)
    steps = [step for actor in half.explain().actors for step in actor.operations if not step.transfer]
    return " ".join(f"{step.op.partition('(')[0]}:{step.output[5:7]}" for step in steps)


@pytest.mark.parametrize(
    ("build", "lacking", "plan"),
    [
        (lambda x: dense(norm(dense(x))), (), "Map:16 MatMul:16 Normalize:16 MatMul:16 Map:32"),
        (lambda x: graph.relu(dense(x * x)), (ops.Fused,), "Map:32 MatMul+Map:32"),
        (lambda x: dense(x * x), (), "Map:16 MatMul:16 Map:32"),
        (lambda x: dense(dense(x) * x), (), "Map:16 MatMul+Map:16 MatMul:16 Map:32"),
        (lambda x: dense(x) * x, (), "MatMul+Map:32"),
        (
            lambda x: dense(norm(dense(x))),
            (ops.Normalize,),
            "Map:16 MatMul:16 Map:32 Normalize:32 Map:16 MatMul:16 Map:32",
        ),
        (lambda x: dense(x, scale=1e6), (), "MatMul:32"),
        (norm, (), "Normalize:32"),
        (masked_attention, (), "Map:16 MatMul:16 Attention:16 Map:32"),
        (masked_softmax, (), "MatMul+Map:32 Softmax:32 Map:16 MatMul:16 Map:32"),
        (sum_of_large_squares, (), "Map:16 MatMul:16 Map:32 Reduce:32 Map:32"),
        (mean_of_large_squares, (), "Map:16 MatMul:16 Map:32 Reduce:32 Map:32 Map:16 MatMul:16 Map:32"),
        (
            lambda x: dense(graph.reduce(dense(x), "mean", [0], keep_axes=True)),
            (),
            "Map:16 MatMul:16 Reduce:16 MatMul:16 Map:32",
        ),
        (variance_from_means, (), "Map:16 MatMul:16 Map:32 Reduce:32 Map:32 Reduce:32 Map:32"),
        (mean_beside_large_numbers, (), "Map:16 MatMul:16 Map:32 Reduce:32 Map:32"),
        (
            lambda x: dense(graph.relu(norm(dense(x)))),
            (),
            "Map:16 MatMul:16 Normalize+Map:16 MatMul:16 Map:32",
        ),
        (lambda x: graph.relu(norm(dense(x))) * 6e4, (), "Map:16 MatMul:16 Map:32 Normalize+Map:32"),
        (lambda x: norm(dense(x)) * (x * 1e-9), (), "Map:16 MatMul:16 Normalize:16 Map:32"),
    ],
    ids=[
        "followers",
        "no-kernel",
        "map",
        "epilogue",
        "input-to-output",
        "island",
        "large-weights",
        "no-leader",
        "mask",
        "computed-mask",
        "squares",
        "mean-of-squares",
        "mean",
        "variance",
        "mean-in-concat",
        "norm-with-epilogue",
        "large-after-norm",
        "operand-after-norm",
    ],
)
async def test_what_is_halved(build, lacking, plan):
    assert await compared(build, Halving(*lacking)) == plan


def through_two_epilogues(state, x):
    inner = state + dense(x)
    return inner + dense(x, scale=0.5), dense(inner)


def also_into_a_product(state, x):
    flipped = -graph.transpose(graph.reshape(state, (8, 4)), (1, 0))
    return dense(x) - graph.reshape(graph.transpose(flipped, (1, 0)), (4, 8)), dense(flipped)


def as_a_bias(state, x):
    return apply(ops.MatMul(), x, graph.constant(sample(8, 8)), graph.gather(state, 0)), dense(x)


def through_a_float32_op(state, x):
    return graph.reduce(state + dense(x), "max", [0]), dense(x)


def through_a_mean(state, x):
    return graph.reduce(state + dense(x), "mean", [0]), dense(x)


def through_a_pool(state, x):
    return graph.pool(graph.reshape(state + dense(x), (1, 2, 2, 8)), "max", (2, 2)), dense(x)


def by_way_of_float64(state, x):
    return graph.cast(graph.gather(graph.cast(state + dense(x), np.float64), [1, 0]), np.float32), dense(x)


def beside_a_huge_product(state, x):
    return state + graph.elementwise("sigmoid", dense(x * 1e3, scale=1e3)), dense(x)


@pytest.mark.parametrize(
    "backend", [Halving(), pytest.param("opencl", marks=pytest.mark.opencl)], ids=["any", "opencl"]
)
@pytest.mark.parametrize(
    "build",
    [
        through_two_epilogues,
        also_into_a_product,
        as_a_bias,
        through_a_float32_op,
        through_a_mean,
        through_a_pool,
        by_way_of_float64,
        beside_a_huge_product,
    ],
)
async def test_state_that_passes_from_an_input_to_an_output_keeps_its_digits(backend, build):
    """float16 cannot add 1 to 4,096, so a running sum would stop there."""
    state, x = (graph.placeholder(name, np.float32, (4, 8)) for name in ("state", "x"))
    source = graph.Graph([state, x], dict(zip(["next", "y"], build(state, x), strict=True)))
    feeds = {"state": np.full((4, 8), 4097, np.float32), "x": sample(4, 8)}
    async with trinn.open_runtime(backends=[backend]) as runtime:
        half = await runtime.load(source, precision="float16")
        actual, expected = await half.run(feeds), await (await runtime.load(source)).run(feeds)
    assert "float16" in str(half.explain())
    np.testing.assert_allclose(actual["next"], expected["next"], rtol=0, atol=0.02)


async def test_a_backend_that_gains_nothing_stays_in_float32():
    assert await compared(lambda x: dense(norm(x)), "reference") == "Normalize:32 MatMul:32"


@pytest.mark.opencl
async def test_opencl_runs_in_float16(opencl_device):
    plan = await compared(lambda x: norm(dense(x) * x), "opencl")
    assert plan == "Map:16 MatMul+Map:16 Normalize:16 Map:32"


@pytest.mark.opencl
@pytest.mark.parametrize(
    ("build", "scale"),
    [
        (dense, 1e5),
        (lambda x: norm(dense(x, scale=1000)), 1000),
        (
            lambda x: dense(
                apply(ops.Normalize(1e-5), dense(x), *[graph.constant(np.full(8, 5e4, "f"))] * 2)
            ),
            1,
        ),
    ],
    ids=["input", "product", "norm"],
)
async def test_an_overflow_is_an_error_of_its_own_request(opencl_device, build, scale):
    x = graph.placeholder("x", np.float32, (4, 8))
    async with trinn.open_runtime(backends=["opencl"]) as runtime:
        model = await runtime.load(graph.Graph([x], {"y": build(x)}), precision="float16")
        with pytest.raises(trinn.KernelError, match=r"reached \d+, which float16 cannot hold"):
            await model.run(sample(4, 8) * np.float32(scale))
        assert not np.isfinite((await model.run(np.full((4, 8), np.inf, np.float32)))["y"]).any()


@pytest.mark.opencl
async def test_a_cast_of_the_model_is_no_twin_of_a_checked_conversion(opencl_device):
    a, x = (graph.placeholder(name, np.float32, (4, 8)) for name in "ax")
    outputs = {"cast": graph.cast(a, np.float16), "y": graph.matmul(x, np.eye(8, dtype=np.float32))}
    small, large = sample(4, 8), np.full((4, 8), 1e5, np.float32)
    async with trinn.open_runtime(backends=["opencl"]) as runtime:
        model = await runtime.load(graph.Graph([a, x], outputs), precision="float16")
        assert np.isinf((await model.run({"a": large, "x": small}))["cast"]).all()
        with pytest.raises(trinn.KernelError, match="float16 cannot hold"):
            await model.run({"a": small, "x": large})


@pytest.mark.opencl
async def test_a_size_that_float16_cannot_hold_is_an_error_too(opencl_device):
    x = graph.placeholder("x", np.float32, ("rows",))
    size = graph.reshape(graph.cast(apply(ops.ShapeOf(), x), np.float32), (1, 1))
    y = graph.matmul(size, np.full((1, 8), 0.01, np.float32))
    async with trinn.open_runtime(backends=["opencl"]) as runtime:
        model = await runtime.load(graph.Graph([x], {"y": y}), precision="float16")
        np.testing.assert_allclose((await model.run(np.zeros(700, np.float32)))["y"], 7, rtol=2e-3)
        with pytest.raises(trinn.KernelError, match="float16 cannot hold"):
            await model.run(np.zeros(70_000, np.float32))


async def test_an_expression_on_a_backend_without_float16_reads_float32():
    x = graph.placeholder("x", np.float32, (4, 8))
    source = graph.Graph([x], {"y": graph.elementwise("sigmoid", dense(x))})
    async with trinn.open_runtime(backends=[WithoutSigmoid(), "cpu"]) as runtime:
        model = await runtime.load(source, precision="float16")
        assert ("Map(sigmoid)", "cpu") in placed(model)


async def test_an_unknown_precision_is_refused():
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        with pytest.raises(ValueError, match="precision must be 'float32' or 'float16'"):
            await runtime.load("unread.onnx", precision="int8")
