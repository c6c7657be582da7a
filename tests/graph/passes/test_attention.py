import numpy as np
import pytest

from tests.graph.passes.support import (
    assert_same_answers,
    build,
    names,
    operators,
    optimized,
    random_feeds,
    source,
    weights,
)
from tests.support import interpret
from trinn.errors import ModelError
from trinn.graph import builder as b
from trinn.graph import elementwise, placeholder
from trinn.graph.composites import not_equal
from trinn.graph.ir import nodes
from trinn.graph.sizes import as_vector, reshaped, sizes_of

SWAP = (0, 2, 1, 3)
QKV = [["n", "q", 2, 4], ["n", "k", 2, 4], ["n", "k", 2, 5]]
CAUSAL = np.triu(np.full((3, 3), -np.inf, np.float32), 1)


def attend(q, k, v, mask=None, *, scale_q=1, scale_k=1, divisor=1, log=False):
    scores = b.matmul(b.transpose(q, SWAP) * scale_q, b.transpose(k, (0, 2, 3, 1)) * scale_k) / divisor
    shares = b.softmax(scores if mask is None else mask + scores, log=log)
    return b.transpose(b.matmul(shares, b.transpose(v, SWAP)), SWAP)


RECOGNISED = {
    "plain": (attend, QKV, 1),
    "scaled scores": (lambda *qkv: attend(*qkv, divisor=2), QKV, 0.5),
    "divided scores": (lambda *qkv: attend(*qkv, divisor=5), QKV, 0.2),
    "a mask for each batch": (lambda *qkv: attend(*qkv, divisor=4), [*QKV, ["n", 1, 1, "k"]], 0.25),
    "two queries": (attend, [[2, 2, 2, 4], [2, 9, 2, 4], [2, 9, 2, 4]], 1),
    "a mask that adds batches": (attend, [*[[1, 3, 2, 4]] * 3, [2, 1, 3, 3]], 1),
    "a causal mask": (lambda x: attend(x, x, x, CAUSAL), [["n", 3, 2, 4]], 1),
}


@pytest.mark.parametrize(("function", "shapes", "scale"), RECOGNISED.values(), ids=RECOGNISED)
def test_attention_becomes_one_node(function, shapes, scale):
    (node,) = nodes(optimized(function, *shapes))
    assert (node.op.name, node.op.scale) == ("Attention", scale)


def test_the_queries_keep_a_power_of_two_of_the_scales_before_the_product():
    scaling, attention = nodes(optimized(lambda *qkv: attend(*qkv, scale_q=0.75, scale_k=0.25), *QKV))
    assert (scaling.op.steps[1].constant, attention.op.scale) == (0.125, 1.5)


def test_the_weights_that_make_the_queries_take_that_in():
    def model(x, k, v):
        q = b.reshape(b.matmul(x, weights(6, 8), weights(8)), [2, 3, 2, 4])
        return attend(q, k, v, scale_q=0.3, scale_k=0.3)

    assert names(optimized(model, [2, 3, 6], *[[2, 3, 2, 4]] * 2)) == ["MatMul", "Reshape", "Attention"]


@pytest.mark.parametrize("batch", [[], ["n"]])
def test_fewer_axes(batch):
    def model(q, k, v, mask):
        return b.matmul(b.softmax(b.matmul(q, b.move_axis(k, -1, -2)) * 0.5 + mask), v)

    graph = optimized(model, [*batch, 3, 4], [*batch, 5, 4], [*batch, 5, 2], [*batch, 3, 5])
    assert set(names(graph)) <= {"Attention", "Reshape", "Squeeze", "Unsqueeze"}
    assert "Attention" in names(graph)


def test_a_request_may_break_the_tie_between_sizes_of_one_name():
    def model(tokens, positions, mask):
        x = tokens + positions
        return attend(x, x, x, b.unsqueeze(mask, [1, 2]))

    inputs = (
        placeholder("tokens", np.float32, ["batch", "length", 2, 4]),
        placeholder("positions", np.float32, [1, None, 2, 4]),
        placeholder("mask", np.float32, ["batch", "length"]),
    )
    before, after = build(model, *inputs), optimized(model, *inputs)
    assert names(after) == ["Map(add)", "Unsqueeze", "Attention"]
    feeds = {"tokens": weights(1, 3, 2, 4), "positions": weights(1, 3, 2, 4), "mask": weights(2, 3)}
    assert_same_answers(before, after, feeds)


