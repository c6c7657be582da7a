"""What only the CUDA driver does: graphs, the context, its handles, and being the default."""

import gc
import json

import numpy as np
import pytest

import trinn
from tests.backends.cuda.fake import OUT_OF_MEMORY
from tests.backends.gpu.test_backend import Lookup, on_device, on_host
from tests.backends.gpu.test_limits import named
from tests.backends.gpu.test_requests import check_encoder, encoder, look_up
from tests.support import interpret
from trinn.backends import registry, vetting
from trinn.backends.cuda import CudaDriver, hopper
from trinn.backends.cuda.graphs import Graph
from trinn.backends.gpu import tuner
from trinn.backends.gpu.launches import ProgramSource
from trinn.backends.tensor import Tensor
from trinn.testing import suite
from trinn.testing.case import sample
from trinn.testing.harness import opened

pytestmark = pytest.mark.cuda


@pytest.fixture
def bench():
    with opened(registry.create("cuda", 1)) as bench:
        yield bench


@pytest.fixture
def launched(monkeypatch):
    """The graphs that have been launched, once for each time."""
    graphs, launch = [], Graph.launch
    monkeypatch.setattr(Graph, "launch", lambda graph, stream: (graphs.append(graph), launch(graph, stream)))
    return graphs


@named("matmul-65x33x67", "conv-3x3-wide", "attention-odd", "map-gelu", "resize-linear-corners")
def test_each_kind_of_argument_reaches_its_kernel(bench, case):
    assert suite.check(bench, case, gaps=True) is None


async def test_an_actor_is_one_graph_from_its_second_request_on(launched):
    feeds = sample(3, 1, 5, 16)
    async with trinn.open_runtime(backends=["cuda"]) as runtime:
        model = await runtime.load(encoder(5), fallback=False)
        plain = await runtime.load(encoder(5), backends=["reference"])
        for count, feed in enumerate(feeds):
            np.testing.assert_allclose((await model.run(feed))["y"], (await plain.run(feed))["y"], atol=1e-5)
            assert len(launched) == count
    assert len(set(launched)) == 1


async def test_only_kernels_start_before_their_forerunners_end(fake_cuda, launched):
    device = registry.create("cuda", 1)
    async with trinn.open_runtime(backends=[device]) as runtime:
        device.driver._context.overlaps_kernels = True
        model, feed = await runtime.load(encoder(5), fallback=False), sample(1, 5, 16)
        first, second = [(await model.run(feed))["y"] for _ in range(2)]
        _, *kinds = ([kind for _, kind in fake_cuda.edges[node]] for node in launched[0]._nodes)
    np.testing.assert_array_equal(first, second)
    assert kinds == [["plain"], *[["programmatic"]] * (len(kinds) - 2), ["plain"]]


def test_only_a_task_that_cannot_block_is_started_by_its_caller(bench):
    backend, lookup = bench.backend, Lookup(bench.backend)
    upload, _, download = lookup.steps
    rows = download.tensors[0]
    pinned = backend.record(
        [backend.download(rows, Tensor(rows.type, backend.allocate_staging(rows.type.nbytes)))]
    )
    assert not pinned.starts_quickly()
    for task in pinned, (pageable := backend.record([upload])):
        bench.execute(task)
    assert pinned.starts_quickly() and not pageable.starts_quickly()


def test_every_kernel_on_hopper_waits_once_before_it_reads():
    given = b""".target sm_90, texmode_independent
.entry plain(.param .u64 x) { ld.global.nc.f32 %f1, [%rd1]; /*hopper wgmma.fence.sync.aligned; hopper*/ }
.entry careful(.param .u64 x) { prefetch.global.L2 [%rd1]; griddepcontrol.wait; }"""
    head, plain, careful = (
        hopper.adapt(given, ProgramSource((), 256, (("RESIDENT", 2),))).decode().split(".entry")
    )
    assert head.startswith(".target sm_90a,")
    assert " ".join(plain.split()) == (
        "plain(.param .u64 x) .minnctapersm 2 {griddepcontrol.wait; griddepcontrol.launch_dependents; "
        "ld.global.f32 %f1, [%rd1]; wgmma.fence.sync.aligned; }"
    )
    assert careful.count("griddepcontrol") == 1


@pytest.mark.parametrize("is_refused", [False, True], ids=["updated", "refused"])
def test_a_graph_follows_its_tensors(bench, launched, monkeypatch, is_refused):
    if is_refused:
        monkeypatch.setattr(Graph, "update", lambda graph, commands: False)
    backend, lookup = bench.backend, Lookup(bench.backend)
    upload, gather, _ = lookup.steps
    for _ in range(2):
        bench.execute(lookup.task)
    for turn in range(2):
        lookup.indices.array[...] = turn, 4
        rows, fetched = on_device(backend, lookup.rows.array), on_host(np.zeros((2, 8), np.float32))
        table, indices, old_rows, workspace = gather.tensors
        steps = [upload, gather.template([table, indices, rows, workspace]), backend.download(rows, fetched)]
        backend.free(old_rows.buffer)
        assert backend.relocate(lookup.task, steps, [1, 2]) is lookup.task
        bench.execute(lookup.task)
        np.testing.assert_array_equal(fetched.array, lookup.table[[turn, 4]])
    assert (len(launched), len(set(launched))) == (3, 3 if is_refused else 1)


