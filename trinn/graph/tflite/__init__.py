"""Reads TFLite models, and lowers their operators to core ops."""

from trinn.graph.tflite.importer import import_tflite

__all__ = ["import_tflite"]
