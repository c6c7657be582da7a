"""A real language model generates the tokens that ONNX Runtime does."""

import pytest

import trinn
from benchmarks import corpus
from benchmarks.engines import OnnxRuntime
from tests.decoding import empty_cache, generate, generate_with_peer

pytestmark = pytest.mark.models

PROMPT = [464, 3139, 286, 4881, 318]  # "The capital of France is"


@pytest.mark.parametrize("backend", ["cpu", pytest.param("opencl", marks=pytest.mark.opencl)])
async def test_32_greedy_tokens_of_distilgpt2(models_folder, backend):
    path, cache = corpus.get("distilgpt2", models_folder), empty_cache(corpus.feeds("distilgpt2"))
    async with trinn.open_runtime(backends=[backend]) as runtime:
        tokens = [
            token async for token in generate(await runtime.load(path, fallback=False), cache, PROMPT, 32)
        ]
    assert tokens == generate_with_peer(OnnxRuntime(path).run, cache, PROMPT, 32)
