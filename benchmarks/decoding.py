"""Time distilgpt2 for each token that it generates, beside ONNX Runtime.

Each engine has a process of its own, and they take turns to continue their texts, which must be the same.
Keys and values go back in as numpy arrays, and grow with every token.
"""

import argparse
import statistics
import sys
from contextlib import ExitStack

from benchmarks import corpus, figures
from benchmarks.contender import Contender
from benchmarks.figures import Rounds, markdown, milliseconds, times

_MODEL = "distilgpt2"
_ENGINES = ("trinn", "onnxruntime")
_TOKENS_PER_TURN = 32


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.decoding", description=__doc__)
    corpus.add_folder_option(parser)
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 31), metavar="N", help="default: 5")
    options = parser.parse_args()
    path, prompt = corpus.get(_MODEL, options.models), corpus.feeds(_MODEL)
    rounds: Rounds = {engine: [] for engine in _ENGINES}
    texts: dict[str, list[int]] = {engine: [] for engine in _ENGINES}
    with ExitStack() as stack:
        contenders = {name: stack.enter_context(Contender(name, path, prompt, None)) for name in _ENGINES}
        for _ in range(options.rounds):
            for engine, contender in contenders.items():
                tokens, seconds = zip(*contender.ask("tokens", _TOKENS_PER_TURN), strict=True)
                texts[engine] += tokens
                rounds[engine].append(statistics.median(seconds))
    row = [_MODEL, *map(milliseconds, figures.medians(rounds).values()), times(figures.ratio(rounds))]
    print(markdown(["Per token, ms", *_ENGINES, "trinn / onnxruntime"], [row]))
    agree = texts["trinn"] == texts["onnxruntime"]
    print(f"\nThe two texts of {len(texts['trinn'])} tokens {'are the same' if agree else 'DIFFER'}.")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
