"""Tunings: how they are found, kept and used."""

import hashlib
import json

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import trinn
from tests.backends.gpu.test_limits import BY_NAME, LARGE_GPU, launches_of, limit_kernels
from tests.doubles import chain
from trinn.backends.caching import read_entry, write_entry
from trinn.backends.gpu import tuner
from trinn.backends.gpu.tiles import PLAIN_TILES, Problem, Tile, Tiling, WarpgroupTile
from trinn.backends.gpu.tunings import FORMAT, load_tunings, save_tunings, tunings_path
from trinn.backends.opencl import OpenCLBackend
from trinn.backends.opencl.driver import OpenCLDriver
from trinn.cli.app import main
from trinn.testing.harness import opened
from trinn.testing.suite import check

PROBLEM = Problem(1, 65, 67, 33)
TILING = Tiling(Tile(16, 32, 32, 1, 1), 1)


@pytest.fixture
def path(opencl_device, monkeypatch, tmp_path):
    monkeypatch.setenv("TRINN_CACHE", str(tmp_path))
    return tunings_path(OpenCLDriver(opencl_device))


def test_a_backend_uses_the_saved_tiling(opencl_device, path):
    save_tunings(path, {PROBLEM: TILING})
    case = BY_NAME["matmul-65x33x67"]
    with opened(OpenCLBackend(opencl_device)) as bench:
        (launch,) = launches_of(bench, case)
        assert TILING.tile.macros.items() <= dict(launch.source.macros).items()
        assert check(bench, case, gaps=False) is None


def test_a_driver_without_warpgroups_keeps_the_tunings_of_its_twin(opencl_device, path):
    problem = Problem(1, 512, 512, 512, half=True, tensor_cores=True, warpgroups=True)
    twin = {problem: Tiling(WarpgroupTile(64, 128, 64, 4), 1)}
    save_tunings(path, twin)
    with opened(tuner.Tuner(OpenCLDriver(opencl_device), "opencl")) as bench:
        bench.backend.save([tuner.Trial(PROBLEM, TILING, {TILING: 1.0})])
    assert load_tunings(path, LARGE_GPU) == twin | {PROBLEM: TILING}


def test_the_tunings_of_the_first_release_are_used_and_carried_over(opencl_device, path, tmp_path):
    stored = b"""{"format": 1, "tunings": [{"problem": {"batch": 1, "rows": 65, "columns": 67, "depth": 33,
        "windowed": false, "half": false, "tensor_cores": false},
        "tile": [16, 32, 32, 1, 1], "slices": 1}]}"""
    (tmp_path / "opencl").mkdir()
    (tmp_path / "opencl" / f"tunings-{'a' * 32}.dat").write_bytes(hashlib.sha256(stored).digest() + stored)
    with opened(tuner.Tuner(OpenCLDriver(opencl_device), "opencl")) as bench:
        (launch,) = launches_of(bench, BY_NAME["matmul-65x33x67"])
        assert TILING.tile.macros.items() <= dict(launch.source.macros).items()
        bench.backend.save([])
    assert load_tunings(path, LARGE_GPU) == {PROBLEM: TILING}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda contents: contents | {"format": FORMAT + 1},
        lambda contents: (
            contents | {"tunings": [contents["tunings"][0] | {"tile": list(Tile(7, 7, 7, 1, 1))}]}
        ),
        lambda contents: contents | {"tunings": [{"problem": 1}]},
        lambda contents: [],
    ],
    ids=["format", "unknown-tile", "entry", "list"],
)
def test_tunings_that_are_not_understood_are_ignored(path, spoil):
    save_tunings(path, {PROBLEM: TILING})
    assert load_tunings(path, LARGE_GPU) == {PROBLEM: TILING}
    write_entry(path, json.dumps(spoil(json.loads(read_entry(path)))).encode())
    assert load_tunings(path, LARGE_GPU) == {}


@pytest.mark.parametrize(("seconds", "wins"), [(0.5, True), (0.99, False)])
def test_only_a_clear_gain_displaces_the_default(seconds, wins):
    default = Tiling(PLAIN_TILES[0], 1)
    assert (tuner.Trial(PROBLEM, default, {default: 1.0, TILING: seconds}).best == TILING) is wins


def test_the_command_times_products_and_keeps_earlier_tunings(path, monkeypatch, capsys, tmp_path):
    a, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "ay")
    b = numpy_helper.from_array(np.ones((24, 40), np.float32), "b")
    network = helper.make_graph([helper.make_node("MatMul", ["a", "b"], ["y"])], "product", [a], [y], [b])
    source = tmp_path / "product.onnx"
    source.write_bytes(helper.make_model(network).SerializeToString())
    monkeypatch.setattr(tuner, "tilings", lambda *problem, spares: [TILING])  # each tile is a program
    save_tunings(path, {PROBLEM: TILING})
    assert main(["tune", str(source), "--shape", "a=39,24"]) == 0
    assert "1 x 39 x 40 x 24" in capsys.readouterr().out
    saved = [Problem(**entry["problem"]) for entry in json.loads(read_entry(path))["tunings"]]
    assert saved == [PROBLEM, Problem(1, 39, 40, 24)]


async def test_a_trial_needs_nothing_of_the_request_that_showed_its_sizes(opencl_device, monkeypatch):
    monkeypatch.setattr(tuner, "tilings", lambda *problem, spares: [TILING, TILING._replace(slices=2)])
    device = tuner.Tuner(OpenCLDriver(opencl_device), "opencl")
    async with trinn.open_runtime(backends=[device]) as runtime:
        model = await runtime.load(chain(1, shape=("rows", 40)))
        await model.run(np.ones((39, 40), np.float32))
        await model.aclose()
        trial = device.trial(Problem(1, 39, 40, 40))
    assert len(trial.seconds) == 3 and min(trial.seconds.values()) > 0


def test_a_tiling_that_the_driver_refuses_is_not_timed(opencl_device, monkeypatch):
    refused = Tiling(Tile(64, 64, 16, 1, 1), 1)
    monkeypatch.setattr(tuner, "tilings", lambda *problem, spares: [refused, TILING])
    limit_kernels(monkeypatch, lambda threads: 64)
    with opened(tuner.Tuner(OpenCLDriver(opencl_device), "opencl")) as bench:
        check(bench, BY_NAME["matmul-65x33x67"], gaps=False)
        trial = bench.backend.trial(PROBLEM)
    assert set(trial.seconds) == {trial.default, TILING}


def test_only_a_gpu_can_be_tuned(capsys):
    assert main(["tune", "unread.onnx", "--backend", "cpu"]) == 2
    assert "only OpenCL" in capsys.readouterr().err
