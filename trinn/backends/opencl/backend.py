"""The OpenCL backend's side of the interface."""

from __future__ import annotations

import socket
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import pyopencl as cl

from trinn.backends.interface import Backend, Kernel, Token
from trinn.backends.opencl.calls import ABSENT, Call, Site
from trinn.backends.opencl.commands import Copy, Launch, Step, Transfer
from trinn.backends.opencl.devices import Limits, configure, translating_errors
from trinn.backends.opencl.feeder import Feeder, Job
from trinn.backends.opencl.planning import objection, planner_for
from trinn.backends.opencl.programs import Programs
from trinn.backends.opencl.tiles import Problem, Tiling
from trinn.backends.opencl.tunings import load_tunings, tunings_path
from trinn.backends.tensor import ALIGNMENT, Buffer, Tensor, aligned_buffer
from trinn.graph.ir import Node
from trinn.graph.ops import Attention, Types
from trinn.graph.types import Array

MOST_PINNED = 1 << 30
"""The system cannot page pinned memory out, so a larger arena is left in ordinary memory."""


class OpenCLKernel(Kernel):
    def __init__(
        self, node: Node, limits: Limits, programs: Programs, tunings: Mapping[Problem, Tiling]
    ) -> None:
        planner = planner_for(node)
        self.packed = planner.packed
        self.reads_gaps, self.writes_gaps = planner.reads_gaps, planner.writes_gaps
        self.gapped_inputs = 3 if isinstance(node.op, Attention) else 1
        self.plan = planner.plan
        self._limits = limits
        self._programs = programs
        self._tunings = tunings

    def rehearse(self, inputs: Types, outputs: Types) -> tuple[list[Call], int]:
        """The calls and the bytes of workspace that tensors of these types would need."""
        site = Site(
            self._limits, [Tensor(tensor) for tensor in inputs], Tensor(outputs[0]), ABSENT, self._tunings
        )
        calls = list(self.plan(site)) if site.output.size else []
        return calls, site.scratch_bytes

    def workspace(self, inputs: Types, outputs: Types) -> int:
        return self.rehearse(inputs, outputs)[1]

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> Step:
        calls = self.plan(Site(self._limits, inputs, outputs[0], workspace, self._tunings))
        with translating_errors("set up a kernel"):
            return tuple(Launch(self._programs, call) for call in calls)


class OpenCLBackend(Backend):
    """One device. `limits` replaces what the device says of itself, to stand in for another.

    A process that has opened one must not fork and use OpenCL in the child: drivers hang.
    """

    def __init__(self, device: cl.Device, id: str = "opencl", *, limits: Limits | None = None) -> None:
        self.id = id
        self.device = device
        self._limits = limits or Limits.of(device)

    def open(self, doorbell: socket.socket) -> None:
        with translating_errors(f"open {self.device.name}"):
            self.config = configure(self.device)
            self._context = cl.Context([self.device])
            self._side_queue = cl.CommandQueue(self._context)
            # PoCL caches well by itself, and asking it for a binary compiles again with the GIL held.
            is_pocl = "Portable Computing Language" in self.device.platform.name
            self._programs = Programs(self._context, keep_binaries=not is_pocl)
            self._tunings = load_tunings(tunings_path(self.device), self._limits)
            self._feeder = Feeder(f"trinn-{self.id}", self._side_queue, doorbell, self.traced)

    def close(self) -> None:
        self._feeder.close()

    def supports(self, node: Node) -> bool | str:
        return objection(node, self._limits) or True

    def prepare(self, node: Node) -> Kernel:
        """Where sizes are still unknown, they decide the programs, and `bind` builds them."""
        kernel = OpenCLKernel(node, self._limits, self._programs, self._tunings)
        inputs, outputs = node.input_types, [value.type for value in node.outputs]
        is_static = all(tensor.is_static for tensor in inputs + outputs)
        if is_static and all(value.is_constant for value in node.parameters):
            with translating_errors("build a program"):
                for call in kernel.rehearse(inputs, outputs)[0]:
                    self._programs.get(call.source)
        return kernel

    def allocate(self, nbytes: int) -> Buffer:
        # Drivers find the memory only at the first use, so a write makes a shortage show here.
        return self._create(nbytes, np.zeros(1, np.uint8))

    def allocate_staging(self, nbytes: int) -> Buffer | None:
        """Pinned memory, which is what drivers map such a buffer to. It is unmapped with its last view."""
        if nbytes > MOST_PINNED:
            return None
        size, access = nbytes + 2 * ALIGNMENT, cast("cl.map_flags", cl.map_flags.READ | cl.map_flags.WRITE)
        try:
            pinned = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
            raw, _ = cl.enqueue_map_buffer(self._side_queue, pinned, access, 0, (size,), np.dtype(np.uint8))
        except cl.Error:
            return None
        return aligned_buffer(raw)

    def store(self, array: Array) -> Buffer:
        return self._create(array.nbytes, np.ascontiguousarray(array))

    def _create(self, nbytes: int, start: Array) -> Buffer:
        if nbytes > (most := self.device.max_mem_alloc_size):
            raise MemoryError(f"{self.config.device} allocates at most {most} bytes at once, not {nbytes}")
        with translating_errors(f"allocate {nbytes} bytes"):
            handle = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(nbytes, 1))
            if nbytes:
                cl.enqueue_copy(self._side_queue, handle, start)
        return Buffer(handle, nbytes)

    def free(self, buffer: Buffer) -> None:
        handle, buffer.handle = buffer.handle, None
        if handle is not None:
            handle.release()

    def upload(self, source: Tensor, target: Tensor) -> Step:
        return (Transfer(host=source, device=target, is_upload=True),) if source.size else ()

    def download(self, source: Tensor, target: Tensor) -> Step:
        return (Transfer(host=target, device=source, is_upload=False),) if source.size else ()

    def copy(self, source: Tensor, target: Tensor) -> Step:
        return (Copy(source, target),) if source.size else ()

    def launch(self, task: Sequence[Step], after: Sequence[Token], *, report: bool) -> Token:
        job = Job(steps=task, after=cast("Sequence[Job]", after), report=report)
        self._feeder.submit(job)
        return job

    def cancel(self, token: Token) -> None:
        assert isinstance(token, Job)
        token.cancelled = True

    def collect(self) -> list[Token]:
        return self._feeder.collect()
