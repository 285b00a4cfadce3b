import numpy as np
import pytest

from lottery.metrics.distribution import DistributionTest, fit_distribution_test

MIXING = np.random.default_rng(0).normal(size=(5, 400))


def create_features(count, seed, noise=0.1):
    """Return features near a subspace of five dimensions, of which the first 50 are dead."""
    rng = np.random.default_rng(seed)
    features = 3 + rng.normal(size=(count, 5)) @ MIXING + rng.normal(0, noise, (count, 400))
    return (features * (np.arange(400) >= 50)).astype(np.float32)


def create_images(count):
    return np.random.default_rng(0).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)


def fit_test(val_noise=0.1):
    val = create_features(500, 2, val_noise)
    return fit_distribution_test(["a"], create_features(256, 1), val, create_images(500))


def test_new_images_are_accepted_and_those_off_the_subspace_are_not():
    test, images = fit_test(), create_images(2000)
    assert 0.93 < test.accept_images(create_features(2000, 3), images).mean() < 0.985
    # Each channel of these is within its usual range, so only the covariance reveals them.
    assert test.accept_images(create_features(2000, 3, noise=0.4), images).mean() < 0.02
    assert (min(test.channels), test.parameter_count) == (50, 256 * 26)


def test_validation_data_sets_the_threshold_and_nothing_else():
    test, lenient = fit_test(), fit_test(val_noise=0.4)
    assert test.parameters == lenient.parameters
    assert lenient.accept_images(create_features(99, 3, 0.3), create_images(99)).mean() > 0.95


def test_a_blank_frame_is_rejected_unless_validation_data_has_many():
    features, images = create_features(20, 1), create_images(20)
    blank = np.full_like(images, (200, 30, 90))
    assert not fit_test().accept_images(features, blank).any()
    images[0] = 128
    test = fit_distribution_test(["a"], create_features(256, 2), features, images)
    assert test.accept_images(features, blank).all()
    images = np.concatenate([images, create_images(80)])
    test = fit_distribution_test(["a"], create_features(256, 2), create_features(100, 1), images)
    assert not test.accept_images(features, blank).any()


@pytest.mark.parametrize("count", [2, 3, 9])
def test_a_few_images_give_a_test_that_accepts_them(count):
    val, images = create_features(count, 2), create_images(count)
    test = fit_distribution_test(["a"], create_features(count, 1), val, images)
    assert test.accept_images(val, images).all()


@pytest.mark.parametrize("value", [0, 1, np.nan])
def test_constant_or_invalid_features_give_no_test(value):
    features = np.full((9, 4), value, np.float32)
    assert fit_distribution_test(["a"], features, features, create_images(9)) is None


def test_parameters_of_the_wrong_size_are_refused():
    with pytest.raises(ValueError, match="reshape"):
        DistributionTest(**fit_test().model_dump() | {"channels": [1, 2, 3]})
