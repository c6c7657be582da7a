"""`trinn.map` and `model.stream`, in virtual time wherever time matters."""

import itertools
import queue
import threading

import numpy as np
import pytest
import trio

import trinn
from tests.doubles import Puppet, chain, sample, settle
from trinn.testing import SimulatedBackend


async def ticking(count, period):
    for number in range(count):
        yield number
        await trio.sleep(period)


async def slowly(item):
    await trio.sleep(1)
    return item


def counts(results):
    s = results.statistics()
    assert s.submitted == s.delivered + s.dropped + s.failed + s.cancelled + s.pending
    return s.delivered, s.dropped, s.failed, s.cancelled, s.pending


async def test_results_keep_their_order_while_items_overlap(autojump_clock):
    async def later_is_quicker(item):
        await trio.sleep(5 - item)
        return item * 10

    async with trinn.map(later_is_quicker, [*range(5)], in_flight=5) as results:
        assert [pair async for pair in results.with_inputs()] == [(n, n * 10) for n in range(5)]
        assert [each async for each in results] == []
    assert trio.current_time() == 5


async def test_a_slow_consumer_stops_the_source(autojump_clock):
    async with trinn.map(slowly, ticking(100, 0), in_flight=3) as results:
        await trio.sleep(10)
        assert results.statistics().submitted == 3
        await anext(results)
        await trio.sleep(10)
        assert counts(results) == (1, 0, 0, 0, 3)
    assert counts(results) == (1, 0, 0, 3, 0)
    with pytest.raises(trinn.ClosedError):
        await anext(results)


@pytest.mark.parametrize(
    ("overflow", "expected"),
    [("wait", list(range(8))), ("drop_oldest", [0, 3, 6, 7]), ("drop_newest", [0, 1, 4, 7])],
)
async def test_overflow_drops_at_the_entrance_and_counts_each(autojump_clock, overflow, expected):
    started = []

    async def noted(item):
        started.append(item)
        return await slowly(item)

    async with trinn.map(noted, ticking(8, 0.3), in_flight=1, overflow=overflow) as results:
        assert [each async for each in results if counts(results)] == started == expected
    assert counts(results) == (len(expected), 8 - len(expected), 0, 0, 0)


async def test_a_source_ten_times_too_fast_keeps_latency_within_twice_the_models(autojump_clock):
    async def camera():
        async for _ in ticking(300, 0.1001):
            yield sample()

    async with trinn.open_runtime(backends=[SimulatedBackend(cost=1.0)]) as runtime:
        model = await runtime.load(chain(1))
        async with model.stream(camera(), in_flight=1, overflow="drop_oldest") as results:
            delivered = len([outputs async for outputs in results])
    assert counts(results) == (delivered, 300 - delivered, 0, 0, 0)
    assert 1 <= results.statistics().latency_p50 <= results.statistics().latency_p99 <= 2


async def reciprocal(item):
    await trio.lowlevel.checkpoint()
    return 1 / item


async def test_an_error_arrives_as_itself_in_its_place(autojump_clock):
    seen = []
    with pytest.raises(ZeroDivisionError):
        async with trinn.map(reciprocal, [1, 2, 0, 0, 4], in_flight=5) as results:
            await trio.sleep(1)
            async for each in results:
                seen.append(each)
    assert (seen, counts(results)) == ([1, 0.5], (2, 0, 1, 2, 0))


async def test_errors_can_be_returned():
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        model = await runtime.load(chain(1))
        async with model.stream([sample(), sample(3), {"x": sample()}], errors="return") as results:
            pairs = [pair async for pair in results.with_inputs()]
    assert [(type(item), type(result)) for item, result in pairs] == [
        (np.ndarray, dict),
        (np.ndarray, trinn.InputError),
        (dict, dict),
    ]
    assert counts(results) == (2, 0, 1, 0, 0)


@pytest.mark.parametrize("errors", ["raise", "return"])
async def test_an_error_of_the_source_follows_the_results_before_it(errors):
    def broken():
        yield from (1, 2)
        raise OSError("unplugged")

    seen = []
    with pytest.raises(OSError, match="unplugged"):
        async with trinn.map(reciprocal, broken(), errors=errors) as results:
            async for each in results:
                seen.append(each)
    assert seen == [1, 0.5]


async def test_a_cancelled_wait_loses_nothing(autojump_clock):
    async with trinn.map(slowly, [7, 8]) as results:
        with trio.move_on_after(0.5):
            await anext(results)
        await trio.sleep(2)
        with trio.move_on_after(0):
            await anext(results)
        assert [each async for each in results] == [7, 8]


async def test_a_sync_source_is_read_in_a_thread_and_may_hang():
    threads, release = set(), threading.Event()

    def camera():
        threads.add(threading.current_thread())
        yield 1
        release.wait(60)

    async with trinn.map(reciprocal, camera()) as results:
        assert await anext(results) == 1
    release.set()
    assert threading.current_thread() not in threads


async def test_map_copies_bare_arrays(autojump_clock):
    async def camera():
        frame = np.zeros(1)
        for frame[0] in range(4):
            yield frame

    async with trinn.map(slowly, camera()) as results:
        assert [frame.item() async for frame in results] == [0, 1, 2, 3]


async def test_leaving_early_cancels_inside_the_model():
    device = Puppet(overhead=5e-3)
    async with trinn.open_runtime(backends=[device]) as runtime:
        model = await runtime.load(chain(4))
        async with model.stream(itertools.repeat(sample()), in_flight=3) as results:
            while results.statistics().submitted < 3:
                await trio.sleep(0.001)
            await settle()
        await device.drain()
        assert (device.ran, counts(results)) == ([], (0, 0, 0, 3, 0))
        assert runtime.statistics().backends["puppet"].live_bytes == 0


@pytest.mark.parametrize("options", [{"in_flight": 0}, {"overflow": "drop"}, {"errors": "ignore"}])
def test_wrong_options(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        trinn.map(slowly, [], **options)


async def test_idle_sync_sources_leave_trios_threads_alone():
    trio.to_thread.current_default_thread_limiter().total_tokens = 1
    idle = queue.SimpleQueue()
    async with trinn.map(reciprocal, iter(idle.get, None)):
        await settle()
        async with trinn.open_runtime(backends=["reference"]) as runtime:
            assert await (await runtime.load(chain(1))).run(sample())
    idle.put(None)


async def test_a_generators_clean_up_is_not_cut_short(autojump_clock):
    closed = []

    async def camera():
        try:
            yield 1
            yield 2
        finally:
            await trio.sleep(1)
            closed.append(True)

    async with trinn.map(slowly, camera(), in_flight=1) as results:
        await trio.sleep(5)
        assert results.statistics().submitted == 1
    assert closed


async def test_a_closed_model_ends_a_stream_that_returns_errors():
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        model = await runtime.load(chain(1))
        with pytest.raises(trinn.ClosedError):
            async with model.stream(itertools.repeat(sample()), errors="return") as results:
                async for _ in results:
                    await model.aclose()
