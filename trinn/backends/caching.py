"""Where compiled kernels are kept, and how their compilation is announced."""

from __future__ import annotations

import logging
import os
import tempfile
from pathlib import Path

import platformdirs

progress = logging.getLogger("trinn.compile")
"""Gets one INFO record, such as "compiling cpu kernel gemm", before each compilation that no cache spares."""


def cache_folder(*parts: str) -> Path | None:
    """A writable folder under `TRINN_CACHE` or the user's cache, or None if there can be none."""
    folder = Path(os.environ.get("TRINN_CACHE") or platformdirs.user_cache_dir("trinn"), *parts)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return None
    return folder
