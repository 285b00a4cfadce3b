import random

import pytest

from lottery import InputError
from search.analysis.front import (
    compute_front,
    compute_hypervolume,
)
from search.analysis.selection import select_best_under_limits
from search.spec.objective import Objective
from tests.support.samples import create_point

DEFAULT = Objective()


def test_the_front_equals_a_brute_force_one_with_ties():
    rng = random.Random(0)
    for count in range(60):
        pairs = [(rng.choice([0.1, 0.2, 0.3]), rng.randint(1, 4)) for _ in range(count)]
        expected = [
            str(index)
            for index, (score, size) in enumerate(pairs)
            if not any(
                s >= score and n <= size and ((s, n) != (score, size) or other < index)
                for other, (s, n) in enumerate(pairs)
            )
        ]
        front = compute_front(
            [create_point(index, *pair) for index, pair in enumerate(pairs)], DEFAULT
        )
        assert sorted(p.ticket for p in front) == sorted(expected)
        assert [p.nonzero for p in front] == sorted(p.nonzero for p in front)


def test_the_objective_selects_the_metric_and_the_cost():
    points = [create_point("a", 0.9, 10, macs=99, val_accuracy=0.1), create_point("b", 0.8, 20)]
    assert [p.ticket for p in compute_front(points, DEFAULT)] == ["a"]
    assert [p.ticket for p in compute_front(points, Objective(metric="accuracy", size="macs"))] == [
        "b"
    ]


def test_a_limit_gives_the_best_ticket_under_it():
    points = [create_point("a", 0.7, 10), create_point("b", 0.8, 20), create_point("c", 0.9, 21)]
    assert select_best_under_limits(points, DEFAULT, {"macs": 20}).ticket == "b"
    with pytest.raises(InputError, match="the least is 10"):
        select_best_under_limits(points, DEFAULT, {"nonzero": 9})


def test_hypervolume_is_the_dominated_fraction_of_the_box():
    def compute_volume(*points):
        return compute_hypervolume(points, chance=0.5, smallest=10, largest=1000)

    assert compute_volume() == compute_volume((5, 0.4), (1000, 1.0), (5000, 1.0)) == 0
    assert compute_volume((1, 1.0)) == 1
    assert (
        compute_volume((100, 0.75))
        == compute_volume((100, 0.75), (200, 0.7))
        == pytest.approx(0.25)
    )
    assert compute_volume((100, 1.0), (10, 0.75)) == pytest.approx(0.75)
