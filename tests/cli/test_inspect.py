import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest

SPLIT = "convolution.onnx --backend twin --backend reference --pin MaxPool=reference --granularity op"


@pytest.fixture
def inspect(command, plugins):
    def inspect(line):
        outcome = command("inspect", *line.split())
        assert (outcome.status, outcome.err) == (0, "")
        return outcome.out

    return inspect


def test_the_table_has_ends_memory_transfers_and_reasons(inspect):
    out = inspect(SPLIT)
    for pattern in ('input  "x"', 'output "y"', "MB for each request", r"transfers: \d permute", "pinned by"):
        assert re.search(pattern, out)


def test_json_holds_the_whole_plan(inspect):
    plan = json.loads(inspect(f"{SPLIT} --format json"))
    assert (plan["format"], plan["granularity"]) == (1, "op")
    assert plan["inputs"] == [{"name": "x", "dtype": "float32", "shape": [1, 1, 4, 4], "quantization": None}]
    placed = {
        source["operator"]: (actor["backend"], operation["reason"])
        for actor in plan["actors"]
        for operation in actor["operations"]
        for source in operation["sources"]
        if operation["op"] != "Transpose"
    }
    assert placed["Conv"] == ("twin", "preferred")
    assert placed["MaxPool"] == ("reference", 'pinned by "MaxPool"')
    assert {transfer["kind"] for transfer in plan["transfers"]} == {"permute"}
    assert sum(memory["arena"] for memory in plan["memory"].values()) > 0


def test_a_dtype_that_a_backend_lacks_sends_the_operation_on(inspect, command):
    assert "not twin: it has no int64 tensors" in inspect("lookup.onnx --backend twin")
    for option in ("--no-fallback", "--pin=Gather=twin"):
        outcome = command("inspect", "lookup.onnx", "--backend", "twin", option)
        assert outcome.status == 1
        assert "it has no int64 tensors" in outcome.err


def test_measured_placement_shows_its_progress_apart_from_the_result(command, plugins, monkeypatch, folder):
    monkeypatch.setenv("TRINN_CACHE", str(folder))
    line = "double.onnx --backend twin --backend skewed --placement measured --format json"
    outcome = command("inspect", *line.split())
    assert "timing Map(add) on skewed" in outcome.err
    assert len(json.loads(outcome.out)["actors"]) == 1


def test_dot_has_the_plans_edges_and_a_colour_for_each_backend(inspect):
    assert inspect(f"{SPLIT} --format dot --save plan.dot") == ""
    text, actors = Path("plan.dot").read_text(), json.loads(inspect(f"{SPLIT} --format json"))["actors"]
    edges = {(str(earlier), str(actor["index"])) for actor in actors for earlier in actor["after"]}
    assert set(re.findall(r"(\d+) -> (\d+)", text)) == edges
    coloured = set(re.findall(r'fillcolor="(#\w+)", label="actor \d+ on (\w+)', text))
    assert len(dict(coloured)) == len(coloured) == 2


@pytest.fixture
def odd_dot(inspect):
    model = onnx.load("double.onnx")
    model.graph.node[0].name = '"]; x [a="\\N&lt;<b>\n\\'
    onnx.save(model, "odd.onnx")
    return inspect("odd.onnx --backend reference --format dot")


def test_names_are_escaped_in_dot(odd_dot):
    assert r"\"]; x [a=\"\\N&amp;lt;<b>\\n\\" in odd_dot


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_draws_names_as_they_are(odd_dot):
    svg = subprocess.run(["dot", "-Tsvg"], input=odd_dot, capture_output=True, text=True, check=True).stdout
    assert r'"]; x [a="\N&lt;<b>\n' in "".join(ElementTree.fromstring(svg).itertext())
