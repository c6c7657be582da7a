"""Cuts a graph before the first operator that only a request can settle, and specialises what follows.

The head is compiled at load. The remainder is built again for each set of facts that requests bring: the
ranks of the tensors that cross the cut, and any sizes or contents that the operator asked for. All other
sizes stay symbols. A specialised remainder is a graph like any other, and may need a cut of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from trinn.backends.reference import evaluate
from trinn.errors import Error, InputError, ModelError, restated
from trinn.graph import control, limits, ops
from trinn.graph.deferral import deferring
from trinn.graph.dims import unknown
from trinn.graph.ir import (
    Graph,
    Node,
    Value,
    apply_all,
    attributed_to,
    constant,
    constants_of,
    copy_nodes,
    folding,
    nodes,
)
from trinn.graph.lazy import LazyType
from trinn.graph.ops.control import Need
from trinn.graph.types import Array, TensorType

Conditions: TypeAlias = frozenset[Value]
"""Those of the branches that a value lies in. With any at all, a request may not compute it."""

_BYTES_PER_NODE = 64
"""What a node of a remainder earns of the budget for loading, in place of its bytes in the file."""


class Remainder:
    """A graph to be specialised by the ranks of the inputs that it reads, and by `needs`."""

    def __init__(self, graph: Graph, needs: Iterable[Need] = ()) -> None:
        self._graph, self._needs = graph, list(needs)
        unranked = _unranked_inputs(graph)
        self._unranked = [position for position, value in enumerate(graph.inputs) if value in unranked]

    def reads(self, position: int) -> bool:
        """Whether an input's contents choose the variant. Of any other input only the shape is looked at."""
        return (position, None) in self._needs

    def key(self, arrays: Sequence[Array]) -> Hashable:
        """Make a key that is equal for requests that can share a variant."""
        return (
            *(len(arrays[position].shape) for position in self._unranked),
            *(_answer(arrays[position], axis) for position, axis in self._needs),
        )

    def types_for(self, arrays: Sequence[Array]) -> list[TensorType]:
        """The types of the inputs, with what this request tells. They refer to none of its arrays."""
        types = [value.type for value in self._graph.inputs]
        for position in self._unranked:
            types[position] = TensorType(types[position].dtype, tuple(map(unknown, arrays[position].shape)))
        for position, axis in self._needs:
            tensor, array = types[position], arrays[position]
            if axis is None:
                types[position] = TensorType.of(array.astype(tensor.dtype))
            else:
                dims = *tensor.shape[:axis], array.shape[axis], *tensor.shape[axis + 1 :]
                types[position] = TensorType(tensor.dtype, dims)
        return types

    def specialised(self, types: Sequence[TensorType]) -> Graph:
        """The graph for inputs of these types. It raises `InputError` if they do not fit an operator."""
        graph = self._graph
        inputs = [
            Value(replace(tensor, value=None), name=value.name)
            for value, tensor in zip(graph.inputs, types, strict=True)
        ]
        known = {
            old: new if tensor.value is None else constant(tensor.value)
            for old, new, tensor in zip(graph.inputs, inputs, types, strict=True)
        }
        with folding(evaluate), limits.importing():
            constants = constants_of(graph)
            limits.earn(sum(value.type.nbytes for value in constants) + _BYTES_PER_NODE * len(nodes(graph)))
            _rebuild(nodes(graph), known)
        outputs = {name: known.get(value, value) for name, value in graph.outputs.items()}
        return Graph(inputs, outputs, name=graph.name)


def _answer(array: Array, axis: int | None) -> Hashable:
    return (array.shape, array.dtype, array.tobytes()) if axis is None else array.shape[axis]


@dataclass
class Cut:
    """A graph in two pieces. The `remainder`'s inputs are `taken` from the graph, `head` and `loop`.

    `loop` is set if the cut is at a loop with an unsettled body. It takes the first outputs of `head`.
    `operator` names the node before which the graph is cut. For each output of the graph that `head`
    computes, `passed` has its position there.
    """

    operator: str
    head: Graph
    loop: Node | None
    taken: list[int]
    passed: dict[int, int]
    remainder: Remainder


