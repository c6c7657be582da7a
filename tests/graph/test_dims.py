import itertools

import numpy as np
import pytest

from trinn.errors import ModelError
from trinn.graph import dims
from trinn.graph.dims import Symbol, unknown

N, M = unknown(6, "n"), unknown(4)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (N + 0, N),
        (N * 1, N),
        (N // 1, N),
        (N * 0, 0),
        (N + N, 2 * N),
        (N + 3, 3 + N),
        (N - 3, N + -3),
        (N * M, M * N),
        (N * 2 * M * 3, 6 * M * N),
        (N * M * 6 // (M * 2), N * 3),
        (N * 6 // (N * 2), 3),
        (N * N // N, N),
        ((N + 1) // 2, (N + 1) // 2),
        (dims.product([2, N, M]), N * M * 2),
        (dims.product([]), 1),
    ],
)
def test_sizes_that_are_always_equal_are_equal(left, right):
    assert left == right
    assert hash(left) == hash(right)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (N, M),
        (N, unknown(6, "n")),
        (N, 6),
        (N + 1, N + 2),
        (N + 1, M + 1),
        (N // 2 * 2, N),
        (N * 3 // 2, N),
        (N // M, M // N),
        (12 // N, N // 12),
    ],
)
def test_sizes_that_may_differ_are_neither_equal_nor_different(left, right):
    assert left != right
    assert not dims.differ(left, right)


@pytest.mark.parametrize(
    ("dim", "guess"), [(5, 5), (N, 6), (N * M + 1, 25), ((N + 2) // 4, 2), (N // 100, 1), (unknown(0), 1)]
)
def test_guesses_follow_the_arithmetic_and_stay_positive(dim, guess):
    assert dims.nominal(dim) == guess


def test_unify_prefers_a_number_and_refuses_two():
    assert dims.unify(N, 3, "sizes") == dims.unify(3, N, "sizes") == 3
    with pytest.raises(ModelError, match="sizes must be equal, got 2 and 3"):
        dims.unify(2, 3, "sizes")


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(), (2,)], (2,)),
        ([(3, 1), (1, 0), (2, 1, 1)], (2, 3, 0)),
        ([(N, 1), (M,)], (N, M)),
        ([(N, 3), (N, 1)], (N, 3)),
        ([(N, 3), (5, M)], (5, 3)),
    ],
)
def test_broadcast(shapes, expected):
    assert dims.broadcast(*shapes) == expected


def test_either_of_two_unknown_sizes_may_be_the_one_that_broadcasts():
    (size,) = dims.broadcast((N,), (M,))
    assert isinstance(size, Symbol)
    assert size not in (N, M)
    assert dims.broadcast((N,), (M,)) == (size,)


def either(*sizes):
    return dims.broadcast(*zip(sizes))[0]


def test_a_broadcast_depends_only_on_what_went_into_it():
    third = N * 2
    assert either(N, M) == either(M, N) == either(N, M, N) == either(either(N, M), either(M, N))
    assert either(either(N, M), third) == either(N, either(third, M)) != either(N, M)


def test_a_broadcast_of_very_many_sizes_keeps_a_short_name():
    (factor,) = either(*(unknown() for _ in range(5000))).factors
    assert len(factor) < 2000


def test_equal_symbols_are_equal_in_every_valid_request():
    requests = np.array(list(itertools.product(range(4), repeat=3)), float)
    known = dict(zip([N, M, unknown()], requests.T, strict=True))  # NaN marks a request that is not valid
    rng = np.random.default_rng(0)
    for _ in range(3000):
        left, right = (list(known)[at] for at in rng.integers(min(len(known), 40), size=2))
        x, y = known[left], known[right]
        joined = np.where(x == 1, y, np.where((y == 1) | (x == y), x, np.nan))
        size, values = (either(left, right), joined) if rng.random() < 0.8 else (left * right, x * y)
        np.testing.assert_array_equal(known.setdefault(size, values), values)
        if dims.factors_of(left) <= dims.factors_of(right):
            assert not ((x == 0) & (y > 0)).any()


@pytest.mark.parametrize("shapes", [[(2,), (3,)], [(N, 0), (2,)], [(1,), (2,), (3,)]])
def test_shapes_that_do_not_broadcast(shapes):
    with pytest.raises(ModelError, match="do not broadcast"):
        dims.broadcast(*shapes)


def test_axes_count_from_either_end():
    assert dims.normalize_axes([-1, 0, -2], 3) == (2, 0, 1)


@pytest.mark.parametrize(
    ("axes", "rank", "message"),
    [([3], 3, "out of range"), ([-4], 3, "out of range"), ([0], 0, "out of range"), ([1, -2], 3, "repeat")],
)
def test_bad_axes(axes, rank, message):
    with pytest.raises(ModelError, match=message):
        dims.normalize_axes(axes, rank)


@pytest.mark.parametrize("shape", [(), (4,), (2, 3, 5)])
def test_row_major_strides_are_numpys(shape):
    assert dims.row_major_strides(shape) == np.empty(shape, np.int8).strides


def test_shapes_are_shown_with_the_models_names():
    assert dims.show((N, M, 3)) == "[n, ?, 3]"
