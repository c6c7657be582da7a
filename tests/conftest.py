"""Fixtures that every part's tests share."""

import ctypes
import gc
import os
import sys
import tracemalloc
import weakref
from pathlib import Path

import pytest

from trinn.graph.pages import Pages


class WithoutLiteRT:
    """The last place where Python looks for a module. LiteRT has no wheel for Macs with Intel processors."""

    @staticmethod
    def find_spec(name, *_):
        if name == "ai_edge_litert" and os.environ.get("CI") != "true":
            pytest.skip("LiteRT is not installed", allow_module_level=True)


sys.meta_path.append(WithoutLiteRT)

# Tests share the user's compiled kernels, but no models. Those of the model cache have a folder of their own.
os.environ["TRINN_CACHE_MODELS"] = "0"


def trace_pages(pages, descriptor, nbytes, **_):
    """Let tracemalloc count weights that lie in pages of their own, as it counts numpy's arrays."""
    if descriptor == -1 and tracemalloc.is_tracing():
        domain, key = 1, ctypes.c_size_t(id(pages))
        ctypes.pythonapi.PyTraceMalloc_Track(domain, key, ctypes.c_size_t(nbytes))
        weakref.finalize(pages, ctypes.pythonapi.PyTraceMalloc_Untrack, domain, key)


Pages.__init__ = trace_pages


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def opencl_device():
    from trinn.backends.opencl import list_devices

    if (devices := list_devices()) and can_compile(devices[0]):
        return devices[0]
    if os.environ.get("CI") == "true":
        pytest.fail("there is no OpenCL device that works, and CI must have one")
    pytest.skip("there is no OpenCL device that works")


def can_compile(device):
    """The PoCL that pip installs compiles nothing on processors that are much newer than it."""
    import pyopencl as cl

    try:
        cl._cl._Program(cl.Context([device]), "kernel void nothing() {}")._build(b"", [device])
    except cl.Error:
        return False
    return True


@pytest.fixture(autouse=True)
def _require_a_gpu_driver(request):
    if request.node.get_closest_marker("opencl"):
        request.getfixturevalue("opencl_device")
    if request.node.get_closest_marker("cuda") and not request.getfixturevalue("has_nvidia_gpu"):
        request.getfixturevalue("fake_cuda")


@pytest.fixture(scope="session")
def has_nvidia_gpu(opencl_device):
    return "NVIDIA" in opencl_device.platform.name


@pytest.fixture(scope="session")
def _installed_fake_cuda(opencl_device, has_nvidia_gpu):
    from tests.backends.cuda.fake import FakeCuda

    if has_nvidia_gpu:
        pytest.skip("the fake CUDA driver cannot stand beside a real one")
    fake = FakeCuda(opencl_device)
    fake.install()
    return fake


@pytest.fixture
def fake_cuda(_installed_fake_cuda):
    """For this test, CUDA has one device, which is really the OpenCL one."""
    _installed_fake_cuda.is_plugged_in = True
    yield _installed_fake_cuda
    _installed_fake_cuda.is_plugged_in = False
    _installed_fake_cuda.failures.clear()


@pytest.fixture(scope="session")
def models_folder():
    if not os.environ.get("TRINN_MODELS"):
        pytest.fail("set TRINN_MODELS to the folder that holds the real models, or should download them")
    return Path(os.environ["TRINN_MODELS"])
