"""Single-node cases, which every backend must compute as the reference does, or be listed as refusing."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tests.backends.quantized_cases import quantized_cases
from trinn import graph
from trinn.graph import builder, ops
from trinn.graph.ir import apply_all

FLOAT32 = np.dtype(np.float32)
CPU, OPENCL = ("cpu",), ("opencl",)
EDGES = [0, -0.0, 1, -1, 0.5, 1.5, 2.5, -2.5, 3, -7, 1e-3, 20, -20, 100, -100, np.inf, -np.inf, np.nan]

_generator = np.random.default_rng(0)


@dataclass
class Constant:
    """Marks an input that is known at load, as weights are. An op's parameters always are."""

    array: np.ndarray


@dataclass
class Case:
    name: str
    op: ops.Op
    inputs: list
    refused_by: tuple = ()
    """The backends that may refuse it."""
    fails: bool = False
    """Whether running it must raise `KernelError`."""
    open_axes: tuple = ()
    """The axes of the first input whose sizes are unknown at load."""

    @cached_property
    def arrays(self):
        return [np.asarray(item.array if isinstance(item, Constant) else item) for item in self.inputs]

    @property
    def feeds(self):
        return {f"x{position}": array for position, array in enumerate(self.arrays)}

    def node(self):
        return apply_all(self.op, *map(self._value, range(len(self.inputs))))[0].producer

    def _value(self, position):
        array = self.arrays[position]
        if position in self.op.parameters or isinstance(self.inputs[position], Constant):
            return graph.constant(array)
        hidden = () if position else self.open_axes
        shape = [None if axis in hidden else size for axis, size in enumerate(array.shape)]
        return graph.placeholder(f"x{position}", array.dtype, shape)


def sample(*shape, dtype=np.float32, scale=1.0):
    if np.dtype(dtype).kind == "f":
        return np.asarray(_generator.standard_normal(shape) * scale, dtype)
    return np.asarray(
        _generator.integers(0, 2, shape) if dtype is bool else _generator.integers(-99, 99, shape)
    ).astype(dtype)


def weights(*shape, depth=1):
    """A constant that keeps a sum of `depth` products near 1."""
    return Constant(sample(*shape, scale=max(depth, 1) ** -0.5))


def spoilt(array, value=np.nan):
    """`array` with `value` in a few places."""
    array.flat[3::29] = value
    return array


def integers(*values):
    return np.array(values, np.int64)


def expression(function, *dtypes):
    """One Map for all that `function` does to its arguments, with its scalar constants as literals."""
    arguments = [graph.placeholder(f"x{n}", dtype, None) for n, dtype in enumerate(dtypes)]
    steps = [ops.Step("input", value.dtype, constant=n) for n, value in enumerate(arguments)]
    positions = {value: n for n, value in enumerate(arguments)}

    def position(value):
        if value not in positions:
            if value.is_constant:
                step = ops.Step("literal", value.dtype, constant=value.type.value.item())
            else:
                (primitive,) = value.producer.op.primitives
                step = ops.Step(primitive, value.dtype, tuple(map(position, value.producer.inputs)))
            positions[value] = len(steps)
            steps.append(step)
        return positions[value]

    position(function(*arguments))
    return ops.Map(tuple(steps))


def mapped(name, function, *arrays, **options):
    return Case(f"map-{name}", expression(function, *(x.dtype for x in arrays)), list(arrays), **options)


def primitives(names, dtype, **options):
    """Each primitive, one to a row, on every pair of awkward values. One Map spares compilations."""
    names, dtype = names.split(), np.dtype(dtype)

    def by_row(row, left, right):
        result = left
        for number, name in enumerate(names):
            value = graph.elementwise(name, *[left, right][: ops.PRIMITIVES[name].arity])
            chosen = graph.elementwise("equal", row, number)
            result = graph.elementwise("where", chosen, graph.cast(value, dtype), result)
        return result

    if dtype.kind == "f":
        values = np.array(EDGES, dtype)
    elif dtype.kind == "b":
        values = np.array([False, True])
    else:
        limits = np.iinfo(dtype)
        values = np.append(
            integers(0, 1, -1, 2, -2, 3, 7, -7, 100).astype(dtype), np.array([limits.min, limits.max], dtype)
        )
    rows = np.arange(len(names), dtype=np.float32)[:, None]
    left, right = (grid.ravel() for grid in np.meshgrid(values, values))
    return mapped(f"{dtype}-{'-'.join(names)}", by_row, rows, left, right, **options)


