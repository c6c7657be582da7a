"""Large tensors are read from the file itself, and protobuf never sees their data."""

import random
import re

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from tests.graph.onnx.models import declare, load, make_graph, make_model, run, single
from trinn.errors import Error, ModelError
from trinn.graph.onnx import wire
from trinn.graph.onnx.wire import without_large_data

COUNT = 5000
WEIGHTS = np.arange(COUNT, dtype=np.float32)
X = np.ones(COUNT, np.float32)


def everywhere():
    """x plus the weights four times: from an initializer, an attribute, a subgraph and a function."""
    tensor = numpy_helper.from_array(WEIGHTS)
    branch = make_graph([helper.make_node("Add", ["x", "s"], ["t"])], (), ["t"], {"s": WEIGHTS})
    nodes = [
        helper.make_node("Constant", [], ["a"], value=tensor),
        helper.make_node("If", ["yes"], ["b"], then_branch=branch, else_branch=branch),
        helper.make_node("Weights", [], ["f"], domain="own"),
        helper.make_node("Sum", ["i", "a", "b", "f"], ["y"]),
    ]
    model = make_model(nodes, [declare("x", shape=[COUNT])], constants={"i": WEIGHTS, "yes": True})
    model.functions.append(helper.make_function("own", "Weights", [], ["a"], nodes[:1], model.opset_import))
    return model.SerializeToString()


def test_data_is_cut_wherever_it_is():
    file = everywhere()
    assert len(without_large_data(memoryview(file))) < 1000
    np.testing.assert_array_equal(run(file, {"x": X})[0], 1 + 4 * WEIGHTS)


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int64", "uint32", "bool"])
def test_each_way_to_store_elements(dtype, raw):
    weights = (WEIGHTS % 100).astype(dtype)
    model = single("Concat", weights[:1], weights, axis=0)
    tensor = model.graph.initializer[0]
    stored = weights.tobytes() if raw else weights
    tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, [COUNT], stored, raw=raw))
    (result,) = run(model.SerializeToString(), {"x": weights[:1]})
    np.testing.assert_array_equal(result[1:], weights, strict=True)


@pytest.mark.parametrize("dtype", ["float16", "int8", "uint8", "int16", "int32", "int64", "uint32", "uint64"])
def test_integers_are_decoded_in_pieces_that_end_anywhere(monkeypatch, dtype):
    monkeypatch.setattr(wire, "_PIECE", 101)
    weights = np.frombuffer(random.Random(0).randbytes(8 * COUNT), dtype)[:COUNT]
    model = single("Concat", weights[:1], weights, axis=0)
    tensor = model.graph.initializer[0]
    tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, [COUNT], weights))
    file = model.SerializeToString()
    assert len(without_large_data(memoryview(file))) < 1000
    np.testing.assert_array_equal(run(file, {"x": weights[:1]})[0][1:], weights, strict=True)


def delimited(number, payload):
    """A field that holds bytes, made by protobuf with the number of `raw_data` and given another."""
    return bytes([number << 3 | 2]) + onnx.TensorProto(raw_data=payload).SerializeToString()[1:]


def test_elements_may_be_split_among_fields():
    model = single("Add", X, WEIGHTS)
    tensor = model.graph.initializer.pop()
    tensor.ClearField("raw_data")
    halves = b"".join(delimited(4, half.tobytes()) for half in np.split(WEIGHTS, 2))
    file = model.SerializeToString() + delimited(7, delimited(5, halves + tensor.SerializeToString()))
    np.testing.assert_array_equal(run(file, {"x": X})[0], 1 + WEIGHTS)


@pytest.mark.parametrize(
    "fields",
    [
        {"data_type": onnx.TensorProto.FLOAT, "raw_data": WEIGHTS.tobytes()[:-1]},
        {"data_type": onnx.TensorProto.FLOAT, "raw_data": WEIGHTS.tobytes() + bytes(4)},
        {"data_type": onnx.TensorProto.INT32, "float_data": WEIGHTS},
        {"data_type": onnx.TensorProto.INT32, "int32_data": range(COUNT - 1)},
        {"data_type": onnx.TensorProto.INT8, "int32_data": [1] * (COUNT + 1)},
        {"data_type": onnx.TensorProto.INT64, "int32_data": range(COUNT)},
    ],
)
def test_data_must_fit_its_tensor(fields):
    model = single("Add", X, WEIGHTS)
    model.graph.initializer[0].CopyFrom(onnx.TensorProto(name="c0", dims=[COUNT], **fields))
    with pytest.raises(ModelError, match='initializer "c0": the stored data is not that of'):
        load(model.SerializeToString())


def test_a_damaged_file_is_refused_or_read_as_protobuf_reads_it():
    def outcome(read, file):
        try:
            return [
                value.type.array.tobytes()
                for value in load(read(file), outputs=["i", "a", "f"]).outputs.values()
            ]
        except (Error, DecodeError):
            return None

    file, rng, refused = everywhere(), random.Random(0), 0
    structure = [match.span() for match in re.finditer(re.escape(WEIGHTS.tobytes()), file)]
    places = [
        place for start, end in structure for place in (*range(start - 30, start), *range(end, end + 10))
    ]
    for place in rng.sample(places, 150):
        for damaged in (file[:place], file[:place] + rng.randbytes(1) + file[place + 1 :]):
            ours = outcome(bytes, damaged)
            refused += ours is None
            assert ours is None or ours == outcome(onnx.ModelProto.FromString, damaged)
    assert 150 < refused < 300
