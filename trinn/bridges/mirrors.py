"""The parts of the API that never wait, and so are the same for asyncio and for blocking code."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Generic, TypeVar

import numpy as np

from trinn.api.explanation import Explanation
from trinn.api.model import Model
from trinn.api.runtime import Runtime
from trinn.api.signature import Inputs, TensorInfo
from trinn.api.stateful import Stateful
from trinn.api.statistics import RuntimeStatistics, StreamStatistics
from trinn.api.streams import Results
from trinn.bridges.portal import Portal

Inner = TypeVar("Inner")
Handle = TypeVar("Handle", bound=Model | Stateful)
Item = TypeVar("Item")
Result = TypeVar("Result")


class Mirror(Generic[Inner]):
    """Stands for an object of the trio API, which lives in the portal's thread."""

    def __init__(self, portal: Portal, inner: Inner) -> None:
        self._portal, self._inner = portal, inner

    def __repr__(self) -> str:
        inner = self._portal.run_sync(self._inner.__repr__)
        return f"<{type(self).__module__} {inner.removeprefix('<')}"


class RuntimeMirror(Mirror[Runtime]):
    def statistics(self) -> RuntimeStatistics:
        """A frozen record of the actors, requests and memory at this moment."""
        return self._portal.run_sync(self._inner.statistics)


class HandleMirror(Mirror[Handle]):
    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._inner.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._inner.outputs


class ModelMirror(HandleMirror[Model]):
    def explain(self) -> Explanation:
        """The plan and its reasons, as a frozen record whose `str()` is a table."""
        return self._inner.explain()

    def _read_here(self, many: Iterable[Inputs]) -> Iterable[Inputs]:
        """A generator is the caller's code, so it must neither run in the actors' thread nor hold it up."""
        if isinstance(many, list | tuple | np.ndarray | Mapping):
            return many
        return [self._inner._entrance.copied(inputs) for inputs in many]


class ResultsMirror(Mirror[Results[Item, Result]]):
    def statistics(self) -> StreamStatistics:
        """A frozen record of what has become of the items so far."""
        return self._portal.run_sync(self._inner.statistics)
