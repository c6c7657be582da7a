"""How to compute a graph's nodes. The names here are all that a backend in another package needs."""

from trinn.backends.interface import Backend, Config, Kernel, Span, Token
from trinn.backends.tensor import Buffer, Tensor
from trinn.backends.threaded import ThreadedBackend

__all__ = ["Backend", "Buffer", "Config", "Kernel", "Span", "Tensor", "ThreadedBackend", "Token"]
