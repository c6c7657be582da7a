"""Det, by Gaussian elimination on all the matrices at once."""

from __future__ import annotations

from trinn.graph import builder
from trinn.graph.composites import where_less
from trinn.graph.control import Enter, Iteration
from trinn.graph.ir import Value, elementwise
from trinn.graph.onnx.operators.common import in_floats, repeat
from trinn.graph.onnx.operators.indexing import gather_nd
from trinn.graph.onnx.registry import lowers
from trinn.graph.ops.base import require_rank
from trinn.graph.sizes import along, filled, positions, reshaped, size_of, sizes_of, total


@lowers("Det", since=11)
@in_floats
def determinant(x: Value) -> Value:
    require_rank(x.type, 2, "the input", or_more=True)
    *outer, side, _ = sizes_of(x)
    first = [reshaped(x, total(outer), side, side), filled(1, x, total(outer))]
    return reshaped(repeat(_eliminate, first, side)[1], *outer)


def _eliminate(iteration: Value, carried: list[Value], enter: Enter) -> Iteration:
    """Clears one column with the row that is largest in it, and swaps that row into its place."""
    matrices, product = carried
    rows = positions(size_of(matrices, 1))
    magnitudes = elementwise("abs", builder.gather(matrices, iteration, 2))
    best = builder.reduce(where_less(rows, iteration, -1, magnitudes), "argmax", [1], keep_axes=True)
    chosen = gather_nd(matrices, best, batch_dims=1)
    pivot = builder.gather(chosen, iteration, 1)

    displaced = builder.unsqueeze(builder.gather(matrices, iteration, 1), [1])
    swapped = elementwise("where", along(elementwise("equal", rows, best), 0, 3), displaced, matrices)

    divisor = elementwise("where", elementwise("equal", pivot, 0), 1, pivot)
    factors = builder.gather(swapped, iteration, 2) / along(divisor, 0, 2)
    cleared = swapped - along(factors, 0, 3) * builder.unsqueeze(chosen, [1])
    is_in_place = elementwise("equal", builder.squeeze(best, [1]), iteration)
    return Iteration([cleared, product * elementwise("where", is_in_place, pivot, -pivot)])
