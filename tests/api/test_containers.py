"""Strings, sequences, maps and optionals, through each way of running a model."""

import asyncio
from threading import get_ident

import numpy as np
import onnx
import pytest
import trio

import trinn
import trinn.aio
import trinn.sync
from tests.graph.onnx.ml.cases import CASES, EDGES
from tests.graph.onnx.models import assert_same, run_peer
from trinn.graph.boundary import Boundary, Port
from trinn.graph.text import STRING

MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 3]>
    mixed (string[n] words, seq(float[m]) rows, map(int64, float) pairs, optional(float[2]) extra)
        => (string[n] twice, seq(float[m]) longer, seq(map(string, float)) named, optional(float[2]) same) {
        twice = StringConcat(words, words)
        vector = ai.onnx.ml.DictVectorizer<int64_vocabulary = [7, 3]>(pairs)
        named = ai.onnx.ml.ZipMap<classlabels_strings = ["seven", "three"]>(vector)
        one = Constant<value_floats = [1.0]>()
        longer = SequenceInsert(rows, one)
        same = Identity(extra)
    }
""")
FEEDS = {"words": ["é\0", ""], "rows": [[2, 3], []], "pairs": {3: 0.5}, "extra": None}
ANSWER = [
    np.array(["é\0é\0", ""], object),
    [np.float32([2, 3]), np.float32([]), np.float32([1])],
    [{"seven": 0, "three": 0.5}],
    None,
]


def check(*results):
    assert results
    for outputs in results:
        assert_same(list(outputs.values()), ANSWER)


@pytest.fixture(scope="module")
def model():
    with trinn.sync.open_runtime(backends=["cpu"]) as runtime:
        yield runtime.load(MODEL)


def test_a_signature_describes_them(model):
    assert list(map(str, model.inputs)) == [
        '"words" str [n]',
        '"rows" list of float32 [?]',
        '"pairs" dict of int64 to float32',
        '"extra" float32 [2] or None',
    ]
    assert str(model.outputs[2]) == '"named" list of dicts of str to float32'


@pytest.mark.parametrize("optional", [False, True])
@pytest.mark.parametrize("dtype", [np.dtype(np.float32), STRING])
@pytest.mark.parametrize(
    ("container", "keys"), [(None, None), ("sequence", None), ("map", np.dtype(np.int64)), ("map", STRING)]
)
def test_a_port_knows_how_many_tensors_carry_it(container, keys, dtype, optional):
    port = Port("x", dtype, (), container, keys, optional)
    assert port.width == len(port.encode(port._blank()))


@pytest.mark.parametrize("large", [{"rows": [np.ones(70_000, np.float32)]}, {"words": ["a"] * 70_000}])
async def test_only_large_inputs_are_encoded_in_a_thread(monkeypatch, large):
    threads, encode = [], Boundary.encode
    monkeypatch.setattr(Boundary, "encode", lambda *given: threads.append(get_ident()) or encode(*given))
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        await (await runtime.load(MODEL)).run_all([FEEDS, FEEDS | large])
    assert sorted(thread == get_ident() for thread in threads) == [False, True]


def test_blocking_calls(model):
    with model.stream([FEEDS, FEEDS]) as results, model.stateful() as handle:
        check(model.run(FEEDS), *model.run_all([FEEDS]), *results, handle.run(FEEDS))


def test_asyncio_calls():
    async def main():
        async with trinn.aio.open_runtime(backends=["cpu"]) as runtime:
            model = await runtime.load(MODEL)
            async with model.stream([FEEDS]) as results:
                check(await model.run(FEEDS), *[each async for each in results])

    asyncio.run(main())


def test_a_stream_copies_an_item_that_its_source_reuses(model):
    def source():
        item = FEEDS | {"rows": [np.float32([0])], "pairs": {}}
        for number in range(4):
            item["rows"][0][0] = item["pairs"][7] = number
            yield item

    seen = [(each["longer"][0].item(), each["named"][0]["seven"]) for each in model.run_all(source())]
    assert seen == [(0, 0), (1, 1), (2, 2), (3, 3)]


def test_an_optional_may_be_given_or_left_out(model):
    assert model.run(FEEDS | {"extra": [1, 2], "words": np.array(["a"])})["same"].tolist() == [1, 2]
    check(model.run({name: FEEDS[name] for name in ("words", "rows", "pairs")}))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"words": [b"a", 1]}, r'"words" must be str \[n\], got .*bytes, int'),
        ({"words": "a"}, r'"words" must be str \[n\], got str \[\]'),
        ({"rows": np.zeros((2, 2))}, '"rows" must be list of float32 .*, got ndarray'),
        ({"rows": [[1], [[2]]]}, r'"rows\[1\]" must be float32 \[\?\]'),
        ({"pairs": {"3": 1}}, r'"pairs.keys\(\)" must be int64'),
        ({"pairs": None}, "got NoneType"),
    ],
)
def test_a_wrong_input_is_named(model, given, message):
    with pytest.raises(trinn.InputError, match=message):
        model.run(FEEDS | given)


async def test_only_numbers_are_batched_but_they_may_give_labels():
    source, results = CASES["classes_NONE"].model(), {}

    async def call(row):
        results[row] = await model.run(EDGES[row : row + 1])

    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        with pytest.raises(trinn.UnsupportedError, match=r'cannot be batched: "words" str \[n\]'):
            await runtime.load(MODEL, batch=trinn.Batch(max_size=4))
        model = await runtime.load(source, batch=trinn.Batch(max_size=4))
        async with trio.open_nursery() as nursery:
            for row in range(8):
                nursery.start_soon(call, row)
    for row in range(8):
        assert_same(list(results[row].values()), run_peer(source, {"x0": EDGES[row : row + 1]}))
