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

import numpy as np
import torch
import transformers
import trio
from tokenizers import Tokenizer, models

import trinn
from benchmarks.figures import markdown, milliseconds, times
from benchmarks.judge import Judge

PROMPT, NEW, CALLERS, ROUNDS = 256, 64, 32, 3
VOCABULARY, HEAD = 49152, 64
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
        num_key_value_heads=5,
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
    if any([build.wait() for build in builds]):  # noqa: C419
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


@torch.no_grad()
def pytorch_seconds(checkpoint: Path) -> float:
    """A token in float16. The graph chooses it and feeds it back, and the host reads each."""
    network = transformers.LlamaForCausalLM.from_pretrained(checkpoint, dtype=torch.float16).cuda().eval()
    length = PROMPT + (1 + ROUNDS) * NEW
    cache = transformers.StaticCache(network.config, max_cache_len=length + 8)
    token = network(torch.tensor([prompt()]).cuda(), past_key_values=cache).logits[:, -1:].argmax(-1)
    position, places = torch.tensor([[PROMPT]]).cuda(), torch.arange(length + 8).cuda()

    def step() -> None:
        mask = (places <= position)[None, None]
        logits = network(token, attention_mask=mask, position_ids=position, past_key_values=cache).logits
        token.copy_(logits.argmax(-1))
        position.add_(1)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    rounds = []
    for _ in range(1 + ROUNDS):
        started = time.perf_counter()
        for _ in range(NEW):
            graph.replay()
            token.item()
        rounds.append((time.perf_counter() - started) / NEW)
    return statistics.median(rounds[1:])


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
