"""How items are taken from a caller's source, so that none is overwritten or lost on the way."""

from __future__ import annotations

import array
import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, Generic, Self, TypeAlias, TypeVar

import numpy as np
import trio

from trinn.actors.copying import copy_now
from trinn.actors.threads import in_thread

Item = TypeVar("Item")

Items: TypeAlias = Iterable[Item] | AsyncIterable[Item]

_END: Any = object()


class Intake(Generic[Item]):
    """An async iterator that reads a source one item at a time.

    A read in another thread cannot be stopped, so its item may come after `close`. It is kept in `late`.
    """

    def __init__(self, source: Items[Item]) -> None:
        self.late: list[Item] = []
        self.is_reading = False
        self._items: Any = aiter(source) if isinstance(source, AsyncIterable) else iter(source)
        self._is_async = isinstance(source, AsyncIterable)
        self._may_block = not isinstance(source, list | tuple)
        self._arrived: deque[Item] = deque()  # its pops are atomic, so just one thread gets an item
        self._is_closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        await self._read()
        try:
            return self._arrived.popleft()
        except IndexError:
            raise StopAsyncIteration from None

    def close(self) -> None:
        self._is_closed, self._items = True, None
        self._keep_late_item()

    async def _read(self) -> None:
        if self._is_async:
            await self._read_async()
        elif self._may_block:
            # A source that hangs must not hang the stream's exit too, nor use up trio's own threads.
            limiter = trio.CapacityLimiter(1)
            await in_thread(self._read_sync, abandon_on_cancel=True, limiter=limiter)
        else:
            self._read_sync()

    def _read_sync(self) -> None:
        self.is_reading = True
        try:
            if (items := self._items) is not None:
                self._receive(next(items, _END))
        finally:
            self.is_reading = False

    async def _read_async(self) -> None:
        self.is_reading = True
        try:
            if (items := self._items) is not None:
                self._receive(await anext(items, _END))
        finally:
            self.is_reading = False

    def _receive(self, item: Item) -> None:
        if item is not _END:
            self._arrived.append(item)
        if self._is_closed:
            self._keep_late_item()

    def _keep_late_item(self) -> None:
        with suppress(IndexError):
            self.late.append(copied_if_possible(self._arrived.popleft()))


def read_all(source: Iterable[Item], keep: Callable[[Item], Item], taken: list[Item]) -> None:
    """Append a copy of each item to `taken`, or the item itself if `keep` fails on it. This blocks."""
    for item in source:
        taken.append(item)
        taken[-1] = keep(item)


@contextmanager
def giving_back() -> Iterator[list[Any]]:
    """A list for the items taken from a source. An exception from the block has it as `undelivered`."""
    taken: list[Any] = []
    try:
        yield taken
    except BaseException as error:
        vars(error)["undelivered"] = taken
        raise


def copied(item: Any, outer: tuple[int, ...] = ()) -> Any:
    """The item with a copy of each array in it. A part that holds no array stays the same object.

    `outer` has the ids of the containers that the item lies in, since one may hold itself.
    """
    if isinstance(item, np.ndarray):
        return copy_now(item)
    if isinstance(item, bytearray | array.array):
        return copy.copy(item)
    if isinstance(item, memoryview):
        return np.array(item).data
    parts = _parts(item)
    if parts is None or id(item) in outer:
        return item
    outer = (*outer, id(item))
    changed = {key: new for key, part in parts if (new := copied(part, outer)) is not part}
    return _with_parts(item, changed) if changed else item


def array_bytes(item: Any, depth: int = 4) -> int:
    """The size of the arrays in an item, down to this many containers deep."""
    if isinstance(item, (np.ndarray, memoryview)):
        return item.nbytes
    return sum([array_bytes(part, depth - 1) for _, part in (depth and _parts(item)) or ()])


def copied_if_possible(item: Item) -> Item:
    with suppress(Exception):
        item = copied(item)
    return item


def _parts(item: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(item, (dict, UserDict)):
        return item.items()
    if isinstance(item, list | tuple | deque):
        return enumerate(item)
    if isinstance(item, SimpleNamespace):
        return vars(item).items()
    if dataclasses.is_dataclass(type(item)):
        return [(field.name, getattr(item, field.name, None)) for field in dataclasses.fields(item)]
    return None


def _with_parts(item: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(item, tuple):
        make = getattr(item, "_make", type(item))
        return make([changed.get(position, part) for position, part in enumerate(item)])
    twin = copy.copy(item)
    for key, part in changed.items():
        if isinstance(item, dict | UserDict | list | deque):
            twin[key] = part
        else:
            object.__setattr__(twin, key, part)  # a dataclass may be frozen
    return twin
