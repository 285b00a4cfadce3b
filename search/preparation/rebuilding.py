"""Rebuilding a ticket that its run has not kept, from the stage cache or by training its chain."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import NoReturn

import torch

import lottery
from lottery.data import find_data_source
from lottery.errors import InputError
from lottery.user_code import UserCode
from search.analysis.points import Point
from search.errors import SearchFailed
from search.execution.chain_runner import ChainJob, ChainRunner
from search.preparation.context import SearchContext, list_spec_data
from search.preparation.dispatch import prepare_search
from search.run_layout import JOURNAL_FILE
from search.runs.environments import get_environment, read_environments
from search.runs.journal import read_trials
from search.runs.location import fetch_run
from search.runs.resume import IncompatibleRunError
from search.runs.run import Run
from search.runs.status import RunClock
from search.spec.params import SCREENING_KEY, TRAIN_PREFIX, Params, get_backbone, get_settings
from search.spec.schema import Spec
from search.spec.user_code import list_worker_references

_COMPARED_FIELDS = {"ticket", "val_accuracy", "val_balanced_accuracy", "test_accuracy"}


def rebuild_point(
    run: Run,
    point: Point,
    data: str | None,
    user_code: Mapping[str, UserCode],
    print_message: Callable[[str], None],
) -> lottery.Ticket:
    """Run the chain of `point` in this process, and report whether the result is as recorded.

    `data` is used if the run's target data has moved. `user_code` is by reference, and comes from
    the user: a reference that only the run names is never imported.
    """
    print_message(f"Ticket {point.ticket} is not stored. Rebuilding round {point.round}.")
    params = _get_trial_params(run, point)
    try:
        job = _prepare_job(run, _create_spec(run, params, data, user_code))
    except InputError as error:
        cause = f"{error.summary}." if isinstance(error, IncompatibleRunError) else error
        raise InputError(f"Ticket {point.ticket} cannot be rebuilt: {cause}") from error
    # The controls of a chain that does not retrain decide whether its recipe is completed.
    needs_controls = point.control or not get_settings(params).retrains
    controls = job.controls if needs_controls else []
    job = replace(job, seeds=[job.seeds[point.replicate]], controls=controls)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    report_training = cache(partial(print_message, "Computing the stages that the cache lacks."))
    runner = ChainRunner(job, lottery.DiskCache(), device, report_training)
    try:
        for _, result in runner.iter_rounds(params):
            card = result.ticket.card
            if (card.round, card.control) == (point.round, point.control):
                print_message(_describe_result(run, point, Point.from_card(card, 0, 0), device))
                return result.ticket
            if report_training.cache_info().currsize and not card.control:
                print_message(f"Round {card.round} of {point.round} is complete.")
    except lottery.Diverged as error:
        raise SearchFailed(f"Ticket {point.ticket} cannot be rebuilt. {error}") from error
    raise SearchFailed(f"Ticket {point.ticket} cannot be rebuilt: its chain ended too early.")


def _get_trial_params(run: Run, point: Point) -> Params:
    """Return the parameters of the point's trial. Those of a screening get the point's depth."""
    trials = read_trials(run.directory / JOURNAL_FILE)
    if point.trial >= len(trials):  # The journal is truncated.
        return point.params
    return trials[point.trial].params | get_backbone(point.params).params


def _create_spec(
    run: Run, params: Params, data: str | None, user_code: Mapping[str, UserCode]
) -> Spec:
    """Return the run's spec with a space of only `params`, which today's space may exclude."""
    table = run.manifest.spec
    space: dict[str, object] = {
        n: v for n, v in params.items() if not n.startswith((TRAIN_PREFIX, SCREENING_KEY))
    }
    if "train" in table["space"]:  # Under limits, the rounds outside them take its fewest epochs.
        space["train"] = table["space"]["train"]
    table = table | {"space": space}
    if not find_data_source(location := table["target"]["data"]):
        if data is None:
            raise InputError(f"the run's data, {location}, does not exist. Give --data.")
        table["target"] = table["target"] | {"data": data}
    spec = Spec.model_validate(table)
    references = list_worker_references(spec)
    if missing := sorted(references - user_code.keys()):
        raise InputError(
            "its chain runs your own code, which a run never imports. In the directory of that "
            f"code, add {' '.join(f'--import {name}' for name in missing)}. In Python, pass the "
            "objects as `code` to search.rebuild_ticket."
        )
    return spec.with_user_code({name: user_code[name] for name in references})


def _prepare_job(run: Run, spec: Spec) -> ChainJob:
    def refuse_executor() -> NoReturn:
        raise AssertionError("preparing a stored run needs no workers")

    directory = fetch_run(run.location)
    context = SearchContext(
        listings=list_spec_data(spec, directory),
        run_directory=directory,
        get_executor=refuse_executor,
        clock=RunClock(directory, time.monotonic()),
        print_message=lambda message: None,  # They concern the whole search.
        is_rebuilding=True,
    )
    return prepare_search(spec, context).job


def _describe_result(run: Run, recorded: Point, rebuilt: Point, device: str) -> str:
    objective = run.objective
    old, new = (
        (point.model_dump(include=_COMPARED_FIELDS), point.nonzero) for point in (recorded, rebuilt)
    )
    if old == new:
        return "The rebuilt ticket has the recorded ID, accuracies and size."
    message = (
        f"Warning: the rebuilt ticket, {rebuilt.ticket}, is not the recorded one. Its validation "
        f"{objective.metric_name} is {objective.get_score(rebuilt):.2%}, where the run has "
        f"{objective.get_score(recorded):.2%}, and it has {rebuilt.nonzero:,} non-zeros, where the "
        f"run has {recorded.nonzero:,}. The file's card has its own scores."
    )
    environments = [e for e in read_environments(run.directory) if recorded.trial in e.trials]
    if environments and (changes := environments[0].list_differences(get_environment(device))):
        message += f" Since the search, {'; '.join(changes)}."
    return message
