"""Cancelling, failing and closing: each ends one request, and all memory comes back."""

import itertools
import threading

import numpy as np
import pytest
import trio

import trinn
from tests.doubles import Call, Eager, Puppet, chain, fork, sample, settle
from tests.support import interpret


def live_bytes(runtime):
    return sum(backend.live_bytes for backend in runtime.statistics().backends.values())


class AtStep(trio.abc.Instrument):
    def __init__(self, step, scope):
        self._steps, self._step, self._scope = itertools.count(), step, scope

    def after_task_step(self, task):
        if next(self._steps) == self._step:
            self._scope.cancel()


@pytest.mark.parametrize("step", range(12))
async def test_opening_a_runtime_may_be_cancelled_at_any_step(step):
    with trio.CancelScope() as scope:
        trio.lowlevel.add_instrument(AtStep(step, scope))
        async with trinn.open_runtime(backends=[Eager()]):
            while True:
                await trio.lowlevel.checkpoint()
    assert scope.cancelled_caught


async def test_cancelling_returns_at_once_and_frees_only_when_the_device_is_done(nursery):
    device = Puppet(overhead=5e-3)
    async with trinn.open_runtime(backends=[device]) as runtime:
        model = await runtime.load(chain(8))
        call = Call(nursery, model.run, sample())
        await device.step()
        call.scope.cancel()
        await settle()
        assert call.done and live_bytes(runtime) > 0
        await device.drain()
        assert device.ran == ["chain0"]
        assert live_bytes(runtime) == 0


async def test_cancelling_at_any_moment_harms_no_other_request(nursery):
    expected = interpret(fork(), {"x": sample()})["y"]
    async with trinn.open_runtime(backends=[Eager("one"), Eager("other", host_memory=False)]) as runtime:
        model = await runtime.load(fork(), granularity="op", pins={"right1": "other"})
        for ticks in itertools.count():
            victims = [Call(nursery, model.run, sample(seed=seed)) for seed in range(1, 7)]
            bystander = Call(nursery, model.run, sample())
            for _ in range(ticks):
                await trio.lowlevel.checkpoint()
            for victim in victims:
                victim.scope.cancel()
            await settle()
            np.testing.assert_allclose(bystander.result["y"], expected, rtol=1e-5)
            statistics = runtime.statistics()
            assert (live_bytes(runtime), statistics.requests_running, statistics.requests_waiting) == (
                0,
                0,
                0,
            )
            assert not any(actor._pending for actor in model._compiled.networks[0].actors)
            if all(victim.result for victim in victims):
                break
        assert ticks > 10


async def test_a_kernel_error_names_its_node_and_fails_that_request_alone(nursery):
    device = Puppet()
    async with trinn.open_runtime(backends=[device]) as runtime:
        model = await runtime.load(chain(3), granularity="op")
        doomed = Call(nursery, model.run, sample())
        await device.step()
        other = Call(nursery, model.run, sample())
        await device.step("chain1", error=RuntimeError("overheated"))
        await device.drain()
        assert type(doomed.error) is trinn.KernelError
        assert str(doomed.error) == 'chain: MatMul "chain1": RuntimeError: overheated'
        assert other.result and live_bytes(runtime) == 0


async def test_a_lost_device_fails_its_requests_and_leaves_the_others_running(nursery):
    device = Puppet("doomed")
    async with trinn.open_runtime(backends=[device, Eager()]) as runtime:
        model = await runtime.load(chain(3), granularity="op")
        other = await runtime.load(chain(3), backends=["puppet"])
        calls = [Call(nursery, model.run, sample()) for _ in range(6)]
        await settle()
        device.collect = lambda: device.jobs.clear() or 1 / 0
        await device.step()
        assert [type(call.error) for call in calls] == [trinn.DeviceError] * 6
        assert str(calls[0].error) == "chain: doomed: the device is lost (division by zero)"
        assert live_bytes(runtime) == 0
        assert await other.run(sample())
        assert await (await runtime.load(chain(3))).run(sample())


async def test_a_failed_allocation_fails_that_request_alone(monkeypatch):
    device = Eager(host_memory=False)
    async with trinn.open_runtime(backends=[device]) as runtime:
        model = await runtime.load(chain(2))
        with monkeypatch.context() as patch:
            patch.setattr(device, "allocate", lambda nbytes: np.empty(2**60, np.uint8))
            with pytest.raises(trinn.MemoryLimitError, match="chain: puppet cannot allocate"):
                await model.run(sample())
        assert all(backend.pooled_bytes == 0 for backend in runtime.statistics().backends.values())
        assert await model.run(sample())


