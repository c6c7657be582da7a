"""`trinn demo`: proof that an installation works, with nothing to download."""

import time
from typing import Annotated

import numpy as np
import typer

import trinn
from trinn.cli import options, shapes, terminal
from trinn.cli.progress import compilation_progress
from trinn.cli.session import placement_of, with_runtime


def demo(
    count: Annotated[int, typer.Option(min=1, metavar="N", help="How many pictures to classify.")] = 3000,
    backends: options.Backends = None,
    threads: options.Threads = None,
) -> None:
    """Stream generated pictures through a small model.

    Prints the accuracy, the throughput and the backend that ran. Nothing is downloaded.
    """
    terminal.say(
        f"Classifying {count:,} noisy {shapes.SIZE}x{shapes.SIZE} pictures of shapes, one request each."
    )
    pictures, labels = shapes.generate(count, np.random.default_rng(shapes.DEMO_SEED))
    requests = list(pictures[:, np.newaxis])

    async def classify(runtime: trinn.Runtime) -> None:
        with compilation_progress():
            model = await runtime.load(shapes.MODEL)
            await model.run(requests[0])  # keeps compilation out of the throughput
        started = time.perf_counter()
        async with model.stream(requests) as results:
            guesses = [outputs["scores"].argmax() async for outputs in results]
        seconds = time.perf_counter() - started
        _report(labels, labels == guesses, seconds, placement_of(model))

    with_runtime(classify, backends, threads)


def _report(labels: np.ndarray, right: np.ndarray, seconds: float, backend: str) -> None:
    rows = [
        (name, str(np.sum(labels == label)), str(np.sum(right[labels == label])))
        for label, name in enumerate(shapes.LABELS)
    ]
    terminal.say("")
    terminal.table(("shape", "shown", "right"), rows)
    terminal.say(
        "",
        f"Accuracy:   {right.mean():.1%}",
        f"Throughput: {len(labels) / seconds:,.0f} pictures a second",
        f"Backend:    {backend}",
    )
