import numpy as np
import pytest
import trio

import trinn
from benchmarks import corpus
from tests.doubles import Call, Eager, Puppet, settle
from tests.manual import blocks
from tests.support import relative_error
from trinn import graph as g

TABLE = np.arange(1, 101, dtype=np.float32)
PAD = {"ids": 0, "mask": 0}


class Gated(Eager):
    """It answers the samples of `load` at once, and holds later runs until it is drained."""

    holds = False

    def launch(self, task, after, *, report):
        return (Puppet if self.holds else Eager).launch(self, task, after, report=report)


def encoder(total=lambda words, mask: words * mask):
    ids = g.placeholder("ids", np.int64, ["rows", "length"])
    mask = g.placeholder("mask", np.float32, ["rows", "length"])
    words = g.gather(g.constant(TABLE), ids)
    rows, length = (g.slice_(g.shape_of(ids), [axis], [axis + 1], [0]) for axis in (0, 1))
    one = g.constant(np.array([1]))
    pairs = g.reshape(words, g.concat([rows, length, one], 0)) * g.reshape(
        words, g.concat([rows, one, length], 0)
    )
    outputs = {"words": words, "pairs": pairs, "total": g.reduce(total(words, mask), "sum", [1])}
    return g.Graph([ids, mask], outputs, name="encoder")


def sentence(length, rows=1):
    ids = np.random.default_rng(length).integers(0, 100, (rows, length))
    return {"ids": ids, "mask": np.ones(ids.shape, np.float32)}


def assert_answers(request, outputs):
    words = TABLE[request["ids"]]
    expected = {"words": words, "pairs": words[:, :, None] * words[:, None], "total": words.sum(1)}
    for name, array in expected.items():
        np.testing.assert_array_equal(outputs[name], array, strict=True)
        assert outputs[name].flags.owndata


async def while_busy(nursery, requests, *, host_memory, max_size=8):
    """The calls, made while others fill the model, three on the CPU and four on a GPU; and its statistics."""
    async with trinn.open_runtime(backends=[device := Gated(host_memory=host_memory)]) as runtime:
        batch = trinn.Batch(max_size=max_size, max_wait=1e6 if host_memory else 0, pad=PAD)
        model, calls = await runtime.load(encoder(), batch=batch), []
        device.holds = True
        for request in [sentence(1)] * (4 - host_memory) + requests:
            calls.append(Call(nursery, model.run, request))
            await settle()
        await device.drain()
        return calls[-len(requests) :], model.statistics()


@pytest.mark.parametrize(
    ("host_memory", "lengths", "sizes", "padded"),
    [
        (True, [7, 40, 5, 8, 41], {1: 3, 2: 1, 3: 1}, 5),
        (True, [5, 20, 60], {1: 6}, 0),
        (True, [100, 100, 100], {1: 4, 2: 1}, 0),
        (True, [3] * 10, {1: 3, 2: 1, 8: 1}, 0),
        (False, [7, 40, 5, 20], {1: 4, 4: 1}, 88),
        (False, [5, 6, 7], {1: 4, 3: 1}, 10),
        (False, [5, 500], {1: 6}, 0),
    ],
)
async def test_similar_lengths_share_a_run_and_each_gets_its_own_part(
    nursery, host_memory, lengths, sizes, padded
):
    requests = list(map(sentence, lengths))
    calls, statistics = await while_busy(nursery, requests, host_memory=host_memory)
    for request, call in zip(requests, calls, strict=True):
        assert_answers(request, call.result)
    assert (statistics.batch_sizes, statistics.padded_positions) == (sizes, padded)
    assert statistics.padding == padded / (padded + sum(lengths) + 4 - host_memory)
    assert statistics.mean_batch_size == (len(lengths) + 4 - host_memory) / sum(sizes.values())


@pytest.mark.parametrize("host_memory", [True, False])
async def test_odd_calls_get_what_they_would_alone(nursery, host_memory):
    bad, broadcast = sentence(4) | {"ids": [[1, 2, 3, 999]]}, sentence(3) | {"mask": [[1]]}
    requests = [sentence(5, rows=3), broadcast, sentence(6), bad]
    calls, _ = await while_busy(nursery, requests, host_memory=host_memory)
    assert isinstance(calls.pop().error, trinn.KernelError)
    for request, call in zip(requests, calls, strict=False):
        assert_answers(request, call.result)


async def test_on_the_cpu_a_lone_call_does_not_wait(mock_clock):
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        model = await runtime.load(encoder(), batch=trinn.Batch(pad=PAD, axis=1))
        assert_answers(sentence(5), await model.run(sentence(5)))
        assert model.statistics().batch_sizes == {1: 1}