def with_bodies(graph: Graph) -> Iterator[Node]:
    """The nodes of `graph`, and those of its loops at any depth."""
    for node in nodes(graph):
        yield node
        if isinstance(node.op, ops.Loop):
            yield from with_bodies(node.op.body)


def first_unsettled(graph: Graph) -> Node | None:
    """The first node that is deferred, or is a loop with such a node in its body."""
    return next(filter(_is_unsettled, nodes(graph)), None)


def _is_unsettled(node: Node) -> bool:
    if isinstance(node.op, ops.Loop):
        return first_unsettled(node.op.body) is not None
    return isinstance(node.op, ops.Deferred)


def cut(graph: Graph, *, copy_constants: bool = False) -> Cut | None:
    """Cut a graph before its first unsettled node, or give None if all of it can be compiled now.

    `copy_constants` is for arrays that may yet change.
    """
    if (first := first_unsettled(graph)) is None:
        return None
    _keep_constants(graph)
    conditions: dict[Value, Conditions] = defaultdict(frozenset)
    for node in nodes(graph):
        conditions.update(dict.fromkeys(node.outputs, _conditions_of(node.op, node.inputs, conditions)))

    loop, asked = None, list[tuple[Value, int | None]]()
    if _unranked_inputs(graph):  # their ranks may settle everything
        later = set(nodes(graph))
    else:
        later = _later_nodes(graph, conditions)
        if enclosing := conditions[first.outputs[0]]:  # it is lowered only for requests that take its branch
            asked = [(condition, None) for condition in enclosing if condition.producer not in later]
        elif isinstance(first.op, ops.Deferred):
            asked = [(first.inputs[position], axis) for position, axis in first.op.needs]
        else:
            loop = first
            later.remove(loop)
        later |= _foldable_into(graph, later, {value for value, _ in asked})

    ordered = [node for node in nodes(graph) if node in later]
    given, looped = set(graph.inputs), loop.outputs if loop else ()
    read = dict.fromkeys([*(value for node in ordered for value in node.inputs), *graph.outputs.values()])
    crossing = [
        value
        for value in read
        if not (value.is_constant or value in given or value.producer in later or value in looped)
    ]
    heads = [*(loop.inputs if loop else ()), *crossing]
    head = Graph(
        graph.inputs, {str(position): value for position, value in enumerate(heads)}, name=graph.name
    )

    known = enumerate([*graph.inputs, *heads, *looped])
    taken = {value: position for position, value in known if value in read and not value.is_constant}
    copies = {value: Value(value.type, name=str(position)) for value, position in taken.items()}
    inputs = list(copies.values())
    if copy_constants:
        copies |= {value: constant(value.type.array.copy()) for value in read if value.is_constant}
    copy_nodes(ordered, copies)
    outputs = {name: copies.get(value, value) for name, value in graph.outputs.items()}
    needs = [Need(inputs.index(copies[value]), axis) for value, axis in asked]
    passed = {
        output: taken[value] - len(graph.inputs)
        for output, value in enumerate(graph.outputs.values())
        if value in crossing
    }
    return Cut(
        str(first),
        head,
        loop,
        list(taken.values()),
        passed,
        Remainder(Graph(inputs, outputs, name=graph.name), needs),
    )


def _keep_constants(graph: Graph) -> None:
    """A remainder is compiled long after the load, when the model's files may have changed or gone."""
    for value in (*constants_of(graph), *graph.outputs.values()):
        if isinstance(value.type, LazyType):
            value.type.keep()
    for node in nodes(graph):
        if isinstance(node.op, ops.Loop):
            _keep_constants(node.op.body)


def _unranked_inputs(graph: Graph) -> set[Value]:
    """The inputs of unknown rank that some node reads."""
    read = {value for node in nodes(graph) for value in node.inputs}
    return {value for value in graph.inputs if value.type.dims is None and value in read}


