"""Inputs, outputs and state are computed on where they lie, and stages hand tensors over on the device."""

import gc
import mmap
import weakref
from collections import Counter, defaultdict
from threading import get_ident

import numpy as np
import pytest
import trio

import trinn
from tests.doubles import Call, Eager, Puppet, chain, dense, sample, settle
from tests.graph.onnx.test_programs import parse
from tests.support import CUDA, OPENCL, interpret
from trinn import graph as g
from trinn.actors import loops, plan_runner, tensor_manager
from trinn.actors.borrowing import FEWEST_BYTES, borrow
from trinn.actors.copying import Copier
from trinn.actors.op_actor import OpActor
from trinn.graph.control import Iteration, loop

ROWS = FEWEST_BYTES // 8
"""Enough rows of four numbers to be borrowed."""


def roomy_array(seed=0):
    """An array that ends well before its page does."""
    whole = sample(ROWS + mmap.PAGESIZE, 4, seed=seed)
    start = (1024 - whole.ctypes.data) % mmap.PAGESIZE // 16
    return whole[start : start + ROWS]


@pytest.fixture
def copies(monkeypatch):
    """The shapes of the large inputs that are copied into an arena."""
    shapes = []

    class Noting(Copier):
        async def copy_into(self, target, source):
            shapes.append(target.shape)
            await super().copy_into(target, source)

        async def copy_of(self, array):
            return array.copy()

    monkeypatch.setattr(plan_runner, "Copier", Noting)
    return shapes


@pytest.mark.parametrize("granularity", ["op", "auto"])
async def test_large_arrays_are_read_and_written_where_they_lie(copies, granularity):
    x = g.placeholder("x", np.float32, [ROWS, 4])
    hidden = dense(g.reshape(g.slice_(x, [1], [3], [1]) * 2, [ROWS, 2]), "a")
    graph = g.Graph([x], {"y": g.concat([hidden, dense(x, "b")], 1), "z": g.softmax(hidden)})
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        model = await runtime.load(graph, granularity=granularity)
        feeds = [roomy_array(), np.asfortranarray(roomy_array(1)), roomy_array(2), roomy_array(3)]
        results = [await model.run(feed) for feed in feeds]
    assert copies == [(ROWS, 4)]
    for feed, outputs in zip(feeds, results, strict=True):
        for name, expected in interpret(graph, {"x": feed}).items():
            np.testing.assert_allclose(outputs[name], expected, rtol=1e-4, atol=1e-5)
            assert outputs[name].flags.owndata


@pytest.mark.parametrize("rows", [1, ROWS])
async def test_an_actor_is_sent_every_tensor_that_it_reads_but_its_weights(monkeypatch, rows):
    sent, send = defaultdict(set), OpActor.send

    def note(actor, delivery):
        sent[actor.operation.name] |= {*delivery.results.values(), *delivery.supplied.values()}
        send(actor, delivery)

    monkeypatch.setattr(OpActor, "send", note)
    async with trinn.open_runtime(backends=[device := Puppet()]) as runtime, trio.open_nursery() as nursery:
        model = await runtime.load(chain(3, shape=(rows, 4)), granularity="op")
        nursery.start_soon(model.run, sample(rows, 4))
        for _ in range(3):
            await settle()
            assert device.jobs[0].steps[0].inputs[0] in sent[device.jobs[0].name]
            await device.step()


async def test_no_task_keeps_a_callers_array_alive():
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        model = await runtime.load(chain(2, shape=(ROWS, 4)), granularity="op")
        feed = roomy_array()
        arrays = [weakref.ref(array) for array in (feed.base, (await model.run(feed))["y"])]
        del feed
        await settle()
        assert [array() for array in arrays] == [None, None]


