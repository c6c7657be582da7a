"""Large outputs that a GPU writes straight into the caller's array."""

import gc
import os

import numpy as np
import pytest
import trio.testing

import trinn
from tests.bridges.support import eventually
from trinn import graph as g
from trinn.actors import loans
from trinn.actors.tensor_manager import IDLE_SECONDS
from trinn.backends.cuda.library import OUT_OF_MEMORY

pytestmark = pytest.mark.cuda

SIZE = 1 << 18


def doubling():
    x = g.placeholder("x", np.float32, ["size"])
    return g.Graph([x], {"y": x * 2})


async def doubled(model, number, size=SIZE):
    y = (await model.run(np.full(size, number, np.float32)))["y"]
    assert y.shape == (size,)
    assert (y == 2 * number).all()
    return y


def is_lent(array):
    return not array.flags.owndata


@pytest.fixture
async def model():
    async with trinn.open_runtime(backends=["cuda"]) as runtime:
        model = await runtime.load(doubling(), fallback=False)
        assert not is_lent(await doubled(model, 0))
        yield model


async def test_pages_serve_again_only_once_every_view_is_gone(model):
    first = await doubled(model, 1)
    address, view = first.ctypes.data, memoryview(first[5:][::2])
    del first
    second = await doubled(model, 2)
    assert is_lent(second)
    assert (view[0], second.ctypes.data != address) == (2, True)
    del view
    assert (await doubled(model, 3)).ctypes.data == address
    assert (second == 4).all()


async def test_outputs_are_the_callers_for_good():
    async with trinn.open_runtime(backends=["cuda"]) as runtime:
        model = await runtime.load(doubling(), fallback=False)
        kept = [await doubled(model, number) for number in range(loans.MOST_BLOCKS + 3)]
    del model, runtime
    gc.collect()
    assert sum(map(is_lent, kept)) == loans.MOST_BLOCKS
    for number, output in enumerate(kept):
        output += 1
        assert (output == 2 * number + 1).all()


async def test_pages_serve_a_somewhat_smaller_output_but_no_larger_one(model):
    for size in 4 * SIZE, 3 * SIZE, 5 * SIZE:
        await doubled(model, 0, size)
    lent = [(await doubled(model, 1, size * SIZE)).ctypes.data for size in (4, 3, 5)]
    assert lent[0] == lent[1] != lent[2]


async def test_nothing_is_lent_under_a_memory_limit():
    async with trinn.open_runtime(backends=["cuda"], memory_limit=1 << 30) as runtime:
        model = await runtime.load(doubling(), fallback=False)
        assert not any([is_lent(await doubled(model, number)) for number in range(3)])


async def test_outputs_are_copied_if_nothing_can_be_pinned(fake_cuda, model):
    fake_cuda.failures["cuMemHostRegister_v2"] = OUT_OF_MEMORY
    assert not is_lent(await doubled(model, 1))


async def test_a_lull_unpins_what_the_caller_keeps(fake_cuda, mock_clock, model):
    kept = await doubled(model, 1)
    assert kept.ctypes.data in fake_cuda.alive
    for _ in range(2):
        mock_clock.jump(IDLE_SECONDS)
        await trio.testing.wait_all_tasks_blocked()
    mock_clock.rate = 1  # the device's thread may hold the pin a moment longer
    await eventually(lambda: kept.ctypes.data not in fake_cuda.alive)
    assert (kept == 2).all()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_forked_child_keeps_its_outputs(model):
    output, (reader, writer) = await doubled(model, 1), os.pipe()
    if not (child := os.fork()):
        os.read(reader, 1)
        os._exit(int((output != 2).any()))
    del output
    await doubled(model, 5)
    os.write(writer, b".")
    for end in reader, writer:
        os.close(end)
    assert os.waitpid(child, 0)[1] == 0
