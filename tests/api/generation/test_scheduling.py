"""Callers join, leave, share pages and give way, and none gets a wrong token."""

import gc
import random

import numpy as np
import pytest
import trio
from onnx import numpy_helper

import trinn
from tests.decoders import VOCABULARY, collect, grouped, prompt_of, write_folder
from tests.doubles import Call, settle
from tests.support import OPENCL
from trinn import graph
from trinn.actors.generation import scheduler
from trinn.actors.recorder import Recorder
from trinn.backends.cpu.backend import CpuBackend
from trinn.backends.doorbell import ring

PAGE_BYTES = 2 * 16 * 2 * 32 * 4


def steps_in(events):
    return [event["args"] for event in events if event["cat"] == "step" and event["ph"] == "b"]


async def limit_for(folder, pages, copies=1):
    """Room for the weights, and for so many pages or as many bytes of a step."""
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        weights = (await runtime.load_generator(folder)).explain().memory["cpu"].constants
    return copies * weights + pages * PAGE_BYTES


class RankingCpu(CpuBackend):
    """Notes the ranks that it is given, and reports no task's end while it `is_held`."""

    def __init__(self):
        super().__init__(threads=1)
        self.ranks, self.is_held = {}, False

    def open(self, doorbell):
        super().open(doorbell)
        self.doorbell = doorbell

    def can_run_inline(self, task):
        return False

    def prioritize(self, token, rank):
        super().prioritize(token, rank)
        self.ranks[token] = rank

    def collect(self):
        return [] if self.is_held else super().collect()

    async def first_tasks(self):
        while not self.ranks:
            await settle()
        await trio.testing.wait_all_tasks_blocked(0.01)
        return set(self.ranks)


@pytest.mark.parametrize("seed", range(3))
async def test_with_few_pages_no_caller_hangs_or_errs_and_no_page_leaks(seed, folder, judge):
    rng, limit, common = random.Random(seed), await limit_for(folder, 16), prompt_of(64)

    async def caller(prompt, count, read, priority, delay):
        while sum(generator.statistics().batch_sizes.values()) < delay and generator.statistics().pages_used:
            await trio.sleep(0.002)
        tokens = []
        async with generator.generate(prompt, max_tokens=count, priority=priority, ignore_eos=True) as stream:
            while len(tokens) < min(read, count):
                with trio.move_on_after(rng.choice([0, 1e-4, 60])):
                    tokens.append(await anext(stream))
        if tokens:
            judge.check(prompt, tokens)

    async with trinn.open_runtime(backends=["cpu"], memory_limit=limit) as runtime:
        generator = await runtime.load_generator(folder)
        async with trio.open_nursery() as nursery:
            for number in range(24):
                prompt = common[: rng.choice([0, 20, 64])] + prompt_of(rng.randint(1, 40), number)
                sizes = rng.randint(1, 50), rng.choice([0, 3, 99, 99]), rng.randint(0, 2), rng.randint(0, 120)
                nursery.start_soon(caller, prompt, *sizes)
        after = generator.statistics()
        assert (after.sequences_running, after.sequences_waiting, after.pages_used) == (0, 0, 0)
        assert after.preemptions
        assert after.tokens_reused
        assert runtime.statistics().backends["cpu"].peak_bytes <= limit
        await generator.aclose()
        memory = runtime.statistics().backends["cpu"]
        assert (memory.constant_bytes, memory.live_bytes, memory.pooled_bytes) == (0, 0, 0)


async def test_only_a_sequence_that_could_not_run_alone_fails(folder, judge):
    async def too_long():
        with pytest.raises(trinn.MemoryLimitError, match="the cache of 300 tokens needs"):
            await collect(generator, prompt_of(300))

    async with trinn.open_runtime(backends=["cpu"], memory_limit=await limit_for(folder, 12)) as runtime:
        generator = await runtime.load_generator(folder)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(too_long)
            judge.check(prompt_of(100), await collect(generator, prompt_of(100), 70))


