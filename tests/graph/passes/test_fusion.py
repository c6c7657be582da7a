import numpy as np
import pytest

from tests.graph.passes.support import names, operators, optimized, source, weights
from trinn.graph import builder as b
from trinn.graph import elementwise, placeholder
from trinn.graph.ir import nodes
from trinn.graph.passes.fusion import MAX_INPUTS, MAX_STEPS

ROWS = ["n", 3]
INTEGERS = placeholder("i", np.int32, ["n", 30])


def tanh(x):
    return elementwise("tanh", x)


CASES = {
    "a chain": (lambda x: tanh(-x) + 1, [ROWS], ["Map(neg tanh add)"]),
    "a diamond": (lambda x: -x * tanh(-x), [ROWS], ["Map(neg tanh mul)"]),
    "a comparison": (lambda x: b.prelu(-x, weights(3)), [ROWS], ["Map(neg less mul where)"]),
    "a value that is an output": (lambda x: (-x, tanh(-x)), [ROWS], ["Map(neg)", "Map(tanh)"]),
    "a value with another user": (
        lambda x: tanh(-x) + b.softmax(-x),
        [ROWS],
        ["Map(neg)", "Softmax", "Map(tanh add)"],
    ),
    "a small operand": (lambda x, y: x * tanh(y), [ROWS, [3]], ["Map(tanh)", "Map(mul)"]),
    "an operand of lower rank": (lambda x, y: x * tanh(y), [[1, 3], [3]], ["Map(tanh mul)"]),
    "an unknown rank": (lambda x: tanh(x * 2) * x, [None], ["Map(mul tanh mul)"]),
    "an unknown rank that may be small": (lambda x, y: tanh(x) * y, [None, None], ["Map(tanh)", "Map(mul)"]),
    "integers": (lambda x: x * 3 + 1, [INTEGERS], ["Map(mul add)"]),
    "integers, then floats": (
        lambda x: b.cast(x * 3, np.float32) * 0.5,
        [INTEGERS],
        ["Map(mul)", "Map(cast mul)"],
    ),
    "floats, then other floats": (
        lambda x: b.cast(tanh(x), np.float64) * 2,
        [ROWS],
        ["Map(tanh)", "Map(cast mul)"],
    ),
    "sizes": (lambda x: x * 3 + 1, [placeholder("i", np.int64, [2])], ["Map(mul)", "Map(add)"]),
}


@pytest.mark.parametrize(("function", "shapes", "expected"), CASES.values(), ids=CASES)
def test_fusion(function, shapes, expected):
    assert names(optimized(function, *shapes)) == expected


def test_scalars_become_literals_and_nothing_appears_twice():
    (node,) = nodes(optimized(lambda x: (x + 2) * x * np.full((1, 1), 2), ROWS))
    assert [step.primitive for step in node.op.steps] == ["input", "literal", "add", "mul", "mul"]
    assert len(node.inputs) == 1


@pytest.mark.parametrize("number", [np.nan, np.inf, -0.0, np.full((1, 1, 1), 2)])
def test_odd_scalars(number):
    assert len(nodes(optimized(lambda x: 1 / (x * 0.0 * number), ["n", 20]))) <= 2


def test_size_is_bounded():
    def model(*inputs):
        total = sum(inputs[1:], start=inputs[0])
        for _ in range(80):
            total = tanh(total)
        return total

    maps = nodes(optimized(model, *[ROWS] * 14))
    assert max(len(node.op.steps) for node in maps) == MAX_STEPS
    assert max(len(node.inputs) for node in maps) == MAX_INPUTS
    assert len(maps) <= 6


def test_sources_are_in_order():
    def model(x):
        with source("Neg"):
            x = -x
        with source("Tanh"):
            return tanh(x)

    assert list(map(operators, nodes(optimized(model, ROWS)))) == [["Neg", "Tanh"]]
