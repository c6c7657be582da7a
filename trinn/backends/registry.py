"""Finds backends by id: those that come with trinn, and those that other packages add."""

from __future__ import annotations

import logging
import os
import re
import sys
from importlib import metadata
from typing import TYPE_CHECKING

from trinn.backends.interface import Backend
from trinn.backends.reference import ReferenceBackend
from trinn.errors import DeviceError

if TYPE_CHECKING:
    from trinn.backends.gpu.backend import GpuBackend

GPU_DRIVERS = ("cuda", "opencl")
"""In order of preference."""

_GPU_FILES = (
    "/dev/dri",  # AMD, Intel and all of Mesa's drivers
    "/dev/kfd",  # ROCm
    "/dev/nvidiactl",
    "/proc/driver/nvidia",  # a headless machine makes NVIDIA's devices on first use
    "/dev/nvmap",  # Jetson
    "/dev/dxg",  # WSL
    "/dev/mali",
    "/dev/mali0",
    "/dev/kgsl-3d0",  # Adreno
    "/dev/galcore",  # Vivante
)
"""Linux has one of these if it has a GPU. To ask OpenCL would load every driver, and PoCL's takes 90 MB."""

ENTRY_POINTS = "trinn.backends"
"""The entry-point group. Each entry's name is an id, and calling its object gives a `Backend`."""

NO_OPENCL = (
    "no OpenCL device was found; install your GPU's OpenCL driver, "
    "or run OpenCL on the CPU with `pip install 'pyopencl[pocl]'`"
)

_log = logging.getLogger(__name__)


def create(name: str, threads: int) -> Backend:
    """The backend with this id, not yet open. numba and GPU drivers are loaded only when asked for."""
    if name == "reference":
        return ReferenceBackend()
    if name == "cpu":
        from trinn.backends.cpu import CpuBackend

        return CpuBackend(threads)
    if match := re.fullmatch(r"(cuda|opencl)(?::([0-9]+))?", name):
        return _gpu(name, match[1], int(match[2] or 0))
    for entry in metadata.entry_points(group=ENTRY_POINTS, name=name):
        return _plug_in(entry)
    known = ", ".join(["cuda", "cuda:N", "opencl", "opencl:N", "cpu", "reference", *_plug_in_ids()])
    raise DeviceError(f'there is no backend "{name}"; the backends are {known}')


def default_ids() -> list[str]:
    """The best real GPU, through the first driver that passes the known-answer test, then the CPU."""
    return [*_sound_gpu(), "cpu", "reference"]


def _may_have_gpu() -> bool:
    return sys.platform != "linux" or any(map(os.path.exists, _GPU_FILES))


def _sound_gpu() -> list[str]:
    if not _may_have_gpu():
        return []
    try:
        from trinn.backends.opencl import is_gpu, list_devices
    except ImportError:
        return []
    from trinn.backends.vetting import vet

    try:
        devices = list_devices()
    except Exception as error:  # a driver may raise anything
        warn_of_unused("opencl", error)
        return []
    if not devices or not is_gpu(devices[0]):
        return []
    for name in ["opencl"] if _cuda_count() == 0 else GPU_DRIVERS:
        try:
            backend = _gpu(name, name, 0)
            if backend.driver.device_name == devices[0].name.strip():
                vet(backend)
                return [name]
        except Exception as error:
            warn_of_unused(name, str(error).removeprefix(f"{name}: "))
    return []


def _cuda_count() -> int | None:
    """Count CUDA's devices. None means that its driver is installed, and does not work."""
    from trinn.backends.cuda import NoDriverError, device_count

    try:
        return device_count()
    except NoDriverError:
        return 0
    except (DeviceError, MemoryError):
        return None


def warn_of_unused(name: str, reason: object) -> None:
    """Log why a backend that would be a default is passed over."""
    _log.warning("trinn is not using %s: %s", name, reason)


def every_id() -> list[str]:
    """List the ids of all backends and GPUs. "opencl" is there even with none, and "cuda" if it is broken."""
    try:
        from trinn.backends.opencl import list_devices
    except ImportError:
        gpus = ["opencl"]
    else:
        cuda, opencl = _cuda_count(), len(list_devices())
        gpus = _numbered("cuda", 1 if cuda is None else cuda) + _numbered("opencl", opencl or 1)
    return [*gpus, "cpu", "reference", *_plug_in_ids()]


def _numbered(driver: str, count: int) -> list[str]:
    return [f"{driver}:{index}" if index else driver for index in range(count)]


def _gpu(name: str, driver: str, index: int) -> GpuBackend:
    try:
        from trinn.backends.opencl import OpenCLBackend, list_devices
    except ImportError as error:
        remedy = "`pip install --force-reinstall pyopencl`"
        raise DeviceError(f"{name}: pyopencl cannot be loaded ({error}); try {remedy}") from error
    if driver == "cuda":
        return _cuda(name, index)
    devices = list_devices()
    if index >= len(devices):
        raise DeviceError(
            f"{name}: {f'there are only {len(devices)} OpenCL device(s)' if devices else NO_OPENCL}"
        )
    return OpenCLBackend(devices[index], id=name)


def _cuda(name: str, index: int) -> GpuBackend:
    from trinn.backends.cuda import CudaBackend, CudaDriver, device_count

    try:
        if index >= (count := device_count()):
            raise DeviceError(f"CUDA shows {count} device(s); check nvidia-smi and CUDA_VISIBLE_DEVICES")
        return CudaBackend(CudaDriver(index), name)
    except DeviceError as error:
        raise DeviceError(f"{name}: {error}") from error


def _plug_in_ids() -> list[str]:
    return sorted(metadata.entry_points(group=ENTRY_POINTS).names)


def _plug_in(entry: metadata.EntryPoint) -> Backend:
    try:
        backend = entry.load()()
    except DeviceError:
        raise
    except Exception as error:
        raise DeviceError(
            f"{entry.name}: {entry.value} failed with {error!r}; reinstall its package"
        ) from error
    if not isinstance(backend, Backend):
        raise DeviceError(f"{entry.name}: {entry.value} gave {type(backend).__name__}, not a Backend")
    backend.id = entry.name
    return backend
