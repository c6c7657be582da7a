"""Models on the Hugging Face Hub, named `hf://owner/repo/file`."""

from __future__ import annotations

import posixpath
from pathlib import Path, PureWindowsPath
from typing import TypeGuard

from trinn.backends.caching import cache_folder
from trinn.errors import ModelError, UnsupportedError

HUB_PREFIX = "hf://"


def is_on_the_hub(source: object) -> TypeGuard[str]:
    return isinstance(source, str) and source.startswith(HUB_PREFIX)


def download(address: str) -> Path:
    """The model's file, with any external data beside it."""
    parts = address.removeprefix(HUB_PREFIX).split("/", 2)
    if len(parts) < 3 or any(part in ("", ".", "..") for part in parts):
        raise ModelError(f"{address}: a model on the Hub is named {HUB_PREFIX}owner/repo/file")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise UnsupportedError(f"{address}: this needs huggingface_hub, which trinn[all] installs") from error
    repository, file = "/".join(parts[:2]), parts[2]
    try:
        path = Path(hf_hub_download(repository, file))
        if companions := _external_files(path):
            # The Hub's own cache links each file to elsewhere, and external data may not leave its folder.
            folder = cache_folder("hub", *parts[:2])
            for name in companions:
                hf_hub_download(repository, posixpath.join(posixpath.dirname(file), name), local_dir=folder)
            path = Path(hf_hub_download(repository, file, local_dir=folder))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise ModelError(f"{address}: cannot download it: {' '.join(str(error).split())}") from error
    return path


def _external_files(path: Path) -> set[str]:
    """The model names them, and each name says where a download is written, so they are checked first."""
    if path.suffix != ".onnx":
        return set()
    import onnx

    tensors = onnx.load(path, load_external_data=False).graph.initializer
    names = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    for name in names:
        place = PureWindowsPath(name)  # which knows both kinds of slash, and drives
        if place.anchor or ".." in place.parts:
            raise ValueError(f'its external data "{name}" lies outside its folder')
    return names
