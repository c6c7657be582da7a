"""A file in float16 runs on the backends that its float32 original does."""

import numpy as np
import pytest

import trinn
from tests.compiler.plans import placed
from tests.graph.onnx import models
from tests.graph.onnx.test_programs import parse
from tests.support import CUDA, OPENCL, interpret
from trinn.testing.case import sample


def attention(depth):
    return f"""(float16[2, 3, 5, {depth}] q, float16[2, 3, {depth}, 7] k, float16[2, 3, 7, {depth}] v,
        float16[2, 1, 5, 7] mask) => (float16[] y) {{
        products = MatMul(q, k)  scores = Add(products, mask)  shares = Softmax(scores)  y = MatMul(shares, v)
    }}"""


GRAPHS = {
    "masked attention": attention(8),
    "wide heads": attention(136),
    "linear resizing": """(float16[1, 2, 3, 4] x) => (float16[] y) <float[4] scales = {1, 1, 2, 2}> {
        y = Resize<mode = "linear">(x, , scales)
    }""",
    "a running sum": "(float16[3, 9] x) => (float16[] y) <int64 axis = {1}> { y = CumSum(x, axis) }",
    "several outputs": """(float16[4, 1, 3] x, float16[1, 8, 3] w, float16[1, 8, 2] r)
        => (float16[] y, float16[] h, float16[] c) { y, h, c = LSTM<hidden_size = 2>(x, w, r) }""",
}


async def checked(runtime, text, **options):
    """The model, whose answers must be those of the graph as it is written."""
    proto = parse(f"main {text}")
    model = await runtime.load(proto, **options)
    feeds = {
        info.name: sample(*info.shape, scale=0.5 / (number + 1)).astype(np.float16)
        for number, info in enumerate(model.inputs)
    }
    outputs = await model.run(feeds)
    for name, expected in interpret(models.load(proto), feeds).items():
        np.testing.assert_allclose(outputs[name], expected, rtol=2**-9, atol=2**-10, strict=True)
    return model


@pytest.mark.parametrize("backend", [OPENCL, CUDA])
@pytest.mark.parametrize("text", GRAPHS.values(), ids=GRAPHS)
async def test_nothing_leaves_the_gpu(backend, text):
    async with trinn.open_runtime(backends=[backend, "cpu"]) as runtime:
        assert {name for _, name in placed(await checked(runtime, text))} == {backend}


@pytest.mark.opencl
async def test_masked_attention_stays_in_float16():
    async with trinn.open_runtime(backends=["opencl"]) as runtime:
        actors = (await checked(runtime, attention(8), fallback=False)).explain().actors
    (output,) = (each.output for actor in actors for each in actor.operations if each.op == "Attention")
    assert output.startswith("float16")


@pytest.mark.opencl
async def test_an_operator_can_be_pinned_to_a_backend_without_float16():
    async with trinn.open_runtime(backends=["opencl", "cpu"]) as runtime:
        model = await checked(runtime, GRAPHS["a running sum"], pins={"CumSum": "cpu"})
        assert {name for _, name in placed(model)} == {"cpu"}