def test_only_safe_memory_is_borrowed():
    array = roomy_array()
    assert borrow(array).address == array.ctypes.data
    to_the_end_of_a_page = array.base.reshape(-1)[
        : (-array.base.ctypes.data % mmap.PAGESIZE + ROWS * 16) // 4
    ]
    mapped = np.frombuffer(mmap.mmap(-1, 1 << 20), np.uint8)[:-1024]
    unsafe = [array[::2], array.view(">f4"), to_the_end_of_a_page, mapped, mapped[1:-3].view(np.float32)]
    unsafe += array.view(np.int32), array.view(np.int64)
    assert list(map(borrow, unsafe)) == [None] * len(unsafe)


def two_stages():
    """The product passes from one stage to the next, and so does the state, which the second stage writes."""
    x, state = (g.placeholder(name, np.float32, [20, 4]) for name in ("x", "state"))
    hidden = dense(x, "first") + state
    count = g.reduce(g.cast(g.elementwise("less", 0, x), np.int64), "max", [0, 1], keep_axes=True) + 2
    head = g.slice_(g.softmax(hidden), [0], g.reshape(count, [1]), [0])
    return g.Graph([x, state], {"y": head, "next": hidden + g.reduce(head, "sum", [0])})


def looping():
    x, weights = g.placeholder("x", np.float32, [20, 4]), g.placeholder("weights", np.float32, [4, 4])
    limit, shared = g.placeholder("limit", np.int64, []), g.softmax(weights)

    def body(iteration, carried, enter):
        return Iteration([g.matmul(value, enter(shared)) for value in carried])

    last, other = loop(body, [dense(x, "before"), x], limit=limit)
    return g.Graph([x, weights, limit], {"after": dense(last, "after"), "other": other})


@pytest.fixture(params=["own memory", OPENCL, CUDA])
async def watched(request):
    """A runtime, and a count of the transfers that its device has made, by name and type."""
    moves = Counter()

    def note(event):
        if event["cat"] == "kernel" and event["name"] in ("Upload", "Download"):
            moves[event["name"], event["args"]["output"]] += 1

    backend = Eager(host_memory=False) if request.param == "own memory" else request.param
    async with trinn.open_runtime(backends=[backend], trace=note) as runtime:
        yield runtime, moves
        await settle()
        gc.collect()
        await settle()
        assert not any(backend.live_bytes for backend in runtime.statistics().backends.values())


def assert_agree(outputs, expected):
    for name, array in outputs.items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-4, atol=1e-5, strict=True)


async def test_state_and_results_stay_on_the_device_across_stages(watched):
    (runtime, moves), graph, state = watched, two_stages(), np.zeros((20, 4), np.float32)
    model = await runtime.load(graph)
    assert {actor.stage for actor in model.explain().actors} == {0, 1}
    async with model.stateful({"state": "next"}) as handle:
        for step in range(4):
            moves.clear()
            expected = interpret(graph, {"x": sample(20, 4, seed=step), "state": state})
            assert_agree(await handle.run(sample(20, 4, seed=step)), expected)
            state = expected["next"]
    assert (moves["Upload", "float32 [20, 4]"], moves["Download", "float32 [20, 4]"]) == (1, 0)


@pytest.mark.parametrize("iterations", [0, 1, 7])
async def test_a_loop_carries_its_values_on_the_device(watched, iterations):
    runtime, moves = watched
    feeds = {"x": sample(20, 4), "weights": sample(4, 4), "limit": np.array(iterations)}
    assert_agree(await (await runtime.load(looping())).run(feeds), interpret(looping(), feeds))
    assert (moves["Upload", "float32 [20, 4]"], moves["Upload", "float32 [4, 4]"]) == (
        1 + bool(iterations),
        1,
    )
    assert moves["Download", "float32 [20, 4]"] == 1


