"""`precision="float16"`: stores tensors in float16 wherever the backend has kernels for that.

Each op states its role, as a `Precision`. What does not run in float16 stays float32, behind conversions,
and so do the graph's inputs and outputs. Nodes that get a float16 result are marked `is_narrowed`, so that
their kernels report an overflow.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trinn.backends.interface import Backend, answer_of
from trinn.compiler.placement import Preferences
from trinn.errors import UnsupportedError
from trinn.graph import ops
from trinn.graph.ir import Graph, Node, Value, nodes
from trinn.graph.lazy import converted
from trinn.graph.ops import Precision
from trinn.graph.types import FLOAT32, DType, TensorType

FLOAT16 = np.dtype(np.float16)
LARGEST_HALF = float(np.finfo(FLOAT16).max)

_WIDE = (FLOAT32, np.dtype(np.float64))
_NEVER_HALF = (Precision.FULL, Precision.BRANCHES, Precision.IGNORES)
_CARRIERS = (Precision.MOVES, Precision.BRANCHES, Precision.CONVERTS)
_BOUNDS = ("max", "min", "equal", "less", "less_equal")


def halve(graph: Graph, preferences: Preferences) -> Graph:
    """Put float16 between an optimised graph's operations. No operation changes its backend."""
    spared = _meeting_huge_numbers(graph) | _passing_through(graph)
    able = {node for node in nodes(graph) if node not in spared and _can_be_halved(node, preferences)}
    wanted = _wanted_in_half(graph, able)
    versions = _Versions()
    for node in nodes(graph):
        role, is_wanted = node.op.precision, node.outputs[0] in wanted
        if role is Precision.CONVERTS and _half_backend(node, preferences):
            versions.add_map(node, half=node in able and is_wanted)
        else:
            is_given = any(versions.is_half(value) for value in _data(node))
            is_given &= is_wanted or not isinstance(node.op, ops.Fused)  # as its epilogue would be alone
            follows = (is_given and is_wanted) if role is Precision.KEEPS else (is_given or is_wanted)
            versions.add(node, half=node in able and (role is Precision.LEADS or follows))
    outputs = {name: versions.get(value, value.dtype) for name, value in graph.outputs.items()}
    return Graph(graph.inputs, outputs, name=graph.name, variables=graph.variables)


def _data(node: Node) -> list[Value]:
    """The inputs that are float16 if the node is."""
    return [value for value in node.operands[: node.op.half_operands] if value.dtype == FLOAT32]


def _can_be_halved(node: Node, preferences: Preferences) -> bool:
    if node.op.precision in _NEVER_HALF or node.outputs[0].dtype != FLOAT32:
        return False
    if isinstance(node.op, ops.Alias):
        return True
    if (backend := _half_backend(node, preferences)) is None:
        return False
    data = _data(node)
    inputs = [
        Value(TensorType(FLOAT16, value.type.dims)) if value in data else value for value in node.inputs
    ]
    return answer_of(backend, _rebuilt(node, inputs, FLOAT16)) is True


def _half_backend(node: Node, preferences: Preferences) -> Backend | None:
    """The backend that `node` goes to, if that gains by float16."""
    try:
        backend = preferences.places(node)[0].backend
    except UnsupportedError:  # placement reports it, together with the others
        return None
    return backend if backend.config.half_precision else None


def _carried(node: Node) -> list[Value]:
    """The inputs that are copied to the result, or combined with it element by element."""
    if isinstance(node.op, ops.Fused):
        return node.operands[node.op.arity :]
    return node.operands if node.op.precision in _CARRIERS else []


def _passed_on(node: Node) -> list[Value]:
    """List the inputs whose digits may all reach the result. Of a product, those are its bias and extras."""
    anchor = node.op.anchor if isinstance(node.op, ops.Fused) else node.op
    if anchor.precision is Precision.LEADS and anchor.takes_epilogue:
        return node.operands[2:]
    return _carried(node) if anchor.precision in (Precision.LEADS, Precision.RESCALES) else node.operands


def _passing_through(graph: Graph) -> set[Node]:
    """The nodes that carry an input's floats to an output. As state, they would be rounded at every step."""
    given = {value for value in graph.inputs if value.dtype in _WIDE}
    for node in nodes(graph):
        if not given.isdisjoint(_passed_on(node)):
            given.update(value for value in node.outputs if value.dtype in _WIDE)
    found, needed = set(), given.intersection(graph.outputs.values())
    for node in reversed(nodes(graph)):
        if not needed.isdisjoint(node.outputs):
            found.add(node)
            needed.update(given.intersection(_passed_on(node)))
    return found


def _meeting_huge_numbers(graph: Graph) -> set[Node]:
    """The nodes that read or make numbers known to be beyond float16, as a mask of -1e9 is."""
    found: set[Node] = set()
    huge: set[Value] = set()
    for node in nodes(graph):
        op = node.op.epilogue if isinstance(node.op, ops.Fused) else node.op
        huge.update(filter(_overflows, _data(node)))
        if not huge.isdisjoint(_carried(node)) or (isinstance(op, ops.Map) and _has_huge_literal(op)):
            huge.update(value for value in node.outputs if value.dtype == FLOAT32)
        if not huge.isdisjoint([*_data(node), *node.outputs]):
            found.add(node)
    return found


