"""Scalar expressions: on their own, and as the epilogues of products, convolutions and norms."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trinn.backends.gpu.context import PlanContext
from trinn.backends.gpu.expressions import Expression, storage, translate
from trinn.backends.gpu.launches import (
    ABSENT,
    NO_CHECK,
    Argument,
    Check,
    Launch,
    ProgramSource,
    SharedWith,
    Struct,
    storage_macro,
)
from trinn.backends.gpu.limits import ceil_div
from trinn.backends.gpu.strides import (
    Sizes,
    broadcast_strides_of,
    has_whole_quads,
    in_quads,
    merge_axes,
    with_unit_rows,
)
from trinn.backends.gpu.structs import MAX_RANK, pack_shape, pack_strides
from trinn.backends.gpu.support import Support, any_dtype
from trinn.backends.tensor import Tensor
from trinn.graph.ops import Map, ScalarOp
from trinn.graph.ops.elementwise import DIVISION_BY_ZERO
from trinn.graph.types import FLOAT32

UNCHANGED = translate(Map((ScalarOp("input", FLOAT32),)), anchored=True)
"""The epilogue of an anchor that has none."""

TURNS, LEAN_RANK = 4, 3
"""A thread of a large, lean map has so many loads of each operand on their way, which fills the bus."""


@Support(Map, any_dtype)
def plan_map(expression: Expression, context: PlanContext) -> Iterator[Launch]:
    y = context.output
    operands = [context.inputs[position] for position in expression.operands]
    all_strides = [y.strides, *(broadcast_strides_of(x, len(y.shape)) for x in operands)]
    shape, *merged = merge_axes(y.shape, *all_strides)
    if merged[0][-1] != 1:  # a single column, with gaps
        shape, *merged = with_unit_rows(shape, *merged)
    quads = in_quads(shape)
    check = Check(DIVISION_BY_ZERO) if expression.divides else context.overflow
    fields: list[Argument] = [pack_shape(quads), shape[-1], check]
    tensors: list[Argument] = [y, *(SharedWith(x, y) for x in operands)]
    for tensor, strides in zip(tensors, merged, strict=True):
        fields += [tensor, pack_strides(strides)]
    macros = (storage_macro(y), ("RESULT", storage(y.dtype)), ("DIVIDES", int(expression.divides)))
    is_lean = context.limits.is_gpu and _is_lean([y, *operands], shape, merged)
    turns = TURNS if is_lean and math.prod(quads) >= TURNS * context.limits.busy_threads else 1
    walk = ("TURNS", turns), ("RANK", LEAN_RANK if is_lean else MAX_RANK), ("WHOLE_QUADS", int(is_lean))
    source = ProgramSource(("map",), context.limits.threads, macros + walk, expression.code)
    yield Launch.over(
        ceil_div(math.prod(quads), turns), source, "map", [Struct([*fields, *expression.literals])]
    )


def _is_lean(tensors: Sequence[Tensor], shape: Sizes, strides: Sequence[Sizes]) -> bool:
    """Whether a map has few axes, and each tensor whole quads or one number to a row. That spares checks."""
    if len(shape) > LEAN_RANK or shape[-1] % 4:
        return False
    return all(
        step == 0 or (step == 1 and tensor.dtype.itemsize <= 4 and has_whole_quads([tensor], outer))
        for tensor, (*outer, step) in zip(tensors, strides, strict=True)
    )


@dataclass(slots=True, eq=False)
class Epilogue:
    """What `cl/epilogue.cl` does with sums. `output` is seen as a matrix of `rows` by `columns`."""

    output: Tensor
    overflow: Check = NO_CHECK
    bias: Tensor = ABSENT
    expression: Expression = UNCHANGED
    operands: Sequence[Tensor] = ()

    @property
    def rows(self) -> int:
        return math.prod(self.output.shape[:-1])

    @property
    def columns(self) -> int:
        return self.output.shape[-1]

    @property
    def has_whole_quads(self) -> bool:
        return has_whole_quads([self.output, self.bias, *self.operands], [self.columns, self.output.pitch])

    @property
    def argument(self) -> Struct:
        """The kernel's `EPILOGUE_PARAMETERS`."""
        fields: list[Argument] = [self.output, self.bias, self.output.pitch, self.overflow]
        for operand in self.operands:
            fields += [SharedWith(operand, self.output), operand.pitch if len(operand.shape) > 1 else 0]
        return Struct([*fields, *self.expression.literals])

    def source(self, files: Sequence[str], threads: int, **macros: Any) -> ProgramSource:
        return self.specialize(ProgramSource(tuple(files), threads, tuple(macros.items())))

    def specialize(self, source: ProgramSource) -> ProgramSource:
        """Add this epilogue's code to the source of a program that ends with one."""
        files, macros = ("epilogue", *source.files), (storage_macro(self.output), *source.macros)
        return ProgramSource(files, source.threads, macros, self.expression.code)
