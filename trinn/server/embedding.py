"""From texts to unit vectors, pooled as a sentence-transformers config says."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from trinn.api.folders import Folder
from trinn.api.generation.text import read_tokenizer
from trinn.errors import InputError, ModelError
from trinn.graph.types import Array
from trinn.server.exchange import aside

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from trinn.server.models import Model

TEXT_INPUTS = "input_ids", "attention_mask", "token_type_ids"

_POOLED = "sentence_embedding"

_POOLINGS: dict[tuple[str, str], Callable[[Array], Any]] = {
    ("cls", "cls_token"): lambda rows: rows[0],
    ("max", "max_tokens"): lambda rows: rows.max(0),
    ("mean", "mean_tokens"): lambda rows: rows.sum(0) / len(rows),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda rows: rows.sum(0) / len(rows) ** 0.5,
    ("weightedmean", "weightedmean_tokens"): lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1)),
    ("lasttoken", "lasttoken"): lambda rows: rows[-1],
}
"""By a mode's name and by that of its older flag, in the order in which flagged ones are joined."""


@dataclass(frozen=True)
class Embedder:
    """`limit` is the most tokens that a text may have, and `length` is any that the file fixes."""

    model: Model
    tokenizer: Tokenizer
    output: str
    poolings: Sequence[Callable[[Array], Any]]
    limit: int | None
    length: int | None

    @classmethod
    def of(cls, folder: Folder, model: Model) -> Embedder | None:
        """None if it has no tokenizer or gives no embeddings. This blocks."""
        states = [each.name for each in model.outputs if len(each.shape or "any") == 3]
        names = [each.name for each in model.outputs if each.name == _POOLED]
        if folder.text("2_Dense/config.json") is None:  # or else the file alone must have that layer
            names += [name for name in states if "logits" not in name]
        if not names or folder.text("tokenizer.json") is None:
            return None
        shape = next(each.shape for each in model.inputs if each.name == "input_ids")
        length = shape[-1] if shape and isinstance(shape[-1], int) else None
        limits = [
            folder.json("config.json").get("max_position_embeddings"),
            folder.json("tokenizer_config.json").get("model_max_length"),
            length,
        ]
        limit = min((each for each in limits if isinstance(each, int)), default=None)
        return cls(model, read_tokenizer(folder), names[0], _poolings(folder), limit, length)

    async def embed(self, texts: Sequence[str] | Sequence[list[int]]) -> tuple[list[Array], int]:
        """A float32 vector for each text, and how many tokens they all have."""
        rows = await aside(16 * sum(map(len, texts)), self._tokenized, texts)
        requests = list(map(self._request, rows))
        if len(requests) == 1:
            return [self._vector(await self.model.run(requests[0]), rows[0])], len(rows[0])
        vectors: list[Array] = []
        async with self.model.stream(requests) as results:  # all the hidden states might not fit in memory
            async for outputs in results:
                vectors.append(self._vector(outputs, rows[len(vectors)]))
        return vectors, sum(map(len, rows))

    def _tokenized(self, texts: Sequence[Any]) -> Sequence[list[int]]:
        rows = texts
        if isinstance(texts[0], str):
            rows = [each.ids for each in self.tokenizer.encode_batch_fast(texts)]
        for number, (text, ids) in enumerate(zip(texts, rows, strict=True)):
            if not text or not ids:
                raise InputError(f"input {number} is empty")
            if self.limit is not None and len(ids) > self.limit:
                raise InputError(f"input {number} has {len(ids)} tokens, but the model takes {self.limit}")
        return rows

    def _request(self, ids: list[int]) -> dict[str, Array]:
        columns = np.zeros((len(TEXT_INPUTS), 1, self.length or len(ids)), np.int64)
        columns[0, 0, : len(ids)], columns[1, 0, : len(ids)] = ids, 1
        return {
            each.name: columns[TEXT_INPUTS.index(each.name)].astype(each.dtype) for each in self.model.inputs
        }

    def _vector(self, outputs: dict[str, Array], ids: list[int]) -> Array:
        vector = outputs[self.output][0].astype(np.float32, copy=False)
        if vector.ndim > 1:
            vector = np.concatenate([pool(vector[: len(ids)]) for pool in self.poolings])
        return np.asarray(vector / max(float(vector @ vector) ** 0.5, 1e-12), "<f4")


def _poolings(folder: Folder) -> list[Callable[[Array], Any]]:
    config = folder.json("1_Pooling/config.json")
    by_name = {name: pool for (name, _), pool in _POOLINGS.items()}
    flagged = [name for name, flag in _POOLINGS if config.get(f"pooling_mode_{flag}")]
    modes = config.get("pooling_mode") or flagged
    modes = modes if isinstance(modes, list) else [modes]
    if unknown := [mode for mode in map(str, modes) if mode not in by_name]:
        raise ModelError(f'{folder}: its pooling mode "{unknown[0]}" is none of {", ".join(by_name)}')
    return [by_name[mode] for mode in modes or ["mean"]]
