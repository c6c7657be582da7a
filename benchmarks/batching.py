"""Throughput of ResNet-50 for concurrent single-image callers, with and without batching.

The model is exported here with random weights, so no network is needed. Each caller sends its next image as
soon as it has its answer. The settings take turns, and each figure is the median of its rounds.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import trio

import trinn
from benchmarks import figures
from benchmarks.figures import markdown, milliseconds, times

_INPUT, _OUTPUT = "pixel_values", "logits"


def export(path: Path, image: np.ndarray, *, small: bool) -> None:
    import torch

    from benchmarks import networks

    torch.manual_seed(0)
    network = networks.resnet((1, 2), width=8) if small else networks.resnet()
    networks.export(network, {_INPUT: image}, _OUTPUT, path)


async def under_load(model: trinn.Model, images: np.ndarray, seconds: float) -> tuple[float, float]:
    """Images a second, up to the last caller's last answer, and the median latency."""
    latencies: list[float] = []
    started = time.perf_counter()

    async def caller(image: np.ndarray) -> None:
        while (asked := time.perf_counter()) < started + seconds:
            await model.run(image)
            latencies.append(time.perf_counter() - asked)

    async with trio.open_nursery() as nursery:
        for image in images:
            nursery.start_soon(caller, image)
    return len(latencies) / (time.perf_counter() - started), statistics.median(latencies)


async def compare(path: Path, images: np.ndarray, options: argparse.Namespace) -> bool:
    """Print the table, and say whether every batched answer agreed with the unbatched one."""
    async with trinn.open_runtime(backends=[options.backend]) as runtime:
        print(f"{runtime.statistics().backends[options.backend].device}, {len(images)} callers\n")
        models = {"none": await runtime.load(path, fallback=False)}
        for size in options.sizes:
            batch = trinn.Batch(max_size=size, max_wait=options.max_wait)
            models[f"max_size={size}"] = await runtime.load(path, fallback=False, batch=batch)
        answers = {title: await model.run_all(images) for title, model in models.items()}
        # The first round binds the batch sizes that occur, and compiles their kernels.
        _, *rounds = [
            {title: await under_load(model, images, options.seconds) for title, model in models.items()}
            for _ in range(1 + options.rounds)
        ]
    errors = {title: max(map(figures.worst_error, answers[title], answers["none"])) for title in models}
    medians = {title: np.median([each[title] for each in rounds], axis=0) for title in models}
    rows = [
        [
            title,
            f"{rate:.1f}",
            times(rate / medians["none"][0]),
            milliseconds(latency),
            f"{errors[title]:.1e}",
        ]
        for title, (rate, latency) in medians.items()
    ]
    print(markdown(["Batching", "Images/s", "Gain", "Median latency (ms)", "Error against none"], rows))
    return all(error <= figures.TOLERANCE for error in errors.values())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.batching", description=__doc__)
    parser.add_argument("--backend", default="opencl", help="default: opencl")
    parser.add_argument("--callers", type=int, default=32)
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 16, 32], help="values of max_size")
    parser.add_argument("--max-wait", type=float, default=0.002, metavar="SECONDS")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each setting in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="a tiny network, to check the benchmark itself")
    options = parser.parse_args()
    side = 32 if options.small else 224
    images = np.random.default_rng(0).uniform(-1, 1, (options.callers, 1, 3, side, side)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        export(path := Path(folder, "resnet50.onnx"), images[0], small=options.small)
        if not trio.run(compare, path, images, options):
            sys.exit("a batched answer is wrong")


if __name__ == "__main__":
    main()
