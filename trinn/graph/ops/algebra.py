"""Ops that sum or compare along axes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from trinn.errors import ModelError
from trinn.graph.dims import Shape, broadcast, differ, nominal, normalize_axes, show, unknown
from trinn.graph.ops.base import Op, Precision, Types, require_rank, require_shape, same_dtype
from trinn.graph.ops.batching import Batch, Rows, broadcast_rows, common_rows
from trinn.graph.types import INT64, DType, TensorType

Reduction: TypeAlias = Literal["sum", "mean", "prod", "max", "min", "argmax", "argmin"]
Accumulation: TypeAlias = Literal["sum", "prod", "log_sum_exp"]


@dataclass(frozen=True)
class Reduce(Op):
    """Inputs: x, axes. No axes means no reduction.

    "argmax" and "argmin" take one axis and give the first best position. NaN beats every number.
    An integer mean rounds towards zero. Over nothing, the result is the reduction's identity.
    """

    parameters = (1,)
    kind: Reduction
    keep_axes: bool = False

    @property
    def name(self) -> str:
        return f"Reduce({self.kind})"

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        dtype = same_dtype(inputs[:1], "iuf" if self.kind in ("sum", "mean", "prod") else "biuf")
        return (INT64 if self.kind.startswith("arg") else dtype,)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        x, axes = inputs
        if axes.value is None:
            rank = x.rank if self.keep_axes else x.rank - len(axes.elements())
            return (tuple(unknown() for _ in range(rank)),)
        reduced = self.axes(inputs)
        if self.kind.startswith("arg") and (len(reduced) != 1 or x.shape[reduced[0]] == 0):
            raise ModelError(f"{self.kind} needs one axis that is not empty, got {show(reduced)} of {x}")
        if self.keep_axes:
            return (tuple(1 if axis in reduced else dim for axis, dim in enumerate(x.shape)),)
        return (tuple(dim for axis, dim in enumerate(x.shape) if axis not in reduced),)

    def axes(self, inputs: Types) -> tuple[int, ...]:
        return tuple(sorted(normalize_axes(inputs[1].integers(), inputs[0].rank)))

    def work(self, inputs: Types, outputs: Types) -> int:
        return inputs[0].nominal_count

    @property
    def precision(self) -> Precision:
        """Unlike a sum, a mean cannot overflow.

        But its input may be squares that do, and its result may go into a variance, where rounding would
        cancel. So it is no reason to narrow either.
        """
        return Precision.KEEPS if self.kind == "mean" else Precision.FULL

    def rows(self, batch: Batch) -> Rows:
        axes = self.axes(batch.inputs)
        rows = batch.first().apart_from(axes)
        return rows if self.keep_axes else rows.without(axes)


@dataclass(frozen=True)
class Cumulative(Op):
    """Each element combined with all before it along the last axis."""

    precision = Precision.FULL
    work_per_element = 1
    rows = Op.rows
    kind: Accumulation

    @property
    def name(self) -> str:
        return f"Cumulative({self.kind})"

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        return (same_dtype(inputs, "f" if self.kind == "log_sum_exp" else "iuf"),)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        require_rank(inputs[0], 1, "the input", or_more=True)
        return (inputs[0].shape,)


@dataclass(frozen=True)
class MatMul(Op):
    """Inputs: a [..., rows, depth], b [..., depth, columns], and optionally a bias [columns]."""

    precision = Precision.LEADS
    takes_epilogue = True

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        return (same_dtype(inputs, "iuf"),)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        a, b, *bias = inputs
        if min(a.rank, b.rank) < 2 or differ(a.shape[-1], b.shape[-2]):
            raise ModelError(f"cannot multiply {show(a.shape)} by {show(b.shape)}")
        for vector in bias:
            require_shape(vector, b.shape[-1:], "the bias")
        return ((*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]),)

    def work(self, inputs: Types, outputs: Types) -> int:
        return 2 * outputs[0].nominal_count * _nominal_size(inputs[0], -1)

    def rows(self, batch: Batch) -> Rows:
        a, b, *bias = batch.shapes
        for role, depth in zip(batch.roles, (len(a) - 1, len(b) - 2), strict=False):
            if isinstance(role, Rows):
                role.apart_from([depth])
        return broadcast_rows([(*a[:-1], 1), (*b[:-2], 1, b[-1]), *bias], batch.roles)


@dataclass(frozen=True)
class Softmax(Op):
    """Along the last axis."""

    precision = Precision.FULL
    work_per_element = 20
    log: bool = False

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        return (same_dtype(inputs, "f"),)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        require_rank(inputs[0], 1, "the input", or_more=True)
        return (inputs[0].shape,)

    def rows(self, batch: Batch) -> Rows:
        return batch.across_last_axis()


@dataclass(frozen=True)
class Normalize(Op):
    """Inputs: x, scale, bias, the last two being vectors along the last axis.

    Gives `d / sqrt(mean(d²) + epsilon) * scale + bias` along that axis, where `d` is x less its mean,
    or x itself unless `center`.
    """

    precision = Precision.RESCALES
    takes_epilogue = True
    work_per_element = 8
    epsilon: float
    center: bool = True

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        return (same_dtype(inputs, "f"),)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        x, scale, bias = inputs
        require_rank(x, 1, "the input", or_more=True)
        for vector in (scale, bias):
            require_shape(vector, x.shape[-1:], "the scale and the bias")
        return (x.shape,)

    def rows(self, batch: Batch) -> Rows:
        return batch.across_last_axis()


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(q · k * scale + mask) · v` for each head, giving [batch, queries, heads, width].

    Inputs: q [batch, queries, heads, depth], k [batch, keys, heads, depth], v [batch, keys, heads, width],
    and optionally a mask that broadcasts to [batch, heads, queries, keys]. Beside 16 bits it may be float32.
    Each head of k and v counts as a `group` of neighbouring heads, so they may have fewer than q.

    If it `broadcasts`, it takes what the two products and the sum would: an input's batch or heads, the
    queries of q and the keys of k may be 1, and then repeat to match the other inputs.
    """

    precision = Precision.LEADS
    half_operands = 3  # a mask holds numbers beyond float16's range
    scale: float
    group: int = 1
    broadcasts: bool = False

    def dtypes(self, inputs: Types) -> tuple[DType, ...]:
        has_wider_mask = len(inputs) > 3 and inputs[0].dtype.itemsize == 2 and inputs[3].dtype == np.float32
        return (same_dtype(inputs[:3] if has_wider_mask else inputs, "f"),)

    def shapes(self, inputs: Types) -> tuple[Shape, ...]:
        q, k, v, *masks = inputs
        for tensor in (q, k, v):
            require_rank(tensor, 4, "each of the queries, keys and values")
        (batch, queries, heads, depth), (_, keys, _, width) = q.shape, v.shape
        k_stack, v_stack = ((tensor.shape[0], tensor.shape[2] * self.group) for tensor in (k, v))
        products = batch, heads, queries, k.shape[1]
        if self.broadcasts:
            scores = _broadcast_or_none(products, (*k_stack, 1, 1), (*v_stack, 1, 1))
        else:
            scores = None if any(map(differ, k_stack + v_stack, (batch, heads) * 2)) else products
        if scores and masks:
            masked = _broadcast_or_none(scores, masks[0].shape)
            if not masked or len(masked) > 4 or (not self.broadcasts and any(map(differ, masked, scores))):
                raise ModelError(f"a mask of {show(masks[0].shape)} does not fit scores of {show(scores)}")
            scores = masked if self.broadcasts else scores
        if not scores or differ(scores[3], keys) or differ(k.shape[3], depth):
            raise ModelError(f"queries {show(q.shape)}, keys {show(k.shape)}, values {show(v.shape)} differ")
        return ((scores[0], scores[2], scores[1], width),)

    def work(self, inputs: Types, outputs: Types) -> int:
        return 3 * (inputs[0].nominal_count + outputs[0].nominal_count) * _nominal_size(inputs[1], 1)

    def rows(self, batch: Batch) -> Rows:
        """Line the inputs up with the scores. Rows may lie along their batch, heads or queries."""
        swap, (q, k, v, *masks) = (0, 2, 1), batch.shapes
        roles = [
            role.apart_from(summed).at(swap[role.axis]) if isinstance(role, Rows) else role
            for role, summed in zip(batch.roles, ([3], [1, 3], [1, 3]), strict=False)
        ]
        shapes = (q[0], q[2], q[1], 1), (k[0], k[2], 1, 1), (v[0], v[2], 1, 1), *masks
        mixed = [3] if self.group == 1 else [1, 3]
        rows = broadcast_rows(shapes, [*roles, *batch.roles[3:]]).apart_from(mixed)
        if not self.broadcasts:
            common_rows(roles[:1] if rows.axis == 2 else roles)
        return rows.at(swap[rows.axis])


def _broadcast_or_none(*shapes: Shape) -> Shape | None:
    try:
        return broadcast(*shapes)
    except ModelError:
        return None


def _nominal_size(tensor: TensorType, axis: int) -> int:
    return nominal(tensor.dims[axis]) if tensor.dims else 1
