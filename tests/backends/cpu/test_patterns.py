"""A step that is made from a pattern computes what a directly bound one does."""

from dataclasses import replace

import pytest

from trinn.backends.cpu import kernels
from trinn.backends.cpu.patterns import Relocatable
from trinn.backends.tensor import Buffer
from trinn.testing import suite
from trinn.testing.cases import CASES


def is_relocatable(case):
    choice = kernels._choose(case.node())
    return isinstance(choice, type) and issubclass(choice, Relocatable)


@pytest.fixture
def through_patterns(cpu, monkeypatch):
    """The pattern is made from tensors at address 0, so whatever it fails to move cannot work."""
    prepare = cpu.backend.prepare

    def nowhere(tensors):
        return [replace(each, buffer=each.buffer and Buffer(None, 0), offset=0) for each in tensors]

    def preparing(node):
        kernel, twin = prepare(node), prepare(node)

        def bind(inputs, outputs, workspace):
            pattern = twin.pattern(nowhere(inputs), nowhere(outputs), *nowhere([workspace]))
            return pattern([*inputs, *outputs, workspace])

        kernel.bind = bind
        return kernel

    monkeypatch.setattr(cpu.backend, "prepare", preparing)
    return cpu


@pytest.mark.parametrize(
    "case", [*filter(is_relocatable, CASES)], ids=lambda case: case.name.replace(" ", "")
)
def test_a_relocated_step_agrees_with_the_reference(through_patterns, case):
    for gaps in (False, True):
        assert suite.check(through_patterns, case, gaps=gaps) is None
