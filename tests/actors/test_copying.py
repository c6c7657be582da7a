"""Large arrays are copied by threads, in pieces, and many small ones over several passes of the loop."""

import threading
from collections import Counter

import numpy as np
import pytest
import trio

import trinn
from trinn import graph as g
from trinn.actors import copying

NUMBERS = np.arange(7 * 11 * 13, dtype=np.float32).reshape(7, 11, 13)


@pytest.fixture(params=[8, 200, 1500])
def small_pieces(monkeypatch, request):
    monkeypatch.setattr(copying, "BYTES_PER_THREAD", 4)
    monkeypatch.setattr(copying, "ON_THE_LOOP", 2 * request.param)
    monkeypatch.setattr(copying, "MOST_THREADS", 3)


@pytest.mark.parametrize(
    "array",
    [NUMBERS, NUMBERS.T, NUMBERS[::2], NUMBERS.astype(">f4"), NUMBERS[:0], NUMBERS[0, 0, 1, ...]],
    ids=["plain", "transposed", "strided", "big-endian", "empty", "scalar"],
)
async def test_every_element_arrives(small_pieces, array):
    copy = await copying.Copier().copy_of(array)
    assert not np.shares_memory(copy, array) and copy.flags.c_contiguous
    np.testing.assert_array_equal(copy, array.astype(np.float32), strict=True)
    copy = copying.copy_now(array)
    assert not np.shares_memory(copy, array) and copy.flags.c_contiguous
    np.testing.assert_array_equal(copy, array, strict=True)


async def test_a_cancelled_copy_stops_between_pieces_and_never_ran_on_the_loop(small_pieces, monkeypatch):
    copied, copy, token = [], np.copyto, trio.lowlevel.current_trio_token()

    def cancelling(target, source):
        copied.append((threading.current_thread(), target.nbytes))
        trio.from_thread.run_sync(scope.cancel, trio_token=token)
        copy(target, source)

    monkeypatch.setattr(np, "copyto", cancelling)
    with trio.CancelScope() as scope:
        await copying.Copier().copy_of(np.tile(NUMBERS, 4))
    assert scope.cancelled_caught
    threads, sizes = zip(*copied, strict=True)
    assert sum(sizes) < 2 * copying.ON_THE_LOOP and threading.current_thread() not in threads


@pytest.mark.parametrize(("inputs", "calls"), [(40, 1), (1, 40)], ids=["one request", "one batch"])
async def test_many_small_copies_are_spread_over_passes_of_the_loop(monkeypatch, nursery, inputs, calls):
    array, passes, copy_into = np.ones((1, 10_000), np.float32), Counter(), copying.Copier.copy_into

    async def count_passes():
        while True:
            passes[len(passes)] = 0
            await trio.lowlevel.checkpoint()

    def noting(copier, target, source):
        passes[len(passes) - 1] += 1
        return copy_into(copier, target, source)

    xs = [g.placeholder(f"x{number}", np.float32, ["n", array.size]) for number in range(inputs)]
    graph = g.Graph(xs, {f"y{number}": -x for number, x in enumerate(xs)})
    batch = trinn.Batch(max_size=calls, max_wait=60)
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        model = await runtime.load(graph, batch=batch if calls > 1 else None)
        monkeypatch.setattr(copying, "ON_THE_LOOP", 2 * array.nbytes)
        monkeypatch.setattr(copying.Copier, "copy_into", noting)
        nursery.start_soon(count_passes)
        results = await model.run_all([{x.name: array for x in xs}] * calls)
    assert all((y == -1).all() for outputs in results for y in outputs.values())
    assert passes.total() >= 80 and max(passes.values()) <= 7  # trio may run a task twice between two counts
