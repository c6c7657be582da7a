"""Check and time the GPU backends beside PyTorch with a CUDA graph, on a machine that needs no network.

Nine networks are exported with random weights, and checked against ONNX Runtime on the CPU. Each further
MODEL is checked against the inputs and outputs in MODEL.npz, which --record writes beforehand on a machine
that has the model's own engine. Times run from a numpy array to a numpy array; a wrong answer is not timed.
"""

import argparse
import itertools
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import trio

import trinn
from benchmarks import figures, subjects, timing
from benchmarks.figures import markdown, milliseconds, times
from benchmarks.sources import Arrays
from benchmarks.subjects import Case, Subject
from trinn.compiler.placement import Precision

TOLERANCES: Mapping[Precision, float] = {"float32": figures.TOLERANCE, "float16": 2e-2}
CHECKED_RUNS = 3
"""A first run is launched kernel by kernel, and later ones as a graph."""

TRACED_RUNS = 10
SETTLING_ITEMS = 12
NEW_SHAPES = 7

Engine = Callable[[], Awaitable[Mapping[str, Any]]]


@dataclass
class Row:
    """`errors` and `latencies` are by engine, and `kernels` are the device's seconds in each kind of op."""

    title: str
    precision: Precision
    errors: dict[str, float] = field(default_factory=dict)
    latencies: Mapping[str, float] = field(default_factory=dict)
    kernels: Mapping[str, float] = field(default_factory=dict)
    streamed: float | None = None

    def is_right(self, engine: str) -> bool:
        return self.errors[engine] <= TOLERANCES[self.precision]

    def ratio(self, own: str, peer: str) -> float | None:
        return self.latencies[own] / self.latencies[peer] if {own, peer} <= self.latencies.keys() else None

    def cell(self, engine: str) -> str:
        if engine in self.errors and not self.is_right(engine):
            return f"WRONG by {self.errors[engine]:.1e}"
        return milliseconds(self.latencies.get(engine))


async def load(runtime: trinn.Runtime, backend: str, subject: Subject, precision: Precision) -> trinn.Model:
    backends = [backend, "cpu", "reference"]
    return await runtime.load(subject.path, backends=backends, precision=precision, variables="reset")


def warm_caches(backend: str, subject: Subject, precision: Precision) -> None:
    async def run_each_case() -> None:
        async with trinn.open_runtime(backends=[backend, "cpu"], threads=1) as runtime:
            model = await load(runtime, backend, subject, precision)
            for case in subject.cases:
                await model.run(case.feeds)

    with suppress(trinn.Error):  # `examine` meets it again
        trio.run(run_each_case)


def warm_compiler(subject: Subject, case: int) -> None:
    """Fill `torch.compile`'s cache, so that the networks compile side by side."""
    _peers(subject, subject.cases[case], "float16", compiled=True)


async def examine(subject: Subject, precision: Precision, options: argparse.Namespace) -> list[Row]:
    """The first backend is the one that is streamed and profiled."""
    rows, first = [Row(case.title, precision) for case in subject.cases], options.backends[0]
    name, models = f"{subject.path.stem}, {precision}", {}
    async with trinn.open_runtime(backends=[*options.backends, "cpu"]) as runtime:
        for backend in options.backends:
            started = time.perf_counter()
            model = models[backend] = await load(runtime, backend, subject, precision)
            await model.run(subject.cases[0].feeds)
            print(f"{name}: loaded on {backend} and run once in {time.perf_counter() - started:.2f} s")
        _print_placement(name, first, runtime, models[first])
        for row, case in zip(rows, subject.cases, strict=True):
            engines: dict[str, Engine] = {
                key: partial(model.run, case.feeds) for key, model in models.items()
            }
            engines |= _peers(subject, case, precision, options.compile)
            for key, engine in engines.items():
                answers = [await engine() for _ in range(CHECKED_RUNS)]
                row.errors[key] = max(figures.worst_error(answer, case.expected) for answer in answers)
            right = {key: engine for key, engine in engines.items() if row.is_right(key)}
            row.latencies = await timing.latencies_in_turn(right, rounds=3, turn=options.turn)
            if first in right:
                count = max(int(2 * options.turn / row.latencies[first]), 4)
                row.streamed = await _streamed(models[first], case, count)
            cells = [f"{key} {row.cell(key)} ms (error {row.errors[key]:.1e})" for key in engines]
            print(f"  {case.title}: {', '.join(cells)}", flush=True)
        for backend, model in models.items():
            await _print_binding(f"{name} on {backend}", model, subject.cases[-1])
    if options.profile:
        await _profile(first, subject, rows)
    return rows


