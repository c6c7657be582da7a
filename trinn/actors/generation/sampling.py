"""Chooses a token from a row of log-probabilities."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trinn.graph.types import Array


@dataclass(frozen=True)
class Sampler:
    """The `suppressed` tokens are never chosen, and those `suppressed_first` not as the first."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    random: np.random.Generator = field(default_factory=np.random.default_rng)
    suppressed: Sequence[int] = ()
    suppressed_first: Sequence[int] = ()

    @property
    def is_greedy(self) -> bool:
        """Whether the sampler takes the likeliest token, which a step finds with no row sent to the host."""
        return not (self.temperature or self.suppressed or self.suppressed_first)

    def choose(self, logprobs: Array, *, is_first: bool) -> int:
        scores = logprobs.astype(np.float64)
        scores[[*self.suppressed, *(self.suppressed_first if is_first else ())]] = -np.inf
        best = int(scores.argmax())
        if not self.temperature or not np.isfinite(scores[best]):
            return best
        with np.errstate(over="ignore", divide="ignore"):
            weights = np.exp((scores - scores[best]) / self.temperature)
            (kept,) = np.nonzero(weights >= self._least(weights))
            # Every token races with a draw of its own. Unlike one draw along the running sum, that gives
            # another winner only if the weights' rounding turns a dead heat.
            times = self.random.standard_exponential(len(weights), np.float32)[kept] / weights[kept]
        return int(kept[times.argmin()])

    def _least(self, weights: Array) -> float:
        """The weight of the last token that top-k and then top-p keep."""
        least = float(np.finfo(np.float64).tiny)
        if self.top_k is None and self.top_p is None:
            return least
        ranked = np.sort(weights)[::-1][: self.top_k]
        if self.top_p is not None:
            totals = ranked.cumsum()
            ranked = ranked[: np.searchsorted(totals, self.top_p * totals[-1]) + 1]
        return max(least, float(ranked[-1]))
