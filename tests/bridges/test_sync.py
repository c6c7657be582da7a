import inspect
import itertools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import trinn
from tests.bridges.support import ONES, PATIENCE, Witness, accumulator, doubler, endless, loops

FOREVER = 2**62


@pytest.fixture
def witness():
    return Witness()


@pytest.fixture
def runtime(witness):
    before = loops()
    with trinn.sync.open_runtime(backends=["reference"], policy=witness) as runtime:
        yield runtime
    assert set(loops()) <= set(before)


def reusing_one_buffer(count):
    buffer = np.empty_like(ONES)
    for value in range(count):
        buffer[...] = value
        yield buffer


def test_a_loop_that_waits_for_the_next_run_hears_every_other_call_in_order(runtime, monkeypatch):
    monkeypatch.setattr("trinn.bridges.portal.LINGER_SECONDS", 10 * PATIENCE)
    model, dropped = runtime.load(doubler()), runtime.load(doubler())
    model.run(ONES)
    del dropped
    assert runtime.statistics().models == 1
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda value: model.run(ONES * value)["y"][0, 0], range(300), timeout=PATIENCE)
        assert list(answers) == list(range(0, 600, 2))
    with pytest.raises(trinn.InputError):
        model.run(ONES[0])
    with model.stream([ONES] * 5) as results:
        assert [model.run(outputs["y"])["y"][0, 0] for outputs in results] == [4] * 5
    model.run(ONES)


def test_the_bridges_are_imported_on_first_use():
    script = """import sys, trinn
assert not {"trinn.aio", "trinn.sync", "trinn.ray"} & set(sys.modules)
trinn.aio.open_runtime, trinn.sync.open_runtime, trinn.ray.Predictor
assert not {"ray", "numba", "onnx"} & set(sys.modules) and not hasattr(trinn, "curio")"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("bridge", [trinn.sync, trinn.aio], ids=["sync", "aio"])
def test_every_public_name_has_a_twin_with_the_same_parameters(bridge):
    from trinn.api.stateful import Stateful
    from trinn.api.streams import Results

    pairs = [(trinn.open_runtime, bridge.open_runtime), (trinn.map, bridge.map)]
    for original in (trinn.Runtime, trinn.Model, Stateful, Results):
        for name in (name for name in vars(original) if not name.startswith("_")):
            twin = "close" if (name, bridge) == ("aclose", trinn.sync) else name
            pairs.append((getattr(original, name), getattr(getattr(bridge, original.__name__), twin)))
    for original, twin in pairs:
        if not isinstance(original, property):
            assert list(inspect.signature(twin).parameters) == list(inspect.signature(original).parameters)
            assert twin.__doc__


def test_a_model_runs_explains_itself_and_closes(runtime):
    with runtime.load(doubler()) as model:
        assert model.run(ONES, priority=1)["y"].tolist() == [[2] * 4]
        assert [outputs["y"][0, 0] for outputs in model.run_all(reusing_one_buffer(3))] == [0, 2, 4]
        assert (model.inputs[0].name, model.outputs[0].name, model.explain().name) == ("x", "y", "doubler")
        assert runtime.run_sync(divmod, 7, 2) == (3, 1)
        assert runtime.statistics().models == 1
    assert runtime.statistics().models == 0
    with pytest.raises(trinn.ClosedError):
        model.run(ONES)


def test_a_stream_copies_each_item_before_it_asks_for_the_next(runtime):
    with runtime.load(doubler()).stream(reusing_one_buffer(9), in_flight=3) as results:
        pairs = [(item[0, 0], outputs["y"][0, 0]) for item, outputs in results.with_inputs()]
    assert pairs == [(value, 2 * value) for value in range(9)]
    assert results.statistics().delivered == 9


def test_state_is_kept_and_reset(runtime):
    with runtime.load(accumulator()).stateful({"state": "next"}) as handle:
        assert handle.run([1])["total"] == 1
        with handle.stream([[2], [3]]) as results:
            assert [outputs["total"] for outputs in results] == [12, 123]
        handle.reset()
        assert handle.run([4])["total"] == 4


def test_single_errors_arrive_as_themselves(runtime):
    model = runtime.load(doubler())
    with pytest.raises(trinn.InputError):
        model.run(np.ones(3))
    with pytest.raises(trinn.InputError), model.stream([ONES, "bad"]) as results:
        list(results)
    with pytest.raises(ValueError, match="in_flight"), model.stream([], in_flight=0):
        pass
    with pytest.raises(ZeroDivisionError), trinn.sync.map(lambda x: 1 / x, [1, 0]) as results:
        list(results)
    with pytest.raises(KeyError), trinn.sync.open_runtime(backends=["reference"]):
        raise KeyError
    with pytest.raises(trinn.DeviceError), trinn.sync.open_runtime(backends=["abacus"]):
        pass


def test_many_threads_each_get_their_own_answers(runtime):
    plain, batched = runtime.load(doubler()), runtime.load(doubler(), batch=trinn.Batch(max_size=4))
    counter = runtime.load(accumulator())

    def work(digit):
        with counter.stateful({"state": "next"}) as handle:
            for step in range(8):
                assert (plain.run(ONES * step)["y"] == 2 * step).all()
                assert (batched.run(ONES * digit)["y"] == 2 * digit).all()
                assert runtime.statistics().models == 3
                total = handle.run([digit])["total"]
        return total

    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(work, range(1, 10))) == [11111111 * digit for digit in range(1, 10)]


def test_leaving_the_runtime_ends_what_other_threads_do(witness):
    with ThreadPoolExecutor(2) as pool:
        with trinn.sync.open_runtime(backends=["reference"], policy=witness) as runtime:
            model, opened = runtime.load(endless()), threading.Event()

            def consume():
                with model.stream([FOREVER]) as results:
                    opened.set()
                    next(results)

            calls = [pool.submit(model.run, FOREVER), pool.submit(consume)]
            witness.wait()
            assert opened.wait(PATIENCE)
        assert all(isinstance(call.exception(PATIENCE), trinn.ClosedError) for call in calls)
    for late in (lambda: model.run(1), model.stateful, lambda: runtime.load(doubler())):
        with pytest.raises(trinn.ClosedError):
            late()
    model.close()
    assert runtime.statistics().models == 0


def test_map_runs_as_many_calls_at_once_as_are_in_flight():
    together = threading.Barrier(50, timeout=PATIENCE)
    with trinn.sync.map(lambda item: (together.wait(), -item)[1], range(100), in_flight=50) as results:
        assert list(results) == [-item for item in range(100)]


def test_leaving_a_map_cancels_what_its_function_asks_of_a_model(runtime, witness):
    model, endings = runtime.load(endless()), []

    def function(_):
        for _ in range(2):
            with pytest.raises(trinn.ClosedError, match="stream") as caught:
                model.run(FOREVER)
            endings.append(caught.value)
        raise endings[0]

    with trinn.sync.map(function, itertools.count(), in_flight=1) as results:
        witness.wait()
    assert len(endings) == 2
    assert results.statistics().cancelled == 1
    assert model.run(3)["total"] == 3


def test_a_callback_that_waits_for_its_own_runtime_is_an_error_and_not_a_hang():
    def policy(firing):
        assert runtime.statistics().models == 1
        model.run(ONES)

    with trinn.sync.open_runtime(backends=["reference"], policy=policy) as runtime:
        model = runtime.load(doubler())
        with pytest.raises(RuntimeError, match="cannot wait"):
            model.run(ONES)


def test_a_function_in_run_sync_may_call_it_again_and_close_the_runtime():
    with trinn.sync.open_runtime(backends=["reference"], threads=1) as runtime:
        assert runtime.run_sync(runtime.run_sync, abs, -2) == 2
        runtime.run_sync(runtime.close)
        with pytest.raises(trinn.ClosedError):
            runtime.load(doubler())


INTERRUPTED = """
import asyncio, signal, threading, trinn, trio
from tests.bridges.support import Witness, endless, loops

