"""The suite must catch each kind of fault that it claims to."""

import dataclasses
import subprocess
import sys

import pytest

from trinn.backends import Kernel, Tensor
from trinn.backends.reference import ReferenceBackend, evaluate
from trinn.errors import KernelError
from trinn.testing import check_backend


class Scripted(ReferenceBackend):
    """Its every step calls `step(op, inputs, output)`."""

    def __init__(self, step, **config):
        self._step, self._changes = step, config

    def open(self, doorbell):
        super().open(doorbell)
        self.config = dataclasses.replace(self.config, **self._changes)

    def prepare(self, node):
        step = self._step

        class ScriptedKernel(Kernel):
            reads_gaps = writes_gaps = True

            def bind(self, inputs, outputs, workspace):
                return lambda: step(node.op, inputs, outputs[0])

        return ScriptedKernel()


def right(op, inputs, output):
    output.array[...] = evaluate(op, [tensor.array for tensor in inputs])[0]


def imprecise(op, inputs, output):
    right(op, inputs, output)
    output.array.flat[0] += 1e-3


def overrunning(op, inputs, output):
    right(op, inputs, output)
    output.buffer.handle[output.offset - 1] = 0


def spoiling(op, inputs, output):
    right(op, inputs, output)
    inputs[0].array[...] = 0


def dense(op, inputs, output):
    right(op, [Tensor(tensor.type, tensor.buffer, tensor.offset) for tensor in inputs], output)


def trusting(op, inputs, output):
    try:
        right(op, inputs, output)
    except KernelError:
        output.array[...] = 0


@pytest.mark.parametrize("config", [{}, {"layout": "NCHW"}, {"subtensor_alignment": None}])
def test_a_right_backend_passes(config):
    assert check_backend(Scripted(right, **config), "conv-group*") == ["conv-grouped", "conv-grouped-odd"]


@pytest.mark.parametrize(
    ("backend", "cases", "message"),
    [
        (Scripted(imprecise), "conv-grouped", "Not equal to tolerance"),
        (Scripted(lambda *_: None), "conv-grouped", "nan"),
        (Scripted(overrunning), "conv-grouped", "outside its tensor"),
        (Scripted(spoiling), "conv-grouped", "Not equal to tolerance"),
        (Scripted(dense), "conv-grouped", "nan"),
        (Scripted(dense, layout="NCHW"), "conv-grouped", "Not equal to tolerance"),
        (Scripted(trusting), "gather-bad-5", "must raise a KernelError"),
        (Scripted(lambda *_: 1 / 0), "conv-grouped", "ZeroDivisionError"),
    ],
)
def test_a_fault_is_reported_with_its_case(backend, cases, message):
    with pytest.raises(AssertionError, match=rf"(?s)failed 1 case\(s\): {cases}.*{message}"):
        check_backend(backend, cases)


def test_a_backend_that_runs_nothing_does_not_pass():
    with pytest.raises(AssertionError, match="supports no case"):
        check_backend(Scripted(right, dtypes=[]), "conv-*")


def test_a_refusal_needs_a_reason():
    backend = Scripted(right)
    backend.supports = lambda node: False
    with pytest.raises(AssertionError, match="True or a reason"):
        check_backend(backend, "conv-grouped")


def test_a_backend_that_never_reports_fails_once(monkeypatch):
    monkeypatch.setattr("trinn.testing.harness.PATIENCE_SECONDS", 0)
    backend = Scripted(right)
    backend.collect = list
    with pytest.raises(AssertionError, match=r"^conv-grouped: the doorbell never rang"):
        check_backend(backend, "conv-group*")


def test_the_suite_needs_no_test_runner():
    code = "import sys, trinn.testing.cases; sys.exit('pytest' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
