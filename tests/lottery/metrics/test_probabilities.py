import numpy as np
import pytest

from lottery.metrics.probabilities import compute_top_probabilities, fit_temperature, rank_errors


@pytest.mark.parametrize("factor", [0.25, 4])
def test_the_temperature_undoes_a_scaling_of_calibrated_logits(factor):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (5000, 6))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert fit_temperature(factor * logits, labels) == pytest.approx(factor, rel=0.06)


def test_a_few_correct_predictions_do_not_give_certainty():
    logits, labels = 9 * np.eye(3)[[0, 1, 2] * 3], np.array([0, 1, 2] * 3)
    probabilities = compute_top_probabilities(logits, fit_temperature(logits, labels))
    assert probabilities == pytest.approx(0.95, abs=0.002)


def test_errors_are_ranked_by_confidence():
    logits = np.array([[1, 0], [9, 0], [0, 5], [3, 0]], np.float32)
    assert rank_errors(logits, np.array([1, 0, 0, 1])).tolist() == [2, 3, 0]
