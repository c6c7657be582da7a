"""Scatter, Cumulative and reductions of integers, which combine elements one at a time, in order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trinn.backends.cpu.kernels.base import CpuKernel
from trinn.backends.cpu.kernels.indexing import index_complaint, index_fault
from trinn.backends.cpu.kernels.tiling import ceil_div, even_block, rows_per_tile, tile_budget
from trinn.backends.cpu.native import Call, Native
from trinn.backends.cpu.records import BYTES, FLOATS, WORDS, Bytes, pointer, read
from trinn.backends.cpu.simd import copy_bytes, stay_rolled
from trinn.backends.cpu.staging import PointerType, inline
from trinn.backends.tensor import Tensor
from trinn.graph import ops
from trinn.graph.dims import normalize_axes
from trinn.graph.ir import Node
from trinn.graph.pages import ALIGNMENT
from trinn.graph.types import FLOAT32, INT32, INT64, DType

_REPLACE, _ADD, _MULTIPLY, _MAXIMUM, _MINIMUM = range(5)
_KINDS = {"add": _ADD, "sum": _ADD, "mul": _MULTIPLY, "prod": _MULTIPLY, "max": _MAXIMUM, "min": _MINIMUM}

_FLOAT32, _INT32, _INT64, _BOOL = range(4)
_ELEMENTS = {FLOAT32: _FLOAT32, INT32: _INT32, INT64: _INT64, np.dtype(bool): _BOOL}
_INT32S = PointerType("int32")


@inline
def _combined(kind: int, a: Any, b: Any) -> Any:
    """A NaN on either side gives NaN."""
    if kind == _ADD:
        return a + b
    if kind == _MULTIPLY:
        return a * b
    return a if (a > b if kind == _MAXIMUM else a < b) or a != a else b


def _unless_among(dtype: DType, *dtypes: DType) -> str | None:
    return None if dtype in dtypes else f"there is no {dtype} kernel"


class CopyArguments(NamedTuple):
    source: Bytes
    target: Bytes
    nbytes: int
    tile_bytes: int


@Native
def copy_whole(arguments: int, tile: int, scratch: int) -> int:
    job = read(CopyArguments, arguments, 0)
    start = tile * job.tile_bytes
    copy_bytes(job.target + start, job.source + start, min(job.tile_bytes, job.nbytes - start))
    return 0


class ScatterArguments(NamedTuple):
    """The target is [outer, size] runs of `run` bytes, and the updates are [outer, picks] of them.

    Updates to one place must keep their order, so a tile takes every pick, for some rows or part of the runs.
    """

    indices: Bytes
    updates: Bytes
    target: Bytes
    kind: int
    element: int
    index_size: int
    outer: int
    size: int
    picks: int
    run: int
    tile_rows: int
    tile_bytes: int


@inline
def _combine_into(kind: int, target: Any, updates: Any, count: int) -> None:
    for index in range(count):
        target[index] = _combined(kind, target[index], updates[index])


@inline
def _update(job: ScatterArguments, target: Bytes, updates: Bytes, nbytes: int) -> None:
    if job.kind == _REPLACE and nbytes == 4:
        copy_bytes(target, updates, 4)  # a size that the compiler knows needs no call
    elif job.kind == _REPLACE:
        copy_bytes(target, updates, nbytes)
    elif job.element == _FLOAT32:
        _combine_into(job.kind, pointer(target, FLOATS), pointer(updates, FLOATS), nbytes // 4)
    elif job.element == _INT32:
        _combine_into(job.kind, pointer(target, _INT32S), pointer(updates, _INT32S), nbytes // 4)
    else:
        _combine_into(job.kind, pointer(target, WORDS), pointer(updates, WORDS), nbytes // 8)


@Native
def scatter(arguments: int, tile: int, scratch: int) -> int:
    job = read(ScatterArguments, arguments, 0)
    band, stretch = divmod(tile, ceil_div(job.run, job.tile_bytes))
    start = stretch * job.tile_bytes
    for row in range(band * job.tile_rows, min((band + 1) * job.tile_rows, job.outer)):
        for pick in range(job.picks):
            if job.index_size == 8:
                index = pointer(job.indices, WORDS)[pick]
            else:
                index = pointer(job.indices, _INT32S)[pick]
            if not -job.size <= index < job.size:
                return index_fault(index, job.size)
            place = row * job.size + (index + job.size if index < 0 else index)
            updates = job.updates + ((row * job.picks + pick) * job.run + start)
            _update(
                job, job.target + (place * job.run + start), updates, min(job.tile_bytes, job.run - start)
            )
    return 0


class Scatter(CpuKernel[ops.Scatter]):
    @staticmethod
    def refusal(op: ops.Scatter, node: Node) -> str | None:
        if op.combination == "replace":
            return None
        return _unless_among(node.inputs[0].dtype, FLOAT32, INT32, INT64)

    def _prepare(self, node: Node) -> None:
        self._copy, self._kernel = copy_whole.address, scatter.address

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        (x, indices, updates), y = inputs, outputs[0]
        axis, itemsize = self.op.axis % len(x.shape), x.dtype.itemsize
        outer, size, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
        piece = itemsize * even_block(x.size, tile_budget(x.size, self.threads), ALIGNMENT)
        nbytes = itemsize * x.size
        copying = Call(
            self._copy, CopyArguments(x.address, y.address, nbytes, piece), ceil_div(nbytes, piece)
        )
        if not indices.size:
            return [copying]
        columns = even_block(inner, tile_budget(updates.size, self.threads) // indices.size, ALIGNMENT)
        tile_rows = rows_per_tile(outer, indices.size * (min(columns, inner) + 8), self.threads)
        arguments = ScatterArguments(
            indices.address,
            updates.address,
            y.address,
            _KINDS.get(self.op.combination, _REPLACE),
            _ELEMENTS.get(x.dtype, 0),
            indices.dtype.itemsize,
            outer,
            size,
            indices.size,
            inner * itemsize,
            tile_rows,
            columns * itemsize,
        )
        tiles = ceil_div(outer, tile_rows) * ceil_div(inner, columns)
        return [copying, Call(self._kernel, arguments, tiles, complaint=index_complaint(size))]


class RunArguments(NamedTuple):
    """The source is [rows, length, inner]. Every total on the way is written, or only the last."""

    source: Bytes
    target: Bytes
    kind: int
    element: int
    identity: int
    writes_all: int
    rows: int
    length: int
    inner: int
    tile_rows: int


@inline
def _run_along(job: RunArguments, tile: int, source: Any, target: Any, identity: Any) -> None:
    """The totals have the type of `identity`."""
    for row in range(tile * job.tile_rows, min((tile + 1) * job.tile_rows, job.rows)):
        for column in range(job.inner):
            total, start = identity, row * job.length * job.inner + column
            for index in range(start, start + job.length * job.inner, job.inner):
                stay_rolled()
                total = _combined(job.kind, total, source[index])
                if job.writes_all:
                    target[index] = total
            if not job.writes_all:
                target[row * job.inner + column] = total


@Native
def accumulate(arguments: int, tile: int, scratch: int) -> int:
    job = read(RunArguments, arguments, 0)
    source, target = job.source, job.target
    if job.element == _FLOAT32:  # in float64, so that a long sum does not drift
        identity = -0.0 if job.kind == _ADD else 1.0
        _run_along(job, tile, pointer(source, FLOATS), pointer(target, FLOATS), identity)
    elif job.element == _INT32:
        _run_along(job, tile, pointer(source, _INT32S), pointer(target, _INT32S), job.identity)
    elif job.element == _INT64:
        _run_along(job, tile, pointer(source, WORDS), pointer(target, WORDS), job.identity)
    else:
        _run_along(job, tile, pointer(source, BYTES), pointer(target, BYTES), job.identity)
    return 0


def _accumulation(
    kernel: int, kind: str, x: Tensor, y: Tensor, axes: range, threads: int, *, writes_all: bool
) -> Call:
    rows, inner = math.prod(x.shape[: axes.start]), math.prod(x.shape[axes.stop :])
    length = math.prod(x.shape[axes.start : axes.stop])
    limits = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.dtype.kind == "i" else (0, 1)
    identity = {"sum": 0, "prod": 1, "max": limits[0], "min": limits[1]}[kind]
    tile_rows = rows_per_tile(rows, 4 * (length + 1) * inner, threads)
    sizes = rows, length, inner, tile_rows
    arguments = RunArguments(
        x.address, y.address, _KINDS[kind], _ELEMENTS[x.dtype], identity, writes_all, *sizes
    )
    return Call(kernel, arguments, ceil_div(rows, tile_rows))


class Cumulative(CpuKernel[ops.Cumulative]):
    @staticmethod
    def refusal(op: ops.Cumulative, node: Node) -> str | None:
        if op.kind not in _KINDS:
            return f"there is no {op.kind} kernel"
        return _unless_among(node.inputs[0].dtype, FLOAT32, INT32, INT64)

    def _prepare(self, node: Node) -> None:
        self._kernel = accumulate.address

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        last = range(len(inputs[0].shape))[-1:]
        return [
            _accumulation(
                self._kernel, self.op.kind, inputs[0], outputs[0], last, self.threads, writes_all=True
            )
        ]


class IntegerReduction(CpuKernel[ops.Reduce]):
    """Counts and tests of masks, over adjacent axes."""

    is_special = True

    @staticmethod
    def refusal(op: ops.Reduce, node: Node) -> str | None:
        x, given = node.inputs
        if op.kind not in _KINDS or not given.is_constant or x.type.dims is None:
            return "it takes only sums, products and extremes over known axes"
        axes = normalize_axes(given.type.integers(), x.rank)
        if not axes or max(axes) - min(axes) >= len(axes):
            return "the axes are not adjacent"
        return _unless_among(x.dtype, INT32, INT64, np.dtype(bool))

    def _prepare(self, node: Node) -> None:
        self._kernel = accumulate.address

    def calls(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], workspace: Tensor) -> list[Call]:
        axes = self.op.axes([tensor.type for tensor in inputs])
        run = range(axes[0], axes[-1] + 1)
        return [
            _accumulation(
                self._kernel, self.op.kind, inputs[0], outputs[0], run, self.threads, writes_all=False
            )
        ]
