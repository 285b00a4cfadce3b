"""Timing and device selection, with mocks of the workers and of a GPU."""

from unittest.mock import Mock

import pytest

from lottery.training import StepTimings


def measure_timings(*results_by_attempt):
    from search.execution.ray_executor import RayExecutor

    tuner = Mock(**{"call_on_workers.side_effect": results_by_attempt})
    return RayExecutor(tuner).measure_timings(*[None] * 5)


def create_task_error(cause):
    from ray.exceptions import RayTaskError

    return RayTaskError("call_function", "", cause, ip="127.0.0.1")


def test_the_schedule_follows_the_slowest_worker_that_could_be_timed():
    fast, slow = StepTimings(1, 1, 1), StepTimings(3, 2, 1)
    error = create_task_error(ValueError("no"))
    assert measure_timings([error], [fast, slow, error]) == slow


def test_a_batch_does_not_fit_if_any_worker_runs_out_of_memory():
    import torch

    from search.cluster.worker_failures import classify_failure

    error = create_task_error(torch.OutOfMemoryError())
    assert classify_failure(error).message.startswith("It ran out of GPU memory.")
    assert measure_timings([StepTimings(1, 1, 1), error]) is None


def test_a_timing_that_always_fails_reports_the_first_line_of_its_error():
    from search.errors import SearchFailed

    errors = [create_task_error(ValueError("The cause.\nA hint."))]
    with pytest.raises(SearchFailed, match=r"failed 3 times. ValueError: The cause.$"):
        measure_timings(errors, errors, errors)


@pytest.mark.parametrize(("problem", "expected"), [(None, [0.25]), ("No kernels.", [])])
def test_a_worker_limits_itself_to_its_share_of_a_usable_gpu(problem, expected, monkeypatch):
    from search.cluster.resources import TrialResources
    from search.execution import ray_executor

    node, fractions = {"NodeID": "a", "Resources": {"CPU": 1, "GPU": 1}}, []
    ray = Mock(
        **{
            "nodes.return_value": [node],
            "get_runtime_context.return_value.get_node_id": lambda: "a",
        }
    )
    torch = Mock(**{"cuda.set_per_process_memory_fraction": fractions.append})
    for name, value in {"ray": ray, "torch": torch, "diagnose_gpu": lambda: problem}.items():
        monkeypatch.setattr(ray_executor, name, value)
    monkeypatch.setattr(ray_executor, "gc", Mock())
    factory = ray_executor.ChainRunnerFactory(Mock(), Mock(), TrialResources(0.01, 0.25))
    runner = factory.create_runner(Mock())
    assert fractions == expected
    assert runner.warning == (
        problem and f"A worker cannot use its GPU, so it trains on its CPUs. {problem}"
    )
