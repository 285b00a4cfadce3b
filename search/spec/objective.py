"""The two objectives of a search: a validation metric to maximize and a cost to minimize."""

import sys
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import PrivateAttr, field_validator

from lottery.metrics import COSTS, Limits
from lottery.records import Record
from lottery.tickets import Figures


class Objective(Record):
    """The `[objective]` table of a spec, with the spec's limits."""

    metric: Literal["balanced_accuracy", "accuracy"] = "balanced_accuracy"
    size: str = "nonzero"
    """The cost to minimize, as a key of `lottery.metrics.COSTS`."""
    _limits: Limits = PrivateAttr(Limits())

    @classmethod
    def from_spec_table(cls, table: Mapping[str, Any]) -> Self:
        return cls(**table["objective"]).with_limits(Limits(**table.get("limits", {})))

    def with_limits(self, limits: Limits) -> Self:
        objective = self.model_copy()
        objective._limits = limits
        return objective

    @property
    def limits(self) -> Limits:
        return self._limits

    def meets_limits(self, figures: Figures) -> bool:
        return self._limits.compute_max_ratio(vars(figures)) <= 1

    @field_validator("size")
    @classmethod
    def _validate_size(cls, size: str) -> str:
        if size not in COSTS:
            raise ValueError(f"should be one of {', '.join(COSTS)}, not {size!r}.")
        return size

    @property
    def metric_name(self) -> str:
        return self.metric.replace("_", " ")

    @property
    def size_name(self) -> str:
        return COSTS[self.size].label

    def get_score(self, figures: Figures) -> float:
        """Return the metric on the validation split, which alone drives selection."""
        return float(getattr(figures, f"val_{self.metric}"))

    def get_standard_error(self, figures: Figures) -> float:
        """Return the standard error of the metric on the validation split."""
        return float(getattr(figures, f"val_{self.metric}_error"))

    def get_size(self, figures: Figures) -> int:
        """Return the cost to minimize. A network without it, as without a C export, ranks last."""
        return sys.maxsize if (size := getattr(figures, self.size)) is None else int(size)
