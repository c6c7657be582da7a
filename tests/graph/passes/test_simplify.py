import numpy as np
import pytest

from tests.graph.passes.support import names, optimized, weights
from trinn.graph import builder as b
from trinn.graph import constant, elementwise, placeholder
from trinn.graph.ir import nodes
from trinn.graph.sizes import as_vector, sizes_of

END = 2**63 - 1
INTEGERS = placeholder("i", np.int32, ["n", 3])


def softmax_in_rows(x, length):
    return b.reshape(b.softmax(b.reshape(x, [-1, length])), b.shape_of(x))


def swap_flattened(x, order=(0, 1, 3, 2)):
    flat = b.reshape(x, as_vector([-1, *sizes_of(x)[2:]]))
    return b.reshape(b.transpose(flat, (0, 2, 1)), b.gather(b.shape_of(x), list(order)))


def look_up_repeats(indices, y):
    return b.gather(constant(weights(99)), b.expand(indices, b.shape_of(y))) + y


def cut_to(x, other):
    return b.slice_(x, [0], b.gather(b.shape_of(other), [0]), [0])


CASES = {
    "times one": (lambda x: 1 * x * np.ones(3) / 1, [["n", 3]], []),
    "times one, of any rank": (lambda x: x * 1, [None], []),
    "ones that broadcast": (lambda x: x * np.ones((2, 3)), [[1, 3]], ["Map(mul)"]),
    "ones that may broadcast": (lambda x: x * np.ones(3), [None], ["Map(mul)"]),
    "one over x": (lambda x: 1 / x, [[3]], ["Map(div)"]),
    "plus an integer zero": (lambda x: x + 0 - 0, [INTEGERS], []),
    "zero minus x": (lambda x: 0 - x, [INTEGERS], ["Map(sub)"]),
    "plus a float zero": (lambda x: 1 / (x + 0), [[40]], ["Map(add div)"]),
    "times zero": (lambda x: x * 0, [[40]], ["Map(mul)"]),
    "square": (lambda x: elementwise("pow", x, 2), [["n", 3]], ["Map(mul)"]),
    "cube": (lambda x: elementwise("pow", x, 3), [["n", 3]], ["Map(pow)"]),
    "known choice": (lambda x: elementwise("where", False, -x, x), [["n", 3]], []),
    "mixed choice": (lambda x: elementwise("where", [True, False], -x, x), [[2]], ["Map(neg where)"]),
    "whole slice": (lambda x: b.slice_(x, [0, -9], [END, 3], [0, 1]), [["n", 3]], []),
    "slice that may be short": (lambda x: b.slice_(x, [0], [2], [0]), [["n", 3]], ["Slice"]),
    "slice up to its own size": (lambda x: cut_to(x, x), [["n", 3]], []),
    "slice up to another size": (cut_to, [["n", 3], ["m"]], ["Sizes", "Slice"]),
    "reversal": (lambda x: b.slice_(x, [-1], [-END], [1], [-1]), [["n", 3]], ["Slice"]),
    "no padding": (lambda x: b.pad(x, [(0, 0), (0, 0)]), [["n", 3]], []),
    "padding that shifts": (lambda x: b.pad(x, [(0, 0), (1, -1)]), [["n", 3]], ["Pad"]),
    "no expansion": (lambda x: b.expand(x, [1, 3]), [["n", 3]], []),
    "expansion by ones": (lambda x: b.expand(x, [1, 1, 3]), [["n", 3]], ["Unsqueeze"]),
    "implied expansion": (lambda x, y: b.expand(x, b.shape_of(y)) + y, [[3], ["n", 3]], ["Map(add)"]),
    "repeated lookup": (look_up_repeats, [INTEGERS, [2, 1, 1]], ["Gather", "Map(add)"]),
    "needed expansion": (lambda x, y: b.expand(x, [2, 3]) + y, [[3], [3]], ["Expand", "Map(add)"]),
    "empty part": (lambda x, y: b.concat([x, y], 1), [["n", 0], ["n", 3]], []),
    "only empty parts": (lambda x: b.concat([x, x], 1), [["n", 0]], ["Concat"]),
    "aliases that cancel": (lambda x: b.reshape(b.unsqueeze(x, [0, 2]), [-1, 3]), [["n", 3]], []),
    "aliases that join": (lambda x: b.unsqueeze(b.reshape(x, [-1, 2]), [0]), [["n", 4]], ["Reshape"]),
    "aliases of any rank": (lambda x: b.squeeze(b.unsqueeze(x, [0]), [0]), [None], ["Unsqueeze", "Squeeze"]),
    "empty reshape": (lambda x: b.reshape(b.reshape(x, [0, 6]), [2, 0, 3]), [[0, 3]], ["Reshape"] * 2),
    "mean of one": (lambda x: b.reduce(x, "mean", [-1]), [["n", 1]], ["Squeeze"]),
    "argmax of one": (lambda x: b.reduce(x, "argmax", [-1]), [["n", 1]], ["Reduce(argmax)"]),
    "flattened softmax": (lambda x: softmax_in_rows(x, 3), [["n", 2, 3]], ["Softmax"]),
    "softmax of two axes": (lambda x: softmax_in_rows(x, 6), [[4, 2, 3]], ["Reshape", "Softmax", "Reshape"]),
    "division": (lambda x: x / 41, [[3]], ["Map(div)"]),
    "division by powers of two": (lambda x: x / [0.5, -2, 1024], [[3]], ["Map(mul)"]),
    "division by a power of two with no normal reciprocal": (lambda x: x / 2.0**127, [[3]], ["Map(div)"]),
    "division by a vector": (lambda x: x / weights(3), [[3]], ["Map(div)"]),
    "division by zero": (lambda x: x / 0, [[3]], ["Map(div)"]),
    "division by a subnormal": (lambda x: x * 1e-36 / 1e-40, [[3]], ["Map(mul div)"]),
    "integer division": (lambda x: x / 2, [INTEGERS], ["Map(div)"]),
}


@pytest.mark.parametrize(("function", "shapes", "expected"), CASES.values(), ids=CASES)
def test_simplification(function, shapes, expected):
    assert names(optimized(function, *shapes)) == expected


def test_a_swap_of_flattened_axes_is_one_transpose():
    assert names(optimized(swap_flattened, ["n", 2, "m", 5], sizes=(1, 3))) == ["Transpose"]
    other = optimized(lambda x: swap_flattened(x, (1, 0, 3, 2)), ["n", 2, "m", 5], sizes=(1, 3))
    assert "Reshape" in names(other)


@pytest.mark.parametrize(
    ("number", "dtype"), [(np.inf, np.float32), (-np.inf, np.float32), (1e300, np.float64)]
)
def test_infinities_are_found_without_float64(number, dtype):
    graph = optimized(lambda x: elementwise("equal", b.cast(x, np.float64), number), ["n", 3])
    (node,) = nodes(graph)
    assert node.op.steps[-2].dtype == dtype
