import json
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

import trinn
from trinn.cli.bench import Result, measure


def test_every_combination_is_loaded_measured_and_saved(command, plugins, monkeypatch):
    loaded, load = [], trinn.Runtime.load

    async def spy(runtime, source, **options):
        model = await load(runtime, source, **options)
        plan = model.explain()
        loaded.append((plan.actors[0].backend, runtime.statistics().threads, plan.executor, plan.granularity))
        return model

    monkeypatch.setattr(trinn.Runtime, "load", spy)
    line = """double.onnx --backend reference --backend twin,skewed --threads 1 --threads 3 --executor linear
        --in-flight 3 --in-flight 1 --seconds 0 --save results.json --plot results.svg"""
    outcome = command("bench", *line.split())
    assert outcome.status == 0
    assert loaded[2:] == list(product(["reference", "twin"], [1, 3], ["linear"], ["auto", "op"]))
    assert "16/16: twin,skewed, 3 thread(s), linear, op, 3 in flight" in outcome.err
    assert outcome.out.count("linear") == 16

    saved = json.loads(Path("results.json").read_text())
    assert (saved["format"], saved["inputs"]) == (1, {"x": {"dtype": "float32", "shape": [1, 3]}})
    assert [(row["in_flight"], row["requests"]) for row in saved["results"]] == [(1, 1), (3, 3)] * 8
    assert Path("results.svg").read_text().count("thread(s)") == 8


async def test_the_figures_are_those_of_a_known_queue(autojump_clock):
    device = trio.StrictFIFOLock()

    async def run(feeds):
        async with device:
            await trio.sleep(0.25)

    assert await measure(SimpleNamespace(run=run), {}, 2, 25) == Result(2, 101, 4, 500, 500)


@pytest.mark.parametrize(
    ("line", "status"), [("--backend abacus", 1), ("--in-flight 0", 2), ("--executor eager", 2)]
)
def test_a_mistake_comes_before_the_sweep(command, line, status):
    outcome = command("bench", "double.onnx", "--backend", "reference", *line.split())
    assert outcome.status == status
    assert len(outcome.err.splitlines()) == 1
