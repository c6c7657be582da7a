"""Small files that ask for a great deal are refused, or load without doing it."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import trinn
from tests.graph.onnx.models import declare, make_model, single
from tests.graph.tflite.writer import Writer, options
from trinn.graph import limits

X = np.ones((1, 1, 4, 4), np.float32)
MEBIBYTE = 1 << 20


@pytest.fixture
async def runtime(monkeypatch):
    """Budgets that are quicker to use up than the real ones."""
    monkeypatch.setattr(limits, "NODES", 2000)
    monkeypatch.setattr(limits, "CONSTANT_BYTES", 16 * MEBIBYTE)
    monkeypatch.setattr("trinn.compiler.memory.MOST_OVERLAPS", 2000)
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        yield runtime


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19, "f": 1]> g {text}')


def functions(depth, body):
    """Each function's `body` calls the one below it."""
    bodies = ["y = Identity(x)", *(body.format(f"f.f{level}") for level in range(depth))]
    header = '<domain: "f", opset_import: ["": 19, "f": 1]>'
    defined = " ".join(f"{header} f{level} (x) => (y) {{ {text} }}" for level, text in enumerate(bodies))
    return parsed(f"(float[1] x) => (float[] y) {{ y = f.f{depth}(x) }} {defined}")


def sparse_tensor():
    model = make_model([helper.make_node("Neg", ["w"], ["y"])])
    values, indices = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1 << 32]))
    return model


def side_by_side(count):
    branches = " ".join(f"t{n} = LeakyRelu <alpha = {n}.5> (x) s{n} = Softmax(t{n})" for n in range(count))
    outputs = ", ".join(f"float[] s{n}" for n in range(count))
    return parsed(f"(float[2] x) => ({outputs}) {{ {branches} }}")


def branches_that_share_subgraphs(depth):
    writer = Writer()
    below = None
    for level in range(depth + 1):
        inner = writer if level == depth else writer.subgraph()
        y = flag = inner.input("flag", bool, [1])
        if below is not None:
            table = options("If", then_subgraph_index=below, else_subgraph_index=below)
            y = inner.apply("IF", [flag, flag], "y", table, dtype=bool)
        below = inner.close([y]) if level < depth else None
    return writer.finish([y])


def huge_variable():
    writer = Writer()
    state = writer.tensor("state", shape=[1 << 16, 1 << 16], variable=True)
    return writer.finish([writer.apply("NEG", [state], "y")])


def identity_of(shape):
    return make_model([helper.make_node("Identity", ["x"], ["y"])], [declare("x", shape=shape)])


REFUSED = {
    "axes of an input": (lambda: identity_of([1] * 33), "33 axes"),
    "axes of a result": (lambda: single("Reshape", X, [16] + [1] * 32), "33 axes"),
    "size of an input": (lambda: identity_of([1 << 21] * 2), "elements"),
    "size of a result": (lambda: single("Expand", X, [1 << 40, 1, 1, 1]), "elements"),
    "size of an empty tensor": (lambda: identity_of([0, 1 << 62, 1 << 62]), "elements"),
    "window": (lambda: single("MaxPool", X, kernel_shape=[1 << 11] * 2, auto_pad="SAME_UPPER"), "taps"),
    "padding": (lambda: single("MaxPool", X, kernel_shape=[1, 1], pads=[1 << 31, 0, 0, 0]), "32-bit"),
    "nested functions": (lambda: functions(40, "y = {0}(x)"), "32 deep"),
    "functions that multiply": (lambda: functions(30, "t = {0}(x) y = {0}(t)"), "too many operations"),
    "subgraphs that multiply": (lambda: branches_that_share_subgraphs(30), "too many operations"),
    "sparse tensor": (sparse_tensor, "too many bytes"),
    "variable": (huge_variable, "too many bytes"),
    "tensors alive together": (lambda: side_by_side(80), "alive together"),
}


@pytest.mark.parametrize(("build", "message"), REFUSED.values(), ids=REFUSED)
async def test_a_model_over_a_limit_is_refused(runtime, build, message):
    with pytest.raises(trinn.ModelError, match=message):
        await runtime.load(build())


