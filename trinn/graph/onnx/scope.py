"""The walk that lowers a graph's nodes, and gives its tensor names their values."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

from trinn.errors import ModelError, UnsupportedError
from trinn.graph import limits
from trinn.graph.control import Enter, may_be_skipped, unchanged
from trinn.graph.external import nowhere
from trinn.graph.ir import Source, Value, attributed_to
from trinn.graph.lazy import LazyType
from trinn.graph.onnx.compounds import Item, mapped
from trinn.graph.onnx.custom import custom_for
from trinn.graph.onnx.deferral import deferred_node
from trinn.graph.onnx.domains import Operator, Opsets, read_opsets
from trinn.graph.onnx.functions import body_of, find_definition
from trinn.graph.onnx.ordering import names_read, needed_nodes, output_names
from trinn.graph.onnx.registry import find_lowering
from trinn.graph.onnx.strings import stored
from trinn.graph.onnx.tensors import Storage, embedded, read_tensor, type_of_tensor
from trinn.graph.types import NotYetKnown

FunctionKey: TypeAlias = tuple[str, str, str]
"""A domain, a name and an overload."""


@dataclass
class Context:
    """What all the graphs of one model share. `calls` are the nodes whose functions are being lowered."""

    storage: Storage
    opsets: Opsets = field(default_factory=dict)
    functions: Mapping[FunctionKey, FunctionProto] = field(default_factory=dict)
    places: list[str] = field(default_factory=list)
    calls: list[Source] = field(default_factory=list)

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """An error leaves `places` as it is, so that the innermost one can be named."""
        self.places.append(place)
        yield
        self.places.pop()

    @contextmanager
    def inside(self, function: FunctionProto, call: Source) -> Iterator[None]:
        """A function has opsets of its own."""
        outer, self.opsets = self.opsets, {**self.opsets, **read_opsets(function.opset_import)}
        self.calls.append(call)
        limits.check_nesting(len(self.calls))
        yield
        self.calls.pop()
        self.opsets = outer

    def detached(self, *, with_functions: bool) -> Context:
        """A copy for a node that is lowered later. It keeps neither the parsed model nor its file alive."""
        functions = self._embedded_functions if with_functions else {}
        return Context(
            Storage(memoryview(b""), nowhere), self.opsets, functions, [*self.places], [*self.calls]
        )

    @cached_property
    def _embedded_functions(self) -> Mapping[FunctionKey, FunctionProto]:
        return {key: embedded(function, self.storage) for key, function in self.functions.items()}

    def function_for(self, node: NodeProto) -> FunctionProto | None:
        """The model's own definition of the node's operator, unless there is a better one here."""
        if custom_for(node) or find_lowering(Operator.of(node, self.opsets)):
            return None
        return self.functions.get((node.domain, node.op_type, node.overload))


class Scope:
    """The tensors of one graph. `outer` gives its inputs, and whatever else it does not define."""

    def __init__(self, context: Context, graph: GraphProto, outer: Callable[[str], Item]) -> None:
        limits.check_nesting(len(context.places))
        limits.spend_nodes(1 + len(graph.node) + len(graph.initializer))
        self._context = context
        self._outer = outer
        self._values: dict[str, Item] = {}
        self._initializers = _initializers(graph)

    def lookup(self, name: str) -> Item:
        if name not in self._values:
            if name in self._initializers:
                with self._context.at(f'initializer "{name}"'):
                    tensor = type_of_tensor(self._initializers[name], self._context.storage)
                    self.define(name, Value(tensor) if isinstance(tensor, LazyType) else stored(tensor.array))
            else:
                self.define(name, self._outer(name))
        return self._values[name]

    def lower(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Item]:
        """The values of `outputs`, given the nodes that they need in order.

        An initializer is forgotten after its last reader, which may have kept only a packed copy of it.
        """
        reads = [self._initializers.keys() & names_read(node) if self._initializers else () for node in nodes]
        readers = Counter(itertools.chain(outputs, *reads))
        for node, names in zip(nodes, reads, strict=True):
            source = Source(node.op_type, node.name or next(filter(None, node.output)))
            with self._context.at(str(source)), attributed_to(*self._context.calls, source):
                for name, item in zip(node.output, self._results(node, source), strict=False):
                    if name:
                        self.define(name, item)
            readers.subtract(names)
            for name in names:
                item = self._values.get(name)
                if not readers[name] and isinstance(item, Value) and item.is_constant:
                    del self._values[name]
        return [self.lookup(name) for name in outputs]

    def _results(self, node: NodeProto, source: Source) -> Sequence[Item]:
        context = self._context
        if lowering := custom_for(node) or find_lowering(Operator.of(node, context.opsets)):
            lowering.check(node)
        inputs = [self.lookup(name) if name else None for name in node.input]
        if function := context.function_for(node):
            return self._call(function, node, source, inputs)
        depth = len(context.places)
        try:
            return self._lowered(node, source, inputs)
        except (NotYetKnown, ModelError) as error:
            is_own = len(context.places) == depth  # a node inside this one has had its own chance
            if not is_own or (results := self._deferred(error, node, source)) is None:
                raise
            return results

    def _deferred(self, error: Exception, node: NodeProto, source: Source) -> Sequence[Item] | None:
        # What If and Loop themselves refuse is wrong for any inputs.
        may_misfit = may_be_skipped() and node.op_type not in ("If", "Loop")
        if not (may_misfit or isinstance(error, NotYetKnown)):
            return None
        reads = {name: self.lookup(name) for name in names_read(node) if name}
        has_graphs = any(attribute.type == AttributeProto.GRAPH for attribute in node.attribute)
        node, context = (
            embedded(node, self._context.storage),
            self._context.detached(with_functions=has_graphs),
        )

        def lower(items: Mapping[str, Item]) -> Sequence[Item]:
            own = replace(context, places=[*context.places], calls=[*context.calls])
            scope = Scope(own, GraphProto(), outermost(items))
            return scope._lowered(node, source, [items[name] if name else None for name in node.input])

        return deferred_node(error, lower, node, reads, context.opsets, may_misfit=may_misfit)

    def _lowered(self, node: NodeProto, source: Source, inputs: list[Item]) -> Sequence[Item]:
        operator = Operator.of(node, self._context.opsets)
        if (lowering := custom_for(node) or find_lowering(operator)) is None:
            if definition := find_definition(operator):
                return definition.lower(
                    node, inputs, lambda body, given: self._call(body, node, source, given)
                )
            raise UnsupportedError("the operator is not supported")
        attributes = {attribute.name: self._decode(attribute) for attribute in node.attribute}
        count = max(position + 1 for position, name in enumerate(node.output) if name)
        results = lowering(inputs, attributes, output_count=count)
        if len(results) < count:
            raise UnsupportedError(f"output {len(results) + 1} is not supported")
        return results

    def _call(
        self, function: FunctionProto, node: NodeProto, source: Source, inputs: list[Item]
    ) -> list[Item]:
        body = body_of(function, node)
        limits.spend_bytes(body.ByteSize())  # each call has its own copy of the body's constants
        wanted = [inner for inner, outer in zip(function.output, node.output, strict=False) if outer]
        scope = Scope(self._context, body, outermost(dict(itertools.zip_longest(function.input, inputs))))
        with self._context.inside(function, source):
            results = iter(scope.lower(needed_nodes(body, wanted), wanted))
        return [next(results) if name else None for name in node.output]

    def define(self, name: str, item: Item) -> None:
        if isinstance(item, Value):
            item.name = item.name or name
        self._values[name] = item

    def _decode(self, attribute: AttributeProto) -> Any:
        contents = onnx.helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return contents.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in contents]
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return read_tensor(contents, self._context.storage)
            case AttributeProto.GRAPH:
                return Subgraph(self._context, contents, self)
        return contents


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute, which may read the tensors of the graphs around it."""

    context: Context
    graph: GraphProto
    parent: Scope

    def inline(self, inputs: Sequence[Item] = (), enter: Enter = unchanged) -> list[Item]:
        """Its outputs, given its inputs. Each outer tensor that it reads goes through `enter`."""
        names = [info.name for info in fed_inputs(self.graph)]
        if len(names) != len(inputs):
            raise ModelError(f"its graph must have {len(inputs)} input(s), but has {len(names)}")
        given = dict(zip(names, inputs, strict=True))

        def outer(name: str) -> Item:
            return given[name] if name in given else mapped(self.parent.lookup(name), enter)

        outputs = output_names(self.graph)
        return Scope(self.context, self.graph, outer).lower(needed_nodes(self.graph, outputs), outputs)


def _initializers(graph: GraphProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    dense = {tensor.name: tensor for tensor in graph.initializer}
    return {**dense, **{tensor.values.name: tensor for tensor in graph.sparse_initializer}}


def fed_inputs(graph: GraphProto) -> list[onnx.ValueInfoProto]:
    """An input that has an initializer is a constant, unless it is overridden."""
    constants = _initializers(graph)
    return [info for info in graph.input if info.name not in constants]


def outermost(inputs: Mapping[str, Item]) -> Callable[[str], Item]:
    """What lies outside a model's main graph, or a function: its inputs, and nothing else."""

    def lookup(name: str) -> Item:
        if name not in inputs:
            raise ModelError(f'nothing defines "{name}"')
        return inputs[name]

    return lookup
