"""Greedy decoding, for models whose inputs `past.NAME` are fed by their outputs `present.NAME`."""

import numpy as np


def empty_cache(feeds):
    return {name: array[:, :, :0] for name, array in feeds.items() if name.startswith("past")}


def _present(name):
    return name.replace("past", "present")


def _best(outputs):
    return int(outputs["logits"][0, -1].argmax())


async def generate(model, cache, prompt, count):
    """The cache stays with the runtime."""
    handle, tokens = model.stateful({name: _present(name) for name in cache}, initial=cache), prompt
    for _ in range(count):
        tokens = [_best(await handle.run({"input_ids": np.array([tokens])}))]
        yield tokens[0]
    await handle.aclose()


def generate_with_peer(run, cache, prompt, count):
    generated = []
    for _ in range(count):
        outputs = run({"input_ids": np.array([generated[-1:] or prompt]), **cache})
        cache = {name: outputs[_present(name)] for name in cache}
        generated.append(_best(outputs))
    return generated
