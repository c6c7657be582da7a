"""The node cases that ship with onnx, through the public API.

All of them run with `cpu` first. With `opencl` first a sample does, since each program takes a second or
two to build; TRINN_ALL_NODE_CASES=1 runs them all there too. So it is with unknown ranks, where the sample
has one case for each operator.
"""

import os
import re
import warnings
from functools import partial

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import trinn.sync
from tests.graph.onnx.models import declare, load, run, run_peer
from trinn.backends.opencl import OpenCLBackend
from trinn.compiler.analysis import analyse
from trinn.compiler.placement import Preferences
from trinn.errors import UnsupportedError
from trinn.graph.narrow import BFLOAT16, NARROW
from trinn.testing.harness import opened

# The type codes of booleans, and of the integers and floats that numpy has.
PLAIN_TYPES = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(code)) for code in "?bhiqBHIQefd"}
NARROW_TYPES = {onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in NARROW}
FLOATS = {TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE}

# Patterns of case names, with why they are refused.
REFUSED = {
    r"image_decoder_.*": "ImageDecoder is not supported: pictures are decoded before a model runs",
}

# Its stored answer counts the overhang of a last window as padding, unlike the other cases and ONNX Runtime.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"

OPENCL_SAMPLE = {
    f"test_{name}"
    for name in (
        *("acos", "attention_4d_causal", "gather_elements_negative_indices", "gridsample_nearest"),
        *("cast_FLOAT_to_BFLOAT16", "attention_4d_causal_bf16", "dequantizelinear_int4"),
        *("loop11", "resize_downsample_sizes_linear_antialias", "scatternd_add"),
    )
}


def element_types(case):
    return {info.type.tensor_type.elem_type for info in [*case.model.graph.input, *case.model.graph.output]}


def is_checkable(case):
    is_standard = not any(node.domain for node in case.model.graph.node)
    draws = re.search("bernoulli|training_dropout", case.name)
    return is_standard and element_types(case) <= PLAIN_TYPES | NARROW_TYPES and not draws


with warnings.catch_warnings(action="ignore"):
    CASES = [case for case in load_model_tests(kind="node") if is_checkable(case)]

# The figures are for this set. The rest only have random data, but a name cannot tell that.
PLAIN = [case for case in CASES if "random" not in case.name]
FLOAT32 = [case for case in PLAIN if element_types(case) & (FLOATS | NARROW_TYPES) == {TensorProto.FLOAT}]
ON_OPENCL = [case for case in CASES if case.name in OPENCL_SAMPLE or os.environ.get("TRINN_ALL_NODE_CASES")]
_BY_OPERATOR = {case.model.graph.node[0].op_type: case for case in CASES if len(case.model.graph.node) == 1}
WITH_UNKNOWN_RANKS = CASES if os.environ.get("TRINN_ALL_NODE_CASES") else list(_BY_OPERATOR.values())


def expected_failure(case):
    if case.name == DISPUTED:
        return pytest.mark.xfail(raises=AssertionError, reason="the stored answer is wrong", strict=True)
    for pattern, reason in REFUSED.items():
        if re.fullmatch(f"test_{pattern}", case.name):
            return pytest.mark.xfail(raises=UnsupportedError, reason=reason, strict=True)
    return None


def each_of(cases):
    parameters = [
        pytest.param(case, id=case.name.removeprefix("test_"), marks=expected_failure(case) or ())
        for case in cases
    ]
    return pytest.mark.parametrize("case", parameters)


class Trial:
    """A runtime that prefers one backend, and remembers which cases it placed wholly there."""

    def __init__(self, runtime):
        self.runtime = runtime
        self._is_native = {}

    def load(self, case):
        model = self.runtime.load(case.model)
        self._is_native[case.name] = all(actor.backend != "reference" for actor in model.explain().actors)
        return model

    def check(self, case):
        with self.load(case) as model:
            check(case, lambda feeds: model.run(feeds).values())

    def is_native(self, case):
        if case.name not in self._is_native and not expected_failure(case):
            self.load(case).close()
        return self._is_native.get(case.name, False)


@pytest.fixture(scope="module")
def cpu_first(cpu_runtime):
    return Trial(cpu_runtime)


@pytest.fixture(scope="module")
def opencl_first(opencl_device):
    with trinn.sync.open_runtime(backends=["opencl", "reference"]) as runtime:
        yield Trial(runtime)


@each_of(CASES)
def test_with_cpu_first(cpu_first, case):
    cpu_first.check(case)


@pytest.mark.opencl
@each_of(ON_OPENCL)
def test_with_opencl_first(opencl_first, case):
    opencl_first.check(case)


