import math

import numpy as np
import pytest

from benchmarks import figures

EXPECTED = {"large": np.float32([3000, 4000]), "small": np.float32([3, 4])}


@pytest.mark.parametrize(
    ("small", "error"),
    [
        (np.float32([3, 4]), 0),
        (np.float32([3, 4.5]), 0.1),
        (np.float32([3, np.nan]), math.inf),
        (np.float32([[3, 4]]), math.inf),
        (np.float64([3, 4]), math.inf),
        (None, math.inf),
    ],
)
def test_the_worst_output_decides_the_error(small, error):
    actual = {"large": EXPECTED["large"]} | ({} if small is None else {"small": small})
    assert figures.worst_error(actual, EXPECTED) == pytest.approx(error)


@pytest.mark.parametrize(
    ("rounds", "ratio"),
    [
        ({"trinn": [6, 60, 5], "litert": [4, 4, 1], "openvino": [3, 2, 9]}, 2),
        ({"trinn": [1], "litert": [4]}, 0.25),
        ({"trinn": [1]}, None),
        ({"litert": [4]}, None),
    ],
)
def test_a_ratio_sets_median_against_the_best_peers_median(rounds, ratio):
    assert figures.ratio(rounds) == ratio


def test_the_overall_ratio_is_a_geometric_mean_of_every_model_or_nothing():
    models = [{"trinn": [8], "litert": [1]}, {"trinn": [1], "litert": [2]}]
    assert figures.overall_ratio(models) == pytest.approx(2)
    assert figures.overall_ratio([*models, {"litert": [1]}]) is None
