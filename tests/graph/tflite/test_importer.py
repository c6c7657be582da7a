import numpy as np
import pytest

from tests.graph.tflite.harness import assert_agrees, floats, ints, load
from tests.graph.tflite.writer import Writer, options
from tests.support import interpret
from trinn.graph.ir import Source, nodes

WEIGHTS = floats(1, 3, 3, 2).astype(np.float16)
FEEDS = {"image": floats(1, 4, 4, 2), "offset": floats(2)}


def network():
    """A writer, and the outputs in an order that is neither alphabetical nor that of the operators."""
    writer = Writer()
    offset = writer.tensor("offset", shape=[2])
    image = writer.input("image", np.float32, [1, 4, 4, 2], signature=[-1, -1, -1, 2])
    writer.inputs.append(offset)
    weights = writer.apply("DEQUANTIZE", [writer.constant(WEIGHTS)], "weights", shape=WEIGHTS.shape)
    table = options("DepthwiseConv2D", stride_h=1, stride_w=1, fused_activation_function="RELU")
    features = writer.apply(
        "DEPTHWISE_CONV_2D", [image, weights, writer.constant(floats(2))], "features", table
    )
    total = writer.apply("ADD", [features, offset], "total", options("Add"))
    return writer, [total, features]


@pytest.mark.parametrize("external_buffers", [False, True])
def test_a_network_agrees_with_litert(external_buffers):
    writer, outputs = network()
    assert_agrees(writer.finish(outputs, external_buffers=external_buffers), FEEDS)


def test_names_order_and_dynamic_sizes():
    writer, outputs = network()
    graph = load(writer.finish(outputs))
    assert graph.name == "model.tflite"
    assert [(value.name, str(value.type)) for value in graph.inputs] == [
        ("image", "float32 [?, ?, ?, 2]"),
        ("offset", "float32 [2]"),
    ]
    assert len(set(graph.inputs[0].shape)) == 4
    assert [(name, value.name) for name, value in graph.outputs.items()] == [
        ("total", "total"),
        ("features", "features"),
    ]


def test_weights_fold_and_nodes_know_their_operators():
    writer, outputs = network()
    depthwise, add = Source("DEPTHWISE_CONV_2D", "features"), Source("ADD", "total")
    assert [(node.op.name, *node.sources) for node in nodes(load(writer.finish(outputs)))] == [
        ("Conv", depthwise),
        ("Map(max)", depthwise),
        ("Map(add)", add),
    ]


def test_chosen_outputs_leave_out_the_operators_that_they_do_not_need():
    writer, (total, _) = network()
    model = writer.finish([writer.apply("Postprocess", [total], "boxes")])
    results = interpret(load(model, outputs=["features", "weights", "offset"]), FEEDS)
    assert list(results) == ["features", "weights", "offset"]
    np.testing.assert_array_equal(results["weights"], WEIGHTS.astype(np.float32))
    np.testing.assert_array_equal(results["offset"], FEEDS["offset"])


def test_missing_and_repeated_names_are_made_unique():
    writer = Writer()
    x = writer.input("", np.float32, [2])
    inner = writer.apply("NEG", [x], "y")
    graph = load(writer.finish([writer.apply("ABS", [inner], "y"), writer.apply("RELU", [inner], "y")]))
    results = interpret(graph, {"tensor_0": np.float32([1, -2])})
    assert {name: array.tolist() for name, array in results.items()} == {"y": [1, 2], "y_3": [0, 2]}


def test_a_dynamic_batch_survives_shape_arithmetic():
    writer = Writer()
    x = writer.input("x", np.float32, [1, 2, 3], signature=[-1, 2, 3])
    shape = writer.apply("SHAPE", [x], "shape", options("Shape", out_type="INT32"), dtype=np.int32)
    operands = [shape, *(writer.constant(ints(n)) for n in (0, 1, 1))]
    batch = writer.apply(
        "STRIDED_SLICE", operands, "batch", options("StridedSlice", shrink_axis_mask=1), dtype=np.int32
    )
    sizes = [batch, writer.constant(np.int32(-1))]
    target = writer.apply("PACK", sizes, "target", options("Pack", values_count=2), dtype=np.int32)
    model = writer.finish([writer.apply("RESHAPE", [x, target], "y")])
    graph = load(model)
    assert graph.outputs["y"].shape == (graph.inputs[0].shape[0], 6)
    assert_agrees(model, {"x": floats(5, 2, 3)})
