"""The options that several commands share."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

import trinn
from trinn.actors.ordering import ExecutorName
from trinn.api.options import GranularityName, PlacementName
from trinn.cli import session
from trinn.files import descriptor_of

ModelPath = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX, TFLite, circle or nnpackage path, or hf://...")
]

Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="[NAME=]FILE", help="An .npy, .npz, JSON or picture file. Repeatable."),
]
Pixels = Annotated[
    str | None,
    typer.Option(metavar="LAYOUT,SCALING", help="How the model takes a picture: nchw,imagenet or nhwc,0..1."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", metavar="NAME=1,128", help="The shape of a random input or a picture. Repeatable."
    ),
]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The seed of the random inputs.")]

Backends = Annotated[
    list[str] | None,
    typer.Option(
        "--backend",
        metavar="ID",
        help="One that `trinn devices` lists. Repeat it, most preferred first.",
        show_default="a GPU if there is one, then cpu, then reference",
    ),
]
Threads = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="CPU threads.", show_default="the usable cores")
]

Pins = Annotated[
    list[str] | None,
    typer.Option(
        "--pin",
        metavar="KEY=BACKEND",
        help="Put an operator type, a node or a package's model there. Repeatable.",
    ),
]
Placement = Annotated[PlacementName, typer.Option(help="measured times each operation on each backend.")]
NoFallback = Annotated[
    bool, typer.Option("--no-fallback", help="Fail if the first backend refuses what is not pinned.")
]
Executor = Annotated[ExecutorName, typer.Option(help="Only parallel runs several operations at once.")]
Granularity = Annotated[GranularityName, typer.Option(help="op gives every operation an actor of its own.")]


@dataclass(frozen=True)
class Loading:
    """Where and how a model is to run."""

    pins: Mapping[str, str]
    placement: PlacementName
    fallback: bool
    executor: ExecutorName
    granularity: GranularityName

    @classmethod
    def parse(
        cls,
        pins: Iterable[str] | None,
        placement: PlacementName,
        no_fallback: bool,
        executor: ExecutorName,
        granularity: GranularityName,
    ) -> "Loading":
        return cls(_parse_pins(pins or ()), placement, not no_fallback, executor, granularity)

    async def load(self, runtime: trinn.Runtime, source: str) -> trinn.Model:
        return await session.load(
            runtime,
            source,
            pins=self.pins,
            placement=self.placement,
            fallback=self.fallback,
            executor=self.executor,
            granularity=self.granularity,
        )


def _parse_pins(texts: Iterable[str]) -> dict[str, str]:
    pins: dict[str, str] = {}
    for text in texts:
        key, _, backend = text.rpartition("=")  # a node's name may hold anything
        if not key or not backend:
            raise typer.BadParameter(f'"{text}" is not like Conv=opencl', param_hint="--pin")
        if pins.setdefault(key, backend) != backend:
            raise typer.BadParameter(f'"{key}" is pinned to two backends', param_hint="--pin")
    return pins


def check_destination(context: typer.Context, path: Path | None) -> Path | None:
    """An option's callback, so that a slip shows before the work and not after it.

    If the file is standard output, the command's own text moves to standard error, out of its way.
    """
    if path is None:
        return None
    folder = Path(os.path.realpath(path)).parent
    if path.is_dir():
        raise typer.BadParameter(f"{path} is a folder")
    if path.exists():
        if not os.access(path, os.W_OK) and descriptor_of(path) is None:
            raise typer.BadParameter(f"{path} cannot be written")
    elif not folder.is_dir():
        raise typer.BadParameter(f"there is no folder {folder if path.is_symlink() else path.parent}")
    elif not os.access(folder, os.W_OK):
        raise typer.BadParameter(f"the folder {folder} cannot be written")
    if descriptor_of(path) == 1:
        context.find_root().with_resource(redirect_stdout(sys.stderr))
    return path
