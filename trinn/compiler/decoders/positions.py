"""What a decoder works out from a sequence's length, and a paged step must get from each token's position."""

from __future__ import annotations

import bisect
from collections.abc import Iterator

import numpy as np

from trinn.compiler.decoders.ports import MASKS, POSITIONS
from trinn.compiler.decoders.probes import NEW, SHORT, Probes, Unrecognised, described
from trinn.graph import builder, ops
from trinn.graph.ir import Node, Value, constant, nodes
from trinn.graph.types import Array


def from_positions(probes: Probes, positions: Value) -> Iterator[tuple[Value, Value]]:
    """Values that are each token's position, or its row of a table, and the same made from `positions`.

    Exporters count positions along the mask or from the cache's length, and cut their tables to that length.
    """
    probed = np.array([range(length - NEW, length) for length in (SHORT, probes.length)])
    for node in nodes(probes.ports.graph):
        value, table = node.outputs[0], _table_behind(node)
        if (table is None and value.dtype.kind != "i") or (found := _contents(probes, value)) is None:
            continue
        shape, ones = found.shape[1:], [1] * (found.ndim - 2)
        if ones and shape == (*ones, NEW) and len(shifts := np.unique(found.ravel() - probed.ravel())) == 1:
            yield value, builder.cast(builder.reshape(positions + int(shifts[0]), [-1, *ones]), value.dtype)
        elif table is not None and len(ones) > 1 and shape == (*ones[1:], NEW, table.shape[-1]):
            rows = table.type.array.reshape(-1, shape[-1])
            if len(rows) >= probes.length and np.array_equal(rows[probed].ravel(), found.ravel()):
                picked = builder.gather(builder.reshape(table, rows.shape), positions)
                yield value, builder.cast(builder.reshape(picked, [-1, *ones[1:], shape[-1]]), value.dtype)


def _table_behind(node: Node) -> Value | None:
    """The constant that a Gather reads, if something is done to it first."""
    if not isinstance(node.op, ops.Gather) or (table := node.inputs[0]).is_constant:
        return None
    while table.producer and table.producer.inputs:
        table = table.producer.inputs[0]
    return table if table.is_constant and table.rank > 1 else None


def _contents(probes: Probes, value: Value) -> Array | None:
    """Its contents in the two probes, stacked, if it is a constant of the same shape in both."""
    if value not in probes.short or (short := probes.short[value].type.value) is None or short.ndim < 2:
        return None
    long = probes.long[value].type.value
    return np.stack([short, long]) if long is not None and long.shape == short.shape else None


def find_short_context(probes: Probes) -> int:
    """The length beyond which the decoder treats all of a sequence's positions in another way, or else 0.

    LongRoPE does so, and what was cached up to then is of no more use. It shows as one truth value, made from
    the mask or the positions alone, that differs between the probes.
    """
    known = {value for name, value in probes.ports.inputs.items() if name in (*MASKS, *POSITIONS)}
    for node in nodes(probes.ports.graph):
        if all(value in known or value.is_constant for value in node.inputs):
            known.update(node.outputs)
            flag = node.outputs[0]
            is_flag = flag.dtype == bool and flag.type.is_static and flag.type.nbytes == 1
            if is_flag and (length := _last_length_alike(probes, flag)):
                return length
    return 0


def _last_length_alike(probes: Probes, flag: Value) -> int:
    def truth(length: int) -> bool:
        return bool(described(probes.ports, length - NEW, NEW)[flag].type.value)

    lengths, first = range(SHORT, probes.length + 1), truth(SHORT)
    if truth(probes.length) == first:
        return 0
    return lengths[bisect.bisect(lengths, False, key=lambda length: truth(length) != first) - 1]


def table_of_angles(probes: Probes, table: Value, short_context: int) -> Value:
    """A row for each position. Those of sequences beyond a `short_context` come after its own rows."""
    short, long = (described(probes.ports, length - NEW, NEW)[table] for length in (SHORT, probes.length))
    if not (short.is_constant and long.is_constant) or (short is not long and not short_context):
        raise Unrecognised("its rotation changes with the length")
    if not short_context:
        return short
    return constant(np.concatenate([short.type.array[:short_context], long.type.array[: probes.length]]))
