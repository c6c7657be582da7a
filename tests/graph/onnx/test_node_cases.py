"""The node cases that ship with onnx: each one is computed correctly, or refused for a known reason."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests

from tests.graph.onnx.models import run, run_peer
from trinn.errors import Error, UnsupportedError

# The type codes of booleans, and of the integers and floats that numpy has.
PLAIN_TYPES = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(code)) for code in "?bhiqBHIQefd"}

# Operators that are not lowered. A case that is refused for any other operator fails.
MISSING_OPERATORS = """
    Acos AffineGrid Asin Atan Attention Bernoulli BitCast CausalConvWithState Col2Im Compress ConvInteger
    CumProd CumSum DFT DeformConv DequantizeLinear DequantizePacked Det DynamicQuantizeLinear GRU GridSample
    GroupedMatMul ImageDecoder LinearAttention LogCumSumExp Loop MatMulInteger MaxUnpool MelWeightMatrix
    NonMaxSuppression NonZero OptionalGetElement OptionalHasElement Pack QLinearConv QLinearMatMul
    QuantizeLinear RNN RandomUniformLike RoiAlign STFT Scan Scatter ScatterElements
    ScatterND TensorScatter TfIdfVectorizer TopK Unique Unpack
"""

# Patterns of case names, with what their error must say.
ALWAYS_REFUSED = {
    r"batchnorm_.*_training_mode": "training mode",
    r"constant_pad_negative_pads": "cannot pad",  # it crops more than there is
    r"einsum_batch_diagonal": "diagonals",
    r"lstm_with_peepholes": "sequence_lens",
    r"maxpool_with_argmax_.*": "output 2",
    r"resize_.*_not_(larger|smaller)": "aspect ratio",
    r"resize_tf_crop_and_resize.*": "tf_crop_and_resize",
}
REFUSED_AS_SHIPPED = {
    r"affine_grid_2d.*_expanded": "rank of an input must be known",
    r"training_dropout.*": "training mode",
}
REFUSED_WITH_DYNAMIC_SIZES = {
    r"convtranspose_kernel_shape": "known at load",
    r"training_dropout(_default)?(_mask)?": "training mode",
}

# It counts the overhang of a last window, which is not padding. ONNX Runtime stands in for its answer.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in load_model_tests(kind="node") if is_plain(case.model.graph)]


def is_plain(graph):
    types = {info.type.tensor_type.elem_type for info in [*graph.input, *graph.output]}
    return types <= PLAIN_TYPES and not any(node.domain for node in graph.node)


def as_shipped(model, feeds):
    return model


def with_dynamic_sizes(model, feeds):
    """As in a real model: the first input has sizes that are not declared, and the others are stored."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for info in model.graph.input[:1]:
        for dim in info.type.tensor_type.shape.dim:
            dim.dim_param = "?"
    for info in model.graph.input[1:]:
        model.graph.initializer.append(numpy_helper.from_array(feeds[info.name], info.name))
    return model


@pytest.mark.parametrize(
    ("variant", "refused"),
    [(as_shipped, REFUSED_AS_SHIPPED), (with_dynamic_sizes, REFUSED_WITH_DYNAMIC_SIZES)],
)
def test_node_cases(cases, variant, refused):
    faults = {case.name: fault(case, variant, ALWAYS_REFUSED | refused) for case in cases}
    assert len(faults) > 1000
    assert {name: text for name, text in faults.items() if text} == {}


def fault(case, variant, refused):
    """What is wrong with how the case turns out, if anything is."""
    reasons = [reason for pattern, reason in refused.items() if re.fullmatch(f"test_{pattern}", case.name)]
    try:
        check(case, variant)
    except AssertionError as error:
        return str(error)
    except Error as error:
        return None if lacks_operators(error) or any(each in str(error) for each in reasons) else repr(error)
    return "it is no longer refused" if reasons else None


def lacks_operators(error):
    listed = re.search(r"unsupported operators at opset \d+: (.*)", str(error))
    is_known = listed and set(listed[1].split(", ")) <= set(MISSING_OPERATORS.split())
    return isinstance(error, UnsupportedError) and is_known


def check(case, variant):
    for inputs, outputs in case.data_sets:
        feeds = {info.name: as_array(x) for info, x in zip(case.model.graph.input, inputs, strict=True)}
        wanted = run_peer(case.model, feeds) if case.name == DISPUTED else map(as_array, outputs)
        for actual, expected in zip(run(variant(case.model, feeds), feeds), wanted, strict=True):
            if expected.dtype.kind != "f":
                np.testing.assert_array_equal(actual, expected, strict=True)
                continue
            rtol, atol = (1e-2, 1e-3) if expected.dtype == np.float16 else (0, 1e-6)
            np.testing.assert_allclose(
                actual, expected, max(case.rtol, rtol), max(case.atol, atol), strict=True
            )


def as_array(tensor):
    return numpy_helper.to_array(tensor) if isinstance(tensor, TensorProto) else np.asarray(tensor)
