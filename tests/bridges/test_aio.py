import asyncio
import contextvars
import functools
import threading

import numpy as np
import pytest

import trinn
from tests.bridges.support import ONES, PATIENCE, Witness, accumulator, doubler, endless, loops

FOREVER = 2**62


def on_asyncio(test):
    """Gives the test a runtime and its `Witness`, and checks that no task or thread outlives it."""

    async def main():
        async with trinn.aio.open_runtime(backends=["reference"], policy=(witness := Witness())) as runtime:
            await test(runtime, witness)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    def run():
        before = loops()
        asyncio.run(main())
        assert set(loops()) <= set(before)

    return run


@on_asyncio
async def test_a_model_runs_explains_itself_and_closes(runtime, _):
    async with await runtime.load(doubler()) as model:
        answers = await asyncio.gather(*(model.run(ONES * value) for value in range(20)))
        assert [outputs["y"][0, 0] for outputs in answers] == list(range(0, 40, 2))
        answers = await model.run_all(ONES * value for value in range(3))
        assert [outputs["y"][0, 0] for outputs in answers] == [0, 2, 4]
        assert (model.explain().name, runtime.statistics().models) == ("doubler", 1)
        assert await runtime.run_sync(threading.get_ident) != threading.get_ident()
        with pytest.raises(trinn.InputError):
            await model.run(np.ones(3))
    with pytest.raises(trinn.ClosedError):
        await model.run(ONES)


@on_asyncio
async def test_steps_run_in_the_order_of_their_tasks(runtime, _):
    async with (await runtime.load(accumulator())).stateful({"state": "next"}) as handle:
        for _ in range(5):
            steps = await asyncio.gather(*(handle.run([digit]) for digit in range(1, 10)))
            assert steps[-1]["total"] == 123456789
            await handle.reset()


@on_asyncio
async def test_a_source_is_read_by_one_task_on_the_callers_loop_and_may_reuse_its_buffer(runtime, _):
    readers, buffer = set(), np.empty_like(ONES)

    async def camera():
        for value in range(9):
            readers.add(asyncio.current_task())
            buffer[...] = value
            await asyncio.sleep(0)
            yield buffer

    async with (await runtime.load(doubler())).stream(camera(), in_flight=4) as results:
        pairs = [(item[0, 0], outputs["y"][0, 0]) async for item, outputs in results.with_inputs()]
    assert pairs == [(value, 2 * value) for value in range(9)]
    assert [reader.get_loop() for reader in readers] == [asyncio.get_running_loop()]
    assert results.statistics().delivered == 9


@on_asyncio
async def test_map_runs_its_function_on_the_callers_loop_and_in_its_context(runtime, _):
    model, factor = await runtime.load(doubler()), contextvars.ContextVar("factor")
    together = asyncio.Barrier(3)
    factor.set(10)

    async def function(value):
        await together.wait()
        return (await model.run(ONES * value))["y"][0, 0] * factor.get()

    async with trinn.aio.map(function, range(6), in_flight=3) as results:
        assert [result async for result in results] == [0, 20, 40, 60, 80, 100]


@on_asyncio
async def test_errors_of_functions_and_sources_arrive_as_themselves(*_):
    async def source():
        for value in (1, 0, None):
            yield value
        raise KeyError

    async def invert(value):
        if value is None:
            raise asyncio.CancelledError
        return 1 / value

    with pytest.raises(ZeroDivisionError):
        async with trinn.aio.map(invert, source()) as results:
            [result async for result in results]
    kinds = []
    with pytest.raises(KeyError):
        async with trinn.aio.map(invert, source(), errors="return") as results:
            async for result in results:
                kinds.append(type(result))
    assert kinds == [float, ZeroDivisionError, RuntimeError]


@on_asyncio
async def test_leaving_a_map_cancels_its_tasks_and_waits_for_their_clean_up(*_):
    cleaned, waiting = [], asyncio.Barrier(4)

    async def hang(name):
        try:
            await waiting.wait()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(name)

    async def source():
        yield "first"
        yield "second"
        await hang("source")

    async with trinn.aio.map(hang, source()) as results:
        await waiting.wait()
    assert sorted(cleaned) == ["first", "second", "source"]
    assert results.statistics().cancelled == 2
    with pytest.raises(trinn.ClosedError):
        await anext(results)


@on_asyncio
async def test_cancelling_a_task_stops_its_request(runtime, witness):
    model = await runtime.load(endless())
    task = asyncio.create_task(model.run(FOREVER))
    await asyncio.to_thread(witness.wait)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await model.run(FOREVER)
    assert (await model.run(3))["total"] == 3


@on_asyncio
async def test_cancelling_the_task_that_holds_a_runtime_closes_it(*_):
    witness, held = Witness(), []

    async def hold():
        async with trinn.aio.open_runtime(backends=["reference"], policy=witness) as runtime:
            held.append(runtime)
            await (await runtime.load(endless())).run(FOREVER)

    task = asyncio.create_task(hold())
    await asyncio.to_thread(witness.wait)
    while task.cancel():  # again and again, as anyio does
        await asyncio.sleep(0)
    assert task.cancelled()
    assert held[0].statistics().actors == 0


@on_asyncio
async def test_a_call_that_beats_its_cancellation_stands_and_the_next_await_is_cancelled(runtime, _):
    loop, task, cancelled = asyncio.get_running_loop(), asyncio.current_task(), threading.Event()

    def beat(cancel):
        loop.call_soon_threadsafe(lambda: (cancel(), cancelled.set()))
        return cancelled.wait(PATIENCE)

    assert await runtime.run_sync(beat, task.cancel)
    with pytest.raises(asyncio.CancelledError):
        await asyncio.sleep(PATIENCE)
    assert task.uncancel() == 0

    cancelled.clear()
    async with asyncio.timeout(None) as timeout:
        assert await runtime.run_sync(beat, functools.partial(timeout.reschedule, 0))
    await asyncio.sleep(0.01)  # the timeout is over, and must not strike here


@on_asyncio
async def test_steps_and_results_are_never_lost_to_a_timeout(runtime, _):
    handle = (await runtime.load(accumulator())).stateful({"state": "next"})

    async def impatiently(function, *args):
        for attempt in range(1000):
            try:
                async with asyncio.timeout(attempt * 1e-4):
                    return await function(*args)
            except TimeoutError:
                pass
        raise AssertionError("it never got through")

    totals = [(await impatiently(handle.run, [digit]))["total"] for digit in range(1, 10)]
    assert totals[-1] == 123456789
    async with trinn.aio.map(lambda value: asyncio.sleep(0, value), range(30), in_flight=1) as results:
        assert [await impatiently(anext, results) for _ in range(30)] == list(range(30))


@on_asyncio
async def test_loops_in_other_threads_share_a_model(runtime, _):
    model = await runtime.load(doubler())
    answers = await asyncio.gather(*(asyncio.to_thread(asyncio.run, model.run(ONES * n)) for n in range(4)))
    assert [outputs["y"][0, 0] for outputs in answers] == [0, 2, 4, 6]
