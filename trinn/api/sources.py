"""From whatever `load` is given to a graph."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from trinn.api.hub import download, is_on_the_hub
from trinn.api.origins import Origin
from trinn.backends.reference import evaluate
from trinn.errors import ModelError, needing_memory
from trinn.graph import limits
from trinn.graph.contents import Contents, OnDisk
from trinn.graph.descriptions import Survey
from trinn.graph.external import Locate, beside, nowhere
from trinn.graph.formats import read_folder, read_model, refuse_signature, survey_folder, survey_model
from trinn.graph.ir import Graph, defaults_of, folding, nodes

if TYPE_CHECKING:
    import onnx

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | Graph"


Reimport: TypeAlias = Callable[[Sequence[str]], Graph]
"""Imports a model again, with these of its defaults as further inputs. It blocks."""


def read_graph(source: ModelSource, outputs: Sequence[str] | None, signature: str | None = None) -> Graph:
    """Import a model. This blocks, on the disk or the network, but does not hold the GIL for long."""
    return read_source(source, outputs, signature)[0]


def read_source(
    source: ModelSource, outputs: Sequence[str] | None, signature: str | None
) -> tuple[Graph, Reimport | None]:
    """Import a model, and give a way to import it again if it has defaults. Bytes are kept for that."""
    if isinstance(source, Graph):
        refuse_signature(source.name, signature)
        return source if outputs is None else _with_outputs(source, outputs), None
    if isinstance(source, bytes | bytearray | memoryview):
        with _importing("model"):
            again = partial(_from_bytes, _unchanging(source), "model", nowhere, outputs, signature)
        graph = again(())
    elif isinstance(source, str | os.PathLike) and os.path.isdir(source):  # noqa: PTH112  # it never raises
        with _importing(name := Path(source).resolve().name):
            return read_folder(Path(source), _read, name=name, outputs=outputs, signature=signature), None
    elif isinstance(source, str | os.PathLike):
        with _importing(name := Path(source).name):
            path, locate = find_file(source)
            origin = Origin(path, locate, name)
            contents = None if origin.is_plain_file else _read(path)
        if contents is None:
            graph, again = read_file(origin, outputs, signature), partial(read_again, origin, outputs)
        else:
            again = partial(_from_bytes, contents, name, origin.locate, outputs, signature)
            graph = again(())
    elif "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto):
        refuse_signature(name := source.graph.name or "model", signature)
        graph = _from_proto(source, name, outputs, ())
        with _importing(name):  # the caller may change its own
            again = partial(
                _from_proto, copy.deepcopy(source) if defaults_of(graph) else source, name, outputs
            )
    else:
        kind = type(source).__name__
        raise TypeError(f"a model is a path, bytes, an onnx.ModelProto or a Graph, not {kind}")
    return graph, again if defaults_of(graph) else None


def survey_file(source: str) -> Survey | None:
    """What a file declares, for one that cannot be loaded. A pipe has nothing left to read by then."""
    path = download(source)[0] if is_on_the_hub(source) else Path(source)
    if not (path.is_file() or path.is_dir()):
        return None
    with _importing(path.name):
        if path.is_dir():
            return survey_folder(path, _read)
        contents = _read(path)
        limits.earn(len(contents))
        return survey_model(contents)


def _from_bytes(
    contents: Contents,
    name: str,
    locate: Locate,
    outputs: Sequence[str] | None,
    signature: str | None,
    overridden: Sequence[str],
) -> Graph:
    with _importing(name):
        limits.earn(len(contents))
        return read_model(
            contents, name=name, locate=locate, outputs=outputs, signature=signature, overridden=overridden
        )


def read_file(
    origin: Origin, outputs: Sequence[str] | None, signature: str | None, overridden: Sequence[str] = ()
) -> Graph:
    """Import a plain file. Its large weights stay there, so it is open for as long as the graph has them."""
    with _reading(origin.path):
        contents = OnDisk(origin.path)
    return _from_bytes(contents, origin.name, origin.locate, outputs, signature, overridden)


def read_again(origin: Origin, outputs: Sequence[str] | None, overridden: Sequence[str]) -> Graph:
    origin.require_unchanged()
    try:
        return read_file(origin, outputs, None, overridden)
    finally:
        origin.require_unchanged()  # also while it was being read


def _from_proto(
    model: onnx.ModelProto, name: str, outputs: Sequence[str] | None, overridden: Sequence[str]
) -> Graph:
    with _importing(name):
        from trinn.graph.onnx import import_onnx, size_of

        limits.earn(size_of(model))
        return import_onnx(model, name=name, outputs=outputs, overridden=overridden)


@contextmanager
def _importing(name: str) -> Iterator[None]:
    with needing_memory(name, "read it"), folding(evaluate), limits.importing():
        try:
            yield
        except ImportError as error:  # an importer's libraries are loaded only now
            if "failed to map segment" in str(error):
                raise MemoryError(str(error)) from error
            raise


def find_file(source: str | os.PathLike[str]) -> tuple[Path, Locate]:
    """Give a model's file, which is downloaded if need be, and the way to find its external data."""
    return download(source) if is_on_the_hub(source) else (Path(source), partial(beside, Path(source)))


def _unchanging(source: bytes | bytearray | memoryview) -> memoryview:
    """The bytes, copied if the caller could change them. numpy copies without the GIL."""
    if isinstance(source, bytes):
        return memoryview(source)
    return np.array(source, order="C").reshape(-1).view(np.uint8).data.toreadonly()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelError(f"{path}: cannot read it: {error.strerror}") from error


def _read(path: Path) -> memoryview:
    with _reading(path):
        return OnDisk(path)[:] if path.is_file() and path.stat().st_size else memoryview(path.read_bytes())


def _with_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    values = [*graph.inputs, *(value for node in nodes(graph) for value in node.outputs)]
    known = {value.name: value for value in values if value.name} | graph.outputs
    for name in names:
        if name not in known:
            raise ModelError(f'{graph.name}: there is no tensor "{name}" to output')
    outputs = {name: known[name] for name in [*names, *graph.variables]}
    return Graph(graph.inputs, outputs, name=graph.name, variables=graph.variables)
