"""How to compute a graph's nodes: the interface, and the backends that come with trinn."""

from trinn.backends.interface import Backend
from trinn.backends.tensor import Tensor

__all__ = ["Backend", "Tensor"]
