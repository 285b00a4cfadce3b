import pytest

from search.sampling.early_stopping import has_saturated, is_trailing
from search.spec.objective import Objective
from tests.support.samples import create_point

CHANCE = 0.1
HALVING_SIZES = [80_000, 40_000, 20_000]


def create_rounds(scores, sizes=HALVING_SIZES, error=0.01):
    """Return the points of a chain that prunes half of the kept weights in each round."""
    return [
        create_point(
            index,
            score,
            size,
            round=index,
            params={"keep_ratio": 0.5**index},
            val_balanced_accuracy_error=error,
        )
        for index, (score, size) in enumerate(zip(scores, sizes, strict=False))
    ]


@pytest.mark.parametrize(
    ("scores", "sizes", "expected"),
    [
        ([0.96, 0.77], [21_000, 20_000], True),
        ([0.96, 0.77, 0.18], [21_000, 20_000, 19_500], True),
        ([0.96, 0.96], [21_000, 20_000], True),
        ([0.96, 0.77], HALVING_SIZES, False),
        ([0.96, 0.77, 0.18], HALVING_SIZES, True),
        ([0.10, 0.10, 0.10], HALVING_SIZES, False),
    ],
)
def test_a_chain_saturates_if_its_size_stalls_or_its_score_collapses(scores, sizes, expected):
    assert has_saturated(create_rounds(scores, sizes), Objective(), CHANCE) is expected


def test_a_loss_within_the_validation_noise_is_no_collapse():
    assert has_saturated(create_rounds([0.5, 0.3], error=0.01), Objective(), CHANCE)
    assert not has_saturated(create_rounds([0.5, 0.3], error=0.15), Objective(), CHANCE)


@pytest.mark.parametrize(
    ("scores", "error", "expected"),
    [
        pytest.param([0.9, 0.8, 0.8], 0.01, True, id="dominated twice"),
        pytest.param([0.5, 0.5], 0.01, False, id="one pruned round"),
        pytest.param([0.9, 0.9, 0.7], 0.01, False, id="dominated once"),
        pytest.param([0.9, 0.6, 0.85], 0.01, False, id="shrinking deficit"),
        pytest.param([0.9, 0.8, 0.8], 0.08, False, id="within the noise"),
    ],
)
def test_a_chain_trails_after_two_clearly_dominated_rounds(scores, error, expected):
    front = [create_point("front", 0.9, 10_000)]
    assert is_trailing(create_rounds(scores, error=error), front, Objective()) is expected


def test_a_chain_does_not_trail_larger_networks():
    front = [create_point("front", 0.9, 30_000)]
    assert not is_trailing(create_rounds([0.9, 0.6, 0.6]), front, Objective())