def _scaled_sum(left, right):
    return left * 0.25 + right


def _every_cast(x):
    dtypes = [np.int8, np.int16, np.int32, np.int64, np.float64]
    signed = [graph.cast(x, dtype) for dtype in dtypes]
    unsigned = [graph.cast(signed[0], dtype) for dtype in (np.uint8, np.uint16)]
    return sum(graph.cast(value, np.float32) for value in [*signed, *unsigned, graph.cast(x, bool)])


def _map_cases():
    yield primitives("add sub mul div neg abs max min", np.float32)
    yield primitives("equal less less_equal floor ceil round", np.float32)
    yield primitives("sqrt exp log erf tanh sigmoid", np.float32)
    yield primitives("pow", np.float32)
    yield primitives("sin cos rem mod", np.float32, refused_by=CPU)
    yield primitives("add mul div max sqrt exp less round", np.float16, refused_by=CPU)
    yield primitives("add mul div mod min sqrt exp sigmoid less", np.float64, refused_by=CPU)
    on_integers = "add sub mul div rem mod pow max min neg abs equal less less_equal and or xor not"
    for dtype in (np.int8, np.uint8, np.int32, np.int64):
        yield primitives(on_integers, dtype, refused_by=CPU)
    yield primitives("and or xor not equal less less_equal", bool, refused_by=CPU)
    yield mapped(
        "casts", _every_cast, np.array([0, -0.0, 0.4, -0.9, 1.5, -2.5, 100.7], np.float32), refused_by=CPU
    )
    yield mapped(
        "mask",
        lambda x: (1 - graph.cast(x, np.float32)) * -np.inf,
        sample(2, 9, dtype=np.int64),
        refused_by=CPU,
    )
    yield mapped("to-bool", lambda x: graph.elementwise("less", x, 0.1), sample(5, 7), refused_by=CPU)
    yield mapped("gelu", builder.gelu, sample(3, 1001, scale=3))
    for left, right in [
        ((), ()),
        ((1,), (1,)),
        ((4099,), (4099,)),
        ((2, 5, 7, 24), (2, 5, 7, 24)),
        ((2, 5, 7, 24), (24,)),
        ((2, 5, 7, 3), (3,)),
        ((2, 5, 7, 20), (2, 1, 1, 20)),
        ((2, 5, 7, 20), (2, 5, 7, 1)),
        ((3, 9), ()),
        ((1,), (70, 9)),
        ((6, 1), (1, 11)),
        ((2, 1, 3, 1, 2, 1), (1, 4, 1, 5, 1, 3)),
        ((2, 1, 2, 1, 2, 1, 2, 1), (1, 2, 1, 2, 1, 2, 1, 2)),
        ((300, 257), (257,)),
        ((0, 4), (4,)),
    ]:
        yield mapped(f"{left}-{right}", _scaled_sum, sample(*left), sample(*right))
    yield mapped("open-sizes", _scaled_sum, sample(1, 6, 8), sample(3, 6, 1), open_axes=(0, 1, 2))


