"""Edits the PTX of NVIDIA's OpenCL compiler, for what only CUDA gives on compute capability 9.0.

That is `wgmma`, local memory beyond 48 KB, and a graph in which each kernel starts while the one before it
still runs. Kernels see it as `HOPPER`: see `cl/common.cl` and `cl/tensor_cores.cl`.
"""

from __future__ import annotations

import re

from trinn.backends.gpu.launches import ProgramSource

CAPABILITY, OLDEST_DRIVER = (9, 0), 12030
"""Later devices have no `wgmma`, and drivers before CUDA 12.3 no graphs whose kernels overlap."""

FAST_DOUBLES = re.compile("H[12]00")
"""The H800 and the H20 have the same instructions, but are sold with slow doubles."""

PRELUDE = "#define HOPPER 1\n"

_AWAIT = "griddepcontrol.wait; griddepcontrol.launch_dependents;"


def adapt(ptx: bytes, source: ProgramSource) -> bytes:
    text = re.sub(r"/\*hopper|hopper\*/", "", ptx.decode())
    text = re.sub(r"\.target sm_90\b", ".target sm_90a", text)
    text = text.replace("ld.global.nc.", "ld.global.")  # the assembler could move such a load before the wait
    resident = dict(source.macros).get("RESIDENT")
    head, *kernels = text.split(".entry ")
    return ".entry ".join([head, *(_adapt_kernel(kernel, resident) for kernel in kernels)]).encode()


def _adapt_kernel(text: str, resident: int | None) -> str:
    """Make it wait for its inputs, and take so few registers that `resident` groups fit a compute unit."""
    signature, _, body = text.partition("{")
    limit = f".minnctapersm {resident}\n" if resident else ""
    return f"{signature}{limit}{{{'' if 'griddepcontrol.wait' in body else _AWAIT}{body}"
