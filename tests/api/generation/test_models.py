"""Each form of decoder generates what ONNX Runtime scores as best, paged wherever that is right."""

import json
import re
from functools import partial

import numpy as np
import onnx
import pytest
import trio
from onnx import numpy_helper

import trinn
from benchmarks.judge import Judge
from tests import decoders
from tests.decoders import END, START, collect, grouped, merged, plain, prompt_of, write_folder
from trinn.api.sources import read_graph
from trinn.compiler.decoders.ports import Ports
from trinn.graph.narrow import BFLOAT16

PAGED = {
    "grouped": grouped,
    "grouped-unpacked": partial(grouped, packed=False, heads=3, kv_heads=1, depth=24, pairs=0),
    "grouped-partial-interleaved": partial(grouped, depth=32, rotary_interleaved=1),
    "grouped-window-cap": partial(grouped, local_window_size=19, softcap=2.0, scale=0.4),
    "grouped-sinks": partial(grouped, sinks=True),
    "grouped-smooth": partial(grouped, smooth_softmax=1),
    "multimodal": partial(decoders.multimodal, hybrid=False),
    "plain": plain,
    "plain-window-cap": partial(plain, kv_heads=4, window=21, softcap=2.0),
    "plain-tiny-window": partial(plain, kv_heads=1, window=2),
    "plain-counting": partial(plain, quirk="counting"),
    "plain-summing": partial(plain, quirk="summing"),
    "plain-cut-table": partial(plain, quirk="cut"),
    "plain-fused": partial(plain, quirk="fused"),
    "plain-standard": partial(plain, quirk="standard"),
    "plain-rotating": partial(plain, quirk="rotating"),
    "merged": merged,
    "merged-traced-for-one-token": partial(merged, quirk="stepwise"),
}
UNPAGED = {
    "alibi": (partial(plain, quirk="alibi"), "more than a scale, a cap and a mask"),
    "chunked": (partial(plain, quirk="chunked"), "not a causal window"),
    "tiled": (partial(plain, quirk="tiled"), "cache is changed on its way|not read by one"),
    "flat": (partial(merged, quirk="flat"), "outside attention"),
    "mixing": (partial(plain, quirk="mixing"), "combines different rows"),
    "hybrid": (partial(decoders.multimodal, hybrid=True), "not read by one"),
    "no-cache": (partial(plain, has_past=False), "whole sequence again"),
}


async def check_callers(generator, judge, tolerance=1e-3):
    async def one(prompt):
        judge.check(prompt, await collect(generator, prompt, 20), tolerance)

    async with trio.open_nursery() as nursery:
        for length in (1, 16, 47):
            nursery.start_soon(one, prompt_of(length))


@pytest.mark.parametrize(
    ("form", "backend"),
    [
        *((form, "cpu") for form in PAGED),
        ("grouped", "reference"),
        pytest.param("grouped", "opencl", marks=pytest.mark.opencl),
    ],
)
async def test_a_decoder_is_paged(form, backend, tmp_path):
    model = PAGED[form]()
    async with trinn.open_runtime(backends=[backend]) as runtime:
        generator = await runtime.load_generator(write_folder(tmp_path, model))
        assert "cache: paged" in str(generator.explain())
        await check_callers(generator, Judge(model))
        assert max(generator.statistics().batch_sizes) == 3


@pytest.mark.parametrize("form", [grouped, plain])
async def test_a_float16_decoder_has_a_float16_cache(form, tmp_path):
    page_sizes = []
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        for dtype in (np.float32, np.float16):
            generator = await runtime.load_generator(write_folder(tmp_path, form(dtype=dtype)))
            page_sizes.append(generator.explain().inputs[0].shape[1])
        await check_callers(generator, Judge(form()), 0.05)
    assert page_sizes[0] == 2 * page_sizes[1]


@pytest.mark.parametrize("form", [grouped, plain])
async def test_a_float16_decoder_with_float32_inputs_is_paged(form, tmp_path):
    model = form(dtype=np.float16)
    for info in model.graph.input:
        if (name := info.name).startswith("past"):
            info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
            for node in model.graph.node:
                node.input[:] = [f"half {name}" if each == name else each for each in node.input]
            cast = onnx.helper.make_node("Cast", [name], [f"half {name}"], to=onnx.TensorProto.FLOAT16)
            model.graph.node.insert(0, cast)
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        generator = await runtime.load_generator(write_folder(tmp_path, model))
        assert generator.explain().cache.startswith("paged")
        await check_callers(generator, Judge(form()), 0.05)


