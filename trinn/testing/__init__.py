"""Tools for experiments and for testing backends."""

from trinn.testing.simulated import SimulatedBackend

__all__ = ["SimulatedBackend"]
