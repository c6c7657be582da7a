"""The one mechanism under every pass: a sweep that rebuilds a graph and tries rules on each new node.

A rule sees inputs that have been rewritten already, and each rule is tried once on each node, so a
sweep takes linear time. Every sweep also shares common subexpressions, and folds constants where an
evaluator is in force.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import TypeAlias

from trinn.errors import ModelError
from trinn.graph import ops
from trinn.graph.ir import (
    Graph,
    Node,
    Source,
    Value,
    apply_all,
    attributed_to,
    constants_of,
    copy_nodes,
    model_of,
    nodes,
)
from trinn.graph.passes.patterns import Found, Pattern, primitive
from trinn.graph.types import SMALL, TensorType

MAX_SOURCES = 100
"""How many source operators a node remembers. Without a bound, merging a chain takes quadratic time."""


@dataclass(frozen=True)
class Match:
    """Where a pattern fits. `nodes` are those that it covers, and `original` is the root before the sweep."""

    nodes: tuple[Node, ...]
    original: Node
    sweep: Sweep

    @property
    def node(self) -> Node:
        return self.nodes[0]

    @property
    def result(self) -> Value:
        return self.node.outputs[0]

    def uses(self, value: Value) -> int:
        """How many node inputs and graph outputs are `value`."""
        return self.sweep.uses[value]

    @property
    def is_private(self) -> bool:
        """Whether replacing the root frees every other node that the pattern covers."""
        inside = Counter(value for node in set(self.nodes) for value in node.inputs)
        return all(self.uses(node.outputs[0]) == inside[node.outputs[0]] for node in self.nodes[1:])


Rewrite: TypeAlias = Callable[..., Value | None]


@dataclass(frozen=True)
class Rule:
    """`rewrite` takes a `Match`, and the captured values by name. It gives a replacement, or None.

    The nodes that it makes stand for those that the pattern covers, unless it says otherwise.
    """

    pattern: Pattern
    rewrite: Rewrite


def rule(pattern: Pattern) -> Callable[[Rewrite], Rule]:
    return lambda function: Rule(pattern, function)


def standing_for(*replaced: Node) -> AbstractContextManager[None]:
    """Inside, new nodes are attributed to the sources of these nodes, in this order."""
    return attributed_to(*_sources_of(replaced))


def _sources_of(replaced: Iterable[Node]) -> tuple[Source, ...]:
    return tuple(dict.fromkeys(source for node in replaced for source in node.sources))[:MAX_SOURCES]


def in_order(unordered: Iterable[Node]) -> list[Node]:
    return sorted(unordered, key=lambda node: node.serial)


class OwnConstant(Value):
    """A constant that no graph shares but the one that is being compiled, so a sweep may consume it."""


def with_own_constants(graph: Graph) -> Graph:
    """Copy a graph, but not its arrays. Each is then freed once it is consumed and `graph` is dropped."""
    constants = constants_of(graph).difference(graph.inputs)
    copies: dict[Value, Value] = {value: OwnConstant(value.type, name=value.name) for value in constants}
    copy_nodes(nodes(graph), copies)
    outputs = {name: copies.get(value, value) for name, value in graph.outputs.items()}
    return Graph(graph.inputs, outputs, name=graph.name, variables=graph.variables)


def rewrite(graph: Graph, *rules: Rule, consumes: bool = False) -> Graph:
    """`graph` after one sweep. A node's replacement is offered to the rules that come later.

    A sweep that `consumes` the graph empties each `OwnConstant` that it has replaced, so that the old weights
    and the new are never all in memory together. The old graph is then of no use.
    """
    if _DryRun(graph, rules).changes_nothing():
        return graph
    sweep = Sweep(graph, rules)
    for node in nodes(graph):
        sweep.visit(node)
        while consumes and sweep.abandoned:
            if not sweep.uses[value := sweep.abandoned.pop()]:
                value.type = TensorType(value.dtype, value.shape)
    outputs = {name: sweep.current(value) for name, value in graph.outputs.items()}
    return Graph(graph.inputs, outputs, name=graph.name, variables=graph.variables)


def _between_models(graph: Graph) -> set[Value]:
    """What one model of a package gives another. It counts as an output, so that the two are not fused."""
    return {
        value
        for node in nodes(graph)
        if (model := model_of(node))
        for value in node.inputs
        if value.producer and model_of(value.producer) not in (model, "")
    }


class Sweep:
    """A graph half rebuilt. `uses` counts the users of each new value, those still to be visited too."""

    def __init__(self, graph: Graph, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._old_uses = Counter(value for node in nodes(graph) for value in node.inputs)
        self._old_uses.update([*graph.outputs.values(), *_between_models(graph)])
        self.uses = Counter({value: count for value, count in self._old_uses.items() if not value.producer})
        self.abandoned: list[OwnConstant] = []
        """Those that have lost a user."""
        self._replacements: dict[Value, Value] = {}
        self._built: dict[Hashable, tuple[Value, ...]] = {}

    def current(self, old: Value) -> Value:
        return self._replacements.get(old, old)

    def has_built(self, op: ops.Op, *inputs: Value) -> bool:
        return _key(op, inputs) in self._built

    def visit(self, old: Node) -> None:
        """Rebuild and improve `old`, or reuse the outputs of an equal node that came before it."""
        inputs = tuple(map(self.current, old.inputs))
        key = _key(old.op, inputs)
        duplicate = self._built.get(key)
        outputs = duplicate or rebuilt(old, inputs)
        for before, after in zip(old.outputs, outputs, strict=True):
            self._count(after, self._old_uses[before])
        for value in inputs:
            self._count(value, -1)
        if duplicate is None and len(outputs) == 1:
            outputs = (self._improve(old, outputs[0]),)
        elif duplicate and (kept := duplicate[0].producer) and _key(kept.op, kept.inputs) == key:
            kept.sources = _sources_of([kept, old])
        self._built[key] = outputs
        self._replacements.update(zip(old.outputs, outputs, strict=True))

    def _improve(self, old: Node, value: Value) -> Value:
        """`value` after every rule that fires on it."""
        for candidate in self._rules:
            if value.producer is None:
                break
            better = self._try(candidate, old, value)
            if better is None:
                continue
            users = self.uses[value]
            self._count(better, users)
            self._count(value, -users)
            if better.producer is None or better.producer.serial < value.producer.serial:
                return better  # it has been through the rules already, and has its own name
            better.name, value = value.name, better
        return value

    def _try(self, candidate: Rule, old: Node, value: Value) -> Value | None:
        for found in candidate.pattern.matches(value, Found({}, ())):
            with standing_for(*in_order(found.nodes)):
                better = candidate.rewrite(Match(found.nodes, old, self), **found.values)
            if better is not None:
                return better
        return None

    def _count(self, value: Value, change: int) -> None:
        """Add or remove users. A node uses its inputs only while something uses the node."""
        pending = [(value, change)]
        while pending:
            value, change = pending.pop()
            was_live = self._is_live(value.producer)
            self.uses[value] += change
            if change < 0 and isinstance(value, OwnConstant) and not value.type.is_small:
                self.abandoned.append(value)
            if value.producer and self._is_live(value.producer) != was_live:
                pending += [(used, -1 if was_live else 1) for used in value.producer.inputs]

    def _is_live(self, node: Node | None) -> bool:
        return node is not None and any(map(self.uses.get, node.outputs))


class _DryRun(Sweep):
    """A sweep that builds nothing. Most find nothing to do, and a copy is slow to make and to free."""

    def __init__(self, graph: Graph, rules: Sequence[Rule]) -> None:
        super().__init__(graph, rules)
        self.uses, self._nodes = self._old_uses, nodes(graph)
        self._admitted: dict[tuple[type[ops.Op], str | None], list[Rule]] = {}

    def changes_nothing(self) -> bool:
        for node in self._nodes:
            key = _key(node.op, node.inputs)
            if key in self._built or all(value.is_constant for value in node.inputs):
                return False
            if any(self._try(candidate, node, node.outputs[0]) for candidate in self._rules_for(node)):
                return False
            self._built[key] = node.outputs
        return True

    def _rules_for(self, node: Node) -> list[Rule]:
        if len(node.outputs) != 1:
            return []
        kind = type(node.op), primitive(node)
        if kind not in self._admitted:
            self._admitted[kind] = [each for each in self._rules if each.pattern.admits(node.outputs[0])]
        return self._admitted[kind]


def _key(op: ops.Op, inputs: Sequence[Value]) -> Hashable:
    """Equal for nodes that compute the same. Small constants count by their contents."""
    return op, *map(_identity, inputs)


def _identity(value: Value) -> Hashable:
    if not value.is_constant or value.type.nominal_count > SMALL:
        return value
    return value.dtype, value.shape, value.type.array.tobytes()


def rebuilt(old: Node, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
    """The outputs of a copy of `old` on new inputs. The shape rule runs only if it could say more."""
    types = [value.type for value in inputs]
    outputs: tuple[Value, ...] = ()
    if all(value.is_constant for value in inputs) or not all(map(_says_the_same, types, old.input_types)):
        # It may be in a branch that is never taken. If not, binding applies the rule again and reports it.
        with attributed_to(*old.sources), suppress(ModelError):
            outputs = apply_all(old.op, *inputs)
    if not outputs:
        node = Node(old.op, inputs, old.sources)
        outputs = node.outputs = tuple(Value(value.type, node) for value in old.outputs)
    for before, after in zip(old.outputs, outputs, strict=True):
        after.name = before.name
    return outputs


def _says_the_same(new: TensorType, old: TensorType) -> bool:
    if new.is_constant or old.is_constant:
        return new is old
    return new.dims == old.dims and new.symbols is old.symbols
