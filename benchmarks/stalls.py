"""The longest that the event loop has to wait while trinn does something heavy.

python -m benchmarks.stalls [--megabytes N] [loads] [copies] [burst]
"""

import argparse
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import trio
from onnx import helper, numpy_helper

import trinn
from benchmarks import corpus
from benchmarks.timing import Job
from tests.graph.tflite.writer import Writer, options
from trinn import graph
from trinn.graph.types import Array

Jobs = AsyncIterator[tuple[str, Job]]

_BURST = 500
_PIECES = 320
_TICK = 0.001
_WIDTH = 2048
_WEIGHTS = np.random.default_rng(0).standard_normal((_WIDTH, _WIDTH), np.float32) / _WIDTH**0.5


class Stall(NamedTuple):
    """The longest gap between two turns of a task, and the most CPU time that the loop spent in any gap.

    A gap beyond that CPU time is a wait for the GIL or, on a busy machine, for a core.
    """

    seconds: float = 0.0
    loop_seconds: float = 0.0


async def longest_stall(job: Job) -> Stall:
    """Run `job` beside a task that always wants a turn."""
    longest, has_ended = Stall(), False

    async def tick(task_status: trio.TaskStatus[None]) -> None:
        nonlocal longest
        last = np.array([time.perf_counter(), time.thread_time()])
        task_status.started()
        while not has_ended:
            await trio.sleep(_TICK)
            now = np.array([time.perf_counter(), time.thread_time()])
            longest, last = Stall(*np.maximum(longest, now - last)), now

    async with trio.open_nursery() as nursery:
        await nursery.start(tick)
        await job()
        has_ended = True
    return longest


def onnx_layers(count: int) -> onnx.ModelProto:
    """Dense layers of 16 MiB each. Their weights are transposed, as PyTorch exports them."""
    nodes = [helper.make_node("Gemm", [f"x{n}", f"w{n}"], [f"x{n + 1}"], transB=1) for n in range(count)]
    first, last = (
        helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [1, _WIDTH]) for n in (0, count)
    )
    model = helper.make_model(helper.make_graph(nodes, "layers", [first], [last]))
    for number in range(count):
        model.graph.initializer.append(numpy_helper.from_array(_WEIGHTS, f"w{number}"))
    return model


def tflite_layers(count: int) -> bytes:
    writer = Writer()
    x = writer.input("x", np.float32, [1, _WIDTH])
    for number in range(count):
        operands = [x, writer.constant(_WEIGHTS), None]
        x = writer.apply(
            "FULLY_CONNECTED", operands, f"x{number}", options("FullyConnected"), shape=[1, _WIDTH]
        )
    return writer.finish([x])


def files(path: Path, count: int) -> Iterator[tuple[str, Path | onnx.ModelProto]]:
    path.write_bytes(tflite_layers(count))
    yield "a TFLite file", path
    yield "an onnx.ModelProto", (model := onnx_layers(count))
    onnx.save(model, path)
    yield "an ONNX file", path
    onnx.save(model, path, save_as_external_data=True)
    yield "an ONNX file with external data", path


async def loads(megabytes: int) -> Jobs:
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        models = []

        async def load(source: Path | onnx.ModelProto) -> None:
            models.append(await runtime.load(source))

        await runtime.load(onnx_layers(1))  # imports and kernels are ready after this
        with tempfile.TemporaryDirectory() as folder:
            for title, source in files(Path(folder, "model.onnx"), max(1, megabytes // 16)):
                yield f"Loading {title}", partial(load, source)
                yield "Closing it", models.pop().aclose


async def copies(megabytes: int) -> Jobs:
    """Requests whose input and output each take a quarter of `megabytes`."""
    plain = np.ones((megabytes * (1 << 16) // _WIDTH, _WIDTH), np.float32)
    strided = np.ones((len(plain), 2 * _WIDTH), np.float32)[:, ::2]
    for backend in ("cpu", "opencl"):
        async with trinn.open_runtime(backends=[backend]) as runtime:
            for kind, array in (("plain", plain), ("strided", strided)):
                async for way, job in _ways_in(runtime, array):
                    yield f"{array.nbytes >> 20} MB, {kind}, through {way} on {backend}", job
            async for way, job in _in_pieces(runtime, np.array_split(plain, min(_PIECES, len(plain)))):
                yield f"{plain.nbytes >> 20} MB, in pieces, as {way} on {backend}", job


async def _in_pieces(runtime: trinn.Runtime, pieces: list[Array]) -> Jobs:
    xs = [graph.placeholder(f"x{number}", np.float32, ["rows", _WIDTH]) for number in range(len(pieces))]
    async with await runtime.load(graph.Graph(xs, {f"y{x.name}": x * 2 for x in xs})) as model:
        yield "inputs", partial(model.run, {x.name: piece for x, piece in zip(xs, pieces, strict=True)})
    batch = trinn.Batch(max_size=sum(map(len, pieces)))
    async with await runtime.load(graph.Graph(xs[:1], {"y": xs[0] * 2}), batch=batch) as model:
        yield "one batch", partial(model.run_all, pieces)


async def _ways_in(runtime: trinn.Runtime, array: Array) -> Jobs:
    x, state = (graph.placeholder(name, np.float32, ["rows", _WIDTH]) for name in ("x", "state"))
    doubler, summer = graph.Graph([x], {"y": x * 2}), graph.Graph([x, state], {"next": state + x, "y": -x})
    first, second = np.split(array, 2)

    async def stream(model: trinn.Model) -> None:
        async with model.stream([array] * 2) as results:
            async for _ in results:
                pass

    async def step(model: trinn.Model) -> None:
        async with model.stateful({"state": "next"}, initial={"state": array}) as handle:
            await handle.run(array)

    async with await runtime.load(doubler) as model:
        yield "run", partial(model.run, array)
        yield "stream", partial(stream, model)
    async with await runtime.load(doubler, batch=trinn.Batch(max_size=len(array))) as model:
        yield "batch=", partial(model.run_all, [first, second])
    async with await runtime.load(summer) as model:
        yield "initial=", partial(step, model)


async def burst(folder: Path) -> Jobs:
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        model, feeds = await runtime.load(corpus.get("resnet8_float", folder)), corpus.feeds("resnet8_float")
        await model.run(feeds)

        async def call_at_once() -> None:
            async with trio.open_nursery() as nursery:
                for _ in range(_BURST):
                    nursery.start_soon(model.run, feeds)

        yield f"{_BURST} simultaneous calls to resnet8_float", call_at_once


async def main(wanted: list[str], megabytes: int, folder: Path) -> None:
    parts = {"loads": loads(megabytes), "copies": copies(megabytes), "burst": burst(folder)}
    for part in wanted or parts:
        async for title, job in parts[part]:
            gap, busy = await longest_stall(job)
            print(f"{title}: {1e3 * gap:.0f} ms, the loop's own work {1e3 * busy:.0f} ms", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.stalls", description="Time the loop's stalls.")
    parser.add_argument("parts", nargs="*", help="any of loads, copies and burst; default: all")
    parser.add_argument("--megabytes", type=int, default=1024, help="the size of the model; default: 1024")
    corpus.add_folder_option(parser)
    arguments = parser.parse_args()
    trio.run(main, arguments.parts, arguments.megabytes, arguments.models)
