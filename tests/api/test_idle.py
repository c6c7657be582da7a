"""A runtime with nothing to do does nothing."""

import threading
import time

import pytest
import trio

import trinn
from tests.doubles import chain, sample, settle
from tests.support import OPENCL


class Steps(trio.abc.Instrument):
    def __init__(self):
        self.tasks = set()

    def before_task_step(self, task):
        self.tasks.add(task.name)


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="threads have no clocks here")
@pytest.mark.parametrize("backend", ["cpu", OPENCL])
async def test_every_thread_and_actor_comes_to_rest(backend):
    before = set(threading.enumerate())
    async with trinn.open_runtime(backends=[backend], threads=2) as runtime:
        model = await runtime.load(chain(3), granularity="op")
        await model.run_all([sample()] * 8)
        threads = [thread for thread in set(threading.enumerate()) - before if "trinn" in thread.name]
        clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threads]
        assert clocks

        async def is_at_rest():
            await settle()
            started = list(map(time.clock_gettime_ns, clocks))
            trio.lowlevel.add_instrument(steps := Steps())
            await trio.sleep(0.2)
            trio.lowlevel.remove_instrument(steps)
            actors = [name for name in steps.tasks if name.startswith("trinn ")]
            return not actors and started == list(map(time.clock_gettime_ns, clocks))

        with trio.fail_after(60):
            while not await is_at_rest():
                pass
