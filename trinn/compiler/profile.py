"""Measured times of single operations, and the file that keeps them for a device."""

from __future__ import annotations

import hashlib
import json
import math
from contextlib import suppress
from importlib import metadata
from typing import NamedTuple

from trinn.backends.caching import cache_folder, cache_path
from trinn.backends.drafts import Draft
from trinn.backends.interface import Backend
from trinn.graph.ir import Node

FORMAT = 1


class Timing(NamedTuple):
    """Seconds for one node on one backend.

    `bring` is for fetching each input from host memory, and `send` for returning each output there, with
    any permute. `handover` is for starting any task and hearing of its end.
    """

    compute: float
    bring: tuple[float, ...]
    send: tuple[float, ...]
    handover: float


def key_of(sample: Node) -> str:
    """The op, its attributes and parameters, and the shapes: all that its time depends on."""
    inputs = [(str(value.type), value.is_constant) for value in sample.inputs]
    parameters = [value.type.array.tolist() for value in sample.parameters]
    return _digest(f"{sample.op}{inputs}{parameters}")


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


class Profile:
    """The timings of one device. A file that is damaged, or of another format, counts as empty."""

    def __init__(self, backend: Backend) -> None:
        self._device = f"{backend.id} on {backend.config.device}"
        name = f"{_digest(self._device + _release())}.json"
        self._path = None if backend.config.simulated else cache_path("profiles", name)
        self.timings = self._read()

    def _read(self) -> dict[str, Timing]:
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            stored = json.loads(self._path.read_bytes()) if self._path else {}
            if stored["format"] == FORMAT:
                return {key: _timing(*fields) for key, fields in stored["timings"].items()}
        return {}

    def save(self) -> None:
        """Write the timings, with any that another process has added. Failing to is no error."""
        if self._path is None or cache_folder("profiles") is None:
            return
        contents = {"format": FORMAT, "device": self._device, "timings": self._read() | self.timings}
        with suppress(OSError), Draft(self._path, 0o644) as draft:
            draft.write(json.dumps(contents).encode())
            draft.publish()


def _timing(compute: float, bring: list[float], send: list[float], handover: float) -> Timing:
    if not all(math.isfinite(seconds) and seconds >= 0 for seconds in (compute, *bring, *send, handover)):
        raise ValueError("not a time")
    return Timing(compute, tuple(bring), tuple(send), handover)


def _release() -> str:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("trinn")
    return ""
