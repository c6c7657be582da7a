"""Block-quantised weights as importers find them, and the packing that `ops.BlockFormat` describes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trinn.graph import builder, limits, ops
from trinn.graph.ir import Value, apply
from trinn.graph.lazy import lazy
from trinn.graph.ops.blocks import GROUP
from trinn.graph.pages import empty_weights
from trinn.graph.types import FLOAT32, Array, TensorType
from trinn.graph.widening import narrowed

SMALLEST_PACKED = 1 << 17
"""Where there is a choice, fewer weights than this become float32: they stay in a cache even so."""

_MARKED_COLUMNS = 4
"""The scales of so many columns tell most matrices apart before they are packed."""

_WORD = np.dtype(np.uint32)


def split_bytes(data: Array, bits: int) -> Array:
    """The codes in each row of bytes, from the lowest bits up, with a byte for each."""
    limits.spend_bytes(data.size * 8 // bits)
    codes = (data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return codes.reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def join_codes(codes: Array, bits: int) -> Array:
    """The reverse of `split_bytes`, for a matrix. A row's last byte is filled up with zeros."""
    per_byte = 8 // bits
    data = np.zeros((len(codes), -(-codes.shape[1] // per_byte)), np.uint8)
    for position in range(per_byte):
        part = codes[:, position::per_byte]
        data[:, : part.shape[1]] |= part << np.uint8(position * bits)
    return data


@dataclass(frozen=True)
class PackedMatrix:
    """A constant matrix, in the form that `ops.BlockMatMul` and `ops.BlockGather` read."""

    format: ops.BlockFormat
    words: Value

    @classmethod
    def of(
        cls,
        data: Array | TensorType,
        scales: Array | TensorType,
        zeros: Array,
        *,
        depth: int,
        bits: int,
        block_size: int,
        table: tuple[float, ...] = (),
    ) -> PackedMatrix:
        """`data` has a row of bytes for each column. Scales and zeros broadcast to [columns, blocks].

        A block must fill whole words, unless it is the only one.
        """
        codes, factors = (
            each if isinstance(each, TensorType) else TensorType.of(each) for each in (data, scales)
        )
        columns, zeros = codes.sizes[0], zeros.astype(FLOAT32)
        if block_size >= depth:
            block_size = -(-depth // GROUP) * GROUP
        zero = float(zeros.flat[0]) if (zeros == zeros.flat[0]).all() else None
        layout = ops.BlockFormat(depth, columns, bits, block_size, zero, table)
        limits.spend_bytes(4 * int(np.prod(layout.shape)))
        mark = np.broadcast_to(factors.array, (columns, layout.blocks))[:_MARKED_COLUMNS].tobytes()

        def pack() -> Array:
            return _words(layout, (factors.array, zeros)[: layout.header_lines], codes.array)

        return cls(layout, Value(lazy(_WORD, layout.shape, pack, codes, factors, mark=mark)))

    def multiply(self, x: Value, bias: Value | None = None, *, may_round: bool = False) -> Value:
        """`x @ matrix + bias`, which is summed in float32."""
        dtype = x.dtype if x.dtype == np.float16 else FLOAT32
        left, *rest = (builder.cast(value, dtype) for value in (x, bias) if value)
        return narrowed(apply(ops.BlockMatMul(self.format, may_round), left, self.words, *rest), x.dtype)

    def look_up(self, indices: Value, *, zeros_outside: bool = False) -> Value:
        return apply(ops.BlockGather(self.format, zeros_outside), indices, self.words)


def _words(layout: ops.BlockFormat, headers: Sequence[Array], data: Array) -> Array:
    words = empty_weights(layout.shape, _WORD)
    words[-1:] = 0  # the last group may lack columns
    for line, numbers in enumerate(headers):
        with np.errstate(invalid="ignore"):
            floats = np.broadcast_to(numbers.astype(FLOAT32, copy=False), (layout.columns, layout.blocks))
        _interleave(words[:, :, line], floats.view(_WORD))
    length = 4 * layout.blocks * layout.code_lines
    if data.shape[1] != length:
        data = np.pad(data[:, :length], [(0, 0), (0, max(length - data.shape[1], 0))])
    codes = np.ascontiguousarray(data).view("<u4").reshape(layout.columns, layout.blocks, layout.code_lines)
    _interleave(words[:, :, layout.header_lines :], codes)
    return words


def _interleave(target: Array, source: Array) -> None:
    """Copy [columns, ...] into [groups, ..., GROUP]."""
    whole, rest = divmod(len(source), GROUP)
    grouped = np.moveaxis(target, -1, 1)
    grouped[:whole] = source[: whole * GROUP].reshape(whole, GROUP, *source.shape[1:])
    grouped[whole:, :rest] = source[whole * GROUP :]
