import pytest
from pydantic import ValidationError

from lottery.metrics import Limits


@pytest.mark.parametrize(
    ("size", "expected"),
    [("128kB", 128_000), (" 128 KiB", 131_072), ("1.5MB", 1_500_000), ("64k", 64_000), (512, 512)],
)
def test_a_size_has_decimal_or_binary_units(size, expected):
    assert Limits(ram=size).ram == expected


@pytest.mark.parametrize("size", ["", "0", -1, "1,000kB", "128kbit", "kB", True, "1e9" * 9])
def test_an_invalid_size_is_refused(size):
    with pytest.raises(ValidationError, match="128kB"):
        Limits(flash=size)


def test_a_count_may_be_a_whole_float():
    assert Limits(macs=7.5e6).by_cost == {"macs": 7_500_000}


def test_a_missing_cost_exceeds_its_limit_only():
    costs = {"macs": 5, "ram_bytes": None}
    assert Limits(macs=10).compute_max_ratio(costs) == 0.5
    assert Limits(macs=10, ram=10**9).compute_max_ratio(costs) > 1
