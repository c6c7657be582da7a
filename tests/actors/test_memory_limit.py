"""`memory_limit`, across models, and under every mix of things that callers do."""

import contextlib
import random

import numpy as np
import pytest
import trio

import trinn
from tests.doubles import Call, Eager, Puppet, chain, fork, sample, settle, shuffle
from tests.support import interpret

ROWS = 256
WEIGHTS, ARENA = 2 * 64, 2 * ROWS * 16
GRAPH = chain(2, shape=("rows", 4))


def total(runtime, field):
    return sum(getattr(backend, field) for backend in runtime.statistics().backends.values())


async def test_requests_of_all_models_wait_their_turn_and_pools_give_way(nursery):
    device, limit = Puppet(), 2 * WEIGHTS + ARENA
    async with trinn.open_runtime(backends=[device], memory_limit=limit) as runtime:
        models = [await runtime.load(GRAPH) for _ in range(2)]
        calls = []
        for model in models * 2:
            calls.append(Call(nursery, model.run, sample(ROWS, 4)))
            await settle()
        for finished in range(1, 5):
            assert runtime.statistics().requests_running == 1
            await device.step()
            assert [call.result is not None for call in calls] == [True] * finished + [False] * (4 - finished)
        assert total(runtime, "peak_bytes") == limit


async def test_what_can_never_fit_is_refused_at_once(nursery):
    device = Puppet()
    async with trinn.open_runtime(backends=[device], memory_limit=WEIGHTS + ARENA) as runtime:
        model = await runtime.load(GRAPH)
        calls = [Call(nursery, model.run, sample(ROWS, 4)) for _ in range(2)]
        await settle()
        with pytest.raises(
            trinn.MemoryLimitError, match=r"chain: this request needs 16,384 bytes, but .* is 8,320"
        ):
            await model.run(sample(2 * ROWS, 4))
        with pytest.raises(trinn.MemoryLimitError, match="big: loading it needs 16,384 bytes"):
            await runtime.load(chain(1, "big", (1, 64)))
        await device.drain()
        assert all(call.result for call in calls)


async def test_a_load_waits_for_requests_to_give_back_its_room(nursery):
    device = Puppet()
    async with trinn.open_runtime(backends=[device], memory_limit=WEIGHTS + ARENA) as runtime:
        Call(nursery, (await runtime.load(GRAPH)).run, sample(ROWS, 4))
        loading = Call(nursery, runtime.load, GRAPH)
        while not runtime._system.manager._room_changed:
            await trio.sleep(0.001)
        await device.drain()
        while not loading.done:
            await trio.sleep(0.001)
        assert loading.result and total(runtime, "peak_bytes") == WEIGHTS + ARENA


async def test_pools_give_way_when_the_device_itself_is_full():
    class Small(Eager):
        def allocate(self, nbytes):
            if nbytes + sum(buffer.nbytes for buffer in self.buffers) > 2 * WEIGHTS + ARENA:
                raise MemoryError
            return super().allocate(nbytes)

    async with trinn.open_runtime(backends=[Small()]) as runtime:
        for model in [await runtime.load(GRAPH) for _ in range(2)] * 2:
            assert await model.run(sample(ROWS, 4))


@pytest.mark.parametrize("seed", range(12))
async def test_any_interleaving_with_room_for_one_request(seed):
    choices, devices = random.Random(seed), [Puppet("one", lanes=2), Puppet("other", host_memory=False)]
    right = interpret(fork(), {"x": sample()})["y"]
    models, answers, limit = [], [], 3 * 4 * 64 + 700

    async def load():
        options = {"executor": choices.choice(["parallel", "dataflow", "linear"]), "granularity": "op"}
        if len(models) < 3:
            models.append(await runtime.load(fork(), pins={"right1": "other"}, **options))

    async def unload():
        await models.pop(choices.randrange(len(models))).aclose()

    async def run():
        answers.append(await choices.choice(models).run(sample(), priority=choices.randrange(2)))

    async def stream():
        async with choices.choice(models).stream([sample()] * 5, in_flight=3) as results:
            for _ in range(choices.randrange(6)):
                answers.append(await anext(results))

    async def fail():
        await trio.lowlevel.checkpoint()
        for device in devices:
            for job in device.ready[:1]:
                device.end(job, RuntimeError("injected"))

    async def user():
        for _ in range(25):
            action = choices.choice([load, unload, fail, run, run, run, stream]) if models else load
            patience = choices.choice([1e-4, 2e-3, 30, 30])
            with trio.move_on_after(patience) as scope:
                with contextlib.suppress(trinn.ClosedError, trinn.KernelError, trinn.MemoryLimitError):
                    await action()
            assert not (scope.cancelled_caught and patience == 30), "a deadlock"
            assert sum(buffer.nbytes for device in devices for buffer in device.buffers) <= limit

    async with (
        trinn.open_runtime(backends=devices, memory_limit=limit) as runtime,
        trio.open_nursery() as outer,
    ):
        outer.start_soon(shuffle, devices, seed)
        async with trio.open_nursery() as users:
            for _ in range(4):
                users.start_soon(user)
        for model in models:
            await model.aclose()
        with trio.fail_after(30):
            while any(device.buffers for device in devices):
                await trio.sleep(0.001)
        await settle()
        assert [total(runtime, f"{kind}_bytes") for kind in ("constant", "live", "pooled")] == [0, 0, 0]
        assert runtime.statistics().actors == 0
        outer.cancel_scope.cancel()
    assert answers
    for outputs in answers:
        np.testing.assert_allclose(outputs["y"], right, rtol=1e-5)
