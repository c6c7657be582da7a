"""Check and time the opencl backend beside PyTorch with a CUDA graph, on a machine that needs no network.

ResNet-50 and a MiniLM-sized encoder are exported with random weights, and checked against ONNX Runtime on
the CPU. Each further MODEL is checked against the inputs and outputs in MODEL.npz, which --record writes
beforehand on a machine that has the model's own engine. Times run from a numpy array to a numpy array.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import trio

import trinn
from benchmarks import engines, figures, timing
from benchmarks.figures import markdown, milliseconds, times
from benchmarks.sources import Arrays

_OUTPUT = "output"


@dataclass(frozen=True)
class Case:
    title: str
    feeds: Arrays
    expected: Arrays


@dataclass(frozen=True)
class Subject:
    path: Path
    cases: Sequence[Case]
    network: Any = None
    """The same model in PyTorch, where there is a CUDA device to run it."""


@dataclass(frozen=True)
class Row:
    title: str
    error: float
    latency: float
    torch_latency: float | None

    def cells(self) -> list[str]:
        verdict = "right" if self.error <= figures.TOLERANCE else "WRONG"
        ratio = self.latency / self.torch_latency if self.torch_latency else None
        durations = map(milliseconds, (self.latency, self.torch_latency))
        return [self.title, f"{self.error:.1e} ({verdict})", *durations, times(ratio)]


def exported(folder: Path, *, small: bool) -> Iterator[Subject]:
    import torch

    from benchmarks import networks

    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    side, tokens, batches = (32, 16, (1, 2)) if small else (224, 128, (1, 32))

    def pictures(batch: int) -> Arrays:
        return {"pixel_values": rng.uniform(-1, 1, (batch, 3, side, side)).astype(np.float32)}

    def sentences(batch: int) -> Arrays:
        lengths = rng.integers(tokens // 2, tokens + 1, (batch, 1))
        return {
            "input_ids": rng.integers(networks.Encoder.VOCABULARY, size=(batch, tokens)),
            "attention_mask": (np.arange(tokens) < lengths).astype(np.int64),
        }

    if small:
        resnet, encoder = (
            networks.resnet((1, 2), width=8),
            networks.Encoder(tokens, depth=1, width=32, heads=2),
        )
    else:
        resnet, encoder = networks.resnet(), networks.Encoder(tokens)
    for name, network, make in (("resnet", resnet, pictures), ("encoder", encoder, sentences)):
        path = folder / f"{name}.onnx"
        networks.export(network, make(2), _OUTPUT, path)
        requests = {f"{name}, batch {batch}": make(batch) for batch in batches}
        cases = [Case(title, feeds, engines.expected(path, feeds)) for title, feeds in requests.items()]
        yield Subject(path, cases, network if torch.cuda.is_available() else None)


def record(path: Path) -> None:
    """The file's name says which model of the corpus it is, and so which inputs suit it."""
    from benchmarks import corpus

    feeds = corpus.feeds(corpus.model_name(path.stem))
    groups = {"input": feeds, "output": engines.expected(path, feeds)}
    arrays: dict[str, Any] = {
        f"{group}:{name}": groups[group][name] for group in groups for name in groups[group]
    }
    np.savez(_recording(path), **arrays)
    print(_recording(path))


def recorded(path: Path) -> Subject:
    groups: dict[str, Arrays] = {"input": {}, "output": {}}
    with np.load(_recording(path)) as archive:
        for key, array in archive.items():
            group, _, name = key.partition(":")
            groups[group][name] = array
    return Subject(path, [Case(path.stem, groups["input"], groups["output"])])


def _recording(path: Path) -> Path:
    return path.with_name(f"{path.name}.npz")


async def examine(subject: Subject) -> list[Row]:
    async with trinn.open_runtime(backends=["opencl", "cpu", "reference"]) as runtime:
        model = await runtime.load(subject.path)
        _print_placement(subject.path.stem, runtime, model)
        return [await _measure(model, case, subject.network) for case in subject.cases]


def _print_placement(name: str, runtime: trinn.Runtime, model: trinn.Model) -> None:
    placed = [
        (actor.backend, operation) for actor in model.explain().actors for operation in actor.operations
    ]
    elsewhere = Counter(
        f"{operation.op} on {backend}: {operation.reason}"
        for backend, operation in placed
        if backend != "opencl"
    )
    device = runtime.statistics().backends["opencl"].device
    print(f"{name}: {len(placed) - elsewhere.total()} of {len(placed)} operations on {device}", flush=True)
    for description, count in elsewhere.most_common():
        print(f"  {count} x {description}")


async def _measure(model: trinn.Model, case: Case, network: Any) -> Row:
    error = figures.worst_error(await model.run(case.feeds), case.expected)
    jobs: dict[str, timing.Job] = {"trinn": partial(model.run, case.feeds)}
    if network is not None:
        try:
            jobs["torch"] = await _torch_job(network, case)
        except RuntimeError as failure:
            print(f"  {case.title}: PyTorch failed, and is left out: {failure}")
    latencies = await timing.latencies_in_turn(jobs, rounds=3)
    return Row(case.title, error, latencies["trinn"], latencies.get("torch"))


async def _torch_job(network: Any, case: Case) -> timing.Job:
    from benchmarks.networks import CudaGraph

    job = partial(CudaGraph(network, case.feeds).run, case.feeds)
    error = figures.worst_error({_OUTPUT: await job()}, case.expected)
    print(f"  {case.title}: PyTorch's own relative error is {error:.1e}")
    return job


def compare(subjects: Sequence[Subject]) -> bool:
    """Whether every model ran and was right. One that fails does not cost the others their figures."""
    rows, all_ran = [], True
    for subject in subjects:
        try:
            rows += trio.run(examine, subject)
        except trinn.Error as error:
            print(f"{subject.path.stem} failed: {type(error).__name__}: {error}")
            all_ran = False
    header = ["Model", "Relative error", "trinn, ms", "PyTorch, ms", "trinn / PyTorch"]
    print("", markdown(header, [row.cells() for row in rows]), sep="\n")
    return all_ran and all(row.error <= figures.TOLERANCE for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL")
    parser.add_argument("--record", action="store_true", help="only write MODEL.npz beside each MODEL")
    parser.add_argument("--small", action="store_true", help="shrink the networks, for OpenCL on a CPU")
    options = parser.parse_args()
    if options.record:
        for path in options.models:
            record(path)
        return 0
    further = [recorded(path) for path in options.models]
    with tempfile.TemporaryDirectory() as folder:
        return 0 if compare([*exported(Path(folder), small=options.small), *further]) else 1


if __name__ == "__main__":
    sys.exit(main())
