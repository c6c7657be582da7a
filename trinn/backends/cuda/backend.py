"""The GPU backend with what only CUDA's driver adds."""

from __future__ import annotations

from trinn.backends.cuda.driver import CudaDriver
from trinn.backends.gpu.backend import GpuBackend
from trinn.backends.pinning import Pinning
from trinn.graph.pages import Pages


class CudaBackend(GpuBackend, Pinning):
    driver: CudaDriver

    def pin_pages(self, pages: Pages) -> object | None:
        return self.driver.pin_pages(pages)