async def test_a_bfloat16_decoder_is_paged_and_right(tmp_path):
    narrow, wide = (grouped(dtype=dtype) for dtype in (BFLOAT16, np.float32))
    for exact, rounded in zip(wide.graph.initializer, narrow.graph.initializer, strict=True):
        array = numpy_helper.to_array(rounded).astype(numpy_helper.to_array(exact).dtype)
        exact.CopyFrom(numpy_helper.from_array(array, exact.name))
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        generator = await runtime.load_generator(write_folder(tmp_path, narrow))
        assert generator.explain().cache.startswith("paged")
        await check_callers(generator, Judge(wide), 0.05)


async def test_a_float16_decoder_may_attend_in_float32(tmp_path):
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        generator = await runtime.load_generator(
            write_folder(tmp_path, plain(dtype=np.float16, quirk="widening"))
        )
        assert generator.explain().cache.startswith("paged")
        await check_callers(generator, Judge(plain()), 0.05)


@pytest.mark.parametrize("form", UNPAGED)
async def test_any_other_decoder_generates_and_says_why_it_is_not_paged(form, tmp_path):
    build, reason = UNPAGED[form]
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        generator = await runtime.load_generator(write_folder(tmp_path, model := build()))
        assert re.match(f"not paged, since .*({reason})", generator.explain().cache)
        await check_callers(generator, Judge(model))


@pytest.mark.parametrize("build", [partial(plain, quirk="acausal"), partial(merged, quirk="prefix")])
async def test_a_prompt_that_sees_ahead_is_not_paged(build, tmp_path):
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        generator = await runtime.load_generator(write_folder(tmp_path, model := build()))
        Judge(model).check(prompt_of(9), await collect(generator, prompt_of(9), 1))


@pytest.mark.parametrize(
    ("build", "cache"), [(partial(grouped, turn=32), "paged"), (partial(plain, quirk="turning"), "not paged")]
)
async def test_a_rotation_that_changes_with_the_length_changes_for_all_positions(build, cache, tmp_path):
    judge = Judge(model := build())

    async def one(prompt):
        for token in await collect(generator, prompt, 4):
            judge.check(prompt, [token])
            prompt = [*prompt, token.id]

    async with trinn.open_runtime(backends=["reference"]) as runtime, trio.open_nursery() as nursery:
        generator = await runtime.load_generator(write_folder(tmp_path, model))
        assert generator.explain().cache.startswith(cache)
        for length in (20, 31, 32, 33, 40):  # with pages in common
            nursery.start_soon(one, prompt_of(40)[:length])


@pytest.mark.parametrize(("rows", "label"), [(1, "batch"), (4, "batch x heads")])
def test_an_empty_cache_may_have_a_row_for_each_head(rows, label):
    net = decoders.Net()
    net.output("logits", net.embedded(net.input("input_ids", ["batch", "length"], np.int64)))
    net.output("present.0.key", net.input("past_key_values.0.key", [label, 8, "past"]))
    ports = Ports.of(read_graph(net.model().SerializeToString(), None), heads=4)
    assert ports.empty_sizes("past_key_values.0.key") == [rows, 8, 0]


def write_translator(folder, *, is_merged, **generation):
    decoder, file = (merged, "merged") if is_merged else (partial(plain, has_past=False), "")
    generation["decoder_start_token_id"] = START
    write_folder(
        folder, decoder(encoder=True), file=f"onnx/decoder_model_{file}".rstrip("_") + ".onnx", **generation
    )
    if not is_merged:
        onnx.save(plain(encoder=True), folder / "onnx/decoder_with_past_model.onnx")
    onnx.save(decoders.encoder(), folder / "onnx/encoder_model.onnx")
    return folder


def encoded(ids):
    return Judge(decoders.encoder()).session.run(None, {"input_ids": np.array([ids])})[0]


@pytest.mark.parametrize(("is_merged", "backend"), [(True, "cpu"), (False, "reference")])
async def test_an_encoder_decoder_encodes_once(is_merged, backend, tmp_path):
    source, events, judge = prompt_of(7), [], Judge(plain(has_past=False, encoder=True))
    async with trinn.open_runtime(backends=[backend], trace=events.append) as runtime:
        generator = await runtime.load_generator(write_translator(tmp_path, is_merged=is_merged))
        judge.check([START], await collect(generator, source, 9), encoder_hidden_states=encoded(source))
        calls = [event["args"]["model"] for event in events if event["name"] == "call"]
        assert (calls.count("encoder_model.onnx"), len(calls)) == (1, 10)
        for prompt in ([START, 5], [5]):
            tokens = await collect(generator, prompt, 4, inputs={"input_ids": [source]})
            judge.check([START, 5], tokens, encoder_hidden_states=encoded(source))
        with pytest.raises(trinn.InputError, match="batch of one"):
            await collect(generator, [START], inputs={"input_ids": [source, source]})


