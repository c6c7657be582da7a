"""`trinn tune`: find the best tiles for a model's products on a GPU, and keep them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import trio
import typer

import trinn
from trinn.backends import registry
from trinn.cli import options, terminal
from trinn.cli.inputs import InputOptions
from trinn.cli.progress import compilation_progress
from trinn.cli.session import load, with_runtime
from trinn.compiler.placement import Precision

if TYPE_CHECKING:
    from trinn.backends.gpu.tuner import Trial, Tuner


def tune(
    source: options.ModelPath,
    inputs: options.Inputs = None,
    pixels: options.Pixels = None,
    shapes: options.Shapes = None,
    precision: Annotated[
        Precision, typer.Option(help="The precision that the model will be loaded with.")
    ] = "float32",
    backend: Annotated[
        str | None,
        typer.Option(
            metavar="ID", help="A CUDA or OpenCL device. By default, the GPU that a runtime would use."
        ),
    ] = None,
) -> None:
    """Tune a model's products for a GPU.

    Every tiling of each matrix product and convolution is timed at the given input shapes. The best are
    cached, and later runs on this device use them.
    """
    request = InputOptions.parse(inputs or (), shapes or (), seed=0, pixels=pixels)
    tuner = _tuner(backend or ("cuda" if "cuda" in registry.default_ids() else "opencl"))

    async def time_products(runtime: trinn.Runtime) -> list[Trial]:
        model = await load(runtime, source, precision=precision)
        with compilation_progress():
            with request.feeding(model.inputs) as feeds:
                await model.run(feeds)
            return [await trio.to_thread.run_sync(tuner.trial, problem) for problem in tuner.problems]

    trials = with_runtime(time_products, [tuner], None)
    if not trials:
        terminal.say(f"This model has no tiled product on {tuner.config.device}, so nothing is tuned.")
        return
    path = tuner.save(trials)
    terminal.table(
        ("default", "tuned", "batch x rows x columns x depth", "tile", "slices"), map(_row, trials), numbers=2
    )
    terminal.say("", f"Saved {len(trials)} tuning(s) for {tuner.config.device} in {path}.")


def _tuner(name: str) -> Tuner:
    if name.partition(":")[0] not in registry.GPU_DRIVERS:
        raise typer.BadParameter("only OpenCL and CUDA devices can be tuned", param_hint="--backend")
    backend = registry.create(name, threads=1)  # before the imports, since it explains a missing driver
    from trinn.backends.gpu.backend import GpuBackend
    from trinn.backends.gpu.tuner import Tuner

    assert isinstance(backend, GpuBackend)
    return Tuner(backend.driver, name)


def _row(trial: Trial) -> tuple[str, ...]:
    tile, slices = trial.best
    times = (f"{trial.seconds[tiling] * 1e6:.1f} us" for tiling in (trial.default, trial.best))
    return *times, " x ".join(map(str, trial.problem[:4])), " x ".join(map(str, tile[:3])), str(slices)
