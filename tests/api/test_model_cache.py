"""A second load takes the compiled model from the cache, but never one that is stale or damaged."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import trinn
from tests.api.test_defaults import saved, scaling
from tests.api.test_specialising import compilations  # noqa: F401 (a fixture)
from tests.decoders import collect, grouped, plain, prompt_of, write_folder
from tests.doubles import Eager
from tests.graph.onnx.test_programs import parse
from trinn.api import loading, model_cache
from trinn.backends import caching
from trinn.graph import custom
from trinn.graph.pages import Pages

WIDTH = 96
X = np.ones((2, WIDTH), np.float32)


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """Lists the stored models. They go to this test's own folder, while kernels come from the usual one."""
    monkeypatch.delenv("TRINN_CACHE_MODELS")
    monkeypatch.setattr(caching, "MODELS", str(tmp_path / "compiled"))
    monkeypatch.setattr(caching, "KINDS", {caching.MODELS: "models"})
    monkeypatch.setattr(model_cache, "_source_digest", lambda: "this release")
    return lambda: sorted((tmp_path / "compiled").glob("*.bin"))


def product(folder, weight, **settings):
    """Save a model whose every output is `WIDTH * weight`, with the same size and date whatever that is."""
    model = parse(f"g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{ m = MatMul(x, w) y = Relu(m) }}")
    model.graph.initializer.append(numpy_helper.from_array(np.full((WIDTH, WIDTH), weight, np.float32), "w"))
    folder.mkdir(exist_ok=True)
    (folder / "data").unlink(missing_ok=True)
    path = saved(model, folder, **settings)
    for file in folder.iterdir():
        os.utime(file, (1, 1))
    return path


@pytest.fixture
def load(compilations):  # noqa: F811
    async def load(source, inputs=X, *, backends=("cpu",), threads=2, **options):
        """Give the first number of the answer, and whether the model had to be compiled."""
        compilations.clear()
        async with trinn.open_runtime(backends=backends, threads=threads) as runtime:
            model = await runtime.load(source, **options)
            was_compiled = bool(compilations)
            return next(iter((await model.run(inputs)).values())).flat[0], was_compiled

    return load


async def test_a_second_load_is_the_same_model_with_mapped_weights(tmp_path, entries, compilations):  # noqa: F811
    path = product(tmp_path, 2)
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        uncached, first, second = [await runtime.load(path, cache=wanted) for wanted in (False, True, True)]
        assert len(compilations) == 2
        for model in first, second:
            assert (model.explain(), model.metadata) == (uncached.explain(), uncached.metadata)
            for rows in (1, 5):
                assert ((await model.run(np.ones((rows, WIDTH), np.float32)))["y"] == 2 * WIDTH).all()
            ((_, weights),) = model._compiled.networks[0].account.stored
            assert isinstance(weights.handle.base.base, Pages)
    assert os.name == "nt" or entries()[0].stat().st_mode & 0o777 == 0o400


@pytest.mark.parametrize("is_external", [False, True], ids=["model", "external data"])
async def test_files_rewritten_with_the_same_size_and_date_are_noticed(tmp_path, load, is_external):
    for weight, is_new in [(1, True), (1, False), (2, True), (2, False), (1, False)]:
        path = product(tmp_path / "model", weight, save_as_external_data=is_external)
        assert await load(path) == (weight * WIDTH, is_new)


async def test_missing_data_is_an_error_though_the_model_is_cached(tmp_path, load):
    await load(path := product(tmp_path, 1, save_as_external_data=True))
    (tmp_path / "data").unlink()
    with pytest.raises(trinn.ModelError, match="is not a file"):
        await load(path)


async def test_a_file_that_changes_during_the_load_is_not_stored(tmp_path, load, entries, monkeypatch):
    read_file, path = loading.read_file, product(tmp_path, 1)
    monkeypatch.setattr(loading, "read_file", lambda *given: product(tmp_path, 2) and read_file(*given))
    assert await load(path) == (2 * WIDTH, True)
    assert not entries()


@pytest.mark.parametrize(
    "options",
    [
        {"outputs": ["m"]},
        {"precision": "float16"},
        {"executor": "linear"},
        {"granularity": "op"},
        {"pins": {"MatMul": "reference"}},
        {"fallback": False},
        {"batch": trinn.Batch(max_size=4)},
        {"backends": ["reference"]},
        {"threads": 1},
    ],
    ids=lambda options: next(iter(options)),
)
async def test_other_options_have_another_entry(tmp_path, load, options):
    path = product(tmp_path, 1)
    outcomes = [await load(path, **each) for each in ({}, options, options, {})]
    assert outcomes == [(WIDTH, True), (WIDTH, True), (WIDTH, False), (WIDTH, False)]


