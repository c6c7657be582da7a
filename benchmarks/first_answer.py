"""`python -m benchmarks.first_answer ENGINE MODEL FEEDS.npz` answers once, and prints its peak memory.

For trinn the line also has the peaks before and after the load, and the bytes of the packed constants.

It imports nothing but the one engine, so that `benchmarks.startup` can time the whole process.
"""

import re
import sys
from pathlib import Path

import numpy as np


def answer_with_trinn(path: str, feeds: dict[str, np.ndarray]) -> None:
    import trio

    import trinn

    async def answer() -> None:
        async with trinn.open_runtime() as runtime:
            idle = _peak_bytes()
            model = await runtime.load(path, variables="reset")
            loaded = _peak_bytes()
            await model.run(feeds)
            constants = sum(backend.constant_bytes for backend in runtime.statistics().backends.values())
            print(_peak_bytes(), idle, loaded, constants, flush=True)

    trio.run(answer)


def answer_with_onnxruntime(path: str, feeds: dict[str, np.ndarray]) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    session.run(None, feeds)
    print(_peak_bytes(), flush=True)


def _peak_bytes() -> int:
    """From Linux's own record, since `getrusage` also counts the process that started this one."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


ENGINES = {"trinn": answer_with_trinn, "onnxruntime": answer_with_onnxruntime}

if __name__ == "__main__":
    engine, model, archive = sys.argv[1:]
    ENGINES[engine](model, dict(np.load(archive)))
