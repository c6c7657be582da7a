"""Callers with caches of their own, on a device that ends a task only when the test says so."""

import pytest

import trinn
from tests.api.generation.test_models import write_translator
from tests.bridges.support import eventually
from tests.decoders import collect
from tests.doubles import Call, Puppet, settle
from trinn.actors.generation.scheduler import MOST_SEQUENCES


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    return write_translator(tmp_path_factory.mktemp("translator"), is_merged=True)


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
