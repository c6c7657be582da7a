"""Large arrays are copied by several threads."""

import threading

import numpy as np
import pytest

import trinn
from trinn import graph
from trinn.actors import copying

NUMBERS = np.arange(7 * 11 * 13, dtype=np.float32).reshape(7, 11, 13)


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "trinn-copy"]


@pytest.fixture(autouse=True)
def small_shares(monkeypatch):
    monkeypatch.setattr(copying, "BYTES_PER_THREAD", 64)
    monkeypatch.setattr(copying, "HEAD_START", 100)
    monkeypatch.setattr(copying, "MOST_THREADS", 3)
    monkeypatch.setattr(copying, "IDLE_SECONDS", 1e-4)
    yield
    for thread in helpers():
        thread.join()


@pytest.mark.parametrize(
    "array",
    [NUMBERS, NUMBERS.T, NUMBERS[::2], NUMBERS.astype(">f4"), NUMBERS[:0], NUMBERS[0, 0, 1, ...]],
    ids=["plain", "transposed", "strided", "big-endian", "empty", "scalar"],
)
def test_every_element_arrives(array):
    target = np.full(array.shape, np.nan, np.float32)
    copying.copy_into(target, array)
    np.testing.assert_array_equal(target, array)
    copy = copying.copy_of(array)
    assert not np.shares_memory(copy, array)
    np.testing.assert_array_equal(copy, array, strict=True)


def test_helpers_that_are_ending_lose_no_work():
    for number in range(500):
        np.testing.assert_array_equal(copying.copy_of(NUMBERS + number), NUMBERS + number)


async def test_no_helper_outlives_a_runtime(monkeypatch):
    monkeypatch.setattr(copying, "IDLE_SECONDS", 60)
    x = graph.placeholder("x", np.float32, NUMBERS.shape)
    async with trinn.open_runtime(backends=["reference"]) as runtime:
        await (await runtime.load(graph.Graph([x], {"y": -x}))).run(NUMBERS)
        assert helpers()
    assert not helpers()