def _view_cases():
    for shape, order in [
        ((37, 53), (1, 0)),
        ((2, 3, 19, 23), (0, 2, 3, 1)),
        ((2, 9, 7, 40), (0, 3, 1, 2)),
        ((2, 11, 3, 16), (0, 2, 1, 3)),
        ((2, 3, 2, 3, 2, 3, 2), (6, 4, 2, 0, 5, 3, 1)),
        ((1, 1, 1), (2, 0, 1)),
        ((3, 0, 2), (2, 1, 0)),
    ]:
        yield Case(f"transpose-{shape}", ops.Transpose(order), [sample(*shape)])
    for dtype in (bool, np.float16, np.int64):
        yield Case(f"transpose-{dtype.__name__}", ops.Transpose((2, 0, 1)), [sample(3, 5, 7, dtype=dtype)])
    for name, columns in {
        "channels": [[4], [20], [2], [1]],
        "odd-channels": [[3], [10], [-1], [1]],
        "stepped": [[1, 0], [9, 99], [0, 1], [2, 3]],
        "reversed": [[-1, -2], [-(2**63), 0], [2, 0], [-1, -2]],
        "one": [[1, 2, 3], [2, 3, 4], [0, 1, 2], [1, 1, 1]],
        "nothing": [[3], [3], [1], [1]],
    }.items():
        yield Case(f"slice-{name}", ops.Slice(), [sample(5, 7, 24), *(integers(*row) for row in columns)])
    yield Case("expand", ops.Expand(), [sample(3, 1, 5), integers(2, 3, 4, 5)])
    yield Case("expand-last-axis", ops.Expand(), [sample(3, 1, dtype=np.int32), integers(1, 12)])
    yield Case("expand-scalar", ops.Expand(), [sample(dtype=np.uint8), integers(3, 7)])
    for condition in (True, False):
        yield Case(f"merge-{condition}", ops.Merge(), [np.array(condition), sample(2, 3), sample(4, 5)])


def _movement_cases():
    for axis, shapes in [
        (0, [(2, 5), (1, 5), (4, 5)]),
        (1, [(2, 3, 8), (2, 0, 8), (2, 6, 8)]),
        (-1, [(2, 5, 16), (2, 5, 8)]),
        (-1, [(7, 3), (7, 1), (7, 6)]),
    ]:
        yield Case(f"concat-{axis}-{shapes[0]}", ops.Concat(axis), [sample(*shape) for shape in shapes])
    yield Case("concat-int64", ops.Concat(0), [integers(1, 2), Constant(integers(2**40))])
    yield Case("concat-bool", ops.Concat(1), [sample(3, 2, dtype=bool), sample(3, 5, dtype=bool)])

    def padded(name, mode, x, widths, **options):
        fill = Constant(np.array(3, x.dtype))
        return Case(f"pad-{name}", ops.Pad(mode), [x, np.array(widths, np.int64), fill], **options)

    yield padded("picture", "constant", sample(2, 5, 6, 8), [(0, 0), (1, 2), (0, 3), (0, 0)])
    yield padded("channels", "constant", sample(1, 4, 4, 12), [(0, 0), (0, 0), (0, 0), (0, 4)])
    yield padded("crop", "constant", sample(6, 7), [(-1, 2), (3, -2)])
    yield padded("nothing", "constant", sample(0, 3), [(1, 1), (0, 2)])
    yield padded("int8", "constant", sample(3, 5, dtype=np.int8), [(1, 0), (2, 2)])
    yield Case("pad-computed-fill", ops.Pad(), [sample(3, 4), np.array([(1, 1), (0, 2)]), sample(1)])
    for mode in ("edge", "reflect", "symmetric", "wrap"):
        yield padded(mode, mode, sample(2, 5, 4), [(0, 0), (2, 3), (1, 0)])
        yield padded(f"{mode}-far", mode, sample(1, 5, 3), [(2, 1), (-1, 11), (7, 0)], refused_by=CPU)

    yield Case("gather-rows", ops.Gather(0), [weights(50, 24), np.array([[3, 49, 0], [-1, -50, 3]])])
    yield Case("gather-middle", ops.Gather(1), [sample(3, 6, 5), np.array([5, 0, -2, 0], np.int32)])
    yield Case("gather-last", ops.Gather(-1), [sample(4, 9, dtype=np.int64), Constant(integers(8, 1))])
    yield Case("gather-scalar", ops.Gather(1), [sample(2, 3, 4, dtype=np.uint8), np.array(2)])
    yield Case("gather-nothing", ops.Gather(0), [sample(3, 4), integers()])
    for index in (5, -6, 2**32 + 1, -(2**63)):
        yield Case(f"gather-bad-{index}", ops.Gather(0), [sample(5, 8), integers(1, index, 2)], fails=True)
    yield Case("gather-bad-int32", ops.Gather(1), [sample(2, 3), np.array([3], np.int32)], fails=True)
    yield Case("gather-from-nothing", ops.Gather(0), [sample(0, 3), integers(0)], fails=True)


