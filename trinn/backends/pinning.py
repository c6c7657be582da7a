"""What a backend offers if its device can copy straight to memory that it has not allocated."""

from __future__ import annotations

from abc import ABC, abstractmethod

from trinn.graph.pages import Pages


class Pinning(ABC):
    @abstractmethod
    def pin_pages(self, pages: Pages) -> object | None:
        """Pin pages until the result is dropped, or give None if that cannot be done. This blocks."""
