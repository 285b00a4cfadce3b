import numpy as np
import pytest

from lottery.metrics.scores import Score, get_accuracy_fields
from search.analysis.front import compute_front
from search.analysis.recommendation import (
    Defect,
    find_defect,
    recommend_point,
    select_smallest_within,
)
from search.analysis.tables import format_front_table, format_legend
from search.spec.objective import Objective
from tests.support.samples import create_params, create_point

DEFAULT = Objective()


def create_scored_point(ticket, size, correct_counts, image_counts):
    score = Score(correct_counts, image_counts)
    return create_point(ticket, size=size, **get_accuracy_fields(score, score))


def create_chain(scores, standard_error=0.02, trial=0):
    """Return a point for each round from 0, each half the size of the previous one."""
    return [
        create_point(
            f"{trial}/{round}",
            score,
            2 ** (20 - round),
            trial=trial,
            round=round,
            params=create_params(rewind=trial),
            val_balanced_accuracy_error=standard_error,
        )
        for round, score in enumerate(scores)
    ]


def format_report(points, objective=DEFAULT):
    recommended, listed = recommend_point(points, objective), sorted(points, key=objective.get_size)
    legend = format_legend(points, recommended, objective)
    return "\n".join([*format_front_table(listed, recommended, objective), *legend])


@pytest.mark.parametrize(("error", "expected"), [(0.001, "half"), (0.02, "two")])
def test_the_recommended_ticket_is_the_smallest_near_the_best(error, expected):
    points = [
        create_point("best", 0.9, 1000, val_balanced_accuracy_error=error),
        create_point("half", 0.895, 100),
        create_point("two", 0.88, 10),
        create_point("tiny", 0.5, 1, test_accuracy=1.0, test_balanced_accuracy=1.0),
    ]
    assert recommend_point(points, DEFAULT).ticket == expected
    assert select_smallest_within(points, DEFAULT, 0).ticket == "best"
    assert select_smallest_within(points, DEFAULT, 0.5).ticket == "tiny"


def test_a_perfect_score_tolerates_one_wrong_validation_image():
    points = [
        create_scored_point("perfect", 1000, [20, 20], [20, 20]),
        create_scored_point("one error", 100, [19, 20], [20, 20]),
        create_scored_point("two errors", 10, [19, 19], [20, 20]),
    ]
    assert recommend_point(points, DEFAULT).ticket == "one error"


@pytest.mark.parametrize(
    ("scores", "expected_round"),
    [
        pytest.param([0.80, 0.825, 0.80, 0.79, 0.60], 3, id="a lucky maximum"),
        pytest.param([0.80, 0.80, 0.80, 0.76, 0.785, 0.74], 2, id="a lucky small round"),
        pytest.param([0.80, 0.80, 0.79, 0.30], 2, id="a collapse"),
        pytest.param([0.60, 0.70, 0.80, 0.50], 2, id="a real peak"),
    ],
)
def test_an_isolated_peak_counts_only_as_far_as_its_neighbours_confirm(scores, expected_round):
    assert recommend_point(create_chain(scores), DEFAULT).round == expected_round


def test_confirmation_brings_noisy_recommendations_closer_to_the_noise_free_one():
    rng, true_scores = np.random.default_rng(0), np.array([0.8] * 6 + [0.79, 0.76, 0.72, 0.6])
    confirmed_errors, raw_errors = [], []
    for _ in range(200):
        chains = [create_chain(true_scores + rng.normal(0, 0.015, 10), trial=n) for n in range(4)]
        points = [chains[0][0], *(point for chain in chains for point in chain[1:])]
        confirmed_errors.append(abs(recommend_point(points, DEFAULT).round - 6))
        raw_errors.append(abs(select_smallest_within(points, DEFAULT, 0.02).round - 6))
    assert np.mean(confirmed_errors) < 0.8 * np.mean(raw_errors)


@pytest.mark.parametrize(
    ("correct_counts", "image_counts", "expected"),
    [
        ([300, 0], [300, 1], Defect.AT_CHANCE),
        ([299, 1], [300, 1], Defect.AT_CHANCE),
        ([299, 2], [300, 2], Defect.NONE),
        ([2, 2, 1], [3, 3, 3], Defect.AT_CHANCE),
        ([3, 3, 2], [3, 3, 3], Defect.NONE),
        ([8, 8, 7], [15, 15, 15], Defect.AT_CHANCE),
        ([200, 200, 200], [400, 400, 400], Defect.NONE),
        ([50, 50, 0], [50, 50, 50], Defect.MISSES_A_CLASS),
        ([50] * 5 + [0], [50] * 5 + [2], Defect.MISSES_A_CLASS),
        ([8] * 40 + [0] * 3, [10] * 40 + [2] * 3, Defect.NONE),
        ([8] * 42 + [0], [10] * 42 + [30], Defect.MISSES_A_CLASS),
    ],
)
def test_defects_are_found_from_the_validation_counts(correct_counts, image_counts, expected):
    assert find_defect(create_scored_point("a", 1, correct_counts, image_counts)) == expected


def test_a_majority_vote_is_headlined_by_its_balanced_accuracy_and_is_not_recommended():
    points = [create_scored_point("majority", 10, [300, 0], [300, 1])]
    header, row, *legend = format_report(points).splitlines()
    assert header.split()[-3:] == ["test", "95%", "interval"]
    assert row.split()[4:] == ["50.00%", "50.00%", "12.2-87.8%", "at", "chance"]
    assert legend[:3] == [
        "val and test are balanced accuracy on 301 and 301 images.",
        "The smallest test class has 1 image.",
        "No ticket is recommended. By default, `export` writes majority.",
    ]
    assert "99.67% 99.67%" in format_report(points, Objective(metric="accuracy"))


def test_a_ticket_without_defects_is_recommended_although_a_marked_one_dominates_it():
    objective = Objective(metric="accuracy")
    marked = create_scored_point("marked", 10, [300, 300, 0], [300, 300, 10])
    sound = create_scored_point("sound", 20, [290, 290, 9], [300, 300, 10])
    assert compute_front([marked, sound], objective) == [marked]
    _, first, second, *_ = format_report([marked, sound], objective).splitlines()
    assert first.endswith("% misses a class")
    assert second.endswith("% recommended")


def test_without_a_sound_ticket_the_default_is_still_near_the_best():
    points = [
        create_scored_point("chance", 1, [50, 0, 0], [50] * 3),
        create_scored_point("small", 10, [44, 45, 0], [50] * 3),
        create_scored_point("large", 20, [45, 45, 0], [50] * 3),
    ]
    assert recommend_point(points, DEFAULT).ticket == "small"


@pytest.mark.parametrize(
    ("recalls", "image_counts"),
    [([0.8] * 3, [3] * 3), ([0.99, 0.7], [300, 10]), ([0.75] * 43, [2] * 20 + [10] * 23)],
)
def test_the_balanced_interval_covers_the_true_score(recalls, image_counts):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        score = Score(rng.binomial(image_counts, recalls).tolist(), image_counts)
        low, high = score.compute_balanced_interval()
        covered.append(low <= np.mean(recalls) <= high)
    assert np.mean(covered) >= 0.9
