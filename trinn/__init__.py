"""Run ONNX and TFLite models as a network of trio actors."""