def test_it_takes_and_refuses_the_sizes_that_the_graph_as_written_does():
    shapes = [None, None, None, 4], [None, None, None, 4], [None, None, None, 5], [None] * 4
    before, after = build(attend, *shapes), optimized(attend, *shapes)
    assert names(after) == ["Attention"]
    random, taken = np.random.default_rng(0), 0
    for sizes in random.choice([0, 1, 2, 4], (600, 13), p=[0.03, 0.5, 0.42, 0.05]).tolist():
        chosen = [[sizes.pop() if size is None else size for size in shape] for shape in shapes]
        feeds = {f"x{number}": weights(*shape) for number, shape in enumerate(chosen)}
        try:
            interpret(before, feeds)
        except ModelError:
            with pytest.raises(ModelError):
                interpret(after, feeds)
        else:
            assert_same_answers(before, after, feeds)
            taken += 1
    assert 100 < taken < 500


def attend_safely(q, k, v, *masks, instead=0):
    """As PyTorch exports it."""
    scores = sum(masks, b.matmul(b.transpose(q, SWAP), b.transpose(k, (0, 2, 3, 1))))
    shares = b.softmax(scores)
    shares = elementwise("where", not_equal(shares, shares), instead, shares)
    return b.transpose(b.matmul(shares, b.transpose(v, SWAP)), SWAP)


@pytest.mark.parametrize("spoilt", range(4), ids=["q", "k", "v", "mask"])
@pytest.mark.parametrize("number", [1, np.nan, np.inf, -np.inf])
def test_weights_that_are_nan_count_as_zero(spoilt, number):
    shapes = [*QKV, ["n", 1, "q", "k"]]
    before, after = build(attend_safely, *shapes), optimized(attend_safely, *shapes)
    assert "Softmax" not in names(after)
    feeds = random_feeds(before, 3)
    feeds["x3"][:, :, 1] = -np.inf
    feeds[f"x{spoilt}"][0, 0, 0, 0] = number
    assert_same_answers(before, after, feeds)
    assert not interpret(after, feeds)["y0"][1:, 1].any()


def test_a_row_that_sees_no_key_is_zero_however_large_the_values():
    graph = optimized(attend_safely, *QKV, ["n", 1, "q", "k"])
    feeds = random_feeds(graph, 3)
    feeds["x2"][...], feeds["x3"][...] = 3e38, -np.inf
    assert not interpret(graph, feeds)["y0"].any()


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_bias_joins_the_mask_only_if_layers_share_it(is_shared):
    def model(x, k, v, mask, first, second):
        for bias in (first, first if is_shared else second):
            x = b.matmul(b.softmax(b.matmul(x, k) / 2 + bias + mask), v)
        return x

    shapes = ["n", 2, "q", 4], ["n", 2, 4, "k"], ["n", 2, "k", 4], ["n", 1, 1, "k"], *[[2, "q", "k"]] * 2
    found = names(optimized(model, *shapes))
    assert (found.count("Attention"), found.count("Map(add)")) == ((2, 1) if is_shared else (0, 0))


@pytest.mark.parametrize(("tokens", "positions"), [(3, 3), (3, 1), (1, 3), (0, 1), (1, 0)])
def test_batches_with_one_source_still_broadcast(tokens, positions):
    def model(x, turns):
        return attend(x * turns, x * turns, x)

    shapes = ["n", 3, 2, 4], ["m", 3, 1, 4]
    before, after = build(model, *shapes), optimized(model, *shapes)
    assert "Attention" in names(after)
    assert_same_answers(before, after, {"x0": weights(tokens, 3, 2, 4), "x1": weights(positions, 3, 1, 4)})


