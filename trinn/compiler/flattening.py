"""Turns trinn's own records, such as a plan with its kernels, into a table of plain data and back.

Each row of the table is a JSON value that makes one object:

| Row | Object |
| --- | --- |
| null, a boolean, an integer, a string | Itself |
| `{"named": name}` | One that the caller supplies, such as a backend or an array |
| `{"maker": name, ...}` | A function that makes one kind of object from its parts |
| `[maker, *parts]` | What the maker gives. These are the numbers of earlier rows |

Nothing here knows an op or a kernel: a record is its class's name and its attributes. Reading makes only
the built-in values below and records of trinn's classes, and calls no function that the table names.
Anything else, such as a closure or a handle, is refused when the table is made.
"""

from __future__ import annotations

import importlib
import struct
import sys
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import chain, count
from types import EllipsisType, MappingProxyType
from typing import Any

import numpy as np

_PACKAGES = "trinn.graph.", "trinn.backends.", "trinn.compiler.", "trinn.api."


class Unstorable(Exception):
    """Something is not plain data."""


def _items(mapping: Mapping[Any, Any]) -> Iterable[Any]:
    return chain.from_iterable(mapping.items())


def _dict(*items: Any) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _dtype_name(dtype: np.dtype[Any]) -> list[str]:
    if dtype.kind in "SU" or dtype.names or np.dtype(dtype.name) != dtype:
        raise Unstorable(f"the type {dtype}")
    return [dtype.name]


def _object_array(shape: tuple[int, ...], *elements: Any) -> Any:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


_EMPTY: dict[str, Any] = {kind.__name__: kind for kind in (list, set, dict, int, float)}

_VALUES: dict[type, tuple[Callable[[Any], Iterable[Any]], Callable[..., Any]]] = {
    tuple: (iter, lambda *items: items),
    list: (iter, lambda *items: list(items)),
    set: (iter, lambda *items: set(items)),
    frozenset: (iter, lambda *items: frozenset(items)),
    dict: (_items, _dict),
    Counter: (_items, lambda *items: Counter(_dict(*items))),
    MappingProxyType: (_items, lambda *items: MappingProxyType(_dict(*items))),
    defaultdict: (
        lambda given: [getattr(given.default_factory, "__name__", None), *_items(given)],
        lambda empty, *items: defaultdict(_EMPTY[empty], _dict(*items)),
    ),
    int: (lambda number: [hex(number)], partial(int, base=16)),  # Python refuses very long decimals
    float: (lambda x: [struct.pack("d", x).hex()], lambda bits: struct.unpack("d", bytes.fromhex(bits))[0]),
    bytes: (lambda given: [given.hex()], bytes.fromhex),
    slice: (lambda given: [given.start, given.stop, given.step], slice),
    range: (lambda given: [given.start, given.stop, given.step], range),
    EllipsisType: (lambda _: [], lambda: ...),
    array: (lambda words: [words.typecode, words.tobytes()], array),
    np.dtype: (_dtype_name, np.dtype),
    np.generic: (lambda x: [x.tobytes(), x.dtype], lambda raw, dtype: np.frombuffer(raw, dtype)[0]),
    np.ndarray: (lambda objects: [objects.shape, *objects.flat], _object_array),
}
"""How to take each built-in value apart, and how to make it from those parts."""


def flatten(root: object, name_of: Callable[[Any], Any], write: Callable[[Any], None]) -> None:
    """Give each row of the table to `write`. The last is a tuple of `root` alone.

    `name_of` is asked about each object but the simplest, and gives a JSON value for one that the reader
    will supply, or else None. It must name every array of numbers.
    """
    table = _Table(name_of, write)
    try:
        table.add(root)
        while table.unfilled:
            table.fill(table.unfilled.pop())
    except RecursionError as error:
        raise Unstorable("values that nest without end") from error
    table.add((root,))


def unflatten(rows: Iterable[Any], named: Callable[[Any], Any]) -> Any:
    """Make the objects of a table, and give its root. `named` is the inverse of `flatten`'s `name_of`."""
    made: list[Any] = []
    makers: dict[int, Callable[..., Any]] = {}  # so that no other object is ever called
    for row in rows:
        if type(row) is list:
            made.append(makers[row[0]](*map(made.__getitem__, row[1:])))
        elif type(row) is not dict:
            made.append(row)
        elif "named" in row:
            made.append(named(row["named"]))
        else:
            makers[len(made)] = _maker(**row)
            made.append(None)
    return made[-1][0]


