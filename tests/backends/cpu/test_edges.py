"""Every kernel at sizes below, at and above the edges of its registers and tiles."""

import itertools
from functools import partial

import numpy as np
import pytest

from tests.backends.cpu.support import around, assert_close, built, check, noise, run, with_epilogue
from trinn import graph
from trinn.backends.cpu import CpuBackend
from trinn.backends.cpu.kernels.gemm import BLOCK_DEPTH, MAX_TILE_ROWS, PANEL, ROWS, tiling
from trinn.backends.cpu.kernels.gemv import STREAMS
from trinn.backends.cpu.kernels.upsampling import Upsampling
from trinn.backends.cpu.kernels.winograd import Winograd
from trinn.backends.cpu.simd import LINE
from trinn.backends.cpu.staging import LANES
from trinn.backends.reference import evaluate
from trinn.graph import ops
from trinn.graph.ir import apply, apply_all
from trinn.testing.harness import opened


@pytest.mark.parametrize("columns", around(2, PANEL // 4, PANEL // 2, PANEL * 3 // 4, PANEL, 3 * PANEL))
def test_matmul(cpu, columns):
    for rows in [*range(1, 2 * ROWS + 3), *around(MAX_TILE_ROWS)]:
        check(cpu, partial(graph.matmul, b=noise(7, columns), bias=noise(columns)), noise(rows, 7))
    check(cpu, graph.matmul, noise(2, 1, 11, 5), noise(3, 5, columns))


@pytest.mark.parametrize("threads", [2, 16])
@pytest.mark.parametrize(("rows", "columns", "depth"), [(49, 512, 4608), (196, 256, 1024), (3136, 64, 64)])
def test_every_worker_gets_a_tile(rows, columns, depth, threads):
    tiles = tiling(1, rows, columns, depth, threads, row_size=depth, most_rows=MAX_TILE_ROWS)
    assert tiles.down * tiles.across >= threads


@pytest.mark.parametrize(("rows", "columns", "depth"), [(49, 192, 1152), (196, 112, 672), (784, 40, 240)])
def test_two_workers_get_as_many_tiles(rows, columns, depth):
    tiles = tiling(1, rows, columns, depth, 2, row_size=depth, most_rows=MAX_TILE_ROWS)
    assert tiles.down * tiles.across % 2 == 0


def test_sums_over_nothing(cpu):
    for build, arrays in [
        (graph.matmul, [noise(3, 0), noise(0, 5)]),
        (partial(graph.matmul, b=noise(0, 5), bias=noise(5)), [noise(3, 0)]),
        (partial(graph.conv, weights=noise(4, 3, 3, 0), bias=noise(4)), [noise(1, 5, 5, 0)]),
        (partial(graph.conv, weights=noise(4, 1, 1, 2), bias=noise(4), padding=1), [noise(1, 0, 5, 2)]),
        (partial(graph.reduce, kind="max", axes=[1]), [noise(3, 0, 2)]),
        (attention, [noise(1, 3, 2, 4), noise(1, 0, 2, 4), noise(1, 0, 2, 5)]),
    ]:
        np.testing.assert_array_equal(*run(cpu, built(build, *arrays), *arrays), strict=True)


@pytest.mark.parametrize("columns", [*around(STREAMS * PANEL, 2 * STREAMS * PANEL), 1000])
def test_matmul_of_one_row(cpu, columns):
    check(cpu, partial(graph.matmul, b=noise(300, columns), bias=noise(columns)), noise(1, 300))
    check(cpu, graph.matmul, noise(2, 3, 1, 5), noise(3, 5, columns))


@pytest.mark.parametrize("depth", range(1, 10))
def test_matmul_of_each_depth(cpu, depth):
    check(cpu, partial(graph.matmul, b=noise(depth, PANEL + 1)), noise(ROWS + 4, depth))


@pytest.mark.parametrize("depth", around(2 * BLOCK_DEPTH, 3 * BLOCK_DEPTH))
def test_matmul_in_blocks_of_depth(cpu, depth):
    for rows, columns in itertools.product([*range(ROWS, 2 * ROWS + 3), 50], [PANEL // 4, PANEL * 5 // 2]):
        check(cpu, partial(graph.matmul, b=noise(depth, columns) / depth**0.5), noise(rows, depth))


@pytest.mark.parametrize("channels", [BLOCK_DEPTH // 2 - 1, BLOCK_DEPTH + 1])
@pytest.mark.parametrize("convolve", [graph.conv, graph.conv_transpose])
def test_convolution_in_blocks_of_depth(cpu, convolve, channels):
    weights = noise(PANEL + 1, 5, 4, channels) / channels**0.5
    check(cpu, partial(convolve, weights=weights, strides=2, padding=1), noise(1, 6, 17, channels))


def test_matmul_of_many_tiles(cpu):
    check(cpu, partial(graph.matmul, b=noise(700, 333)), noise(131, 700))


@pytest.mark.parametrize("channels", [1, 3, 7, 8, 9])
@pytest.mark.parametrize(("strides", "dilations"), [(1, 1), (2, 1), ((3, 1), (1, 2))])
@pytest.mark.parametrize("convolve", [graph.conv, graph.conv_transpose])
def test_convolution(cpu, convolve, channels, strides, dilations):
    build = partial(convolve, strides=strides, dilations=dilations, padding=[(1, 2), (3, 0)])
    x, weights = noise(2, 17, 23, channels), noise(PANEL + 3, 3, 4, channels)
    check(cpu, partial(build, weights=weights), x)
    check(cpu, partial(build, groups=2), noise(1, 6, 5, 2 * channels), noise(2 * LANES + 2, 3, 4, channels))


@pytest.mark.parametrize("channels", [3, 9])
def test_convolution_to_one_pixel(cpu, channels):
    weights, bias = noise(5 * PANEL + 1, 3, 3, channels), noise(5 * PANEL + 1)
    build = partial(graph.conv, weights=weights, bias=bias, padding=[(1, 0), (0, 1)])
    check(cpu, build, noise(1, 2, 2, channels))
    check(cpu, partial(graph.conv, weights=weights[1:], groups=2), noise(1, 3, 3, 2 * channels))
    check(cpu, partial(graph.conv_transpose, weights=weights, padding=1), noise(1, 1, 1, channels))


@pytest.mark.parametrize("outputs", [1, 3, PANEL + 1])
@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((2, 2), 2, 0), ((4, 3), (2, 3), [(1, 2), (0, 0)]), ((2, 2), 2, "same_upper"), ((4,), 4, 0)],
)
def test_upsampling(cpu, outputs, window, strides, padding):
    x, weights = noise(2, *[5, 7][: len(window)], 6), noise(outputs, *window, 6)
    options = {"weights": weights, "bias": noise(outputs), "strides": strides, "padding": padding}
    node = built(partial(graph.conv_transpose, **options), x)
    assert Upsampling.refusal(node.op, node) is None
    assert_close(cpu, node, x)
    assert_close(cpu, with_epilogue(node, lambda y, scale: y * y * scale, noise(outputs)), x)


@pytest.mark.parametrize("shape", [(1, 3, 700, 3), (1, 700, 3), (1, 14, 14, 130)])
def test_transposed_convolution_of_long_rows(cpu, shape):
    weights = noise(40, *[2] * (len(shape) - 2), shape[-1])
    check(cpu, partial(graph.conv_transpose, weights=weights, strides=3), noise(*shape))


@pytest.mark.parametrize("channels", around(2, LANES, 2 * LANES))
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (4, 3)])
def test_depthwise(cpu, channels, kernel, stride):
    weights, bias = noise(channels, kernel, kernel, 1), noise(channels)
    build = partial(
        graph.conv, weights=weights, bias=bias, strides=stride, padding="same_upper", groups=channels
    )
    for width in [1, *around(8 * stride), 257 * stride]:
        check(cpu, build, noise(2, 7, width, channels))


@pytest.mark.parametrize(
    ("shape", "outputs", "padding"),
    [
        ((1, 12, 12, 16), 16, 1),
        ((2, 13, 11, 17), 33, 0),
        ((1, 10, 14, 70), 95, [(2, 0), (1, 3)]),
        ((1, 1, 41, 16), 17, 1),
        ((1, 35, 34, 200), 40, 1),
        ((3, 45, 51, 23), 70, 1),
    ],
)
def test_winograd(cpu, shape, outputs, padding):
    build = partial(graph.conv, weights=noise(outputs, 3, 3, shape[-1]), bias=noise(outputs), padding=padding)
    x = noise(*shape)
    assert isinstance(cpu.backend.prepare(built(build, x)), Winograd)
    check(cpu, build, x)


@pytest.mark.parametrize(
    ("shape", "outputs"), [((1, 14, 14, 40), 150), ((1, 27, 28, 17), 33), ((6, 9, 12, 16), 16)]
)
def test_winograd_shares_few_patches_among_many_threads_by_position(cpu, shape, outputs):
    build = partial(graph.conv, weights=noise(outputs, 3, 3, shape[-1]), bias=noise(outputs), padding=1)
    x = noise(*shape)
    x[0, 5, 5, 3] = np.inf  # its patches are summed directly
    node = built(build, x)
    with opened(CpuBackend(threads=16)) as many:
        kernel = many.backend.prepare(node)
        assert kernel.workspace(node.input_types, [node.outputs[0].type]) > 4 * 36 * 9 * ROWS * outputs
        np.testing.assert_array_equal(run(many, node, x)[0], run(cpu, node, x)[0])
        check(many, build, noise(*shape))


@pytest.mark.parametrize("length", around(2, LANES, LINE, 3 * LINE, 5000))
def test_rows(cpu, length):
    check(cpu, graph.softmax, noise(9, length) * 10)
    check(cpu, partial(graph.softmax, log=True), noise(9, length) * 10)
    check(cpu, partial(graph.layer_norm, scale=noise(length), bias=noise(length)), noise(9, length) + 1000)


@pytest.mark.parametrize("kind", ["sum", "mean", "max", "min"])
def test_reduction(cpu, kind):
    for length, inner in itertools.product([1, *around(LINE, 256, 4096), 70000], [1, 2, LINE + 1]):
        check(cpu, partial(graph.reduce, kind=kind, axes=[1]), noise(2, length, inner) + 1)


@pytest.mark.parametrize("channels", around(2, LINE))
@pytest.mark.parametrize("kind", ["max", "average"])
def test_pooling(cpu, kind, channels):
    for ceil_mode, count_padding, dilations in itertools.product([False, True], [False, True], [1, 2]):
        options = {"ceil_mode": ceil_mode, "count_padding": count_padding, "dilations": dilations}
        build = partial(graph.pool, kind=kind, kernel=(3, 2), strides=2, padding=1, **options)
        check(cpu, build, noise(2, 30, 41, channels))


@pytest.mark.parametrize(
    ("steps", "batch", "units", "clip"), [(0, 2, 3, 1), (4, 1, 1, np.inf), (5, 2 * ROWS + 1, LINE + 1, 0.5)]
)
def test_recurrence(cpu, steps, batch, units, clip):
    weights, op = noise(units, 4 * units) / 4, ops.Recurrent(clip)
    feeds = {
        "gates": noise(steps, batch, 4 * units),
        "hidden": noise(batch, units),
        "cell": noise(batch, units),
    }
    gates, *states = (graph.placeholder(name, x.dtype, x.shape) for name, x in feeds.items())
    results = cpu.run(apply_all(op, gates, graph.constant(weights), *states)[0].producer, feeds)
    expected = evaluate(op, [feeds["gates"], weights, feeds["hidden"], feeds["cell"]])
    for pair in zip(results, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5, strict=True)


def attention(*inputs):
    return apply(ops.Attention(0.3), *inputs)


@pytest.mark.parametrize("keys", [*around(2, PANEL, 512), 1100])
def test_attention(cpu, keys):
    inputs = noise(2, 50, 3, 9), noise(2, keys, 3, 9), noise(2, keys, 3, PANEL + 1)
    check(cpu, attention, *inputs)
    last_only = np.where(np.arange(keys) < keys - 1, -np.inf, 0).astype(np.float32)
    for mask in (noise(2, 1, 1, keys), noise(3, 50, 1), last_only):
        check(cpu, attention, *inputs, mask)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
def test_transposes(cpu, dtype):
    for rows, columns in itertools.product([3, *around(LANES), 300], repeat=2):
        x = (noise(2, rows, columns) * 50).astype(np.int64).astype(dtype)
        node = built(partial(graph.transpose, order=[0, 2, 1]), x)
        np.testing.assert_array_equal(*run(cpu, node, x), strict=True)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_padding_each_set_of_axes(cpu, mode):
    x = noise(3, 4, 2, 5)
    for widths in itertools.product([(0, 0), (2, 9), (-1, 1)], repeat=4):
        node = built(partial(graph.pad, widths=widths, mode=mode, fill=7), x)
        np.testing.assert_array_equal(*run(cpu, node, x), strict=True)


@pytest.mark.parametrize("channels", [0, *around(2, LANES, 2 * LANES)])
def test_appending_channels(cpu, channels):
    x = noise(2, 70, 30, channels)
    for extra in around(2, LANES):
        node = built(partial(graph.pad, widths=[(0, 0)] * 3 + [(0, extra)], fill=7), x)
        np.testing.assert_array_equal(*run(cpu, node, x), strict=True)


@pytest.mark.parametrize("channels", around(2, LANES, 2 * LANES))
def test_bilinear_resizing(cpu, channels):
    resize = ops.Resize((1, 2), mode="linear")
    for scales in np.float32([[2, 2], [0.6, 3.3]]):
        check(
            cpu, lambda x, scales=scales: apply(resize, x, graph.constant(scales)), noise(2, 5, 7, channels)
        )


def test_products_leave_subnormal_numbers_working_for_other_kernels(cpu):
    tiny, weights = np.full(1 << 18, 1e-40, np.float32), noise(300, 300)
    weights[7] = 1e-40
    check(cpu, partial(graph.matmul, b=weights), noise(300, 300))
    np.testing.assert_array_equal(*run(cpu, built(lambda x: x * 2, tiny), tiny))