async def test_a_trace_times_each_step_of_a_graph(tmp_path):
    async with trinn.open_runtime(backends=["cuda"], trace=tmp_path / "trace.json") as runtime:
        await (await runtime.load(look_up())).run(np.arange(3))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel"]
    assert [event["name"] for event in kernels] == ["Upload", "Gather", "Download"]
    assert all(0 <= event["dur"] < 60e6 for event in kernels)
    assert [event["ts"] for event in kernels] == sorted(event["ts"] for event in kernels)


async def test_products_can_be_tuned(monkeypatch):
    monkeypatch.setattr(tuner, "tilings", lambda *problem, spares: [])
    device = tuner.Tuner(CudaDriver(0), "cuda")
    async with trinn.open_runtime(backends=[device]) as runtime:
        await (await runtime.load(encoder(40))).run(sample(1, 40, 16))
        trial = device.trial(next(each for each in device.problems if each[:4] == (1, 40, 16, 16)))
    assert trial.seconds[trial.default] > 0


async def test_nothing_of_the_driver_s_outlives_a_runtime(fake_cuda):
    gc.collect()
    before = set(fake_cuda.alive)
    await check_encoder(registry.create("cuda", 1))
    gc.collect()
    left = [thing for handle, thing in fake_cuda.alive.items() if handle not in before]
    assert {type(thing).__name__ for thing in left} <= {"Kernel"}  # which have no destroyer of their own


@pytest.mark.parametrize(
    "function",
    ["cuLaunchKernel", "cuGraphAddKernelNode", "cuGraphLaunch", "cuEventRecord", "cuEventQuery"],
)
async def test_a_failed_call_fails_its_request_alone(fake_cuda, function):
    async with trinn.open_runtime(backends=["cuda"]) as runtime:
        network, rows = look_up(), np.arange(3)
        model = await runtime.load(network)
        fake_cuda.failures[function] = 700
        with pytest.raises(trinn.DeviceError, match=r"CUDA could not .*: CUDA_ERROR_ILLEGAL_ADDRESS"):
            for _ in range(2):
                await model.run(rows)
        fake_cuda.failures.clear()
        np.testing.assert_array_equal((await model.run(rows))["y"], interpret(network, {"rows": rows})["y"])


async def test_a_full_device_is_a_memory_error(fake_cuda):
    async with trinn.open_runtime(backends=["cuda"]) as runtime:
        model = await runtime.load(look_up())
        fake_cuda.failures["cuMemAlloc_v2"] = OUT_OF_MEMORY
        with pytest.raises(trinn.MemoryLimitError, match="cuda cannot allocate"):
            await model.run(np.arange(3))


@pytest.mark.parametrize(
    ("failure", "expected", "warning"),
    [
        ({}, "cuda", ""),
        ({"cuInit": 100}, "opencl", ""),
        ({"cuInit": 1}, "opencl", "not using cuda: CUDA could not start"),
        ({"cuGraphLaunch": 1}, "opencl", "not using cuda: CUDA could not start an operation"),
    ],
    ids=["sound", "hidden", "broken", "no-graphs"],
)
def test_the_default_is_one_driver(fake_cuda, monkeypatch, tmp_path, caplog, failure, expected, warning):
    monkeypatch.setattr("trinn.backends.opencl.is_gpu", lambda device: True)
    monkeypatch.setattr(registry, "_GPU_FILES", [tmp_path])
    monkeypatch.setattr(vetting, "cache_path", lambda folder, name: tmp_path / folder / name)
    fake_cuda.failures.update(failure)
    assert registry.default_ids() == [expected, "cpu", "reference"]
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


def test_a_program_that_needs_opencl_s_registers_is_refused(fake_cuda, monkeypatch, tmp_path):
    monkeypatch.setenv("TRINN_CACHE", str(tmp_path))
    monkeypatch.setattr(CudaDriver, "_compile", lambda *source: b"mov.b32 %r1, %envreg3;")
    with (
        opened(registry.create("cuda", 1)) as bench,
        pytest.raises(trinn.DeviceError, match="only OpenCL sets"),
    ):
        Lookup(bench.backend)


def test_a_missing_device_or_compiler_is_named(fake_cuda, monkeypatch):
    assert registry.every_id()[:2] == ["cuda", "opencl"]
    with pytest.raises(trinn.DeviceError, match="cuda:1: CUDA shows 1 device"):
        registry.create("cuda:1", 1)
    monkeypatch.setattr("trinn.backends.cuda.driver.list_devices", list)
    with pytest.raises(trinn.DeviceError, match=r"cuda: NVIDIA's OpenCL .*nvidia\.icd"):
        registry.create("cuda", 1)
