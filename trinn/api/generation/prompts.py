"""From what a caller gives to the ids that a decoder starts with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trinn.actors.threads import in_thread
from trinn.api.generation.text import Text
from trinn.api.model import Model
from trinn.api.signature import Inputs
from trinn.compiler.decoders.ports import ENCODED, ENCODER_MASK
from trinn.errors import Error, InputError
from trinn.graph.types import Array

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]] | Sequence[int] | Array


class Start(NamedTuple):
    """`continued` are the ids whose text the output goes on from. `encoded` is what the encoder gave."""

    ids: list[int]
    continued: list[int]
    encoded: dict[str, Array]


@dataclass(frozen=True)
class Reader:
    """`text` is the reason why, if there is no tokenizer. For the start tokens, see `Settings`."""

    text: Text | Error
    vocabulary: int
    context: int
    encoder: Model | None
    start: list[int]
    is_start_unique: bool

    def tokenizer(self) -> Text:
        if isinstance(self.text, Error):
            raise type(self.text)(str(self.text))
        return self.text

    def decode(self, ids: list[int]) -> str:
        return "" if isinstance(self.text, Error) else self.text.decode(ids)

    async def read(self, prompt: Prompt, inputs: Inputs | None, priority: int) -> Start:
        """Without `inputs`, the prompt of an encoder-decoder goes to its encoder."""
        if inputs is not None and self.encoder is None:
            raise InputError("inputs feed an encoder, and it has none")
        ids, is_chat = await self._ids(prompt, is_whole=inputs is None)
        if self.encoder is None:
            return Start(ids, [] if is_chat else ids, {})
        names = [info.name for info in self.encoder.inputs]
        if inputs is None:
            if "input_ids" not in names or not self.start:
                raise InputError(f'its encoder needs inputs={{"{names[0]}": array}}')
            ids, inputs = self.start, {"input_ids": np.array([ids])}
        ids = self._fitting(self._missing_start(ids) + ids)
        return Start(ids, ids, await _encode(self.encoder, inputs, priority))

    def _missing_start(self, ids: list[int]) -> list[int]:
        """The start tokens that a decoder's prompt lacks. Whisper takes earlier text before its own."""
        if ids[0] in self.start:
            return self.start[: self.start.index(ids[0])]
        return [] if self.is_start_unique and self.start[0] in ids else self.start

    async def _ids(self, prompt: Prompt, *, is_whole: bool) -> tuple[list[int], bool]:
        if isinstance(prompt, bytes | bytearray) or not isinstance(prompt, Sequence | np.ndarray):
            raise InputError(f"a prompt is text, or a list of messages or ids, not {type(prompt).__name__}")
        items: Any = prompt if isinstance(prompt, str) else _flat(prompt)
        is_chat = bool(items) and isinstance(items[0], Mapping)
        if items and (is_chat or isinstance(items, str)):
            text = self.tokenizer()
            encode: Any = text.encode_chat if is_chat else partial(text.encode, add_special_tokens=is_whole)
            items = await in_thread(encode, items, abandon_on_cancel=True)
        if not items:
            raise InputError("the prompt is empty")
        for kind, token in dict(zip(map(type, self._fitting(items)), items, strict=True)).items():
            if kind is bool or not issubclass(kind, int | np.integer):
                raise InputError(f"token ids must be integers, got {token!r}")
        for token in (min(items), max(items)):
            if not 0 <= token < self.vocabulary:
                raise InputError(f"token id {token} is out of range for a vocabulary of {self.vocabulary}")
        return list(map(int, items)), is_chat

    def _fitting(self, ids: list[int]) -> list[int]:
        if len(ids) >= self.context:
            raise InputError(
                f"the prompt has {len(ids)} tokens, which leaves no room in a context of {self.context}"
            )
        return ids


def _flat(prompt: Sequence[Any] | Array) -> list[Any]:
    """A tokenizer may give the ids as a batch of one."""
    if isinstance(prompt, np.ndarray):
        return list(np.atleast_1d(prompt[0] if prompt.shape[:-1] == (1,) else prompt).tolist())
    return list(prompt)


async def _encode(encoder: Model, inputs: Inputs, priority: int) -> dict[str, Array]:
    feeds = dict(inputs) if isinstance(inputs, Mapping) else {encoder.inputs[0].name: inputs}
    if "input_ids" in feeds and any(info.name == "attention_mask" for info in encoder.inputs):
        feeds.setdefault("attention_mask", np.ones(np.shape(feeds["input_ids"]), np.int64))
    encoded, *_ = (await encoder.run(feeds, priority=priority)).values()
    if len(encoded) != 1:
        raise InputError(f"inputs must be a batch of one, got {len(encoded)}; call generate for each")
    mask = feeds.get("attention_mask", np.ones(encoded.shape[:2], np.int64))
    return {ENCODED: encoded, ENCODER_MASK: np.array(mask)}