def _reduce_cases():
    def reduced(kind, x, axes, keep_axes=False, name="", **options):
        name = f"reduce-{kind}-{x.dtype}-{x.shape}-{axes}{name}"
        return Case(name, ops.Reduce(kind, keep_axes), [x, integers(*axes)], **options)

    for kind in ("sum", "mean", "max", "min"):
        yield reduced(kind, sample(5, 131), [-1], keep_axes=True)
        yield reduced(kind, sample(2, 9, 7, 21), [1, 2])
        yield reduced(kind, spoilt(sample(9, 11)), [1], name="-nan")
        yield reduced(kind, sample(3, 0), [1])
    yield reduced("mean", sample(1, 64, 64, 16), [1, 2], keep_axes=True)
    yield reduced("mean", sample(3, 50, 70), [0, 1, 2])
    yield reduced("mean", sample(2, 3), [])
    yield reduced("sum", sample(3, 4, 5, 6), [0, 2], refused_by=CPU)
    yield reduced("prod", sample(4, 5), [0], refused_by=CPU)
    yield reduced("max", spoilt(sample(40, 3), -np.inf), [0], name="-inf")
    for kind in ("argmax", "argmin"):
        yield reduced(kind, sample(4, 300).round(), [1], name="-ties", refused_by=CPU)
        yield reduced(kind, spoilt(sample(70, 6)), [0], name="-nan", refused_by=CPU)
    for kind in ("sum", "mean", "prod", "min", "argmax"):
        yield reduced(kind, sample(4, 7, dtype=np.int32), [1], refused_by=CPU)
    yield reduced("max", sample(6, 2, dtype=bool), [1], refused_by=CPU)


def _row_cases():
    for shape in [(1, 1), (3, 7), (2, 3, 128), (5, 1001), (2, 6625), (0, 4)]:
        width = shape[-1]
        yield Case(f"softmax-{shape}", ops.Softmax(), [sample(*shape, scale=4)])
        yield Case(
            f"normalize-{shape}", ops.Normalize(1e-5), [sample(*shape), weights(width), weights(width)]
        )
    yield Case("softmax-log", ops.Softmax(log=True), [sample(4, 37, scale=30)])
    yield Case("softmax-large", ops.Softmax(), [sample(4, 37) + 1e4])
    yield Case("softmax-masked", ops.Softmax(), [spoilt(sample(6, 20), -np.inf)])
    yield Case("softmax-all-masked", ops.Softmax(), [np.full((2, 5), -np.inf, np.float32)])
    yield Case("softmax-nan", ops.Softmax(), [spoilt(sample(6, 20))])
    yield Case("softmax-float64", ops.Softmax(), [sample(2, 5, dtype=np.float64)], refused_by=CPU + OPENCL)
    yield Case("normalize-rms", ops.Normalize(0.1, center=False), [sample(3, 50), sample(50), sample(50)])
    yield Case("normalize-offset", ops.Normalize(1e-12), [sample(3, 384) + 30, weights(384), weights(384)])

    def attention(name, batch, queries, keys, heads, depth, width, *mask):
        shapes = [(queries, heads, depth), (keys, heads, depth), (keys, heads, width)]
        return Case(
            f"attention-{name}", ops.Attention(depth**-0.5), [*(sample(batch, *s) for s in shapes), *mask]
        )

    yield attention("plain", 2, 16, 16, 3, 32, 32)
    yield attention("odd", 1, 5, 37, 2, 15, 7)
    yield attention("long", 1, 70, 257, 2, 64, 64)
    yield attention("one-query", 2, 1, 9, 1, 8, 130)
    yield attention("no-keys", 1, 3, 0, 2, 4, 4)
    yield attention("padding-mask", 2, 9, 40, 3, 16, 16, spoilt(sample(2, 1, 1, 40), -np.inf))
    yield attention("whole-mask", 2, 6, 7, 3, 8, 8, sample(2, 3, 6, 7))
    yield attention("mask-by-query", 1, 6, 7, 2, 8, 8, sample(6, 1))
    late_keys_only = np.triu(np.ones((70, 70))) == 0
    yield attention("triangle", 1, 70, 70, 1, 8, 8, np.where(late_keys_only, -np.inf, 0).astype(np.float32))