@pytest.mark.parametrize("width", [1, 3])
def test_a_mask_of_unknown_width_cannot_add_keys(width):
    shapes = [*QKV, ["n", 1, 1, "width"]]
    before, after = build(attend, *shapes), optimized(attend, *shapes)
    assert names(after) == ["Attention"]
    assert_same_answers(before, after, random_feeds(before, 3) | {"x3": weights(3, 1, 1, width)})


def test_one_head_of_keys_may_serve_all():
    assert "Attention" in names(optimized(attend, [2, 3, 2, 4], [2, 3, 1, 4], [2, 3, 1, 4]))


def with_repeated_heads(attending, axis):
    def repeated(x):
        sizes = sizes_of(x := b.transpose(x, SWAP))
        spread = b.expand(b.unsqueeze(x, [axis]), as_vector([*sizes[:axis], 3, *sizes[axis:]]))
        return b.transpose(reshaped(spread, sizes[0], 6, *sizes[2:]), SWAP)

    return lambda q, k, v, mask: attending(q, repeated(k), repeated(v), mask)


@pytest.mark.parametrize("attending", [attend, attend_safely])
@pytest.mark.parametrize(("axis", "heads"), [(2, 2), (1, 6)], ids=["each in turn", "all again"])
def test_heads_that_neighbours_share_are_not_repeated(attending, axis, heads):
    model, shapes = with_repeated_heads(attending, axis), [["n", "q", 6, 4], *QKV[1:], ["n", 1, "q", "k"]]
    before, after = build(model, *shapes), optimized(model, *shapes)
    (node,) = (node for node in nodes(after) if node.op.name == "Attention")
    assert [x.shape[2] for x in node.inputs[:3]] == [6, heads, heads]
    feeds = random_feeds(before, 3)
    feeds["x3"][:, :, 1], feeds["x2"][0, 0, 0, 0] = -np.inf, np.inf
    assert_same_answers(before, after, feeds)


def attend_heads_first(q, k, v):
    return b.matmul(b.softmax(b.matmul(q, k)), v)


def with_its_weights(q, k, v):
    shares = b.softmax(b.matmul(q, k))
    return b.matmul(shares, v), shares


LOOKALIKES = {
    "keys for the whole batch": (attend, [[2, 3, 2, 4], [1, 3, 2, 4], [1, 3, 2, 4]]),
    "one query, heads first": (attend_heads_first, [[2, 2, 1, 4], [2, 2, 4, 9], [2, 2, 9, 4]]),
    "two keys, heads first": (attend_heads_first, [[2, 2, 9, 4], [2, 2, 4, 2], [2, 2, 2, 4]]),
    "another number for NaN": (lambda *qkv: attend_safely(*qkv, instead=1), QKV),
    "log softmax": (lambda *qkv: attend(*qkv, log=True), QKV),
    "a negative scale": (lambda *qkv: attend(*qkv, divisor=-2), QKV),
    "a scale that mends the range": (lambda *qkv: attend(*qkv, divisor=1e30), QKV),
    "weights that are an output": (with_its_weights, [[2, 3, 3]] * 3),
    "a bias": (lambda q, k, v: b.matmul(b.softmax(b.matmul(q, k, weights(3))), v), [[2, 3, 3]] * 3),
}


@pytest.mark.parametrize(("function", "shapes"), LOOKALIKES.values(), ids=LOOKALIKES)
def test_lookalikes_are_left(function, shapes):
    assert "Attention" not in names(optimized(function, *shapes))


def test_it_stands_for_all_its_parts_but_not_for_the_transposes():
    def model(*qkv):
        with source("Transpose"):
            q, k, v = map(b.transpose, qkv, [SWAP, (0, 2, 3, 1), SWAP])
        with source("Mul"):
            q = q * 1.5
        with source("MatMul"):
            scores = b.matmul(q, k)
        with source("Softmax"):
            shares = b.softmax(scores)
        with source("Gemm"):
            result = b.matmul(shares, v)
        with source("Transpose"):
            return b.transpose(result, SWAP)

    (node,) = nodes(optimized(model, *QKV))
    assert operators(node) == ["MatMul", "Softmax", "Gemm", "Mul"]
