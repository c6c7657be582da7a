"""Time a new process to its first answer, and take its peak memory, beside ONNX Runtime. For Linux.

Python's bytecode is cached for both engines, as it is after `pip install`. Each figure is the median of its
rounds, but for those of a first load, which are measured once: with empty caches, and with only the kernels.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import corpus, figures
from benchmarks.figures import Rounds, markdown, times
from benchmarks.first_answer import ENGINES
from trinn.backends.caching import MODELS


class Start(NamedTuple):
    seconds: float
    peak_bytes: int
    idle_bytes: int = 0
    loaded_bytes: int = 0
    constant_bytes: int = 0


_IMPORTS = "import onnxruntime, trinn.graph.onnx, trinn.backends.cpu.compilation, trinn.backends.opencl"


def _environment(folder: Path) -> dict[str, str]:
    return os.environ | {
        "TRINN_CACHE": str(folder / "cache"),
        "TRINN_CACHE_MODELS": "",
        "PYTHONPYCACHEPREFIX": str(folder.parent / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
    }


def start(engine: str, model: Path, folder: Path) -> Start:
    """`folder` holds the inputs and trinn's cache."""
    command = [sys.executable, "-m", "benchmarks.first_answer", engine, str(model), str(folder / "feeds.npz")]
    started = time.perf_counter()
    with subprocess.Popen(command, env=_environment(folder), stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        line, seconds = process.stdout.readline(), time.perf_counter() - started
    if process.returncode:
        sys.exit(f"{engine} ended with status {process.returncode}")
    return Start(seconds, *map(int, line.split()))


def _row(title: str, starts: dict[str, list[Start]], figure: Callable[[Start], float]) -> list[str]:
    rounds: Rounds = {engine: list(map(figure, each)) for engine, each in starts.items()}
    return [
        title,
        *(f"{value:.2f}" for value in figures.medians(rounds).values()),
        times(figures.ratio(rounds)),
    ]


def measure(name: str, models: Path, folder: Path, count: int) -> list[list[str]]:
    model = corpus.get(name, models)
    feeds: dict[str, Any] = corpus.feeds(name)
    folder.mkdir()
    np.savez(folder / "feeds.npz", **feeds)
    subprocess.run([sys.executable, "-c", _IMPORTS], env=_environment(folder), check=True)
    cold = start("trinn", model, folder)
    shutil.rmtree(folder / "cache" / MODELS, ignore_errors=True)
    first = start("trinn", model, folder)
    rounds = [{engine: start(engine, model, folder) for engine in ENGINES} for _ in range(count)]
    warm = {engine: [each[engine] for each in rounds] for engine in ENGINES}
    loading, answering = (
        times((peak - first.idle_bytes) / first.constant_bytes)
        for peak in (first.loaded_bytes, first.peak_bytes)
    )
    return [
        _row("First answer, s", warm, lambda each: each.seconds),
        _row("Peak memory, MB", warm, lambda each: each.peak_bytes / 1e6),
        ["First answer with only the kernels cached, s", f"{first.seconds:.2f}", "-", "-"],
        ["First answer with empty caches, s", f"{cold.seconds:.2f}", "-", "-"],
        ["A first load's peak above an idle runtime's, over the packed constants", loading, "-", "-"],
        ["The same, to the end of its first answer", answering, "-", "-"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    parser.add_argument("names", nargs="*", type=corpus.model_name, help="default: resnet50 minilm_l6")
    corpus.add_folder_option(parser)
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="default: 5")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in dict.fromkeys(options.names or ["resnet50", "minilm_l6"]):
            rows = measure(name, options.models, Path(folder, name), options.rounds)
            print(markdown([name, *ENGINES, "trinn / onnxruntime"], rows), end="\n\n")


if __name__ == "__main__":
    main()
