"""Writes docs/operators.md from the importers' registries and the backends' own answers.

python -m scripts.list_operators
"""

import contextlib
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from trinn.backends.cpu import kernels
from trinn.backends.gpu.limits import Limits
from trinn.backends.gpu.planning import objection
from trinn.errors import ModelError
from trinn.graph import builder, ops
from trinn.graph.ir import Node, Value, apply, constant, elementwise
from trinn.graph.onnx import registry as onnx_registry
from trinn.graph.onnx.domains import MICROSOFT, ML, NEWEST_OPSET, STANDARD, Operator
from trinn.graph.onnx.functions import find_definition
from trinn.graph.quantization import integer_product
from trinn.graph.tflite import circle
from trinn.graph.tflite import registry as tflite_registry
from trinn.graph.types import DType
from trinn.testing.case import Case, Constant
from trinn.testing.cases import CASES

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"

DTYPES = [np.dtype(code) for code in "fedbBhHiIqQ?"]
GPU = Limits(
    is_gpu=True,
    compute_units=32,
    group_size=256,
    local_bytes=1 << 15,
    buffer_bytes=1 << 32,
    parameter_bytes=1024,
    has_doubles=True,
)
BACKENDS: dict[str, Callable[[Node], bool]] = {
    "`cpu`": lambda node: kernels.supports(node) is True,
    "GPU": lambda node: objection(node, GPU) is None,
}

TEMPLATE = """\
# Operators

`python -m scripts.list_operators` writes this page, and a test keeps it current.

An importer lowers each operator to core ops, and each core op runs on the first backend that has a kernel
for it. `reference` has them all. `model.explain()` names every fall-back and its reason, and a model with
unsupported operators raises one `UnsupportedError` that lists them.

## ONNX

The standard domain from opset 7 to {newest}, with each version's own meaning, and a model's own functions.
Tensors may be booleans, integers, floats or [narrow types](quantization.md#narrow-types).
An operator is known by its domain and its name, and each domain has its own opset. Others can be added
as [custom operators](extending.md#custom-operators).
Random operators draw afresh on every run; a seed fixes the series, which is not ONNX Runtime's.

Strings, sequences, maps and optionals work inside a graph, and
[as its inputs and outputs](api.md#strings-and-containers). Operators that read strings run on `reference`.
NonZero, Scan and those that resample images take no strings, and a loop stacks none. A sequence that is
built or joined one tensor at a time is copied at each, so its time grows with the square of its length.

An operator on 16-bit floats computes in float32 and rounds only its result. The list also has what
ONNX Runtime takes in the standard domain beyond the standard: LayerNormalization before opset 17,
SimplifiedLayerNormalization, and old experimental operators such as ImageScaler.

Lowered directly ({direct_count}):

{direct}

Lowered through the function in their schema ({defined_count}):

{defined}

Not supported ({missing_count}):

{missing}

`pytest tests/graph/onnx/test_node_cases.py` runs onnx's own node cases, and lists those that are refused.

### com.microsoft

What ONNX Runtime's optimisers and quantisers write ({microsoft_count}):

{microsoft}

Fused operators are lowered to the same core ops as the graphs that they came from, and so get the same
kernels. See [quantisation](quantization.md) for the 8-bit ones and for packed weights. A file that
ONNX Runtime saved at `ORT_ENABLE_ALL` may be laid out for one processor, in `com.microsoft.nchwc`, and is
then refused: save it at `ORT_ENABLE_EXTENDED`.

MoE and QMoE compute every expert for every token, so a large mixture is slow. They normalise the routing
weights only if `normalize_routing_weights` says so.

### ai.onnx.ml

Classical machine learning ({ml_count}):

{ml}

Where the standard says little, these compute what ONNX Runtime does. They differ from it where it goes
against the standard or its own scores: `post_transform` is always applied, and by the standard's codes; a
target with no votes still gets its base value; and of two classes, the one with the higher score is the
label. Look-ups of categories run on `reference`, and so do support vectors, which need float64.

## TFLite

Builtin operators ({builtin_count}):

{builtin}

Custom operators ({custom_count}):

{custom}

## circle

[circle files](circle.md) have all of TFLite's operators, and these ({circle_count}):

{circle}

## Backends

The dtypes for which each backend takes a typical node: constant weights and axes, and two spatial axes.
The GPU column is for `cuda` and `opencl`, on a device with float64. Reshapes, shape arithmetic, branches and
loops need no kernel. `Map` is any elementwise expression, and `Suppress` is non-maximum suppression.
`Recurrent` is an LSTM, a GRU or an RNN with the usual activations. One with peepholes, `clip` or other
activations is a loop of simpler ops.

| Core op | {backends} |
| --- | --- | --- |
{rows}
"""


