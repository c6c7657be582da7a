"""Reads the times of kernels back from a trace, for a simulated device to take as its costs."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from trinn.actors.tracing import FORMAT, Event
from trinn.errors import DeviceError


class KernelName(NamedTuple):
    """What tells a kernel from the others, in any plan of its model."""

    op: str
    source: str
    output: str


def kernel_times(path: Path, backend: str) -> dict[KernelName, float]:
    """The median seconds of each of that backend's kernels."""
    try:
        trace = json.loads(path.read_bytes())
        if trace["trinnFormat"] != FORMAT:
            raise ValueError(f"its format is {trace['trinnFormat']}")
        durations = _durations(trace["traceEvents"], backend)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DeviceError(f"{path} is not a trace that trinn wrote: {error!r}") from error
    if not durations:
        raise DeviceError(f'{path} has no kernels of a backend "{backend}"')
    return {name: statistics.median(microseconds) / 1e6 for name, microseconds in durations.items()}


def _durations(events: Iterable[Event], backend: str) -> dict[KernelName, list[float]]:
    """From the first worker's start to the last one's end. A firing's kernels follow its events."""
    moments: dict[tuple[KernelName, int, int], list[float]] = defaultdict(list)
    firing = 0
    for event in events:
        if event["cat"] == "firing":
            firing += 1
        elif event["cat"] == "kernel" and (about := event["args"])["backend"] == backend:
            name = KernelName(event["name"], about["source"], about["output"])
            moments[name, firing, about["step"]] += event["ts"], event["ts"] + event["dur"]
    durations = defaultdict(list)
    for (name, _, _), times in moments.items():
        durations[name].append(max(times) - min(times))
    return durations