async def _profile(backend: str, subject: Subject, rows: Sequence[Row]) -> None:
    """Time each kind of op by the device's own clock. Tracing needs a runtime of its own."""
    events: list[Any] = []
    async with trinn.open_runtime(backends=[backend, "cpu"], trace=events.append) as runtime:
        model = await load(runtime, backend, subject, rows[0].precision)
        for row, case in zip(rows, subject.cases, strict=True):
            for _ in ("warm up", "measure"):
                events.clear()
                for _ in range(TRACED_RUNS):
                    await model.run(case.feeds)
            row.kernels = seconds = defaultdict[str, float](float)
            for event in events:
                if event.get("cat") == "kernel":
                    seconds[re.split("[+(]", event["name"])[0]] += event["dur"] * 1e-6 / TRACED_RUNS


async def _streamed(model: trinn.Model, case: Case, count: int) -> float:
    """The seconds from one result to the next, once every arena is bound and the pipeline is full."""
    async with model.stream([case.feeds] * (SETTLING_ITEMS + count + 1)) as results:
        arrivals = [time.perf_counter() async for _ in results]
    return (arrivals[-1] - arrivals[SETTLING_ITEMS]) / count


async def _print_binding(name: str, model: trinn.Model, case: Case) -> None:
    """How much longer the first request of a shape takes than a settled one, for some smaller batches."""
    batch = min(map(len, case.feeds.values()))
    extras = []
    for size in range(max(batch - NEW_SHAPES, 2), batch):
        job = partial(model.run, {key: array[:size] for key, array in case.feeds.items()})
        first, *later = [await timing.elapsed(job) for _ in range(4)]
        extras.append(first - min(later))
    if extras:
        print(f"{name}: a new batch size takes {milliseconds(statistics.median(extras))} ms more")


def _print_placement(name: str, backend: str, runtime: trinn.Runtime, model: trinn.Model) -> None:
    actors = model.explain().actors
    placed = [(actor.backend, operation) for actor in actors for operation in actor.operations]
    elsewhere = Counter(
        f"{operation.op} on {other}: {operation.reason}" for other, operation in placed if other != backend
    )
    share, device = len(placed) - elsewhere.total(), runtime.statistics().backends[backend].device
    print(f"{name}: {share} of {len(placed)} operations on {device}, in {len(actors)} actor(s)")
    for description, count in elsewhere.most_common():
        print(f"  {count} x {description}")


def _peers(subject: Subject, case: Case, precision: Precision, compiled: bool) -> dict[str, Engine]:
    if subject.network is None:
        return {}
    import torch

    from benchmarks.networks import CudaGraph

    async def run(peer: CudaGraph) -> Arrays:
        return {subjects.OUTPUT: await peer.run(case.feeds)}

    engines: dict[str, Engine] = {}
    for name in (
        ["torch", "compiled"][: 1 + (compiled and precision == "float16")]
        if torch.cuda.is_available()
        else []
    ):
        network = torch.load(subject.network, weights_only=False, mmap=True)
        try:
            peer = CudaGraph(network, case.feeds, half=precision == "float16", compiled=name == "compiled")
        except RuntimeError as failure:
            print(f"  {case.title}: {name} failed, and is left out: {failure}")
        else:
            engines[name] = partial(run, peer)
    return engines


