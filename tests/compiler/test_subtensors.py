"""Concats and Slices that copy nothing, and the reasons given for those that do."""

import numpy as np
import pytest

from tests.compiler.plans import accesses, assert_right, convolution, loaded, ops_of, reasons
from tests.doubles import Eager, dense, sample
from tests.support import OPENCL
from trinn import graph as g
from trinn.compiler.subtensors import MOST_NESTED


def inception(x, seed, widths):
    one, three, inner, pooled = widths
    squeezed = convolution(x, 8, seed=seed + 1)
    branches = [
        convolution(x, one, seed=seed),
        convolution(convolution(x, 8, seed=seed + 2), three, 3, seed + 3),
        g.concat([convolution(squeezed, inner, 3, seed + 4), convolution(squeezed, inner, 1, seed + 5)], 3),
        convolution(g.pool(x, "max", [3, 3], padding=1), pooled, seed=seed + 6),
        g.pool(x, "average", [3, 3], padding=1),
    ]
    return g.concat(branches, 3)


def inception_net(widths):
    x = g.placeholder("x", np.float32, ["batch", "height", "width", 8])
    return g.Graph([x], {"y": inception(inception(x * 0.1, 0, widths), 10, widths)})


@pytest.mark.parametrize("backend", ["cpu", OPENCL])
async def test_no_concat_of_an_inception_net_copies(backend):
    graph = inception_net((5, 7, 3, 6) if backend == "cpu" else (8, 12, 4, 8))
    async with loaded(graph, [backend], fallback=False) as model:
        assert "Concat" not in ops_of(model)
        assert [(each.op, each.reason) for each in model.explain().free] == [("Concat", "sub-tensors")] * 4
        for shape in [(1, 6, 5, 8), (2, 3, 9, 8), (0, 3, 3, 8)]:
            await assert_right(model, graph, {"x": sample(*shape)})
            (await accesses(model, {"x": sample(*shape)})).assert_safe()


@pytest.mark.parametrize("backend", ["cpu", OPENCL])
async def test_a_split_along_channels_copies_nothing(backend):
    x = g.placeholder("x", np.float32, [2, 4, 5, 16])
    halves = [g.slice_(x, [start], [start + 8], [3]) for start in (0, 8)]
    graph = g.Graph([x], {"y": convolution(halves[0], 4, 3), "z": convolution(halves[1], 4)})
    async with loaded(graph, [backend]) as model:
        assert "Slice" not in ops_of(model)
        await assert_right(model, graph, {"x": sample(2, 4, 5, 16)})


async def test_parts_along_a_leading_axis_may_be_reshaped_on_the_way_and_need_no_gaps():
    x = g.placeholder("x", np.float32, ["rows", 4])
    parts = [g.reshape(dense(x, name, seed), [1, -1, 2]) for seed, name in enumerate("ab")]
    graph = g.Graph([x], {"y": g.concat(parts, 1)})
    async with loaded(graph, [Eager(gaps=False)]) as model:
        assert ops_of(model) == ["MatMul", "MatMul"]
        assert [each.op for each in model.explain().free].count("Concat") == 1
        await assert_right(model, graph, {"x": sample(3, 4)})


@pytest.mark.parametrize(
    ("config", "build", "reason"),
    [
        ({"subtensor_alignment": None}, lambda x, a, b: g.concat([a, b], 2), "puppet has no sub-tensors"),
        ({"subtensor_alignment": 32}, lambda x, a, b: g.concat([a, b], 2), "aligned to 32 bytes"),
        ({"gaps": False}, lambda x, a, b: g.concat([a, b], 2), 'MatMul "a" cannot write rows with gaps'),
        ({}, lambda x, a, b: g.concat([a, b], 1), "parts along axis 1 are scattered"),
        ({}, lambda x, a, b: g.concat([a, x], 0), '"x" is an input'),
        ({}, lambda x, a, b: g.concat([a, a], 0), "an input appears twice"),
        ({}, lambda x, a, b: g.concat([a, b, g.softmax(b) * a], 2), "cannot read rows with gaps"),
        ({}, lambda x, a, b: g.slice_(a, [0], [4], [2], [2]), "it has a step"),
    ],
)
async def test_what_must_copy_says_why(config, build, reason):
    x = g.placeholder("x", np.float32, [2, 3, 4])
    graph = g.Graph([x], {"y": build(x, dense(x, "a"), dense(x, "b", 1))})
    async with loaded(graph, [Eager(**config)]) as model:
        said = reasons(model)
        assert reason in said.get("Concat", said.get("Slice"))
        await assert_right(model, graph, {"x": sample(2, 3, 4)})


async def test_a_long_chain_of_concats_is_copied_now_and_then():
    """Or planning each link would walk through all those before it."""
    x = g.placeholder("x", np.float32, [1, 4])
    y = g.softmax(x, 1)
    for link in range(2 * MOST_NESTED + 5):
        y = g.concat([y, x + (link + 1)], 1)
    graph = g.Graph([x], {"y": y})
    async with loaded(graph, ["cpu"]) as model:
        assert ops_of(model).count("Concat") == 2
        assert f"over {MOST_NESTED} deep" in reasons(model)["Concat"]
        await assert_right(model, graph, {"x": sample(1, 4)})