async def test_closing_a_model_fails_its_requests_and_waits_for_the_device(nursery):
    device = Puppet()
    async with trinn.open_runtime(backends=[device]) as runtime:
        model = await runtime.load(chain(3), granularity="op")
        calls = [Call(nursery, model.run, sample()) for _ in range(6)]
        await settle()
        closing = Call(nursery, model.aclose)
        await settle()
        assert [type(call.error) for call in calls] == [trinn.ClosedError] * 6
        assert not closing.done
        await device.drain()
        assert closing.done and not device.buffers
        with pytest.raises(trinn.ClosedError, match="chain: the model is closed"):
            await model.run(sample())
        await model.aclose()


async def test_leaving_the_runtime_mid_run_fails_callers_outside_it(nursery):
    device = Puppet()
    async with trinn.open_runtime(backends=[device]) as runtime:
        model = await runtime.load(chain(3), granularity="op")
        calls = [Call(nursery, model.run, sample()) for _ in range(6)]
        await settle()
    assert [type(call.error) for call in calls] == [trinn.ClosedError] * 6
    assert not device.buffers
    with pytest.raises(trinn.ClosedError, match="the runtime is closed"):
        await runtime.load(chain(1))
    await model.aclose()


async def test_cancelling_a_load_at_any_moment_leaves_nothing():
    device = Eager()
    async with trinn.open_runtime(backends=[device]) as runtime:
        for ticks in itertools.count():
            async with trio.open_nursery() as nursery:
                call = Call(nursery, runtime.load, chain(3))
                await trio.sleep(ticks * 2e-4)
                call.scope.cancel()
            if call.result:
                await call.result.aclose()
            await settle()
            assert not device.buffers and runtime.statistics().backends["puppet"].constant_bytes == 0
            assert runtime.statistics().actors == 0
            if call.result:
                break


@pytest.mark.parametrize("backend", ["cpu", "reference"])
async def test_real_workers_survive_cancelling_and_end_with_the_runtime(backend):
    graph, x, before = chain(12, shape=(256, 128)), sample(256, 128), set(threading.enumerate())
    async with trinn.open_runtime(backends=[backend], threads=3) as runtime:
        model = await runtime.load(graph, granularity="op")
        expected = await model.run(x)
        for delay in np.linspace(0, 4e-3, 40):
            with trio.move_on_after(delay):
                await model.run_all([x] * 6)
            np.testing.assert_array_equal((await model.run(x))["y"], expected["y"])
        with trio.move_on_after(1e-3):
            await model.run_all([x] * 100)
    assert not [
        thread.name for thread in set(threading.enumerate()) - before if thread.name.startswith("trinn-")
    ]
    assert live_bytes(runtime) == 0


async def test_an_error_in_the_block_arrives_as_itself():
    with pytest.raises(KeyError) as caught:
        async with trinn.open_runtime(backends=["reference"]):
            try:
                raise ValueError("first")
            except ValueError:
                raise KeyError("second")  # noqa: B904
    assert type(caught.value.__context__) is ValueError


async def test_clean_up_can_use_a_runtime_that_is_being_cancelled():
    with trio.CancelScope() as scope:
        async with trinn.open_runtime(backends=[Eager()]) as runtime:
            model = await runtime.load(chain(1))
            scope.cancel()
            with trio.CancelScope(shield=True):
                farewell = await model.run(sample())
            await trio.lowlevel.checkpoint()
    assert scope.cancelled_caught and farewell


async def test_a_model_that_is_closing_as_the_runtime_ends(nursery):
    async with trinn.open_runtime(backends=[Puppet()]) as runtime:
        model = await runtime.load(chain(2))
        Call(nursery, model.run, sample())
        await settle()
        closing = Call(nursery, model.aclose)
        await settle()
    await settle()
    assert closing.done and closing.error is None


async def test_a_trace_that_fails_spoils_no_request_and_is_raised_at_the_end():
    def full_disk(event):
        raise OSError("no space")

    with pytest.raises(OSError, match="no space"):
        async with trinn.open_runtime(backends=[Eager()], trace=full_disk) as runtime:
            outputs = await (await runtime.load(chain(2))).run(sample())
    assert outputs
