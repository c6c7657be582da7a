"""The memory planner, and the validator that checks it."""

import numpy as np
import pytest

from tests.compiler.plans import accesses, assert_right, loaded
from tests.doubles import Eager, StepKernel, chain, dense, sample
from trinn import graph as g
from trinn.compiler import memory
from trinn.errors import UnsupportedError

TENSOR = 64 * 4 * 4


def branches(count):
    x = g.placeholder("x", np.float32, [64, 4])
    ends = [g.reduce(dense(dense(x, f"a{n}", n), f"b{n}", n + 50), "max", [0]) for n in range(count)]
    return g.Graph([x], {f"y{n}": end for n, end in enumerate(ends)})


async def test_a_chain_needs_two_tensors_however_long_it_is():
    async with loaded(chain(30, shape=(64, 4)), [Eager()], granularity="op") as model:
        assert model.explain().memory["puppet"].arena == 2 * TENSOR


@pytest.mark.parametrize(("executor", "tensors"), [("linear", 3), ("dataflow", 9), ("parallel", 9)])
async def test_branches_share_bytes_only_where_their_order_is_fixed(executor, tensors):
    async with loaded(branches(4), [Eager()], granularity="op", executor=executor) as model:
        assert model.explain().memory["puppet"].arena // TENSOR == tensors
        (await accesses(model, {"x": sample(64, 4)})).assert_safe()


async def test_the_validator_catches_a_sequential_plan_under_dataflow_order(monkeypatch):
    monkeypatch.setattr(
        memory._Moment, "precedes", lambda one, other: one.operation.index < other.operation.index
    )
    async with loaded(branches(4), [Eager()], granularity="op") as model:
        with pytest.raises(AssertionError, match="live bytes are overwritten"):
            (await accesses(model, {"x": sample(64, 4)})).assert_safe()


async def test_a_workspace_of_unknown_size_is_packed_by_its_nominal_size(monkeypatch):
    """The last product's workspace is the largest block. It must not lie on top of the first result."""
    x = g.placeholder("x", np.float32, ["rows", 4])
    graph = g.Graph([x], {"y": dense(dense(dense(x, "wide", width=32), "narrow", width=4), "last")})

    def workspace(kernel, inputs, outputs):
        return 8 * outputs[0].nbytes if kernel.name == "last" else 0

    monkeypatch.setattr(StepKernel, "workspace", workspace)
    async with loaded(graph, [Eager()], executor="linear") as model:
        plan = await accesses(model, {"x": sample(64, 4)})
    plan.assert_safe()
    assert plan.arena_bytes == plan.peak_live_bytes() == 10 * TENSOR


@pytest.mark.parametrize("host_memory", [True, False])
@pytest.mark.parametrize("length", ["length", 128])
async def test_layers_that_outgrow_their_own_inputs_still_share_bytes(host_memory, length):
    """As in a decoder, each layer reads a cache. At nominal sizes its results fit where the last one was."""
    x = g.placeholder("x", np.float32, ["batch", 4])
    caches = [g.placeholder(f"cache{layer}", np.float32, [1, length, 4]) for layer in range(10)]
    y = x
    for layer, cache in enumerate(caches):
        y = dense(dense(y + g.reduce(cache, "max", [1]), f"up{layer}", width=32), f"down{layer}", width=4)
    feeds = {"x": sample(4096, 4)} | {cache.name: sample(1, 128, 4) for cache in caches}
    async with loaded(g.Graph([x, *caches], {"y": y}), [Eager(host_memory=host_memory)]) as model:
        plan = await accesses(model, feeds)
    assert plan.arena_bytes < 2 * 4096 * 32 * 4  # two of the wide results


async def test_a_kernel_that_refuses_the_nominal_sizes_still_runs_the_real_ones(monkeypatch):
    def workspace(kernel, inputs, outputs):
        if inputs[0].sizes[0] != 7:
            raise UnsupportedError("only seven rows will do")
        return 64

    graph = chain(2, shape=("rows", 4))
    monkeypatch.setattr(StepKernel, "workspace", workspace)
    async with loaded(graph, [Eager()]) as model:
        await assert_right(model, graph, {"x": sample(7, 4)})
