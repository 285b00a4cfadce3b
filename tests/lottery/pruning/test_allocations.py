import random

import numpy as np
import pytest

from lottery.pruning.allocations import ALLOCATIONS, LayerScores, compute_lamp_scores


def allocate_counts(name, total, *scores, shapes=None):
    shapes = shapes or [(len(s),) for s in scores]
    layers = [LayerScores(shape, np.float32(s)) for shape, s in zip(shapes, scores, strict=True)]
    return ALLOCATIONS[name](layers, total, np.random.default_rng(0))


def test_layer_keeps_an_equal_fraction_of_each_layer():
    assert allocate_counts("layer", 32, [9] * 10, [1] * 30) == [8, 24]


def test_layer_rounds_by_largest_remainder():
    # 1.4, 2.8 and 2.8 of 7.
    assert allocate_counts("layer", 7, [1] * 2, [1] * 4, [1] * 4) == [1, 3, 3]


def test_global_uses_one_threshold():
    assert allocate_counts("global", 4, [10, 20, 30, 1], [2, 3, 15]) == [3, 1]


def test_erk_density_follows_the_sum_over_the_product_of_the_shape():
    # The shapes sum to 8 and 20, so 14 weights are 4 and 10.
    assert allocate_counts("erk", 14, [1] * 16, [1] * 100, shapes=[(4, 4), (10, 10)]) == [4, 10]


def test_erk_caps_density_at_one_and_redistributes_the_excess():
    # 84 would be 24 and 60, but the first layer has only 16.
    assert allocate_counts("erk", 84, [1] * 16, [1] * 100, shapes=[(4, 4), (10, 10)]) == [16, 68]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([1, 3, 2], [9 / 9, 4 / 13, 1 / 14]),
        ([-1, 2, 0], [9 / 9, 1 / 10, 0]),  # Shifted to 0, 3 and 1.
        ([0, 0], [0, 0]),
    ],
)
def test_lamp_divides_each_square_by_the_cumulative_sum(scores, expected):
    assert compute_lamp_scores(np.float32(scores)).tolist() == pytest.approx(expected)


def test_lamp_ignores_a_layers_scale():
    # 1, 4/13, 1/14 against 1, 1/2, 1/3: the four highest are 1, 1, 1/2 and 1/3.
    assert allocate_counts("lamp", 4, [100, 200, 300], [1, 1, 1]) == [1, 3]
    assert allocate_counts("global", 4, [100, 200, 300], [1, 1, 1]) == [3, 1]


@pytest.mark.parametrize("name", ALLOCATIONS)
def test_a_layer_that_would_lose_every_weight_keeps_one(name):
    assert allocate_counts(name, 2, [0, 0], list(range(1, 1000))) == [1, 1]


@pytest.mark.parametrize("name", ALLOCATIONS)
def test_counts_are_exact_and_within_bounds_for_any_layers(name):
    rng = random.Random(0)
    for _ in range(300):
        sizes = [rng.choice([1, 2, 3, 10, 50, 400]) for _ in range(rng.randint(1, 6))]
        scores = [[rng.randint(-2, 2) for _ in range(size)] for size in sizes]
        shapes = [(size, rng.randint(1, 50)) for size in sizes]
        total = rng.randint(len(sizes), sum(sizes))
        counts = allocate_counts(name, total, *scores, shapes=shapes)
        assert sum(counts) == total
        assert all(1 <= count <= size for count, size in zip(counts, sizes, strict=True))
