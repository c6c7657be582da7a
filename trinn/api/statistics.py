"""What the `statistics` methods say."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class BackendStatistics:
    """One backend's device actor, and its memory. Host memory counts for a model's first host backend."""

    device: str

    tasks_waiting: int
    """In the device actor's queue, where they can still be overtaken."""

    tasks_launched: int
    tasks_completed: int

    constant_bytes: int

    live_bytes: int
    """In the arenas of requests in flight, and in state that is kept on the device."""

    pooled_bytes: int
    """In arenas that wait to be used again."""

    peak_bytes: int
    """The most that the three together have been."""


@dataclass(frozen=True)
class RuntimeStatistics:
    threads: int
    models: int

    actors: int
    """The op actors that are alive."""

    requests_running: int

    requests_waiting: int
    """For an arena."""

    backends: Mapping[str, BackendStatistics]


@dataclass(frozen=True)
class BatchStatistics:
    """The runs of a model's batcher that have ended well."""

    batch_sizes: Mapping[int, int]
    """For each number of rows, how many runs had that many from their callers."""

    positions: int
    """Rows times their length, with the padding. Without `pad`, a row is one position."""

    padded_positions: int

    @property
    def mean_batch_size(self) -> float:
        rows = sum(size * runs for size, runs in self.batch_sizes.items())
        return rows / max(sum(self.batch_sizes.values()), 1)

    @property
    def padding(self) -> float:
        """The share of the positions that were padding."""
        return self.padded_positions / max(self.positions, 1)


@dataclass(frozen=True)
class GeneratorStatistics:
    """A page holds 16 tokens. A decoder whose cache is not paged has none."""

    sequences_running: int

    sequences_waiting: int
    """For the tokenizer, the encoder, pages, or a place in a step."""

    batch_sizes: Mapping[int, int]
    """How many steps there have been with each number of sequences."""

    pages_used: int

    pages_cached: int
    """Used by no sequence, and kept in case another starts with the same tokens."""

    tokens_computed: int

    tokens_reused: int
    """Found in the cache, and so not computed."""

    preemptions: int
    """How often a sequence has had to give its pages to one ahead of it."""


@dataclass(frozen=True)
class StreamStatistics:
    """Every item `submitted` by the source is in just one of the next five counts.

    None is `pending` once the stream has ended. Latencies are seconds from the source to the consumer,
    over the latest thousand results, and None before the first.
    """

    submitted: int
    delivered: int
    dropped: int
    failed: int
    cancelled: int
    pending: int
    latency_p50: float | None
    latency_p90: float | None
    latency_p99: float | None

    reading: bool
    """Whether the source is being asked for an item. After the stream's end, that item may still come."""
