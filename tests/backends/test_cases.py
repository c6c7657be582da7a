"""Every backend against the reference, on one table of cases."""

import numpy as np
import pytest

from tests.backends.cases import CASES
from trinn.backends.reference import evaluate
from trinn.errors import KernelError

TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12}


def check(bench, case, *, gaps):
    node = case.node()
    if (verdict := bench.backend.supports(node)) is not True:
        assert bench.backend.id in case.refused_by, verdict
        assert isinstance(verdict, str) and verdict, "a refusal needs a reason"
    elif case.fails:
        with pytest.raises(KernelError, match="out of range"):
            bench.run(node, case.feeds, gaps=gaps)
    else:
        results = bench.run(node, case.feeds, gaps=gaps)
        for actual, expected in zip(results, evaluate(case.op, case.arrays), strict=True):
            if tolerance := TOLERANCES.get(expected.dtype.name):
                np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("gaps", [False, True], ids=["dense", "gaps"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.replace(" ", ""))
@pytest.mark.parametrize("backend", ["cpu", "opencl"])
def test_backend_agrees_with_the_reference(backend, case, gaps, request):
    check(request.getfixturevalue(backend), case, gaps=gaps)
