"""Backends that the tests install through the entry point."""

import dataclasses

import numpy as np

from trinn.backends.reference import ReferenceBackend
from trinn.backends.reference.backend import ReferenceKernel


class Twin(ReferenceBackend):
    """Right, for float32 alone, and channels first."""

    def open(self, doorbell):
        super().open(doorbell)
        changes = {"dtypes": [np.dtype(np.float32)], "layout": "NCHW", "subtensor_alignment": None}
        self.config = dataclasses.replace(self.config, **changes)


class SkewedKernel(ReferenceKernel):
    def bind(self, inputs, outputs, workspace):
        compute = super().bind(inputs, outputs, workspace)

        def step():
            compute()
            outputs[0].array.flat[0] += 1

        return step


class Skewed(ReferenceBackend):
    """Wrong in one element, and only where an epilogue is fused."""

    def prepare(self, node):
        return SkewedKernel(node.op) if "+" in node.op.name else super().prepare(node)


class Unplugged(ReferenceBackend):
    def open(self, doorbell):
        raise RuntimeError("no cable")