def _conditions_of(op: ops.Op, inputs: Sequence[Value], known: Mapping[Value, Conditions]) -> Conditions:
    inherited = frozenset[Value]().union(*(known.get(value, ()) for value in inputs))
    if isinstance(op, ops.Switch):
        return inherited | {inputs[1]}
    return inherited - {inputs[0]} if isinstance(op, ops.Merge) else inherited


def _later_nodes(graph: Graph, conditions: Mapping[Value, Conditions]) -> set[Node]:
    """The unsettled nodes and all that follow them, with whole branches, so that no absent value crosses."""
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in nodes(graph):
        for value in node.inputs:
            readers[value].append(node)
    later: set[Node] = set()
    stack = list(filter(_is_unsettled, nodes(graph)))
    while stack:
        if (node := stack.pop()) not in later:
            later.add(node)
            stack += [reader for value in node.outputs for reader in readers[value]]
            stack += [value.producer for value in node.inputs if value.producer and conditions[value]]
    return later


def _foldable_into(graph: Graph, later: set[Node], asked: set[Value]) -> set[Node]:
    """The nodes that make inputs of `later` from constants alone, or by dequantising.

    Passes fold these into their readers. From the head, weights would come spelt out with every request.
    """
    fixed: set[Value] = set()
    for node in nodes(graph):
        is_known = all(value.type.is_static and value not in asked for value in node.outputs)
        is_plain = node.op.is_pure and not _is_unsettled(node)
        if is_known and is_plain and all(value.is_constant or value in fixed for value in node.inputs):
            fixed.update(node.outputs)
    foldable = (
        fixed | {node.outputs[0] for node in nodes(graph) if isinstance(node.op, ops.Dequantize)} - asked
    )
    makers: set[Node] = set()
    stack = list(later)
    while stack:
        found = {
            value.producer for value in stack.pop().inputs if value in foldable and value.producer
        } - makers
        makers |= found
        stack += found
    return makers


def _rebuild(originals: Iterable[Node], known: dict[Value, Value]) -> None:
    """Apply each node again, and add its outputs to `known`. Branches that are not taken are left out."""
    conditions: dict[Value, Conditions] = {}
    absent: set[Value] = set()
    for old in originals:
        op, inputs = old.op, [known.get(value, value) for value in old.inputs]
        try:
            with attributed_to(*old.sources):
                enclosing = _conditions_of(op, inputs, conditions)
                outputs = _outputs(old, inputs, absent, is_in_branch=bool(enclosing))
        except ModelError as error:
            raise InputError(f"{old}: {error}") from None
        except Error as error:
            raise restated(error, old) from error.__cause__
        except (ArithmeticError, ValueError) as error:  # as the importers report an impossible size
            raise InputError(f"{old}: {error!r}") from error
        if outputs is None:
            absent.update(old.outputs)
            continue
        known.update(zip(old.outputs, outputs, strict=True))
        for before, after in zip(old.outputs, outputs, strict=True):
            if after.producer is not None and after not in inputs:
                after.name, conditions[after] = after.name or before.name, enclosing


def _outputs(
    old: Node, inputs: list[Value], absent: set[Value], *, is_in_branch: bool
) -> Sequence[Value] | None:
    op = old.op
    if isinstance(op, ops.Merge) and inputs[0].is_constant:
        chosen = inputs[1 if control.holds(inputs[0]) else 2]
        return None if chosen in absent else [chosen]
    if not absent.isdisjoint(inputs):
        return None
    if isinstance(op, ops.Switch) and inputs[1].is_constant:
        return inputs[:1] if control.holds(inputs[1]) == op.when else None
    lower = op.lower if isinstance(op, ops.Deferred) and not is_in_branch else partial(_applied, op)
    dtypes = [value.dtype for value in old.outputs]
    return deferring(lower, inputs, lambda: dtypes, may_misfit=is_in_branch)


def _applied(op: ops.Op, inputs: Sequence[Value]) -> Sequence[Value]:
    return apply_all(op, *inputs)
