"""Hands a node of a non-standard domain to the function that a user registered for it."""

from __future__ import annotations

import onnx

from trinn.errors import UnsupportedError
from trinn.graph.custom import CustomOperator, find_custom
from trinn.graph.onnx.registry import STANDARD_DOMAINS

_PLAIN_ATTRIBUTES = {
    onnx.AttributeProto.AttributeType.Value(name)
    for name in ("FLOAT", "FLOATS", "INT", "INTS", "STRING", "STRINGS", "TENSOR")
}


class CustomLowering(CustomOperator):
    def check(self, node: onnx.NodeProto) -> None:
        for attribute in node.attribute:
            if attribute.type not in _PLAIN_ATTRIBUTES:
                raise UnsupportedError(f'attribute "{attribute.name}" must hold numbers, strings or a tensor')


def custom_for(node: onnx.NodeProto) -> CustomLowering | None:
    custom = None if node.domain in STANDARD_DOMAINS else find_custom(node.op_type)
    return None if custom is None else CustomLowering(custom.name, custom.function, custom.rule)
