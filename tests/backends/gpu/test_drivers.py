"""A sample of the cases, with every portable kernel in it, on two more drivers. `.ci/drivers` runs this."""

import functools
from collections import defaultdict
from dataclasses import replace

import pytest

from tests.backends.gpu.test_half import check_half
from tests.backends.gpu.test_limits import BY_NAME, limit_kernels, named
from tests.backends.gpu.test_oclgrind import is_quick, simulator, watched  # noqa: F401
from tests.backends.gpu.test_requests import Moving, check_encoder
from tests.backends.test_cases import check
from tests.manual import ROOT
from trinn.backends.gpu.kernel import GpuKernel
from trinn.backends.interface import answer_of
from trinn.backends.opencl import OpenCLBackend, list_devices
from trinn.graph.types import TensorType
from trinn.testing.cases import CASES
from trinn.testing.harness import opened

pytestmark = pytest.mark.drivers

KERNEL_FILES = [
    path.stem
    for path in sorted(ROOT.glob("trinn/backends/gpu/cl/*.cl"))
    if "\nKERNEL " in path.read_text("utf-8") and not path.stem.startswith("tensor_")  # those are NVIDIA's
]

MOST_THREADS = 4096
"""Oclgrind takes minutes over some larger cases, so those are run only where a kernel has no other."""

MOST_PROGRAMS = 4
"""How many of a kernel's variants are run. Building them takes most of the time."""


@pytest.fixture(scope="module")
def rusticl():
    (device,) = [device for device in list_devices() if device.platform.name == "rusticl"]
    with opened(OpenCLBackend(device)) as bench:
        yield bench


@pytest.fixture(scope="module")
def rusticl_as_gpu(rusticl):
    """It gets the kernels that a real GPU would, where those differ from a CPU's."""
    limits = replace(rusticl.backend.limits, is_gpu=True)
    with opened(OpenCLBackend(rusticl.backend.driver._device, limits=limits)) as bench:
        yield bench


@pytest.fixture(params=["rusticl", "watched"], ids=["rusticl", "oclgrind"])
def bench(request):
    return request.getfixturevalue(request.param)


@functools.cache
def cases_by_kernel(backend):
    """For each file and kernel, give the first quick case that launches each variant."""
    quick, slow = defaultdict(dict), {}
    for case in CASES:
        if not case.fails and answer_of(backend, node := case.node()) is True:
            kernel, types = GpuKernel(node, backend._resources), list(map(TensorType.of, case.arrays))
            launches = kernel.launches(kernel.dense_context(types, case.op.infer(types)))
            threads = sum(launch.groups * launch.source.threads for launch in launches)
            for launch in launches:
                name = launch.source.files[-1], launch.entry
                if is_quick(case) and threads <= MOST_THREADS:
                    quick[name].setdefault(launch.source, case)
                else:
                    slow.setdefault(name, [case])
    return slow | {name: list(variants.values()) for name, variants in quick.items()}


@pytest.mark.parametrize("file", KERNEL_FILES)
def test_the_kernels_of_a_file(bench, monkeypatch, file):
    if file == "attend_tokens" and not bench.backend.limits.is_gpu:
        pytest.skip("only a GPU has it, so it is run below")
    check_file(bench, monkeypatch, file)


@pytest.mark.parametrize("file", ["attend_tokens", "depthwise", "few_rows", "map", "normalize", "reduce"])
def test_the_kernels_of_a_gpu_on_rusticl(rusticl_as_gpu, monkeypatch, file):
    check_file(rusticl_as_gpu, monkeypatch, file)


def check_file(bench, monkeypatch, file):
    kernels = [cases for (name, _), cases in cases_by_kernel(bench.backend).items() if name == file]
    if file == "plain_attention":  # only a driver's refusal of the others calls for it
        limit_kernels(monkeypatch, lambda threads: 8)
        kernels = [[BY_NAME["attention-odd"]]]
    assert kernels, "no case launches them"
    for cases in kernels:
        for case in cases[:: -(-len(cases) // MOST_PROGRAMS)]:
            check(bench, case, gaps=True)


@named("matmul-65x", "attention-odd")
def test_float16(bench, case):
    check_half(bench, case)


@pytest.mark.parametrize("shares_memory", [False, True])
async def test_a_whole_request(rusticl, shares_memory):
    await check_encoder(Moving(rusticl.backend.driver._device, shares_memory))
