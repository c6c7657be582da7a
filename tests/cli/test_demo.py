import re

import numpy as np

from benchmarks.engines import expected
from trinn.cli import shapes


def test_the_demo_reports_what_the_model_really_scores(command):
    count = 300
    pictures, labels = shapes.generate(count, np.random.default_rng(shapes.DEMO_SEED))
    accuracy = np.mean(expected(shapes.MODEL, {"picture": pictures})["scores"].argmax(axis=1) == labels)
    outcome = command("demo", "--backend", "reference", "--count", str(count))
    assert (outcome.status, outcome.err) == (0, "")
    assert accuracy > 0.98
    assert re.search(rf"Accuracy: +{accuracy:.1%}", outcome.out)
    assert re.search(r"Throughput: +[\d,]+ pictures a second", outcome.out)
    assert re.search(r"Backend: +reference", outcome.out)


def test_the_shipped_model_is_small():
    assert shapes.MODEL.stat().st_size < 300_000
