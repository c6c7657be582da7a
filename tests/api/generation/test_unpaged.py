"""Callers with caches of their own, on a device that ends a task only when the test says so."""

import weakref
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import trio

import trinn
from benchmarks.judge import Judge
from tests.api.generation.test_models import encoded, write_translator
from tests.bridges.support import eventually
from tests.decoders import START, VOCABULARY, byte_tokenizer, collect, plain
from tests.doubles import Call, Eager, Puppet, settle, shuffle
from trinn.actors.generation.scheduler import MOST_SEQUENCES


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    return write_translator(tmp_path_factory.mktemp("translator"), is_merged=True)


@pytest.fixture
async def loaded(translator):
    """A runtime, its device, and a list with the only reference to a generator."""
    async with trinn.open_runtime(backends=[device := Puppet()]) as runtime:
        yield runtime, device, [await runtime.load_generator(translator)]


@asynccontextmanager
async def streaming(device, generator):
    """A stream whose encoder has run."""
    async with AsyncExitStack() as stack:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(shuffle, [device], 0)
            stream = await stack.enter_async_context(generator.generate([1], ignore_eos=True))
            nursery.cancel_scope.cancel()
        yield stream


async def give_up_waiting(device, stream):
    """Wait for the next token until its step is on the device."""
    async with trio.open_nursery() as nursery:
        nursery.start_soon(anext, stream)
        await eventually(lambda: device.jobs)
        await settle()
        nursery.cancel_scope.cancel()
    await settle()


async def test_a_step_outlasts_cancelled_waits(loaded):
    (_, device, (generator,)), tokens = loaded, []
    async with streaming(device, generator) as stream:
        for count in (1, 2, 3):
            for _ in range(2):
                await give_up_waiting(device, stream)
            await device.drain()
            assert generator.statistics().tokens_computed == count
            tokens.append(await anext(stream))
    Judge(plain(has_past=False, encoder=True)).check([START], tokens, encoder_hidden_states=encoded([1]))


async def test_the_next_wait_gets_the_error_of_a_step(loaded):
    _, device, (generator,) = loaded
    async with streaming(device, generator) as stream:
        await give_up_waiting(device, stream)
        await device.step(error=RuntimeError("on fire"))
        with pytest.raises(trinn.KernelError, match=r"^decoder_model_merged\.onnx: (?!decoder).*on fire"):
            await anext(stream)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("read", [0, 2])
@pytest.mark.parametrize("ending", ["left", "failed", "closed"])
async def test_a_step_that_nobody_waits_for_ends_with_its_block(ending, read, loaded, nursery):
    runtime, device, generators = loaded
    async with streaming(device, generators[0]) as stream:
        for _ in range(read):
            await give_up_waiting(device, stream)
            await device.drain()
            await anext(stream)
        await give_up_waiting(device, stream)
        if ending == "failed":
            await device.step(error=RuntimeError())
        elif ending == "closed":
            nursery.start_soon(generators[0].aclose)
            await settle()
    await settle()
    assert all(job.cancelled for job in device.jobs)
    await device.drain()
    assert generators[0].statistics().tokens_computed == read
    assert runtime.statistics().backends["puppet"].live_bytes == 0
    engine = weakref.ref(generators.pop()._engine)
    del stream
    await eventually(lambda: not device.buffers and engine() is None)


async def test_a_reader_gets_closed_error_whenever_another_task_leaves_the_block(nursery, tmp_path):
    all_but_a = list(set(range(VOCABULARY)) - {byte_tokenizer().token_to_id("a")})
    folder = write_translator(tmp_path, is_merged=True, suppress_tokens=all_but_a)
    async with trinn.open_runtime(backends=[Eager()]) as runtime:
        generator = await runtime.load_generator(folder)
        for checkpoints in range(30):
            async with generator.generate([1], stop="a" * 99) as stream:  # so each token is held back
                reader = Call(nursery, anext, stream)
                for _ in range(checkpoints):
                    await trio.lowlevel.checkpoint()
            await eventually(lambda reader=reader: reader.done)
            assert isinstance(reader.error, trinn.ClosedError)


async def test_callers_that_wait_for_the_encoder_count_towards_max_waiting(nursery, translator):
    async with trinn.open_runtime(backends=[device := Puppet()]) as runtime:
        generator = await runtime.load_generator(translator, max_waiting=1)
        calls = [Call(nursery, collect, generator, [1]) for _ in range(MOST_SEQUENCES + 3)]
        await eventually(lambda: device.jobs)
        await settle()
        assert [type(call.error) for call in calls if call.done] == [trinn.OverloadedError] * 2
        assert generator.statistics().sequences_waiting == MOST_SEQUENCES + 1
        for call in calls:
            call.scope.cancel()
        await device.drain()
        with pytest.raises(trinn.InputError):
            await collect(generator, [])
        assert generator.statistics().sequences_waiting == 0