signal.signal(signal.SIGINT, signal.default_int_handler)  # a parent in the background has it ignored
witness = Witness()
options = {"backends": ["reference"], "policy": witness}
threading.Thread(target=lambda: (witness.wait(), print("running", flush=True))).start()

def run():
    with trinn.sync.open_runtime(**options) as runtime:
        model = runtime.load(endless())
        try:
            model.run(2**62)
        finally:
            print(model.run(3)["total"][0])

def map():
    with trinn.sync.open_runtime(**options) as runtime:
        model = runtime.load(endless())
        try:
            with trinn.sync.map(model.run, [2**62] * 9) as results:
                next(results)
        finally:
            print(model.run(3)["total"][0])

async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)  # so that any signal wakes the loop
    async with trinn.aio.open_runtime(**options) as runtime:
        model = await runtime.load(endless())
        try:
            await model.run(2**62)
        finally:
            print((await model.run(3))["total"][0])

async def native():
    async with trinn.open_runtime(**options) as runtime:
        model = await runtime.load(endless())
        try:
            await model.run(2**62)
        finally:
            print((await model.run(3))["total"][0])

try:
    %s
except KeyboardInterrupt:
    print("interrupted", loops())
"""


def test_ctrl_c_as_the_loop_starts_leaves_no_thread(monkeypatch):
    start, started = threading.Thread.start, []

    def interrupted(thread):
        start(thread)
        started.append(thread)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trinn.sync.open_runtime(backends=["reference"])
    (thread,) = started
    thread.join(PATIENCE)
    assert not thread.is_alive()


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
@pytest.mark.parametrize("program", ["run()", "map()", "asyncio.run(main())", "trio.run(native)"])
def test_ctrl_c_cancels_the_call_and_leaves_the_model_usable(program):
    command = [sys.executable, "-W", "error", "-c", INTERRUPTED % program]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as child:
        try:
            assert child.stdout.readline() == "running\n"
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=PATIENCE) == ("3.0\ninterrupted []\n", "")
        finally:
            child.kill()
