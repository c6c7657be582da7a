import hashlib
from dataclasses import dataclass, replace

import numpy as np
import pytest

from benchmarks import corpus
from benchmarks.sources import Download


@dataclass(frozen=True)
class Served(Download):
    contents: bytes

    def read(self):
        return self.contents


@pytest.fixture
def serve(monkeypatch):
    def serve(contents):
        source = Served(contents, sha256=hashlib.sha256(b"the whole model").hexdigest())
        monkeypatch.setitem(corpus.MODELS, "silero_vad", replace(corpus.MODELS["silero_vad"], source=source))

    return serve


def test_a_model_is_fetched_only_once(serve, tmp_path):
    serve(b"the whole model")
    path = corpus.get("silero_vad", tmp_path)
    serve(b"never read")
    assert corpus.get("silero_vad", tmp_path).read_bytes() == b"the whole model"
    assert list(tmp_path.iterdir()) == [path]


def test_a_damaged_download_leaves_nothing_behind(serve, tmp_path):
    serve(b"the whole")
    with pytest.raises(ValueError, match="SHA-256"):
        corpus.get("silero_vad", tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["resnet8_float", "face_landmark", "ppocr_rec", "minilm_l6"])
def test_the_seed_decides_the_inputs(name):
    first, again, other = (next(iter(corpus.feeds(name, seed).values())) for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
