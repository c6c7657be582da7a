"""The ONNX importer."""

from trinn.graph.onnx import operators as operators  # importing them fills the registry
from trinn.graph.onnx.importer import import_onnx, parse_onnx

__all__ = ["import_onnx", "parse_onnx"]
