"""Which nodes some tensors need, and in what order."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterable, Iterator

from onnx import AttributeProto, GraphProto, NodeProto

from trinn.errors import ModelError


def needed_nodes(graph: GraphProto, outputs: Iterable[str]) -> list[NodeProto]:
    """The nodes of `graph` that `outputs` depend on, each after its producers and else in file order."""
    nodes, producers = list(graph.node), _producers(graph)
    dependencies: dict[int, list[int]] = {}
    stack = [producers[name] for name in outputs if name in producers]
    while stack:
        if (index := stack.pop()) not in dependencies:
            dependencies[index] = [producers[name] for name in _reads(nodes[index]) if name in producers]
            stack += dependencies[index]
    try:
        return [nodes[index] for index in _lowest_first(dependencies)]
    except graphlib.CycleError as error:
        raise ModelError(f'"{nodes[error.args[1][0]].output[0]}" depends on itself') from None


def with_subgraphs(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """`nodes`, and the needed nodes of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from with_subgraphs(needed_nodes(graph, output_names(graph)))


def output_names(graph: GraphProto) -> list[str]:
    return [output.name for output in graph.output]


def tensor_names(graph: GraphProto) -> set[str]:
    """Every name that `graph` itself gives a meaning."""
    return _given_names(graph) | _producers(graph).keys()


def _given_names(graph: GraphProto) -> set[str]:
    names = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
    return names | {tensor.values.name for tensor in graph.sparse_initializer}


def _producers(graph: GraphProto) -> dict[str, int]:
    given = _given_names(graph)
    producers: dict[str, int] = {}
    for index, node in enumerate(graph.node):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise ModelError(f'"{name}" is defined twice')
            producers[name] = index
    return producers


def _subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH]


def _reads(node: NodeProto) -> set[str]:
    """The node's inputs, and what its subgraphs take from outside."""
    names = set(node.input)
    for graph in _subgraphs(node):
        outputs = output_names(graph)
        names |= set(outputs).union(*map(_reads, needed_nodes(graph, outputs))) - tensor_names(graph)
    return names


def _lowest_first(dependencies: dict[int, list[int]]) -> Iterator[int]:
    sorter = graphlib.TopologicalSorter(dependencies)
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        index = heapq.heappop(ready)
        sorter.done(index)
        yield index
