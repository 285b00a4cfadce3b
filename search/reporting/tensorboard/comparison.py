"""A log directory that shows several runs in one TensorBoard, and writes to none of them."""

import textwrap
from pathlib import Path

from tensorboard.plugins.text.summary_v2 import text_pb

from search.analysis.points import find_varied_settings
from search.reporting.plots import plot_comparison
from search.reporting.tensorboard import events
from search.reporting.tensorboard.hparams import POINTS_DIRECTORY, RUN_COLUMN, HParamsWriter
from search.runs.comparison import Comparison


class ComparisonWriter:
    """Links each run's curves and plots, and writes one plot, one table and one HParams table."""

    def __init__(self, log_directory: Path) -> None:
        self._log_directory, self._point_count = log_directory, -1

    def write_comparison(self, comparison: Comparison) -> None:
        for label, run in comparison.runs.items():
            # A label may contain "..", which must not lead out of the log directory.
            run_directory = self._log_directory / f"[{label.replace('/', ' ')}]"
            run_directory.mkdir(exist_ok=True)
            for path in (run.directory.absolute() / events.LOG_DIRECTORY).glob("*/"):
                link = run_directory / path.name
                if path.name != POINTS_DIRECTORY and not link.is_symlink():
                    link.symlink_to(path)
        points = [point for run in comparison.runs.values() for point in run.points]
        if len(points) == self._point_count:
            return
        self._point_count = len(points)
        varied_names = [RUN_COLUMN, *find_varied_settings(points)]
        hparams = HParamsWriter(self._log_directory, comparison.objective, varied_names)
        for label, run in comparison.runs.items():
            for point in run.points:
                hparams.add_point(point, label)
        table = textwrap.indent("\n".join(comparison.format_table()), " " * 4)  # Markdown code.
        summaries = [
            events.create_image_summary("at a glance/0 comparison", plot_comparison(comparison)),
            text_pb("at a glance/comparison", table),
        ]
        directory = self._log_directory / "comparison"
        events.replace_events(directory, [(len(points), summary) for summary in summaries])
