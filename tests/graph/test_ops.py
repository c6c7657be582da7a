"""Shape rules. A list is the shape of a float32 input, and an array is a constant."""

import itertools

import numpy as np
import pytest

from trinn.errors import ModelError
from trinn.graph import ops
from trinn.graph.dims import unknown
from trinn.graph.ops.elementwise import epilogue_accepts
from trinn.graph.types import BOOL, FLOAT32, INT64, TensorType

END = 2**63 - 1
ZERO = np.float32(0)[...]
ADD = ops.Map.single("add", [FLOAT32, FLOAT32])
UNPADDED = (1,), (1,), ((0, 0),)
CONDITION = TensorType(BOOL, ())


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(*numbers):
    return np.array(numbers, np.float32)


def tensor(spec):
    if isinstance(spec, TensorType):
        return spec
    return TensorType(FLOAT32, tuple(spec)) if isinstance(spec, list) else TensorType.of(np.asarray(spec))


RULES = {
    "map": (ADD, [[5, 1, 3], [7, 1]], [5, 7, 3]),
    "reshape": (ops.Reshape(), [[5, 4, 6], ints(-1, 3)], [40, 3]),
    "reshape that copies": (ops.Reshape(zero_copies=True), [[5, 7, 6], ints(0, -1, 2)], [5, 21, 2]),
    "reshape of nothing": (ops.Reshape(zero_copies=True), [[0, 3, 4], ints(0, -1)], [0, 12]),
    "squeeze": (ops.Squeeze(), [[5, 1, 3, 1], ints(-1)], [5, 1, 3]),
    "squeeze all": (ops.Squeeze(), [[5, 1, 3, 1], ints()], [5, 3]),
    "unsqueeze": (ops.Unsqueeze(), [[5, 3], ints(-1, 0)], [1, 5, 3, 1]),
    "switch": (ops.Switch(when=True), [[5, 3], CONDITION], [5, 3]),
    "merge": (ops.Merge(), [np.False_, [5, 3], [7]], [7]),
    "transpose": (ops.Transpose((2, 0, 1)), [[5, 7, 3]], [3, 5, 7]),
    "slice": (ops.Slice(), [[5, 7], ints(0, 1), ints(END, -1), ints(0, -1), ints(1, 2)], [5, 3]),
    "slice backwards": (ops.Slice(), [[5], ints(-1), ints(-END), ints(0), ints(-2)], [3]),
    "slice past the end": (ops.Slice(), [[5], ints(9), ints(12), ints(0), ints(1)], [0]),
    "expand": (ops.Expand(), [[5, 1], ints(2, 1, 3)], [2, 5, 3]),
    "concat": (ops.Concat(-1), [[5, 3], [5, 7], [5, 3]], [5, 13]),
    "pad": (ops.Pad(), [[5, 7], ints([1, 2], [-3, 3]), ZERO], [8, 7]),
    "gather": (ops.Gather(1), [[5, 7, 3], ints([0, -7], [6, 1])], [5, 2, 2, 3]),
    "resize by scales": (ops.Resize((0, 1)), [[5, 10], floats(2, 0.7)], [10, 7]),
    "resize to sizes": (ops.Resize((-1,)), [[5, 7], ints(3)], [5, 3]),
    "reduce": (ops.Reduce("sum"), [[5, 7, 3], ints(-1, 0)], [7]),
    "reduce and keep": (ops.Reduce("argmax", keep_axes=True), [[5, 7], ints(1)], [5, 1]),
    "matmul": (ops.MatMul(), [[2, 1, 5, 7], [4, 7, 3], [3]], [2, 4, 5, 3]),
    "softmax": (ops.Softmax(), [[5, 3]], [5, 3]),
    "normalize": (ops.Normalize(1e-5), [[5, 3], [3], [3]], [5, 3]),
    "attention": (ops.Attention(1), [[2, 5, 3, 4], [2, 7, 3, 4], [2, 7, 3, 6], [5, 7]], [2, 5, 3, 6]),
    "recurrent": (ops.Recurrent(), [[5, 2, 12], [3, 12], [2, 3], [2, 3]], [5, 2, 3]),
    "scatter": (ops.Scatter(1), [[5, 3], ints(0, -1), [5, 2]], [5, 3]),
    "cumulative": (ops.Cumulative("sum"), [[5, 3]], [5, 3]),
    "top k": (ops.TopK(), [[5, 3], ints(2)], [5, 2]),
    "suppress": (ops.Suppress(), [[2, 9, 4], [2, 3, 9], ints(5), [], [], []], [2, 3, 5]),
    "conv": (ops.Conv((2,), (2,), ((1, 0),), 2), [[5, 11, 4], [6, 3, 2], [6]], [5, 4, 6]),
    "conv, same": (ops.Conv((2,), (1,), "same_upper"), [[5, 11, 4], [6, 3, 4]], [5, 6, 6]),
    "conv that keeps the size": (ops.Conv((1,), (1,), ((1, 1),)), [[5, 11, 4], [6, 3, 4]], [5, 11, 6]),
    "conv transpose": (ops.ConvTranspose((2,), (1,), ((1, -1),)), [[5, 7, 4], [6, 3, 4]], [5, 15, 6]),
    "conv transpose, same": (ops.ConvTranspose((2,), (1,), "same_lower"), [[5, 7, 4], [6, 3, 4]], [5, 14, 6]),
    "pool": (ops.Pool((2,), (1,), ((0, 0),), "max", (2,)), [[3, 5, 4]], [3, 2, 4]),
    "pool, ceil": (ops.Pool((2,), (1,), ((0, 0),), "max", (2,), ceil_mode=True), [[3, 5, 4]], [3, 3, 4]),
    "pool, ceil, with no window in the padding": (
        ops.Pool((2,), (1,), ((1, 1),), "max", (2,), ceil_mode=True),
        [[7, 5, 4]],
        [7, 3, 4],
    ),
    "fused": (ops.Fused(ops.MatMul(), 2, ADD), [[5, 7], [7, 3], [3]], [5, 3]),
    "shape of": (ops.ShapeOf(), [[5, 7, 3]], [3]),
    "sizes": (ops.Sizes((4, (0, 1))), [[5, 7]], [2]),
    "range": (ops.Range(), [np.int64(7), np.int64(0), np.int64(-3)], [3]),
}
rules = pytest.mark.parametrize(("op", "inputs", "expected"), RULES.values(), ids=RULES)


