import inspect
import math

import numpy as np
import pytest

import trinn.graph
from tests.support import interpret
from trinn.backends.reference import evaluate
from trinn.errors import ModelError, UnsupportedError
from trinn.graph import Graph, constant, placeholder
from trinn.graph import builder as b
from trinn.graph.composites import tiled
from trinn.graph.ir import FOLDING_GROWTH, Source, attributed_to, folding, nodes

X = np.random.default_rng(0).normal(0, 2, (2, 4, 3)).astype(np.float32)
VECTOR, MATRIX = X[0, 0], X[1].T


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


CASES = {
    "arithmetic": (lambda x: (1 - x) * 2 + 3 / (-x - 20), (1 - X) * 2 + 3 / (-X - 20)),
    "an array on the left": (lambda x: VECTOR * x, VECTOR * X),
    "cast": (lambda x: b.cast(x, np.int8), X.astype(np.int8)),
    "clip": (lambda x: b.clip(x, -1, VECTOR + 9), np.clip(X, -1, VECTOR + 9)),
    "relu": (b.relu, np.maximum(X, 0)),
    "prelu": (lambda x: b.prelu(x, VECTOR), np.where(X < 0, X * VECTOR, X)),
    "hard swish": (b.hard_swish, X * np.clip(X + 3, 0, 6) / 6),
    "gelu": (b.gelu, gelu(X).astype(np.float32)),
    "shape": (b.shape_of, np.array(X.shape)),
    "reshape": (lambda x: b.reshape(x, [3, -1]), X.reshape(3, -1)),
    "unsqueeze and squeeze": (lambda x: b.squeeze(b.unsqueeze(x, [0, -1]), [0]), X[..., None]),
    "transpose": (lambda x: b.transpose(x, [2, 0, 1]), X.transpose(2, 0, 1)),
    "move axis": (lambda x: b.move_axis(x, 0, -1), np.moveaxis(X, 0, -1)),
    "expand": (lambda x: b.expand(x, [2, 1, 1, 1]), np.stack([X, X])),
    "slice": (lambda x: b.slice_(x, [1], [-1], [1]), X[:, 1:-1]),
    "slice with steps": (lambda x: b.slice_(x, [-1], [-9], [2], [-2]), X[..., ::-2]),
    "concat": (lambda x: b.concat([x, -x], 1), np.concatenate([X, -X], 1)),
    "pad": (lambda x: b.pad(x, [(1, 2)] * 3, fill=7), np.pad(X, (1, 2), constant_values=7)),
    "reflect": (lambda x: b.pad(x, [(1, 1)] * 3, mode="reflect"), np.pad(X, 1, "reflect")),
    "gather": (lambda x: b.gather(x, [[3, -4]], 1), X[:, [[3, -4]]]),
    "reduce": (lambda x: b.reduce(x, "mean", [0, -1], keep_axes=True), X.mean((0, 2), keepdims=True)),
    "matmul": (lambda x: b.matmul(x, MATRIX, MATRIX[0]), X @ MATRIX + MATRIX[0]),
    "matmul by a vector": (lambda x: b.matmul(x, VECTOR), X @ VECTOR),
    "a vector by a matrix": (lambda x: b.matmul(constant(MATRIX[0]), x), MATRIX[0] @ X),
    "dot product": (lambda x: b.matmul(b.reshape(x, [-1]), X.ravel()), np.vdot(X, X)),
    "softmax": (lambda x: b.softmax(x, 1), softmax(X, 1)),
    "log softmax": (lambda x: b.softmax(x, log=True), np.log(softmax(X, -1))),
    "layer norm": (
        lambda x: b.layer_norm(x, VECTOR, -VECTOR, epsilon=0),
        (X - X.mean(-1, keepdims=True)) / X.std(-1, keepdims=True) * VECTOR - VECTOR,
    ),
    "conv": (
        lambda x: b.conv(x, np.ones((3, 2, 1)), VECTOR, strides=2, groups=3),
        X[:, ::2] + X[:, 1::2] + VECTOR,
    ),
    "conv transpose": (
        lambda x: b.conv_transpose(x, np.ones((3, 2, 1)), strides=2, groups=3),
        X.repeat(2, 1),
    ),
    "pool": (lambda x: b.pool(x, "max", [2], dilations=2), np.maximum(X[:, :2], X[:, 2:])),
}


