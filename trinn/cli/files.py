"""Reading and writing files. Each is written whole or not at all, and nothing is ever unpickled."""

import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from trinn.errors import InputError

_SIGNATURES = (np.lib.format.MAGIC_PREFIX, b"PK")


def read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """The array of an .npy file, or the named arrays of an .npz file. The content decides which it is."""
    with path.open("rb") as file:
        if not file.peek().startswith(_SIGNATURES):
            raise InputError(f"{path} is not an .npy or .npz file")
        try:
            contents = np.load(file, allow_pickle=False)
            return contents if isinstance(contents, np.ndarray) else _members(contents)
        except Exception as error:  # numpy, zipfile and zlib each have several classes for a damaged file
            raise InputError(f"{path} cannot be read: {error}") from error


def _members(archive: Mapping[str, object]) -> dict[str, np.ndarray]:
    arrays = {}
    for name, member in archive.items():
        if not isinstance(member, np.ndarray):
            raise ValueError(f'"{name}" in it is not an array')
        arrays[name] = member
    if not arrays:
        raise ValueError("it holds no arrays")
    return arrays


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only if the block ends well."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".trinn-") as staging:
        partial = Path(staging, path.name)
        yield partial
        partial.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write an .npz file. `np.savez` would mistake a name like "file" for an option."""
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
