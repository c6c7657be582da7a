"""From a graph to a program: rewrite it, cut it into stages, and have each planned."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from trinn.backends.reference import evaluate
from trinn.compiler.placement import Preferences
from trinn.compiler.plan import Plan
from trinn.compiler.precision import halve
from trinn.compiler.program import LoopPlan, LoopSignature, Program
from trinn.compiler.projections import join_projections
from trinn.compiler.routing import Routing
from trinn.compiler.stages import Stage, split
from trinn.compiler.transfers import Located
from trinn.graph import limits, ops
from trinn.graph.ir import Graph, Node, constants_of
from trinn.graph.narrow import FLOAT16, NARROW
from trinn.graph.passes import optimize
from trinn.graph.passes.rewriting import with_own_constants
from trinn.graph.passes.widening import widen


@dataclass
class Analysis:
    """An optimised graph, cut into stages. `bodies` holds the same for each stage that is a loop."""

    graph: Graph
    stages: list[Stage]
    bodies: Mapping[Node, Analysis]

    def plain_stages(self) -> Iterator[Stage]:
        """The stages that become plans, inside loops too."""
        for stage in self.stages:
            yield from [stage] if stage.loop is None else self.bodies[stage.loop].plain_stages()


def analyse(take_graph: Callable[[], Graph], preferences: Preferences) -> Analysis:
    """If nothing else holds the graph that `take_graph` gives, its weights are freed as they are replaced."""
    graphs = [with_own_constants(take_graph())]  # once it is popped, only the callee holds it
    with limits.optimizing(sum(value.type.nbytes for value in constants_of(graphs[0]))):
        return _analyse(graphs.pop(), preferences)


def _analyse(graph: Graph, preferences: Preferences) -> Analysis:
    graphs = [widen(graph, NARROW if preferences.computes_float16 else {*NARROW, FLOAT16})]
    del graph  # so that each pass frees the form before it
    on_host = preferences.backends[0].config.host_memory
    graph = optimize(
        graphs.pop(), evaluate, preferences.may_fuse, on_host=on_host, fallback_of=preferences.fallback_of
    )
    graph = join_projections(graph, preferences)
    if preferences.precision == "float16":
        graph = halve(graph, preferences)
    stages = split(graph)
    loops = [stage.loop for stage in stages if stage.loop]
    return Analysis(graph, stages, {node: _analyse(_loop(node).body, preferences) for node in loops})


@dataclass
class Outline:
    """A program whose stages have yet to be planned. It holds their weights, but not the graph."""

    routing: Routing
    steps: list[Located | tuple[LoopSignature, Outline]]


def outline(analysis: Analysis, locate: Callable[[Stage], Located]) -> Outline:
    steps: list[Located | tuple[LoopSignature, Outline]] = []
    for stage in analysis.stages:
        if stage.loop is None:
            steps.append(locate(stage))
        else:
            steps.append((LoopSignature.of(stage.loop), outline(analysis.bodies[stage.loop], locate)))
    return Outline(Routing(analysis.graph, analysis.stages), steps)


def assemble(outlined: Outline, plan: Callable[[Located], Plan]) -> Program:
    steps = [
        plan(step) if isinstance(step, Located) else LoopPlan(step[0], assemble(step[1], plan))
        for step in outlined.steps
    ]
    return Program(outlined.routing, steps)


def _loop(node: Node) -> ops.Loop:
    assert isinstance(node.op, ops.Loop)
    return node.op