@pytest.mark.parametrize("shape", [X.shape, ["batch", None, -1]], ids=["static", "dynamic"])
@pytest.mark.parametrize(("function", "expected"), CASES.values(), ids=CASES)
def test_agrees_with_numpy(function, expected, shape):
    x = placeholder("x", np.float32, shape)
    actual = interpret(Graph([x], {"y": function(x)}), {"x": X})["y"]
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_unnamed_sizes_are_independent():
    x = placeholder("x", np.float32, ["batch", "?", "?", -1, -1, None, np.int64(3)])
    assert len(set(x.shape)) == 7
    assert str(x.type) == "float32 [batch, ?, ?, ?, ?, ?, 3]"


def test_sizes_are_followed_through_shape_arithmetic():
    x = placeholder("x", np.float32, ["batch", "length", 6])
    batch, length = (b.gather(b.shape_of(x), [axis]) for axis in (0, 1))
    rows = b.reshape(x, b.concat([batch * length, constant([2, -1])], 0))
    assert rows.shape == (x.shape[0] * x.shape[1], 2, 3)
    assert b.gather(b.shape_of(x), 2).type.array == 6


def test_constants_fold_only_when_asked_and_only_if_they_stay_small():
    one = constant(1, np.int8)
    assert not (one + one).is_constant
    with folding(evaluate):
        assert (one + one).type.array == 2
        assert not b.expand(one, [2 * FOLDING_GROWTH]).is_constant


def test_constants_take_the_native_byte_order():
    assert constant(np.arange(3, dtype=">i4")).dtype == np.int32


def test_a_graph_is_what_its_outputs_need_in_order():
    x = placeholder("x", np.float32, [2])
    with attributed_to(Source("Neg", "first")):
        negated = -x
    b.relu(negated)
    graph = Graph([x], {"y": x + negated})
    assert list(map(repr, nodes(graph))) == ['Neg "first"', "Map(add)"]


FLOATS, INTEGERS = placeholder("x", np.float32, [1, 4, 3]), placeholder("i", np.int32, [3])

MISTAKES = {
    "mixed dtypes": (lambda: FLOATS + INTEGERS, ModelError, "float32 and int32"),
    "a fraction for an integer": (lambda: INTEGERS * 0.5, ModelError, "0.5 is not int32"),
    "complex numbers": (lambda: constant(1j), UnsupportedError, "complex128"),
    "strings": (lambda: placeholder("x", str, [1]), UnsupportedError, "not supported"),
    "nothing to concatenate": (lambda: b.concat([], 0), ModelError, "nothing"),
    "unknown padding": (lambda: b.pool(FLOATS, "max", [2], padding="same"), ModelError, '"same"'),
    "a missing input": (lambda: nodes(Graph([], {"y": -FLOATS})), ModelError, "not among the inputs"),
    "a repeated name": (lambda: Graph([FLOATS, FLOATS], {}), ModelError, "same name"),
}


@pytest.mark.parametrize(("make", "error", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_the_public_names_are_those_that_are_promised():
    promised = """
        Conv Graph MatMul Node Pool Softmax Value cast clip concat constant conv conv_transpose
        custom_operator elementwise expand gather layer_norm matmul pad placeholder pool reduce relu reshape
        shape_of slice_ softmax transpose
    """
    members = vars(trinn.graph).items()
    public = [name for name, member in members if name[0] != "_" and not inspect.ismodule(member)]
    assert sorted(public) == sorted(trinn.graph.__all__) == promised.split()


def test_a_tile_of_many_axes_needs_at_most_eight():
    array, counts = np.arange(24, dtype=np.float32).reshape(2, 1, 3, 2, 2), [2, 3, 2, 2, 3]
    x = placeholder("x", np.float32, array.shape)
    tiling = Graph([x], {"y": tiled(x, counts)})
    assert max(node.outputs[0].rank for node in nodes(tiling)) == 8
    np.testing.assert_array_equal(interpret(tiling, {"x": array})["y"], np.tile(array, counts))
