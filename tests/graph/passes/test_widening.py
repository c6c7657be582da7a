"""16-bit graphs get the kernels of float32 ones on `cpu`, and keep their meaning."""

import numpy as np
import pytest

import trinn.sync
from tests.graph.passes.support import build, weights
from tests.support import interpret, relative_error
from trinn.graph import builder as b
from trinn.graph import constant, control, elementwise, placeholder
from trinn.graph.narrow import BFLOAT16, FLOAT16
from trinn.graph.widening import rounds_once

each_type = pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)


@pytest.fixture(scope="module")
def runtime():
    with trinn.sync.open_runtime(backends=["cpu", "reference"]) as runtime:
        yield runtime


def outcome(runtime, function, x):
    """The outputs, the operations that ran on `cpu`, and the outputs of the graph as it is written."""
    graph = build(function, placeholder("x", x.dtype, x.shape))
    with runtime.load(graph) as model:
        actors = model.explain().actors
        assert {actor.backend for actor in actors} == {"cpu"}
        names = [operation.op for actor in actors for operation in actor.operations]
        return list(model.run(x).values()), names, list(interpret(graph, {"x": x}).values())


def dense(x, columns=32):
    return b.matmul(x, weights(x.shape[-1], columns) / 4)


@rounds_once
def normalised(x):
    return b.layer_norm(x, weights(32), weights(32))


def encoder(x):
    q, k, v = (b.transpose(b.reshape(dense(x + n), [1, 6, 2, 16]), (0, 2, 1, 3)) for n in range(3))
    scores = b.matmul(q, b.transpose(k, (0, 1, 3, 2))) * 0.25 + np.float32([0, 0, 0, 0, -65504, -65504])
    shares = b.cast(b.softmax(b.cast(scores, np.float32)), x.dtype)
    x = normalised(b.reshape(b.transpose(b.matmul(shares, v), (0, 2, 1, 3)), [1, 6, 32]) + x)
    return normalised(dense(b.prelu(dense(b.gelu(dense(x)) * 1), 0.1)) * weights(32) + x)


@each_type
def test_an_encoder_gets_the_kernels_of_float32(runtime, dtype):
    x = weights(1, 6, 32)
    (exact,), wide, _ = outcome(runtime, encoder, x)
    (y,), narrow, _ = outcome(runtime, encoder, x.astype(dtype))
    assert "Attention" in narrow
    assert [name for name in narrow if name != "Map(cast)"] == wide
    assert y.dtype == dtype
    assert relative_error(y.astype(np.float32), exact) < 8 * float(np.spacing(dtype.type(1)))


def layer(x):
    """Gives x less a quarter of a step, which a 16-bit type rounds back to x."""
    step = float(np.spacing(x.dtype.type(0.75)))
    return b.reduce(b.concat([x, x * (-step / 8)], 0), "sum", [0])


JUMPS = {
    "floor": lambda y: elementwise("floor", y),
    "moved": lambda y: elementwise("floor", b.flip(b.cast(y, np.float32), [0])),
    "equal": lambda y: elementwise("equal", y, 3),
    "less": lambda y: elementwise("less", y - 3, 0),
    "integer": lambda y: b.cast(y, np.int32),
    "mod": lambda y: elementwise("mod", y, 1),
    "overflow": lambda y: elementwise("equal", y * 30000 / 4, np.inf),
    "cast": lambda y: b.cast(b.cast(b.cast(y, np.float32) * 1.0001, y.dtype), np.float32),
}


@each_type
@pytest.mark.parametrize("jump", JUMPS.values(), ids=JUMPS)
def test_what_leads_to_a_jump_is_rounded(runtime, dtype, jump):
    (y,), _, (written,) = outcome(runtime, lambda x: jump(layer(x)), np.array([[1, 2, 3, 4]], dtype))
    np.testing.assert_array_equal(y, written, strict=True)


@each_type
def test_arithmetic_with_no_layer_keeps_its_bits(runtime, dtype):
    (y,), _, (written,) = outcome(runtime, lambda x: (x * 0.1 + 100) / 3 - x, weights(99).astype(dtype))
    assert y.tobytes() == written.tobytes()


@each_type
def test_a_table_stays_narrow(runtime, dtype):
    table = weights(4096, 32).astype(dtype)
    graph = build(lambda ids: dense(b.gather(constant(table), ids)), placeholder("ids", np.int64, [3]))
    with runtime.load(graph) as model:
        assert sum(memory.constants for memory in model.explain().memory.values()) < 1.2 * table.nbytes


@each_type
def test_branches_and_loops(runtime, dtype):
    def program(x):
        (y,) = control.loop(
            lambda _, state, enter: control.Iteration([state[0] * 1.5 + enter(x)]), [x], limit=3
        )
        is_large = elementwise("less", 1, b.reduce(y, "max", [0]))
        return tuple(control.branch(is_large, lambda enter: [enter(y) / 3], lambda enter: [enter(x)]))

    for x in (np.array([0.3, 0.7], dtype), np.array([-0.3, 0.01], dtype)):
        (y,), _, (written,) = outcome(runtime, program, x)
        assert y.tobytes() == written.tobytes()
