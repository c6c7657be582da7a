"""Vector maths, against float64."""

import math
from functools import partial

import numpy as np
import pytest

from tests.backends.cpu.support import built
from trinn import graph
from trinn.graph import builder

erf = np.vectorize(math.erf)
TINY = np.finfo(np.float32).tiny

# Every sign, exponent and class of float32, and the range of activations more densely.
SAMPLES = np.concatenate(
    [
        np.arange(0, 2**32, 20011, np.int64).astype(np.uint32).view(np.float32),
        np.linspace(-12, 12, 100001, dtype=np.float32),
        np.array([0, -0.0, 1, np.inf, -np.inf, np.nan, 88.72, 88.73, -87.5, -103.9, -104.1], np.float32),
    ]
)


def computed_and_exact(cpu, build, exact):
    (actual,) = cpu.run(built(build, SAMPLES), {"x0": SAMPLES})
    with np.errstate(all="ignore"):
        return actual, exact(SAMPLES.astype(np.float64))


@pytest.mark.parametrize(
    ("name", "exact", "ulps", "floor"),
    [
        ("exp", np.exp, 1.5, 0),
        ("log", np.log, 1.5, 0),
        ("tanh", np.tanh, 2.5, 0),
        ("erf", erf, 3, 0),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), 3, 2 * TINY),
    ],
)
def test_error_in_units_of_the_last_place(cpu, name, exact, ulps, floor):
    actual, expected = computed_and_exact(cpu, partial(graph.elementwise, name), exact)
    with np.errstate(all="ignore"):
        rounded = expected.astype(np.float32)
        unit = np.spacing(np.abs(rounded)).astype(np.float64)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    error = np.maximum(np.abs(actual[finite] - expected[finite]) - floor, 0) / unit[finite]
    assert error.max() <= ulps


def test_gelu_is_as_close_as_its_formula_in_float32(cpu):
    actual, expected = computed_and_exact(cpu, builder.gelu, lambda x: x * 0.5 * (1 + erf(x / 2**0.5)))
    np.testing.assert_allclose(actual, expected, rtol=5e-7, atol=2e-7)
