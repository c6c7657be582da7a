"""Whatever the passes do to a random graph, its answers stay the same."""

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.graph.passes.support import assert_same_answers, build, random_feeds, weights
from trinn.backends.reference import evaluate
from trinn.errors import ModelError
from trinn.graph import builder as b
from trinn.graph import constant, elementwise, ops
from trinn.graph.ir import apply
from trinn.graph.passes import optimize


def transpose(rng, x, _):
    return b.transpose(x, rng.sample(range(x.rank), x.rank))


def unary(rng, x, _):
    return elementwise(rng.choice(["neg", "abs", "tanh", "sigmoid"]), x)


def arithmetic(rng, x, other):
    return elementwise(rng.choice(["add", "sub", "mul", "max"]), *rng.sample([x, other], 2))


def with_constant(rng, x, _):
    dims = x.shape[rng.randint(0, x.rank) :]
    shape = [dim if isinstance(dim, int) and rng.random() < 0.5 else 1 for dim in dims]
    operand = rng.choice([weights(*shape), np.ones(shape), 2])
    return x / operand if rng.random() < 0.2 else arithmetic(rng, x, operand)


def concat(rng, x, other):
    axis = rng.randrange(x.rank)
    fits = x.shape[:axis] + x.shape[axis + 1 :] == other.shape[:axis] + other.shape[axis + 1 :]
    return b.concat([x, other if fits else x], axis)


def pad(rng, x, _):
    return b.pad(x, [(rng.randrange(2), 0) for _ in x.shape], fill=rng.randrange(2))


def slice_(rng, x, _):
    return b.slice_(x, [rng.randrange(2)], [rng.choice([2, 2**62])], [rng.randrange(-x.rank, x.rank)])


def reduce(rng, x, _):
    axes = rng.sample(range(x.rank), rng.randint(1, min(2, x.rank)))
    return b.reduce(x, rng.choice(["sum", "max"]), axes, keep_axes=rng.random() < 0.5)


def gather(rng, x, _):
    axis = rng.randrange(x.rank)
    return b.gather(x, rng.choice([0, [-1, 0], [[0], [-1]]]), axis) if isinstance(x.shape[axis], int) else x


def unsqueeze(rng, x, _):
    return b.unsqueeze(x, [rng.randint(0, x.rank)])


def reshape(rng, x, _):
    """Joins two axes, or swaps their sizes, by shape arithmetic."""
    sizes = [b.gather(b.shape_of(x), [axis]) for axis in range(x.rank)]
    axis = rng.randrange(x.rank)
    pair = sizes[axis : axis + 2]
    sizes[axis : axis + 2] = [pair[0] * pair[1]] if len(pair) == 2 and rng.random() < 0.7 else pair[::-1]
    return b.reshape(x, b.concat(sizes, 0))


def expand(_, x, other):
    return b.expand(x, b.shape_of(other))


def resize(rng, x, _):
    return apply(ops.Resize((rng.randrange(x.rank),)), x, constant([2.0]))


def linear(rng, x, _):
    """A matrix product or a convolution, on any axis as the channels."""
    axis = rng.randrange(x.rank)
    channels = x.shape[axis]
    if not isinstance(channels, int) or not channels:
        return x
    x, outputs = b.move_axis(x, axis, -1), rng.choice([channels, 2])
    if x.rank > 2 and all(isinstance(dim, int) for dim in x.shape[1:]) and rng.random() < 0.7:
        taps = rng.choice([1, 3])
        x = b.conv(x, weights(outputs, *[taps] * (x.rank - 2), channels), padding=taps // 2)
    else:
        x = b.matmul(x, weights(channels, outputs))
    return b.move_axis(x, -1, axis)


LAYERS = [
    *[transpose, with_constant, arithmetic, linear] * 3,
    *[unary, reshape] * 2,
    *[concat, pad, slice_, reduce, gather, unsqueeze, expand, resize],
]


def random_model(rng, x):
    values = [x]
    for _ in range(rng.randint(3, 14)):
        x = values[-1] if rng.random() < 0.8 else rng.choice(values)
        try:
            result = rng.choice(LAYERS)(rng, x, rng.choice(values))
        except ModelError:
            continue
        if 1 <= result.rank <= 5 and result.type.nominal_count < 2000:
            values.append(result)
    return values[-1], *rng.sample(values, rng.randrange(2))


def runs(graph, feeds):
    """Whether the sizes fit: unknown ones may turn out not to broadcast."""
    try:
        assert_same_answers(graph, graph, feeds)
    except ModelError:
        return False
    return True


@settings(max_examples=400, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
@given(st.randoms(use_true_random=True))
def test_answers_stay_the_same(rng):
    shape = [rng.choice([1, 2, 3, 3, 4, "n", "m"]) for _ in range(rng.randint(2, 4))]
    graph = build(lambda x: random_model(rng, x), shape)
    result = optimize(graph, evaluate)
    for feeds in [*(random_feeds(graph, size) for size in (0, 1, 3)), random_feeds(graph, 2, special=True)]:
        if runs(graph, feeds):
            assert_same_answers(graph, result, feeds)
