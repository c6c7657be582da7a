"""Time generation on a GPU beside PyTorch with a static cache and a CUDA graph, with no network needed.

A decoder of SmolLM2-360M's sizes gets random weights, and ONNX Runtime GenAI's builder exports it in float16
and in 4 bits. ONNX Runtime scores trinn's tokens before they are timed. No two prompts are alike.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import trio
from tokenizers import Tokenizer, models
from torch import Tensor
from torch.nn import functional

import trinn
from benchmarks.figures import markdown, milliseconds, times
from benchmarks.judge import Judge

PROMPT, NEW, CALLERS, ROUNDS = 256, 64, 32, 3
VOCABULARY, HEAD, KV_HEADS = 49152, 64, 5
FORMS = ("fp16", "int4")

TOLERANCE = 0.02
"""Of a log-probability. With these weights the logits of a step are spread over about 5."""

_random = np.random.default_rng(0)


def export(folder: Path, layers: int) -> None:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=15 * HEAD,
        intermediate_size=2560,
        num_hidden_layers=layers,
        num_attention_heads=15,
        num_key_value_heads=KV_HEADS,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).half().save_pretrained(folder / "checkpoint")
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "checkpoint")
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cuda", "-i", "checkpoint"]
    builds = [
        subprocess.Popen(
            [*builder, "-p", form, "-o", form, "-c", f"{form}_cache"], cwd=folder, stdout=subprocess.DEVNULL
        )
        for form in FORMS
    ]
    if {build.wait() for build in builds} != {0}:
        raise RuntimeError("the builder failed")


def prompt() -> list[int]:
    return _random.integers(3, VOCABULARY, PROMPT).tolist()


async def step_seconds(generator: trinn.Generator, callers: int) -> float:
    """The time from token to token for the caller whose prompt ends last, while all are generating."""

    async def call() -> None:
        async with generator.generate(prompt(), ignore_eos=True) as tokens:
            arrivals = []
            async for _ in tokens:
                if not arrivals:
                    started.append(arrivals)
                arrivals.append(time.perf_counter())
                if len(started) == callers and len(started[-1]) > NEW:
                    nursery.cancel_scope.cancel()

    started: list[list[float]] = []
    async with trio.open_nursery() as nursery:
        for _ in range(callers):
            nursery.start_soon(call)
    return (started[-1][NEW] - started[-1][0]) / NEW


async def measure(folder: Path, backend: str) -> list[float]:
    async with trinn.open_runtime(backends=[backend, "cpu"]) as runtime:
        generator, first = await runtime.load_generator(folder), prompt()[:40]
        async with generator.generate(first, max_tokens=16, ignore_eos=True) as tokens:
            chosen = [token async for token in tokens]
        Judge(folder / "model.onnx", HEAD).check(first, chosen, TOLERANCE)
        rounds = [[await step_seconds(generator, count) for _ in range(1 + ROUNDS)] for count in (1, CALLERS)]
    return [statistics.median(seconds[1:]) for seconds in rounds]


class PyTorchStep:
    """A step in float16 with a static cache, in fewer kernels than `transformers` launches."""

    def __init__(self, checkpoint: Path, device: str) -> None:
        network = transformers.LlamaForCausalLM.from_pretrained(checkpoint, dtype=torch.float16).to(device)
        self._model, self._head = network.model, network.lm_head
        self._places = torch.arange(PROMPT + (1 + ROUNDS) * NEW + 8, device=device)
        self._angles = self._model.rotary_emb(self._head.weight, self._places[None])
        shape = len(self._model.layers), 2, 1, KV_HEADS, len(self._places), HEAD
        self._cache = self._head.weight.new_zeros(shape)
        self.token, self.position = torch.tensor([3], device=device), torch.tensor([0], device=device)

    def __call__(self) -> None:
        """Choose the next token, and feed it back."""
        x, mask = self._model.embed_tokens(self.token), (self._places <= self.position)[None]
        cosines, sines = (angles[0, self.position] for angles in self._angles)

        def normed(norm: Any) -> Tensor:
            return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)

        def turned(heads: Tensor) -> Tensor:
            return (
                heads * cosines + torch.cat([-heads[..., HEAD // 2 :], heads[..., : HEAD // 2]], -1) * sines
            )

        for layer, (keys, values) in zip(self._model.layers, self._cache, strict=True):
            attention, given = layer.self_attn, normed(layer.input_layernorm)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            q, k, v = (project(given).view(1, -1, 1, HEAD) for project in projections)
            keys.index_copy_(2, self.position, turned(k))
            values.index_copy_(2, self.position, v)
            grouped = turned(q).view(1, KV_HEADS, -1, HEAD)
            x = x + attention.o_proj(
                functional.scaled_dot_product_attention(grouped, keys, values, mask).reshape(1, -1)
            )
            x = x + layer.mlp(normed(layer.post_attention_layernorm))
        self.token.copy_(self._head(normed(self._model.norm)).argmax(-1))
        self.position.add_(1)


@torch.no_grad()
def pytorch_seconds(checkpoint: Path) -> float:
    """A token from a CUDA graph, which the host reads."""
    step = PyTorchStep(checkpoint, "cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()

    def seconds_each(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            graph.replay()
            step.token.item()
        return (time.perf_counter() - started) / count

    seconds_each(PROMPT)
    return statistics.median(seconds_each(NEW) for _ in range(ROUNDS))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_generation", description=__doc__)
    parser.add_argument("--backend", default="cuda", metavar="ID")
    parser.add_argument("--layers", type=int, default=32, metavar="N")
    parser.add_argument("--folder", type=Path, help="keep the exports here, or find them here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        if not (folder / FORMS[-1]).exists():
            export(folder, options.layers)
        own = {form: trio.run(measure, folder / form, options.backend) for form in FORMS}
        peer = pytorch_seconds(folder / "checkpoint") if torch.cuda.is_available() else None
    header = ["Weights", "A token, ms", "Over PyTorch's", f"A step for {CALLERS}, ms", "Over PyTorch's token"]
    rows = [
        [form, *(cell for each in seconds for cell in (milliseconds(each), times(peer and each / peer)))]
        for form, seconds in own.items()
    ]
    print(markdown(header, rows), f"PyTorch's token: {milliseconds(peer)} ms", sep="\n\n")


if __name__ == "__main__":
    main()
