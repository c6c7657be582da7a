import numpy as np
import pytest

from trinn.cli.files import read_arrays, write_arrays


def test_any_tensor_name_survives_saving(folder):
    arrays = {
        name: np.array(index) for index, name in enumerate(["file", "allow_pickle", "/head/conv:0", "é"])
    }
    write_arrays(folder / "out.npz", arrays)
    assert read_arrays(folder / "out.npz") == arrays


def test_a_failed_save_changes_nothing(folder):
    write_arrays(folder / "out.npz", {"old": np.array(1)})
    before = set(folder.iterdir())
    with pytest.raises(ValueError, match="Object arrays"):
        write_arrays(folder / "out.npz", {"new": np.array(2), "unsavable": np.array([{}])})
    assert read_arrays(folder / "out.npz") == {"old": 1}
    assert set(folder.iterdir()) == before