@pytest.mark.parametrize("taken", [False, True])
async def test_a_value_for_a_later_stage_has_room_even_if_its_branch_is_not_taken(watched, taken):
    source = parse("""g (float[N, 4] x, float[4, 4] w, bool c, int64 k) => (float[N, 4] y) <bool yes = {1}> {
        p = MatMul(x, w)
        y = If(c) <
            then_branch = a () => (float[N, 4] last) { last = Loop(k, yes, p) <body =
                b (int64 i, bool go, float[N, 4] v) => (bool on, float[N, 4] u) {
                    on = Identity(go) u = Neg(v) }> },
            else_branch = e () => (float[N, 4] same) { same = Neg(x) }> }""")
    x, w = sample(5000, 4), sample(4, 4)
    outputs = await (await watched[0].load(source)).run({"x": x, "w": w, "c": taken, "k": 1})
    assert_agree(outputs, {"y": -(x @ w) if taken else -x})


@pytest.mark.parametrize("iterations", [2, 9])
async def test_only_a_large_scanned_value_is_stacked_in_a_thread(monkeypatch, iterations):
    threads, stack, x = [], np.stack, g.placeholder("x", np.float32, [1024])
    (scanned,) = loop(
        lambda iteration, carried, enter: Iteration([], scanned=[-enter(x)]), [], limit=g.constant(iterations)
    )
    async with trinn.open_runtime(backends=["cpu"]) as runtime:
        model = await runtime.load(g.Graph([x], {"y": scanned}))
        monkeypatch.setattr(loops, "ON_THE_LOOP", 8 * 4096)
        monkeypatch.setattr(np, "stack", lambda arrays: threads.append(get_ident()) or stack(arrays))
        outputs = await model.run(sample(1024))
    assert [thread == get_ident() for thread in threads] == [iterations == 2]
    np.testing.assert_array_equal(outputs["y"], np.tile(-sample(1024), (iterations, 1)))


async def test_a_policy_and_a_trace_see_the_download_of_a_loops_result():
    firings, events = [], []
    feeds = {"x": sample(20, 4), "weights": sample(4, 4), "limit": np.array(2)}
    options = {"policy": lambda firing: firings.append(firing) or 0, "trace": events.append}
    async with trinn.open_runtime(backends=[Eager(host_memory=False)], **options) as runtime:
        await (await runtime.load(graph := looping())).run(feeds)
    traced = [event["args"]["name"] for event in events if (event["cat"], event["ph"]) == ("firing", "b")]
    assert {firing.model for firing in firings} == {graph.name}
    assert traced == [firing.operation for firing in firings] and "Download" in traced


@pytest.mark.parametrize("limit", [None, 6000], ids=["too many requests", "a memory limit"])
async def test_tensors_go_through_the_host_where_holding_them_could_exhaust_memory(monkeypatch, limit):
    monkeypatch.setattr(tensor_manager, "MOST_HANDING_OVER", 2)
    device, feeds = Eager(host_memory=False), {"x": sample(20, 4), "state": sample(20, 4)}
    async with trinn.open_runtime(backends=[device], memory_limit=limit) as runtime:
        model = await runtime.load(two_stages())
        async with trio.open_nursery() as nursery:
            calls = [Call(nursery, model.run, feeds) for _ in range(20)]
    for call in calls:
        assert_agree(call.result, interpret(two_stages(), feeds))
    assert device.ran.count("Copy") == (
        0 if limit else 2 * 4
    )  # two tensors, out of one arena and into the next


@pytest.mark.parametrize("ending", ["cancel", "close"])
@pytest.mark.parametrize("steps", range(7))
async def test_a_tensor_that_is_handed_over_is_freed_only_once_the_device_is_done(nursery, steps, ending):
    device, feeds = Puppet(host_memory=False), {"x": sample(20, 4), "weights": sample(4, 4), "limit": 3}
    async with trinn.open_runtime(backends=[device]) as runtime:
        model = await runtime.load(looping())
        call = Call(nursery, model.run, feeds)
        for _ in range(steps):
            await device.step()
        await settle()
        if ending == "cancel":
            call.scope.cancel()
            await device.drain()
            assert runtime.statistics().backends["puppet"].live_bytes == 0
        closing = Call(nursery, model.aclose)
        await device.drain()
        assert closing.done and not device.buffers


