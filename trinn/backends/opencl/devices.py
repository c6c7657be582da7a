"""Which devices there are, what they allow, and how their failures are reported."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pyopencl as cl

from trinn.backends.gpu.forking import claim_drivers, refuse_if_forked
from trinn.backends.gpu.limits import QUAD_BYTES, Limits
from trinn.backends.interface import ALL_DTYPES, Config
from trinn.errors import DeviceError
from trinn.graph.narrow import BFLOAT16, NARROW

_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)

_BEFORE_1_2 = re.compile(r"OpenCL (C )?1\.[01]\b")

_log = logging.getLogger(__name__)

_DTYPES = ALL_DTYPES.difference(NARROW) | {BFLOAT16}


def list_devices() -> list[cl.Device]:
    """The usable devices, best first: real GPUs, then the rest. Empty if there is no driver."""
    refuse_if_forked("OpenCL")
    devices: list[cl.Device] = []
    with _skipping_a_broken_driver():
        for platform in cl.get_platforms():
            claim_drivers("OpenCL")
            with _skipping_a_broken_driver():
                devices += filter(_is_usable, platform.get_devices())
    return sorted(devices, key=lambda device: (is_gpu(device), _peak_flops(device)), reverse=True)


@contextmanager
def _skipping_a_broken_driver() -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        if "PLATFORM_NOT_FOUND" not in str(error):  # which only means that none is installed
            _log.warning("an OpenCL driver cannot list its devices, so they are not used: %s", error)


def is_gpu(device: cl.Device) -> bool:
    """Simulators claim to be a GPU and a CPU at once."""
    return bool(device.type & cl.device_type.GPU) and not device.type & cl.device_type.CPU


def has_ptx(device: cl.Device) -> bool:
    is_nvidia = "NVIDIA" in device.platform.name and "cl_nv_device_attribute_query" in device.extensions
    return is_nvidia and device.compute_capability_major_nv >= 8


def identity_of(device: cl.Device) -> tuple[str, ...]:
    return device.platform.version, device.name, device.driver_version


def _is_usable(device: cl.Device) -> bool:
    if old := _BEFORE_1_2.match(device.version) or _BEFORE_1_2.match(device.opencl_c_version):
        _log.warning("%s is not used: it has %s, and trinn needs 1.2", device.name.strip(), old[0])
        return False
    has_longs = device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions
    return bool(device.available and device.compiler_available and device.endian_little and has_longs)


def _is_integrated(device: cl.Device) -> bool:
    """NVIDIA's devices that can reach the host's memory are still faster in their own."""
    with suppress(cl.Error):  # the question is deprecated since OpenCL 2.0
        return is_gpu(device) and "NVIDIA" not in device.vendor and bool(device.host_unified_memory)
    return False


def _peak_flops(device: cl.Device) -> float:
    """From the number of multiply-adds that a compute unit starts in a cycle, which OpenCL does not tell."""
    if not is_gpu(device):
        width = device.native_vector_width_float
    else:
        width = 128 if "NVIDIA" in device.vendor else 8 if "Intel" in device.vendor else 64
    return 2e6 * width * device.max_compute_units * (device.max_clock_frequency or 1000)


def configure(device: cl.Device, limits: Limits) -> Config:
    """The rates are shares of the peak that these kernels reach on layers of middling size."""
    gpu, peak = is_gpu(device), _peak_flops(device)
    return Config(
        device=f"{device.name.strip()} ({device.platform.name.strip()})",
        dtypes=_DTYPES if limits_of(device).has_doubles else _DTYPES - {np.dtype(np.float64)},
        host_memory=False,
        shares_memory=limits.shares_memory,
        subtensor_alignment=QUAD_BYTES,
        largest_buffer=limits.buffer_bytes,
        shares_cores=not gpu,
        flops=peak / 3 if gpu else peak / 5,
        bandwidth=peak / 40,
        overhead=10e-6 if gpu else 40e-6,
        half_speedup=12 if limits.is_hopper else 6 if limits.has_ptx else 1,
        half_precision=True,
        joins_projections=True,
        can_copy=True,
        binds_slowly=True,
    )


def limits_of(device: cl.Device) -> Limits:
    return Limits(
        is_gpu=is_gpu(device),
        compute_units=device.max_compute_units,
        group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        buffer_bytes=device.max_mem_alloc_size,
        parameter_bytes=device.max_parameter_size,
        has_doubles="cl_khr_fp64" in device.extensions,
        has_ptx=has_ptx(device),
        shares_memory=_is_integrated(device),
    )


@contextmanager
def translating_errors(action: str) -> Iterator[None]:
    """Inside, a failure of OpenCL becomes `MemoryError` or `DeviceError`."""
    try:
        yield
    except cl.Error as error:
        raise driver_error(action, error.code, error) from error


def driver_error(action: str, status: int, detail: object) -> Exception:
    kind = MemoryError if status in _OUT_OF_MEMORY else DeviceError
    return kind(f"OpenCL could not {action}: {detail}")
