"""The step of a decoder whose cache is paged.

Every token of a step becomes a batch row of its own, of length 1. Rows then meet only in the cache, so one
step serves any mix of sequences and prompts, and nothing in the graph knows how long a sequence is.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trinn.compiler.decoders.choosing import SAMPLED, choices
from trinn.compiler.decoders.ports import MASKS, Ports, kinds_of_position
from trinn.compiler.decoders.positions import from_positions, table_of_angles
from trinn.compiler.decoders.probes import Probes, Unrecognised
from trinn.compiler.decoders.recognition import recognise, unfused
from trinn.compiler.decoders.substitution import Substitution
from trinn.compiler.rows import why_rows_mix
from trinn.graph import builder, ops
from trinn.graph.cached_attention import CachedAttention
from trinn.graph.dims import Dim, unknown
from trinn.graph.ir import Graph, Value, apply, attributed_to, constant, nodes
from trinn.graph.ops.paged import WORD
from trinn.graph.passes.layout import moves_data, reshaping
from trinn.graph.passes.patterns import producer
from trinn.graph.passes.shapes import shorten_shape_arithmetic
from trinn.graph.passes.simplify import simplify
from trinn.graph.sizes import Size, reshaped, size_of
from trinn.graph.types import FLOAT32, INT32, INT64, DType, TensorType

TYPICAL_ENTRIES = 64


@dataclass(frozen=True)
class PagedStep:
    """The graph's inputs are the pool, tokens, positions, places, table, ends and `SAMPLED`, in this order.

    Tokens and positions are int64 [tokens, 1]. `ends` has the rows to choose a token after. For the rest, see
    `PagedAttention`. A page has `words` words. In a sequence that is beyond the short context, `positions`
    counts from the end of that context, and not from 0.
    """

    graph: Graph
    words: int


def paged_step(
    probes: Probes, noted: Sequence[CachedAttention], short_context: int, *, halves: bool
) -> PagedStep:
    """Raises `Unrecognised`. With `halves`, the cache is float16 whatever the file's is."""
    if not noted:
        probes = Probes(unfused(probes.ports), probes.length, probes.first and unfused(probes.first))
    ports = probes.ports
    layers = [
        replace(
            layer, op=replace(layer.op, is_half=halves or np.float16 in (layer.pasts[0].dtype, layer.k.dtype))
        )
        for layer in _layers(probes, noted)
    ]
    *starts, words = itertools.accumulate((layer.op.words for layer in layers), initial=0)
    rows, pages = unknown(1, "tokens"), unknown(1, "pages")
    tokens, positions = _input("tokens", INT64, rows, 1), _input("positions", INT64, rows, 1)
    pool, table = (
        _input("pool", WORD, pages, words),
        _input("table", INT32, unknown(TYPICAL_ENTRIES, "entries")),
    )
    places = _input("places", INT32, rows, 2)

    new, unread = _by_row(ports, tokens, None if short_context else positions)
    if not noted and not short_context:
        new.update(from_positions(probes, positions))
    count = size_of(tokens, 0)

    @functools.cache
    def angles(of_each_position: Value) -> Value:
        whole = table_of_angles(probes, of_each_position, short_context)
        return builder.cast(builder.gather(whole, builder.reshape(positions, [-1])), FLOAT32)

    for layer, start in zip(layers, starts, strict=True):
        op, origin = layer.op, layer.result.producer
        widths = op.heads * op.depth, op.kv_heads * op.depth, op.kv_heads * op.width
        parts = [builder.cast(new[x], layer.result.dtype) for x in (layer.q, layer.k, layer.v)]
        sinks = new[layer.sinks] if layer.sinks else constant(np.full(op.heads, -np.inf))
        with attributed_to(*(origin.sources if origin else ())):
            result = apply(
                op,
                *(_flat(x, count, width) for x, width in zip(parts, widths, strict=True)),
                *(pool, constant(start, INT32), places, table, builder.cast(sinks, FLOAT32)),
                *map(angles, layer.tables or ()),
            )
            new[layer.result] = builder.reshape(result, layer.result_shape)

    inputs = [pool, tokens, positions, places, table]
    graph = Graph([*inputs, *unread], {"logits": new[ports.logits]})
    graph = simplify(shorten_shape_arithmetic(simplify(graph)))
    _require_independent(graph, [tokens, positions, places], unread)
    ends, sampled = (
        _input("ends", INT64, unknown(1, "sequences")),
        _input(SAMPLED, INT64, unknown(1, SAMPLED)),
    )
    outputs = choices(graph.outputs["logits"], lambda x: builder.gather(x, ends), sampled)
    return PagedStep(Graph([*inputs, ends, sampled], outputs, name=ports.graph.name), words)


