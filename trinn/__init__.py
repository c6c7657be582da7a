"""Run ONNX and TFLite models as a network of trio actors.

async with trinn.open_runtime() as runtime:
    model = await runtime.load("resnet50.onnx")
    outputs = await model.run({"pixel_values": image})
"""

from trinn.actors.request import Firing
from trinn.api.model import Model
from trinn.api.runtime import Runtime, open_runtime
from trinn.api.streams import map_ as map
from trinn.errors import (
    ClosedError,
    DeviceError,
    Error,
    InputError,
    KernelError,
    MemoryLimitError,
    ModelError,
    OverloadedError,
    UnsupportedError,
)

__all__ = [
    "ClosedError",
    "DeviceError",
    "Error",
    "Firing",
    "InputError",
    "KernelError",
    "MemoryLimitError",
    "Model",
    "ModelError",
    "OverloadedError",
    "Runtime",
    "UnsupportedError",
    "map",
    "open_runtime",
]