async def test_state_on_a_device_is_never_copied_and_never_rebound(opencl_device, monkeypatch):
    async with trinn.open_runtime(backends=["opencl"]) as runtime:
        x, total = (g.placeholder(name, np.float32, [2]) for name in ("x", "total"))
        model = await runtime.load(g.Graph([x, total], {"next": total + x, "y": total * x}))
        handles = [model.stateful({"total": "next"}) for _ in range(3)]
        for handle in handles * 2:
            await handle.run([1, 1])
        for method in ("copy", "record"):
            monkeypatch.setattr(runtime._backends["opencl"], method, None)
        assert [(await handle.run([1, 1]))["y"][0] for handle in handles * 2] == [2, 2, 2, 3, 3, 3]


async def test_closing_a_handle_in_mid_step_releases_its_state_once(monkeypatch):
    """A second release would take the buffer from whichever handle had it by then."""
    released, take_back = Counter(), tensor_manager.TensorManager.take_back_tensor
    monkeypatch.setattr(
        tensor_manager.TensorManager,
        "take_back_tensor",
        lambda manager, tensor: released.update([tensor]) or take_back(manager, tensor),
    )
    x, total = (g.placeholder(name, np.float32, [2]) for name in ("x", "total"))
    async with trinn.open_runtime(backends=[Eager(host_memory=False)]) as runtime:
        model = await runtime.load(g.Graph([x, total], {"y": -x, "next": x + total}))
        handle = model.stateful({"total": "next"})

        async def close_meanwhile(*_):
            with trio.CancelScope(shield=True):
                await handle.aclose()

        await handle.run([1, 1])
        monkeypatch.setattr(Copier, "copy_into", close_meanwhile)
        with pytest.raises(trinn.ClosedError):
            await handle.run([1, 1])
        assert list(released.values()) == [1, 1]


def state_graphs():
    x, s, t = (g.placeholder(name, np.float32, ["rows", 4]) for name in "xst")
    hidden, table = dense(x, "a") + s, g.constant(sample(ROWS * 4))
    stacked, beside = g.concat([hidden, t * 2], 0), g.concat([hidden, dense(t, "b")], 1)
    results = {
        "one value thrice": (hidden, hidden, hidden),
        "swapped": (hidden + t, t, s),
        "reshaped": (x + s + t, g.reshape(g.reshape(hidden, [-1]), g.shape_of(x)), hidden),
        "a constant and an input": (g.reshape(x + s + t, [-1]) * table, g.reshape(table, g.shape_of(x)), x),
        "rows of an output": (stacked, hidden, g.slice_(stacked, [ROWS], [2 * ROWS], [0])),
        "columns": (g.softmax(beside), hidden, g.slice_(beside, [2], [6], [1])),
    }
    for name, outputs in results.items():
        yield pytest.param(g.Graph([x, s, t], dict(zip(["y", "ns", "nt"], outputs, strict=True))), id=name)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("graph", list(state_graphs()))
async def test_state_that_shares_bytes_survives_a_caller_who_overwrites_its_arrays(graph, on_device):
    state = {"s": sample(ROWS, 4, seed=8), "t": sample(ROWS, 4, seed=9)}
    async with trinn.open_runtime(backends=[Eager(host_memory=False) if on_device else "cpu"]) as runtime:
        model = await runtime.load(graph, granularity="op")
        handle = model.stateful({"s": "ns", "t": "nt"}, initial=state)
        for step in range(4):
            feed = roomy_array(step)
            expected, outputs = interpret(graph, {"x": feed.copy(), **state}), await handle.run(feed)
            assert_agree(outputs, expected)
            feed[...] = outputs["y"][...] = np.nan
            state = {"s": expected["ns"], "t": expected["nt"]}
