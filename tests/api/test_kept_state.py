"""State stays on its device in models that have cuts, containers or defaults."""

import numpy as np
import pytest
import trio

import trinn
from tests.doubles import Call, Eager, Puppet, sample, settle
from tests.graph.onnx.test_programs import parse
from trinn.api import specialising
from trinn.api.variants import VARIANTS_KEPT

STATE = 5, 3


class Counting(Eager):
    """Counts the transfers of tensors that have the state's shape."""

    def __init__(self):
        super().__init__(host_memory=False)
        self.moves = 0

    def launch(self, task, after, *, report):
        self.moves += sum(s.name in ("Upload", "Download") and s.inputs[0].shape == STATE for s in task)
        return super().launch(task, after, report=report)


def model_of(body, inputs="float[A, B] x", outputs="float[] y", constants=""):
    return parse(f"g ({inputs}, float[5, 3] s) => ({outputs}, float[5, 3] next) {constants} {{ {body} }}")


CUT = "q = Squeeze(x) y = Softmax<axis = 0>(q)"
AFTER_THE_CUT = model_of(f"{CUT} most = ReduceMax<keepdims = 0>(y) next = Add(s, most)")
X = {"x": sample(1, 4)}
MODELS = {
    "before a cut": (model_of(f"{CUT} next = Cos(s)"), X),
    "after a cut": (AFTER_THE_CUT, X),
    "on both sides": (
        model_of("next = Cos(s) q = Squeeze(x) p = Softmax<axis = 0>(q) y = MatMul(next, p)"),
        {"x": sample(1, 3)},
    ),
    "between two cuts": (
        model_of("""q = Squeeze(x) p = Softmax<axis = 0>(q) most = ReduceMax<keepdims = 0>(p)
            next = Add(s, most) r = Squeeze(p) y = Softmax<axis = 0>(r)"""),
        {"x": sample(2, 4)},
    ),
    "behind containers": (
        model_of(
            "next = Cos(s) y = Identity(x) said = Identity(words) perhaps = Identity(maybe)",
            "seq(float[N]) x, string[N] words, optional(float[2]) maybe",
            "seq(float[N]) y, string[N] said, optional(float[2]) perhaps",
        ),
        {"x": [sample(2), sample(70_000)], "words": ["a", "b"], "maybe": None},
    ),
    "a default": (model_of("y = Neg(x) next = Cos(s)", constants=f"<float[5, 3] s = {{{'1, ' * 14}1}}>"), X),
}


def live_bytes(runtime):
    return runtime.statistics().backends["puppet"].live_bytes


async def check_step(model, handle, feeds, state):
    """Compare a handle's step with a plain request, and give the next state."""
    expected = await model.run(feeds | {"s": state})
    state = expected.pop("next")
    np.testing.assert_equal(await handle.run(feeds), expected)
    return state


def state_of(handle):
    return (
        np.array(handle._state.current[len(handle.inputs)].buffer.handle[:60]).view(np.float32).reshape(STATE)
    )


@pytest.mark.parametrize(("source", "feeds"), MODELS.values(), ids=MODELS)
async def test_state_is_uploaded_once_and_never_downloaded(source, feeds):
    async with trinn.open_runtime(backends=[device := Counting()]) as runtime:
        model, state = await runtime.load(source), sample(*STATE)
        async with model.stateful({"s": "next"}, initial={"s": state}) as handle:
            results = [await handle.run(feeds) for _ in range(4)]
            assert device.moves == 1
            for outputs in results:
                expected = await model.run(feeds | {"s": state})
                state = expected.pop("next")
                np.testing.assert_equal(outputs, expected)
            np.testing.assert_array_equal(state_of(handle), state)
        await settle()
        assert not live_bytes(runtime)


RESHAPING = model_of(
    "r = Reshape(x, sizes) y = Softmax<axis = 0>(r) top = ReduceMax<keepdims = 0>(y) next = Add(s, top)",
    "float[4] x, int64[N] sizes",
)
RANKS = [{"x": sample(4), "sizes": np.array([4] + [1] * ones)} for ones in range(VARIANTS_KEPT + 3)]


@pytest.mark.parametrize("steps", [0, len(RANKS)])
async def test_state_outlives_its_variant_but_not_its_model(steps):
    async with trinn.open_runtime(backends=[device := Counting()]) as runtime:
        model, state = await runtime.load(RESHAPING), np.zeros(STATE, np.float32)
        handle = model.stateful({"s": "next"})
        state = await check_step(model, handle, RANKS[0], state)
        for feeds in RANKS[1:]:
            await model.run(feeds | {"s": state})
        for feeds in RANKS[:steps]:
            state = await check_step(model, handle, feeds, state)
        np.testing.assert_array_equal(state_of(handle), state)
        assert len(list(model._compiled.caches[0])) == VARIANTS_KEPT
        await model.aclose()
        assert not device.buffers and not runtime._system.manager.ledger.accounts


