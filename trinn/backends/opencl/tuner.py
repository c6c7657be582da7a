"""Times every tiling of a model's products, on the tensors that a request has left on the device."""

from __future__ import annotations

import socket
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyopencl as cl

from trinn.backends.caching import cache_folder
from trinn.backends.interface import Kernel, Pattern
from trinn.backends.opencl.backend import OpenCLBackend, OpenCLKernel
from trinn.backends.opencl.calls import ABSENT, NO_CHECK, Site
from trinn.backends.opencl.launches import numbered_buffer
from trinn.backends.opencl.tiles import Problem, Tiling, choose_tiling, tilings
from trinn.backends.opencl.tunings import load_tunings, save_tunings, tunings_path
from trinn.backends.tensor import Buffer, Tensor, stand_ins
from trinn.errors import DeviceError
from trinn.graph.ir import Node

RUNS = 5
"""The median of so many runs counts, after one to warm up."""

LEAST_GAIN = 0.03
"""A smaller gain is noise, and not worth another program."""


class Trial(NamedTuple):
    """The seconds that a product's operation takes with each tiling."""

    problem: Problem
    default: Tiling
    seconds: dict[Tiling, float]

    @property
    def best(self) -> Tiling:
        fastest = min(self.seconds, key=self.seconds.__getitem__)
        return (
            fastest if self.seconds[fastest] < (1 - LEAST_GAIN) * self.seconds[self.default] else self.default
        )


class _WatchedKernel(OpenCLKernel):
    sites: dict[Problem, tuple[OpenCLKernel, Site]]

    def pattern(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> Pattern:
        site = self.site(inputs, outputs[0])
        list(self.plan(site))
        self.sites.update(dict.fromkeys(site.problems, (self, site)))
        return super().pattern(inputs, outputs, workspace)


class Tuner(OpenCLBackend):
    """A backend that notes its products. Once one request has run and ended, each can be given a `trial`."""

    def __init__(self, device: cl.Device, id: str = "opencl") -> None:
        super().__init__(device, id)
        self._sites: dict[Problem, tuple[OpenCLKernel, Site]] = {}

    @property
    def problems(self) -> list[Problem]:
        return list(self._sites)

    def open(self, doorbell: socket.socket) -> None:
        self.traced = True
        super().open(doorbell)

    def prepare(self, node: Node) -> Kernel:
        kernel = _WatchedKernel(node, self)
        kernel.sites = self._sites
        return kernel

    def trial(self, problem: Problem) -> Trial:
        default = choose_tiling(self.limits, problem)
        candidates = dict.fromkeys([default, *tilings(self.limits, problem, spares=True)])
        return Trial(problem, default, {each: self._time(problem, each) for each in candidates})

    def save(self, trials: Sequence[Trial]) -> Path:
        """Add the winners to the device's tunings, which backends read when they open."""
        path = tunings_path(self.device)
        if cache_folder("opencl") is None:
            raise DeviceError("there is no writable cache folder to keep tunings in; set TRINN_CACHE")
        save_tunings(path, load_tunings(path, self.limits) | {trial.problem: trial.best for trial in trials})
        return path

    def _time(self, problem: Problem, tiling: Tiling) -> float:
        kernel, original = self._sites[problem]
        tensors = [*original.inputs, original.output, Tensor(ABSENT.type, Buffer(None, 0))]
        # Planning says how large the workspace must be.
        *inputs, output, workspace = stand_ins(tensors, numbered_buffer)
        # Other tensors have since taken the inputs' place, so an overflow would mean nothing.
        site = Site(self.limits, inputs, output, workspace, {problem: tiling}, NO_CHECK)
        launches = self.launches(kernel.plan(site))
        buffer = tensors[-1].buffer = self.allocate(site.scratch_bytes)
        try:
            step = tuple(launch.command(tensors) for launch in launches)
            token = self.run_in_place(self.record([step] * (1 + RUNS)))
        finally:
            self.free(buffer)
        if token.error is not None:
            raise token.error
        runs = [[span for span in token.spans if span.step == run] for run in range(1, 1 + RUNS)]
        return statistics.median(spans[-1].end - spans[0].start for spans in runs)
