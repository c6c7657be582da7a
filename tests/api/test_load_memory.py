"""A load never holds a model's weights twice, and is done with its files when it returns."""

import os
import tracemalloc
import weakref
from functools import partial

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import trinn
from tests.api.test_defaults import saved
from tests.graph.onnx.models import noise
from tests.graph.onnx.test_programs import parse
from tests.graph.tflite.writer import Writer, options
from trinn.api import compiling
from trinn.api.sources import read_source
from trinn.graph.contents import OnDisk
from trinn.graph.ir import nodes
from trinn.graph.lazy import LazyType, lazy
from trinn.graph.onnx import importer
from trinn.graph.pages import lies_in_pages

LAYERS, WIDTH = 32, 384
WORDS = LAYERS * WIDTH // 2
ID = np.array([3])


def with_constants(model, constants):
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    return model


def layers(folder, *, rounding=np.float32, stored=np.float32, **settings):
    """A table that is used as it is, weights that are packed, and last a very large matrix."""
    steps = " ".join(f"m{n} = MatMul(x{n}, w{n}) x{n + 1} = Tanh(m{n})" for n in range(LAYERS))
    kind = "float16" if stored is np.float16 else "float"
    body = f"x0 = Gather(table, id) {steps} y = MatMul(x{LAYERS}, head)"
    constants = {f"w{n}": noise(WIDTH, WIDTH) + n for n in range(LAYERS)}
    constants |= {"table": noise(WORDS, WIDTH), "head": noise(WIDTH, WORDS)}
    constants = {name: array.astype(rounding).astype(stored) for name, array in constants.items()}
    model = parse(f"g (int64[1] id) => ({kind}[1, {WORDS}] y) {{ {body} }}")
    return saved(with_constants(model, constants), folder, **settings)


def scaled(folder):
    steps = " ".join(
        f"m{n} = MatMul(x{n}, w{n}) s{n} = Mul(m{n}, scale) x{n + 1} = Tanh(s{n})" for n in range(LAYERS)
    )
    body = f"x0 = Gather(table, id) {steps} y = Identity(x{LAYERS})"
    model = parse(f"g (int64[1] id) => (float[1, {WIDTH}] y) {{ {body} }}")
    constants = {f"w{n}": noise(WIDTH, WIDTH) + n for n in range(LAYERS)}
    constants |= {"table": noise(4, WIDTH), "scale": np.full(WIDTH, 0.3, np.float32)}
    return saved(with_constants(model, constants), folder)


def tied(folder):
    """A quantised decoder, whose embedding and output layer are one initializer."""

    def product(x, weights, columns):
        sizes = f"K = {WIDTH}, N = {columns}, block_size = {WIDTH // 3}, bits = 8"
        return f"com.microsoft.MatMulNBits <{sizes}> ({x}, {weights}, {weights}_scales)"

    look_up = f"com.microsoft.GatherBlockQuantized <bits = 8, block_size = {WIDTH // 3}>"
    steps = " ".join(f"x{n + 1} = {product(f'x{n}', f'w{n}', WIDTH)}" for n in range(2 * LAYERS))
    head = product(f"x{2 * LAYERS}", "table", 2 * WORDS)
    body = f"x0 = {look_up} (table, id, table_scales) {steps} y = {head}"
    random, constants = np.random.default_rng(0), {}
    for name, columns in {"table": 2 * WORDS, **{f"w{n}": WIDTH for n in range(2 * LAYERS)}}.items():
        constants[name] = random.integers(0, 256, (columns, WIDTH), np.uint8)
        constants[f"{name}_scales"] = random.random((columns, 3), np.float32) / 1000
    return saved(with_constants(parse(f"g (int64[1] id) => (float[1, n] y) {{ {body} }}"), constants), folder)


