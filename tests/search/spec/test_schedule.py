import math
from types import SimpleNamespace

import pytest

from lottery import InputError
from lottery.data.listing import shrink_size
from lottery.training import StepTimings
from search.spec.schedule import SchedulePlanner, should_compile
from search.spec.schema import Spec
from tests.support.samples import create_task


def fit_schedule(
    rate, seconds, native_size=(224, 224), images=10_000, memory=10**9, sparse=(), **spec
):
    """Return the schedule and the timed shapes, at `rate` images of 64×64 per second."""

    def measure_timings(shape, recipe):
        image_seconds = shape[0] * shape[1] / 64**2 / rate
        return (
            StepTimings(image_seconds, image_seconds / 4, 0.5, sparse)
            if math.prod(shape) <= memory
            else None
        )

    listing = SimpleNamespace(
        split_sizes={"train": images, "val": images // 10, "test": images // 10},
        fits_in_memory=lambda size: True,
        get_size_within=lambda side: shrink_size(native_size, side),
    )
    stages = [0.5**number for number in range(11)]
    planner = SchedulePlanner(
        Spec(**{"target": {"data": "x"}} | spec), {"target": listing}, stages, measure_timings
    )
    planner.fix_sizes(lambda: seconds)
    fitted = planner.fit_schedule(lambda: seconds)
    return (fitted.target.size, fitted.train.epochs, fitted.train.batch), list(planner.timings)


@pytest.mark.parametrize(
    ("rate", "seconds", "schedule"),
    [
        (55_000, 3600, ((224, 224), 30, 128)),
        (55_000, 600, ((224, 224), 20, 128)),
        (55_000, 120, ((128, 128), 10, 128)),
        (400, 1200, ((64, 64), 3.5, 64)),
        (130, 1200, ((64, 64), 1.1, 64)),
        (1, 60, ((64, 64), 0.01, 32)),
    ],
)
def test_the_best_schedule_that_lets_trial_0_complete_is_selected(rate, seconds, schedule):
    fitted, timed = fit_schedule(rate, seconds)
    assert fitted == schedule
    assert (*schedule[0], schedule[2]) in timed


def test_a_slow_machine_never_times_a_large_step():
    assert fit_schedule(130, 1200)[1] == [(64, 64, 64)]


def test_a_step_that_does_not_fit_in_memory_is_not_chosen():
    assert fit_schedule(55_000, 3600, memory=160 * 160 * 128)[0] == ((160, 160), 30, 128)
    assert fit_schedule(55_000, 3600, memory=64 * 64 * 32)[0] == ((64, 64), 0.6, 32)
    with pytest.raises(InputError, match=r"memory.*train\.batch"):
        fit_schedule(55_000, 3600, memory=1)


def test_small_images_keep_their_size_and_large_ones_their_aspect_ratio():
    assert fit_schedule(130, 1200, native_size=(28, 28))[0][0] == (28, 28)
    assert fit_schedule(130, 1200, native_size=(168, 224))[0][0] == (48, 64)
    assert fit_schedule(130, 1200, native_size=(168, 224), train={"turns": True})[0][0] == (64, 64)


def test_explicit_values_are_not_fitted():
    assert fit_schedule(130, 1200, train={"batch": 100}, target={"data": "x", "size": 96})[0] == (
        (96, 96),
        0.5,
        100,
    )
    assert fit_schedule(55_000, 120, train={"epochs": 30})[0] == ((64, 64), 30, 128)


def test_nothing_is_timed_if_nothing_is_left_to_fit():
    assert fit_schedule(130, 1200, native_size=(32, 32), train={"epochs": 2}) == (
        ((32, 32), 2, 64),
        [],
    )


def test_faster_sparse_rounds_allow_more_epochs():
    assert fit_schedule(130, 1200, sparse=((0.004, 0.2), (0.25, 0.9)))[0] == ((64, 64), 2, 64)


@pytest.mark.parametrize(
    ("seconds", "trials", "expected"),
    [(3600, math.inf, True), (90, math.inf, False), (math.inf, 5, False), (math.inf, 5000, True)],
)
def test_a_step_is_compiled_only_for_a_long_search(seconds, trials, expected):
    assert should_compile([create_task(epochs=30)], 11 * trials, seconds) == expected
