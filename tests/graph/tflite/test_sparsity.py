import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from tests.graph.tflite.harness import assert_agrees, floats, load, run_litert
from tests.graph.tflite.writer import Writer, options
from trinn.errors import ModelError

DENSE, SPARSE = False, True


def pruned(*shape):
    """Whole blocks, rows and single elements are zero."""
    array = floats(*shape)
    array[array < 0], array[1], array[..., :2, :4] = 0, 0, 0
    return array


def compress(array, order, formats, blocks, index_type="Int32Vector"):
    """The stored elements and their description. `blocks` gives a block's size along some axes."""
    split = [
        part
        for axis, size in enumerate(array.shape)
        for part in (size // blocks.get(axis, 1), blocks.get(axis, 1))
    ]
    axes = [*range(0, len(split), 2), *(2 * axis + 1 for axis in blocks)]
    unblocked = [axis for axis in range(len(split)) if axis not in axes]
    tree = array.reshape(split).transpose(axes + unblocked).reshape([split[axis] for axis in axes])
    nodes, levels = [tree.transpose(order)], []
    for is_sparse in formats:
        kept = [[n for n, child in enumerate(node) if child.any() or not is_sparse] for node in nodes]
        level = schema.DimensionMetadataT(format=int(is_sparse), denseSize=0 if is_sparse else len(nodes[0]))
        if is_sparse:
            vector = getattr(schema, f"{index_type}T")
            level.arraySegmentsType = level.arrayIndicesType = getattr(schema.SparseIndexVector, index_type)
            level.arraySegments = vector(np.cumsum([0, *map(len, kept)]).tolist())
            level.arrayIndices = vector([n for children in kept for n in children])
        nodes = [node[n] for node, children in zip(nodes, kept, strict=True) for n in children]
        levels.append(level)
    return np.array(nodes), schema.SparsityParametersT(order, list(blocks), levels)


def add_sparse(writer, shape, stored, sparsity):
    index = writer.constant(stored, "weights")
    writer.tensors[index].shape, writer.tensors[index].sparsity = list(shape), sparsity
    return index


def densifier(shape, stored, sparsity):
    writer = Writer()
    weights = add_sparse(writer, shape, stored, sparsity)
    return writer.finish([writer.apply("DENSIFY", [weights], "y", dtype=stored.dtype, shape=shape)])


@pytest.mark.parametrize(
    ("dtype", "index_type"),
    [(np.float32, "Int32Vector"), (np.float16, "Uint16Vector"), (np.int8, "Uint8Vector")],
)
@pytest.mark.parametrize(
    ("shape", "order", "formats", "blocks"),
    [
        ((6, 8), [0, 1], [DENSE, DENSE], {}),
        ((6, 8), [0, 1], [DENSE, SPARSE], {}),
        ((6, 8), [0, 1], [SPARSE, DENSE], {}),
        ((6, 8), [0, 1], [SPARSE, SPARSE], {}),
        ((6, 8), [1, 0], [DENSE, SPARSE], {}),
        ((6, 8), [0, 1, 2], [DENSE, SPARSE, DENSE], {1: 4}),
        ((6, 8), [0, 1, 2, 3], [DENSE, SPARSE, DENSE, DENSE], {0: 2, 1: 4}),
        ((6, 8), [0, 1, 3, 2], [SPARSE, SPARSE, DENSE, DENSE], {0: 2, 1: 2}),
        ((3, 4, 5), [2, 0, 1], [SPARSE, DENSE, SPARSE], {}),
        ((4, 1, 3, 8), [0, 1, 2, 3, 4], [DENSE, DENSE, DENSE, SPARSE, DENSE], {0: 2}),
    ],
    ids=str,
)
def test_densify(shape, order, formats, blocks, dtype, index_type):
    array = (pruned(*shape) * 50).astype(dtype)
    model = densifier(shape, *compress(array, order, formats, blocks, index_type))
    (expected,) = run_litert(model, {}).values()  # under a name of LiteRT's own
    np.testing.assert_array_equal(expected, array, strict=True)
    np.testing.assert_array_equal(load(model).outputs["y"].type.array, array, strict=True)


def test_fully_connected_takes_sparse_weights_directly():
    writer = Writer()
    weights = add_sparse(writer, (6, 8), *compress(pruned(6, 8), [0, 1, 2], [DENSE, SPARSE, DENSE], {1: 4}))
    operands = [writer.input("x", np.float32, [2, 8]), weights, writer.constant(floats(6))]
    y = writer.apply("FULLY_CONNECTED", operands, "y", options("FullyConnected"))
    assert_agrees(writer.finish([y]), {"x": floats(2, 8)})


@pytest.mark.parametrize(
    ("part", "field", "value", "problem"),
    [
        (lambda table: table, "traversalOrder", [0, 0], "must each cover 2 axes"),
        (lambda table: table.dimMetadata[0], "denseSize", 3, "a dense level of 3 stands for an axis of 2"),
        (lambda table: table.dimMetadata[1].arraySegments, "values", [0, 3, 2], "segments do not fit"),
        (lambda table: table.dimMetadata[1].arrayIndices, "values", [0, 2], "an index is out of range"),
        (lambda table: table.dimMetadata[1], "arrayIndices", None, "lacks its indices"),
    ],
)
def test_a_description_that_does_not_fit(part, field, value, problem):
    stored, sparsity = compress(np.eye(2, dtype=np.float32), [0, 1], [DENSE, SPARSE], {})
    setattr(part(sparsity), field, value)
    with pytest.raises(ModelError, match=problem):
        load(densifier((2, 2), stored, sparsity))
