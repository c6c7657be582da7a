import struct

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

from tests.graph.tflite.cases import CASES
from tests.graph.tflite.harness import Case, Fed, assert_agrees, computed, fed, floats, ints, load
from tests.graph.tflite.writer import Writer, options
from tests.support import interpret
from trinn.errors import Error
from trinn.graph.tflite.registry import _lowerings


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_agrees_with_litert(case, dynamic):
    assert_agrees(case.model(dynamic=dynamic), case.feeds, case.kernels)


def test_every_operator_has_a_case():
    tested_apart = {
        *("ASSIGN_VARIABLE", "CALL_ONCE", "IF", "READ_VARIABLE", "VAR_HANDLE", "WHILE"),
        *("Convolution2DTransposeBias", "DENSIFY", "UNIDIRECTIONAL_SEQUENCE_LSTM"),
    }
    assert {kind for kind, _ in _lowerings} == {case.kind for case in CASES} | tested_apart


@pytest.mark.parametrize(
    ("kind", "flags", "row", "expected"),
    [
        ("RESIZE_BILINEAR", {}, [0, 4], [0, 2, 4, 4]),
        ("RESIZE_BILINEAR", {"half_pixel_centers": True}, [0, 4], [0, 1, 3, 4]),
        ("RESIZE_BILINEAR", {"align_corners": True}, [0, 4], [0, 4 / 3, 8 / 3, 4]),
        ("RESIZE_NEAREST_NEIGHBOR", {"half_pixel_centers": True}, [0, 1, 2, 3], [1, 3]),
    ],
)
def test_resized_row(kind, flags, row, expected):
    table = options(kind.title().replace("_", ""), **flags)
    case = Case(kind, [Fed(np.float32(row).reshape(1, 1, -1, 1)), ints(1, len(expected))], table)
    np.testing.assert_allclose(interpret(load(case.model()), case.feeds)["y0"].ravel(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("flags", "size", "output"),
    [({}, 14, 46), ({"half_pixel_centers": True}, 2, 41), ({"align_corners": True}, 8, 47)],
)
def test_nearest_neighbour_breaks_ties_in_float32(flags, size, output):
    table = options("ResizeNearestNeighbor", **flags)
    case = Case("RESIZE_NEAREST_NEIGHBOR", [fed(1, 2, size, 1), ints(4, output)], table)
    assert_agrees(case.model(), case.feeds)


@pytest.mark.parametrize(
    ("padding", "kernel", "sizes"),
    [(1, (2, 3), (8, 9)), (1, (4, 4), (8, 9)), (1, (3, 5), (7, 8)), (2, (3, 4), (9, 10))],
)
def test_mediapipe_transposed_convolution(padding, kernel, sizes):
    writer = Writer()
    x = writer.input("x", np.float32, [1, 4, 3, 2])
    operands = [x, writer.constant(floats(3, *kernel, 2)), writer.constant(floats(3))]
    packed = struct.pack("<3i", padding, 3, 2)
    y = writer.apply("Convolution2DTransposeBias", operands, "y", packed, shape=[1, *sizes, 3])
    # Only LiteRT's default delegate has this operator.
    assert_agrees(writer.finish([y]), {"x": floats(1, 4, 3, 2)}, OpResolverType.AUTO)


@pytest.mark.parametrize(
    "case",
    [
        Case("GATHER", [fed(3, 2), Fed(ints(-1))], options("Gather")),
        Case("GATHER", [fed(2, 3), Fed(ints([3], [0]))], options("Gather", axis=1, batch_dims=1)),
        Case("GATHER_ND", [fed(3, 2), computed(ints([0, 2]))]),
        Case("EMBEDDING_LOOKUP", [Fed(ints(3)), floats(3, 2)]),
        Case("SLICE", [fed(4), ints(2), ints(3)]),
        Case("SPLIT", [np.int32(0), fed(5)], options("Split", num_splits=2), [np.float32] * 2),
        Case("UNPACK", [fed(3, 2)], options("Unpack", num=2), [np.float32] * 2),
        Case("SPACE_TO_DEPTH", [fed(1, 3, 4, 1)], options("SpaceToDepth", block_size=2)),
    ],
    ids=str,
)
def test_a_request_that_does_not_fit_is_an_error(case):
    graph = load(case.model(dynamic=True))
    with pytest.raises(Error, match=r"out of range|cannot reshape"):
        interpret(graph, case.feeds)
