"""The output of `lottery status`."""

import math
from dataclasses import dataclass
from typing import Any

from search.formatting import escape_unprintable, format_duration, pluralize
from search.reporting.reports.front import print_front
from search.runs.location import has_manifest, list_top_level, parse_run_location
from search.runs.run import Run
from search.runs.state import read_current_status
from search.runs.status import RunStatus
from search.spec.schema import Budget

_STATE_SUFFIXES = {
    "dead": ". The search's process has vanished; its command resumes the run",
    "interrupted": ". The search's command resumes the run",
}


@dataclass(frozen=True)
class RunReport:
    status: RunStatus
    run: Run | None
    """None while a new search is preparing its data."""

    @property
    def budget(self) -> Budget | None:
        return Budget(**self.run.manifest.spec["budget"]) if self.run else None


def read_run_report(run: str) -> RunReport:
    status = read_current_status(location := parse_run_location(run))
    is_preparing = status.state == "running" and not has_manifest(list_top_level(location))
    return RunReport(status, None if is_preparing else Run(location))


def get_status_fields(report: RunReport) -> dict[str, Any]:
    run, budget = report.run, report.budget
    return report.status.model_dump() | {
        "budget_trials": budget and budget.trials,
        "budget_seconds": budget.seconds if budget and budget.seconds < math.inf else None,
        "points": len(run.points) if run else 0,
        "front": run.rows() if run else [],
    }


def print_status(report: RunReport) -> None:
    status, run, budget = report.status, report.run, report.budget
    print(f"State: {status.state}{_STATE_SUFFIXES.get(status.state, '')}")
    if status.error:
        print("Error:", "\n".join(map(escape_unprintable, status.error.splitlines())))
    if not (run and budget):
        print("The search is preparing its data.")
        return
    time_limit = f" of {format_duration(budget.seconds)}" if budget.seconds < math.inf else ""
    trial_limit = f" of {budget.trials:,}" if budget.trials else ""
    print(f"Time: {format_duration(status.seconds)}{time_limit}")
    print(f"Trials: {status.trials:,}{trial_limit} ended, {pluralize(len(run.points), 'point')}")
    if status.state == "running":
        print(f"Workers: {status.busy_workers:,} of {status.workers:,} busy")
    print()
    print_front(run)
