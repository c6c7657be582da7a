"""Copies where memories meet, and permutes where layouts do."""

import numpy as np
import pytest

from tests.compiler.plans import assert_right, convolution, loaded, ops_of, placed
from tests.doubles import Eager, chain, dense, named, sample
from trinn import graph as g


async def test_tensors_stay_on_the_device_between_operations():
    async with loaded(chain(3), [Eager(host_memory=False)]) as model:
        assert ops_of(model) == ["Upload", "MatMul", "MatMul", "MatMul", "Download"]
        await assert_right(model, chain(3), {"x": sample()})


async def test_backends_that_share_host_memory_copy_nothing():
    async with loaded(chain(3), [Eager("a"), Eager("b")], pins={"chain1": "b"}) as model:
        assert placed(model) == [("MatMul", "a"), ("MatMul", "b"), ("MatMul", "a")]


async def test_one_device_reaches_another_through_the_host():
    backends = [Eager("a", host_memory=False), Eager("b", host_memory=False)]
    async with loaded(chain(2), backends, pins={"chain1": "b"}) as model:
        assert placed(model) == [(op, backend) for backend in "ab" for op in ("Upload", "MatMul", "Download")]
        await assert_right(model, chain(2), {"x": sample()})


async def test_a_tensor_is_copied_once_for_all_its_readers_in_whatever_shape():
    x = g.placeholder("x", np.float32, [1, 4])
    graph = g.Graph([x], {"a": dense(x, "a"), "b": dense(x, "b", 1), "c": dense(g.reshape(x, [2, 2]), "c")})
    async with loaded(graph, [Eager(host_memory=False)]) as model:
        assert ops_of(model).count("Upload") == 1
        await assert_right(model, graph, {"x": sample()})


class Planar(Eager):
    """Checks that its images really lie channels first."""

    def prepare(self, node):
        kernel = super().prepare(node)
        bind = kernel.bind

        def checked(inputs, outputs, workspace):
            assert all(t.array.transpose(0, 3, 1, 2).flags.c_contiguous for t in (inputs[0], outputs[0]))
            return bind(inputs, outputs, workspace)

        kernel.bind = checked
        return kernel


def two_convolutions(x):
    with named("conv", "Conv"):
        return convolution(convolution(x, 5, 3), 6, seed=1)


@pytest.mark.parametrize("host_memory", [True, False])
async def test_permutes_go_round_a_run_of_channels_first_operations(host_memory):
    x = g.placeholder("x", np.float32, ["batch", 4, 7, 3])
    y = two_convolutions(x)
    graph = g.Graph([x], {"y": y, "flat": g.reshape(y, [-1, 6]), "soft": g.softmax(y)})
    planar = Planar("planar", layout="NCHW", host_memory=host_memory, refuses=["Softmax"])
    async with loaded(graph, [planar]) as model:
        up, down = ([], []) if host_memory else (["Upload"], ["Download"])
        assert ops_of(model) == ["Transpose", *up, *["Conv+Map(max)"] * 2, *down, "Transpose", "Softmax"]
        assert "permutes to NCHW" in str(model.explain())
        await assert_right(model, graph, {"x": sample(2, 4, 7, 3)})


async def test_a_channels_first_model_on_a_channels_first_backend_permutes_nothing():
    x = g.placeholder("x", np.float32, [2, 3, 4, 7])
    graph = g.Graph([x], {"y": g.transpose(two_convolutions(g.transpose(x, [0, 2, 3, 1])), [0, 3, 1, 2])})
    async with loaded(graph, [Planar("planar", layout="NCHW")]) as model:
        assert ops_of(model) == ["Conv+Map(max)"] * 2
        await assert_right(model, graph, {"x": sample(2, 3, 4, 7)})
