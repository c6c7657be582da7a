"""Ops that slide a window over channels-last tensors: [batch, *spatial, channels]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, cast

from trinn.errors import ModelError
from trinn.graph.dims import Dim, Shape, differ, known_positive, nominal, show, unify
from trinn.graph.limits import MOST_TAPS
from trinn.graph.ops.base import Op, Precision, Types, require_rank, same_dtype
from trinn.graph.ops.batching import Batch, Rows
from trinn.graph.types import DType

Padding: TypeAlias = tuple[tuple[int, int], ...] | Literal["same_upper", "same_lower"]
"""Widths before and after each axis, or whatever keeps the size, with an odd one after or before."""


def same_widths(total: int, padding: str) -> tuple[int, int]:
    """The shares of "same" padding before and after an axis. A negative total goes to the end alone."""
    before = max(total // 2 if padding == "same_upper" else total - total // 2, 0)
    return before, total - before


class Axis(NamedTuple):
    """One spatial axis of a binding.

    Tap `k` links position `i * stride + k * dilation - before` to position `i`: of the input to the
    output for Conv and Pool, and of the output to the input for ConvTranspose.
    """

    size: int
    output: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int


@dataclass(frozen=True)
class Windowed(Op):
    folds = False  # the evaluator takes it a step at a time
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding

    def __post_init__(self) -> None:
        rank = len(self.strides)
        if len(self.dilations) != rank or not (isinstance(self.padding, str) or len(self.padding) == rank):
            raise ModelError("strides, dilations and padding must each cover every spatial axis")
        if not all(0 < step < 2**31 for step in self.strides + self.dilations):
            raise ModelError("strides and dilations must be positive 32-bit numbers")
        if any(abs(width) >= 2**31 for width in self._given_widths):
            raise ModelError(f"padding must be 32-bit numbers, got {self.padding}")

    @property
    def _given_widths(self) -> list[int]:
        return [] if isinstance(self.padding, str) else [width for pair in self.padding for width in pair]

    def window(self, inputs: Types) -> Shape:
        """The number of taps along each spatial axis."""
        raise NotImplementedError

    def axes(self, inputs: Types) -> list[Axis]:
        """The geometry, for the static types of a binding."""
        axes = []
        for axis, kernel in enumerate(cast("Sequence[int]", self.window(inputs))):
            size, stride, dilation = inputs[0].sizes[1 + axis], self.strides[axis], self.dilations[axis]
            extent = (kernel - 1) * dilation + 1
            output = cast("int", self._output(axis, size, extent))
            if isinstance(self.padding, str):
                widths = same_widths(self._total_padding(size, output, stride, extent), self.padding)
            else:
                widths = self.padding[axis]
            taps = cast("int", self._taps_in_reach(axis, size, kernel))
            axes.append(Axis(size, output, taps, stride, dilation, *widths))
        return axes

    def _spatial(self, inputs: Types) -> Shape:
        require_rank(inputs[0], len(self.strides) + 2, "the input")
        window, sizes = self.window(inputs), inputs[0].shape[1:-1]
        if len(window) != len(sizes) or min(map(nominal, window), default=1) < 1:
            raise ModelError(f"{show(window)} is not a window over {len(sizes)} axes")
        outputs, all_taps, fits = [], 1, True
        for axis, size in enumerate(sizes):
            taps = self._taps_in_reach(axis, size, window[axis])
            all_taps *= taps if isinstance(taps, int) else 1
            output = self._output(axis, size, (window[axis] - 1) * self.dilations[axis] + 1)
            fits &= not isinstance(output, int) or output > 0
            outputs.append(known_positive(output))
        if all_taps > MOST_TAPS:
            raise ModelError(f"a window of {show(window)} is over the limit of {MOST_TAPS:,} taps")
        if not fits:
            raise ModelError(f"a window of {show(window)} does not fit in spatial sizes {show(sizes)}")
        return tuple(outputs)

    def _output(self, axis: int, size: Dim, extent: Dim) -> Dim:
        stride = self.strides[axis]
        if isinstance(self.padding, str):
            return (size + (stride - 1)) // stride
        return (size + (sum(self.padding[axis]) + stride + extent * -1)) // stride

    def _taps_in_reach(self, axis: int, size: Dim, taps: Dim) -> Dim:
        """How many of a window's taps a kernel has to visit."""
        return taps

    def _total_padding(self, size: int, output: int, stride: int, extent: int) -> int:
        return max((output - 1) * stride + extent - size, 0)

    def _refuse_negative_padding(self) -> None:
        if any(width < 0 for width in self._given_widths):
            raise ModelError(f"padding cannot be negative, got {self.padding}")

    def rows(self, batch: Batch) -> Rows:
        return batch.first().apart_from(range(1, batch.inputs[0].rank))


