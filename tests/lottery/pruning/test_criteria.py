import numpy as np
import pytest

from lottery.pruning.criteria import CRITERIA

INITIAL = np.float32([1.0, -2.0, 3.0, -1.0, 0.0])
FINAL = np.float32([4.0, -1.0, -5.0, 0.5, 2.0])
EXPECTED_SCORES = {
    "same_sign": [4, 1, 0, 0, 0],
    "magnitude": [4, 1, 5, 0.5, 2],
    "magnitude_increase": [3, -1, 2, -0.5, 2],
    "movement": [3, 1, 8, 1.5, 2],
}


@pytest.mark.parametrize("name", sorted(CRITERIA.keys() - {"taylor"}))
def test_each_criterion_scores_by_its_formula(name):
    assert CRITERIA[name](INITIAL, FINAL).tolist() == EXPECTED_SCORES[name]