@pytest.mark.parametrize(
    "name", ["backends.cpu.backend.toolchain", "api.model_cache._source_digest", "api.model_cache._release"]
)
async def test_another_processor_or_release_has_another_entry(tmp_path, load, monkeypatch, name):
    await load(path := product(tmp_path, 1))
    monkeypatch.setattr(f"trinn.{name}", lambda *_: "another")
    assert await load(path) == (WIDTH, True)


def test_the_source_is_hashed_only_if_it_is_what_was_imported(tmp_path, monkeypatch):
    monkeypatch.undo()
    (source := tmp_path / "api" / "model_cache.py").parent.mkdir()
    monkeypatch.setattr(model_cache, "__file__", str(source))
    monkeypatch.setattr(model_cache, "_IMPORTED_AT", float("inf"))
    assert len({source.write_text(text) and model_cache._source_digest() for text in "aba"}) == 2
    monkeypatch.setattr(model_cache, "_IMPORTED_AT", 0)
    with pytest.raises(model_cache.Unstorable, match="changed since it was imported"):
        model_cache._source_digest()


def test_every_part_of_a_file_is_in_its_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(model_cache, "_PART_BYTES", 4)
    monkeypatch.setattr(model_cache, "_READ_BYTES", 2)
    files, path = [bytes(10), bytes(11), *(flipped(bytes(10), at) for at in range(10))], tmp_path / "file"
    assert len({path.write_bytes(each) and model_cache._file_digest(path) for each in files}) == len(files)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


DAMAGE = {
    "empty": lambda data, other: b"",
    "cut short": lambda data, other: data[:-40],
    "too long": lambda data, other: data + b"\0",
    "in the weights": lambda data, other: flipped(data, 9999),
    "in the plan": lambda data, other: flipped(data, len(data) - 99),
    "another format": lambda data, other: data.replace(b"archive 1", b"archive 2"),
    "another model's": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
async def test_a_damaged_entry_is_rebuilt(tmp_path, load, entries, damage):
    await load(product(tmp_path, 2))
    (other,) = entries()
    await load(path := product(tmp_path, 1))
    (entry,) = set(entries()) - {other}
    entry.chmod(0o600)
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))
    assert [await load(path), await load(path)] == [(WIDTH, True), (WIDTH, False)]


async def test_what_is_not_written(tmp_path, load, monkeypatch):
    path = product(tmp_path, 1)
    await load(path.read_bytes())
    await load(onnx.load(path))
    await load(path, cache=False)
    await load(path, backends=[Eager()])
    monkeypatch.setenv("TRINN_CACHE_MODELS", "0")
    await load(path)
    assert not (tmp_path / "compiled").exists()


