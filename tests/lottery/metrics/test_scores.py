import subprocess
import sys

import numpy as np
import pytest

from lottery.metrics.scores import Score


def test_accuracies_errors_and_interval_follow_their_formulas():
    labels = np.array([0] * 8 + [2] * 2)  # Class 1 has no images, and is omitted.
    score = Score.from_predictions(np.array([0] * 9 + [2]), labels)
    assert (score.accuracy, score.balanced_accuracy) == (0.9, 0.75)
    assert score.accuracy_error == pytest.approx(0.009**0.5)
    assert score.balanced_accuracy_error == pytest.approx(0.125**0.5 / 2)
    assert score.interval == pytest.approx((0.5958, 0.9821), abs=1e-4)


def test_a_perfect_score_on_few_images_has_a_wide_interval():
    assert Score([7, 7], [7, 7]).interval == pytest.approx((0.7847, 1), abs=1e-4)


def test_each_class_has_the_interval_of_its_own_counts():
    intervals = Score([0, 9, 14], [14, 10, 14]).class_intervals
    expected = [(0, 0.2153), (0.5958, 0.9821), (0.7847, 1)]
    assert np.array(intervals) == pytest.approx(np.array(expected), abs=1e-4)
    assert (intervals[0][0], intervals[2][1]) == (0, 1)


def test_the_confusion_matrix_has_a_row_for_each_true_class():
    score = Score.from_predictions(np.array([0, 0, 0, 2]), np.array([0, 0, 2, 2]))
    matrix = Score.build_confusion_matrix(score.confusion, 3)
    assert matrix.tolist() == [[2, 0, 0], [0, 0, 0], [1, 0, 1]]


def test_importing_scores_does_not_import_scipy():
    code = "import sys, lottery.metrics.scores; print('scipy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
