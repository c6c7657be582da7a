"""From whatever `load` is given to a graph."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from trinn.api.hub import download, is_on_the_hub
from trinn.backends.reference import evaluate
from trinn.errors import ModelError
from trinn.graph import limits
from trinn.graph.formats import read_model, refuse_signature
from trinn.graph.ir import Graph, folding, nodes

if TYPE_CHECKING:
    import onnx

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto | Graph"


def read_graph(source: ModelSource, outputs: Sequence[str] | None, signature: str | None = None) -> Graph:
    """This blocks, on the disk and perhaps on the network."""
    if isinstance(source, Graph):
        refuse_signature(source.name, signature)
        return source if outputs is None else _with_outputs(source, outputs)
    with folding(evaluate), limits.importing():
        if isinstance(source, bytes | bytearray | memoryview):
            limits.earn(len(source))
            return read_model(bytes(source), name="model", folder=None, outputs=outputs, signature=signature)
        if isinstance(source, str | os.PathLike):
            path = download(source) if is_on_the_hub(source) else Path(source)
            return read_model(
                _contents(path), name=path.name, folder=path.parent, outputs=outputs, signature=signature
            )
        if "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto):
            from trinn.graph.onnx import import_onnx

            name = source.graph.name or "model"
            refuse_signature(name, signature)
            # Piece by piece, since protobuf cannot measure more than 2 GB.
            pieces = [*source.graph.node, *source.graph.initializer, *source.graph.sparse_initializer]
            limits.earn(sum(piece.ByteSize() for piece in (*pieces, *source.functions)))
            return import_onnx(source, name=name, outputs=outputs)
    raise TypeError(f"a model is a path, bytes, an onnx.ModelProto or a Graph, not {type(source).__name__}")


def _contents(path: Path) -> bytes:
    try:
        contents = path.read_bytes()
    except OSError as error:
        raise ModelError(f"{path}: cannot read it: {error.strerror}") from error
    limits.earn(len(contents))
    return contents


def _with_outputs(graph: Graph, names: Sequence[str]) -> Graph:
    values = [*graph.inputs, *(value for node in nodes(graph) for value in node.outputs)]
    known = {value.name: value for value in values if value.name} | graph.outputs
    for name in names:
        if name not in known:
            raise ModelError(f'{graph.name}: there is no tensor "{name}" to output')
    outputs = {name: known[name] for name in [*names, *graph.variables]}
    return Graph(graph.inputs, outputs, name=graph.name, variables=graph.variables)
