"""Kernels whose threads each take several results or terms, at sizes round the edges of those blocks."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.gpu.test_half import check_half
from tests.backends.gpu.test_limits import LARGE_GPU, launches_of, named
from tests.backends.test_cases import check
from trinn import graph
from trinn.backends.opencl import OpenCLBackend
from trinn.graph import ops
from trinn.testing.case import Case, Constant, mapped, sample, weights
from trinn.testing.cases.windows import filtered
from trinn.testing.harness import opened


@pytest.fixture(scope="module")
def gpu(opencl_device):
    """One compute unit, which small tensors fill."""
    with opened(OpenCLBackend(opencl_device, limits=replace(LARGE_GPU, compute_units=1))) as bench:
        yield bench


def macro(bench, case, name):
    (launch,) = launches_of(bench, case)
    return dict(launch.source.macros)[name]


@pytest.mark.parametrize(
    ("shape", "window", "options", "run"),
    [
        ((2, 13, 14, 24), (3, 3), {"padding": 1}, 7),
        ((2, 13, 17, 24), (7, 7), {"padding": 3}, 8),
        ((2, 25, 21, 32), (3, 5), {"padding": 2, "strides": 2}, 4),
        ((1, 4, 5, 8), (3, 3), {"padding": 1}, 2),
        ((2, 301, 16), (4,), {"padding": 3}, 8),
        ((1, 9, 9, 8), (3, 3), {"dilations": 2}, 1),
        ((1, 9, 9, 6), (3, 3), {}, 1),
    ],
)
def test_depthwise_runs(gpu, shape, window, options, run):
    case = filtered("", graph.conv, shape, shape[-1], window, groups=shape[-1], **options)
    assert macro(gpu, case, "RUN") == run
    check(gpu, case, gaps=True)
    check_half(gpu, case)


def test_an_infinite_depthwise_weight_meets_the_zeros_of_the_padding(gpu):
    case = filtered("", graph.conv, (1, 4, 5, 8), 8, (3, 3), groups=8, padding=1)
    taps = case.arrays[1].copy()
    taps[0, 0, 0] = np.inf
    case = replace(case, inputs=[case.inputs[0], Constant(taps), *case.inputs[2:]])
    (y,) = gpu.run(case.node(), case.feeds)
    assert np.isnan(y[0, 0, :, 0]).all()
    assert np.isnan(y[0, :, 0, 0]).all()
    assert np.isinf(y[0, 1:, 1:, 0]).all()
    assert np.isfinite(y[..., 1:]).all()


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (1, 4, 4),
        (1, 1028, 20),
        (1, 1025, 17),
        (3, 260, 36),
        (4, 7, 3),
        (30, 48, 10),
        (1, 600, 1540),
        (2, 70, 8200),
    ],
)
def test_few_rows(gpu, rows, depth, columns):
    case = Case(
        "", ops.MatMul(), [sample(rows, depth), weights(depth, columns, depth=depth), weights(columns)]
    )
    assert [launch.entry for launch in launches_of(gpu, case)] == ["few_rows"]
    check(gpu, case, gaps=True)
    check_half(gpu, case)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize(
    ("shape", "window"),
    [((2, 12, 16, 3), (4, 4)), ((2, 9, 14, 2), (2, 7)), ((1, 8, 9, 3), (4, 4)), ((3, 40, 5), (8,))],
)
def test_windows_that_tile_an_image(gpu, shape, window, gaps):
    check(gpu, filtered("", graph.conv, shape, 12, window, strides=window), gaps=gaps)


def test_a_gapped_image_needs_no_more_workspace_than_a_dense_one(large_gpu):
    check(large_gpu, filtered("", graph.conv, (1, 32, 128), 64, (8,), strides=(8,)), gaps=True)


@named("paged-")
def test_paged_attention_with_a_gpu_s_kernels(large_gpu, gpu, case):
    check(large_gpu, case, gaps=True)
    check(gpu, case, gaps=False)


@pytest.mark.parametrize("other", [(3, 67, 100), (100,), (3, 1, 100), (67, 1)])
def test_a_large_map_takes_several_turns(gpu, other):
    case = mapped("", lambda a, b: a - b, sample(3, 67, 100), sample(*other))
    assert macro(gpu, case, "TURNS") > 1
    check(gpu, case, gaps=True)
