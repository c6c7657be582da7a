"""Softmax and Normalize, which make a few passes over each row while it is in the cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from trinn.backends.cpu.kernels import epilogue
from trinn.backends.cpu.kernels.base import CpuKernel
from trinn.backends.cpu.kernels.epilogue import Epilogue, EpilogueTail, complete
from trinn.backends.cpu.kernels.tiling import ceil_div, rows_per_tile
from trinn.backends.cpu.maths import LIFT, LOWEST_LOG, LOWEST_NORMAL_LOG, lifted_decay, log
from trinn.backends.cpu.native import Call, Native
from trinn.backends.cpu.records import Floats, read
from trinn.backends.cpu.simd import (
    CHUNK,
    LINE,
    at_least,
    fma,
    full,
    greatest,
    keep,
    load,
    store,
    store_part,
    total,
)
from trinn.backends.cpu.staging import Vector, inline
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.ir import Node

_PIECE = 256 * LINE
"""Sums over this many numbers are taken in float32, and added up in float64. A long row would drift else."""


class RowTiles(NamedTuple):
    source: Floats
    target: Floats
    number: int
    length: int
    per_tile: int


class SoftmaxArguments(NamedTuple):
    rows: RowTiles
    log: int


class NormalizeArguments(NamedTuple):
    rows: RowTiles
    scale: Floats
    bias: Floats
    epsilon: float
    center: int
    tail: EpilogueTail


@inline
def _chunk(row: Floats, index: int, length: int, filler: float) -> Vector:
    values = load(row + index, CHUNK)
    return values if index + LINE <= length else keep(values, length - index, filler)


@inline
def row_maximum(row: Floats, length: int) -> float:
    """The greatest number of a row. A NaN is ignored, since it reaches the sum of exponentials anyway."""
    best = full(CHUNK, -math.inf)
    for index in range(0, length, LINE):
        best = at_least(best, _chunk(row, index, length, -math.inf))
    return greatest(best)


@inline
def exponentiate(source: Floats, target: Floats, length: int, top: float, factor: float) -> float:
    """Store `exp(source - top) * factor`, and give its sum.

    Subnormal powers are slow, and so count as 0, unless the factor is large enough to make them normal.
    """
    lowest = full(CHUNK, LOWEST_LOG if factor >= 2.0**LIFT else LOWEST_NORMAL_LOG)
    rest = factor * 2.0**-LIFT
    sums, whole, earlier = full(CHUNK, 0.0), length - length % LINE, 0.0
    for start in range(0, whole, _PIECE):
        if start:
            sums, earlier = full(CHUNK, 0.0), earlier + total(sums)
        for index in range(start, min(start + _PIECE, whole), LINE):
            powers = lifted_decay(load(source + index, CHUNK) - top, lowest) * rest
            store(target + index, powers)
            sums += powers
    if whole < length:
        powers = lifted_decay(load(source + whole, CHUNK) - top, lowest) * rest
        store_part(target + whole, powers, length - whole)
        sums += keep(powers, length - whole, 0.0)
    return earlier + total(sums)


@inline
def rescale(row: Floats, length: int, factor: float) -> None:
    for index in range(0, length, LINE):
        store_part(row + index, load(row + index, CHUNK) * factor, length - index)


@Native
def softmax(arguments: int, tile: int, scratch: int) -> int:
    job = read(SoftmaxArguments, arguments, 0)
    rows, length = job.rows, job.rows.length
    for row in range(tile * rows.per_tile, min((tile + 1) * rows.per_tile, rows.number)):
        source, target = rows.source + row * length, rows.target + row * length
        top = row_maximum(source, length)
        mass = exponentiate(source, target, length, top, 1.0 if job.log else 2.0**LIFT)
        if job.log:
            log_mass = log(mass)
            for index in range(0, length, LINE):
                store_part(target + index, load(source + index, CHUNK) - top - log_mass, length - index)
        else:
            rescale(target, length, 1 / mass)
    return 0


@inline
def _moment(row: Floats, length: int, origin: float, centre: float, is_squared: bool) -> float:
    """The mean of `row - origin - centre`, or of its square."""
    result = 0.0
    for start in range(0, length, _PIECE):
        sums = full(CHUNK, 0.0)
        for index in range(start, min(start + _PIECE, length), LINE):
            deviations = load(row + index, CHUNK) - origin - centre
            if index + LINE > length:
                deviations = keep(deviations, length - index, 0.0)
            sums = fma(deviations, deviations, sums) if is_squared else sums + deviations
        result += total(sums)
    return result / length


@Native
def normalize(arguments: int, tile: int, scratch: int) -> int:
    job = read(NormalizeArguments, arguments, 0)
    rows, length = job.rows, job.rows.length
    for row in range(tile * rows.per_tile, min((tile + 1) * rows.per_tile, rows.number)):
        source, target = rows.source + row * length, rows.target + row * length
        # Sums are taken about the first number, which keeps a large mean from drowning the deviations.
        origin = source[0] if job.center else 0.0
        mean = _moment(source, length, origin, 0.0, False) if job.center else 0.0
        factor = 1 / math.sqrt(_moment(source, length, origin, mean, True) + job.epsilon)
        for index in range(0, length, LINE):
            standard = (load(source + index, CHUNK) - origin - mean) * factor
            result = fma(standard, load(job.scale + index, CHUNK), load(job.bias + index, CHUNK))
            store_part(target + index, result, length - index)
        complete(job.tail, row, 1, 0, length, scratch)
    return 0


def _rows(source: Tensor, target: Tensor, threads: int) -> tuple[RowTiles, int]:
    """The rows, and the number of tiles."""
    count, length = math.prod(source.shape[:-1]), source.shape[-1]
    per_tile = rows_per_tile(count, 2 * length, threads)
    return RowTiles(source.address, target.address, count, length, per_tile), ceil_div(count, per_tile)


class Softmax(CpuKernel[ops.Softmax]):
    def _prepare(self, node: Node) -> None:
        self._kernel = softmax.address

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        rows, tiles = _rows(inputs[0], outputs[0], self.threads)
        return [Call(self._kernel, SoftmaxArguments(rows, self.op.log), tiles)]


class Normalize(CpuKernel[ops.Normalize]):
    @staticmethod
    def refusal(op: ops.Normalize, node: Node) -> str | None:
        return epilogue.refusal(node)

    def _prepare(self, node: Node) -> None:
        self._kernel, self._epilogue = normalize.address, Epilogue(node, in_registers=False)

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        (x, scale, bias), (_, tail) = inputs[:3], self._epilogue.arguments(inputs, outputs[0])
        rows, tiles = _rows(x, outputs[0], self.threads)
        arguments = NormalizeArguments(
            rows, scale.address, bias.address, self.op.epsilon, self.op.center, tail
        )
        return [Call(self._kernel, arguments, tiles)]
