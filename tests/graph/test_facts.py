"""Whatever a new core op leaves out fails here."""

import importlib
import pkgutil
import re
from pathlib import Path

import pytest

from trinn.backends.cpu import kernels
from trinn.backends.gpu.support import PLANNERS
from trinn.backends.reference import evaluate
from trinn.graph import ops
from trinn.testing.cases import CASES

ROOT = Path(__file__).parents[2]
MODULES = [importlib.import_module(f"{ops.__name__}.{m.name}") for m in pkgutil.iter_modules(ops.__path__)]
KINDS = [
    kind
    for module in MODULES
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, ops.Op) and kind.__module__ == module.__name__
]
CONCRETE = [kind for kind in KINDS if kind is ops.Map or not set(kind.__subclasses__()) & set(KINDS)]

# The host works the first three out, and the others hold a graph, a user's function or a generator.
# To a backend, a subclass of Map is any other Map.
WITHOUT_CASES = (ops.Alias, ops.Measure, ops.Range, ops.Deferred, ops.Loop, ops.Custom, ops.Random)
WITH_CASES = [
    kind for kind in CONCRETE if not issubclass(kind, WITHOUT_CASES) and ops.Map not in kind.__bases__
]


def each(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.__name__)


@each(CONCRETE)
def test_an_op_is_exported_and_states_each_fact(kind):
    assert kind.__name__ in ops.__all__
    stated = {name for base in kind.__mro__ if base is not ops.Op for name in vars(base)}
    assert "precision" in stated
    assert stated & {"work", "work_per_element"}
    assert "rows" in stated, "to refuse batching, say `rows = Op.rows`"


@each(WITH_CASES)
def test_an_op_has_a_case_that_the_reference_computes(kind):
    cases = [case for case in CASES if type(case.op) is kind and not case.fails]
    assert cases, "add one to trinn/testing/cases"
    node, results = cases[0].node(), evaluate(cases[0].op, cases[0].arrays)
    assert [result.dtype for result in results] == [value.dtype for value in node.outputs]
    outputs = [value.type for value in node.outputs]
    assert node.op.work(node.input_types, outputs) > 0
    assert node.op.traffic(node.input_types, outputs) >= sum(result.nbytes for result in results)


@pytest.mark.parametrize(
    ("backend", "kinds"),
    [("cpu", {kernel.kind for kernel in kernels.every_kernel()}), ("opencl", set(PLANNERS))],
)
def test_an_op_with_a_fast_kernel_has_a_case_that_it_must_run(backend, kinds):
    required = {type(case.op) for case in CASES if backend not in case.refused_by}
    assert not [kind for kind in kinds if not any(issubclass(other, kind) for other in required)]


@each([kind for kind in CONCRETE if kind.takes_epilogue])
def test_an_op_that_takes_an_epilogue_has_a_case_with_one(kind):
    anchors = {type(case.op.anchor) for case in CASES if isinstance(case.op, ops.Fused)}
    assert kind in anchors, "make one with `fused`, from trinn/testing/cases/epilogues.py"


def test_the_manual_lists_the_files_that_implement_its_example():
    section = (
        (ROOT / "docs/extending.md").read_text("utf-8").split("## Adding a core op")[1].split("\n## ")[0]
    )
    paths = re.findall(r"^\| `(trinn/\S+)` \|", section, re.MULTILINE)
    assert len(paths) == 8
    assert all("normalize" in (ROOT / path).read_text("utf-8").lower() for path in paths)
