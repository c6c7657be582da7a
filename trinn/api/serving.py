"""What a model and its stateful handles share: one request's way from a caller's inputs to named outputs."""

from __future__ import annotations

import operator
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn, TypeAlias

import numpy as np

from trinn.actors.request import Ticket
from trinn.api.intake import Items, copied
from trinn.api.scopes import Lifetime
from trinn.api.signature import Inputs, Signature, TensorInfo, check_inputs, is_plain, misfit
from trinn.api.streams import Results, Rules, open_stream
from trinn.errors import ClosedError, Error, InputError, MemoryLimitError, restated
from trinn.graph.types import Array

Outputs: TypeAlias = dict[str, Any]
Work: TypeAlias = Callable[[], Awaitable[Outputs]]
Stream: TypeAlias = AbstractAsyncContextManager[Results[Inputs, Outputs]]

_FORMS_KEPT = 256
_form = operator.attrgetter("dtype", "shape")


class Entrance:
    """An entrance checks requests, numbers them, and puts the model's name on their errors."""

    def __init__(
        self, signature: Signature, inputs: Sequence[TensorInfo], numbers: Iterator[int], lifetime: Lifetime
    ) -> None:
        self._lifetime, self._defaults = lifetime, signature.defaults
        self._model, self._inputs, self._numbers = signature.model, inputs, numbers
        self._names, self._classes = [info.name for info in inputs], [np.ndarray] * len(inputs)
        self._are_plain = all(map(is_plain, inputs))
        self._accepted: set[tuple[object, ...]] = set()
        """The dtypes and shapes that have passed lately. Most requests have the same again."""

    def checked(self, inputs: Any) -> tuple[list[Any], Sequence[str]]:
        """The arrays for the inputs and then for the defaults that they override, and the names of those."""
        if type(inputs) is not dict:
            arrays = [inputs]
        else:
            arrays = [*map(inputs.get, self._names)] if len(inputs) == len(self._names) else [None]
        if [*map(type, arrays)] == self._classes and tuple(map(_form, arrays)) in self._accepted:
            return arrays, ()
        overridden: Sequence[str] = ()
        if self._defaults and isinstance(inputs, Mapping):
            overridden = sorted(name for name in inputs if name in self._defaults)
        arrays = check_inputs(self._model, self._wanted(overridden), inputs)
        if self._are_plain and not overridden:
            if len(self._accepted) == _FORMS_KEPT:
                self._accepted.clear()
            self._accepted.add(tuple(map(_form, arrays)))
        return arrays, overridden

    def _wanted(self, overridden: Sequence[str]) -> Sequence[TensorInfo]:
        return [*self._inputs, *(self._defaults[name] for name in overridden)] if overridden else self._inputs

    def copied(self, inputs: Inputs) -> Inputs:
        """Checked inputs in the form that they came in, which the caller can no longer change."""
        self._lifetime.check()
        try:
            arrays, overridden = self.checked(inputs)
            copies: list[Array] = list(map(copied, arrays))
        except MemoryError as error:
            raise MemoryLimitError(f"{self._model}: there is not enough memory to copy the inputs") from error
        if not isinstance(inputs, Mapping):
            return copies[0]
        return dict(zip([*self._names, *overridden], copies, strict=True))

    def ticket(self, priority: int = 0) -> Ticket:
        return Ticket(next(self._numbers), priority)

    def fail(
        self, error: Error | MemoryError, arrays: Sequence[Array], overridden: Sequence[str]
    ) -> NoReturn:
        """Raise the error of a request for these inputs, with the model's name on it."""
        if isinstance(error, ClosedError):  # a cancelled ticket does not know what was closed
            self._lifetime.check()
        if isinstance(error, InputError):
            raise misfit(self._model, self._wanted(overridden), arrays, error) from None
        if isinstance(error, Error):
            raise restated(error, self._model) from error.__cause__
        raise MemoryLimitError(
            f"{self._model}: there is not enough memory to copy its inputs and outputs"
        ) from error

    def stream(
        self,
        source: Items[Inputs],
        start: Callable[[Inputs], Work],
        rules: Rules,
        undo: Callable[[Outputs], None] | None = None,
    ) -> Stream:
        self.require_many(source, "stream")
        return open_stream(source, self.copied, start, rules, undo)

    def require_many(self, source: object, method: str) -> None:
        self._lifetime.check()
        if isinstance(source, Mapping):
            raise TypeError(
                f"{method} takes many requests, but got one mapping; use run, or put it in a list"
            )
