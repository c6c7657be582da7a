"""`trinn profile`: where a request's time goes, from the kernels' own clocks."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

import trinn
from trinn.actors.tracing import Event, event_sink
from trinn.cli import options, plots, terminal
from trinn.cli.files import replacing
from trinn.cli.inputs import Request
from trinn.cli.progress import compilation_progress
from trinn.cli.session import placement_of, with_runtime


class Operation(NamedTuple):
    """What tells one kernel of a plan from the others."""

    op: str
    operator: str
    source: str
    backend: str
    output: str
    actor: int
    step: int


@dataclass
class Cost:
    """What an operation took in one request. In a loop it fires many times."""

    spans: list[tuple[float, float]] = field(default_factory=list)
    flops_by_firing: dict[int, int] = field(default_factory=dict)

    @property
    def flops(self) -> int:
        return sum(self.flops_by_firing.values())

    @property
    def seconds(self) -> float:
        """For how long any worker was on it."""
        total = reached = 0.0
        for start, end in sorted(self.spans):
            total += max(end - max(start, reached), 0)
            reached = max(reached, end)
        return total / 1e6


def profile(
    source: options.Source,
    runs: Annotated[int, typer.Option(min=1, metavar="N", help="How many requests to time.")] = 10,
    top: Annotated[int | None, typer.Option(min=1, metavar="N", help="Show only the N slowest.")] = None,
    timeline: Annotated[
        Path | None,
        typer.Option(metavar="FILE.png", callback=plots.check_picture, help="Draw the median request."),
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", callback=options.check_destination, help="Save a Perfetto trace."),
    ] = None,
    inputs: options.Inputs = None,
    pixels: options.Pixels = None,
    shapes: options.Shapes = None,
    seed: options.Seed = 0,
    backends: options.Backends = None,
    threads: options.Threads = None,
    pins: options.Pins = None,
    placement: options.Placement = "preferred",
    no_fallback: options.NoFallback = False,
    executor: options.Executor = "parallel",
    granularity: options.Granularity = "auto",
) -> None:
    """Show the time and GFLOP/s of each operation.

    Requests run one at a time, after one that is not timed. Each figure is a median.
    """
    request = Request.parse(inputs or (), shapes or (), seed, pixels)
    loading = options.Loading.parse(pins, placement, no_fallback, executor, granularity)
    events: list[Event] = []

    async def time_requests(runtime: trinn.Runtime) -> list[tuple[float, list[Event]]]:
        model = await loading.load(runtime, source)
        terminal.say(f"Runs on {placement_of(model)}.")
        with request.feeding(model.inputs) as feeds, compilation_progress():
            await model.run(feeds)
        timed = []
        for _ in range(runs):
            first, started = len(events), time.perf_counter()
            await model.run(feeds)
            timed.append((time.perf_counter() - started, events[first:]))
        return timed

    timed = with_runtime(time_requests, backends, threads, trace=events.append)
    seconds, typical = sorted(timed, key=lambda run: run[0])[runs // 2]
    _report([costs_of(run) for _, run in timed], seconds, top)
    if trace is not None:
        with replacing(trace) as partial, event_sink(partial) as write:
            for event in events:
                write(event)
    if timeline is not None:
        title = f"{Path(source).name}: the kernels of one request"
        plots.draw_timeline(timeline, title, _bars(typical, events))


def costs_of(events: Iterable[Event]) -> dict[Operation, Cost]:
    """A firing's kernels come straight after its own events, with a slice for each worker."""
    costs: dict[Operation, Cost] = defaultdict(Cost)
    firing = 0
    for event in events:
        firing += event["cat"] == "firing"
        if event["cat"] == "kernel":
            about = event["args"]
            cost = costs[Operation(event["name"], *(about[key] for key in Operation._fields[1:]))]
            cost.spans.append((event["ts"], event["ts"] + event["dur"]))
            cost.flops_by_firing[firing] = about["flops"]
    return costs


def _report(runs: Sequence[dict[Operation, Cost]], latency: float, top: int | None) -> None:
    seconds = {
        operation: statistics.median(run[operation].seconds for run in runs) for operation in [*runs[0]]
    }
    flops = {operation: runs[0][operation].flops for operation in seconds}
    total = sum(seconds.values())

    def figures(operations: Sequence[Operation]) -> tuple[str, ...]:
        taken, work = (sum(column[each] for each in operations) for column in (seconds, flops))
        if not taken:
            return "0.000", "-", "-"
        return f"{taken * 1e3:.3f}", f"{taken / total:.1%}", f"{work / taken / 1e9:.1f}"

    slowest = sorted(seconds, key=seconds.__getitem__, reverse=True)
    kinds = defaultdict(list)
    for operation in slowest:
        kinds[_kind(operation.op)].append(operation)
    terminal.say("")
    terminal.table(
        ("ms", "share", "GFLOP/s", "backend", "operation", "output", "source"),
        [(*figures([each]), *_names(each)) for each in (seconds if top is None else slowest[:top])],
        numbers=3,
    )
    by_time = sorted(kinds.items(), key=lambda item: -sum(seconds[each] for each in item[1]))
    terminal.say("")
    terminal.table(
        ("ms", "share", "GFLOP/s", "count", "kind"),
        [(*figures(operations), str(len(operations)), kind) for kind, operations in by_time],
        numbers=4,
    )
    terminal.say(
        "",
        f"A traced request takes {terminal.duration(latency)}, "
        f"and its operations add up to {terminal.duration(total)}.",
    )


def _names(operation: Operation) -> tuple[str, ...]:
    op = operation.op if len(operation.op) <= 36 else f"{operation.op[:32]}...)"
    return operation.backend, op, operation.output, f"{operation.operator} {operation.source}"


def _kind(op: str) -> str:
    """Its name without its details or its epilogue."""
    return op.partition("(")[0].partition("+")[0]


def _bars(request: Sequence[Event], events: Sequence[Event]) -> list[plots.Bar]:
    """Times count from the call."""
    lanes = {
        (each["pid"], each["tid"]): each["args"]["name"] for each in events if each["name"] == "thread_name"
    }
    called = min((event["ts"] for event in request), default=0)
    kernels = sorted(
        (each for each in request if each["cat"] == "kernel"), key=lambda each: (each["pid"], each["tid"])
    )
    return [
        plots.Bar(
            f"{event['args']['backend']} {lanes[event['pid'], event['tid']]}",
            _kind(event["name"]),
            (event["ts"] - called) / 1e3,
            event["dur"] / 1e3,
        )
        for event in kernels
    ]
