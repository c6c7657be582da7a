"""`trinn run`: one request through a model, and a summary of what comes out."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer

import trinn
from trinn.cli import terminal
from trinn.cli.files import write_arrays
from trinn.cli.inputs import Request
from trinn.cli.progress import compilation_progress
from trinn.cli.session import Backends, Threads, placement, with_runtime


def _check_destination(path: Path | None) -> Path | None:
    if path is not None and not path.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {path.parent}")
    if path is not None and path.exists() and not path.is_file():
        raise typer.BadParameter(f"{path} is not a regular file")
    return path


def run(
    source: Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX or TFLite file.")],
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="[NAME=]FILE", help="An .npy or .npz file of inputs. Repeatable."),
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", metavar="NAME=1,128", help="The shape of a random input. Repeatable."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="The seed of the random inputs.")] = 0,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", callback=_check_destination, help="Save the outputs.")
    ] = None,
    backends: Backends = None,
    threads: Threads = None,
    granularity: Annotated[
        Literal["auto", "op"], typer.Option(help="op gives every operation an actor of its own.")
    ] = "auto",
    explain: Annotated[
        bool, typer.Option("--explain", help="Show where each operation runs, and why.")
    ] = False,
) -> None:
    """Run a model and summarise its outputs.

    Inputs that are not given are filled with seeded random values.
    """
    request = Request.parse(inputs or (), shapes or (), seed)

    async def load_and_run(runtime: trinn.Runtime) -> dict[str, np.ndarray]:
        started = time.perf_counter()
        with compilation_progress():
            model = await runtime.load(source, granularity=granularity)
        terminal.say(f"Loaded in {terminal.duration(time.perf_counter() - started)}, on {placement(model)}.")
        if explain:
            terminal.say("", *str(model.explain()).split("\n"), "")
        given, generated = request.resolve(model.inputs)
        for name, array in generated.items():
            terminal.say(f'Input "{name}" is random: {array.dtype} {list(array.shape)}, seed {seed}.')
        try:
            return await _run_twice(model, given | generated)
        except trinn.InputError as error:
            if not generated:
                raise
            raise trinn.InputError(f"{error} --shape sets the shape of a random input.") from None

    outputs = with_runtime(load_and_run, backends, threads)
    if save is not None:
        write_arrays(save, outputs)
    terminal.say("")
    terminal.table(("output", "dtype", "shape", "min", "max", "mean"), map(_summary, outputs.items()))


async def _run_twice(model: trinn.Model, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The first run also binds the shapes and may compile, so only the second shows the model's speed."""
    times = []
    with compilation_progress():
        for _ in range(2):
            started = time.perf_counter()
            outputs = await model.run(feeds)
            times.append(terminal.duration(time.perf_counter() - started))
    terminal.say(f"Ran in {times[0]} the first time, then in {times[1]}.")
    return outputs


def _summary(output: tuple[str, np.ndarray]) -> tuple[str, ...]:
    name, array = output
    return name, str(array.dtype), str(list(array.shape)), *_figures(array)


def _figures(array: np.ndarray) -> tuple[str, ...]:
    if array.size == 0:
        return "-", "-", "-"
    with np.errstate(all="ignore"):  # infinities of both signs have the mean NaN
        mean = f"{array.mean(dtype=np.float64):.6g}"
    extreme = "{:d}" if array.dtype.kind in "biu" else "{:.6g}"
    return extreme.format(array.min().item()), extreme.format(array.max().item()), mean