def split(folder):
    """One stored tensor, which is cut into all the layers' weights."""
    parts = ", ".join(f"w{n}" for n in range(LAYERS))
    steps = " ".join(f"x{n + 1} = Mul(x{n}, w{n})" for n in range(LAYERS))
    body = f"{parts} = Split <num_outputs = {LAYERS}> (w) x0 = Cast <to = 1> (id) {steps} y = Neg(x{LAYERS})"
    model = parse(f"g (int64[1] id) => (float[n, m] y) {{ {body} }}")
    return saved(with_constants(model, {"w": noise(LAYERS * WIDTH, WIDTH)}), folder)


def tflite(folder, *, defers=False):
    writer = Writer()
    operands = writer.constant(noise(4, WIDTH)), writer.input("id", np.int64, [1])
    x = writer.apply("GATHER", operands, "x", options("Gather"))
    if defers:
        x = writer.apply("EXPAND_DIMS", (x, writer.input("axis", np.int32, [1])), "expanded")
    for n in reversed(range(LAYERS)):
        operands = x, writer.constant(noise(WIDTH, WIDTH) / WIDTH), None
        x = writer.apply("FULLY_CONNECTED", operands, f"x{n}" if n else "y", options("FullyConnected"))
    (path := folder / "model.tflite").write_bytes(writer.finish([x]))
    return path


FILES = {
    "one file": layers,
    "external data": partial(layers, save_as_external_data=True),
    "a file for each": partial(layers, save_as_external_data=True, all_tensors_to_one_file=False),
    "float16": partial(layers, stored=np.float16),
    "bfloat16 as float32": partial(layers, rounding=ml_dtypes.bfloat16),
    "scaled": scaled,
    "tied": tied,
    "TFLite": tflite,
}


@pytest.fixture
def open_files(monkeypatch):
    files, opening = weakref.WeakSet(), OnDisk.__init__
    monkeypatch.setattr(OnDisk, "__init__", lambda file, *given: opening(file, *given) or files.add(file))
    return files


@pytest.mark.parametrize("save", FILES.values(), ids=FILES)
async def test_the_peak_is_little_more_than_the_packed_weights(tmp_path, open_files, no_collector, save):
    path = save(tmp_path)
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        await (await runtime.load(path)).aclose()  # for the imports and the kernels
        tracemalloc.start()
        try:
            model = await runtime.load(path)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert 1 < peak / runtime.statistics().backends["cpu"].constant_bytes < 1.3
        assert not open_files
        actual = (await model.run(ID))["y"]
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        expected = (await (await runtime.load(path)).run(ID))["y"]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3 * np.abs(expected).max(), equal_nan=False)


async def traced_load(path):
    """The bytes that a second load of the file leaves, and its peak."""
    async with trinn.open_runtime(backends=["cpu", "reference"]) as runtime:
        await (await runtime.load(path)).aclose()
        tracemalloc.start()
        try:
            async with await runtime.load(path):
                return tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()


async def test_the_parts_of_one_weight_share_one_reading_of_it(tmp_path):
    _, peak = await traced_load(path := split(tmp_path))
    assert peak < 2.3 * path.stat().st_size


async def test_a_deferred_operator_keeps_the_weights_once(tmp_path):
    left, _ = await traced_load(path := tflite(tmp_path, defers=True))
    assert 1 < left / path.stat().st_size < 1.3


@pytest.mark.parametrize("stored", [np.float32, np.float16])
def test_the_weights_of_a_proto_stay_out_of_the_heap(tmp_path, stored):
    graph, _ = read_source(onnx.load(layers(tmp_path, stored=stored)), None, None)
    arrays = [value.type.array for node in nodes(graph) for value in node.inputs if value.is_constant]
    assert [lies_in_pages(array) for array in arrays if array.ndim == 2] == [True] * (LAYERS + 2)


async def test_a_graph_that_is_loaded_keeps_its_weights(tmp_path):
    graph, _ = read_source(scaled(tmp_path), None, None)
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        first, second = [await (await runtime.load(graph)).run(ID) for _ in range(2)]
    np.testing.assert_array_equal(first["y"], second["y"])


