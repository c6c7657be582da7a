"""Every backend against the reference, on one table of cases."""

import pytest

from trinn.testing import suite
from trinn.testing.cases import CASES


def check(bench, case, *, gaps):
    """Only a refusal that the table lists is allowed, so that no kernel goes missing unnoticed."""
    refusal = suite.check(bench, case, gaps=gaps)
    assert refusal is None or bench.backend.id in case.refused_by, refusal


@pytest.mark.parametrize("gaps", [False, True], ids=["dense", "gaps"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.replace(" ", ""))
@pytest.mark.parametrize("backend", ["cpu", "opencl"])
def test_backend_agrees_with_the_reference(backend, case, gaps, request):
    check(request.getfixturevalue(backend), case, gaps=gaps)