def _matmul_cases():
    for rows, depth, columns in [
        (1, 1, 1),
        (1, 2048, 100),
        (3, 5, 7),
        (6, 16, 16),
        (64, 64, 64),
        (65, 33, 67),
        (130, 100, 132),
        (49, 1030, 40),
        (300, 24, 2),
        (4, 0, 5),
        (0, 3, 5),
    ]:
        inputs = [sample(rows, depth), weights(depth, columns, depth=depth), weights(columns)]
        yield Case(f"matmul-{rows}x{depth}x{columns}", ops.MatMul(), inputs)
    yield Case("matmul-stack-of-rows", ops.MatMul(), [sample(2, 3, 9, 20), weights(20, 12)], open_axes=(0, 2))
    yield Case("matmul-computed-bias", ops.MatMul(), [sample(5, 8), sample(8, 11), sample(11)])
    yield Case("matmul-constant-left", ops.MatMul(), [weights(7, 12), sample(3, 12, 5)])
    yield Case("matmul-constant-stack", ops.MatMul(), [sample(3, 7, 12), weights(3, 12, 5)])
    yield Case("matmul-nan", ops.MatMul(), [spoilt(sample(20, 9)), weights(9, 5)])
    for left, right in [
        ((4, 17, 32), (4, 32, 20)),
        ((2, 1, 5, 6), (3, 6, 7)),
        ((2, 1, 3, 4, 5), (1, 2, 1, 5, 3)),
    ]:
        yield Case(f"matmul-{left}-{right}", ops.MatMul(), [sample(*left), sample(*right)])
    on_integers = [sample(3, 4, dtype=np.int32), sample(4, 5, dtype=np.int32)]
    yield Case("matmul-int32", ops.MatMul(), on_integers, refused_by=CPU + OPENCL)
    states = [sample(3, 2, 20), weights(5, 20), sample(2, 5), sample(2, 5)]
    yield Case("recurrent", ops.Recurrent(), states, refused_by=CPU + OPENCL)


def filtered(name, build, shape, outputs, window, *, bias=True, computed=False, refused_by=(), **geometry):
    """A case of the op that `build`, which is `graph.conv` or `graph.conv_transpose`, makes."""
    channels = shape[-1] // geometry.get("groups", 1)
    kernel = weights(outputs, *window, channels, depth=channels * np.prod(window))
    op = build(graph.placeholder("x", np.float32, shape), kernel.array, **geometry).producer.op
    inputs = [sample(*shape), kernel.array if computed else kernel, *[weights(outputs)] * bias]
    return Case(f"{build.__name__}-{name}", op, inputs, refused_by, open_axes=(0, 1))


