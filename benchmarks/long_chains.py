"""Whether loading is linear: chains of 5,000 and of 50,000 ONNX nodes, from bytes to running actors."""

import argparse
import gc
import itertools
import time

import onnx
import trio
from onnx import helper

import trinn
from benchmarks.figures import markdown, times

CHAINS = {"Maps, which fuse": ["Sin", "Tanh"], "Softmax, which does not": ["Softmax"]}


def chain(operators: list[str], length: int) -> bytes:
    nodes = [
        helper.make_node(operator, [f"t{place}"], [f"t{place + 1}"])
        for place, operator in zip(range(length), itertools.cycle(operators))
    ]
    x, y = (helper.make_tensor_value_info(f"t{end}", onnx.TensorProto.FLOAT, [4, 64]) for end in (0, length))
    graph = helper.make_graph(nodes, "chain", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


async def seconds_to_load(runtime: trinn.Runtime, source: bytes) -> float:
    """Processor time, which other programs on the machine disturb least."""
    gc.collect()
    started = time.process_time()
    model = await runtime.load(source)
    seconds = time.process_time() - started
    await model.aclose()
    return seconds


async def main(length: int) -> None:
    rows = []
    async with trinn.open_runtime(backends=["cpu", "reference"]) as runtime:
        for name, operators in CHAINS.items():
            await seconds_to_load(runtime, chain(operators, 100))  # which compiles the kernels
            # The short chain is timed before and after the long one, so that a drift in speed cancels.
            lengths = length // 10, length, length // 10
            before, long, after = [await seconds_to_load(runtime, chain(operators, n)) for n in lengths]
            short = (before + after) / 2
            rows.append([name, f"{short:.2f} s", f"{long:.2f} s", times(long / short)])
    print(markdown(["Chain", f"{length // 10:,} nodes", f"{length:,} nodes", "Ratio"], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.long_chains", description=__doc__)
    parser.add_argument("--length", type=int, default=50_000, help="of the longer chain")
    trio.run(main, parser.parse_args().length)