def _has_huge_literal(op: ops.Map) -> bool:
    """Whether a literal is beyond float16. Bounds do not count: a Clip's is often the largest float32."""
    used = [op.steps[at] for step in op.steps if step.primitive not in _BOUNDS for at in step.arguments]
    return any(
        step.primitive == "literal" and step.dtype == FLOAT32 and LARGEST_HALF < abs(step.constant) < np.inf
        for step in used
    )


def _overflows(value: Value) -> bool:
    if not value.is_constant:
        return False
    array = value.type.array
    if array.min(initial=0) >= -LARGEST_HALF and array.max(initial=0) <= LARGEST_HALF:
        return False
    return bool((np.abs(array[np.isfinite(array)]) > LARGEST_HALF).any())


def _wanted_in_half(graph: Graph, able: set[Node]) -> set[Value]:
    """The values that some reader takes as float16, and that none takes as float32."""
    halves: set[Value] = set()
    singles = set(graph.outputs.values())
    for node in reversed(nodes(graph)):
        role, result = node.op.precision, node.outputs[0]
        is_half = node in able and (role is Precision.LEADS or (result in halves and result not in singles))
        if role in (Precision.IGNORES, Precision.CONVERTS) or (is_half and role is Precision.KEEPS):
            continue  # they take either
        data = _data(node) if is_half else []
        halves.update(data)
        singles.update(value for value in node.inputs if value not in data)
    return halves - singles


class _Versions:
    """Each value of the old graph in the new one: as it is made, and converted where that is needed."""

    def __init__(self) -> None:
        self._made: dict[Value, Value] = {}
        self._converted: dict[Value, Value] = {}

    def as_made(self, value: Value) -> Value:
        return self._made.get(value, value)

    def is_half(self, value: Value) -> bool:
        return self.as_made(value).dtype != value.dtype

    def get(self, value: Value, dtype: DType, reader: Node | None = None) -> Value:
        made = self.as_made(value)
        if made.dtype == dtype:
            return made
        if value not in self._converted:
            self._converted[value] = _converted(made, dtype, reader if dtype == FLOAT16 else made.producer)
        return self._converted[value]

    def add(self, node: Node, *, half: bool) -> None:
        if node.op.precision is Precision.IGNORES:
            inputs = list(map(self.as_made, node.inputs))
        else:
            data = _data(node) if half else []
            inputs = [
                self.get(value, FLOAT16 if value in data else value.dtype, node) for value in node.inputs
            ]
        self._adopt(node, inputs, half=half)

    def add_map(self, node: Node, *, half: bool) -> None:
        self._adopt(node, list(map(self.as_made, node.inputs)), half=half)

    def _adopt(self, node: Node, inputs: Sequence[Value], *, half: bool) -> None:
        rebuilt = _rebuilt(node, inputs, FLOAT16 if half else None)
        self._made.update(zip(node.outputs, rebuilt.outputs, strict=True))


def _converted(value: Value, dtype: DType, served: Node | None) -> Value:
    """Convert a value. The cast takes the sources, and so the pins, of the node that it serves."""
    if value.is_constant:
        return Value(converted(value.type, dtype))
    cast = ops.Map.single("cast", [value.dtype], dtype)
    node = Node(cast, (value,), served.sources if served else (), is_narrowed=dtype == FLOAT16)
    node.outputs = (Value(TensorType(dtype, value.type.dims), node, value.name),)
    return node.outputs[0]


def _rebuilt(node: Node, inputs: Sequence[Value], result: DType | None) -> Node:
    """Rebuild `node` on inputs that may be float16, with a first output of type `result` if given."""
    op, dtypes = node.op, [value.dtype for value in inputs]
    if isinstance(op, ops.Map):
        op = _with_casts(op, dtypes, result)
    elif isinstance(op, ops.Fused) and result is not None:
        op = replace(op, epilogue=_with_casts(op.epilogue, [result, *dtypes[op.arity :]], result))
    rebuilt = Node(op, tuple(inputs), node.sources, is_narrowed=result is not None)
    rebuilt.outputs = tuple(
        Value(value.type if result is None else TensorType(result, value.type.dims), rebuilt, value.name)
        for value in node.outputs
    )
    return rebuilt


def _with_casts(op: ops.Map, dtypes: Sequence[DType], result: DType | None) -> ops.Map:
    """Rebuild a map to do the same arithmetic on inputs of `dtypes`."""
    steps: list[ops.ScalarOp] = []
    positions: list[int] = []
    for step in op.steps:
        if step.primitive == "input" and (stored := dtypes[int(step.constant)]) != step.dtype:
            steps += [replace(step, dtype=stored), ops.ScalarOp("cast", step.dtype, (len(steps),))]
        else:
            steps.append(replace(step, arguments=tuple(positions[old] for old in step.arguments)))
        positions.append(len(steps) - 1)
    if result is not None:
        steps.append(ops.ScalarOp("cast", result, (len(steps) - 1,)))
    return ops.Map(tuple(steps))