def _filter_cases():
    conv, transposed = graph.conv, graph.conv_transpose
    yield filtered("pointwise", conv, (2, 9, 7, 16), 24, (1, 1))
    yield filtered("pointwise-odd", conv, (1, 5, 3, 7), 5, (1, 1), bias=False)
    yield filtered("pointwise-strided", conv, (1, 9, 8, 32), 68, (1, 1), strides=2)
    yield filtered("pointwise-padded", conv, (1, 3, 3, 8), 4, (1, 1), padding=1)
    yield filtered("3x3", conv, (2, 13, 11, 16), 32, (3, 3), padding=1)
    yield filtered("3x3-wide", conv, (1, 14, 14, 64), 80, (3, 3), padding=1)
    yield filtered("3x3-deep", conv, (1, 4, 4, 260), 20, (3, 3), padding=1)
    yield filtered("3x3-valid", conv, (1, 8, 9, 5), 17, (3, 3))
    yield filtered("stem", conv, (1, 33, 31, 3), 16, (7, 7), strides=2, padding=3)
    yield filtered("patches", conv, (1, 28, 28, 3), 20, (14, 14), strides=14)
    yield filtered("same-upper", conv, (1, 10, 9, 4), 8, (2, 3), strides=2, padding="same_upper")
    yield filtered("same-lower", conv, (1, 10, 9, 1), 3, (4, 2), padding="same_lower")
    yield filtered("dilated", conv, (1, 12, 12, 8), 8, (3, 3), dilations=(2, 3), padding=[(2, 0), (1, 4)])
    yield filtered("grouped", conv, (2, 6, 5, 24), 12, (3, 3), padding=1, groups=3)
    yield filtered("grouped-odd", conv, (1, 6, 5, 6), 10, (1, 3), groups=2)
    yield filtered("1d", conv, (2, 40, 9), 12, (5,), strides=2, padding=2)
    yield filtered("1d-long-window", conv, (1, 640, 1), 18, (256,), strides=128, bias=False)
    yield filtered("3d", conv, (1, 4, 5, 4, 3), 4, (2, 3, 2), padding=1, refused_by=CPU + OPENCL)
    yield filtered("computed-weights", conv, (1, 6, 6, 4), 6, (3, 3), computed=True, refused_by=CPU)
    yield filtered("no-batch", conv, (0, 5, 5, 4), 3, (3, 3))
    yield filtered("depthwise", conv, (2, 9, 10, 32), 32, (3, 3), padding=1, groups=32)
    yield filtered(
        "depthwise-5x5", conv, (1, 11, 8, 20), 20, (5, 5), strides=2, padding="same_upper", groups=20
    )
    yield filtered("depthwise-odd", conv, (1, 7, 7, 5), 5, (3, 2), dilations=2, groups=5, bias=False)
    yield filtered("depthwise-1d", conv, (2, 19, 8), 8, (4,), padding=2, groups=8)
    yield filtered("depthwise-multiplier", conv, (1, 6, 6, 3), 6, (3, 3), padding=1, groups=3)
    yield filtered("2x2", transposed, (2, 5, 6, 24), 24, (2, 2), strides=2)
    yield filtered("to-one-channel", transposed, (1, 9, 8, 16), 1, (2, 2), strides=2)
    yield filtered("overlapping", transposed, (1, 5, 4, 5), 7, (3, 4), strides=2, padding=1, bias=False)
    yield filtered("sparse", transposed, (1, 3, 4, 4), 4, (2, 1), strides=3, padding=[(0, -2), (-1, 0)])
    yield filtered("same", transposed, (1, 4, 5, 8), 4, (3, 3), strides=2, padding="same_upper")
    yield filtered("dilated", transposed, (1, 4, 4, 3), 5, (3, 2), strides=(2, 1), dilations=2)
    yield filtered("grouped", transposed, (1, 4, 3, 8), 6, (3, 3), strides=2, groups=2, refused_by=CPU)
    yield filtered("1d", transposed, (2, 7, 6), 4, (4,), strides=2, padding=1)


def fused(anchor, name, function, *extras):
    """`anchor` with an epilogue. Each of `extras` is "whole" or "vector"."""
    (result,) = anchor.op.infer([graph.constant(array).type for array in anchor.arrays])
    more = [sample(*result.sizes) if extra == "whole" else weights(result.sizes[-1]) for extra in extras]
    op = ops.Fused(anchor.op, len(anchor.inputs), expression(function, *[FLOAT32] * (1 + len(extras))))
    return Case(f"fused-{anchor.name}-{name}", op, anchor.inputs + more)


def _fused_cases(cases):
    def residual(x, shortcut):
        return graph.relu(x + shortcut)

    anchors = {case.name: case for case in cases}
    for name in [
        "matmul-65x33x67",
        "matmul-49x1030x40",
        "conv-pointwise",
        "conv-3x3-wide",
        "conv-grouped",
        "conv-depthwise",
        "conv_transpose-2x2",
    ]:
        yield fused(anchors[name], "residual", residual, "whole")
    yield fused(anchors["matmul-(4, 17, 32)-(4, 32, 20)"], "residual", residual, "whole")
    yield fused(anchors["matmul-nan"], "residual", residual, "whole")
    yield fused(anchors["matmul-130x100x132"], "gelu", builder.gelu)
    yield fused(anchors["conv-3x3"], "relu6", lambda x: graph.clip(x, 0, 6))
    yield fused(anchors["conv-stem"], "prelu", builder.prelu, "vector")
    yield fused(
        anchors["conv-depthwise-odd"],
        "scaled-swish",
        lambda x, a, b: builder.hard_swish(x) * a + b,
        "vector",
        "vector",
    )
    yield fused(
        anchors["conv_transpose-to-one-channel"], "sigmoid", lambda x: graph.elementwise("sigmoid", x)
    )


