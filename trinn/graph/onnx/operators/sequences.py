"""Operators on sequences and optionals."""

from __future__ import annotations

import numpy as np
import onnx

from trinn.errors import ModelError
from trinn.graph import builder, control, text
from trinn.graph.composites import cut, split_into, stacked
from trinn.graph.control import Enter, Iteration
from trinn.graph.ir import Value, as_value, constant
from trinn.graph.onnx.compounds import Compound, Item, Maybe
from trinn.graph.onnx.operators.common import repeat
from trinn.graph.onnx.ports import blank_of
from trinn.graph.onnx.registry import lowers
from trinn.graph.onnx.sequences import Computed, Listed, Tensors
from trinn.graph.onnx.strings import Strings
from trinn.graph.onnx.tensors import dtype_of
from trinn.graph.ops.base import same_dtype
from trinn.graph.sizes import as_vector, entries, positions, scalar, size_of
from trinn.graph.types import INT64, SMALL


@lowers("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int = onnx.TensorProto.FLOAT) -> Compound:
    if dtype == onnx.TensorProto.STRING:
        return Strings.of(Listed(INT64, ()), constant(text.encode(np.array([], object))[1]))
    return Listed(dtype_of(dtype), ())


@lowers("SequenceConstruct", since=11)
def sequence_construct(*tensors: Value) -> Tensors:
    return Listed(same_dtype([x.type for x in tensors]), tensors)


@lowers("SequenceLength", since=11)
def sequence_length(sequence: Tensors) -> Value:
    return sequence.length


@lowers("SequenceAt", since=11)
def sequence_at(sequence: Tensors, position: Value) -> Value:
    return sequence.at(scalar(position))


@lowers("SequenceInsert", since=11)
def sequence_insert(sequence: Tensors, x: Value, position: Value | None = None) -> Tensors:
    if x.dtype != sequence.dtype:
        raise ModelError(f"a sequence of {sequence.dtype} cannot hold {x.dtype}")
    return sequence.with_inserted(x, None if position is None else scalar(position))


@lowers("SequenceErase", since=11)
def sequence_erase(sequence: Tensors, position: Value | None = None) -> Tensors:
    return sequence.without(constant(-1, INT64) if position is None else scalar(position))


@lowers("SplitToSequence", since=11)
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Tensors:
    """`split` is the length of every piece but perhaps the last, or a vector of all their lengths."""
    size = as_value(size_of(x, axis), INT64)
    if split is not None and split.rank == 1 and split.type.is_static:
        return Listed(x.dtype, tuple(split_into(x, axis, entries(split))))
    if split is not None and split.rank == 1:
        ends = builder.cumulative(builder.cast(split, INT64), "sum", 0)
        starts = ends - builder.cast(split, INT64)
    else:
        length = constant(1, INT64) if split is None else scalar(split)
        starts = positions((size + length - 1) / length) * length
        ends = starts + length

    def piece(position: Value, x: Value, starts: Value, ends: Value) -> Value:
        start, end = builder.gather(starts, position), builder.gather(ends, position)
        if split is None:
            return builder.gather(x, as_vector([start]) if keepdims else start, axis)
        return cut(x, axis, start, end)

    count = size_of(starts, 0)
    if isinstance(count, int) and count <= SMALL:
        pieces = (piece(constant(index, INT64), x, starts, ends) for index in range(count))
        return Listed(x.dtype, tuple(pieces))
    return Computed(x.dtype, (as_value(count, INT64), x, starts, ends), piece)


@lowers("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: Tensors, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(sequence, Listed):
        return stacked(sequence.parts, axis) if new_axis else builder.concat(sequence.parts, axis)

    def element(position: Value, enter: Enter) -> Value:
        return sequence.through(enter).at(position)

    if new_axis:
        (stack,) = repeat(
            lambda iteration, _, enter: Iteration([], [element(iteration, enter)]), [], sequence.length
        )
        return builder.move_axis(stack, 0, axis)

    def append(iteration: Value, joined: list[Value], enter: Enter) -> Iteration:
        return Iteration([builder.concat([*joined, element(iteration + 1, enter)], axis)])

    return control.loop(append, [sequence.at(constant(0, INT64))], limit=sequence.length - 1)[0]


@lowers("Optional", since=15)
def optional(element: Item = None, *, type: onnx.TypeProto | None = None) -> Maybe:
    if element is not None:
        return element if isinstance(element, Maybe) else Maybe.of(element)
    if type is None:
        raise ModelError("it needs an input or a type")
    return Maybe.of(
        blank_of(type.optional_type.elem_type if type.HasField("optional_type") else type), constant(False)
    )


@lowers("OptionalHasElement", since=15)
def optional_has_element(element: Item = None) -> Value:
    is_present: Value = element.parts[1] if isinstance(element, Maybe) else constant(element is not None)
    return is_present


@lowers("OptionalGetElement", since=15)
def optional_get_element(element: Value | Tensors | Strings) -> Value | Compound:
    """An optional has been opened on the way here, as for any function that takes none."""
    return element
