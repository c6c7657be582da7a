"""Sizes that depend on data, branches and loops, through the actors."""

import numpy as np
import pytest
import trio

import trinn
from tests.doubles import Eager, dense, named, sample
from tests.support import interpret
from trinn import graph as g
from trinn.graph import ops
from trinn.graph.control import Iteration, branch, loop
from trinn.graph.ir import apply, apply_all


@pytest.fixture(params=["cpu", "own memory"])
async def runtime(request):
    backend = "cpu" if request.param == "cpu" else Eager(host_memory=False)
    async with trinn.open_runtime(backends=[backend]) as runtime:
        yield runtime


def branches(x, condition):
    taken, other = (apply(ops.Switch(when), x, condition) for when in (True, False))
    return apply(ops.Merge(), condition, dense(taken, "then", width=3), dense(other, "else", 1, width=5))


async def check(model, graph, feeds):
    outputs, expected = await model.run(feeds), interpret(graph, feeds)
    for name, array in expected.items():
        np.testing.assert_allclose(outputs[name], array, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("granularity", ["auto", "op"])
async def test_only_the_chosen_branch_runs(granularity):
    x, flag = g.placeholder("x", np.float32, [1, 4]), g.placeholder("flag", np.bool_, [])
    graph, device = g.Graph([x, flag], {"y": branches(x, flag)}), Eager()
    async with trinn.open_runtime(backends=[device]) as runtime:
        model = await runtime.load(graph, granularity=granularity)
        for value, name in [(True, "then"), (False, "else"), (True, "then")]:
            device.ran.clear()
            await check(model, graph, {"x": sample(), "flag": np.array(value)})
            assert device.ran == [name, "Merge"]


async def test_a_computed_condition_or_size_ends_a_stage(runtime):
    x = g.placeholder("x", np.float32, ["rows", 4])
    positive = g.elementwise("less", 0, g.reduce(x, "sum", [0, 1]))
    count = g.reduce(g.cast(g.elementwise("less", 0, x), np.int64), "sum", [0, 1], keep_axes=True)
    head = g.slice_(g.reshape(x, [-1]), [0], g.reshape(count, [1]), [0])
    graph = g.Graph([x], {"y": branches(x, positive), "head": head * 2})
    model = await runtime.load(graph)
    assert {actor.stage for actor in model.explain().actors} == {0, 1}
    for seed in range(6):
        await check(model, graph, {"x": sample(1 + seed % 3, 4, seed=seed)})


async def test_a_small_input_may_decide_a_shape(runtime):
    x, shape = g.placeholder("x", np.float32, [12]), g.placeholder("shape", np.int64, [2])
    with named("fold", "Reshape"):
        graph = g.Graph([x, shape], {"y": g.softmax(g.reshape(x, shape))})
    model = await runtime.load(graph)
    for sizes in ([3, 4], [2, -1], [3, 4]):
        await check(model, graph, {"x": sample(12), "shape": np.array(sizes)})
    with pytest.raises(trinn.InputError, match=r'Reshape "fold": cannot reshape \[12\] to \[5, 2\]'):
        await model.run({"x": sample(12), "shape": [5, 2]})


async def test_an_input_of_unknown_rank(runtime):
    x = g.placeholder("x", np.float32, None)
    graph = g.Graph([x], {"y": g.relu(x) + 1, "shape": g.shape_of(x)})
    model = await runtime.load(graph)
    for shape in [(3,), (2, 1, 3), (0, 2)]:
        await check(model, graph, {"x": sample(*shape)})


def growing_loop(declared=(None,)):
    iteration, total = g.placeholder("iteration", np.int64, []), g.placeholder("total", np.float32, declared)
    step = g.placeholder("step", np.float32, [2])
    grown = g.concat([total, step * g.cast(iteration, np.float32)], 0)
    body = g.Graph(
        [iteration, total, step], {"go": g.constant(True), "total": grown, "sum": g.reduce(grown, "sum", [0])}
    )
    limit, x = g.placeholder("limit", np.int64, []), g.placeholder("x", np.float32, [2])
    with named("grow", "Loop"):
        last, sums = apply_all(ops.Loop(body, carried=1), limit, g.constant(True), x, x + 1)
    return g.Graph([limit, x], {"last": last * 2, "sums": sums})


@pytest.mark.parametrize("iterations", [0, 1, 5])
async def test_a_loop_carries_and_scans(runtime, iterations):
    await check(
        await runtime.load(growing_loop()), growing_loop(), {"limit": np.array(iterations), "x": sample(2)}
    )


async def test_a_carried_value_may_not_outgrow_its_declared_shape(runtime):
    model = await runtime.load(growing_loop(declared=(2,)))
    with pytest.raises(trinn.InputError, match=r'Loop "grow": a carried float32 \[2\] became \[4\]'):
        await model.run({"limit": 2, "x": sample(2)})


async def test_an_endless_loop_can_be_cancelled(runtime):
    model = await runtime.load(growing_loop())
    with trio.move_on_after(0.05) as scope:
        await model.run({"limit": 2**62, "x": sample(2)})
    assert scope.cancelled_caught
    assert (await model.run({"limit": 1, "x": sample(2)}))["last"].shape == (4,)


@pytest.mark.parametrize("step", [lambda x: x + 1, lambda x: x], ids=["with actors", "with none"])
async def test_closing_the_model_ends_an_endless_loop(runtime, step):
    x = g.placeholder("x", np.float32, [2])
    (y,) = loop(lambda iteration, carried, enter: Iteration([step(carried[0])]), [x])
    model = await runtime.load(g.Graph([x], {"y": y}))

    async def call():
        with pytest.raises(trinn.ClosedError, match="the model is closed"):
            await model.run(sample(2))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(call)
        await trio.sleep(0.01)
        await model.aclose()


async def test_a_loop_on_constants_stays_in_its_branch(runtime):
    x, flag = g.placeholder("x", np.float32, [2]), g.placeholder("flag", np.bool_, [])

    def endless(enter):
        return loop(lambda iteration, carried, enter: Iteration([carried[0] + 1]), [g.constant(sample(2))])

    (y,) = branch(flag, endless, lambda enter: [-enter(x)])
    model = await runtime.load(g.Graph([x, flag], {"y": y}))
    assert (await model.run({"x": [1, 2], "flag": False}))["y"].tolist() == [-1, -2]


async def test_a_long_range_takes_its_memory_from_the_arena():
    limit = g.placeholder("limit", np.int64, [])
    graph = g.Graph(
        [limit], {"y": g.reduce(apply(ops.Range(), g.constant(0), limit, g.constant(1)), "sum", [0])}
    )
    async with trinn.open_runtime(backends=["reference"], memory_limit=10**6) as runtime:
        model = await runtime.load(graph)
        assert [(await model.run(n))["y"] for n in (4, 1000, 1000)] == [6, 499500, 499500]
        with pytest.raises(trinn.MemoryLimitError):
            await model.run(10**8)
