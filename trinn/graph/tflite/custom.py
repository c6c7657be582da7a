"""Hands a custom operator, with its flexbuffer options, to the function that a user registered for it."""

from __future__ import annotations

import sys
from typing import Any

from flatbuffers import flexbuffers

from trinn.errors import ModelError
from trinn.graph import limits
from trinn.graph.custom import find_custom
from trinn.graph.ir import Value
from trinn.graph.tflite.records import Operator


def lower_custom(*inputs: Value | None, operator: Operator) -> tuple[Value, ...]:
    custom = find_custom(operator.kind)
    assert custom is not None
    return custom(inputs, _attributes(operator.custom_options), len(operator.outputs))


def _attributes(options: bytes) -> dict[str, Any]:
    try:
        attributes = _unpacked(flexbuffers.GetRoot(options)) if options else {}
    except ModelError:
        raise
    except Exception:  # the parser raises whatever the bytes lead it to
        attributes = None
    if not isinstance(attributes, dict):
        raise ModelError("its custom options are not a flexbuffer map")
    return attributes


def _unpacked(entry: flexbuffers.Ref) -> Any:
    """As `entry.Value`, within the budget: many offsets can lead to one vector, and so on at every depth."""
    limits.spend_nodes()
    if entry.IsMap:
        table = entry.AsMap
        return {_unpacked(key): _unpacked(item) for key, item in zip(table.Keys, table.Values, strict=True)}
    if entry.IsVector:
        return [_unpacked(item) for item in entry.AsVector]
    contents = entry.Value
    limits.spend_bytes(sys.getsizeof(contents))
    return contents
