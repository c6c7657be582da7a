"""Traces a stream through a real model, with an urgent request in its midst, and draws the README's picture.

python -m scripts.draw_trace
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import trio
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import trinn
from benchmarks import corpus

Event = dict[str, Any]

PICTURE = Path(__file__).parent.parent / "docs" / "trace.svg"
MODEL = "minilm_l6"
STREAMED, IN_FLIGHT = 5, 3
PASSES = 20

# The background is transparent, so every colour is a mid-tone that shows on white and on black.
INK, URGENT = "#7d8590", "#f0503c"
COLOURS = ("#3b82f6", "#22a06b", "#a371f7", "#d99a06", "#17a9bd")
STYLE: dict[Any, Any] = {
    "font.size": 10,
    "svg.fonttype": "none",
    "svg.hashsalt": "trinn",
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], INK),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
}


class Bar(NamedTuple):
    """Times are in microseconds."""

    row: int
    request: int
    start: float
    end: float


async def record(source: Any, feeds: dict[str, Any]) -> list[Event]:
    """The events of the quickest pass. The first compiles kernels, and other programs disturb some."""
    events: list[Event] = []
    passes = []
    async with trinn.open_runtime(backends=["cpu"], threads=2, trace=events.append) as runtime:
        model = await runtime.load(source)
        for _ in range(PASSES):
            first, started = len(events), trio.current_time()
            await _stream_and_interrupt(model, feeds)
            passes.append((trio.current_time() - started, events[first:]))
    return min(passes, key=lambda timed: timed[0])[1]


async def _stream_and_interrupt(model: trinn.Model, feeds: dict[str, Any]) -> None:
    async def interrupt() -> None:
        await trio.sleep(0.005)
        await model.run(feeds, priority=1)

    stream = model.stream([feeds] * STREAMED, in_flight=IN_FLIGHT)
    async with trio.open_nursery() as nursery, stream as results:
        await anext(results)
        nursery.start_soon(interrupt)
        async for _ in results:
            pass


def bars(events: Iterable[Event], rows: Iterable[int]) -> list[Bar]:
    """Each event has a row. Those of one request and one actor in a row make one bar."""
    moments = defaultdict(list)
    for event, row in zip(events, rows, strict=True):
        about = event["args"]
        moments[row, about["request"], about.get("actor")] += event["ts"], event["ts"] + event["dur"]
    return [Bar(row, request, min(times), max(times)) for (row, request, _), times in moments.items()]


def draw(events: Sequence[Event], path: Path) -> None:
    calls = [event for event in events if event["cat"] == "caller"]
    kernels = [event for event in events if event["cat"] == "kernel"]
    priorities = {call["args"]["request"]: call["args"]["priority"] for call in calls}
    requests, palette = sorted(priorities), iter(COLOURS)
    colours = {request: URGENT if priorities[request] else next(palette) for request in requests}
    panels = {
        "Requests,\ncall to return": bars(calls, (requests.index(call["args"]["request"]) for call in calls)),
        "Op actors,\nfirst to last": bars(kernels, (kernel["args"]["actor"] for kernel in kernels)),
        "CPU workers": bars(kernels, (kernel["tid"] for kernel in kernels)),
    }
    with rc_context(STYLE):
        figure = Figure((8.4, 3.4), layout="constrained")
        top, middle, bottom = figure.subplots(3, sharex=True, height_ratios=(2.2, 3.2, 1))
        origin = min(call["ts"] for call in calls)
        for axes, (title, shown) in zip((top, middle, bottom), panels.items(), strict=True):
            _draw_panel(axes, title, shown, colours, origin)
        (urgent,) = (bar for bar in bars(calls, [0] * len(calls)) if priorities[bar.request])
        place = (urgent.end - origin) / 1e3, requests.index(urgent.request)
        top.annotate("priority=1", place, (4, -1), textcoords="offset points", va="center", color=URGENT)
        bottom.set_xlim(left=0)
        bottom.set_xlabel("milliseconds")
        figure.savefig(path, transparent=True, metadata={"Date": None})


def _draw_panel(axes: Axes, title: str, shown: Sequence[Bar], colours: dict[int, str], origin: float) -> None:
    axes.barh(
        [bar.row for bar in shown],
        [(bar.end - bar.start) / 1e3 for bar in shown],
        left=[(bar.start - origin) / 1e3 for bar in shown],
        color=[colours[bar.request] for bar in shown],
        clip_on=False,
    )
    axes.invert_yaxis()
    axes.set_yticks([])
    axes.tick_params(length=0)
    axes.set_ylabel(title, rotation=0, ha="right", va="center")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m scripts.draw_trace", description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, default=PICTURE, help="default: docs/trace.svg")
    corpus.add_folder_option(parser)
    options = parser.parse_args()
    draw(trio.run(record, corpus.get(MODEL, options.models), corpus.feeds(MODEL)), options.picture)