async def test_a_request_over_a_limit_is_refused(runtime):
    model = await runtime.load(parsed("(float[1] x, int64[2] s) => (float[] y) { y = Expand(x, s) }"))
    with pytest.raises(trinn.InputError, match="elements"):
        await model.run({"x": [1], "s": [1 << 21, 1 << 21]})


async def peak_of_loading(runtime, source):
    tracemalloc.start()
    try:
        await runtime.load(source)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def repeated(step, count):
    return " ".join(step.format(f"t{n + 1}", f"t{n}") for n in range(count))


EXPENSIVE = {
    "doubling": "t0 = ConstantOfShape(n) " + repeated("{0} = Concat <axis = 0> ({1}, {1})", 16),
    "many copies": "t0 = ConstantOfShape(n) " + repeated("{0} = Sin({1})", 16),
    "a scalar along a huge axis": "t1 = Reshape(x, wide) t16 = Add(t1, half)",
    "squared sizes": "t0 = Shape(x) "
    + repeated("{0}a = Mul({1}, {1}) {0}b = Mul({0}a, {0}a) {0} = Mul({0}b, {0}b)", 16),
}


@pytest.mark.parametrize("body", EXPENSIVE.values(), ids=EXPENSIVE)
async def test_what_is_too_expensive_to_fold_is_left_for_the_request(runtime, body):
    constants = f"int64[1] n = {{{MEBIBYTE}}}, int64[1] wide = {{{1 << 28}}}, float half = {{0.5}}"
    source = parsed(f"(float[k] x) => (float[] t16) <{constants}> {{ {body} }}")
    assert await peak_of_loading(runtime, source) < 60 * MEBIBYTE


WIDE = 1 << 25
SPREAD = {
    "a norm along a huge axis": lambda: parsed(
        f"(float[1, {WIDE}] x) => (float[] y) <float e = {{0.1}}, int64[1] last = {{-1}}> "
        "{ s = Mul(x, x) m = ReduceMean(s, last) v = Add(m, e) r = Sqrt(v) y = Div(x, r) }"
    ),
    "the taps of a huge kernel": lambda: parsed(
        f"(float[1, 1, 4096, 4096] x, float[1, {WIDE}, 1, 1] o) => (float[] y) {{ y = DeformConv(x, x, o) }}"
    ),
    "a column less a row of zero points": lambda: make_model(
        [helper.make_node("MatMulInteger", ["column", "x", "row"], ["y"])],
        [declare("x", np.uint8, [8192, 1])],
        constants={"column": np.ones((8192, 1), np.uint8), "row": np.ones((1, 8192), np.uint8)},
    ),
}


@pytest.mark.parametrize("build", SPREAD.values(), ids=SPREAD)
async def test_a_declared_size_takes_no_memory_at_load(runtime, build):
    assert await peak_of_loading(runtime, build()) < 60 * MEBIBYTE


async def test_many_tensors_cannot_copy_one_external_file_without_end(runtime, tmp_path):
    (tmp_path / "weights.bin").write_bytes(bytes(MEBIBYTE))
    names = [f"w{number}" for number in range(60)]
    model = make_model([helper.make_node("Max", names, ["y"])])
    for name in names:
        tensor = model.graph.initializer.add(name=name, data_type=onnx.TensorProto.UINT8, dims=[MEBIBYTE])
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="weights.bin")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(trinn.ModelError, match="too many bytes"):
        await runtime.load(tmp_path / "model.onnx")


async def test_deep_branches_load_without_doubling_the_work_at_each_depth(runtime):
    body = "y0 = Neg(x)"
    for depth in range(30):
        inner, other = f"t () => (float y{depth}) {{ {body} }}", "e () => (float z) { z = Abs(x) }"
        body = f"y{depth + 1} = If(c) <then_branch = {inner}, else_branch = {other}>"
    model = await runtime.load(parsed(f"(float x, bool c) => (float y30) {{ {body} }}"))
    assert (await model.run({"x": 2, "c": True}))["y30"] == -2


async def test_a_long_chain_earns_its_nodes_and_needs_no_recursion(runtime):
    source = parsed(f"(float[2] t0) => (float[] t1200) {{ {repeated('{0} = Softmax({1})', 1200)} }}")
    model = await runtime.load(source)
    np.testing.assert_allclose((await model.run([1, 2]))["t1200"], [0.5, 0.5], rtol=1e-6)
