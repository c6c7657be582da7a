"""Large arrays are copied by threads, in pieces."""

import threading

import numpy as np
import pytest
import trio

from trinn.actors import copying

NUMBERS = np.arange(7 * 11 * 13, dtype=np.float32).reshape(7, 11, 13)


@pytest.fixture(autouse=True, params=[8, 200, 1500])
def small_pieces(monkeypatch, request):
    monkeypatch.setattr(copying, "BYTES_PER_THREAD", 4)
    monkeypatch.setattr(copying, "ON_THE_LOOP", 2 * request.param)
    monkeypatch.setattr(copying, "MOST_THREADS", 3)


@pytest.mark.parametrize(
    "array",
    [NUMBERS, NUMBERS.T, NUMBERS[::2], NUMBERS.astype(">f4"), NUMBERS[:0], NUMBERS[0, 0, 1, ...]],
    ids=["plain", "transposed", "strided", "big-endian", "empty", "scalar"],
)
async def test_every_element_arrives(array):
    copy = await copying.copy_of(array)
    assert not np.shares_memory(copy, array) and copy.flags.c_contiguous
    np.testing.assert_array_equal(copy, array.astype(np.float32), strict=True)
    copy = copying.copy_now(array)
    assert not np.shares_memory(copy, array) and copy.flags.c_contiguous
    np.testing.assert_array_equal(copy, array, strict=True)


async def test_a_cancelled_copy_stops_between_pieces_and_never_ran_on_the_loop(monkeypatch):
    copied, copy, token = [], np.copyto, trio.lowlevel.current_trio_token()

    def cancelling(target, source):
        copied.append((threading.current_thread(), target.nbytes))
        trio.from_thread.run_sync(scope.cancel, trio_token=token)
        copy(target, source)

    monkeypatch.setattr(np, "copyto", cancelling)
    with trio.CancelScope() as scope:
        await copying.copy_of(np.tile(NUMBERS, 4))
    assert scope.cancelled_caught
    threads, sizes = zip(*copied, strict=True)
    assert sum(sizes) < 2 * copying.ON_THE_LOOP and threading.current_thread() not in threads
