"""The CUDA driver of the GPU backend. It needs only what comes with NVIDIA's graphics driver.

NVIDIA's OpenCL compiles the kernels to PTX, and `library` calls the CUDA driver, which runs them. `driver`
writes the calls, and `tasks` turns those that run more than once into `graphs`.
"""

from trinn.backends.cuda.backend import CudaBackend
from trinn.backends.cuda.driver import CudaDriver, device_count
from trinn.backends.cuda.library import NoDriverError

__all__ = ["CudaBackend", "CudaDriver", "NoDriverError", "device_count"]
