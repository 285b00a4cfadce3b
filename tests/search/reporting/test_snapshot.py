from types import SimpleNamespace

import pytest

from lottery.training import TrainingWork
from search.reporting.snapshot import ProgressTracker
from tests.support.samples import create_params, create_point, open_store


def test_remaining_time_is_estimated_from_rounds_and_capped_by_the_time_budget(tmp_path):
    store = open_store(tmp_path, budget={"trials": 3, "time": "10m"})
    tracker = ProgressTracker(store, clock := SimpleNamespace(elapsed_seconds=100))
    trial = store.start_trial(create_params(keep_ratio=1 / 8))
    first = tracker.take_snapshot([0], 2)
    assert (first.seconds_left, first.is_estimate) == (500, False)
    assert first.running_trials == [(trial, 0)]

    # Round 1 completes the second of four stages.
    tracker.record_point(create_point(params=trial.params | {"keep_ratio": 0.5}))
    clock.elapsed_seconds, store.work = 110, TrainingWork(3000, 9)
    second = tracker.take_snapshot([0], 2)
    assert (second.seconds_left, second.is_estimate) == (pytest.approx(50), True)
    assert (second.images_per_second, second.running_trials) == (300, [(trial, 2)])

    clock.elapsed_seconds = 400
    third = tracker.take_snapshot([0], 2)
    assert (third.seconds_left, third.images_per_second) == (200, 0)
