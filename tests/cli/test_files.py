import os
import sys
from pathlib import Path

import numpy as np
import pytest

from trinn.cli.files import read_inputs, write_arrays


def test_any_tensor_name_survives_saving(folder):
    arrays = {
        name: np.array(index) for index, name in enumerate(["file", "allow_pickle", "/head/conv:0", "é"])
    }
    write_arrays(folder / "out.npz", arrays)
    assert read_inputs(folder / "out.npz") == arrays


def test_a_failed_save_changes_nothing(folder):
    write_arrays(folder / "out.npz", {"old": np.array(1)})
    before = set(folder.iterdir())
    with pytest.raises(ValueError, match="Object arrays"):
        write_arrays(folder / "out.npz", {"new": np.array(2), "unsavable": np.array([{}])})
    assert read_inputs(folder / "out.npz") == {"old": 1}
    assert set(folder.iterdir()) == before


@pytest.mark.skipif(sys.platform == "win32", reason="a pipe has no path there")
def test_an_input_may_come_through_a_pipe():
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb"), os.fdopen(writing, "wb") as pipe:
        pipe.write(b'{"x": [1, 2]}')
        pipe.close()
        assert read_inputs(Path(f"/dev/fd/{reading}")) == {"x": [1, 2]}
