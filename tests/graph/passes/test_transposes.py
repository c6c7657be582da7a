import pytest

from tests.graph.passes.support import TO_FIRST, TO_LAST, names, operators, optimized, source, weights
from trinn.graph import builder as b
from trinn.graph import constant, elementwise, ops
from trinn.graph.ir import apply, nodes

IMAGE = ["n", 4, "w", 3]


def first(x):
    return b.transpose(x, TO_FIRST)


def last(x):
    return b.transpose(x, TO_LAST)


def squeeze_and_excite(x):
    x = first(x)
    pooled = b.reduce(x, "mean", [2, 3], keep_axes=True)
    gate = elementwise("sigmoid", first(b.conv(last(pooled), weights(3, 1, 1, 3))))
    return last(x * gate)


CANCELLED = {
    "neighbours": (lambda x: last(first(x)), []),
    "a map": (lambda x: last(b.relu(first(x)) * 2), ["Map(max mul)"]),
    "a constant for each channel": (lambda x: last(first(x) * weights(3, 1, 1)), ["Map(mul)"]),
    "a constant for each channel and row": (lambda x: last(first(x) * weights(3, 4, 1)), ["Map(mul)"]),
    "two transposed inputs": (lambda x: last(first(x) + first(-x)), ["Map(neg add)"]),
    "concat": (lambda x: last(b.concat([first(x), first(-x)], -3)), ["Map(neg)", "Concat"]),
    "pad": (lambda x: last(b.pad(first(x), [(0, 0), (1, 0), (0, 2), (3, 0)], fill=7)), ["Pad"]),
    "slice": (lambda x: last(b.slice_(first(x), [1, 3], [3, 0], [1, -2], [1, -2])), ["Slice"]),
    "resize": (
        lambda x: last(apply(ops.Resize((2, -1), "linear"), first(x), constant([2.0, 3.0]))),
        ["Resize"],
    ),
    "reduce": (lambda x: last(b.reduce(first(x), "max", [2], keep_axes=True)), ["Reduce(max)"]),
    "reduce away": (lambda x: b.reduce(first(x), "sum", [-1, 2]), ["Reduce(sum)"]),
    "argmax": (lambda x: b.reduce(first(x), "argmax", [1]), ["Reduce(argmax)"]),
    "gather one": (lambda x: b.transpose(b.gather(first(x), 1, 2), (0, 2, 1)), ["Gather"]),
    "gather many": (
        lambda x: b.transpose(b.gather(first(x), [[0, 2], [1, 1]], 1), (0, 3, 4, 1, 2)),
        ["Gather"],
    ),
    "unsqueeze": (lambda x: b.transpose(b.unsqueeze(first(x), [3]), (0, 2, 3, 4, 1)), ["Unsqueeze"]),
    "squeeze and excite": (squeeze_and_excite, ["Reduce(mean)", "Conv+Map(sigmoid)", "Map(mul)"]),
}


@pytest.mark.parametrize(("function", "expected"), CANCELLED.values(), ids=CANCELLED)
def test_transposes_cancel_across(function, expected):
    assert names(optimized(function, IMAGE, sizes=(1, 5))) == expected


OTHERS = {
    "two that do not cancel": (lambda x: first(first(x)), [IMAGE], ["Transpose"]),
    "axes of size 1": (first, [["n", 1, 1, 3]], ["Reshape"]),
    "axes of size 1 among unknown ones": (first, [["n", "h", "w", 1]], ["Squeeze", "Unsqueeze"]),
    "an axis that may not be 1": (first, [[1, "h", 1, 3]], ["Transpose"]),
    "an unknown rank": (lambda x: -b.transpose(x, (1, 0)), [None], ["Transpose", "Map(neg)"]),
    "joined neighbours": (
        lambda x: b.transpose(b.reshape(first(x), [-1, 3, 8]), (0, 2, 1)),
        [["n", 4, 2, 3]],
        ["Reshape"],
    ),
    "joined neighbours of unknown sizes": (
        lambda x: b.transpose(
            apply(ops.Reshape(zero_copies=True), first(x), constant([0, 3, -1])), (0, 2, 1)
        ),
        [["n", "h", "w", 3]],
        ["Reshape"],
    ),
    "a split axis": (
        lambda x: b.transpose(b.reshape(b.transpose(x, (1, 0)), [2, 3, 5]), (2, 0, 1)),
        [[5, 6]],
        ["Reshape"],
    ),
    "joined strangers": (
        lambda x: b.reshape(first(x), [-1, 12, 2]),
        [["n", 4, 2, 3]],
        ["Transpose", "Reshape"],
    ),
    "a partner in the other layout": (
        lambda x, y: first(x) + y,
        [[2, 4, 5, 3], [2, 3, 4, 5]],
        ["Transpose", "Map(add)"],
    ),
    "a partner with one long axis": (
        lambda x, y: last(first(x) + y),
        [IMAGE, [3, 1, 1]],
        ["Reshape", "Map(add)"],
    ),
    "a partner that is transposed anyway": (
        lambda x: b.conv(last(first(b.conv(last(x), weights(3, 1, 1, 3))) + x), weights(2, 1, 1, 3)),
        [[2, 3, 4, 5]],
        ["Transpose", "Conv+Map(add)", "Conv"],
    ),
    "one that would multiply": (
        lambda x: (b.relu(first(x)), -first(x)),
        [IMAGE],
        ["Transpose", "Map(max)", "Map(neg)"],
    ),
    "one that is only measured": (
        lambda x: b.shape_of(-first(b.concat([x, x], 0))),
        [IMAGE],
        ["Concat", "Map(neg)", "Sizes"],
    ),
    "one that is an output": (
        lambda x: (first(x), last(b.relu(first(x)))),
        [IMAGE],
        ["Transpose", "Map(max)"],
    ),
}


@pytest.mark.parametrize(("function", "shapes", "expected"), OTHERS.values(), ids=OTHERS)
def test_what_is_left(function, shapes, expected):
    assert names(optimized(function, *shapes)) == expected


def test_cancelled_transposes_take_their_sources_with_them():
    def model(x):
        with source("Pool"):
            x = first(b.pool(last(x), "max", [2, 2]))
        with source("Neg"):
            x = -x
        with source("Conv"):
            x = first(b.conv(last(x), weights(2, 1, 1, 3)))
        with source("BatchNormalization"):
            x = x * weights(2, 1, 1) + weights(1, 2, 1, 1)
        with source("Relu"):
            return b.relu(x)

    graph = optimized(model, ["n", 3, 4, 5])
    assert [(node.op.name, *operators(node)) for node in nodes(graph)] == [
        ("Transpose", "Pool"),
        ("Pool(max)", "Pool"),
        ("Map(neg)", "Neg"),
        ("Conv+Map(max)", "Conv", "BatchNormalization", "Relu"),
        ("Transpose", "Conv"),
    ]
