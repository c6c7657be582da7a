"""The samples in the docs run as they are written, on a small model under the name of a large one."""

import numpy as np
import onnx
import pytest

from tests.bridges.support import samples
from trinn.backends import registry

MODEL = """<ir_version: 8, opset_import: ["": 17]>
    model (float[rows, 4] pixel_values) => (float[rows, 4] logits) { logits = Neg(pixel_values) }"""

SAMPLES = samples("bridges.md") | samples("batching.md")
del SAMPLES["Ray Data"]  # it has a test of its own


@pytest.mark.parametrize("heading", SAMPLES)
def test_sample(heading, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "default_ids", lambda: ["reference"])
    onnx.save(onnx.parser.parse_model(MODEL), "resnet50.onnx")
    images = list(-np.eye(4, dtype=np.float32)[:, None])
    exec(SAMPLES[heading], {"images": images})
    assert sorted(capsys.readouterr().out.split()) == ["0", "1", "2", "3"]