def compare(chosen: Sequence[Subject], options: argparse.Namespace) -> bool:
    """Whether every model ran and was right. One that fails does not cost the others their figures."""
    rows, all_ran = [], True
    for precision, subject in itertools.product(TOLERANCES, chosen):
        try:
            rows += trio.run(examine, subject, precision, options)
        except trinn.Error as error:
            print(f"{subject.path.stem} failed in {precision}: {type(error).__name__}: {error}")
            all_ran = False
    if options.profile:
        print("", "Milliseconds in each kind of operation", _kernel_table(rows), sep="\n")
    peers = ["torch", "compiled"][: 1 + options.compile]
    print("", "Milliseconds from numpy to numpy", _latency_table(rows, options.backends, peers), "", sep="\n")
    for precision, backend, peer in itertools.product(TOLERANCES, options.backends, peers):
        _print_means([row for row in rows if row.precision == precision], backend, peer)
    return all_ran and all(row.is_right(backend) for row in rows for backend in options.backends)


def _latency_table(rows: Sequence[Row], backends: Sequence[str], peers: Sequence[str]) -> str:
    first, engines = backends[0], [*backends, *peers]
    cells = [
        [
            *(row.title, row.precision, f"{row.errors[first]:.1e}", *map(row.cell, engines)),
            *(times(row.ratio(first, "torch")), milliseconds(row.streamed)),
        ]
        for row in rows
    ]
    return markdown(["Model", "Precision", "Error", *engines, f"{first} / torch", "Streamed"], cells)


def _kernel_table(rows: Sequence[Row]) -> str:
    kinds = sorted({kind for row in rows for kind in row.kernels})
    cells = [
        [row.title, row.precision, *(milliseconds(row.kernels.get(kind)) for kind in kinds)] for row in rows
    ]
    return markdown(["Model", "Precision", *kinds], cells)


def _print_means(rows: Sequence[Row], backend: str, peer: str) -> None:
    unfitted = [row for row in rows if not row.title.startswith(subjects.FITTED)]
    for kind, group in ("all", rows), ("the unfitted", unfitted):
        if ratios := [ratio for row in group if (ratio := row.ratio(backend, peer))]:
            mean, worst = times(statistics.geometric_mean(ratios)), times(max(ratios))
            print(
                f"{group[0].precision}, {backend} / {peer}, {kind} {len(ratios)} cases: "
                f"geometric mean {mean}, worst {worst}"
            )


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", type=Path, metavar="MODEL")
    add("--backends", nargs="+", default=["cuda", "opencl"], metavar="ID", help="default: cuda opencl")
    add("--networks", nargs="*", default=subjects.NETWORKS, choices=subjects.NETWORKS, help="default: all")
    add("--turn", type=float, default=timing.TURN, metavar="SECONDS", help="how long one measurement lasts")
    add("--record", action="store_true", help="only write MODEL.npz beside each MODEL")
    add("--small", action="store_true", help="shrink the networks, for OpenCL on a CPU")
    add("--profile", action="store_true", help="also time each kind of operation on the device")
    add("--compile", action="store_true", help="also time torch.compile in float16, which takes minutes")
    options = parser.parse_args()
    if options.record:
        for path in options.models:
            subjects.record(path)
        return 0
    chosen = [subjects.recorded(path) for path in options.models]
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            export = partial(subjects.exported, folder=Path(folder), small=options.small)
            chosen[:0] = pool.map(export, options.networks)
            warmings = itertools.product(options.backends, chosen, TOLERANCES)
            cases = itertools.product(chosen[: len(options.networks) * options.compile], (0, 1))
            futures = [pool.submit(warm_compiler, *each) for each in cases]
            for warming in futures + [pool.submit(warm_caches, *each) for each in warmings]:
                warming.result()
        return 0 if compare(chosen, options) else 1


if __name__ == "__main__":
    sys.exit(main())
