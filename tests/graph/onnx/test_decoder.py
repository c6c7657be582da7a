"""A tiny decoder generates token by token, with a cache that grows and nothing compiled again."""

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper

import trinn
from tests.decoding import generate, generate_with_peer
from tests.graph.onnx.models import noise, run_peer
from trinn.backends.cpu import CpuBackend

DECODER = """
<ir_version: 10, opset_import: ["" : 24]>
decoder (int64[1, tokens] input_ids, float[1, 2, past, 8] "past.key", float[1, 2, past, 8] "past.value")
    => (float[1, tokens, 50] logits, float[1, 2, all, 8] "present.key", float[1, 2, all, 8] "present.value")
    <int64[4] by_head = {0, 0, 2, 8}, int64[3] merged = {0, 0, 16}, int64 one = {1}, int64 two = {2},
     int64[1] last = {-1}, float lowest = {-1e30}, float zero = {0}, float scale = {0.35}>
{
    past_shape = Shape("past.key")
    ids_shape = Shape(input_ids)
    seen = Gather(past_shape, two)
    fresh = Gather(ids_shape, one)
    total = Add(seen, fresh)
    positions = Range(seen, total, one)
    words = Gather(word_table, input_ids)
    places = Gather(place_table, positions)
    x = Add(words, places)
    normal = LayerNormalization(x, gain)
    qkv = MatMul(normal, projection)
    q, k, v = Split<axis = 2, num_outputs = 3>(qkv)
    ATTENTION
    mixed = Add(x, attended)
    hidden = Gelu<approximate = "tanh">(mixed)
    logits = MatMul(hidden, head)
}
"""
AS_ONE_OPERATOR = """
    attended, "present.key", "present.value" = Attention<is_causal = 1, q_num_heads = 2, kv_num_heads = 2>(
        q, k, v, "", "past.key", "past.value")
"""
SPELT_OUT = """
    q4 = Reshape(q, by_head)
    k4 = Reshape(k, by_head)
    v4 = Reshape(v, by_head)
    queries = Transpose<perm = [0, 2, 1, 3]>(q4)
    keys = Transpose<perm = [0, 2, 1, 3]>(k4)
    values = Transpose<perm = [0, 2, 1, 3]>(v4)
    "present.key" = Concat<axis = 2>("past.key", keys)
    "present.value" = Concat<axis = 2>("past.value", values)
    turned = Transpose<perm = [0, 1, 3, 2]>("present.key")
    products = MatMul(queries, turned)
    scores = Mul(products, scale)
    start = Sub(one, one)
    columns = Range(start, total, one)
    rows = Unsqueeze(positions, last)
    is_future = Less(rows, columns)
    mask = Where(is_future, lowest, zero)
    masked = Add(scores, mask)
    weights = Softmax(masked)
    heads = MatMul(weights, "present.value")
    by_position = Transpose<perm = [0, 2, 1, 3]>(heads)
    attended = Reshape(by_position, merged)
"""
SHAPES = {
    "word_table": (50, 16),
    "place_table": (40, 16),
    "gain": (16,),
    "projection": (16, 48),
    "head": (16, 50),
}


class Counting(CpuBackend):
    prepared = 0

    def prepare(self, node):
        self.prepared += 1
        return super().prepare(node)


@pytest.mark.parametrize("attention", [AS_ONE_OPERATOR, SPELT_OUT], ids=["one operator", "spelt out"])
async def test_greedy_tokens_agree_with_onnx_runtime(attention, caplog):
    source = onnx.parser.parse_model(DECODER.replace("ATTENTION", attention))
    source.graph.initializer.extend(
        numpy_helper.from_array(noise(*shape), name) for name, shape in SHAPES.items()
    )
    cache = dict.fromkeys(["past.key", "past.value"], np.zeros((1, 2, 0, 8), np.float32))
    backend = Counting(threads=2)
    async with trinn.open_runtime(backends=[backend]) as runtime:
        model = await runtime.load(source, fallback=False)
        prepared = backend.prepared
        caplog.clear()
        with caplog.at_level("INFO", "trinn"):
            tokens = [token async for token in generate(model, cache, [3, 1, 4], 32)]
    assert backend.prepared == prepared > 0
    assert "compiling" not in caplog.text

    def peer(feeds):
        return dict(zip((info.name for info in source.graph.output), run_peer(source, feeds), strict=True))

    assert tokens == generate_with_peer(peer, cache, [3, 1, 4], 32)
    assert len(set(tokens)) > 5
