"""Open backends, shared by a whole run of the tests so that each kernel is compiled once."""

import pytest

from trinn.testing.harness import opened


@pytest.fixture(scope="session")
def cpu():
    from trinn.backends.cpu import CpuBackend

    with opened(CpuBackend(threads=2)) as bench:
        yield bench


@pytest.fixture(scope="session")
def opencl(opencl_device):
    from trinn.backends.opencl import OpenCLBackend

    with opened(OpenCLBackend(opencl_device)) as bench:
        yield bench
