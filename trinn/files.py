"""Writing a file so that others see all of it or none of it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of `path` only if the block ends well."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".trinn-") as folder:
        draft = Path(folder, path.name)
        yield draft
        draft.replace(path)
