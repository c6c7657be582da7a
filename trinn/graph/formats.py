"""Tells a model's format from its contents, and hands it to the right importer."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeAlias

from trinn.errors import Error, ModelError, restated
from trinn.graph.contents import Contents, read_whole
from trinn.graph.descriptions import Survey
from trinn.graph.external import Locate
from trinn.graph.ir import Graph

ReadFile: TypeAlias = Callable[[Path], memoryview]

_NOT_MODELS = {
    rb"\Z": "empty",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the model itself with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)": "an HTML or XML page; did the download fail?",
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint; export it to ONNX first. "
    "An nnpackage would have metadata/MANIFEST",
    rb"\x80[\x02-\x05]": "a Python pickle, such as an old PyTorch checkpoint; export it to ONNX first",
    rb'(?s).{4}\0{4}\{"': "a safetensors file, which holds weights alone; export the model to ONNX first",
    rb"\x89HDF": "an HDF5 file, such as a Keras model; convert it to TFLite or ONNX first",
    rb"GGUF": "a GGUF file",
    rb"\x1f\x8b": "compressed with gzip; unpack it first",
    rb"(?s).{4}ORTM": "in ONNX Runtime's own format; use the .onnx file that it was made from",
    rb'(\xef\xbb\xbf)?\s*\{\s*"': "JSON, perhaps a configuration file or a server's error message",
}


def read_model(
    contents: Contents,
    *,
    name: str,
    locate: Locate,
    outputs: Sequence[str] | None,
    signature: str | None = None,
    overridden: Sequence[str] = (),
) -> Graph:
    """Each importer's library is loaded only when a model needs it."""
    if _is_tflite(contents):
        from trinn.graph.tflite import import_tflite

        with ExitStack() as stack:
            with _named(name):
                whole = stack.enter_context(read_whole(contents))
            return import_tflite(whole, name=name, outputs=outputs, signature=signature)
    if _is_zip(contents):
        from trinn.graph.nnpackage import import_package, in_zip

        with _named(name):
            if package := in_zip(contents[:].toreadonly()):
                return import_package(package, name=name, outputs=outputs, signature=signature)
    for pattern, description in _NOT_MODELS.items():
        if re.match(pattern, contents[:1024]):
            raise ModelError(f"{name}: this is not an ONNX or TFLite model: it is {description}")
    refuse_signature(name, signature)
    from trinn.graph.onnx import import_onnx

    return import_onnx(contents, name=name, locate=locate, outputs=outputs, overridden=overridden)


def read_folder(
    folder: Path, read_file: ReadFile, *, name: str, outputs: Sequence[str] | None, signature: str | None
) -> Graph:
    """A folder is an nnpackage."""
    from trinn.graph.nnpackage import import_package, in_folder

    with _named(name):
        return import_package(in_folder(folder, read_file), name=name, outputs=outputs, signature=signature)


def survey_folder(folder: Path, read_file: ReadFile) -> Survey:
    from trinn.graph.nnpackage import in_folder, survey_package

    return survey_package(in_folder(folder, read_file))


def survey_model(contents: memoryview) -> Survey:
    """What the file declares. Only damage to its structure is an error."""
    if _is_tflite(contents):
        from trinn.graph.tflite import survey_tflite

        return survey_tflite(contents)
    if _is_zip(contents):
        from trinn.graph.nnpackage import in_zip, survey_package

        if package := in_zip(contents):
            return survey_package(package)
    from trinn.graph.onnx import survey_onnx

    return survey_onnx(contents)


def _is_tflite(contents: Contents) -> bool:
    return bytes(contents[4:8]) in (b"TFL3", b"CIR0")


def _is_zip(contents: Contents) -> bool:
    return bytes(contents[:4]) == b"PK\x03\x04"


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise restated(error, name) from error.__cause__


def refuse_signature(name: str, signature: str | None) -> None:
    if signature is not None:
        raise ModelError(f'{name}: there is no signature "{signature}"; only TFLite models have signatures')
