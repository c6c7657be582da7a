"""`trinn compare`: two backends on the same inputs, and the first operation where they part.

Asking for a model's inner tensors by name would undo fusion, and so test other kernels than those that
run. The graph is therefore optimised first, and what is exposed is the result of each node that is left.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import trio
import typer

import trinn
from trinn.api.signature import Signature, check_inputs
from trinn.api.sources import read_graph
from trinn.backends import Backend, registry
from trinn.cli import options, terminal
from trinn.cli.inputs import InputOptions
from trinn.cli.progress import compilation_progress
from trinn.cli.session import note_variables, with_runtime
from trinn.compiler.analysis import analyse
from trinn.compiler.placement import Preferences
from trinn.compiler.remainder import cut
from trinn.cores import usable_cores
from trinn.graph import Graph, Node, ops
from trinn.graph.ir import nodes, with_boundary
from trinn.graph.ops.random import seeded

DIFFERENT = 3
"""The exit status when the backends part."""

_SHOWN_SOURCES = 3


@dataclass(frozen=True)
class Difference:
    """`error` is the largest difference between two results, over the second's largest magnitude."""

    what: str
    source: str
    backends: tuple[str, ...]
    result: str
    error: float


def compare(
    source: options.ModelPath,
    names: Annotated[
        list[str] | None,
        typer.Option(
            "--backend",
            metavar="ID",
            help="The backend to check and, if repeated, the one to check it against.",
            show_default="the best one, against reference",
        ),
    ] = None,
    tolerance: Annotated[
        float, typer.Option(min=0, metavar="X", help="The error allowed, as a share of the largest value.")
    ] = 1e-3,
    everything: Annotated[bool, typer.Option("--all", help="Show the error of every operation.")] = False,
    inputs: options.Inputs = None,
    pixels: options.Pixels = None,
    shapes: options.Shapes = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
) -> None:
    """Find the first operation where two backends part.

    Exits with status 3 if there is one.
    """
    request = InputOptions.parse(inputs or (), shapes or (), seed, pixels)
    tested, standard = _pair(names or registry.default_ids()[:1])
    ids = dict.fromkeys([tested, standard, "reference"])
    backends = {name: registry.create(name, threads or usable_cores()) for name in ids}
    sides = [Preferences([backends[name], backends["reference"]]) for name in (tested, standard)]

    async def measure(runtime: trinn.Runtime) -> list[Difference]:
        graph = await trio.to_thread.run_sync(read_graph, source, None)
        signature, graph = Signature.of(graph), with_boundary(graph, None)  # only tensors are compared
        with compilation_progress():
            models = await _load_on_both(runtime, graph, sides)
        note_variables(models[0])
        with request.feeding(signature.inputs) as feeds, compilation_progress():
            if boundary := signature.boundary:
                tensors = boundary.encode(check_inputs(graph.name, signature.inputs, feeds))
                feeds = {value.name: array for value, array in zip(graph.inputs, tensors, strict=True)}
            of_outputs = await _compare_outputs(models, graph, feeds, (tested, standard))
            return await _compare_operations(runtime, graph, sides, feeds) + of_outputs

    with seeded(seed):  # an operator that waits for its rank is built anew for each side
        differences = with_runtime(measure, list(backends.values()), threads)
    if everything:
        terminal.table(("operation", "source", "backends", "result", "error"), map(_cells, differences))
    _conclude(differences, f"{tested} and {standard}", tolerance)


def _pair(names: Sequence[str]) -> tuple[str, str]:
    if len(names) > 2:
        raise typer.BadParameter("give one backend or two", param_hint="--backend")
    tested, standard, *_ = *names, "reference"
    if tested == standard:
        raise typer.BadParameter(f"{tested} would be compared with itself", param_hint="--backend")
    return tested, standard


async def _load_on_both(
    runtime: trinn.Runtime, graph: Graph, sides: Sequence[Preferences]
) -> list[trinn.Model]:
    return [await runtime.load(graph, backends=[side.backends[0].id], variables="reset") for side in sides]


async def _run_once(
    models: Sequence[trinn.Model], graph: Graph, feeds: Mapping[str, np.ndarray]
) -> list[list[np.ndarray]]:
    """The models were loaded from one graph and share its generators, which are wound back after each run."""
    results, states = [], [(generator, generator.state) for generator in _generators(graph)]
    for model in models:
        async with model:
            results.append(list((await model.run(feeds)).values()))
        for generator, state in states:
            generator.state = state
    return results


