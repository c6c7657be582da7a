"""Append, which copies one position of one head at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trinn.backends.cpu.kernels.base import CpuKernel
from trinn.backends.cpu.kernels.tiling import ceil_div, rows_per_tile
from trinn.backends.cpu.native import Call, Native
from trinn.backends.cpu.records import Bytes, Words, read
from trinn.backends.cpu.simd import copy_bytes
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ir import Node


class Arguments(NamedTuple):
    """A position takes `run` bytes. The target's strides are in positions."""

    past: Bytes
    new: Bytes
    held: Words
    target: Bytes
    heads: int
    past_length: int
    new_length: int
    length: int
    run: int
    head_stride: int
    position_stride: int
    tile_positions: int


@Native
def append(arguments: int, tile: int, scratch: int) -> int:
    job = read(Arguments, arguments, 0)
    sequence, block = divmod(tile, ceil_div(job.length, job.tile_positions))
    row, head = divmod(sequence, job.heads)
    held, run = max(job.held[row], 0), job.run
    if held > job.past_length:
        return held
    start = row * job.heads * job.length + head * job.head_stride
    for position in range(block * job.tile_positions, min((block + 1) * job.tile_positions, job.length)):
        target = job.target + (start + position * job.position_stride) * run
        if position < held:
            copy_bytes(target, job.past + (sequence * job.past_length + position) * run, run)
        elif position < held + job.new_length:
            copy_bytes(target, job.new + (sequence * job.new_length + position - held) * run, run)
        else:
            for index in range(run):
                target[index] = 0
    return 0


class Append(CpuKernel[ops.Append]):
    @staticmethod
    def refusal(op: ops.Append, node: Node) -> str | None:
        return None

    def _prepare(self, node: Node) -> None:
        self._kernel = append.address

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        (past, new, held, _), (target,) = inputs, outputs
        batch, heads, new_length, depth = new.shape
        past_length, length = past.shape[2], target.shape[self.op.axis]
        tile_positions = rows_per_tile(length, depth, 1)
        addresses = past.address, new.address, held.address, target.address
        sizes = heads, past_length, new_length, length, depth * new.dtype.itemsize
        strides = (1, heads) if self.op.by_position else (length, 1)
        arguments = Arguments(*addresses, *sizes, *strides, tile_positions)
        tiles = batch * heads * ceil_div(length, tile_positions)
        return [Call(self._kernel, arguments, tiles, self.op.complaint(past_length))]
