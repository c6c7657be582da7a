"""A program that tries each step with too little address space, and prints what it raised."""

import gc
import resource
import sys
from functools import partial
from pathlib import Path

import numpy as np
import trio
from onnx import numpy_helper

import trinn
from tests.graph.onnx.models import single
from tests.graph.onnx.test_programs import parse
from tests.graph.tflite.writer import Writer, options

LARGE = np.ones(4 << 20, np.float32)


async def attempt(title, step, *, room=0.5):
    """`room` is a share of the size of `LARGE`."""
    gc.collect()
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + int(room * LARGE.nbytes), before[1]))
    try:
        await step()
        outcome = "nothing"
    except Exception as error:
        outcome = type(error).__name__
    resource.setrlimit(resource.RLIMIT_AS, before)
    print(f"{title}: {outcome}")


def tflite(weights):
    writer = Writer()
    operands = [writer.input("x", np.float32, [1]), writer.constant(weights)]
    return writer.finish([writer.apply("ADD", operands, "y", options("Add"))])


async def drain(stream):
    async with stream as results:
        return [result async for result in results]


async def main(folder):
    proto = single("Add", LARGE[:1], LARGE)
    varints = single("Add", np.int64([1]), np.int64([1]))  # which protobuf itself unpacks
    tensor = varints.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.dims[0] = LARGE.size // 2
    tensor.int64_data.extend([1] * tensor.dims[0])
    (folder / "onnx").write_bytes(proto.SerializeToString())
    (folder / "tflite").write_bytes(tflite(LARGE))
    widened = parse("g (double[1] x) => (double[n] y) { wide = Cast <to = 11> (w) y = Add(x, wide) }")
    widened.graph.initializer.append(numpy_helper.from_array(LARGE, "w"))
    (folder / "widened").write_bytes(widened.SerializeToString())
    sources = {"ONNX": folder / "onnx", "TFLite": folder / "tflite", "ModelProto": proto}
    sources |= {"varints": varints.SerializeToString(), "bytearray": bytearray(proto.SerializeToString())}
    numbers = [1.0] * LARGE.size

    async with trinn.open_runtime(backends=["reference"]) as runtime:
        await runtime.load(tflite(LARGE[:1]))
        model = await runtime.load(single("Neg", LARGE, dynamic=True))
        await model.run(LARGE[:1])

        async def open_handle():
            model.stateful({"x": "y0"}, initial={"x": LARGE})

        for title, source in sources.items():
            await attempt(title, partial(runtime.load, source))
        await attempt("once it is read", partial(runtime.load, folder / "widened"), room=1.5)
        await attempt("a list", lambda: model.run(numbers))
        await attempt("run_all", lambda: model.run_all(iter([LARGE])))
        await attempt("stream", lambda: drain(model.stream([LARGE])))
        await attempt("map", lambda: drain(trinn.map(trio.sleep, [{"x": LARGE}])))
        await attempt("stateful", open_handle)


if __name__ == "__main__":
    trio.run(main, Path(sys.argv[1]))