@pytest.mark.parametrize(
    ("config", "fronts"),
    [
        ({"pad_token_id": END}, {(7, 8, START, 5): [], (START, 5): [], (7, END): [START]}),
        ({"pad_token_id": START}, {(7, START): [START], (START, 5): []}),
        (
            {"eos_token_id": START, "forced_bos_token_id": 9},
            {(7, START): [START, 9], (9, 7, START): [START], (START, 9, 5): [], (START,): []},
        ),
    ],
    ids=["Whisper", "T5", "BART"],
)
async def test_a_decoders_prompt_gets_only_the_start_tokens_that_it_lacks(config, fronts, tmp_path):
    source, judge = prompt_of(7), Judge(plain(has_past=False, encoder=True))
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        generator = await runtime.load_generator(write_translator(tmp_path, is_merged=True, **config))
        for prompt, front in fronts.items():
            tokens = await collect(generator, prompt, 2, inputs={"input_ids": [source]})
            judge.check([*front, *prompt], tokens, encoder_hidden_states=encoded(source))


async def test_suppressed_tokens_are_not_chosen(tmp_path):
    judge, source = Judge(plain(has_past=False, encoder=True)), prompt_of(7)
    always, at_first = list(range(0, 256, 2)), list(range(1, 200, 2))
    folder = write_translator(
        tmp_path,
        is_merged=True,
        suppress_tokens=always[:64],
        bad_words_ids=[[token] for token in always[64:]],
        begin_suppress_tokens=at_first,
    )
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        tokens = await collect(await runtime.load_generator(folder / "onnx/encoder_model.onnx"), source, 12)
    judge.check([START], tokens, is_greedy=False, encoder_hidden_states=encoded(source))
    rows = judge.logprobs(
        [START], ids := [token.id for token in tokens], encoder_hidden_states=encoded(source)
    )
    rows[:, always] = rows[0, at_first] = -np.inf
    assert ids == rows.argmax(-1).tolist()


async def test_files_saved_on_windows_give_the_same(tmp_path):
    messages, results = [{"role": "user", "content": "Hé"}], []
    write_folder(tmp_path, plain())
    (tmp_path / "chat_template.jinja").write_text(decoders.TEMPLATE)
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        for _ in range(2):
            results.append(await collect(await runtime.load_generator(tmp_path), messages, 5))
            for path in tmp_path.glob("*.j*"):
                path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert results[0] == results[1]


def without(name):
    return lambda folder: (folder / name).unlink()


def holding(name, contents):
    return lambda folder: (folder / name).write_bytes(contents)


def renamed_input(folder):
    model = plain()
    model.graph.input.append(onnx.helper.make_tensor_value_info("pixels", 1, [1]))
    onnx.save(model, folder / "model.onnx")


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (without("model.onnx"), trinn.ModelError, "name the model's file"),
        (holding("model.onnx", decoders.encoder().SerializeToString()), trinn.ModelError, "no decoder"),
        (
            holding("model.onnx", merged(encoder=True).SerializeToString()),
            trinn.ModelError,
            "no encoder_model",
        ),
        (renamed_input, trinn.UnsupportedError, 'what to give as "pixels"'),
        (holding("config.json", b"{"), trinn.ModelError, "config.json is not valid JSON"),
        (holding("config.json", b"[]"), trinn.ModelError, "config.json must hold a JSON object"),
        (
            holding("config.json", "{}".encode("utf-16")),
            trinn.ModelError,
            "config.json: cannot read it as UTF-8",
        ),
        (holding("generation_config.json", b'{"eos_token_id": "2"}'), trinn.ModelError, "eos_token_id"),
        (holding("tokenizer.json", b"{}"), trinn.ModelError, "tokenizer.json is damaged"),
    ],
)
async def test_a_folder_that_is_wrong_names_the_cause(damage, error, message, tmp_path):
    damage(write_folder(tmp_path, plain()))
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        with pytest.raises(error, match=message):
            await runtime.load_generator(tmp_path)
        assert runtime.statistics().actors == 0


async def test_the_context_and_the_end_come_from_genais_config(tmp_path):
    write_folder(tmp_path, grouped(), file="q4.onnx")
    for name in ("config.json", "generation_config.json"):
        (tmp_path / name).unlink()
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        generator = await runtime.load_generator(tmp_path)
        assert generator.context == decoders.CONTEXT  # the length of its tables
        ids = [token.id for token in await collect(generator, [1], 6)]
        settings = {"context_length": 40, "eos_token_id": [END, ids[-1]], "decoder": {"filename": "q4.onnx"}}
        (tmp_path / "genai_config.json").write_text(json.dumps({"model": settings}))
        generator = await runtime.load_generator(tmp_path, context=64)
        assert generator.context == 40
        assert len(await collect(generator, [1], ignore_eos=False)) == ids.index(ids[-1])
