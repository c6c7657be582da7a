"""Time a new process to its first answer, and take its peak memory, beside ONNX Runtime. For Linux.

Python's bytecode is cached for both engines, as it is after `pip install`. Each figure is the median of its
rounds, but for the one with empty kernel caches, which is measured once.
"""

import argparse
import os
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


class Start(NamedTuple):
    seconds: float
    peak_bytes: int


def start(engine: str, model: Path, folder: Path) -> Start:
    """`folder` holds the inputs and all the caches."""
    environment = os.environ | {
        "TRINN_CACHE": str(folder / "kernels"),
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
    }
    command = [sys.executable, "-m", "benchmarks.first_answer", engine, str(model), str(folder / "feeds.npz")]
    started = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        line, seconds = process.stdout.readline(), time.perf_counter() - started
    if process.returncode:
        sys.exit(f"{engine} ended with status {process.returncode}")
    return Start(seconds, int(line))


def _row(title: str, starts: dict[str, list[Start]], figure: Callable[[Start], float]) -> list[str]:
    rounds: Rounds = {engine: list(map(figure, each)) for engine, each in starts.items()}
    return [
        title,
        *(f"{value:.2f}" for value in figures.medians(rounds).values()),
        times(figures.ratio(rounds)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    parser.add_argument("name", nargs="?", default="resnet50", type=corpus.model_name, help="an ONNX model")
    corpus.add_folder_option(parser)
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="default: 5")
    options = parser.parse_args()
    model = corpus.get(options.name, options.models)
    feeds: dict[str, Any] = corpus.feeds(options.name)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(folder / "feeds.npz", **feeds)
        cold = {engine: start(engine, model, folder) for engine in ENGINES}
        rounds = [{engine: start(engine, model, folder) for engine in ENGINES} for _ in range(options.rounds)]
    warm = {engine: [each[engine] for each in rounds] for engine in ENGINES}
    rows = [
        _row("First answer, s", warm, lambda each: each.seconds),
        _row("Peak memory, MB", warm, lambda each: each.peak_bytes / 1e6),
        ["First answer with empty caches, s", f"{cold['trinn'].seconds:.2f}", "-", "-"],
    ]
    print(markdown([options.name, *ENGINES, "trinn / onnxruntime"], rows))


if __name__ == "__main__":
    main()
