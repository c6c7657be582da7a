import numpy as np
import pytest
import trio

import trinn
from benchmarks import corpus
from tests.doubles import Call, Eager, Puppet, settle
from tests.support import relative_error
from trinn import graph as g

TABLE = np.arange(100, dtype=np.float32) * 10
NEVER = 1e6
"""A `max_wait` that no test lives to see the end of."""


class Counting:
    """Notes the shape of the ids of every run that is launched."""

    shapes = ()

    def launch(self, task, after, *, report):
        self.shapes = [*self.shapes, *(step.outputs[0].array.shape for step in task)]
        return super().launch(task, after, report=report)


class Held(Counting, Puppet):
    pass


class Quick(Counting, Eager):
    pass


def lookup():
    ids = g.placeholder("ids", np.int64, ["rows", "length"])
    return g.Graph([ids], {"y": g.gather(g.constant(TABLE), ids)}, name="lookup")


async def load(runtime, max_size, max_wait=NEVER, **options):
    return await runtime.load(lookup(), batch=trinn.Batch(max_size=max_size, max_wait=max_wait), **options)


async def call_in_order(nursery, model, *requests, **options):
    calls = []
    for ids in requests:
        calls.append(Call(nursery, model.run, ids, **options))
        await settle()
    return calls


def answers(calls):
    return [call.result and (call.result["y"] // 10).astype(int).tolist() for call in calls]


async def test_calls_of_one_shape_merge_and_each_owns_its_rows(nursery):
    async with trinn.open_runtime(backends=[device := Quick()]) as runtime:
        requests = [[[1, 2]], [[3]], [[4, 5], [6, 7]], [[8], [9], [10]], [[11, 12]]]
        calls = await call_in_order(nursery, await load(runtime, 4), *requests)
        assert answers(calls) == requests
        assert device.shapes == [(4, 1), (4, 2)]
        assert all(call.result["y"].flags.owndata for call in calls)


async def test_a_call_is_never_split_and_an_empty_one_runs_alone(nursery):
    async with trinn.open_runtime(backends=[device := Quick()]) as runtime:
        model = await load(runtime, 3)
        requests = [[[1], [2]], [[3], [4]], [[5]] * 7]
        assert answers(await call_in_order(nursery, model, *requests)) == requests
        assert sorted(device.shapes) == [(2, 1), (2, 1), (7, 1)]
        assert (await model.run(np.empty((0, 1), np.int64)))["y"].shape == (0, 1)


async def test_a_run_that_is_not_full_starts_when_its_first_call_has_waited(nursery, mock_clock):
    async with trinn.open_runtime(backends=[device := Quick()]) as runtime:
        model, calls = await load(runtime, 8, max_wait=10), []
        for value in (1, 2):
            calls += await call_in_order(nursery, model, [[value]])
            assert not any(call.done for call in calls)
            mock_clock.jump(6)
        await settle()
        assert (answers(calls), device.shapes) == ([[[1]], [[2]]], [(2, 1)])


async def test_inputs_are_stacked_by_name_whatever_their_layout():
    a, b = (g.placeholder(name, np.float32, ["rows", 2]) for name in "ab")
    graph = g.Graph([a, b], {"difference": a - b, "flat": g.reshape(b, [-1])})
    x = np.arange(4, dtype=np.float32).reshape(2, 2)
    requests = [{"a": x, "b": x[:1]}, {"b": x.T, "a": x.astype(">f4")}, {"a": x[::-1], "b": x}]
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        model = await runtime.load(graph, batch=trinn.Batch(max_size=4, max_wait=NEVER))
        for inputs, outputs in zip(requests, await model.run_all(requests), strict=True):
            np.testing.assert_array_equal(outputs["difference"], inputs["a"] - inputs["b"])
            np.testing.assert_array_equal(outputs["flat"], inputs["b"].ravel())


async def test_a_bad_call_fails_alone(nursery):
    async with trinn.open_runtime(backends=[Quick()]) as runtime:
        calls = await call_in_order(nursery, await load(runtime, 3), [[1]], [1.5], [[999]], [[3]])
        assert answers(calls) == [[[1]], None, None, [[3]]]
        assert [type(call.error) for call in calls[1:3]] == [trinn.InputError, trinn.KernelError]


async def test_a_cancelled_call_leaves_at_once_and_harms_no_other(nursery):
    async with trinn.open_runtime(backends=[device := Held()]) as runtime:
        model, buffer = await load(runtime, 2), np.array([[1]])
        (gone,) = await call_in_order(nursery, model, [[9]])
        gone.scope.cancel()
        await settle()
        first, second = await call_in_order(nursery, model, buffer, [[2]])
        first.scope.cancel()
        await settle()
        assert (gone.done, first.done, second.done) == (True, True, False)
        buffer[...] = 999
        await device.drain()
        assert (answers([second]), device.shapes) == ([[[2]]], [(2, 1)])


async def test_a_run_that_all_have_left_is_stopped(nursery):
    async with trinn.open_runtime(backends=[device := Held()]) as runtime:
        for call in await call_in_order(nursery, await load(runtime, 2), [[1]], [[2]]):
            call.scope.cancel()
        await settle()
        assert [job.cancelled for job in device.jobs] == [True]
        await device.drain()
        assert runtime.statistics().backends["puppet"].live_bytes == 0


async def test_calls_gather_while_the_model_is_busy_and_an_urgent_one_overtakes(nursery):
    async with trinn.open_runtime(backends=[device := Held()]) as runtime:
        model = await load(runtime, 8, max_wait=0)
        calls = await call_in_order(nursery, model, *[[[value]] for value in range(10)])
        (urgent,) = await call_in_order(nursery, model, [[50]], priority=1)
        while not urgent.done:
            await device.step()
        assert not any(call.done for call in calls[4:])
        await device.drain()
        assert answers(calls) == [[[value]] for value in range(10)]
        assert device.shapes == [(1, 1)] * 5 + [(6, 1)]


@pytest.mark.parametrize("streamed", [False, True])
async def test_streams_and_run_all_fill_their_runs(streamed):
    async with trinn.open_runtime(backends=[device := Quick()]) as runtime:
        model, requests = await load(runtime, 10), [[[value]] for value in range(100)]
        if streamed:
            async with model.stream(requests) as results:
                outputs = [each async for each in results]
        else:
            outputs = await model.run_all(requests)
        assert [each["y"].item() for each in outputs] == TABLE.tolist()
        assert device.shapes == [(10, 1)] * 10


@pytest.mark.parametrize(("max_wait", "admitted"), [(NEVER, 4 * 2 + 3), (0, 4 + 3)])
async def test_max_waiting_counts_the_calls_that_no_run_has_room_for(nursery, max_wait, admitted):
    async with trinn.open_runtime(backends=[Held()]) as runtime:
        calls = await call_in_order(nursery, await load(runtime, 2, max_wait, max_waiting=3), *[[[1]]] * 13)
        overloaded = [isinstance(call.error, trinn.OverloadedError) for call in calls]
        assert overloaded == [False] * admitted + [True] * (13 - admitted)


@pytest.mark.parametrize("unloaded", [False, True])
async def test_closing_ends_running_and_waiting_calls(nursery, unloaded):
    async with trinn.open_runtime(backends=[device := Held()]) as runtime:
        model = await load(runtime, 2)
        calls = await call_in_order(nursery, model, *[[[1]]] * 11)
        if unloaded:
            closing = Call(nursery, model.aclose)
            await device.drain()
            assert closing.done and not device.buffers
    await settle()
    assert {type(call.error) for call in calls} == {trinn.ClosedError}


async def test_load_refuses_what_cannot_be_batched():
    x = g.placeholder("x", np.float32, ["rows", 2])
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        with pytest.raises(trinn.UnsupportedError, match=r"^mixer: it cannot be batched: Softmax combines"):
            await runtime.load(
                g.Graph([x], {"y": g.softmax(x, 0)}, name="mixer"), batch=trinn.Batch(max_size=2)
            )
        with pytest.raises(TypeError, match=r"trinn\.Batch"):
            await runtime.load(lookup(), batch=8)


@pytest.mark.parametrize(
    "options", [{"max_size": 0}, {"max_wait": -1}, {"max_wait": np.nan}, {"max_wait": np.inf}]
)
def test_impossible_options_are_errors(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        trinn.Batch(**{"max_size": 2} | options)


@pytest.mark.models
@pytest.mark.parametrize("name", ["resnet50", "minilm_l6", "dinov2_small", "ppocr_rec"])
async def test_real_models_answer_in_a_batch_as_they_do_alone(name, models_folder):
    path = await trio.to_thread.run_sync(corpus.get, name, models_folder)
    requests = [corpus.feeds(name, seed) for seed in range(3)]
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        alone = await (await runtime.load(path)).run_all(requests)
        model = await runtime.load(path, batch=trinn.Batch(max_size=3, max_wait=NEVER))
        for merged, expected in zip(await model.run_all(requests), alone, strict=True):
            assert all(relative_error(merged[output], expected[output]) < 1e-4 for output in expected)