def retyped(case: Case, dtype: DType) -> Value:
    """The result of a case, with `dtype` for each operand that has the first one's."""
    inputs = list(case.inputs)
    for position in case.op.operands(len(inputs)):
        if case.arrays[position].dtype == case.arrays[0].dtype:
            array = np.ones(case.arrays[position].shape, dtype)
            inputs[position] = Constant(array) if isinstance(inputs[position], Constant) else array
    return replace(case, inputs=inputs).node().outputs[0]


def typical_results(dtype: DType) -> dict[str, Callable[[], Value]]:
    """For each row, a way to make a node. That raises `ModelError` if the op cannot take `dtype`."""
    results = written_results(dtype)
    covered = (ops.Fused, *(getattr(ops, name.split()[0]) for name in results))
    for case in sorted(CASES, key=lambda case: len(case.refused_by)):
        if not isinstance(case.op, covered):
            results.setdefault(type(case.op).__name__, partial(retyped, case, dtype))
    return dict(sorted(results.items(), key=lambda row: row[0].split()[0]))


def written_results(dtype: DType) -> dict[str, Callable[[], Value]]:
    """The rows that an op's first case cannot give: its attributes hold the dtype, or decide the answer."""
    image, matrix, vector = (builder.placeholder("x", dtype, (8,) * rank) for rank in (4, 2, 1))

    def stored(*shape: int) -> Value:
        return constant(np.ones(shape, dtype))

    return {
        "BitCast": lambda: apply(ops.BitCast(dtype), matrix),
        "IntegerProduct": lambda: integer_product(
            ops.IntegerProduct(ops.MatMul()), matrix, stored(8, 8), (stored(), stored(8)), None
        ),
        "Map": lambda: elementwise("and" if dtype.kind == "b" else "mul", matrix, vector),
        "Random": lambda: builder.random("uniform", [8], dtype),
        "Reduce (argmax, argmin)": lambda: builder.reduce(matrix, "argmax", [1]),
        "Reduce (sum, mean, prod, max, min)": lambda: builder.reduce(matrix, "max", [1]),
        "Resize (nearest)": lambda: apply(ops.Resize((1, 2)), image, constant([4, 4])),
        "Resize (linear, cubic)": lambda: apply(ops.Resize((1, 2), "linear"), image, constant([4, 4])),
        "View (transpose, slice, expand)": lambda: builder.transpose(matrix, (1, 0)),
    }


def backend_rows() -> Iterator[str]:
    nodes: dict[str, dict[DType, Node]] = {}
    for dtype in DTYPES:
        for name, make in typical_results(dtype).items():
            typed = nodes.setdefault(name, {})
            with contextlib.suppress(ModelError):
                if node := make().producer:
                    typed[dtype] = node
    for name, typed in nodes.items():
        taken = [[str(dtype) for dtype in typed if takes(typed[dtype])] for takes in BACKENDS.values()]
        cells = ["all" if len(names) == len(DTYPES) else ", ".join(names) or "none" for names in taken]
        yield f"| {name} | {' | '.join(cells)} |"


def operator_lists() -> dict[str, list[str]]:
    newest, direct = NEWEST_OPSET, set(onnx_registry.lowered_operators(STANDARD))
    standard = {schema.name for schema in onnx.defs.get_all_schemas_with_history() if not schema.domain}
    others = {name for name in standard - direct if onnx.defs.has(name, newest)}
    defined = {name for name in others if find_definition(Operator(STANDARD, name, newest))}
    tflite = tflite_registry.lowered_operators()
    return {
        "direct": sorted(direct),
        "defined": sorted(defined),
        "missing": sorted(others - defined),
        "microsoft": onnx_registry.lowered_operators(MICROSOFT),
        "ml": onnx_registry.lowered_operators(ML),
        "builtin": [
            name for name, is_custom in tflite if not is_custom and name not in circle.OPERATORS.values()
        ],
        "circle": [name for name, _ in tflite if name in circle.OPERATORS.values()],
        "custom": [name for name, is_custom in tflite if is_custom],
    }


def page() -> str:
    lists = operator_lists()
    return TEMPLATE.format(
        newest=NEWEST_OPSET,
        backends=" | ".join(BACKENDS),
        rows="\n".join(backend_rows()),
        **{key: textwrap.fill(", ".join(f"`{name}`" for name in names), 110) for key, names in lists.items()},
        **{f"{key}_count": len(names) for key, names in lists.items()},
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