class _Table:
    """Records that are equal only to themselves may form cycles. So each is made blank, and filled later."""

    def __init__(self, name_of: Callable[[Any], Any], write: Callable[[Any], None]) -> None:
        self.unfilled: list[object] = []
        self._name_of, self._write, self._count = name_of, write, count()
        self._numbers: dict[Any, int] = {}
        self._seen: list[object] = []  # so that no id is used twice
        modules = [module for name, module in list(sys.modules.items()) if name.startswith(_PACKAGES)]
        self._singletons = {id(each) for module in modules for each in list(vars(module).values())}

    def add(self, given: Any) -> int:
        kind = type(given)
        is_json = given is None or kind in (bool, str) or (kind is int and given.bit_length() <= 64)
        key = (kind, given) if is_json else id(given)
        if key not in self._numbers:
            self._seen.append(given)
            self._numbers[key] = self._append(given if is_json else self._row(given))
        return self._numbers[key]

    def fill(self, record: object) -> None:
        state = _state(record)
        self._append(self._call("fill", type(record), tuple(state), [record, *state.values()]))

    def _row(self, given: Any) -> Any:
        if (name := self._name_of(given)) is not None:
            return {"named": name}
        kind: Any = next((base for base in (np.dtype, np.generic) if isinstance(given, base)), type(given))
        if kind in _VALUES:
            return self._call(kind.__name__, None, (), _VALUES[kind][0](given))
        if not _is_record(kind):
            raise Unstorable(f"a {kind.__qualname__}")
        if "__reduce__" in vars(kind):  # it says which arguments make it anew
            return self._call("construct", kind, (), given.__reduce__()[1])
        state = _state(given)
        if kind.__hash__ is not object.__hash__:
            items = _items(given) if isinstance(given, dict) else given if isinstance(given, tuple) else ()
            return self._call("record", kind, tuple(state), [*state.values(), *items])
        if id(given) in self._singletons:
            raise Unstorable(f"a global {kind.__qualname__}, which no copy would equal")
        self.unfilled.append(given)
        return self._call("record", kind, (), ())

    def _call(self, maker: str, kind: type | None, fields: tuple[str, ...], parts: Iterable[Any]) -> Any:
        if (key := (maker, kind, fields)) not in self._numbers:
            of_class = kind and {"module": kind.__module__, "name": kind.__qualname__, "fields": fields}
            self._numbers[key] = self._append({"maker": maker, **(of_class or {})})
        return [self._numbers[key], *map(self.add, parts)]

    def _append(self, row: Any) -> int:
        self._write(row)
        return next(self._count)


@cache
def _is_record(kind: type) -> bool:
    """Whether a class is trinn's, can be found by its name, and has no state that attributes do not show."""
    bases = {base for base in kind.__mro__ if not base.__module__.startswith(_PACKAGES)}
    is_plain = all(base in (object, tuple, dict) or base.__module__ in ("abc", "typing") for base in bases)
    found = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None)
    return is_plain and kind not in bases and found is kind


def _state(record: object) -> dict[str, Any]:
    """List a record's attributes, less those that it can work out again."""
    state: Any = object.__getstate__(record)
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    return {
        name: value
        for name, value in ((attributes or {}) | slots).items()
        if name != "__orig_class__" and not isinstance(getattr(type(record), name, None), cached_property)
    }


def _maker(maker: str, module: str = "", name: str = "", fields: Sequence[str] = ()) -> Callable[..., Any]:
    if not module:
        return next(make for kind, (_, make) in _VALUES.items() if kind.__name__ == maker)
    kind: Any = vars(importlib.import_module(module))[name] if module.startswith(_PACKAGES) else None
    if not (isinstance(kind, type) and _is_record(kind)) or (maker == "construct") != (
        "__reduce__" in vars(kind)
    ):
        raise Unstorable(f"{module}.{name}")
    base: Any = next(base for base in (tuple, dict, object) if issubclass(kind, base))

    def fill(record: Any, *values: Any) -> Any:
        for field, value in zip(fields, values, strict=False):
            object.__setattr__(record, field, value)
        return record

    def make(*parts: Any) -> Any:
        record = tuple.__new__(kind, parts[len(fields) :]) if base is tuple else base.__new__(kind)
        if base is dict:
            dict.update(record, _dict(*parts[len(fields) :]))
        return fill(record, *parts)

    makers: dict[str, Callable[..., Any]] = {"construct": kind, "fill": fill, "record": make}
    return makers[maker]