@dataclass(frozen=True)
class Filter(Windowed):
    """Inputs: x, weights [outputs, *window, channels / groups], and optionally a bias [outputs]."""

    precision = Precision.LEADS
    takes_epilogue = True
    groups: int = 1

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        return (same_dtype(inputs, "iuf"),)

    def window(self, inputs: Types) -> Shape:
        return inputs[1].shape[1:-1]

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        x, weights, *bias = inputs
        spatial, outputs = self._spatial(inputs), weights.shape[0]
        if (
            self.groups < 1
            or differ(x.shape[-1], weights.shape[-1] * self.groups)
            or (isinstance(outputs, int) and outputs % self.groups)
        ):
            raise ModelError(
                f"weights for {weights.shape[-1]} channels and {outputs} outputs in {self.groups} "
                f"group(s) do not fit an input of {x.shape[-1]} channels"
            )
        for vector in bias:
            require_rank(vector, 1, "the bias")
            unify(outputs, vector.shape[0], "the numbers of outputs and of biases")
        return ((x.shape[0], *spatial, outputs),)


@dataclass(frozen=True)
class Conv(Filter):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_negative_padding()

    def work(self, inputs: Types, outputs: Types) -> int:
        return 2 * outputs[0].nominal_count * math.prod(map(nominal, (inputs[1].dims or ())[1:]))


@dataclass(frozen=True)
class ConvTranspose(Filter):
    """Padding crops the output, and a negative width extends it.

    "Same" padding makes the output `sizes`, or without them the input's sizes times the strides.
    Where that takes more than the windows cover, the output is extended at its end.
    """

    sizes: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sizes is not None and len(self.sizes) != len(self.strides):
            raise ModelError("the output sizes must cover every spatial axis")

    def _output(self, axis: int, size: Dim, extent: Dim) -> Dim:
        stride = self.strides[axis]
        if isinstance(self.padding, str):
            return size * stride if self.sizes is None else self.sizes[axis]
        return size * stride + (extent - stride - sum(self.padding[axis]))

    def _total_padding(self, size: int, output: int, stride: int, extent: int) -> int:
        return (size - 1) * stride + extent - output

    def work(self, inputs: Types, outputs: Types) -> int:
        return 2 * inputs[0].nominal_count * math.prod(map(nominal, (inputs[1].dims or ())[:-1]))


@dataclass(frozen=True)
class Pool(Windowed):
    """Padding never wins a maximum, and counts towards an average only where `count_padding`.

    With `ceil_mode` a last window may hang over the padding's end, if it starts before the input's
    end. The overhang never counts. A NaN in a window gives NaN; a window with nothing to count gives
    an average of 0 and the dtype's lowest value (for floats, -inf) as its maximum.
    """

    precision = Precision.FOLLOWS
    kind: Literal["max", "average"]
    kernel: tuple[int, ...]
    ceil_mode: bool = False
    count_padding: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_negative_padding()

    @property
    def name(self) -> str:
        return f"Pool({self.kind})"

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        return (same_dtype(inputs, "iuf" if self.kind == "max" else "f"),)

    def window(self, inputs: Types) -> Shape:
        return self.kernel

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        spatial = self._spatial(inputs)
        return ((inputs[0].shape[0], *spatial, inputs[0].shape[-1]),)

    def _output(self, axis: int, size: Dim, extent: Dim) -> Dim:
        if not self.ceil_mode or isinstance(self.padding, str):
            return super()._output(axis, size, extent)
        stride, (before, after) = self.strides[axis], self.padding[axis]
        reach = min(before + after - nominal(extent) + stride, before)
        return (size + (reach + stride - 1)) // stride

    def _taps_in_reach(self, axis: int, size: Dim, taps: Dim) -> Dim:
        """The overhang is left out. Some networks pool whole images with a window far larger than any."""
        if not self.ceil_mode or isinstance(self.padding, str):
            return taps
        most = (size + (sum(self.padding[axis]) + self.dilations[axis] - 1)) // self.dilations[axis]
        return min(most, nominal(taps)) if isinstance(most, int) else most

    def work(self, inputs: Types, outputs: Types) -> int:
        sizes = map(nominal, inputs[0].dims[1:-1]) if inputs[0].dims else self.kernel
        reached = map(self._taps_in_reach, range(len(self.kernel)), sizes, self.kernel)
        return outputs[0].nominal_count * math.prod(map(nominal, reached))
