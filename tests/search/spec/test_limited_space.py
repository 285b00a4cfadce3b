import pytest

from lottery.metrics import Limits
from search.spec.limited_space import fit_sides_to_limits


@pytest.mark.parametrize(
    ("sides", "limits", "expected"),
    [
        ([96, 160, 224], {"flash": "64kB"}, [96, 160, 224]),
        ([96, 160, 224], {"ram": "128kB"}, [64, 96, 128]),
        ([96, 160, 224], {"ram": "1MB", "macs": 10**6}, [32, 48]),
        ([224], {"ram": "64kB"}, [96]),
        ([8], {"macs": 1000}, [8]),
    ],
)
def test_image_sides_fall_only_as_far_as_the_limits_require(sides, limits, expected):
    assert fit_sides_to_limits(sides, Limits(**limits)) == expected