@each_of(CASES)
def test_with_dynamic_sizes(case):
    """As in a real model: the first input has sizes that are not declared, and the others are stored."""

    def compute(feeds):
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        for info in model.graph.input[:1]:
            for dim in info.type.tensor_type.shape.dim:
                dim.dim_param = "?"
        for info in model.graph.input[1:]:
            model.graph.initializer.append(numpy_helper.from_array(feeds[info.name], info.name))
        return run(model, feeds)

    check(case, compute)


def without_shapes(model, feeds):
    for info in model.graph.input:
        info.type.tensor_type.ClearField("shape")
    return feeds


def behind_squeezes(model, feeds):
    """Each input comes with one more axis. Squeeze takes all those of size 1, and its own are put back."""
    graph = model.graph
    for info in graph.input:
        name, array = info.name, feeds[info.name]
        info.CopyFrom(declare(f"{name} given", array.dtype, [None] * (array.ndim + 1)))
        ones = [axis for axis, size in enumerate(array.shape) if size == 1]
        graph.node.append(helper.make_node("Squeeze", [info.name], [f"{name} bare" if ones else name]))
        if ones and max(opset.version for opset in model.opset_import) < 13:
            graph.node.append(helper.make_node("Unsqueeze", [f"{name} bare"], [name], axes=ones))
        elif ones:
            graph.initializer.append(numpy_helper.from_array(np.array(ones), f"{name} ones"))
            graph.node.append(helper.make_node("Unsqueeze", [f"{name} bare", f"{name} ones"], [name]))
    return {f"{name} given": array[None] for name, array in feeds.items()}


@pytest.mark.parametrize("hide_ranks", [without_shapes, behind_squeezes])
@each_of(WITH_UNKNOWN_RANKS)
def test_with_unknown_ranks(cpu_runtime, case, hide_ranks):
    def compute(feeds):
        source = onnx.ModelProto.FromString(case.model.SerializeToString())
        feeds = hide_ranks(source, feeds)
        with cpu_runtime.load(source) as model:
            return model.run(feeds).values()

    check(case, compute)


def test_the_disputed_case_agrees_with_onnx_runtime(cpu_first):
    (case,) = (case for case in CASES if case.name == DISPUTED)
    feeds, _ = next(data_sets(case))
    with cpu_first.load(case) as model:
        assert_close(case, model.run(feeds).values(), run_peer(case.model, feeds))


def test_nearly_all_plain_cases_are_expected_to_pass():
    assert len(PLAIN) > 1500
    assert sum(not expected_failure(case) for case in PLAIN) >= 0.97 * len(PLAIN)


def test_most_float32_cases_run_wholly_on_cpu(cpu_first):
    assert_most_are_native(cpu_first.is_native, "cpu")


@pytest.mark.opencl
def test_most_float32_cases_run_wholly_on_opencl(opencl_device):
    """Loading would build every program, so this goes only as far as the placement."""

    def is_native(case):
        try:
            stages = analyse(partial(load, case.model), preferences).plain_stages()
            preferences.candidates([node for stage in stages for node in stage.computed])
        except UnsupportedError:
            return False
        return True

    with opened(OpenCLBackend(opencl_device)) as bench:
        preferences = Preferences([bench.backend], fallback=False)
        assert_most_are_native(is_native, "opencl")


def assert_most_are_native(is_native, backend):
    native = sum(map(is_native, FLOAT32))
    print(f"{native} of {len(FLOAT32)} float32 cases run wholly on {backend}")
    assert native >= 0.8 * len(FLOAT32)


def data_sets(case):
    for inputs, outputs in case.data_sets:
        feeds = {info.name: as_array(x) for info, x in zip(case.model.graph.input, inputs, strict=True)}
        yield feeds, map(as_array, outputs)


def as_array(tensor):
    return numpy_helper.to_array(tensor) if isinstance(tensor, TensorProto) else np.asarray(tensor)


def check(case, compute):
    for feeds, wanted in data_sets(case):
        assert_close(case, compute(feeds), wanted)


def assert_close(case, results, wanted):
    least = 1e-3 if re.match("test_(dft|stft)", case.name) else 1e-6
    for actual, expected in zip(results, wanted, strict=True):
        if expected.dtype in NARROW:
            assert actual.dtype == expected.dtype
            rtol = 2**-6 if expected.dtype == BFLOAT16 else 0  # two steps, as onnx's own runner allows
            np.testing.assert_allclose(
                actual.astype(float), expected.astype(float), rtol, case.atol, strict=True
            )
        elif expected.dtype.kind == "f":
            rtol, atol = (1e-2, 1e-3) if expected.dtype == np.float16 else (0, least)
            np.testing.assert_allclose(
                actual, expected, max(case.rtol, rtol), max(case.atol, atol), strict=True
            )
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)
