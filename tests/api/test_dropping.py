"""A model is unloaded with its last reference, and needs no garbage collector for that."""

import signal
import tracemalloc

import numpy as np
import pytest
import trio

import trinn
from tests.bridges.support import ONES, PATIENCE, doubler, loops
from trinn import graph as g
from trinn.api.process import when_dropped
from trinn.graph import ops
from trinn.graph.ir import apply

pytestmark = pytest.mark.usefixtures("no_collector")


def in_use(runtime):
    statistics = runtime.statistics()
    return statistics.models, statistics.actors, sum(b.constant_bytes for b in statistics.backends.values())


def weighty(rows=4):
    x = g.placeholder("x", np.float32, ["rows", 4])
    return g.Graph([x], {"y": g.matmul(x, g.constant(np.ones((4, rows), np.float32)))})


async def is_unloaded(runtime):
    await trio.testing.wait_all_tasks_blocked(0.01)
    return in_use(runtime) == (0, 0, 0)


@pytest.fixture
async def runtime():
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        yield runtime


@pytest.mark.parametrize("batch", [None, trinn.Batch(max_size=2)])
async def test_a_dropped_model_is_unloaded(runtime, batch):
    model = await runtime.load(weighty(), batch=batch)
    await model.run(ONES)
    await model.run_all(iter([ONES]))
    assert not await is_unloaded(runtime)
    del model
    assert await is_unloaded(runtime)


def test_a_ctrl_c_while_something_is_dropped_is_not_lost(monkeypatch):
    usual = trio.lowlevel.TrioToken.run_sync_soon

    def interrupted(token, function, *arguments, **options):
        if function is print:
            signal.raise_signal(signal.SIGINT)
        else:
            usual(token, function, *arguments, **options)

    async def main():
        when_dropped(trio.CancelScope(), print)
        await trio.sleep(PATIENCE)

    monkeypatch.setattr(trio.lowlevel.TrioToken, "run_sync_soon", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trio.run(main)
    finally:
        signal.signal(signal.SIGINT, previous)


def look_up():
    rows = g.placeholder("rows", np.int64, ["n"])
    return g.Graph([rows], {"y": apply(ops.Gather(0), g.constant(np.ones((3, 64), np.float32)), rows)})


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("batch", [None, trinn.Batch(max_size=2, max_wait=0.001)], ids=["alone", "batched"])
@pytest.mark.parametrize("way", ["run", "run_all"])
@pytest.mark.parametrize(
    ("rows", "error"),
    [(np.array([7]), trinn.KernelError), (np.zeros(100_000, np.int64), trinn.MemoryLimitError)],
    ids=["bad index", "too large"],
)
async def test_a_failed_call_does_not_keep_its_model(backend, batch, way, rows, error):
    async with trinn.open_runtime(backends=[backend], memory_limit=1 << 20) as runtime:
        model = await runtime.load(look_up(), batch=batch)
        try:
            await (model.run(rows) if way == "run" else model.run_all([rows]))
        except error:
            del model
        assert await is_unloaded(runtime)


async def test_an_open_handle_or_stream_keeps_its_model(runtime):
    async with (await runtime.load(weighty())).stateful() as handle:
        assert not await is_unloaded(runtime)
        await handle.run(ONES)
    assert await is_unloaded(runtime)
    async with (await runtime.load(weighty())).stream([ONES]) as results:
        assert not await is_unloaded(runtime)
        assert len([outputs async for outputs in results]) == 1
    assert await is_unloaded(runtime)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
async def test_the_weights_are_returned_to_the_system(backend):
    async with trinn.open_runtime(backends=[backend]) as runtime:
        await (await runtime.load(weighty(1 << 18))).run(ONES)  # so that nothing is compiled while tracing
        tracemalloc.start()
        try:
            model = await runtime.load(weighty(1 << 18))
            await model.run(ONES)
            loaded, _ = tracemalloc.get_traced_memory()
            del model
            assert await is_unloaded(runtime)
            assert tracemalloc.get_traced_memory()[0] < 1 << 20 < 4 << 20 < loaded
        finally:
            tracemalloc.stop()


def test_a_blocking_runtime_lives_as_long_as_what_uses_it():
    before = set(loops())
    handle = trinn.sync.open_runtime(backends=["reference"]).load(doubler()).stateful()
    (loop,) = set(loops()) - before
    with handle.stream([ONES]) as results:
        del handle
        assert [outputs["y"].sum() for outputs in results] == [8]
    loop.join(PATIENCE)
    assert not loop.is_alive()


def test_a_blocking_model_is_unloaded_when_dropped():
    runtime = trinn.sync.open_runtime(backends=["reference"])
    model = runtime.load(weighty())
    runtime.load(weighty()).run(ONES)
    assert any(runtime.statistics().models == 1 for _ in range(1000))
    runtime.close()
    runtime.close()
    with pytest.raises(trinn.ClosedError):
        model.run(ONES)
