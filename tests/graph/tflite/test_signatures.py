import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter

from tests.graph.tflite.harness import Case, assert_equal_outputs, fed, floats, load
from tests.graph.tflite.programs import arithmetic
from tests.graph.tflite.writer import Writer
from tests.support import interpret
from trinn.api.sources import read_graph
from trinn.errors import ModelError

FEEDS = {"right": floats(2), "left": floats(2)}


def two_signatures():
    writer = Writer()
    other = writer.subgraph()
    (a, b), (c, d) = ([each.input(name, np.float32, [2]) for name in "ab"] for each in (writer, other))
    difference, ratio = arithmetic(writer, "SUB", a, b, "y"), arithmetic(other, "DIV", c, d, "y")
    negated = other.apply("NEG", [ratio], "z")
    writer.signature("subtract", 0, {"right": b, "left": a}, {"difference": difference})
    outputs = {"negated": negated, "ratio": ratio}
    writer.signature("divide", other.close([ratio, negated]), {"right": d, "left": c}, outputs)
    return writer.finish([difference])


@pytest.mark.parametrize("signature", ["subtract", "divide"])
def test_agrees_with_litert(signature):
    graph = read_graph(two_signatures(), None, signature)
    expected = Interpreter(model_content=two_signatures()).get_signature_runner(signature)(**FEEDS)
    assert [value.name for value in graph.inputs] == list(FEEDS)
    assert_equal_outputs(interpret(graph, FEEDS), expected)


def test_without_a_signature_the_names_are_those_of_the_tensors():
    graph = load(two_signatures())
    assert ([value.name for value in graph.inputs], list(graph.outputs)) == (["a", "b"], ["y"])


def test_outputs_may_be_chosen_by_either_name():
    results = interpret(load(two_signatures(), signature="divide", outputs=["z", "ratio"]), FEEDS)
    ratio = FEEDS["left"] / FEEDS["right"]
    assert_equal_outputs(results, {"z": -ratio, "ratio": ratio})


ONNX_MODEL = onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], []))


@pytest.mark.parametrize(
    ("source", "remark"),
    [
        (two_signatures(), 'the model has "subtract", "divide"'),
        (Case("ABS", [fed(2)]).model(), "the model has none"),
        (ONNX_MODEL, "only TFLite models have signatures"),
        (ONNX_MODEL.SerializeToString(), "only TFLite models have signatures"),
        (load(two_signatures()), "only TFLite models have signatures"),
    ],
    ids=["others", "none", "ModelProto", "ONNX bytes", "Graph"],
)
def test_an_unknown_signature(source, remark):
    with pytest.raises(ModelError, match=f'there is no signature "add"; {remark}'):
        read_graph(source, None, "add")
