"""Repeated layers are bound once, and layers that only seem to repeat are told apart."""

import numpy as np
import pytest

from tests.compiler.plans import assert_right, loaded, ops_of
from tests.support import CUDA, OPENCL
from trinn import graph as g
from trinn.actors import plan_runner
from trinn.backends import Kernel
from trinn.backends.cpu.kernels.matmul import MatMul
from trinn.backends.reference import ReferenceBackend
from trinn.compiler.binding import Binder
from trinn.graph import ops
from trinn.graph.composites import not_equal
from trinn.graph.ir import apply
from trinn.graph.sizes import as_vector, sizes_of

_generator = np.random.default_rng(0)


def noise(*shape):
    return _generator.normal(0, 0.3, shape).astype(np.float32)


def perceptron(layers):
    y = x = g.placeholder("x", np.float32, ["rows", 16])
    for _ in range(layers):
        y = g.relu(g.matmul(y, noise(16, 16)) + noise(16))
    return g.Graph([x], {"y": y})


def rules_of(model):
    return model._compiled.networks[0].account.plan.layout.rules


async def test_repeated_layers_are_bound_once_and_keep_their_own_weights(monkeypatch):
    bound, bind = [], MatMul.calls
    monkeypatch.setattr(MatMul, "calls", lambda *arguments: bound.append(1) or bind(*arguments))
    graph = perceptron(12)
    async with loaded(graph, ["cpu"]) as model:
        for rows in (3, 1, 40):
            await assert_right(model, graph, {"x": noise(rows, 16)})
        assert len(bound) == 3
        assert len(rules_of(model)) == 2  # the input's type is its own


def encoder(layers, depth=32):
    """As PyTorch exports one. Only names tie the sizes of its inputs."""
    y = x = g.placeholder("x", np.float32, ["batch", "length", 2 * depth])
    turns = g.placeholder("turns", np.float32, ["batch", "length", 1])
    mask = g.placeholder("mask", np.float32, ["batch", 1, "length", "length"])

    def dense(given):
        return g.matmul(given, noise(2 * depth, 2 * depth) / 4)

    def heads(given, order):
        shape = as_vector([*sizes_of(y)[:2], 2, depth])
        return g.transpose(apply(ops.Reshape(zero_copies=True), given, shape), order)

    for _ in range(layers):
        scores = g.matmul(heads(dense(y), (0, 2, 1, 3)), heads(dense(y), (0, 2, 3, 1)))
        shares = g.softmax(scores + mask)
        shares = g.elementwise("where", not_equal(shares, shares), 0, shares)
        mixed = g.transpose(g.matmul(shares, heads(dense(y), (0, 2, 1, 3))), (0, 2, 1, 3))
        y = y + dense(apply(ops.Reshape(zero_copies=True), mixed, g.shape_of(y))) * turns
    return g.Graph([x, turns, mask], {"y": y})


async def test_layers_that_broadcast_against_other_inputs_are_bound_once():
    async with loaded(encoder(3), ["cpu"]) as shallow, loaded(encoder(9), ["cpu"]) as deep:
        assert len(rules_of(deep)) == len(rules_of(shallow))


@pytest.mark.parametrize("backend", ["cpu", OPENCL, CUDA])
async def test_such_layers_are_right_where_a_row_sees_no_key(backend):
    graph = encoder(3)
    async with loaded(graph, [backend]) as model:
        assert ops_of(model).count("Attention") == 3
        for length, rows in [(5, 2), (70, 1), (1, 2)]:
            mask = np.where(noise(rows, 1, length, length) > 0, 0, -np.inf).astype(np.float32)
            mask[:, :, 0] = -np.inf
            feeds = {"x": noise(2, length, 64), "turns": noise(rows, length, 1), "mask": mask}
            await assert_right(model, graph, feeds)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
async def test_sizes_that_were_equal_by_chance_may_differ_later(backend):
    a, b = (g.placeholder(name, np.float32, [None, 16]) for name in "ab")
    graph = g.Graph([a, b], {"p": g.matmul(a, noise(16, 8)), "q": g.matmul(b, noise(16, 8))})
    async with loaded(graph, [backend]) as model:
        for left, right in [(4, 4), (5, 5), (2, 9), (7, 7), (0, 3)]:
            await assert_right(model, graph, {"a": noise(left, 16), "b": noise(right, 16)})


async def test_like_layers_that_write_into_different_concats_keep_their_own_gaps():
    x = g.placeholder("x", np.float32, ["rows", 16])
    narrow, wide = (g.concat([g.matmul(x, noise(16, 8)) for _ in range(count)], 1) for count in (2, 3))
    graph = g.Graph([x], {"narrow": narrow, "wide": wide, "alone": g.matmul(x, noise(16, 8))})
    async with loaded(graph, ["cpu"]) as model:
        for rows in (5, 2):
            await assert_right(model, graph, {"x": noise(rows, 16)})


async def test_a_layer_may_read_one_tensor_twice_where_its_twin_reads_two():
    a, b = (g.placeholder(name, np.float32, ["rows", 4, 4]) for name in "ab")
    graph = g.Graph([a, b], {"same": g.matmul(a, a), "both": g.matmul(a, b)})
    async with loaded(graph, ["cpu"]) as model:
        await assert_right(model, graph, {"a": noise(2, 4, 4), "b": noise(2, 4, 4)})


async def test_zeros_of_either_sign_are_different_constants():
    a, b = (g.placeholder(name, np.float32, [4]) for name in "ab")
    graph = g.Graph([a, b], {"plus": a / 0.0, "minus": b / -0.0})
    async with loaded(graph, ["cpu"]) as model:
        outputs = await model.run(dict.fromkeys("ab", np.ones(4, np.float32)))
    assert (outputs["plus"].tolist(), outputs["minus"].tolist()) == ([np.inf] * 4, [-np.inf] * 4)


class Sparse(Kernel):
    """Its workspace depends on its weights."""

    def __init__(self, node):
        self._needed = 64 * np.count_nonzero(node.inputs[1].type.array)

    def workspace(self, inputs, outputs):
        return self._needed

    def bind(self, inputs, outputs, workspace):
        assert workspace.size == self._needed
        return lambda: np.matmul(inputs[0].array, inputs[1].array, out=outputs[0].array)


async def test_a_kernel_that_does_not_say_that_it_repeats_gets_its_own_workspace(monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "prepare", lambda _, node: Sparse(node))
    x = g.placeholder("x", np.float32, [4, 16])
    graph = g.Graph([x], {"y": g.matmul(g.matmul(x, np.triu(noise(16, 16))), noise(16, 16))})
    async with loaded(graph, ["reference"]) as model:
        await assert_right(model, graph, {"x": noise(4, 16)})


async def test_an_input_that_changes_while_a_thread_binds_it_misleads_no_later_request(monkeypatch):
    x, end = g.placeholder("x", np.float32, [10, 4]), g.placeholder("end", np.int64, [1])
    graph = g.Graph([x, end], {"y": g.slice_(x + 1, [0], end, [0])})
    ends, bind = np.array([2]), Binder.bind
    monkeypatch.setattr(plan_runner, "RULES_ON_THE_LOOP", 0)
    monkeypatch.setattr(Binder, "bind", lambda *arguments: ends.fill(9) or bind(*arguments))
    async with loaded(graph, ["reference"]) as model:
        await model.run({"x": noise(10, 4), "end": ends})
        await assert_right(model, graph, {"x": noise(10, 4), "end": np.array([2])})
