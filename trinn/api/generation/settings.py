"""What a published folder says about its decoder."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trinn.api.folders import Folder
from trinn.errors import ModelError

_USUAL_FILES = "decoder_model_merged.onnx", "model.onnx", "decoder_model.onnx"
_PARTS = "decoder_model_merged", "decoder_with_past_model", "decoder_model", "encoder_model"
_LENGTHS = "max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"


@dataclass(frozen=True)
class Settings:
    """The files are names in the folder. `first_file` is a decoder for the prompt alone, if there is one.

    An encoder-decoder's output begins with the `start` tokens. `is_start_unique` says that the first of them
    is neither an end token, as BART's is, nor the padding, as T5's is.
    """

    file: str
    first_file: str | None
    context: int | None
    heads: int | None
    head_size: int | None
    ends: list[int]
    start: list[int]
    is_start_unique: bool
    suppressed: list[int]
    suppressed_first: list[int]

    @classmethod
    def of(cls, folder: Folder) -> Settings:
        """ONNX Runtime GenAI writes genai_config.json, and Optimum the other two."""
        genai, config = _section(folder.json("genai_config.json"), "model"), folder.json("config.json")
        generation, decoder = folder.json("generation_config.json"), _section(genai, "decoder")
        config |= _section(config, "text_config")

        def numbers(key: str, *sources: Mapping[str, Any]) -> list[int]:
            found: Any = next((each[key] for each in sources if each.get(key) is not None), [])
            found = found if isinstance(found, list) else [found]
            if not all(isinstance(number, int) for number in found):
                raise ModelError(f'{folder}: "{key}" in its config must be integers, got {found}')
            return [number for number in found if number >= 0]  # some write -1 for none

        lengths = numbers("context_length", genai) + [n for key in _LENGTHS for n in numbers(key, config)]
        ends = numbers("eos_token_id", generation) + numbers("eos_token_id", genai)
        ends = ends or numbers("eos_token_id", config)
        keys = "decoder_start_token_id", "forced_bos_token_id"
        start = [token for key in keys for token in numbers(key, generation, config)]
        pads = numbers("pad_token_id", generation, config) if start else []
        return cls(
            *_decoder_files(folder, folder.file or _usual_file(folder, decoder.get("filename"))),
            context=next(filter(None, lengths), None),
            heads=next(iter(numbers("num_attention_heads", config) + numbers("n_head", config)), None),
            head_size=next(iter(numbers("head_size", decoder)), None),
            ends=ends,
            start=start,
            is_start_unique=bool(start) and start[0] not in ends + pads,
            suppressed=numbers("suppress_tokens", generation, config) + _banned(config | generation),
            suppressed_first=numbers("begin_suppress_tokens", generation, config),
        )

    def encoder_file(self, folder: Folder) -> str:
        """The one that is named as the decoder is, such as encoder_model_q4.onnx, or else the plain one."""
        plain = f"{self.file.rpartition('/')[0]}/encoder_model.onnx".lstrip("/")
        for name in (_part(self.file, "encoder_model"), plain):
            if name and folder.has(name):
                return name
        raise ModelError(f"{folder}: {self.file} attends to an encoder, but there is no {plain}")


def _section(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    return section if isinstance(section := settings.get(key), dict) else {}


def _banned(settings: Mapping[str, Any]) -> list[int]:
    """The bad words that are one token long, as Marian's padding is."""
    words = words if isinstance(words := settings.get("bad_words_ids"), list) else []
    singles = [word[0] for word in words if isinstance(word, list) and len(word) == 1]
    return [token for token in singles if isinstance(token, int) and token >= 0]


def _usual_file(folder: Folder, configured: object) -> str:
    names = [*_USUAL_FILES, *(f"onnx/{name}" for name in _USUAL_FILES)]
    if isinstance(configured, str) and not {"/", "\\"} & set(configured):
        names.insert(0, configured)
    if found := next(filter(folder.has, names), None):
        return found
    if len(others := folder.models()) == 1:
        return others[0]
    listed = f"it has {', '.join(others)}" if others else f"it has none of {', '.join(_USUAL_FILES)}"
    raise ModelError(f"{folder}: name the model's file; {listed}")


def _decoder_files(folder: Folder, file: str) -> tuple[str, str | None]:
    """Optimum writes one merged decoder, or else one for the prompt and one for the later tokens."""
    merged, later, first, encoder = (_part(file, part) for part in _PARTS)
    if merged is None or later is None or first is None or file == merged:
        return file, None
    if file == encoder and folder.has(merged):
        return merged, None
    if not folder.has(later):
        return first, None
    return later, first if folder.has(first) else None


def _part(file: str, wanted: str) -> str | None:
    return next((file.replace(part, wanted, 1) for part in _PARTS if part in file), None)
