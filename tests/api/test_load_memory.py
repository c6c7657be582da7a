"""A load never holds a model's weights twice."""

import os
import tracemalloc

import numpy as np
import pytest
from onnx import numpy_helper

import trinn
from tests.api.test_defaults import saved
from tests.graph.onnx.models import noise
from tests.graph.onnx.test_programs import parse
from trinn.api.sources import read_source
from trinn.graph.onnx import importer

LAYERS, WIDTH = 16, 384


def layers(folder, **settings):
    """A table that is used as it is, and then weights that are scaled and packed."""
    steps = " ".join(
        f"m{n} = MatMul(x{n}, w{n}) s{n} = Mul(m{n}, scale) x{n + 1} = Tanh(s{n})" for n in range(LAYERS)
    )
    model = parse(f"g (int64[1] id) => (float[1, {WIDTH}] x{LAYERS}) {{ x0 = Gather(table, id) {steps} }}")
    weights = noise(WIDTH, WIDTH)
    constants = {f"w{n}": weights + n for n in range(LAYERS)}
    constants |= {"table": noise(LAYERS * WIDTH, WIDTH), "scale": np.full(WIDTH, 0.3, np.float32)}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    return saved(model, folder, **settings)


@pytest.mark.parametrize("is_external", [False, True], ids=["one file", "external data"])
async def test_the_peak_is_little_more_than_the_packed_weights(tmp_path, is_external):
    path = layers(tmp_path, save_as_external_data=is_external)
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        await (await runtime.load(path)).aclose()  # for the imports and the kernels
        tracemalloc.start()
        try:
            model = await runtime.load(path)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert 1 < peak / runtime.statistics().backends["cpu"].constant_bytes < 1.3
        assert np.isfinite((await model.run(np.array([3])))[f"x{LAYERS}"]).all()


async def test_weights_that_are_packed_at_import_are_not_held_twice(tmp_path):
    sizes = f"K = {WIDTH}, N = {WIDTH}, block_size = 32, bits = 8"
    steps = " ".join(
        f"x{n + 1} = com.microsoft.MatMulNBits <{sizes}> (x{n}, w{n}, scales)" for n in range(64)
    )
    model = parse(f"g (float[1, {WIDTH}] x0) => (float[1, {WIDTH}] x64) {{ {steps} }}")
    model.opset_import.add(domain="com.microsoft", version=1)
    codes = np.random.default_rng(0).integers(0, 256, (64, WIDTH, WIDTH // 32, 32), np.uint8)
    constants = {f"w{n}": each for n, each in enumerate(codes)} | {"scales": noise(WIDTH, WIDTH // 32)}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    path = saved(model, tmp_path)
    tracemalloc.start()
    try:
        read_source(path, None, None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 < peak / codes.nbytes < 1.5


async def test_a_graph_that_is_loaded_keeps_its_weights(tmp_path):
    graph, _ = read_source(layers(tmp_path), None, None)
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        first, second = [await (await runtime.load(graph)).run(np.array([3])) for _ in range(2)]
    np.testing.assert_array_equal(first[f"x{LAYERS}"], second[f"x{LAYERS}"])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [(lambda path: os.truncate(path, 99), "cut short"), (lambda path: os.utime(path, (1, 1)), "rewritten")],
)
async def test_a_file_that_changes_while_it_is_read_is_an_error(tmp_path, monkeypatch, change, complaint):
    path, parse_file = layers(tmp_path), importer._parse
    monkeypatch.setattr(importer, "_parse", lambda file: [parse_file(file), change(path)][0])
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        with pytest.raises(trinn.ModelError, match=f"model.onnx: .*{complaint} while it was being read"):
            await runtime.load(path)