@rules
def test_known_sizes(op, inputs, expected):
    assert op.infer(list(map(tensor, inputs)))[0].dims == tuple(expected)


@rules
def test_what_is_said_of_unknown_sizes_holds_for_known_ones(op, inputs, expected):
    """Each size in turn becomes a symbol. A number in the result must be right, and so must that symbol."""
    sizes = {size for spec in inputs if isinstance(spec, list) for size in spec}
    for hidden in sorted(sizes):
        symbol = unknown(max(hidden, 1))
        specs = [
            [symbol if x == hidden else x for x in spec] if isinstance(spec, list) else spec
            for spec in inputs
        ]
        dims = op.infer(list(map(tensor, specs)))[0].dims
        for dim, size in [] if dims is None else zip(dims, expected, strict=True):
            if isinstance(dim, int):
                assert dim == size
            elif dim.factors == symbol.factors:
                assert dim.scale * hidden == size


@rules
def test_unknown_ranks_are_accepted(op, inputs, expected):
    for position in (position for position, spec in enumerate(inputs) if isinstance(spec, list)):
        types = list(map(tensor, inputs))
        types[position] = TensorType(FLOAT32, None)
        dims = op.infer(types)[0].dims
        assert dims is None or len(dims) == len(expected)


REFUSALS = {
    "map shapes": (ADD, [[2], [3]], "do not broadcast"),
    "reshape count": (ops.Reshape(), [[2, 3], ints(4, -1)], "cannot reshape"),
    "reshape with two unknowns": (ops.Reshape(), [[2, 3], ints(-1, -1)], "not a valid shape"),
    "reshape to a negative size": (ops.Reshape(), [[2, 3], ints(-2, -3)], "not a valid shape"),
    "reshape copying too far": (ops.Reshape(zero_copies=True), [[6], ints(6, 0)], "cannot reshape"),
    "reshape by floats": (ops.Reshape(), [[6], floats(6)], "must be integers"),
    "squeeze": (ops.Squeeze(), [[2, 3], ints(0)], "cannot squeeze"),
    "unsqueeze": (ops.Unsqueeze(), [[2], ints(2)], "out of range"),
    "switch": (ops.Switch(when=True), [[2], TensorType(BOOL, (2,))], "one element"),
    "merge": (ops.Merge(), [CONDITION, [2], ints(1, 2)], "one dtype"),
    "transpose order": (ops.Transpose((0, 0)), [[2, 2]], "not a permutation"),
    "transpose rank": (ops.Transpose((1, 0)), [[2]], "rank 2"),
    "slice step": (ops.Slice(), [[2], ints(0), ints(1), ints(0), ints(0)], "not 0"),
    "slice lengths": (ops.Slice(), [[2], ints(0, 0), ints(1), ints(0), ints(1)], "one start"),
    "expand": (ops.Expand(), [[2], ints(3)], "do not broadcast"),
    "expand to a negative size": (ops.Expand(), [[1], ints(-1)], "not a valid shape"),
    "concat sizes": (ops.Concat(0), [[2, 3], [2, 4]], "must be equal"),
    "concat ranks": (ops.Concat(0), [[2, 3], [2]], "rank 2"),
    "pad widths": (ops.Pad(), [[2, 3], ints([1, 1]), ZERO], "two widths"),
    "pad fill": (ops.Pad(), [[2], ints([1, 1]), [2]], "one fill value"),
    "pad cropping too much": (ops.Pad(), [[2], ints([-3, 0]), ZERO], "cannot pad"),
    "pad reflecting nothing": (ops.Pad("reflect"), [[0], ints([1, 0]), ZERO], "cannot pad"),
    "gather index": (ops.Gather(0), [[2], ints(2)], "out of range"),
    "gather by floats": (ops.Gather(0), [[2], [1]], "int32 or int64"),
    "resize count": (ops.Resize((0,)), [[2], floats(2, 2)], "1 sizes or scales"),
    "resize scale": (ops.Resize((0,)), [[2], floats(np.nan)], "positive and finite"),
    "resize nothing": (ops.Resize((0,)), [[0], ints(2)], "cannot resize"),
    "reduce twice": (ops.Reduce("sum"), [[2, 3], ints(1, -1)], "repeat"),
    "argmax of nothing": (ops.Reduce("argmax"), [[0], ints(0)], "not empty"),
    "sum of booleans": (ops.Reduce("sum"), [TensorType(BOOL, (2,)), ints(0)], "cannot be bool"),
    "matmul depth": (ops.MatMul(), [[2, 3], [4, 2]], "cannot multiply"),
    "matmul of a vector": (ops.MatMul(), [[3], [3, 2]], "cannot multiply"),
    "matmul bias": (ops.MatMul(), [[2, 3], [3, 4], [1]], "the bias"),
    "softmax of a scalar": (ops.Softmax(), [[]], "rank 1 or more"),
    "softmax of integers": (ops.Softmax(), [ints(1)], "cannot be int64"),
    "normalize": (ops.Normalize(0), [[2, 3], [3], [2]], "the scale and the bias"),
    "attention heads": (ops.Attention(1), [[1, 2, 3, 4], [1, 2, 1, 4], [1, 2, 1, 4]], "differ"),
    "attention groups": (ops.Attention(1, group=2), [[1, 2, 3, 4], [1, 2, 2, 4], [1, 2, 2, 4]], "differ"),
    "attention values' heads": (ops.Attention(1), [[1, 2, 3, 4], [1, 2, 1, 4], [1, 2, 3, 4]], "differ"),
    "attention batch": (ops.Attention(1), [[2, 2, 3, 4], [1, 2, 3, 4], [1, 2, 3, 4]], "differ"),
    "attention one value": (ops.Attention(1, broadcasts=True), [*[[1, 2, 3, 4]] * 2, [1, 1, 3, 4]], "differ"),
    "attention wide mask": (ops.Attention(1, broadcasts=True), [*[[1, 2, 3, 4]] * 3, [7]], r"mask of \[7\]"),
    "attention mask": (ops.Attention(1), [*[[1, 2, 3, 4]] * 3, [2, 1, 1, 1]], "does not fit"),
    "recurrent gates": (ops.Recurrent(), [[5, 2, 9], [3, 9], [2, 3], [2, 3]], "widths"),
    "recurrent state": (ops.Recurrent(), [[5, 2, 12], [3, 12], [2, 3], [1, 3]], "a state"),
    "scatter index": (ops.Scatter(0), [[5, 3], ints(5), [1, 3]], "out of range"),
    "scatter updates": (ops.Scatter(0), [[5, 3], ints(4), [3]], "the updates must be"),
    "top k": (ops.TopK(), [[5, 3], ints(4)], "cannot choose 4 of 3"),
    "suppress": (ops.Suppress(), [[2, 8, 4], [2, 3, 9], ints(5), [], [], []], "do not fit"),
    "bit cast": (ops.BitCast(INT64), [[2]], "differ in width"),
    "conv channels": (ops.Conv(*UNPADDED), [[1, 5, 3], [2, 3, 4]], "do not fit"),
    "conv groups": (ops.Conv(*UNPADDED, 2), [[1, 5, 4], [3, 3, 2]], "do not fit"),
    "conv window": (ops.Conv(*UNPADDED), [[1, 2, 3], [2, 3, 3]], "does not fit"),
    "conv bias": (ops.Conv(*UNPADDED), [[1, 5, 3], [2, 3, 3], [3]], "biases"),
    "conv rank": (ops.Conv(*UNPADDED), [[5, 3], [2, 3, 3]], "rank 3"),
    "pool window": (ops.Pool(*UNPADDED, "max", (0,)), [[1, 5, 3]], "not a window"),
    "fused": (ops.Fused(ops.MatMul(), 2, ADD), [[5, 7], [7, 3], [1, 3]], "do not match"),
    "endless range": (ops.Range(), [np.int64(0), np.int64(1), np.int64(0)], "has no end"),
}


