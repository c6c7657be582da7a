"""The walk that lowers a graph's nodes, and gives its tensor names their values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, NodeProto

from trinn.errors import ModelError, UnsupportedError
from trinn.graph.ir import Source, Value, attributed_to, constant
from trinn.graph.onnx.custom import custom_for
from trinn.graph.onnx.ordering import needed_nodes, output_names
from trinn.graph.onnx.registry import find_lowering
from trinn.graph.onnx.tensors import read_tensor


@dataclass
class Context:
    """What all the graphs of one model share."""

    folder: Path | None
    opset: int = 0
    places: list[str] = field(default_factory=list)

    @contextmanager
    def at(self, place: str) -> Iterator[None]:
        """An error leaves `places` as it is, so that the innermost one can be named."""
        self.places.append(place)
        yield
        self.places.pop()


class Scope:
    """The tensors of one graph. `outer` gives those that it does not define."""

    def __init__(self, context: Context, graph: GraphProto, outer: Callable[[str], Value]) -> None:
        self._context = context
        self._outer = outer
        self._values: dict[str, Value] = {}
        self._initializers = initializers(graph)

    def lookup(self, name: str) -> Value:
        if name not in self._values:
            if name in self._initializers:
                with self._context.at(f'initializer "{name}"'):
                    self._define(name, constant(read_tensor(self._initializers[name], self._context.folder)))
            else:
                self._define(name, self._outer(name))
        return self._values[name]

    def lower(self, nodes: Iterable[NodeProto], outputs: Iterable[str]) -> list[Value]:
        """The values of `outputs`, given the nodes that they need in order."""
        for node in nodes:
            source = Source(node.op_type, node.name or next(filter(None, node.output)))
            with self._context.at(str(source)), attributed_to(source):
                self._lower_node(node)
        return [self.lookup(name) for name in outputs]

    def _lower_node(self, node: NodeProto) -> None:
        lowering = custom_for(node) or find_lowering(node.domain, node.op_type, self._context.opset)
        if lowering is None:
            raise UnsupportedError("the operator is not supported")
        lowering.check(node)
        inputs = [self.lookup(name) if name else None for name in node.input]
        attributes = {attribute.name: self._decode(attribute) for attribute in node.attribute}
        count = max(position + 1 for position, name in enumerate(node.output) if name)
        results = lowering(inputs, attributes, output_count=count)
        if len(results) < count:
            raise UnsupportedError(f"output {len(results) + 1} is not supported")
        for name, value in zip(node.output, results, strict=False):
            if name:
                self._define(name, value)

    def _define(self, name: str, value: Value) -> None:
        value.name = value.name or name
        self._values[name] = value

    def _decode(self, attribute: AttributeProto) -> Any:
        contents = onnx.helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return contents.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in contents]
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return read_tensor(contents, self._context.folder)
            case AttributeProto.GRAPH:
                return Subgraph(self._context, contents, self)
        return contents


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute, which may read the tensors of the graphs around it."""

    context: Context
    graph: GraphProto
    parent: Scope

    def inline(self, enter: Callable[[Value], Value] = lambda value: value) -> list[Value]:
        """Its outputs. Each outer tensor that it reads goes through `enter`, once."""
        scope = Scope(self.context, self.graph, lambda name: enter(self.parent.lookup(name)))
        outputs = output_names(self.graph)
        return scope.lower(needed_nodes(self.graph, outputs), outputs)


def initializers(graph: GraphProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    dense = {tensor.name: tensor for tensor in graph.initializer}
    return {**dense, **{tensor.values.name: tensor for tensor in graph.sparse_initializer}}


def outermost(inputs: Mapping[str, Value]) -> Callable[[str], Value]:
    """What lies outside a model's main graph: its inputs, and nothing else."""

    def lookup(name: str) -> Value:
        if name not in inputs:
            raise ModelError(f'nothing defines "{name}"')
        return inputs[name]

    return lookup
