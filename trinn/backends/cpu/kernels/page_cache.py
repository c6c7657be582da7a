"""The arguments of PagedAttention's calls, and the call that checks the places and fills the pages."""

from __future__ import annotations

from typing import Any, NamedTuple

from trinn.backends.cpu.kernels.page_products import (
    HALVES,
)
from trinn.backends.cpu.narrow import store_halves
from trinn.backends.cpu.native import Native
from trinn.backends.cpu.records import FLOATS, Bytes, Floats, Records, pointer, read
from trinn.backends.cpu.simd import (
    copy_bytes,
    fma,
    load,
    prefetch_floats,
    stay_rolled,
    store,
)
from trinn.backends.cpu.staging import LANES, PointerType, inline
from trinn.graph.ops.paged import PAGE

_INT32S = PointerType("int32")


class Cache(NamedTuple):
    """The pool has `pages` of `pitch` words, and the table has `entries`."""

    pool: Records
    pages: int
    pitch: int
    start: Bytes
    words: int
    itemsize: int
    places: Bytes
    table: Bytes
    entries: int


class Rotation(NamedTuple):
    cosines: Floats = 0
    sines: Floats = 0
    pairs: int = 0
    interleaved: int = 0


class Rows(NamedTuple):
    first: Floats
    pitch: int


class Arguments(NamedTuple):
    """With several `splits`, the states are left in `partial`: [splits][kv_heads][tokens][group][pitch]."""

    attend_block: int
    q: Rows
    k: Rows
    v: Rows
    target: Rows
    cache: Cache
    turn: Rotation
    sinks: Floats
    partial: Floats
    tokens: int
    kv_heads: int
    group: int
    depth: int
    width: int
    window: int
    scale: float
    softcap: float
    share: float
    pitch: int
    tile_tokens: int
    splits: int


@inline
def place_of(cache: Cache, token: int) -> tuple[int, int]:
    places = pointer(cache.places, _INT32S)
    return places[2 * token], places[2 * token + 1]


@inline
def head_in_page(job: Arguments, entry: int, head: int) -> int:
    """The address of a kv head's keys and values, in the page at an entry of the table."""
    cache = job.cache
    word = pointer(cache.table, _INT32S)[entry] * cache.pitch + pointer(cache.start, _INT32S)[0]
    return int(cache.pool + 4 * word + head * PAGE * (job.depth + job.width) * cache.itemsize)


@inline
def _is_in_range(job: Arguments, position: int, first: int) -> bool:
    """Whether the layer, a token's place and every page that it sees exist."""
    cache, table = job.cache, pointer(job.cache.table, _INT32S)
    if not 0 <= pointer(cache.start, _INT32S)[0] <= cache.pitch - cache.words:
        return False
    if position < 0 or not 0 <= first < cache.entries - position // PAGE:
        return False
    strays = 0
    for entry in range(first + max(position + 1 - job.window, 0) // PAGE, first + position // PAGE + 1):
        strays |= table[entry] | (cache.pages - 1 - table[entry])
    return strays >= 0


@inline
def copy_turned(turn: Rotation, token: int, source: Floats, target: Floats, depth: int, scale: float) -> None:
    """Copy a head, turned and scaled. Up to a register beyond its end is overwritten."""
    pairs = turn.pairs
    cosines, sines = turn.cosines + token * pairs, turn.sines + token * pairs
    if turn.interleaved:
        for pair in range(pairs):
            x, y = source[2 * pair], source[2 * pair + 1]
            target[2 * pair] = (x * cosines[pair] - y * sines[pair]) * scale
            target[2 * pair + 1] = (y * cosines[pair] + x * sines[pair]) * scale
    else:
        for own, other, sign in ((0, pairs, -scale), (pairs, 0, scale)):
            for pair in range(0, pairs, LANES):
                stay_rolled()
                crossed = load(source + (other + pair)) * load(sines + pair) * sign
                store(
                    target + (own + pair),
                    fma(load(source + (own + pair)) * load(cosines + pair), scale, crossed),
                )
    for index in range(2 * pairs, depth, LANES):
        stay_rolled()
        store(target + index, load(source + index) * scale)


@inline
def _put(page: Any, entry: Any, slot: int, depth: int, width: int, itemsize: int) -> None:
    for index in range(depth):
        stay_rolled()
        page[index * PAGE + slot] = entry[index]
    copy_bytes(page + (depth * PAGE + slot * width), entry + depth, width * itemsize)


@Native
def fill_pages(arguments: int, tile: int, scratch: int) -> int:
    """A tile is one kv head of a page's worth of tokens. A fault is the number of the token, from 1."""
    job, entry, halves = read(Arguments, arguments, 0), pointer(scratch, FLOATS), pointer(scratch, HALVES)
    (band, head), depth, width = divmod(tile, job.kv_heads), job.depth, job.width
    for token in range(band * PAGE, min((band + 1) * PAGE, job.tokens)):
        position, first = place_of(job.cache, token)
        if not _is_in_range(job, position, first):
            return token + 1
        key = job.k.first + (token * job.k.pitch + head * depth)
        value = job.v.first + (token * job.v.pitch + head * width)
        prefetch_floats(key + 2 * job.k.pitch, depth)
        prefetch_floats(value + 2 * job.v.pitch, width)
        copy_turned(job.turn, token, key, entry, depth, 1.0)
        copy_bytes(entry + depth, value, 4 * width)
        page = head_in_page(job, first + position // PAGE, head)
        if job.cache.itemsize == 4:
            _put(pointer(page, FLOATS), entry, position % PAGE, depth, width, 4)
            continue
        for index in range(0, depth + width, LANES):
            stay_rolled()
            store_halves(halves + index, load(entry + index))
        _put(pointer(page, HALVES), halves, position % PAGE, depth, width, 2)
    return 0
