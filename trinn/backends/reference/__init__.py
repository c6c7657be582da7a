"""Every core op in plain numpy: slow, simple, and the standard that other backends are tested against."""

from trinn.backends.reference.backend import ReferenceBackend
from trinn.backends.reference.evaluation import evaluate

__all__ = ["ReferenceBackend", "evaluate"]
