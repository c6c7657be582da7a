"""Measured placement beside each single backend, for ResNet-50 and for a model so small that the CPU wins.

ResNet-50 is exported here with random weights, so no network is needed.
"""

import argparse
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import trio

import trinn
from benchmarks import timing
from benchmarks.batching import export
from benchmarks.figures import markdown, milliseconds, times
from trinn import graph

BACKENDS = ["opencl", "cpu"]


def perceptron() -> graph.Graph:
    weights = np.random.default_rng(0).normal(0, 0.1, (3, 64, 64))
    x = y = graph.placeholder("x", np.float32, [1, 64])
    for layer in weights:
        y = graph.relu(graph.matmul(y, layer))
    return graph.Graph([x], {"y": graph.softmax(y)})


async def compare(runtime: trinn.Runtime, source: Path | graph.Graph, x: np.ndarray) -> list[str]:
    models = {backend: await runtime.load(source, backends=[backend]) for backend in BACKENDS}
    models["measured"] = await runtime.load(source, placement="measured")
    seconds = await timing.latencies_in_turn({key: partial(model.run, x) for key, model in models.items()}, 3)
    counts = Counter(actor.backend for actor in models["measured"].explain().actors for _ in actor.operations)
    return [
        *map(milliseconds, seconds.values()),
        times(seconds["measured"] / min(seconds[backend] for backend in BACKENDS)),
        ", ".join(f"{count} on {backend}" for backend, count in counts.items()),
    ]


async def main(small: bool) -> None:
    image = np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        export(path := Path(folder, "resnet.onnx"), image, small=small)
        async with trinn.open_runtime(backends=BACKENDS) as runtime:
            print(*(runtime.statistics().backends[backend].device for backend in BACKENDS), sep="; ")
            rows = [
                ["ResNet", *await compare(runtime, path, image)],
                ["Perceptron", *await compare(runtime, perceptron(), np.ones((1, 64), np.float32))],
            ]
    print(markdown(["Model", *(f"{name}, ms" for name in [*BACKENDS, "measured"]), "Ratio", "Placed"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.placement", description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny ResNet, to try it out on PoCL")
    trio.run(main, parser.parse_args().small)
