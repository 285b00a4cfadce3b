import pytest

from lottery import InputError, Settings


@pytest.mark.parametrize(
    ("rate", "ratio", "kept", "expected"),
    [
        (0.2, 0.45, 100, [80, 64, 51, 45]),  # The last round prunes less.
        (0.5, 0.1, 30, [15, 10]),  # From a ticket: the ratio counts from the dense network.
        (0.001, 0.97, 100, [99, 98, 97]),  # A round removes at least one.
        (1, 0.1, 100, [10]),
        (0.5, 1, 100, []),
        (0.5, 0.5, 30, []),
    ],
)
def test_kept_counts_fall_by_the_prune_rate_down_to_the_keep_ratio(rate, ratio, kept, expected):
    assert Settings(prune_rate=rate, keep_ratio=ratio).compute_kept_counts(100, kept, 2) == expected


def test_a_keep_ratio_that_would_empty_a_layer_is_rejected():
    with pytest.raises(InputError, match=r"keep_ratio.*each of 3 layers"):
        Settings(keep_ratio=0.02).compute_kept_counts(100, 100, 3)


def test_a_chain_of_too_many_rounds_is_rejected():
    with pytest.raises(InputError, match=r"prune_rate.*1000 rounds"):
        Settings(prune_rate=1e-9).compute_kept_counts(10**7, 10**7, 3)


@pytest.mark.parametrize(
    ("rewind", "step"), [(0, 0), (200, 200), ("5%", 10), ("2.5 %", 5), ("100%", 200), ("end", None)]
)
def test_rewind_resolves_to_a_step(rewind, step):
    assert Settings(rewind=rewind).get_rewind_step(200) == step


def test_a_step_past_the_end_of_the_dense_training_is_rejected():
    with pytest.raises(InputError, match=r"rewind: step 201 .* 200"):
        Settings(rewind=201).get_rewind_step(200)
