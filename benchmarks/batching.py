"""Throughput for concurrent callers, with and without batching: ResNet-50, or an encoder on mixed sentences.

The model is exported here with random weights, so no network is needed. Each caller sends its next request as
soon as it has its answer. The settings take turns, and each figure is the median of its rounds.
"""

import argparse
import itertools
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

Request = dict[str, np.ndarray]

_PAD = {"input_ids": 0, "attention_mask": 0}
_LONGEST = 128


def images(path: Path, options: argparse.Namespace) -> list[Request]:
    """Export ResNet-50, and give an image for each caller."""
    from benchmarks import architectures, networks

    shape = (options.callers, 1, 3, *[32 if options.small else 224] * 2)
    pixels = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    network = architectures.resnet((1, 2), width=8) if options.small else architectures.resnet()
    networks.export(network, {"pixel_values": pixels[0]}, "logits", path)
    return [{"pixel_values": image} for image in pixels]


def sentences(path: Path, options: argparse.Namespace) -> list[Request]:
    """Export an encoder of MiniLM's sizes, and give sentences of 4 to 128 tokens, half of them under 20."""
    from benchmarks import architectures, networks

    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(20), 0.6, 8 * max(options.callers, 32)).clip(4, _LONGEST).astype(int)
    ids = [random.integers(1, architectures.Encoder.VOCABULARY, (1, length)) for length in lengths]
    requests = [{"input_ids": each, "attention_mask": np.ones_like(each)} for each in ids]
    network = architectures.Encoder(_LONGEST, 1, 24, 2) if options.small else architectures.Encoder(_LONGEST)
    networks.export(network, requests[0], "last_hidden_state", path, free={1: "tokens"})
    return requests


async def under_load(model: trinn.Model, requests: list[Request], options: argparse.Namespace) -> list[float]:
    """Requests a second, the median latency, and the CPU time for each. All are sent equally often."""
    latencies: list[float] = []
    started, used = time.perf_counter(), time.process_time()
    passes = itertools.takewhile(
        lambda _: not latencies or time.perf_counter() < started + options.seconds, itertools.repeat(requests)
    )
    turns = itertools.chain.from_iterable(passes)

    async def caller() -> None:
        for request in turns:
            asked = time.perf_counter()
            await model.run(request)
            latencies.append(time.perf_counter() - asked)

    async with trio.open_nursery() as nursery:
        for _ in range(options.callers):
            nursery.start_soon(caller)
    rate = len(latencies) / (time.perf_counter() - started)
    return [rate, statistics.median(latencies), (time.process_time() - used) / len(latencies)]


async def compare(path: Path, requests: list[Request], options: argparse.Namespace) -> bool:
    """Print the table, and say whether every batched answer agreed with the unbatched one."""
    async with trinn.open_runtime(backends=[options.backend]) as runtime:
        print(f"{runtime.statistics().backends[options.backend].device}, {options.callers} callers\n")
        models = {"none": await runtime.load(path, fallback=False)}
        for size in options.sizes:
            pad = _PAD if options.case == "sentences" else None
            batch = trinn.Batch(max_size=size, max_wait=options.max_wait, pad=pad)
            models[f"max_size={size}"] = await runtime.load(path, fallback=False, batch=batch)
        answers = {title: await model.run_all(requests) for title, model in models.items()}
        # The first round binds the batch sizes that occur, and compiles their kernels.
        _, *rounds = [
            {title: await under_load(model, requests, options) for title, model in models.items()}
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
            milliseconds(used),
            f"{max(models[title].statistics().mean_batch_size, 1):.1f}",
            f"{models[title].statistics().padding:.0%}",
            f"{errors[title]:.1e}",
        ]
        for title, (rate, latency, used) in medians.items()
    ]
    header = ["Batching", "Requests/s", "Gain", "Median latency (ms)", "CPU (ms)", "Mean rows", "Padding"]
    print(markdown([*header, "Error against none"], rows))
    return all(error <= figures.TOLERANCE for error in errors.values())


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.batching", description=__doc__)
    parser.add_argument("case", nargs="?", choices=["images", "sentences"], default="images")
    parser.add_argument("--backend", default="cuda", help="default: cuda")
    parser.add_argument("--callers", type=int, default=32)
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 16, 32], help="values of max_size")
    parser.add_argument("--max-wait", type=float, default=0.002, metavar="SECONDS")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each setting in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--small", action="store_true", help="a tiny network, to check the benchmark itself")
    options = parser.parse_args()
    import torch

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        requests = (sentences if options.case == "sentences" else images)(path, options)
        if not trio.run(compare, path, requests, options):
            sys.exit("a batched answer is wrong")


if __name__ == "__main__":
    main()
