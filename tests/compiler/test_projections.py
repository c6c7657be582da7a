"""Self-attention's three projections become one product, on a backend that asks for that."""

import numpy as np
import pytest

import trinn
from trinn import graph
from trinn.graph import ops
from trinn.graph.ir import apply
from trinn.testing.case import sample, weights

pytestmark = pytest.mark.opencl


def attention(*, depth=8, crossed=False, keys_are_read=False):
    x = graph.placeholder("x", np.float32, ("batch", "tokens", 12))

    def projected(source):
        matrix, bias = weights(12, 3 * depth, depth=12).array, sample(3 * depth)
        product = apply(ops.MatMul(), source, graph.constant(matrix), graph.constant(bias))
        return apply(ops.Reshape(zero_copies=True), product, graph.constant([0, 0, 3, depth]))

    q, k, v = projected(-x if crossed else x), projected(x), projected(x)
    return graph.Graph([x], {"y": apply(ops.Attention(0.3), q, k, v)} | ({"k": k} if keys_are_read else {}))


@pytest.mark.parametrize(
    ("source", "products"),
    [
        (attention(), 1),
        (attention(depth=6), 3),
        (attention(crossed=True), 3),
        (attention(keys_are_read=True), 3),
    ],
    ids=["self", "unaligned", "crossed", "keys-are-read"],
)
async def test_only_plain_self_attention_is_joined(source, products):
    feed = sample(2, 5, 12)
    async with trinn.open_runtime(backends=["opencl", "reference"]) as runtime:
        model, plain = await runtime.load(source), await runtime.load(source, backends=["reference"])
        actual, expected = await model.run(feed), await plain.run(feed)
    np.testing.assert_allclose(actual["y"], expected["y"], rtol=2e-5, atol=2e-5)
    kernels = [operation.op for actor in model.explain().actors for operation in actor.operations]
    assert (kernels.count("MatMul"), kernels.count("Slice")) == (products, 0)
    assert (
        sum(operation.op == "MatMul" for actor in plain.explain().actors for operation in actor.operations)
        == 3
    )