async def test_a_cache_that_cannot_be_written_is_still_read(tmp_path, load, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    await load(old := product(tmp_path / "old", 1))
    new = product(tmp_path / "new", 2)
    for name in ("os.mkdir", "os.open", "os.utime"):
        monkeypatch.setattr(name, refuse)
    assert [await load(old), await load(new)] == [(WIDTH, False), (2 * WIDTH, True)]


async def test_a_custom_operator_is_never_stored_or_passed_over(tmp_path, load, monkeypatch):
    monkeypatch.setattr(custom, "_operators", {})
    model = parse(
        "g (float[1] x) => (float[1] y) <float[1] c = {9}> { g = com.microsoft.Gelu(c) y = Add(x, g) }"
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    assert await load(path := saved(model, tmp_path), [0]) == (9, True)
    for factor in (2, 3):  # it runs at load, so only its result is in the plan
        custom.custom_operator("Gelu")(lambda x, factor=factor: x * factor)
        assert await load(path, [0]) == (9 * factor, True)


async def test_defaults_can_be_overridden_after_a_warm_start(tmp_path, load):
    path = saved(scaling(), tmp_path, save_as_external_data=True)
    assert [await load(path, {"x": [[1, 2]], "g": [3, 4]}) for _ in range(2)] == [(13, True), (13, False)]


@pytest.mark.parametrize(("seed", "distinct"), [("", 3), ("<seed = 1.0>", 1)])
async def test_random_numbers_repeat_only_with_a_seed(tmp_path, load, seed, distinct):
    path = saved(parse(f"g (float[1] x) => (float[1] y) {{ y = RandomNormalLike {seed} (x) }}"), tmp_path)
    outcomes = [await load(path, [0], cache=wanted) for wanted in (False, True, True)]
    assert len({number for number, _ in outcomes}) == distinct
    assert not outcomes[-1][1]


async def test_loops_and_branches_are_stored(tmp_path, load):
    model = parse("""g (float[1] x, int64 turns, bool flag) => (float[1] y) {
        z = Loop(turns, , x) <body = turn (int64 i, bool c, float[1] a) => (bool d, float[1] b) {
            d = Identity(c) b = Add(a, a) }>
        y = If(flag) <then_branch = yes () => (float[1] r) { r = Neg(z) },
                      else_branch = no () => (float[1] s) { s = Relu(z) }> }""")
    path = saved(model, tmp_path)
    assert await load(path, {"x": [1], "turns": 3, "flag": True}) == (-8, True)
    assert await load(path, {"x": [1], "turns": 4, "flag": False}) == (16, False)


async def test_a_generator_is_stored_for_its_context(tmp_path, compilations):  # noqa: F811
    folder, answers = write_folder(tmp_path, grouped()), []
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        for options in ({"cache": False}, {}, {}, {"context": 40}):
            generator = await runtime.load_generator(folder, **options)
            answers.append((await collect(generator, prompt_of(17), 8), len(compilations)))
    assert answers == [(answers[0][0], count) for count in (1, 2, 2, 3)]


async def test_a_generator_follows_its_config(tmp_path):
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        folder = write_folder(tmp_path, grouped())
        tokens = await collect(await runtime.load_generator(folder), prompt_of(5), 4)
        write_folder(tmp_path, grouped(), suppress_tokens=[tokens[0].id])
        assert (await collect(await runtime.load_generator(folder), prompt_of(5), 4))[0].id != tokens[0].id


async def test_a_generator_with_a_file_for_the_prompt_notices_a_change_to_it(tmp_path):
    folder = write_folder(tmp_path, plain(), file="decoder_with_past_model.onnx")
    onnx.save(plain(has_past=False), folder / "decoder_model.onnx")
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        await runtime.load_generator(folder)
        (folder / "decoder_model.onnx").write_bytes(b"damaged")
        with pytest.raises(trinn.ModelError, match=r"decoder_model\.onnx"):
            await runtime.load_generator(folder)


async def test_a_stored_model_is_traced_and_limited_as_any_other(tmp_path):
    path, traces = product(tmp_path, 1), []
    for wanted in (False, True, True):
        events = []
        async with trinn.open_runtime(backends=["cpu"], trace=events.append) as runtime:
            await (await runtime.load(path, cache=wanted)).run(X)
        traces.append({event["name"] for event in events})
    assert traces == [traces[0]] * 3
    async with trinn.open_runtime(backends=["cpu"], memory_limit=1000) as runtime:
        with pytest.raises(trinn.MemoryLimitError, match=path.name):
            await runtime.load(path)


async def test_links_are_followed_anew(tmp_path, load):
    link = tmp_path / "current"
    for weight in (1, 2):
        path = product(tmp_path / str(weight), weight, save_as_external_data=True)
        link.unlink(missing_ok=True)
        link.symlink_to(path)
        assert [await load(link), await load(link)] == [(weight * WIDTH, True), (weight * WIDTH, False)]


async def test_a_model_that_calls_python_says_why_it_is_not_cached(tmp_path, load, entries, caplog):
    caplog.set_level("DEBUG", "trinn")
    body = 'found = RegexFullMatch <pattern = "a+"> (x) y = Cast <to = 1> (found)'
    model = parse(f"g (string[1] x) => (float[1] y) {{ {body} }}", opset=20)
    assert await load(saved(model, tmp_path), ["aa"], backends=["cpu", "reference"]) == (1, True)
    assert not entries()
    assert "is a Python function" in caplog.text


WARM_START = """
import sys, numpy, trinn.sync
from trinn.backends import caching
caching.MODELS = sys.argv[2]
with trinn.sync.open_runtime(backends=["cpu"]) as runtime:
    print(runtime.load(sys.argv[1]).run(numpy.ones((1, 96), "float32"))["y"][0, 0])
print(*sorted({"numba", "onnx", "google.protobuf", "trinn.graph.passes"} & set(sys.modules)))
"""


def test_a_new_process_imports_neither_numba_nor_onnx(tmp_path):
    command = [sys.executable, "-c", WARM_START, product(tmp_path, 2), tmp_path / "compiled"]
    root = Path(__file__).parents[2]
    first, second = (subprocess.check_output(command, cwd=root, text=True).split() for _ in range(2))
    assert "onnx" in first
    assert second == ["192.0"]
