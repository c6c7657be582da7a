"""One function per core op."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trinn.backends.reference.blocks import block_gather, block_matmul
from trinn.backends.reference.custom import call_custom
from trinn.backends.reference.forests import forest
from trinn.backends.reference.paged import paged_attention
from trinn.backends.reference.quantized import integer_product
from trinn.backends.reference.recurrent import attend_linearly, recur
from trinn.backends.reference.scalars import divide, highest, lowest, run_map
from trinn.backends.reference.selection import suppress, top_k
from trinn.backends.reference.windows import convolve, pool
from trinn.errors import KernelError
from trinn.graph import ops
from trinn.graph.narrow import kind_of, wide_dtype
from trinn.graph.types import Array, TensorType

_COMBINATIONS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_ACCUMULATIONS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "log_sum_exp": np.logaddexp}


def evaluate(op: ops.Op, inputs: Sequence[Array]) -> list[Array]:
    """The outputs of `op`, which may be views of its inputs."""
    if isinstance(op, ops.Fused):
        return evaluate(op.epilogue, [*evaluate(op.anchor, inputs[: op.arity]), *inputs[op.arity :]])
    types = [TensorType.of(array) for array in inputs]
    if isinstance(op, ops.Gather | ops.Scatter):
        types[1] = TensorType(types[1].dtype, types[1].dims)  # a bad index is the data's fault
    outputs = op.infer(types)
    if not any(tensor.nbytes for tensor in outputs):
        return [np.empty(tensor.sizes, tensor.dtype) for tensor in outputs]
    if isinstance(op, ops.Custom):
        return call_custom(op, inputs, outputs)
    with np.errstate(all="ignore"):
        result = _compute(op, types, outputs[0], *inputs)
        results = zip(result if isinstance(result, tuple) else [result], outputs, strict=True)
        return [np.asarray(array, tensor.dtype).reshape(tensor.sizes) for array, tensor in results]


def _compute(op: ops.Op, types: ops.Types, output: TensorType, *inputs: Array) -> Any:
    x = inputs[0]
    match op:
        case ops.Map():
            return run_map(op, inputs)
        case ops.Alias():
            return x
        case ops.Measure():
            return op.symbols(types)
        case ops.Range():
            return x + np.arange(output.sizes[0]) * inputs[2]
        case ops.Transpose():
            return x.transpose(op.order)
        case ops.Slice():
            return x[*map(_as_slice, op.ranges(types))]
        case ops.Expand():
            return np.broadcast_to(x, output.sizes)
        case ops.Merge():
            return inputs[op.chosen(types)]
        case ops.Concat():
            return np.concatenate(inputs, op.axis)
        case ops.Append():
            return _append(op, *inputs)
        case ops.Pad():
            return _pad(op, x, op.widths(types), inputs[2])
        case ops.Gather():
            return x.take(_checked(inputs[1], x.shape[op.axis]), op.axis)
        case ops.Scatter():
            return _scatter(op, *inputs)
        case ops.BitCast():
            return x.view(np.uint8) != 0 if op.dtype.kind == "b" else x.view(op.dtype)
        case ops.TopK():
            return top_k(op, _widened(x), output.sizes[-1])
        case ops.Forest():
            return forest(op, *inputs)
        case ops.Suppress():
            return suppress(*inputs)
        case ops.Cumulative():
            total = np.float64 if kind_of(x.dtype) == "f" else x.dtype
            return _ACCUMULATIONS[op.kind].accumulate(x, -1, total)
        case ops.Random():
            return _random(op, output, inputs[1].reshape(()), inputs[2].reshape(()))
        case ops.Resize():
            return _resize(op, types, x)
        case ops.Pool():
            return pool(op, op.axes(types), _widened(x))
        case ops.Conv() | ops.ConvTranspose():
            return convolve(op, op.axes(types), *map(_widened, inputs))
        case ops.Reduce():
            return _reduce(op, op.axes(types), _widened(x))
        case ops.MatMul():
            return sum(inputs[2:], start=_widened(x) @ _widened(inputs[1]))
        case ops.BlockMatMul():
            return block_matmul(op, *map(_widened, inputs))
        case ops.BlockGather():
            return block_gather(op, x if op.zeros_outside else _checked(x, op.format.columns), inputs[1])
        case ops.IntegerProduct():
            return integer_product(op, types, *inputs)
        case ops.Softmax():
            return _softmax(_widened(x), log=op.log)
        case ops.Normalize():
            return _normalize(op, x.astype(np.float64), *inputs[1:])
        case ops.Attention():
            return _attention(op, *map(_widened, inputs))
        case ops.PagedAttention():
            return paged_attention(op, *map(_widened, inputs))
        case ops.Recurrent():
            return recur(op, list(map(_widened, inputs)))
        case ops.LinearAttention():
            return attend_linearly(op, list(map(_widened, inputs)))
    raise NotImplementedError(op.name)


def _widened(x: Array) -> Array:
    """Sums of narrow floats are taken in float32."""
    return x.astype(wide_dtype(x.dtype), copy=False)


def _as_slice(kept: range) -> slice:
    """A range that runs backwards through position 0 stops at -1, which to a slice is the last position."""
    return slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step)


def _append(op: ops.Append, past: Array, new: Array, held: Array, length: Array) -> Array:
    result = np.zeros((*new.shape[:2], length.item(), new.shape[3]), new.dtype)
    for row, count in enumerate(held.clip(0).flat):
        if count > past.shape[2]:
            raise KernelError(op.complaint(past.shape[2]).format(count))
        joined = np.concatenate([past[row, :, :count], new[row]], 1)[:, : length.item()]
        result[row, :, : joined.shape[1]] = joined
    return np.moveaxis(result, 2, op.axis)


def _pad(op: ops.Pad, x: Array, widths: list[tuple[int, int]], fill: Array) -> Array:
    kept = zip(widths, x.shape, strict=True)
    x = x[*(slice(max(-before, 0), size - max(-after, 0)) for (before, after), size in kept)]
    added = np.maximum(widths, 0)
    if not added.any():
        return x
    if op.mode == "constant":
        return np.pad(x, added, constant_values=fill.reshape(()))
    for axis, pair in enumerate(added):
        x = x.take(np.pad(np.arange(x.shape[axis]), pair, op.mode), axis)
    return x


def _checked(indices: Array, size: int) -> Array:
    if (outside := indices[(indices < -size) | (indices >= size)]).size:
        raise KernelError(f"index {outside[0]} is out of range for a size of {size}")
    return indices


def _scatter(op: ops.Scatter, x: Array, indices: Array, updates: Array) -> Array:
    result = x.copy()
    where: Any = (*[slice(None)] * (op.axis % x.ndim), _checked(indices, x.shape[op.axis]))
    if op.combination == "replace":
        result[where] = updates
    else:
        _COMBINATIONS[op.combination].at(result, where, updates)
    return result


def _random(op: ops.Random, output: TensorType, first: Array, second: Array) -> Any:
    if op.distribution == "normal":
        return op.generator.standard_normal(output.sizes) * second + first
    draws = first + op.generator.random(output.sizes) * (second.astype(np.float64) - first)
    rounded = np.asarray(draws, output.dtype)
    return np.where(rounded == second, np.nextafter(second, first), rounded)


def _resize(op: ops.Resize, types: ops.Types, x: Array) -> Array:
    for axis, (indices, weights) in zip(op.axes, op.taps(types), strict=True):
        if op.mode == "nearest":
            x = x.take(indices[:, 0], axis)
        else:
            terms = np.moveaxis(x, axis, -1)[..., indices] * weights
            x = np.moveaxis(terms.sum(-1, where=weights != 0), -1, axis)
    return x


def _reduce(op: ops.Reduce, axes: tuple[int, ...], x: Array) -> Any:
    total = {"f": np.float64, "i": np.int64}.get(x.dtype.kind, np.uint64)
    match op.kind:
        case "sum":
            return x.sum(axes, total).astype(x.dtype)
        case "prod":
            return x.prod(axes, total).astype(x.dtype)
        case "mean":
            count = math.prod(x.shape[axis] for axis in axes)
            return divide(np.asarray(x.sum(axes, total)), np.array(count, total))
        case "max":
            return x.max(axes, initial=lowest(x.dtype))
        case "min":
            return x.min(axes, initial=highest(x.dtype))
        case "argmax":
            return x.argmax(axes[0])
        case "argmin":
            return x.argmin(axes[0])


def _softmax(x: Array, *, log: bool = False) -> Any:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    powers = np.exp(shifted)
    total = powers.sum(-1, keepdims=True)
    return shifted - np.log(total) if log else powers / total


def _normalize(op: ops.Normalize, x: Array, scale: Array, bias: Array) -> Any:
    deviation = x - x.mean(-1, keepdims=True) if op.center else x
    return deviation / np.sqrt(np.square(deviation).mean(-1, keepdims=True) + op.epsilon) * scale + bias


def _attention(op: ops.Attention, q: Array, k: Array, v: Array, *mask: Array) -> Any:
    k, v = (np.repeat(each, op.group, 2) for each in (k, v))
    scores = sum(mask, start=q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1) * op.scale)
    return (_softmax(scores) @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)
