"""Devices that allocate less at once than a request needs."""

import numpy as np
import pytest

import trinn
from tests.compiler.plans import accesses, assert_right, placed, reasons
from tests.doubles import Eager, chain, dense, sample
from trinn import graph as g

LARGEST = 1000


def small_device(**config):
    return Eager(host_memory=False, largest_buffer=LARGEST, **config)


def fan(rows):
    """Five tensors of 16 bytes a row are alive together."""
    x = g.placeholder("x", np.float32, [rows, 4])
    return g.Graph([x], {f"y{seed}": dense(x, f"dense{seed}", seed) for seed in range(4)})


@pytest.mark.parametrize("alignment", [4, 64, 256])
@pytest.mark.parametrize("granularity", ["op", "auto"])
async def test_an_arena_is_split_into_buffers_that_the_device_allows(alignment, granularity):
    device, graph = small_device(alignment=alignment), fan("rows")
    async with trinn.open_runtime(backends=[device, "reference"]) as runtime:
        model = await runtime.load(graph, granularity=granularity, fallback=False)
        for rows in [1, 20, 21, 0, 31, LARGEST // 16, 2]:
            await assert_right(model, graph, {"x": sample(rows, 4)})
            (await accesses(model, {"x": sample(rows, 4)})).assert_safe()
        memory = runtime.statistics().backends["puppet"]
        assert memory.peak_bytes > 2 * LARGEST
        assert memory.constant_bytes + memory.pooled_bytes == sum(buffer.nbytes for buffer in device.buffers)
        await model.aclose()
        assert not device.buffers


async def test_an_arena_that_fits_stays_one_buffer():
    device = small_device()
    async with trinn.open_runtime(backends=[device, "reference"]) as runtime:
        model = await runtime.load(fan(8))
        weights = set(device.buffers)
        await model.run(sample(8, 4))
        assert len(device.buffers - weights) == 1


async def test_requests_that_fill_different_buffers_come_to_share_an_arena():
    """Two tensors of 28 rows share a buffer. Two of 33 take one each, and the first of those is smaller."""
    device = small_device()
    async with trinn.open_runtime(backends=[device, "reference"]) as runtime:
        model = await runtime.load(chain(1, shape=("rows", 4)))
        held = []
        for rows in [28, 33] * 3:
            await model.run(sample(rows, 4))
            held.append(set(device.buffers))
        assert held[0] != held[1] == held[2] == held[-1]


async def test_a_tensor_that_is_known_to_be_too_large_goes_to_the_next_backend():
    x = g.placeholder("x", np.float32, [1, 4])
    graph = g.Graph([x], {"y": g.softmax(dense(x, "wide", width=100))})
    async with trinn.open_runtime(backends=[small_device(), "reference"]) as runtime:
        model = await runtime.load(graph)
        await assert_right(model, graph, {"x": sample()})
        assert {("MatMul", "reference"), ("Softmax", "puppet")} <= set(placed(model))
        assert "at most 1,000 bytes, which is too few for float32 [4, 100]" in reasons(model)["MatMul"]


async def test_a_tensor_that_turns_out_too_large_fails_its_request_alone():
    graph = chain(2, shape=("rows", 4))
    async with trinn.open_runtime(backends=[small_device(), "reference"]) as runtime:
        model = await runtime.load(graph)
        with pytest.raises(trinn.MemoryLimitError, match=r"1,600 bytes in one piece.*at most 1,000"):
            await model.run(sample(100, 4))
        await assert_right(model, graph, {"x": sample(60, 4)})


async def test_state_may_grow_until_it_fills_a_buffer():
    x, past = g.placeholder("x", np.float32, [1, 16]), g.placeholder("past", np.float32, ["length", 16])
    present = g.concat([past, x], 0)
    graph = g.Graph([x, past], {"present": present, "y": g.reduce(present, "sum", [0])})
    async with trinn.open_runtime(backends=[small_device(), "reference"]) as runtime:
        model = await runtime.load(graph)
        handle = model.stateful({"past": "present"}, initial={"past": np.zeros((0, 16), np.float32)})
        sums = [(await handle.run(np.ones((1, 16), np.float32)))["y"][0] for _ in range(LARGEST // 64)]
        assert sums == list(range(1, 1 + LARGEST // 64))
