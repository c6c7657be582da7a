import numpy as np
import pytest

from tests.graph.passes.support import names, optimized, weights
from trinn.graph import builder as b
from trinn.graph import constant, elementwise, ops
from trinn.graph.ir import apply, nodes


def size(x, axis):
    return b.gather(b.shape_of(x), axis)


def vector(*entries):
    return b.concat([constant([x]) if isinstance(x, int) else b.unsqueeze(x, [0]) for x in entries], 0)


def expand_as_exporters_do(x, y):
    shape = vector(size(y, 0), -1, size(y, 1))
    return b.expand(x, elementwise("where", elementwise("equal", shape, -1), 1, shape))


CASES = {
    "sizes that stay": (
        lambda x: b.reshape(x, vector(size(x, 0), size(x, 1), 2, 3)),
        [["n", "m", 6]],
        ["Reshape"],
    ),
    "one size that moves": (lambda x: b.reshape(x, vector(2, size(x, 0) * 3)), [["n", 6]], ["Reshape"]),
    "sizes that swap": (
        lambda x: b.reshape(x, vector(size(x, 1), size(x, 0), 6)),
        [["n", "m", 6]],
        ["Sizes", "Reshape"],
    ),
    "a scalar": (lambda x: size(x, 0), [["n", 6]], ["Sizes", "Squeeze"]),
    "int32": (lambda x: b.cast(b.shape_of(x), np.int32), [["n", 6]], ["Sizes", "Map(cast)"]),
    "a known size": (lambda x: size(x, 1) * 2, [["n", 6]], []),
    "a size that no tensor has": (lambda x: b.shape_of(x) * 2, [["n", 6]], ["Sizes", "Map(mul)"]),
    "an unknown rank": (b.shape_of, [None], ["ShapeOf"]),
    "a search for -1": (expand_as_exporters_do, [[2, 1], ["n", "m"]], ["Sizes", "Expand"]),
    "a search for 1": (lambda x: elementwise("equal", b.shape_of(x), 1), [["n"]], ["Sizes", "Map(equal)"]),
    "a range": (
        lambda x: apply(ops.Range(), constant(0), size(x, 0), constant(1)),
        [["n", 2]],
        ["Sizes", "Squeeze", "Range"],
    ),
}


@pytest.mark.parametrize(("function", "shapes", "expected"), CASES.values(), ids=CASES)
def test_shape_arithmetic(function, shapes, expected):
    assert names(optimized(function, *shapes)) == expected


def test_equal_vectors_are_one_node_that_reads_the_input():
    def model(x):
        hidden = b.matmul(x, weights(3, 3))
        return b.relu(hidden), b.shape_of(hidden), vector(size(b.relu(hidden), 0), 3)

    graph = optimized(model, ["n", 3])
    assert sorted(names(graph)) == ["MatMul+Map(max)", "Sizes"]
    assert graph.outputs["y1"] is graph.outputs["y2"]
    assert graph.outputs["y1"].producer.inputs == graph.inputs


def test_a_new_size_is_read_where_it_does_not_stop_fusion():
    def model(x):
        small = b.relu(b.conv(x, weights(2, 1, 3), strides=2))
        return b.shape_of(b.conv(small, weights(4, 1, 2)))

    graph = optimized(model, [1, "n", 3], sizes=(1, 4, 5))
    assert [node.op.name for node in nodes(graph)] == ["Conv+Map(max)", "Sizes"]
