"""Builds a graph from a function, optimises it, and checks that its answers stay the same."""

import zlib

import numpy as np

from tests.support import interpret
from trinn.backends.reference import evaluate
from trinn.graph import Graph, Value, placeholder
from trinn.graph.dims import unknown
from trinn.graph.ir import Source, attributed_to, nodes
from trinn.graph.passes import optimize
from trinn.graph.types import FLOAT32, TensorType

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0], np.float32)


def weights(*shape):
    """Repeatable numbers, of both signs and away from zero."""
    rng = np.random.default_rng(zlib.crc32(repr(shape).encode()))
    return (rng.uniform(0.25, 1, shape) * rng.choice([-1, 1], shape)).astype(np.float32)


def source(operator):
    return attributed_to(Source(operator, operator.lower()))


def operators(node):
    return [source.operator for source in node.sources]


def names(graph):
    return [node.op.name for node in nodes(graph)]


def build(function, *shapes):
    """The graph of `function`. A shape may be a placeholder; sizes with one name are one symbol."""
    symbols = {}

    def declare(name, shape):
        if isinstance(shape, Value):
            return shape
        if shape is None:
            return placeholder(name, np.float32, None)
        dims = (
            size if isinstance(size, int) else symbols.setdefault(size, unknown(4, size)) for size in shape
        )
        return Value(TensorType(FLOAT32, tuple(dims)), name=name)

    inputs = [declare(f"x{position}", shape) for position, shape in enumerate(shapes)]
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    return Graph(inputs, {f"y{position}": value for position, value in enumerate(results)})


def random_feeds(graph, size, *, special=False):
    """Inputs in which every unknown size is `size`, with a NaN, infinities and zeros if `special`."""
    rng = np.random.default_rng(size)
    feeds = {}
    for value in graph.inputs:
        dims = (size, 3) if value.type.dims is None else value.type.dims
        array = np.asarray(rng.normal(0, 2, [dim if isinstance(dim, int) else size for dim in dims]))
        if special and value.dtype.kind == "f" and array.size:
            array.flat[rng.integers(array.size, size=len(SPECIAL))] = SPECIAL
        feeds[value.name] = array.astype(value.dtype)
    return feeds


def assert_same_answers(before, after, feeds):
    expected, actual = interpret(before, feeds), interpret(after, feeds)
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        largest = np.abs(wanted[np.isfinite(wanted)].astype(np.float64)).max(initial=1)
        np.testing.assert_allclose(actual[name], wanted, rtol=1e-5, atol=1e-5 * largest, strict=True)


def optimized(function, *shapes, sizes=(0, 1, 3)):
    """The optimised graph of `function`, once it has been checked at each of `sizes`."""
    graph = build(function, *shapes)
    result = optimize(graph, evaluate)
    for size in sizes:
        assert_same_answers(graph, result, random_feeds(graph, size))
    assert_same_answers(graph, result, random_feeds(graph, sizes[-1], special=True))
    return result
