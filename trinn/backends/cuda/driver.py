"""The driver for NVIDIA's GPUs."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pyopencl as cl

from trinn.backends.caching import progress, read_entry, write_entry
from trinn.backends.cuda import hopper, library
from trinn.backends.cuda.graphs import COPIES
from trinn.backends.cuda.library import Context, Handle, address_of, ask, check
from trinn.backends.cuda.tasks import CudaTask
from trinn.backends.gpu.commands import CommandTemplate, Direction, Extent, Lane
from trinn.backends.gpu.driver import BuildError, Driver, Entry
from trinn.backends.gpu.feeder import POLLS
from trinn.backends.gpu.forking import claim_drivers, refuse_if_forked
from trinn.backends.gpu.launches import ProgramSource
from trinn.backends.gpu.sources import read_source, render
from trinn.backends.interface import Config
from trinn.backends.linking import ADDRESS, DATA, WORD, Step
from trinn.backends.opencl.compiler import binary_of, binary_path, compile_text
from trinn.backends.opencl.devices import (
    configure,
    has_ptx,
    identity_of,
    limits_of,
    list_devices,
    translating_errors,
)
from trinn.backends.tensor import Buffer
from trinn.errors import DeviceError
from trinn.graph.pages import Pages
from trinn.graph.types import Array

KERNEL_SECONDS = 3e-6
"""About the least that a kernel takes in a graph."""

_NON_BLOCKING, _BLOCKING_SYNC, _DISABLE_TIMING, _MAX_THREADS_PER_BLOCK = 1, 1, 2, 0
_PARAMETERS_ARGUMENT = 9


def device_count() -> int:
    """Count the devices that CUDA shows to this process. This raises if it has no driver that works."""
    refuse_if_forked("CUDA")
    status = library.status_of("cuInit", 0)
    claim_drivers("CUDA")
    if status == library.NO_DEVICE:
        return 0
    check("start", status)
    return ask("count its devices", "cuDeviceGetCount")


class CudaDriver(Driver):
    """The device that CUDA numbers `ordinal`, which must be below `device_count()`.

    Its twin is the same model of card as OpenCL lists it, which tells its limits and compiles for it.
    """

    name = "cuda"

    def __init__(self, ordinal: int) -> None:
        self._device = ask("find the device", "cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        check("find the device", library.status_of("cuDeviceGetName", name, len(name), self._device))
        self.device_name = name.value.decode().strip()
        twins = [device for device in list_devices() if device.name.strip() == self.device_name]
        if not twins:
            raise DeviceError(
                f"NVIDIA's OpenCL compiles the kernels, and it does not list {self.device_name}; "
                "it comes with the driver, and /etc/OpenCL/vendors/nvidia.icd must hold the line "
                "libnvidia-opencl.so.1"
            )
        self._twin = twins[0]
        self.identity = identity_of(self._twin)
        limits = limits_of(self._twin)
        is_hopper = limits.has_ptx and self._is_hopper()
        has_fast_doubles = is_hopper and bool(hopper.FAST_DOUBLES.search(self.device_name))
        self.limits = replace(
            limits,
            buffer_bytes=self._twin.global_mem_size,
            is_hopper=is_hopper,
            has_fast_doubles=has_fast_doubles,
        )
        self._compiling: cl.Context | None = None
        self._lock = threading.Lock()

    def _is_hopper(self) -> bool:
        capability = self._twin.compute_capability_major_nv, self._twin.compute_capability_minor_nv
        version = ask("tell its version", "cuDriverGetVersion")
        return capability == hopper.CAPABILITY and version >= hopper.OLDEST_DRIVER

    def open(self, *, traced: bool) -> Config:
        claim_drivers("CUDA")
        self._context = Context(self._device, overlaps_kernels=self.limits.is_hopper)
        self._streams = [self._new_stream() for _ in Lane]
        self._side_stream, self._clock = self._new_stream(), self._new_stream()
        config = configure(self._twin, self.limits)
        return replace(config, device=f"{self.device_name} (CUDA)", overhead=KERNEL_SECONDS)

    def close(self) -> None:
        self._compiling = None

    def build(self, source: ProgramSource) -> Handle:
        """The driver turns the PTX into machine code, and keeps that in a cache of its own."""
        prelude = read_source("cuda") + (hopper.PRELUDE if self.limits.is_hopper else "")
        name, text = source.files[-1], prelude + render(source, ptx=has_ptx(self._twin))
        path = binary_path("cuda", self._twin, name, text)
        if (ptx := read_entry(path)) is None:
            progress.info("compiling cuda kernel %s", name)
            write_entry(path, ptx := self._compile(name, text))
        if b"%envreg" in ptx:
            raise BuildError(f"{name} reads a register that only OpenCL sets; see cuda.cl")
        if self.limits.is_hopper:
            ptx = hopper.adapt(ptx, source)
        return self._context.make(f"load {name}", "cuModuleLoadData", "cuModuleUnload", ptx)

    def _compile(self, name: str, text: str) -> bytes:
        with self._lock, translating_errors(f"open {self.device_name}"):
            # It takes time and device memory, so a process whose programs are all cached makes none.
            context = self._compiling = self._compiling or cl.Context([self._twin])
        return binary_of(compile_text(context, name, text))

    def entry(self, program: Handle, name: str) -> Entry:
        with self._context:
            function = ask(f"load {name}", "cuModuleGetFunction", program.value, name.encode())
            allowed = ask(f"load {name}", "cuFuncGetAttribute", _MAX_THREADS_PER_BLOCK, function)
        return Entry(program, function, allowed)

    def allocate(self, nbytes: int, contents: Array | None = None) -> Buffer:
        action, stream = f"allocate {nbytes} bytes", self._side_stream.value
        handle = self._context.make(action, "cuMemAlloc_v2", "cuMemFree_v2", max(nbytes, 1))
        if nbytes and contents is not None:
            self._context.call(
                action, "cuMemcpyHtoDAsync_v2", handle.value, contents.ctypes.data, nbytes, stream
            )
            self._context.call(action, "cuStreamSynchronize", stream)
        return Buffer(handle, nbytes, handle.value)

    def pin(self, nbytes: int) -> Array:
        handle = self._context.make(f"pin {nbytes} bytes", "cuMemHostAlloc", "cuMemFreeHost", nbytes, 0)
        memory: Any = (ctypes.c_uint8 * nbytes).from_address(handle.value)
        memory.handle = handle  # so it lasts as long as any view
        return np.frombuffer(memory, np.uint8)

    def pin_pages(self, pages: Pages) -> Handle | None:
        """Unlike memory from `pin`, these pages can still be read in a forked child."""
        address = np.frombuffer(pages, np.uint8).ctypes.data
        if self._context.status_of("cuMemHostRegister_v2", address, len(pages), 0):
            return None
        handle: Any = Handle(self._context, address, "cuMemHostUnregister")
        handle.pages = pages  # so they are unpinned before they are unmapped
        return cast("Handle", handle)

    def write_copy(self, template: CommandTemplate, direction: Direction, nbytes: int) -> None:
        first = template.enqueue(address_of(COPIES[direction][0]), 0, 0, nbytes, None)
        template.command_relocations += (first, ADDRESS, 1, 0), (first + 1, ADDRESS, 0, 0)

    def write_launch(
        self, template: CommandTemplate, kernel: int, groups: int, threads: int, parameters: Sequence[Extent]
    ) -> None:
        pointers = len(template.data)
        template.data.frombytes(bytes(WORD * len(parameters)))
        template.data_relocations += [
            (word, DATA, 0, start) for word, (start, _) in enumerate(parameters, pointers)
        ]
        first = template.enqueue(address_of("cuLaunchKernel"), kernel, groups, 1, 1, threads, 1, 1, 0, None)
        template.command_relocations.append((first + _PARAMETERS_ARGUMENT, DATA, 0, pointers * WORD))

    def record(self, steps: Sequence[Step], *, traced: bool) -> CudaTask:
        streams = [stream.value for stream in self._streams]
        return CudaTask(steps, self._context, streams, self._clock.value if traced else None)

    def mark(self, lane: Lane) -> Handle:
        action = "start an operation"
        flags = _DISABLE_TIMING if POLLS else _DISABLE_TIMING | _BLOCKING_SYNC  # or a watcher would spin
        event = self._context.make(action, "cuEventCreate", "cuEventDestroy_v2", flags)
        self._context.call(action, "cuEventRecord", event.value, self._streams[lane].value)
        return event

    def follow(self, lane: Lane, events: Sequence[Handle]) -> None:
        for event in events:
            self._context.call(
                "start an operation", "cuStreamWaitEvent", self._streams[lane].value, event.value, 0
            )

    def has_happened(self, event: Handle) -> bool:
        if (status := self._context.status_of("cuEventQuery", event.value)) == library.NOT_READY:
            return False
        check("finish an operation", status)
        return True

    def wait(self, event: Handle) -> None:
        self._context.status_of("cuEventSynchronize", event.value)

    def finish(self) -> None:
        for stream in self._streams:
            self._context.status_of("cuStreamSynchronize", stream.value)

    def _new_stream(self) -> Handle:
        """It does not wait for the default stream, which other libraries use."""
        action = f"open {self.device_name}"
        return self._context.make(action, "cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING)
