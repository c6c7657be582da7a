"""Counts of n-grams, for tokens that are integers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from trinn.errors import ModelError
from trinn.graph import builder
from trinn.graph.ir import Value, constant, elementwise
from trinn.graph.onnx.operators.common import choice
from trinn.graph.onnx.registry import lowers
from trinn.graph.sizes import along, as_vector, positions, size_of
from trinn.graph.types import FLOAT32, INT64, Array


@lowers("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    weights: Sequence[float] = (),
) -> Value:
    """The pool lists the 1-grams, then the 2-grams and so on. `ngram_counts` says where each starts."""
    if x.rank not in (1, 2):
        raise ModelError(f"the input must have rank 1 or 2, got {x.type}")
    rows = builder.cast(x if x.rank == 2 else builder.unsqueeze(x, [0]), INT64)
    found = []
    for length, (start, end) in enumerate(itertools.pairwise([*ngram_counts, len(pool_int64s)]), 1):
        grams = np.array(pool_int64s[start:end], INT64).reshape(-1, length)
        most_skipped = max_skip_count if length > 1 else 0
        strides = range(1, most_skipped + 2) if min_gram_length <= length <= max_gram_length else ()
        zeros = _zeros(rows, len(grams))
        found.append(sum((_occurrences(rows, grams, stride) for stride in strides), zeros))
    zeros = _zeros(rows, max(ngram_indexes) + 1)
    counts = builder.scatter(zeros, ngram_indexes, builder.concat(found, 1), 1, combination="add")
    scales = weights or 1
    results = {"TF": counts, "IDF": builder.clip(counts, None, 1) * scales, "TFIDF": counts * scales}
    result = choice("mode", mode, results)
    return result if x.rank == 2 else builder.squeeze(result, [0])


def _zeros(rows: Value, columns: int) -> Value:
    return builder.expand(constant(0, FLOAT32), as_vector([size_of(rows, 0), columns]))


def _occurrences(rows: Value, grams: Array, stride: int) -> Value:
    """How often each row holds each of `grams`, with its tokens `stride` apart."""
    offsets = np.arange(grams.shape[1]) * stride
    starts = positions(size_of(rows, 1) - int(offsets[-1]))
    windows = builder.unsqueeze(builder.gather(rows, along(starts, 0, 2) + offsets, 1), [2])
    matches = builder.reduce(elementwise("equal", windows, grams), "min", [3])
    return builder.reduce(builder.cast(matches, FLOAT32), "sum", [1])
