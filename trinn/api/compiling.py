"""Compiles a graph and starts it. All but the starting of actors happens in threads."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import trio

from trinn.actors.measuring import measure
from trinn.actors.system import ActorSystem
from trinn.actors.threads import in_thread
from trinn.api.options import (
    LAST_RESORT,
    Options,
)
from trinn.api.specialising import Specialised, SpecialisedLoop, Staged
from trinn.api.variants import Compiled, MakeGraph, Variants, start
from trinn.compiler.analysis import Analysis, analyse, assemble, outline
from trinn.compiler.heft import place_by_time
from trinn.compiler.placement import Placement
from trinn.compiler.plan import Stow
from trinn.compiler.planning import plan_stage
from trinn.compiler.program import Program
from trinn.compiler.remainder import cut, with_bodies
from trinn.compiler.rows import require_independent_rows
from trinn.compiler.transfers import Located
from trinn.errors import UnsupportedError
from trinn.graph.ir import Graph, Node
from trinn.graph.ops import Custom

Keep: TypeAlias = Callable[[Callable[..., Program]], Program]
"""Calls a function that makes a program, with a `stow` or without, and gives the program to start."""

_log = logging.getLogger(__name__)


async def compile_graph(
    system: ActorSystem,
    options: Options,
    make_graph: Callable[[], Graph],
    *,
    is_whole: bool = False,
    is_shared: bool = False,
    keep: Keep | None = None,
) -> Compiled:
    """Compile and start as much of a graph as can be before a request comes.

    It `is_whole` if it is the model itself, and `is_shared` if its arrays are the caller's. If it compiles
    in one piece, and calls no Python function, `keep` is given the last step to take.
    """
    graph = await in_thread(make_graph)
    name, pieces = graph.name, await in_thread(partial(cut, graph, copy_constants=is_shared))
    if pieces is None:
        take_graph = [graph].pop
        del graph
        program = await _program(system, take_graph, options, is_whole=is_whole, keep=keep)
        return await start(system, name, program, options)
    if options.batch is not None:
        raise UnsupportedError(
            f"it cannot be batched: only a request tells the ranks or sizes that {pieces.operator} "
            "needs. Load it without batch=."
        )
    if is_whole:
        options.preferences.refuse_idle_pins(with_bodies(graph))
    caches = [Variants(system, partial(compile_graph, system, options)) for _ in range(1 + bool(pieces.loop))]
    loop = SpecialisedLoop(system, pieces.loop, caches[1]) if pieces.loop else None
    remainder = Specialised(system, pieces.remainder, caches[0])
    staged = Staged(system, pieces.operator, None, loop, pieces.taken, pieces.passed, remainder)
    if not pieces.head.outputs:
        return Compiled(staged, [], caches)
    program = await _program(system, [pieces.head].pop, options, is_whole=False)
    del graph, pieces
    head = await start(system, name, program, options)
    return Compiled(replace(staged, head=head.runner), head.networks, caches)


async def _program(
    system: ActorSystem, take_graph: MakeGraph, options: Options, *, is_whole: bool, keep: Keep | None = None
) -> Program:
    """Compile a graph. Each form of it is dropped as soon as it can be, since it holds the weights."""
    analysis = await in_thread(analyse, take_graph, options.preferences)
    if options.batch is not None:
        await in_thread(require_independent_rows, analysis.graph)
    if is_whole:
        options.preferences.refuse_idle_pins(
            node for stage in analysis.plain_stages() for node in stage.computed
        )
    placements = await _place(system, analysis, options)
    if keep and (node := next((node for node in placements if isinstance(node.op, Custom)), None)):
        _log.debug("%s is not cached: %s is a Python function", analysis.graph.name, str(node))
        keep = None
    locate = partial(Located, placements=placements, backends=options.preferences.backends)
    outlined = await in_thread(outline, analysis, locate)
    del analysis, placements, locate
    plan = partial(
        plan_stage,
        join=options.granularity == "auto",
        chain=options.executor == "linear",
        checkpoint=trio.from_thread.check_cancelled,
    )

    def plan_all(**how: Stow) -> Program:
        with options.preferences.preparing(trio.from_thread.check_cancelled):
            return assemble(outlined, partial(plan, **how))

    return await in_thread(plan_all if keep is None else partial(keep, plan_all))


async def _place(system: ActorSystem, analysis: Analysis, options: Options) -> dict[Node, Placement]:
    stages, backends = list(analysis.plain_stages()), options.preferences.backends
    nodes = [node for stage in stages for node in stage.computed]
    candidates = await in_thread(options.preferences.candidates, nodes)
    placements = {node: places[0] for node, places in candidates.items()}
    if options.placement == "measured":
        rivals = {node: _worth_timing(places) for node, places in candidates.items()}
        if len({place.backend for places in rivals.values() for place in places}) > 1:
            costs = await measure(system, rivals, backends)
            for stage in stages:
                timed = await in_thread(place_by_time, stage, costs)
                placements |= {node: place for node, place in timed.items() if len(rivals[node]) > 1}
    return placements


def _worth_timing(places: list[Placement]) -> list[Placement]:
    """The places worth timing. The last resort is slow to time, and never the quickest."""
    return places[:-1] if len(places) > 1 and places[-1].backend.id == LAST_RESORT else places
