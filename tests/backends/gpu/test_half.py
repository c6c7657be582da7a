"""float16 storage with float32 sums, against the reference's float32 on the same rounded inputs."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import trinn
from tests.backends.gpu.test_limits import limit_kernels, named
from trinn import graph
from trinn.backends.gpu import context
from trinn.backends.gpu.support import PLANNERS
from trinn.backends.gpu.tiles import (
    DOUBLE_TILES,
    SPARE_TILES,
    TENSOR_TILES,
    WARPGROUP_TILES,
    DoubleTile,
    Tile,
    Tiling,
    WarpgroupTile,
)
from trinn.backends.reference import evaluate
from trinn.graph import ops
from trinn.testing import suite
from trinn.testing.case import Case, Constant, sample, weights
from trinn.testing.cases import CASES
from trinn.testing.cases.windows import filtered

HALF_STEP = 2**-10


def halved(case):
    def convert(position, item):
        array = case.arrays[position]
        is_mask = isinstance(case.op, ops.Attention) and position == 3
        if array.dtype != np.float32 or is_mask or position in case.op.parameters:
            return item
        return Constant(array.astype(np.float16)) if isinstance(item, Constant) else array.astype(np.float16)

    return replace(case, inputs=[convert(*pair) for pair in enumerate(case.inputs)])


def check_half(bench, case):
    case = halved(case)
    widened = [array.astype(np.float32) if array.dtype == np.float16 else array for array in case.arrays]
    expected = evaluate(case.op, widened)
    for gaps in (False, True):
        actual = bench.run(case.node(), case.feeds, gaps=gaps)
        assert actual[0].dtype == np.float16
        for result, right in zip(actual, expected, strict=True):
            np.testing.assert_allclose(result, right, rtol=HALF_STEP, atol=HALF_STEP)


@named("attention-odd")
def test_attention_needs_no_number_of_threads(large_gpu, monkeypatch, case):
    limit_kernels(monkeypatch, lambda threads: 8)
    check_half(large_gpu, case)


@named(
    "matmul-65x",
    "attention-odd",
    "attention-padding",
    "attention-triangle",
    "attention-shared-heads-16",
    "attention-repeated-queries-16",
    "attention-repeated-keys-16",
    "normalize",
    "pool-average-whole",
)
def test_half_kernels_round_only_their_results(each_driver, case):
    check_half(each_driver, case)


def first_in_float16(kind):
    """The first case of a kind of op whose float32 result follows its inputs into float16."""
    for case in CASES:
        if isinstance(case.op, kind) and not case.fails and case.node().outputs[0].dtype == np.float32:
            with suppress(trinn.ModelError):
                if halved(case).node().outputs[0].dtype == np.float16:
                    return case
    return None


@pytest.mark.parametrize("case", list(filter(None, map(first_in_float16, PLANNERS))), ids=lambda x: x.name)
def test_a_kernel_that_takes_float16_computes_in_it(opencl, case):
    """One that was written for float32 alone would write beyond its tensors."""
    if (answer := opencl.backend.supports(halved(case).node())) is True:
        check_half(opencl, case)
    else:
        assert "float16" in answer


@pytest.mark.opencl
async def test_a_float16_file_gets_epilogues_that_round_as_it_says():
    x = graph.placeholder("x", np.float16, (3, 2))
    product = graph.matmul(x, graph.constant(np.float16([[1, 2048], [2**-12, 1]])))
    network = graph.Graph([x], {"y": graph.elementwise("floor", product * np.float16(0.5)) - product})
    feed = np.float16([[2, -1], [1, 1], [1, 3]])  # the products 1.9998, 2049 and 2051 are no float16
    async with trinn.open_runtime(backends=["opencl", "reference"]) as runtime:
        model = await runtime.load(network, fallback=False)
        expected = await (await runtime.load(network, backends=["reference"])).run(feed)
        np.testing.assert_array_equal((await model.run(feed))["y"], expected["y"])
        names = [operation.op for actor in model.explain().actors for operation in actor.operations]
    assert names == ["Upload", "MatMul+Map(mul floor sub)", "Download"]
    np.testing.assert_array_equal(expected["y"], [[-1, -2048], [-1, -1024], [-1 - 2**-10, -1026]])


def padded_keys(keys):
    return np.where(np.arange(keys) < keys - 70, 0, np.finfo(np.float32).min).astype(np.float32)


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width", "masks"),
    [
        (1, 1, 8, 8, []),
        (64, 64, 32, 32, []),
        (65, 129, 24, 32, [padded_keys(129)]),
        (130, 63, 64, 40, [sample(2, 3, 130, 63)]),
        (9, 200, 128, 128, [padded_keys(200)[::-1]]),
    ],
)
def test_attention_at_the_edges_of_its_blocks(each_driver, queries, keys, depth, width, masks):
    inputs = [sample(2, queries, 3, depth), sample(2, keys, 3, depth), sample(2, keys, 3, width), *masks]
    check_half(each_driver, case := Case("", ops.Attention(depth**-0.5), inputs))
    if each_driver.backend.limits.has_fast_doubles:
        assert suite.check(each_driver, case, gaps=True) is None


@pytest.mark.parametrize("masks", [[], [padded_keys(100)]], ids=["plain", "padded"])
@pytest.mark.parametrize("depth", [32, 64, 128])
def test_attention_that_fills_a_large_device(each_driver, depth, masks):
    if not each_driver.backend.limits.has_ptx:
        pytest.skip("needs NVIDIA's tensor cores")
    inputs = [sample(16, 300, 8, depth), sample(16, 100, 8, depth), sample(16, 100, 8, depth), *masks]
    check_half(each_driver, Case("", ops.Attention(depth**-0.5), inputs))


def test_attention_that_is_not_fused_is_refused(opencl):
    case = halved(Case("", ops.Attention(1.0), [sample(1, 2, 1, 200)] * 3))
    assert "float16 attention" in opencl.backend.supports(case.node())


@pytest.mark.parametrize("slices", [1, 3])
@pytest.mark.parametrize(
    "tile",
    [x for x in (*(TENSOR_TILES | WARPGROUP_TILES), *DOUBLE_TILES, *SPARE_TILES) if not isinstance(x, Tile)],
    ids=str,
)
def test_every_tile_of_the_tensor_cores(each_driver, monkeypatch, tile, slices):
    limits = each_driver.backend.limits
    needs = {WarpgroupTile: limits.is_hopper, DoubleTile: limits.has_fast_doubles}
    if not needs.get(type(tile), limits.has_ptx):
        pytest.skip("needs NVIDIA's tensor cores")
    monkeypatch.setattr(context, "choose_tiling", lambda *problem: Tiling(tile, slices))
    for case in [
        Case("", ops.MatMul(), [sample(131, 328), weights(328, 136, depth=328), weights(136)]),
        Case("", ops.MatMul(), [sample(3, 5, 8), sample(3, 8, 8)]),
        Case("", ops.MatMul(), [sample(300, 712), weights(712, 520, depth=712)]),
        Case("", ops.MatMul(), [sample(2, 40, 77), sample(2, 77, 24, scale=0.1)]),
        filtered("", graph.conv, (2, 13, 11, 24), 72, (3, 3), padding=1),
        filtered("", graph.conv, (1, 9, 9, 32), 16, (3, 3), groups=2),
        filtered("", graph.conv, (1, 21, 20, 3), 64, (7, 7), strides=2, padding=3),
    ]:
        if isinstance(tile, DoubleTile):
            assert suite.check(each_driver, case, gaps=False) is None
        else:
            check_half(each_driver, case)