def of_signal(function, shape=("rows", "length")):
    x = g.placeholder("x", np.float32, shape)
    return g.Graph([x], {"y": function(x)}, name="signal")


def with_one_token_type():
    graph = encoder()
    types = g.placeholder("types", np.int64, ["rows", "length"])
    return g.Graph([*graph.inputs, types], {**graph.outputs, "type": g.gather(g.constant(TABLE[:1]), types)})


@pytest.mark.parametrize(
    ("graph", "options"),
    [
        (with_one_token_type(), {"pad": PAD | {"types": 0}}),
        (of_signal(lambda x: g.reduce(x, "max", [1])), {"pad": {"x": -np.inf}}),
        (of_signal(lambda x: g.reduce(x, "sum", [2]), ["rows", 3, "length"]), {"pad": {"x": 0}, "axis": 2}),
    ],
)
async def test_load_accepts_a_model_whose_fills_do_no_harm(graph, options):
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        model = await runtime.load(graph, batch=trinn.Batch(**options))
        assert model.statistics().batch_sizes == {}


@pytest.mark.parametrize(
    ("graph", "pad", "error", "message"),
    [
        (encoder(lambda words, mask: words), PAD, trinn.UnsupportedError, '"total" changes when'),
        (encoder(), {"ids": 0, "mask": 1}, trinn.UnsupportedError, '"total" changes when'),
        (of_signal(lambda x: g.reduce(x, "max", [1])), {"x": 0}, trinn.UnsupportedError, '"y" changes when'),
        (of_signal(lambda x: g.concat([x, x], 1)), {"x": 0}, trinn.UnsupportedError, "cannot be trimmed"),
        (of_signal(g.relu, ["rows", 4]), {"x": 0}, trinn.UnsupportedError, "has no free axis 1"),
        (encoder(), {"ids": 0}, trinn.UnsupportedError, '"mask" .* has the padded axis too'),
        (encoder(), {"ids": 500, "mask": 0}, trinn.UnsupportedError, "no sample runs .*Gather"),
        (encoder(), {"ids": 0.5, "mask": 0}, trinn.InputError, '"ids" .* cannot be padded with 0.5'),
        (encoder(), {"tokens": 0}, trinn.InputError, 'no input "tokens"'),
    ],
)
async def test_load_refuses_the_others_and_keeps_nothing(graph, pad, error, message):
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        with pytest.raises(error, match=f"^{graph.name}: .*{message}"):
            await runtime.load(graph, batch=trinn.Batch(pad=pad))
        await settle()
        assert (runtime.statistics().models, runtime.statistics().actors) == (0, 0)


@pytest.mark.parametrize("options", [{"axis": 0}, {"pad": ["ids"]}, {"pad": {"ids": [0]}}])
def test_impossible_options_are_errors(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        trinn.Batch(**options)


@pytest.mark.models
def test_the_sample_in_the_manual(models_folder, monkeypatch):
    monkeypatch.chdir(corpus.get("minilm_l6", models_folder).parent)
    feeds = corpus.feeds("minilm_l6", 0)
    names = {"sentences": [{name: x[:, :length] for name, x in feeds.items()} for length in (5, 9)]}
    exec(dict(blocks("batching.md"))["Padding"], names)
    assert [answer["last_hidden_state"].shape[1] for answer in names["answers"]] == [5, 9]


@pytest.mark.models
@pytest.mark.parametrize("name", ["minilm_l6", "minilm_l6_fused"])
async def test_an_encoder_answers_padded_as_it_does_alone(name, models_folder):
    path = await trio.to_thread.run_sync(corpus.get, name, models_folder)
    feeds = [corpus.feeds(name, seed) for seed in range(24)]
    requests = [{key: x[:, : 5 + seed] for key, x in each.items()} for seed, each in enumerate(feeds)]
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        alone = await (await runtime.load(path)).run_all(requests)
        model = await runtime.load(path, batch=trinn.Batch(pad=dict.fromkeys(feeds[0], 0)))
        for merged, expected in zip(await model.run_all(requests), alone, strict=True):
            assert all(relative_error(merged[output], expected[output]) < 1e-4 for output in expected)
        assert model.statistics().mean_batch_size > 1 and model.statistics().padding > 0


@pytest.mark.models
async def test_a_text_recogniser_with_no_mask_is_refused(models_folder):
    path = await trio.to_thread.run_sync(corpus.get, "ppocr_rec", models_folder)
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        with pytest.raises(trinn.UnsupportedError, match="cannot be padded"):
            await runtime.load(path, batch=trinn.Batch(pad={"x": 0}, axis=3))
