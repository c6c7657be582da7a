"""Which graphs may be batched. Whatever is accepted is also run, stacked and call by call."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from tests.support import interpret
from trinn import UnsupportedError
from trinn import graph as g
from trinn.api.sources import read_graph
from trinn.backends.reference import evaluate
from trinn.compiler.rows import require_independent_rows
from trinn.graph import builder, ops
from trinn.graph.builder import squeeze, unsqueeze
from trinn.graph.ir import apply, apply_all
from trinn.graph.passes import optimize

END = 2**62


def weights(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def count(x):
    return g.gather(g.shape_of(x), [0])


def sizes(*parts):
    return g.concat([part if isinstance(part, g.Value) else g.constant([part]) for part in parts], 0)


def swapped(x):
    return g.transpose(x, [1, 0, 2])


def softmax_between_layers(x, bias):
    rows = g.reshape(x, [-1, 24])
    return g.matmul(g.softmax(g.matmul(rows, weights(24, 5)) + bias(rows)), weights(5, 2))


def attention(x):
    heads = g.reshape(x, [-1, 4, 2, 3])
    mask = g.reshape(g.reduce(x, "sum", [2]), [-1, 1, 1, 4])
    return apply(ops.Attention(0.5), heads, heads, heads, mask)


def attention_with_rows_as_heads(x):
    heads = builder.unsqueeze(x, [0])
    return builder.squeeze(g.matmul(g.softmax(g.matmul(heads, g.transpose(heads, [0, 1, 3, 2]))), heads), [0])


def attention_of_one_fixed_query(x):
    keys = g.reshape(x, [-1, 4, 2, 3])
    return apply(ops.Attention(0.5, broadcasts=True), g.constant(weights(1, 1, 2, 3)), keys, keys)


def masked_gru(x):
    state = g.expand(g.constant(np.float32(0)), sizes(count(x), 2))
    mask = g.elementwise("less", g.reduce(swapped(x), "sum", [2]), 0)
    others = g.constant(weights(2, 6)), state, g.constant(weights(2)), mask
    op = ops.Recurrent(cell="gru", is_masked=True)
    return swapped(apply_all(op, g.matmul(swapped(x), weights(6, 6)), *others)[0])


def lstm(x, *, time_first):
    gates = g.matmul(swapped(x) if time_first else x, weights(6, 8))
    state = g.expand(g.constant(np.float32(0)), sizes(count(x) if time_first else 4, 2))
    return swapped(apply_all(ops.Recurrent(), gates, g.constant(weights(2, 8)), state, state)[0])


def resized(x, target, axes):
    return apply(ops.Resize(axes, "linear"), x, target)


def branch(x, condition):
    taken, other = (apply(ops.Switch(when), x, condition) for when in (True, False))
    return apply(ops.Merge(), condition, taken * 2, -other)


def above(value, bound):
    return g.elementwise("less", bound, value)


@dataclass(frozen=True)
class Novel(ops.Op):
    def shapes(self, inputs):
        return (inputs[0].shape,)


# x is [rows, 4, 6].
ACCEPTED = {
    "the input itself": lambda x: x,
    "broadcast constants": lambda x: g.relu(x * weights(6) + weights(1, 4, 1)),
    "dense with a residual": lambda x: g.relu(g.matmul(x, weights(6, 6), weights(6)) + x),
    "each row by itself": lambda x: g.matmul(x, g.transpose(x, [0, 2, 1])),
    "rows as columns": lambda x: g.transpose(
        g.matmul(g.constant(weights(5, 6)), g.transpose(g.reduce(x, "max", [1]), [1, 0])), [1, 0]
    ),
    "norms": lambda x: g.softmax(g.layer_norm(x, weights(6), weights(6)), 1),
    "windows": lambda x: g.pool(g.conv(x, weights(3, 2, 6), padding=1), "max", [2]),
    "a reduction ahead of the rows": lambda x: g.reduce(swapped(x), "mean", [0]),
    "flattened and restored": lambda x: g.reshape(g.matmul(g.reshape(x, [-1, 6]), weights(6, 2)), [-1, 4, 2]),
    "left flattened": lambda x: g.reshape(x, [-1, 3]),
    "heads folded into the batch": lambda x: g.reshape(
        g.softmax(g.reshape(x, sizes(count(x) * 2, -1))), sizes(count(x), 24)
    ),
    "a class token": lambda x: g.concat(
        [g.expand(g.constant(weights(1, 1, 6)), sizes(count(x), 1, 1)), x], 1
    ),
    "other sizes as numbers": lambda x: x / g.cast(g.gather(g.shape_of(x), [1]), np.float32),
    "a table": lambda x: g.gather(g.constant(weights(6, 2)), g.reduce(x, "argmax", [2])),
    "gathered ahead of the rows": lambda x: g.gather(swapped(x), 1),
    "sliced and padded": lambda x: g.pad(g.slice_(x, [0, 1], [END, 3], [0, 1]), [(0, 0), (1, 0), (0, 2)]),
    "axes added and removed": lambda x: squeeze(unsqueeze(x, [0, 2]), [0]),
    "a masked GRU": masked_gru,
    "top k": lambda x: apply_all(ops.TopK(), x, g.constant(2))[0],
    "attention": attention,
    "attention with rows as heads": attention_with_rows_as_heads,
    "attention of one fixed query": attention_of_one_fixed_query,
    "attention to fixed keys": lambda x: softmax_between_layers(x, lambda rows: 0),
    "the same with a bias": lambda x: softmax_between_layers(x, lambda rows: weights(5)),
    "the same with a mask for each row": lambda x: softmax_between_layers(
        x, lambda rows: g.slice_(rows, [0], [5], [1])
    ),
    "an LSTM": lambda x: lstm(x, time_first=True),
    "resized": lambda x: resized(x, sizes(count(x), 7), (0, 1)),
}

MIXES, PLACES, COUNTS = "combines different rows", "its place in the batch", "the number of rows"

REFUSED = {
    "a mean over the batch": (lambda x: x - g.reduce(x, "mean", [0], keep_axes=True), MIXES),
    "softmax over the batch": (lambda x: g.softmax(x, 0), MIXES),
    "a window over the batch": (lambda x: swapped(g.conv(swapped(x), weights(3, 1, 6), padding=1)), MIXES),
    "all pairs": (lambda x: unsqueeze(x, [0]) - unsqueeze(x, [1]), MIXES),
    "similarities": (lambda x: swapped(g.matmul(swapped(x), g.transpose(x, [1, 2, 0]))), MIXES),
    "a product over the batch": (lambda x: g.matmul(g.transpose(x, [1, 2, 0]), swapped(x)), MIXES),
    "an LSTM over the batch": (lambda x: lstm(x, time_first=False), MIXES),
    "reshaped for transposed": (lambda x: swapped(g.reshape(x, [4, -1, 6])), MIXES),
    "rows in pairs": (lambda x: g.reshape(x, [-1, 48]), MIXES),
    "a resized batch": (lambda x: resized(x, g.constant([2], np.float32), (0,)), MIXES),
    "a batch of one, built in": (lambda x: g.reshape(x, [1, 24]), "does not follow"),
    "a weight for each place": (lambda x: x * weights(3, 1, 1), PLACES),
    "a mask for each place": (lambda x: softmax_between_layers(x, lambda rows: weights(3, 5)), PLACES),
    "reversed": (lambda x: g.slice_(x, [-1], [-END], [0], [-1]), PLACES),
    "shifted": (lambda x: g.pad(x, [(1, -1), (0, 0), (0, 0)]), PLACES),
    "the first row": (lambda x: x - g.gather(x, [0]), PLACES),
    "twice over": (lambda x: g.concat([x, x], 0), PLACES),
    "divided by the batch": (lambda x: x / g.cast(count(x), np.float32), COUNTS),
    "sliced by the batch": (lambda x: g.slice_(x, [0], count(x), [1]), COUNTS),
    "a branch on the batch": (lambda x: branch(x, above(count(x), 1)), COUNTS),
    "sizes from the data": (
        lambda x: g.expand(x, g.reduce(g.reshape(x, [-1, 24]), "argmax", [1])),
        "contents of the rows",
    ),
    "a constant output": (lambda x: g.constant(weights(2, 2)), 'output "y" does not have a row'),
    "the batch comes second": (swapped, "along axis 1"),
    "an op without a rule": (lambda x: apply(Novel(), x), "Novel, which is not known"),
}


def graph_of(build):
    x = g.placeholder("x", np.float32, ["rows", 4, 6])
    return g.Graph([x], {"y": build(x)})


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("case", ACCEPTED)
def test_accepted_graphs_give_each_call_its_own_answer(case, optimized):
    graph = graph_of(ACCEPTED[case])
    require_independent_rows(optimize(graph, evaluate) if optimized else graph)
    x = np.random.default_rng(1).normal(size=(6, 4, 6)).astype(np.float32)
    alone = [interpret(graph, {"x": rows})["y"] for rows in np.split(x, [1, 3])]
    np.testing.assert_allclose(interpret(graph, {"x": x})["y"], np.concatenate(alone), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("case", REFUSED)
def test_refused_graphs_come_with_the_reason(case):
    build, reason = REFUSED[case]
    with pytest.raises(UnsupportedError, match=reason):
        require_independent_rows(graph_of(build))
    with pytest.raises(UnsupportedError, match="cannot be batched"):
        require_independent_rows(optimize(graph_of(build), evaluate))


def test_a_branch_on_another_size_is_accepted():
    x = g.placeholder("x", np.float32, ["rows", "length"])
    require_independent_rows(g.Graph([x], {"y": branch(x, above(g.gather(g.shape_of(x), [1]), 3))}))


@pytest.mark.parametrize(
    ("shape", "reason"), [([1, 4], 'input "x" is fixed at 1'), ([], "no first axis"), (None, "no first axis")]
)
def test_every_input_needs_a_free_first_axis(shape, reason):
    x = g.placeholder("x", np.float32, shape)
    with pytest.raises(UnsupportedError, match=reason):
        require_independent_rows(g.Graph([x], {"y": -x}))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (
            "[scaling] q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero)",
            'DynamicQuantizeLinear "scaling" combines different rows',
        ),
        ("noise = RandomNormal<shape = [2]>() y = Add(x, noise)", "RandomNormal .* something new"),
    ],
)
def test_the_operator_of_the_file_is_named(body, reason):
    text = f'<ir_version: 8, opset_import: ["": 17]> m (float[N, 2] x) => (float[N, 2] y) {{ {body} }}'
    graph = optimize(read_graph(onnx.parser.parse_model(text), None), evaluate)
    with pytest.raises(UnsupportedError, match=reason):
        require_independent_rows(graph)