def _layers(probes: Probes, noted: Sequence[CachedAttention]) -> Sequence[CachedAttention]:
    ports = probes.ports
    if ports.needs_encoder:
        raise Unrecognised("it also attends to an encoder")
    if not ports.links:
        raise Unrecognised("it has none, so each token computes the whole sequence again")
    layers = noted or recognise(probes)
    read = [past.name for layer in layers for past in layer.pasts]
    for name in ports.links:
        if read.count(name) != 1:
            raise Unrecognised(f'"{name}" is not read by one causal attention of a known form')
    if len(read) != len(ports.links):
        raise Unrecognised("an attention reads a cache that is no input")
    return layers


def _input(name: str, dtype: DType, *dims: Dim) -> Value:
    return Value(TensorType(dtype, dims), name=name)


def _flat(x: Value, count: Size, width: int) -> Value:
    """`x` as [tokens, width]. A part of a wider product is cut last, so that it can be read where it lies."""
    while x.type.dims and (node := reshaping(x) or producer(x, ops.Transpose)):
        if isinstance(node.op, ops.Transpose) and moves_data(node.inputs[0].shape, node.op.order):
            break
        x = node.inputs[0]
    if (cut := producer(x, ops.Slice)) and x.type.dims and x.shape[1:] == (1, width):
        whole, starts, stops, axes, steps = cut.inputs
        if axes.is_constant and axes.type.integers() in ([2], [-1]) and isinstance(whole.shape[2], int):
            return builder.slice_(reshaped(whole, count, whole.shape[2]), starts, stops, [1], steps)
    return reshaped(x, count, width)


def _by_row(ports: Ports, tokens: Value, positions: Value | None) -> tuple[Substitution, list[Value]]:
    """The decoder with a row for each token, and its inputs that nothing may read any more."""
    new = Substitution({value: constant(array) for value, array in ports.switches(has_past=True).items()})
    new[ports.tokens] = builder.cast(tokens, ports.tokens.dtype)
    if positions and (given := ports.inputs.get("position_ids")):
        kinds = kinds_of_position(given.type.dims)
        new[given] = builder.cast(
            builder.expand(positions, [kinds, 1, 1]) if kinds else positions, given.dtype
        )
    unread, length = [], unknown()
    for name, value in ports.inputs.items():
        if value not in new:
            dims = [dim if isinstance(dim, int) else unknown() for dim in value.type.dims or ()]
            if name in ports.links:
                dims[0], dims[2] = tokens.shape[0], length
            elif name in MASKS:
                dims = [tokens.shape[0], length + 1]
            unread.append(_input(name, value.dtype, *dims))
            new[value] = unread[-1]
    return new, unread


def _require_independent(graph: Graph, by_row: Sequence[Value], unread: Sequence[Value]) -> None:
    for node in nodes(graph):
        for value in set(node.inputs).intersection(unread):
            raise Unrecognised(f'{node} reads "{value.name}" outside attention')
    if reason := why_rows_mix(graph, by_row):
        raise Unrecognised(f"with a row for each token, {reason}")
