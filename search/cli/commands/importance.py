"""`lottery importance`: rank the settings of a run."""

from search.cli.arguments import JsonOption, RunArgument
from search.cli.output import print_json, print_warnings


def show_importance(run: RunArgument, as_json: JsonOption = False) -> None:
    """Show which settings mattered for the validation score, at equal size."""
    from search.reporting.reports.importance import list_importance_warnings, print_importances
    from search.runs.run import Run

    stored_run = Run(run)
    print_warnings(stored_run.problems)
    importances = stored_run.compute_importances()
    if as_json:
        print_warnings(list_importance_warnings(importances))
        print_json({name: entry.importance for name, entry in importances.items()})
    else:
        print_importances(importances, stored_run.objective)
