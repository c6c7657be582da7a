"""Writing a model to the cache keeps to the limit, and no mishap on the way spoils the load."""

# ruff: noqa: F811 (the fixtures are imported)

import errno
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import trio
from onnx import numpy_helper

import trinn
from tests.api.test_defaults import saved
from tests.api.test_load_memory import layers, scaled, traced_load
from tests.api.test_model_cache import WIDTH, entries, load, product  # noqa: F401 (fixtures)
from tests.api.test_specialising import compilations  # noqa: F401 (a fixture)
from tests.decoders import collect, grouped, prompt_of, write_folder
from tests.graph.onnx.test_programs import parse
from trinn.api import model_cache
from trinn.backends import caching
from trinn.backends.drafts import Draft
from trinn.compiler.archives import Archive

DEPTH = 4096
DEEP = np.ones((2, DEPTH), np.float32)


async def test_the_least_recently_used_models_go(tmp_path, load, entries, monkeypatch):
    first, second, third = (product(tmp_path / str(weight), weight) for weight in (1, 2, 3))
    await load(first)
    size = entries()[0].stat().st_size
    monkeypatch.setenv("TRINN_CACHE_LIMIT", str(size * 5 // 2))
    order = second, first, third, first, second
    assert [(await load(path))[1] for path in order] == [True, False, True, False, True]
    kept, too_large = entries(), two_products(tmp_path)
    assert await load(too_large, DEEP) == (3 * DEPTH, True)
    assert entries() == kept
    monkeypatch.setenv("TRINN_CACHE_LIMIT", str(size - 1))
    assert await load(third) == (3 * WIDTH, True)
    assert entries() == kept


def fill_the_disk(monkeypatch, after):
    def write(draft, piece):
        usual(draft, piece[: max(after - draft._file.tell(), 0)])
        if draft._file.tell() >= after:
            raise OSError(errno.ENOSPC, "No space left on device")

    usual = Draft.write
    monkeypatch.setattr(Draft, "write", write)


def two_products(folder):
    """Save a model whose weights differ and grow when they are packed. It gives `3 * DEPTH` for ones."""
    body = "a = MatMul(x, v) b = MatMul(x, w) y = Add(a, b)"
    model = parse(f"g (float[N, {DEPTH}] x) => (float[N, 1] y) {{ {body} }}")
    for name, weight in ("v", 1), ("w", 2):
        model.graph.initializer.append(numpy_helper.from_array(np.full((DEPTH, 1), weight, np.float32), name))
    return saved(model, folder)


@pytest.mark.parametrize("share", [0, 0.2, 0.7, 0.9999], ids=["header", "first", "second", "records"])
async def test_a_full_disk_costs_no_second_load(tmp_path, load, monkeypatch, entries, compilations, share):
    await load(path := two_products(tmp_path), DEEP)
    fill_the_disk(monkeypatch, int(share * entries()[0].stat().st_size))
    shutil.rmtree(tmp_path / "compiled")
    assert await load(path, DEEP) == (3 * DEPTH, True)
    assert len(compilations) == 1
    assert not list((tmp_path / "compiled").iterdir())


async def test_a_model_that_outgrows_the_limit_is_written_only_once(tmp_path, load, monkeypatch, entries):
    path, archives = two_products(tmp_path), []
    monkeypatch.setattr(model_cache, "Archive", lambda *given: archives.append(given) or Archive(*given))
    monkeypatch.setenv("TRINN_CACHE_LIMIT", str(2 * path.stat().st_size))
    for _ in range(2):
        assert await load(path, DEEP) == (3 * DEPTH, True)
    assert (len(archives), entries()) == (1, [])
    monkeypatch.delenv("TRINN_CACHE_LIMIT")
    assert [(await load(path, DEEP))[1] for _ in range(2)] == [True, False]


async def test_a_model_evicts_stale_kernels_but_none_in_use(tmp_path, load, monkeypatch, entries):
    first, second = (product(tmp_path / str(weight), weight) for weight in (1, 2))
    await load(first)
    size = entries()[0].stat().st_size
    caching.KINDS[str(tmp_path / "kernels")] = "kernels"
    caching.write_entry(kernel := tmp_path / "kernels" / f"{0:016}.bin", bytes(size // 2))
    monkeypatch.setenv("TRINN_CACHE_LIMIT", str(size * 5 // 4))
    assert [await load(second), await load(second)] == [(2 * WIDTH, True)] * 2
    assert kernel.exists()
    os.utime(kernel, (1, 1))
    assert [await load(second), await load(second)] == [(2 * WIDTH, True), (2 * WIDTH, False)]
    assert not kernel.exists()


@pytest.mark.skipif(os.name == "nt", reason="an open file cannot be removed there")
async def test_a_model_may_be_removed_while_it_loads(tmp_path, load, monkeypatch):
    path, usual = product(tmp_path, 3), Archive.stow
    monkeypatch.setattr(Archive, "stow", lambda *given: path.unlink(missing_ok=True) or usual(*given))
    assert await load(path) == (3 * WIDTH, True)


async def test_weights_that_the_disk_spoils_are_never_used(tmp_path, load, monkeypatch):
    usual, path = Draft.write, product(tmp_path, 3)
    with monkeypatch.context() as patch:
        patch.setattr(Draft, "write", lambda draft, piece: usual(draft, bytes(len(piece))))
        with pytest.RaisesGroup(pytest.RaisesExc(trinn.ModelError, match="read back"), allow_unwrapped=True):
            await load(path)
    assert await load(path) == (3 * WIDTH, True)


async def test_drafts_of_killed_loads_go_and_no_draft_evicts_a_model(tmp_path, load, entries, monkeypatch):
    await load(product(tmp_path, 1))
    abandoned = Path(shutil.copy(entries()[0], entries()[0].with_suffix(".00.draft")))
    monkeypatch.setenv("TRINN_CACHE_LIMIT", str(abandoned.stat().st_size * 5 // 2))
    with Draft(entries()[0], 0o600) as running:
        running.write(abandoned.read_bytes())
        await load(product(tmp_path, 2))
        assert list(abandoned.parent.glob("*.draft")) == [running._path]
    assert len(entries()) == 2


async def test_a_generator_loads_although_the_disk_fills_up(tmp_path, monkeypatch, entries):
    folder, prompt = write_folder(tmp_path / "model", grouped()), prompt_of(5)
    fill_the_disk(monkeypatch, 1000)
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        first, second = [await runtime.load_generator(folder, cache=wanted) for wanted in (True, False)]
        assert await collect(first, prompt, 4) == await collect(second, prompt, 4)
    assert not entries()


@pytest.mark.skipif(os.name == "nt", reason="an open file cannot be removed there")
@pytest.mark.parametrize("moment", [(Archive, "finish"), (caching, "write_entry")], ids=["draft", "entry"])
async def test_a_load_survives_the_clearing_of_the_cache(tmp_path, load, monkeypatch, moment):
    def clearing(*given):
        usual(*given)
        for file in caching.removable_files():
            file.path.unlink()

    usual = getattr(*moment)
    monkeypatch.setattr(*moment, clearing)
    assert await load(product(tmp_path, 3)) == (3 * WIDTH, True)


async def test_a_cancelled_load_leaves_no_draft(tmp_path, monkeypatch):
    def stow(archive, array):
        trio.from_thread.run_sync(scope.cancel)
        return usual(archive, array)

    usual = Archive.stow
    monkeypatch.setattr(Archive, "stow", stow)
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        with trio.CancelScope() as scope:
            await runtime.load(layers(tmp_path))
    assert scope.cancelled_caught
    assert not list((tmp_path / "compiled").iterdir())


async def test_a_first_load_holds_few_of_its_weights_at_once(tmp_path, entries):
    path = scaled(tmp_path)
    await traced_load(path)
    entries()[0].unlink()
    async with trinn.open_runtime(backends=["cpu", "reference"]) as runtime:
        tracemalloc.start()
        try:
            await runtime.load(path)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 0.3 * entries()[0].stat().st_size
