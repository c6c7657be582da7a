"""The TensorManager's pools and accounts."""

import gc
import math
import weakref

import numpy as np
import pytest
import trio.testing

import trinn
from tests.doubles import Eager, chain, dense, sample, settle
from trinn import graph as g
from trinn.actors import frames
from trinn.actors.ledger import IDLE_LEASES
from trinn.actors.tensor_manager import IDLE_SECONDS


def held(runtime):
    memory = runtime.statistics().backends["puppet"]
    return memory.live_bytes + memory.pooled_bytes


async def lull(clock):
    for _ in range(2):
        await trio.testing.wait_all_tasks_blocked()
        clock.jump(IDLE_SECONDS)
    await trio.testing.wait_all_tasks_blocked()


async def test_an_arena_is_used_again_and_statistics_match_the_backend():
    device = Eager()
    async with trinn.open_runtime(backends=[device]) as runtime:
        model = await runtime.load(chain(3))
        await model.run(sample())
        buffers = set(device.buffers)
        for _ in range(5):
            await model.run(sample())
        await settle()
        memory = runtime.statistics().backends["puppet"]
        assert device.buffers == buffers
        assert (memory.constant_bytes, memory.live_bytes) == (3 * 4 * 4 * 4, 0)
        assert (
            memory.peak_bytes == memory.constant_bytes + memory.pooled_bytes == sum(b.nbytes for b in buffers)
        )


@pytest.mark.parametrize(
    ("budget", "kept"), [(frames.SHAPES_BYTES, frames.MOST_SHAPES), (0, frames.FEWEST_SHAPES)]
)
async def test_a_thousand_shapes_take_bounded_memory(monkeypatch, budget, kept):
    monkeypatch.setattr(frames, "SHAPES_BYTES", budget)
    async with trinn.open_runtime(backends=[Eager()]) as runtime:
        model = await runtime.load(chain(2, shape=("rows", 4)))
        for rows in range(1, 1001):
            assert (await model.run(sample(rows, 4)))["y"].shape == (rows, 4)
        assert held(runtime) <= 1.25 * 3 * 1000 * 16
        gc.collect()
        assert (
            sum(
                type(item).__name__ == "Binding" and item.plan is model._compiled.networks[0].account.plan
                for item in gc.get_objects()
            )
            <= kept
        )


async def test_one_huge_input_does_not_keep_its_memory():
    async with trinn.open_runtime(backends=[Eager()]) as runtime:
        model = await runtime.load(chain(2, shape=("rows", 4)))
        await model.run(np.zeros((1 << 20, 4), np.float32))
        assert held(runtime) > 30e6
        for _ in range(IDLE_LEASES + 1):
            await model.run(sample())
        assert held(runtime) < 1000


async def test_an_arena_that_is_missed_is_kept_longer_but_not_for_ever(mock_clock):
    async with trinn.open_runtime(backends=[Eager()]) as runtime:
        model = await runtime.load(chain(2, shape=("rows", 4)))
        kept = []
        for _ in range(3):
            await model.run(np.zeros((1 << 20, 4), np.float32))
            for _ in range(3 * IDLE_LEASES):
                await model.run(sample())
            kept.append(held(runtime) > 30e6)
        assert kept == [False, False, True]
        for _ in range(8):
            mock_clock.jump(IDLE_SECONDS)
            await settle()
            await model.run(sample())
        assert held(runtime) < 1000


async def test_inline_requests_also_let_a_huge_arena_go():
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        model = await runtime.load(chain(1, shape=("rows", 4)))
        await model.run(sample())
        await model.run(np.zeros((1 << 20, 4), np.float32))
        for _ in range(IDLE_LEASES + 2):
            await model.run(sample())
        await settle()
        assert runtime.statistics().backends["cpu"].pooled_bytes < 1000


async def test_a_constant_that_two_nodes_read_is_stored_once_and_the_original_is_let_go():
    weights = sample(64, 64)
    x = g.placeholder("x", np.float32, [1, 64])
    shared = g.constant(weights)
    graph, original = g.Graph([x], {"y": g.matmul(g.matmul(x, shared), shared)}), weakref.ref(weights)
    async with trinn.open_runtime(backends=[Eager()]) as runtime:
        model = await runtime.load(graph)
        del weights, shared, graph
        assert original() is None
        assert model.explain().memory["puppet"].constants == 64 * 64 * 4


async def test_changing_an_array_after_loading_changes_nothing():
    table, x = sample(5, 4), g.placeholder("x", np.float32, [1, 4])
    order = np.array([4, 1])
    graph = g.Graph(
        [x], {"y": g.reshape(dense(x, "a"), g.constant(order)), "z": x + table, "t": g.constant(table)}
    )
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        model = await runtime.load(graph)
        expected = table.copy()
        table[...], order[...] = 0, (2, 2)
        outputs = await model.run(np.zeros((1, 4), np.float32))
    assert outputs["y"].shape == (4, 1)
    np.testing.assert_array_equal(outputs["z"], expected)
    np.testing.assert_array_equal(outputs["t"], expected)


@pytest.mark.parametrize(("rows", "kept"), [(4, 1), (1 << 20, 0)], ids=["a crowd", "huge inputs"])
async def test_pools_shrink_after_a_spike_that_nothing_follows(rows, kept, mock_clock):
    async with trinn.open_runtime(backends=[Eager()]) as runtime:
        model = await runtime.load(chain(2, shape=("rows", 4)))
        await model.run_all([np.zeros((rows, 4), np.float32)] * 4)
        pool = model._compiled.networks[0].account.pool
        assert len(pool) > 1
        await lull(mock_clock)
        assert len(pool) == kept
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline == math.inf
        assert (await model.run(sample()))["y"].shape == sample().shape


@pytest.mark.parametrize("ending", ["idling", "unloading"])
async def test_no_actor_keeps_a_freed_arena_alive(ending, mock_clock):
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        model = await runtime.load(chain(2, shape=("rows", 4)), granularity="op")
        await model.run(np.zeros((1 << 20, 4), np.float32))
        await trio.testing.wait_all_tasks_blocked()
        (buffer,) = model._compiled.networks[0].account.pool[0].buffers.values()
        memory = weakref.ref(buffer.handle.base)
        await (lull(mock_clock) if ending == "idling" else model.aclose())
        await trio.testing.wait_all_tasks_blocked()
        gc.collect()
        assert memory() is None


async def test_pools_shrink_after_a_request_that_ran_inline(mock_clock):
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        model = await runtime.load(chain(2))
        await model.run_all([sample()] * 4)
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(IDLE_SECONDS - 1)
        await model.run_all([sample()] * 4)
        await lull(mock_clock)
        assert len(model._compiled.networks[0].account.pool) == 1
