"""The check at load that a model masks its padding, which also finds the outputs' axes to trim."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from trinn.actors.batcher import Batch
from trinn.actors.padding import Buckets, CoarseBuckets, Padding
from trinn.actors.request import Ticket
from trinn.api.signature import Signature, TensorInfo, check_inputs
from trinn.api.variants import Compiled
from trinn.errors import InputError, KernelError, UnsupportedError
from trinn.graph.narrow import kind_of
from trinn.graph.types import Array

LENGTHS = (11, 32), (2, 4), (640, 1024)
"""A sample's length without and with padding. The first pair that the model takes is used."""

OTHER_SIZE = 16
"""A sample's size along any other axis that is free."""

TOLERANCE, HALF_TOLERANCE = 1e-4, 2e-2
"""What rounding may change, as a share of an output's largest number: in float32, and with fewer digits."""


async def checked_padding(
    batch: Batch, signature: Signature, compiled: Compiled, numbers: Iterator[int], *, is_half: bool
) -> Padding:
    """Raise `UnsupportedError` unless samples get the same answers with padding as without."""
    operations = [operation for network in compiled.networks for operation in network.account.plan.operations]
    on_host = all(operation.backend.config.host_memory for operation in operations)
    padding = Padding(batch.axis, _fills(batch, signature), (), Buckets() if on_host else CoarseBuckets())
    values = [value for each in operations for step in each.instructions for value in step.node.outputs]
    is_half = is_half or any(_has_few_digits(value.dtype) for value in values)

    async def run(sample: Sequence[Array], length: int) -> list[Array]:
        padded = [padding.blank(position, array, 1, length) for position, array in enumerate(sample)]
        for target, array in zip(padded, sample, strict=True):
            target[tuple(map(slice, array.shape))] = array
        return await compiled.runner.run(padded, Ticket(next(numbers), 0))

    failures = []
    for short, long in LENGTHS:
        for samples in _samples(signature.inputs, padding, short):
            try:
                answers = [(await run(sample, short), await run(sample, long)) for sample in samples]
            except (InputError, KernelError) as error:
                failures.append(str(error))
                continue
            outputs = zip(signature.outputs, *answers[0], strict=True)
            padding = replace(padding, carried=[_carried(*output, short, long) for output in outputs])
            for position, info in enumerate(signature.outputs):
                pairs = [(a[position], b[position][padding.cuts(short)[position]]) for a, b in answers]
                _require_equal(info, pairs, HALF_TOLERANCE if is_half else TOLERANCE)
            return padding
    raise _refusal(f"no sample runs both with padding and without ({failures[0]})")


def _has_few_digits(dtype: np.dtype[np.generic]) -> bool:
    return dtype.itemsize < 4 and kind_of(dtype) != "b"


def _refusal(reason: str) -> UnsupportedError:
    return UnsupportedError(f"it cannot be padded: {reason}. Check pad= and axis=, or load it without pad=.")


def _fills(batch: Batch, signature: Signature) -> dict[int, Array]:
    """The fill of each padded input in its own type, by its position."""
    pad, axis = batch.pad or {}, batch.axis
    positions = {info.name: position for position, info in enumerate(signature.inputs)}
    fills, labels = {}, set()
    for name, fill in pad.items():
        if name not in positions:
            raise InputError(f'there is no input "{name}" to pad; it takes {", ".join(positions)}')
        info = signature.inputs[positions[name]]
        if info.shape is None or len(info.shape) <= axis or isinstance(info.shape[axis], int):
            raise _refusal(f"input {info} has no free axis {axis}")
        fills[positions[name]] = _scalar(info, fill)
        labels.add(info.shape[axis])
    for info in signature.inputs:
        if info.name not in pad and (labels - {None}).intersection((info.shape or ())[1:]):
            raise _refusal(f"input {info} has the padded axis too, but no fill")
    return fills


def _scalar(info: TensorInfo, fill: float) -> Array:
    plain = np.asarray(fill).item()
    plain = bool(plain) if kind_of(info.dtype) == "b" and plain in (0, 1) else plain
    try:
        return check_inputs("", [replace(info, shape=())], plain)[0]
    except InputError:
        raise InputError(f"input {info} cannot be padded with {fill!r}") from None


def _samples(inputs: Sequence[TensorInfo], padding: Padding, length: int) -> Iterator[list[list[Array]]]:
    """Made-up requests, in sets. The first set that runs is used.

    Ids and masks are 1, or 0 if that is their fill. Some integers must be 0, such as the token types of a
    model that has one, so each later set has another input that is.
    """
    random, positive, negative = np.random.default_rng(0), [], []
    for position, info in enumerate(inputs):
        shape = [1, *(size if isinstance(size, int) else OTHER_SIZE for size in (info.shape or ())[1:])]
        if position in padding.fills:
            shape[padding.axis] = length
        may_be_a_mask = len(inputs) > 1 and np.prod(shape) in (1, length)
        if kind_of(info.dtype) == "f" and not may_be_a_mask:
            positive.append(random.uniform(0.1, 2, shape).astype(info.dtype))
            negative.append(-positive[-1])  # a maximum hides a fill that lies below the numbers
        else:
            positive.append(np.full(shape, padding.fills.get(position) != 1, info.dtype))
            negative.append(positive[-1])
    samples = [positive] if all(map(np.array_equal, positive, negative)) else [positive, negative]
    yield samples
    for position, info in enumerate(inputs):
        if kind_of(info.dtype) in "iu" and set(padding.fills) != {position}:
            zeros = np.zeros_like(positive[position])
            yield [[*sample[:position], zeros, *sample[position + 1 :]] for sample in samples]


def _carried(info: TensorInfo, plain: Array, padded: Array, short: int, long: int) -> list[int]:
    """The axes of an output that are as long as the inputs."""
    sizes = list(zip(plain.shape, padded.shape, strict=True))
    axes = [axis for axis, pair in enumerate(sizes) if axis and pair == (short, long)]
    if any(before != after for axis, (before, after) in enumerate(sizes) if axis not in axes):
        raise _refusal(
            f'output "{info.name}" cannot be trimmed, since it is {list(plain.shape)} for a length of '
            f"{short} and {list(padded.shape)} for {long}"
        )
    return axes


def _require_equal(info: TensorInfo, pairs: Sequence[tuple[Array, Array]], tolerance: float) -> None:
    if all(plain.size and np.isnan(plain.astype(np.float64)).all() for plain, _ in pairs):
        raise _refusal(f'output "{info.name}" is NaN for the samples, so they cannot be compared')
    for pair in pairs:
        plain, padded = (array.astype(np.float64) for array in pair)
        largest = np.abs(plain[np.isfinite(plain)]).max(initial=0)
        slack = tolerance * largest if kind_of(info.dtype) == "f" else 0
        if plain.shape != padded.shape or not np.allclose(padded, plain, 0, slack, equal_nan=True):
            raise _refusal(f'output "{info.name}" changes when a sample is padded, so that is not masked')