async def test_state_keeps_no_weights_on_a_device_that_is_full():
    class Small(Counting):
        def store(self, array):
            if array.size == 16 and any(buffer.nbytes == array.nbytes for buffer in weights & self.buffers):
                raise MemoryError
            buffer = super().store(array)
            weights.add(buffer)
            return buffer

    source = model_of(
        """r = Reshape(x, sizes) p = Softmax<axis = -1>(r) y = MatMul(p, w)
        top = ReduceMax<keepdims = 0>(y) next = Add(s, top)""",
        "float[4] x, int64[N] sizes",
        constants=f"<float[4, 4] w = {{{', '.join(map(str, range(16)))}}}>",
    )
    weights, state = set(), np.zeros(STATE, np.float32)
    async with trinn.open_runtime(backends=[Small()]) as runtime:
        model = await runtime.load(source)
        handle = model.stateful({"s": "next"})
        for sizes in [1, 4], [1, 1, 4], [1, 4]:
            state += (await handle.run({"x": sample(4), "sizes": np.array(sizes)}))["y"].max()
            assert len(list(model._compiled.caches[0])) == 1
        np.testing.assert_allclose(state_of(handle), state, rtol=1e-6)


async def test_state_whose_contents_choose_a_variant_is_downloaded():
    source = parse("""g (float[2, 3] x, int64[1] axes) => (float[] y, int64[1] next) <int64[1] one = {1}> {
        next = Sub(one, axes) y = ReduceSum<keepdims = 0>(x, axes) }""")
    async with trinn.open_runtime(backends=[Counting()]) as runtime:
        handle, x = (await runtime.load(source)).stateful({"axes": "next"}), sample(2, 3)
        for axis in (0, 1, 0):
            np.testing.assert_allclose((await handle.run(x))["y"], x.sum(axis), rtol=1e-6)


async def test_closing_a_model_between_two_downloads_frees_no_state_too_early(monkeypatch):
    source = parse(f"""g (float[A, B] x, float[2] s, float[2] t) => (float[] y, float[2] ns, float[2] nt) {{
        {CUT} ss = Softmax(s) st = Softmax(t) ns = Neg(ss) nt = Neg(st) }}""")
    device, host = Eager("device", host_memory=False, refuses=["Softmax"]), Eager()
    async with trinn.open_runtime(backends=[device, host]) as runtime:
        model = await runtime.load(source)
        await (handle := model.stateful({"s": "ns", "t": "nt"})).run(X)
        download = specialising.download

        async def download_and_close(*given):
            array = await download(*given)
            with trio.CancelScope(shield=True):
                await model.aclose()
            return array

        monkeypatch.setattr(specialising, "download", download_and_close)
        with pytest.raises(trinn.ClosedError):
            await handle.run(X)
        await settle()
        assert not device.buffers


async def test_under_a_memory_limit_no_variant_holds_state():
    async with trinn.open_runtime(backends=[Counting()], memory_limit=1 << 20) as runtime:
        handle = (await runtime.load(AFTER_THE_CUT)).stateful({"s": "next"})
        await handle.run(X)
        await settle()
        assert not live_bytes(runtime)


@pytest.mark.parametrize("name", ["before a cut", "on both sides", "between two cuts"])
@pytest.mark.parametrize("ending", ["cancel", "close"])
async def test_a_step_that_ends_early_at_any_point_keeps_nothing(nursery, name, ending):
    source, feeds = MODELS[name]

    async def reach_the_device(call):
        while not (device.jobs or call.done):
            await trio.sleep(0.001)  # a variant may be compiling

    for tasks in range(4):
        async with trinn.open_runtime(backends=[device := Puppet(host_memory=False)]) as runtime:
            handle = (await runtime.load(source)).stateful({"s": "next"})
            for most in (99, tasks):
                await reach_the_device(call := Call(nursery, handle.run, feeds))
                for _ in range(most):
                    if device.jobs:
                        await device.step()
                        await reach_the_device(call)
            before = live_bytes(runtime)
            call.scope.cancel() if ending == "cancel" else await handle.aclose()
            await device.drain()
            await handle.aclose()
            assert before and call.done and not live_bytes(runtime)