async def test_a_weight_that_gives_only_a_shape_needs_no_file(tmp_path, open_files):
    body = "g = Gather <axis = 3> (x, w) p = MaxPool <kernel_shape = [2, 2]> (g) y = Shape(p)"
    model = parse(f"g (float[1, 1, h, 4] x) => (int64[4] y) {{ {body} }}")
    path = saved(with_constants(model, {"w": np.zeros(WORDS, np.int64)}), tmp_path)
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        loaded = await runtime.load(path)
        assert not open_files
        assert (await loaded.run(noise(1, 1, 8, 4)))["y"].tolist() == [1, 1, 7, WORDS - 1]


async def test_an_error_does_not_keep_the_file_open(tmp_path, open_files):
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        with pytest.raises(trinn.ModelError, match="no tensor") as raised:
            await runtime.load(scaled(tmp_path), outputs=["missing"])
        assert raised.tb
        assert [file._file.closed for file in open_files] == [True]


@pytest.mark.parametrize("is_external", [False, True])
async def test_what_is_compiled_at_a_request_needs_no_file(tmp_path, open_files, is_external):
    model = parse(f"g (float[a, b, {WIDTH}] x) => (float[n] y) {{ flat = Squeeze(x) y = MatMul(flat, w) }}")
    weights, x = noise(WIDTH, WIDTH), noise(1, 1, WIDTH)
    path = saved(with_constants(model, {"w": weights}), tmp_path, save_as_external_data=is_external)
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        loaded = await runtime.load(path)
        assert loaded.explain().deferred
        assert not open_files
        for file in tmp_path.iterdir():
            file.write_bytes(b"")
        np.testing.assert_allclose((await loaded.run(x))["y"], x[0, 0] @ weights, atol=1e-4)


def after_import(monkeypatch, action):
    cut = compiling.cut
    monkeypatch.setattr(compiling, "cut", lambda *given, **how: [action(), cut(*given, **how)][1])


def while_parsing(monkeypatch, action):
    parse_file = importer._parse
    monkeypatch.setattr(importer, "_parse", lambda file: [parse_file(file), action()][0])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [(lambda path: os.truncate(path, 99), "cut short"), (lambda path: os.utime(path, (1, 1)), "rewritten")],
)
@pytest.mark.parametrize(
    ("kind", "name", "moment"),
    [
        ("one file", "model.onnx", while_parsing),
        ("one file", "model.onnx", after_import),
        ("external data", "data", after_import),
        ("TFLite", "model.tflite", after_import),
    ],
)
async def test_a_file_that_changes_while_it_is_read_is_an_error(
    tmp_path, monkeypatch, change, complaint, kind, name, moment
):
    path = FILES[kind](tmp_path)
    moment(monkeypatch, lambda: change(tmp_path / name))
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        with pytest.raises(trinn.ModelError, match=f"^{path.name}: .*{complaint} while it was being read"):
            await runtime.load(path)


@pytest.mark.skipif(os.name == "nt", reason="Windows does not replace an open file")
async def test_a_file_that_is_replaced_meanwhile_gives_the_model_that_was_opened(tmp_path, monkeypatch):
    path = scaled(tmp_path)
    (newer := tmp_path / "newer").write_bytes(bytes(path.stat().st_size))
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        expected = await (await runtime.load(path)).run(ID)
        after_import(monkeypatch, lambda: newer.replace(path))
        np.testing.assert_array_equal((await (await runtime.load(path)).run(ID))["y"], expected["y"])


def test_no_file_can_have_a_constant_made_without_end():
    makings, array = [], noise(WIDTH, WIDTH)
    first = last = lazy(array.dtype, array.shape, lambda: makings.append(1) or array.copy())
    assert isinstance(first, LazyType)
    assert not makings
    assert all(first.array[0, 0] == array[0, 0] for _ in range(100))
    assert len(makings) < 10
    for _ in range(2000):
        last = lazy(array.dtype, array.shape, lambda source=last: source.array.T, last)
    np.testing.assert_array_equal(last.array, array)
