"""Greedy text generation, for a model that takes `past.NAME` and gives `present.NAME`."""

import time

import numpy as np

from benchmarks.engines import Engine
from benchmarks.sources import Arrays


class Generation:
    """One text that keeps growing, so that every step has a length that the engine has not seen."""

    def __init__(self, engine: Engine, prompt: Arrays) -> None:
        self._engine = engine
        self._feeds = prompt

    async def step(self) -> tuple[int, float]:
        """The next token, and the seconds that it took."""
        started = time.perf_counter()
        outputs = await self._engine.run(self._feeds)
        token = int(outputs.pop("logits")[0, -1].argmax())
        self._feeds = {name.replace("present.", "past."): array for name, array in outputs.items()}
        self._feeds["input_ids"] = np.array([[token]], np.int64)
        return token, time.perf_counter() - started
