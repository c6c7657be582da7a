import pytest

from tests.backends.gpu.test_limits import LARGE_GPU
from trinn.backends import registry
from trinn.backends.opencl import OpenCLBackend
from trinn.testing.harness import opened


@pytest.fixture(scope="module")
def large_gpu(opencl_device):
    with opened(OpenCLBackend(opencl_device, limits=LARGE_GPU)) as bench:
        yield bench


@pytest.fixture(scope="module", params=["opencl", "cuda"])
def each_driver(request, opencl_device, has_nvidia_gpu):
    if request.param == "cuda" and not has_nvidia_gpu:
        pytest.skip("needs an NVIDIA GPU")
    with opened(registry.create(request.param, threads=1)) as bench:
        yield bench