def _generators(graph: Graph) -> Iterator[np.random.BitGenerator]:
    for node in nodes(graph):
        if isinstance(node.op, ops.Random):
            yield node.op.generator.bit_generator
        elif isinstance(node.op, ops.Loop):
            yield from _generators(node.op.body)


async def _compare_outputs(
    models: Sequence[trinn.Model], graph: Graph, feeds: Mapping[str, np.ndarray], backends: tuple[str, str]
) -> list[Difference]:
    """Of the model as it is normally planned, with memory reused and sub-tensors shared."""
    results = await _run_once(models, graph, feeds)
    return [
        Difference("output", f'"{output.name}"', backends, _type_of(expected), error_of(actual, expected))
        for output, actual, expected in zip(models[0].outputs, *results, strict=True)
    ]


async def _compare_operations(
    runtime: trinn.Runtime, graph: Graph, sides: Sequence[Preferences], feeds: Mapping[str, np.ndarray]
) -> list[Difference]:
    if pieces := await trio.to_thread.run_sync(cut, graph):  # only the outputs show what comes after a cut
        graph, feeds = pieces.head, {**feeds, **graph.variables}
    exposed, producers = await trio.to_thread.run_sync(expose, graph, sides[0])
    results = await _run_once(await _load_on_both(runtime, exposed, sides), graph, feeds)
    return [
        Difference(
            node.op.name,
            _sources_of(node),
            tuple(_backend_of(node, side).id for side in sides),
            _type_of(expected),
            error_of(actual, expected),
        )
        for node, actual, expected in zip(producers, *results, strict=False)
        if expected.size or actual.size  # a branch that is not taken has empty results
    ]


def expose(graph: Graph, preferences: Preferences) -> tuple[Graph, list[Node]]:
    """`graph` as it would run, with an output for each result of each operation; and those operations."""
    analysis = analyse(lambda: graph, preferences)
    operations = [
        node for stage in analysis.stages for node in ([stage.loop] if stage.loop else stage.computed)
    ]
    results = [(node, value) for node in operations for value in node.outputs]
    outputs = {f"result {number}": value for number, (_, value) in enumerate(results)}
    exposed = Graph(
        graph.inputs, outputs | analysis.graph.outputs, name=graph.name, variables=graph.variables
    )
    return exposed, [node for node, _ in results]


def _sources_of(node: Node) -> str:
    names = list(map(str, node.sources))
    if len(names) > _SHOWN_SOURCES:
        names[_SHOWN_SOURCES:] = [f"{len(names) - _SHOWN_SOURCES} more"]
    return " + ".join(names)


def _backend_of(node: Node, side: Preferences) -> Backend:
    return side.backends[0] if isinstance(node.op, ops.Loop) else side.places(node)[0].backend


def error_of(actual: np.ndarray, expected: np.ndarray) -> float:
    """Infinite if the shapes differ, or if one has a NaN or an infinity that the other lacks."""
    if actual.shape != expected.shape:
        return np.inf
    left, right = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(left) & np.isfinite(right)
    if not np.array_equal(left[~finite], right[~finite], equal_nan=True):
        return np.inf
    with np.errstate(all="ignore"):
        difference = np.abs(left[finite] - right[finite]).max(initial=0)
        return float(difference and difference / np.abs(right[finite]).max())


def _type_of(array: np.ndarray) -> str:
    return f"{array.dtype} {list(array.shape)}"


def _cells(difference: Difference) -> tuple[str, ...]:
    backends = ", ".join(difference.backends)
    return difference.what, difference.source, backends, difference.result, f"{difference.error:.1e}"


def _conclude(differences: Sequence[Difference], pair: str, tolerance: float) -> None:
    parted = [each for each in differences if not each.error <= tolerance]
    if not parted:
        worst = max(differences, key=lambda each: each.error)
        terminal.say(
            f"{pair} agree on all {len(differences)} results, to within {tolerance:g}.",
            f"The largest error is {worst.error:.1e}, at {worst.source or worst.what}.",
        )
        if unchecked := sum(len(set(each.backends)) == 1 for each in differences):
            terminal.say(f"{unchecked} of them came from one backend on both sides, after a fall-back.")
        return
    first = parted[0]
    terminal.say(
        f"{pair} first part at {first.source or first.what}:",
        f"  operation: {first.what}, which gives {first.result}",
        f"  backends:  {', '.join(first.backends)}",
        f"  error:     {first.error:.1e} of the largest value, where {tolerance:g} is allowed",
        f"In all, {len(parted)} of {len(differences)} results differ.",
    )
    raise typer.Exit(DIFFERENT)