@pytest.mark.parametrize(("op", "inputs", "message"), REFUSALS.values(), ids=REFUSALS)
def test_refusals(op, inputs, message):
    with pytest.raises(ModelError, match=message):
        op.infer(list(map(tensor, inputs)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.Conv((0,), (1,), ((0, 0),)), "positive"),
        (lambda: ops.Conv((1,), (1, 1), ((0, 0),)), "every spatial axis"),
        (lambda: ops.Conv((1,), (1,), ((-1, 0),)), "negative"),
        (lambda: ops.ConvTranspose(*UNPADDED, sizes=(2, 2)), "every spatial axis"),
        (lambda: ops.Map.single("add", [FLOAT32, INT64]), "add cannot take float32 and int64"),
        (lambda: ops.Map.single("sqrt", [INT64]), "cannot take"),
        (lambda: ops.Map.single("where", [FLOAT32] * 3), "cannot take"),
    ],
)
def test_bad_attributes(make, message):
    with pytest.raises(ModelError, match=message):
        make()


def test_slices_are_pythons():
    """A start before the beginning is the exception: going backwards, it is clamped to the first element."""
    for start, end, step in itertools.product(range(-4, 7), range(-6, 7), [1, 2, -1, -3]):
        types = list(map(tensor, [[4], ints(start), ints(end), ints(0), ints(step)]))
        assert list(ops.Slice().ranges(types)[0]) == list(range(4))[start:end:step]


@pytest.mark.parametrize(("padding", "widths"), [("same_upper", (1, 2)), ("same_lower", (2, 1))])
def test_where_the_odd_padding_goes(padding, widths):
    (axis,) = ops.Conv((1,), (1,), padding).axes([tensor([1, 5, 1]), tensor([1, 4, 1])])
    assert (axis.before, axis.after) == widths


def test_an_epilogue_accepts_only_what_is_certain_to_fit():
    rows, other = unknown(), unknown()
    result = tensor([rows, 3])
    verdicts = [epilogue_accepts(result, tensor(shape)) for shape in ([rows, 3], [3], [other, 3], [1, 3], [])]
    assert verdicts == [True, True, False, False, False]
