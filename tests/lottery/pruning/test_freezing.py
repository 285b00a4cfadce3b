import numpy as np
import pytest

from lottery.pruning.freezing import FREEZING_POLICIES

INITIAL = np.float32([1.0, -2.0, 3.0, -1.0, 2.0])
FINAL = np.float32([4.0, -1.0, -5.0, 0.5, -2.0])
EXPECTED_VALUES = {
    "trend": [1, 0, 3, 0, 2],  # Zero only where the magnitude decreased.
    "zero": [0, 0, 0, 0, 0],
    "initial": [1, -2, 3, -1, 2],
}


@pytest.mark.parametrize("name", FREEZING_POLICIES)
def test_each_policy_freezes_by_its_formula(name):
    assert FREEZING_POLICIES[name](INITIAL, FINAL).tolist() == EXPECTED_VALUES[name]
