"""Sorting and non-maximum suppression."""

from __future__ import annotations

import numpy as np

from trinn.graph import ops
from trinn.graph.types import Array


def top_k(op: ops.TopK, x: Array, k: int) -> tuple[Array, Array]:
    if op.largest:
        # Backwards before and after the sort, so that equal elements keep their order.
        order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1][..., :k]
    else:
        order = np.argsort(x, kind="stable")[..., :k]
    return np.take_along_axis(x, order, -1), order


def suppress(boxes: Array, scores: Array, most: Array, *scalars: Array) -> tuple[Array, Array]:
    shape = (*scores.shape[:2], most.item())
    positions, kept_scores = np.full(shape, -1), np.zeros(shape, scores.dtype)
    overlap, lowest, softness = (scalar.reshape(()) for scalar in scalars)
    lows, highs = np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])
    for picture, kind in np.ndindex(shape[:2]):
        left = np.flatnonzero(scores[picture, kind] > lowest)
        standing = scores[picture, kind, left]
        for place in range(shape[2]):
            if not left.size:
                break
            best = int(standing.argmax())
            positions[picture, kind, place], kept_scores[picture, kind, place] = left[best], standing[best]
            overlaps = _intersection_over_union(lows[picture, left], highs[picture, left], best)
            if softness > 0:
                standing = standing * np.exp(-0.5 / softness * overlaps * overlaps)
            survives = (overlaps <= overlap) & (standing > lowest)
            survives[best] = False
            left, standing = left[survives], standing[survives]
    return positions, kept_scores


def _intersection_over_union(lows: Array, highs: Array, chosen: int) -> Array:
    areas = (highs - lows).prod(-1)
    shared = np.maximum(np.minimum(highs, highs[chosen]) - np.maximum(lows, lows[chosen]), 0).prod(-1)
    return np.where(shared > 0, shared / (areas + areas[chosen] - shared), 0)
