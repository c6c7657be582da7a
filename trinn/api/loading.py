"""The steps of `Runtime.load`. All but the starting of actors happen in threads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import trio

from trinn.actors.executors import Executor, ExecutorName, OneAtATime
from trinn.actors.network import Network
from trinn.actors.system import ActorSystem
from trinn.api.explanation import Explanation, describe_actors, describe_free, describe_memory
from trinn.api.model import Model
from trinn.api.signature import describe
from trinn.api.sources import ModelSource, read_graph
from trinn.backends.reference import evaluate
from trinn.compiler.placement import Placement, Preferences
from trinn.compiler.plan import Plan
from trinn.compiler.planning import plan_stage
from trinn.compiler.routing import Routing
from trinn.compiler.stages import Stage, split
from trinn.errors import Error, KernelError, MemoryLimitError, ModelError
from trinn.graph.ir import Graph, Node
from trinn.graph.passes import optimize


@dataclass(frozen=True, kw_only=True)
class Options:
    outputs: Sequence[str] | None
    preferences: Preferences
    placement: Literal["preferred", "measured"]
    executor: ExecutorName
    granularity: Literal["auto", "op"]


async def load_model(system: ActorSystem, source: ModelSource, options: Options) -> Model:
    graph = await trio.to_thread.run_sync(read_graph, source, options.outputs)
    name = graph.name
    with _named(name):
        graph, stages, candidates = await trio.to_thread.run_sync(_analyse, graph, options.preferences)
        placements = {node: places[0] for node, places in candidates.items()}
        plans = await trio.to_thread.run_sync(_plan, stages, placements, options)
        inputs = tuple(describe(value.name, value.type) for value in graph.inputs)
        outputs = tuple(describe(output, value.type) for output, value in graph.outputs.items())
        routing = Routing(graph, stages)
        del graph, stages, candidates, placements  # the plans hold all the weights that are still needed
        networks = await _start(system, name, plans, options)

    constants = Counter[str]()
    for memory, buffer in (stored for network in networks for stored in network.account.stored):
        constants[memory.id] += buffer.nbytes
    explanation = Explanation(
        name=name,
        inputs=inputs,
        outputs=outputs,
        executor=options.executor,
        granularity=options.granularity,
        actors=describe_actors(plans),
        free=describe_free(plans),
        memory=describe_memory(plans, constants),
    )
    return Model(explanation, routing, networks, system)


@contextmanager
def _named(model: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{model}: {error}") from error.__cause__
    except MemoryError as error:
        raise MemoryLimitError(f"{model}: there is not enough memory to load it") from error


def _analyse(
    graph: Graph, preferences: Preferences
) -> tuple[Graph, list[Stage], dict[Node, list[Placement]]]:
    try:
        graph = optimize(graph, evaluate)
    except KernelError as error:  # of an operation on constants
        raise ModelError(str(error)) from None
    stages = split(graph)
    return graph, stages, preferences.candidates([node for stage in stages for node in stage.computed])


def _plan(stages: list[Stage], placements: dict[Node, Placement], options: Options) -> list[Plan]:
    return [
        plan_stage(
            stage,
            placements,
            options.preferences.backends,
            join=options.granularity == "auto",
            chain=options.executor == "linear",
            checkpoint=trio.from_thread.check_cancelled,
        )
        for stage in stages
    ]


async def _start(system: ActorSystem, name: str, plans: list[Plan], options: Options) -> list[Network]:
    is_parallel = options.executor == "parallel"
    executor = Executor() if is_parallel else OneAtATime(system.policy)
    networks: list[Network] = []
    try:
        for plan in plans:
            in_place = is_parallel and system.policy is None
            networks.append(await Network.start(system, name, plan, executor, in_place=in_place))
    except BaseException:
        for network in networks:
            network.stop()
        raise
    return networks