async def test_an_idle_generator_gives_its_cache_to_another_model(folder, judge):
    x, big = graph.placeholder("x", np.float32, ["n"]), np.ones(11 * PAGE_BYTES // 4, np.float32)
    async with trinn.open_runtime(backends=["cpu"], memory_limit=await limit_for(folder, 24)) as runtime:
        generator, other = (
            await runtime.load_generator(folder),
            await runtime.load(graph.Graph([x], {"y": -x})),
        )
        for _ in range(2):
            judge.check(prompt_of(90), await collect(generator, prompt_of(90), 4))
            assert (await other.run(big))["y"][0] == -1
        assert generator.statistics().tokens_reused == 0


@pytest.mark.parametrize(
    ("rival", "priority"), [("generator", -1), ("generator", 0), ("request", -1), ("request", 0), ("load", 0)]
)
async def test_what_cannot_fit_beside_a_cache_takes_its_turn(rival, priority, folder, judge):
    x, big = graph.placeholder("x", np.float32, ["n"]), np.ones(7 * PAGE_BYTES // 4, np.float32)
    limit = await limit_for(folder, 20, copies=2 if rival == "generator" else 1)
    async with trinn.open_runtime(backends=["cpu"], memory_limit=limit) as runtime:
        generator = await runtime.load_generator(folder)
        other = await (
            runtime.load_generator(folder)
            if rival == "generator"
            else runtime.load(graph.Graph([x], {"y": -x}))
        )
        async with generator.generate(
            prompt_of(200), max_tokens=20, ignore_eos=True, priority=priority
        ) as it:
            tokens = [await anext(it)]
            if rival == "generator":
                judge.check(prompt_of(180), await collect(other, prompt_of(180), 3))
            elif rival == "request":
                assert (await other.run(big))["y"][0] == -1
            else:
                weights = graph.constant(np.arange(2 * big.size, dtype=np.float32))
                await (await runtime.load(graph.Graph([x], {"y": x + weights}))).aclose()
            if rival != "load":  # which takes long enough for the stream to end
                assert generator.statistics().preemptions == (priority < 0)
            judge.check(prompt_of(200), tokens + [token async for token in it])
        assert runtime.statistics().backends["cpu"].peak_bytes <= limit


async def test_generators_that_fit_only_one_at_a_time_all_finish(folder, judge):
    rng, limit = random.Random(0), await limit_for(folder, 14, copies=3)

    async def caller(generator, prompt, priority, patience):
        with trio.move_on_after(patience):
            judge.check(prompt, await collect(generator, prompt, 12, priority=priority))

    async with trinn.open_runtime(backends=["cpu"], memory_limit=limit) as runtime:
        generators = [await runtime.load_generator(folder) for _ in range(3)]
        async with trio.open_nursery() as nursery:
            for number in range(12):
                prompt, patience = prompt_of(rng.randint(1, 160), number), rng.choice([0.01, np.inf, np.inf])
                nursery.start_soon(caller, rng.choice(generators), prompt, rng.randint(0, 2), patience)
                await trio.sleep(0.002)
        assert not any(each.statistics().pages_used for each in generators)
        assert runtime.statistics().backends["cpu"].peak_bytes <= limit


@pytest.mark.parametrize("backend", ["cpu", OPENCL])
async def test_the_cache_keeps_its_contents_as_it_grows(backend, folder, judge, monkeypatch):
    monkeypatch.setattr(scheduler, "KEPT_BYTES", 0)
    async with trinn.open_runtime(backends=[backend]) as runtime:
        generator = await runtime.load_generator(folder)
        judge.check(prompt_of(47), await collect(generator, prompt_of(47), 60))
        assert generator.statistics().tokens_computed == 106


async def test_nothing_is_bound_again_from_token_to_token(generator, monkeypatch):
    await collect(generator, [1], 2)
    for method in ("record", "relocate"):
        monkeypatch.delattr(Recorder, method)
    assert len(await collect(generator, [2], 100)) == 100


async def test_a_common_prefix_is_computed_once(generator, judge):
    async def one(prompt):
        judge.check(prompt, await collect(generator, prompt, 1))

    async with trio.open_nursery() as nursery:
        for number in range(5):
            nursery.start_soon(one, [*prompt_of(320), number])
    await one(prompt_of(320))  # its last page is computed again, for the logits
    after = generator.statistics()
    assert (after.tokens_computed, after.tokens_reused) == (320 + 5 + 16, 4 * 320 + 304)


async def test_a_long_prompt_goes_in_chunks_beside_a_stream_that_nobody_reads(folder, judge):
    events = []
    async with trinn.open_runtime(backends=["cpu"], trace=events.append) as runtime:
        generator = await runtime.load_generator(folder)
        async with generator.generate([1], max_tokens=200, ignore_eos=True) as unread:
            first = await anext(unread)
            judge.check(prompt_of(400), await collect(generator, prompt_of(400), 1))
            judge.check([1], [first] + [token async for token in unread])
    assert [step["tokens"] for step in steps_in(events) if step["sequences"] == 2] == [65] * 6 + [17]


async def test_a_higher_priority_goes_first(generator, monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_SEQUENCES", 1)
    ended = []

    async def one(priority):
        await collect(generator, [priority], 30, priority=priority)
        ended.append(priority)

    async with trio.open_nursery() as nursery:
        for priority in (0, 2, 1, 3):
            nursery.start_soon(one, priority)
    assert ended == [3, 2, 1, 0]


@pytest.mark.parametrize("policy", [None, lambda firing: -firing.priority], ids=["plain", "policy"])
@pytest.mark.parametrize("urgent", ["sequence", "claim"])
async def test_a_starved_step_takes_the_priority_of_what_waits_for_it(nursery, folder, judge, urgent, policy):
    x, big = graph.placeholder("x", np.float32, ["n"]), np.ones(7 * PAGE_BYTES // 4, np.float32)
    device, limit = RankingCpu(), await limit_for(folder, 20)
    async with trinn.open_runtime(backends=[device], policy=policy, memory_limit=limit) as runtime:
        generator, model = (
            await runtime.load_generator(folder),
            await runtime.load(graph.Graph([x], {"y": -x})),
        )
        device.is_held = True
        lesser = Call(nursery, collect, generator, prompt_of(200), 3)
        step = await device.first_tasks()
        bystander = Call(nursery, model.run, big[:1], priority=5)
        await settle()
        (rival,) = set(device.ranks) - step
        assert device.ranks[rival] < min(map(device.ranks.get, step))
        work = (collect, generator, [1], 1) if urgent == "sequence" else (model.run, big)
        waiting = Call(nursery, *work, priority=10)
        await settle()
        assert max(map(device.ranks.get, step)) < device.ranks[rival]
        device.is_held = False
        ring(device.doorbell)
        while not (lesser.done and bystander.done and waiting.done):
            await settle()
    assert waiting.result and bystander.result
    judge.check(prompt_of(200), lesser.result)


async def test_leaving_frees_the_pages_at_once(generator):
    async with generator.generate(prompt_of(40), ignore_eos=True) as tokens:
        await anext(tokens)
        assert generator.statistics().pages_used == 3
    assert generator.statistics().pages_used == 0
    with pytest.raises(trinn.ClosedError):
        await anext(tokens)


@pytest.mark.parametrize("fault", ["NaN", "out of range"])
async def test_one_callers_fault_fails_no_other(fault, tmp_path, judge):
    model = grouped()
    table = next(each for each in model.graph.initializer if each.dims[:1] == [VOCABULARY])
    rows = numpy_helper.to_array(table).copy()
    rows[-1] = np.nan
    table.CopyFrom(numpy_helper.from_array(rows if fault == "NaN" else rows[:-1], table.name))

    async def faulty():
        with pytest.raises(trinn.KernelError, match=fault):
            await collect(generator, [1, VOCABULARY - 1])

    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        generator = await runtime.load_generator(write_folder(tmp_path, model))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(faulty)
            judge.check(prompt_of(20), await collect(generator, prompt_of(20), 8))
        judge.check([2], await collect(generator, [2], 8))  # on pages that held NaN


async def test_too_many_callers_are_refused(folder):
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        generator = await runtime.load_generator(folder, max_waiting=1)
        with pytest.RaisesGroup(trinn.OverloadedError):
            async with trio.open_nursery() as nursery:
                for _ in range(scheduler.MOST_SEQUENCES + 2):
                    nursery.start_soon(collect, generator, [1])


@pytest.mark.parametrize("closed", ["generator", "runtime"])
async def test_closing_ends_the_streams(closed, folder):
    async def reader(task_status):
        with pytest.raises(trinn.ClosedError):
            async with generator.generate([1], ignore_eos=True) as tokens:
                task_status.started(await anext(tokens))
                async for _ in tokens:
                    pass

    async with trio.open_nursery() as nursery, trinn.open_runtime(backends=["cpu"]) as runtime:
        generator = await runtime.load_generator(folder)
        await nursery.start(reader)
        if closed == "generator":
            await generator.aclose()
            assert runtime.statistics().actors == 0


async def test_a_dropped_generator_is_unloaded_once_its_streams_end(folder):
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        async with (await runtime.load_generator(folder)).generate([1], max_tokens=3) as tokens:
            gc.collect()
            assert len([token async for token in tokens]) == 3
        gc.collect()
        while runtime.statistics().backends["cpu"].constant_bytes:
            await trio.sleep(0)
        assert runtime.statistics().models == 0