def _pool_cases():
    def pooled(name, kind, x, kernel, refused_by=(), **geometry):
        op = graph.pool(graph.placeholder("x", x.dtype, x.shape), kind, kernel, **geometry).producer.op
        return Case(f"pool-{kind}-{name}", op, [x], refused_by)

    for kind in ("max", "average"):
        yield pooled("2x2", kind, sample(2, 8, 6, 16), (2, 2), strides=2)
        yield pooled("padded", kind, sample(1, 9, 7, 21) - 3, (3, 3), strides=2, padding=1)
        yield pooled("same", kind, sample(1, 5, 6, 3), (2, 3), padding="same_upper")
        yield pooled("ceil", kind, sample(1, 5, 8, 4), (2, 3), strides=2, ceil_mode=True)
        yield pooled("dilated", kind, sample(1, 7, 7, 8), (2, 3), dilations=2, padding=1)
        yield pooled("whole", kind, sample(2, 7, 7, 40), (7, 7))
        yield pooled("1d", kind, sample(2, 11, 5), (3,), strides=2)
        yield pooled("nan", kind, spoilt(sample(1, 6, 6, 8)), (2, 2))
        yield pooled("only-padding", kind, sample(1, 2, 2, 4), (2, 2), padding=2)
    yield pooled(
        "counted",
        "average",
        sample(1, 6, 5, 8),
        (3, 3),
        strides=2,
        padding=1,
        ceil_mode=True,
        count_padding=True,
    )
    yield pooled("3d", "max", sample(1, 4, 4, 4, 3), (2, 2, 2), refused_by=CPU + OPENCL)
    yield pooled("int8", "max", sample(1, 4, 4, 3, dtype=np.int8), (2, 2), refused_by=CPU + OPENCL)


def _resize_cases():
    def resized(name, x, target, axes=(1, 2), refused_by=(), **options):
        return Case(f"resize-{name}", ops.Resize(axes, **options), [x, target], refused_by)

    double = np.array([2, 2], np.float32)
    yield resized("nearest", sample(2, 5, 6, 24), double, coordinates="asymmetric", rounding="floor")
    yield resized("nearest-down", spoilt(sample(1, 9, 8, 3), np.inf), integers(4, 5))
    yield resized("nearest-uint8", sample(1, 3, 4, 3, dtype=np.uint8), double, refused_by=CPU)
    yield resized("linear", sample(1, 6, 5, 16), double, mode="linear")
    yield resized(
        "linear-corners", sample(2, 4, 7, 5), integers(9, 3), mode="linear", coordinates="align_corners"
    )
    yield resized("linear-one-axis", sample(2, 6, 4), integers(13), axes=(1,), mode="linear")
    yield resized("linear-channels-first", sample(1, 3, 5, 4), double, axes=(2, 3), mode="linear")
    yield resized("cubic", sample(1, 9, 9, 12), integers(4, 14), mode="cubic")
    yield resized("antialias", sample(1, 20, 17, 2), integers(3, 5), mode="linear", antialias=True)
    yield resized(
        "three-axes", sample(1, 3, 4, 5, 2), integers(5, 2, 7), axes=(3, 1, 2), mode="linear", refused_by=CPU
    )


_ANCHORS = [*_matmul_cases(), *_filter_cases()]

CASES = [
    *_map_cases(),
    *_view_cases(),
    *_movement_cases(),
    *_reduce_cases(),
    *_row_cases(),
    *_ANCHORS,
    *_fused_cases(_ANCHORS),
    *_pool_cases(),
    *_resize_cases(),
    *quantized_cases(Case, Constant, expression),
]
