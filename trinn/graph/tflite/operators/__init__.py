"""One small function per TFLite operator. Importing this package registers them all."""

from trinn.graph.tflite.operators import activations, algebra, arithmetic, movement, recurrent, windows

__all__ = ["activations", "algebra", "arithmetic", "movement", "recurrent", "windows"]
