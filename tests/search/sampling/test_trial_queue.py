import pytest

from search.sampling.sampler import ChainSampler
from search.sampling.trial_queue import TrialQueue
from search.spec.params import Backbone
from search.spec.schema import Spec
from tests.support.samples import create_point, open_store


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path)


def open_queue(store, trials=None, screening_macs=None, **spec):
    spec = Spec(target={"data": "digits"}, budget={"trials": trials}, **spec)
    return TrialQueue(spec, store, ChainSampler(spec, 5, screening_macs=screening_macs))


def drain_queue(queue):
    return [trial.number for trial in iter(queue.take_trial, None)]


def test_a_requeued_trial_is_taken_first_and_counts_once(store):
    queue = open_queue(store, 3)
    queue.requeue_trial(queue.take_trial().number)
    assert drain_queue(queue) == [0, 1, 2]
    queue.requeue_trial(1)
    assert (queue.remaining_count, drain_queue(queue)) == (1, [1])


def test_a_resumed_run_takes_unfinished_trials_first(store):
    drain_queue(open_queue(store, 3))
    store.end_trial(1, None)
    assert drain_queue(open_queue(store, 4)) == [0, 2, 3]


def test_a_screening_does_not_count_toward_the_trial_budget(store):
    options = {"screening_macs": {Backbone("a"): 1, Backbone("b"): 2}}
    options["space"] = {"network": ["a", "b"], "recovery": "both"}
    queue = open_queue(store, 2, **options)
    queue.requeue_trial(queue.take_trial().number)
    assert drain_queue(queue) == [0, 1, 2, 3]
    assert [trial.is_screening for trial in store.trials] == [True, True, False, False]
    for number in (0, 2):
        store.end_trial(number, None)
    assert drain_queue(open_queue(store, 3, **options)) == [1, 3, 4]


def test_worker_failures_are_counted_per_round(store):
    queue = open_queue(store, 1)
    for reached in range(10):
        queue.record_round(queue.take_trial().number, reached)
        assert queue.retry_trial(0)
    queue.record_round(0, 0)  # It reports its earlier rounds again.
    assert [queue.retry_trial(0), queue.retry_trial(0)] == [True, False]


def test_an_exhausted_grid_still_retries_a_failed_worker(store):
    space = {"prune_rate": 0.5, "keep_ratio": 0.1, "rewind": 0, "retrain_lr": 0.1}
    queue = open_queue(store, search={"sampler": "grid"}, space=space)
    assert (drain_queue(queue), queue.remaining_count) == ([0, 1], 0)
    queue.retry_trial(0)
    assert drain_queue(queue) == [0]


def test_three_failed_trials_stop_the_queue_until_another_reaches_a_point(store):
    queue = open_queue(store)
    slow = queue.take_trial()
    for _ in range(3):
        store.end_trial(queue.take_trial().number, "diverged")
    assert queue.take_trial() is None
    store.add_point(create_point(trial=slow.number), bytes)
    assert queue.take_trial().number == 4


def test_node_failures_have_a_higher_retry_limit(store):
    queue = open_queue(store, 1)
    queue.take_trial()
    assert [queue.retry_trial(0, with_node=True) for _ in range(10)] == [True] * 9 + [False]


def test_the_failure_limit_counts_only_trials_since_resuming(store, tmp_path):
    queue = open_queue(store)
    store.end_trial(queue.take_trial().number, None)
    store.add_point(create_point(trial=queue.take_trial().number), bytes)
    store = open_store(tmp_path)
    queue = open_queue(store, space={"prune_rate": 0.9})
    for _ in range(3):
        assert store.common_failure is None
        store.end_trial(queue.take_trial().number, "out of memory")
    assert (queue.take_trial(), store.common_failure) == (None, "out of memory")
