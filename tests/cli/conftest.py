from typing import NamedTuple

import onnx
import pytest

from trinn.cli import main

MODELS = {
    "double": "(float[batch, 3] x) => (float[batch, 3] y) { y = Add(x, x) }",
    "pair": """(float[batch, length] a, float[batch, length] b) => (float[batch, length] total)
        { total = Add(a, b) }""",
    "lookup": """(int64[batch] index) => (float[batch] found) <float[2] table = {10, 20}>
        { found = Gather(table, index) }""",
}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, with a file for each of `MODELS`."""
    monkeypatch.chdir(tmp_path)
    for name, text in MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {name} {text}')
        onnx.save(model, f"{name}.onnx")
    return tmp_path


@pytest.fixture
def command(capsys):
    def command(*words):
        return Outcome(main(words), *capsys.readouterr())

    return command
