"""The HParams table, in which each point is a row and a separate TensorBoard run."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from search.analysis.points import COST_FIELDS, SCORE_FIELDS, Point
from search.reporting.tensorboard import events
from search.spec.objective import Objective
from search.spec.params import Params

POINTS_DIRECTORY = "points"
RUN_COLUMN = "(run)"
"""TensorBoard sorts the hyperparameters by name, and this one should be the first."""


class HParamsWriter:
    def __init__(
        self, log_directory: Path, objective: Objective, varied_names: Collection[str]
    ) -> None:
        self._directory = log_directory / POINTS_DIRECTORY
        # By default, TensorBoard shows five hyperparameters, varied ones first, and five metrics.
        self._varied_names = {"keep_ratio", *varied_names}
        leading_metrics = [f"val_{objective.metric}", objective.size, f"test_{objective.metric}"]
        self._metric_names = list(dict.fromkeys([*leading_metrics, *COST_FIELDS, *SCORE_FIELDS]))
        self._columns: Params = {}
        """An example value for each declared hyperparameter."""

    def add_point(self, point: Point, run_label: str | None = None) -> None:
        """Write the row of `point`, unless it exists. A table of several runs needs `run_label`."""
        values = point.params | point.model_dump(include={"trial", "round", "replicate"})
        values["rewind"] = str(values["rewind"])  # All values of a column must have one type.
        values |= {
            name: str(value).lower() for name, value in values.items() if type(value) is bool
        }
        values["control"] = point.control or "none"
        row_name = directory_name = point.ticket
        if run_label is not None:
            values[RUN_COLUMN], row_name = run_label, f"{point.ticket} {run_label}"
            directory_name = hashlib.sha256(ascii(row_name).encode()).hexdigest()
        metrics = {
            name: value
            for name in self._metric_names
            if (value := getattr(point, name)) is not None
        }
        if not values.keys() <= self._columns.keys():
            self._columns |= values
            self._write_columns(metrics)
        if not events.has_events(directory := self._directory / directory_name):
            row = [hparams_pb(values, row_name), events.create_scalar_summary(metrics)]
            events.replace_events(directory, [(0, summary) for summary in row])

    def _write_columns(self, metrics: Collection[str]) -> None:
        """Declare the column types without domains, which would hide rows if the space changed."""
        columns = api_pb2.Experiment(metric_infos=[{"name": {"tag": name}} for name in metrics])
        for name, value in self._columns.items():
            data_type = "DATA_TYPE_STRING" if isinstance(value, str) else "DATA_TYPE_FLOAT64"
            columns.hparam_infos.add(name=name, type=data_type, differs=name in self._varied_names)
        summary_metadata = metadata.create_summary_metadata(
            plugin_data_pb2.HParamsPluginData(experiment=columns)
        )
        entry = {
            "tag": metadata.EXPERIMENT_TAG,
            "metadata": summary_metadata,
            "tensor": metadata.NULL_TENSOR,
        }
        events.replace_events(self._directory / "columns", [(0, Summary(value=[entry]))])


def add_default_order(query: dict[str, Any]) -> None:
    """Sort the rows of an HParams `query` by score and then by size, unless it has an order.

    TensorBoard would sort them by name, which is a hash.
    """
    columns = query.get("colParams", [])
    if any("order" in column for column in columns):
        return
    metrics = [column for column in columns if "metric" in column]
    for names, order in ((SCORE_FIELDS, "ORDER_DESC"), (COST_FIELDS, "ORDER_ASC")):
        if column := next((c for c in metrics if c["metric"].get("tag") in names), None):
            column["order"] = order
