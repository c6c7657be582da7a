"""The preference list, pins, and placement by measured time."""

import json

import numpy as np
import pytest

import trinn
from tests.compiler.plans import assert_right, loaded, placed, reasons
from tests.doubles import Eager, chain, dense, fork, named, sample
from trinn import graph as g
from trinn.testing import SimulatedBackend


def classifier():
    x = g.placeholder("x", np.float32, [1, 4])
    hidden = dense(x, "layer")
    with named("act", "Relu"):
        hidden = g.relu(hidden)
    with named("head", "Softmax"):
        return g.Graph([x], {"y": g.softmax(hidden)}, name="net")


async def test_each_node_falls_back_by_itself_and_keeps_every_refusal():
    async with loaded(classifier(), [Eager("a", refuses=["Softmax"]), Eager("b", refuses=["Soft"])]) as model:
        assert placed(model) == [("MatMul+Map(max)", "a"), ("Softmax", "reference")]
        assert reasons(model)["Softmax"] == "not a: no Softmax here; not b: no Softmax here"
        assert "not a: no Softmax here" in str(model.explain())
        await assert_right(model, classifier(), {"x": sample()})


async def test_a_backend_that_refuses_an_epilogue_keeps_its_anchor():
    async with loaded(classifier(), [Eager("a", refuses=["MatMul+", "Map"])]) as model:
        assert placed(model) == [("MatMul", "a"), ("Map(max)", "reference"), ("Softmax", "a")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"backends": ["b"]}, "bb"),
        ({"pins": {"MatMul": "b"}}, "ba"),
        ({"pins": {"head": "b"}}, "ab"),
        ({"pins": {"Softmax": "a", "head": "b"}}, "ab"),
        ({"pins": {"MatMul": "b", "Relu": "a"}}, "baa"),
        ({"pins": {"act": "b"}}, "aba"),
        ({"pins": {"head": "b"}, "backends": ["a"], "fallback": False}, "ab"),
    ],
)
async def test_pins_by_type_and_by_name(options, expected):
    async with loaded(classifier(), [Eager("a"), Eager("b")], **options) as model:
        assert "".join(backend for _, backend in placed(model)) == expected
        await assert_right(model, classifier(), {"x": sample()})


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"pins": {"Matmul": "a"}}, trinn.UnsupportedError, 'net: the pin "Matmul" .* did you mean "MatMul"'),
        (
            {"pins": {"head": "a"}},
            trinn.UnsupportedError,
            'pin of "head" to a cannot be met: no Softmax here',
        ),
        ({"fallback": False}, trinn.UnsupportedError, 'net: Softmax "head": not a: no Softmax here'),
        ({"pins": {"head": "npu"}}, trinn.DeviceError, 'no backend "npu"; it has a, reference'),
        ({"backends": ["cpu"]}, trinn.DeviceError, 'no backend "cpu"'),
    ],
)
async def test_what_cannot_be_placed_is_an_error(options, kind, message):
    async with trinn.open_runtime(backends=[Eager("a", refuses=["Softmax"])]) as runtime:
        with pytest.raises(kind, match=message):
            await runtime.load(classifier(), **options)


def host_and_device(transfer, device_cost=1e-3):
    return [SimulatedBackend("host", cost=5e-3), SimulatedBackend("gpu", cost=device_cost, transfer=transfer)]


@pytest.mark.parametrize(("transfer", "winner"), [(1e-3, "gpu"), (50e-3, "host")])
async def test_measured_placement_weighs_transfers(autojump_clock, transfer, winner):
    async with loaded(chain(6), host_and_device(transfer), placement="measured") as model:
        assert {backend for _, backend in placed(model)} == {winner}
        assert reasons(model)["MatMul"] == "one backend is quickest overall: 5 ms on host, 1 ms on gpu"
        await assert_right(model, chain(6), {"x": sample()})


async def test_measured_placement_spreads_branches_over_devices(autojump_clock):
    async with loaded(fork(), host_and_device(1e-4, 5e-3), placement="measured") as model:
        homes = {
            each.sources[0].name: a.backend
            for a in model.explain().actors
            for each in a.operations
            if each.sources
        }
        assert homes["left0"] == homes["left1"] != homes["right0"] == homes["right1"]
        await assert_right(model, fork(), {"x": sample()})


async def test_measured_placement_obeys_pins(autojump_clock):
    async with loaded(
        chain(6), host_and_device(1e-3), placement="measured", pins={"chain5": "host"}
    ) as model:
        assert placed(model)[-3:] == [("MatMul", "gpu"), ("Download", "gpu"), ("MatMul", "host")]


async def test_timing_writes_to_no_array_that_has_been_freed(tmp_path, monkeypatch):
    x = g.placeholder(
        "x", np.float32, [10 << 20]
    )  # the C library unmaps so large an array, so this would crash
    async with trinn.open_runtime(backends=["cpu", Eager()]) as runtime:
        monkeypatch.setenv("TRINN_CACHE", str(tmp_path))
        model = await runtime.load(g.Graph([x], {"y": -x}), placement="measured")
        assert ((await model.run(np.ones(10 << 20, np.float32)))["y"] == -1).all()


async def test_a_profile_needs_no_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRINN_CACHE", str(tmp_path / "file" / "cache"))
    async with loaded(chain(3), [Eager("a"), Eager("b")], placement="measured") as model:
        await assert_right(model, chain(3), {"x": sample()})


async def test_the_profile_is_cached_for_each_device_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("TRINN_CACHE", str(tmp_path))

    async def steps_timed():
        backends = [Eager("a"), Eager("b", host_memory=False)]
        async with loaded(chain(3), backends, placement="measured") as model:
            timed = [len(backend.ran) for backend in backends]
            await assert_right(model, chain(3), {"x": sample()})
        return timed

    assert all(await steps_timed())
    files = {json.loads(path.read_text())["device"][0]: path for path in (tmp_path / "profiles").iterdir()}
    stored = json.loads(files["a"].read_text())
    assert (sorted(files), stored["format"], len(stored["timings"])) == (["a", "b"], 1, 1)
    assert await steps_timed() == [0, 0]
    for damage in (
        "{",
        "[]",
        json.dumps(stored | {"format": 0}),
        json.dumps(stored | {"timings": {"k": [1]}}),
    ):
        files["a"].write_text(damage)
        again = await steps_timed()
        assert again[0] and not again[1]
    monkeypatch.setattr("importlib.metadata.version", lambda name: "a later release")
    assert all(await steps_timed())
