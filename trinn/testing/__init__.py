"""Tools for experiments and for testing backends."""

from trinn.testing.simulated import SimulatedBackend
from trinn.testing.suite import check_backend

__all__ = ["SimulatedBackend", "check_backend"]
