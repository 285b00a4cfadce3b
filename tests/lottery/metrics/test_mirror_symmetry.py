import numpy as np
import pytest

from lottery.metrics.mirror_symmetry import is_mirror_symmetric
from lottery.metrics.scores import Score

LABELS = np.repeat(np.arange(10), 20)


def detect_symmetry(labels, *predictions):
    return is_mirror_symmetric(*(Score.from_predictions(each, labels) for each in predictions))


def test_a_few_changed_predictions_leave_data_symmetric():
    predicted_mirrored = LABELS.copy()
    predicted_mirrored[::10] = 0
    assert detect_symmetry(LABELS, LABELS, predicted_mirrored)


@pytest.mark.parametrize("class_count", [2, 10])
def test_two_classes_that_are_mirror_images_of_each_other_forbid_mirroring(class_count):
    labels = LABELS[class_count > LABELS]
    assert not detect_symmetry(labels, labels, np.where(labels < 2, 1 - labels, labels))


def test_a_classifier_at_chance_is_no_evidence_of_symmetry():
    predicted = np.zeros_like(LABELS)
    assert not detect_symmetry(LABELS, predicted, predicted)
