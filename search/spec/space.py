"""The search space: the values that each setting of a chain may take."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, Self

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from pydantic import ValidationError, model_validator

from lottery.errors import InputError
from lottery.pruning import Settings
from lottery.records import Record, format_validation_error
from lottery.training import Recipe
from search.formatting import format_assignments
from search.spec.params import TRAIN_PREFIX, Backbone, BackboneFields, Params
from search.spec.schema import Spec

MAX_RANGE_STEPS = 10_000
MAX_BACKBONE_VALUES = 32


@dataclass(frozen=True)
class Choice:
    """A categorical dimension."""

    values: Sequence[Any]

    @property
    def extremes(self) -> Sequence[Any]:
        """The values to validate so that the whole dimension is valid: here, all of them."""
        return self.values

    @property
    def distribution(self) -> BaseDistribution:
        return CategoricalDistribution(self.values)

    def contains_value(self, value: Any) -> bool:
        return value in self.values


class Range(Record):
    """A numeric dimension, which holds integers if `low` is an integer."""

    low: Any
    high: Any
    step: Any = None
    log: bool = False

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        types = (int,) if type(self.low) is int else (int, float)
        for number in (self.low, self.high, 1 if self.step is None else self.step):
            if type(number) not in types:
                raise ValueError(
                    f"a range takes numbers, and integers if low is one, not {number!r}. "
                    "Use a list."
                )
        if self.low > self.high:
            raise ValueError(f"low, {self.low}, is above high, {self.high}.")
        if self.step is not None and not self.step >= (self.high - self.low) / MAX_RANGE_STEPS:
            raise ValueError(
                f"step should be positive and give at most {MAX_RANGE_STEPS:,} values, "
                f"not {self.step!r}."
            )
        if self.step == 0 or (self.log and (self.step or self.low <= 0)):
            raise ValueError("a range has a step above 0, or log and a low above 0, or neither.")
        return self

    @cached_property
    def values(self) -> Sequence[Any] | None:
        """Every value in the range, or None if it is continuous."""
        if self.low == self.high:
            return [self.low]
        if type(self.low) is int:
            return range(self.low, self.high + 1, self.step or 1)
        if self.step is None:
            return None
        # Decimal arithmetic avoids values such as 0.30000000000000004.
        low, high, step = (Decimal(str(number)) for number in (self.low, self.high, self.step))
        return [float(low + index * step) for index in range(int((high - low) / step) + 1)]

    @property
    def extremes(self) -> Sequence[Any]:
        """The lowest and the highest value."""
        values = self.values or (self.low, self.high)
        return [values[0], values[-1]]

    @property
    def distribution(self) -> BaseDistribution:
        low, high = self.extremes
        if type(low) is int:
            return IntDistribution(low, high, self.log, self.step or 1)
        if self.step and (Decimal(str(high)) - Decimal(str(low))) % Decimal(str(self.step)):
            # Optuna would drop a `high` that rounding has moved off its grid. Samples from this
            # continuous range are rounded by `Space.get_nearest_settings`.
            return FloatDistribution(low - self.step / 2, high + self.step / 2)
        return FloatDistribution(low, high, self.log, self.step)

    def contains_value(self, value: Any) -> bool:
        if isinstance(value, str):
            return False
        return value in self.values if self.values else bool(self.low <= value <= self.high)


type Dimension = Choice | Range


class Space:
    """The dimensions of the spec's `[space]` table. Those of `[space.train]` have dotted names."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        train = table.get("train", {})
        if not isinstance(train, dict):
            raise InputError(f"space.train: should be a table of [train] keys, not {train!r}.")
        entries = {name: entry for name, entry in table.items() if name != "train"}
        entries |= {f"{TRAIN_PREFIX}{name}": entry for name, entry in train.items()}
        self.dimensions = {name: _parse_dimension(name, entry) for name, entry in entries.items()}
        self.varied_names = [
            name for name, dimension in self.dimensions.items() if len(set(dimension.extremes)) > 1
        ]

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        return {name: dimension.distribution for name, dimension in self.dimensions.items()}

    @property
    def varied_distributions(self) -> dict[str, BaseDistribution]:
        return {name: self.dimensions[name].distribution for name in self.varied_names}

    def validate_for_spec(self, spec: Spec) -> None:
        """Raise `InputError` if a dimension conflicts with another table of `spec`."""
        if not spec.source and list(self.dimensions["finetune"].extremes) != ["kept"]:
            raise InputError(
                "space.finetune: only a transfer from source data uses it. "
                'Add [source], or use "kept".'
            )
        self._validate_backbone_dimensions(spec)
        if spec.search.sampler != "grid":
            return
        for name, dimension in self.dimensions.items():
            if dimension.values is None:
                raise InputError(f"space.{name}: a grid needs a value, a list or a step.")
            if dimension.values[MAX_RANGE_STEPS + 1 :]:
                raise InputError(
                    f"space.{name}: a grid takes at most {MAX_RANGE_STEPS:,} values, not all from "
                    f"{dimension.values[0]} to {dimension.values[-1]}. Give a step."
                )

    def _validate_backbone_dimensions(self, spec: Spec) -> None:
        is_file = spec.model.weights not in ("imagenet", "none")
        fixed = {
            "network": "model.name" if spec.model.name else "model.weights" if is_file else None,
            "image_size": spec.target.size and "target.size",
            **{f"{TRAIN_PREFIX}{key}": f"train.{key}" for key in spec.train.model_fields_set},
        }
        for name in self.dimensions:
            if key := fixed.get(name):
                raise InputError(f"space.{name}: {key} already fixes it. Remove one of the two.")
        for name in self.dimensions.keys() & Backbone._fields:
            values = self.dimensions[name].values
            if values is None or values[MAX_BACKBONE_VALUES:]:
                raise InputError(
                    f"space.{name}: takes at most {MAX_BACKBONE_VALUES} values, as each is "
                    "screened. Give a list, or a range with a larger step."
                )

    def iter_grid(self) -> Iterator[Params]:
        """Yield every combination of values, or nothing if a dimension is continuous."""
        axes = (dimension.values or () for dimension in self.dimensions.values())
        for values in itertools.product(*axes):
            yield dict(zip(self.dimensions, values, strict=True))

    def contains_params(self, params: Mapping[str, Any]) -> bool:
        return all(
            name in self.dimensions and self.dimensions[name].contains_value(value)
            for name, value in params.items()
        )

    def list_values(self, name: str) -> list[Any]:
        """Return the values of a discrete dimension, or only None if the space lacks it."""
        return list(self.dimensions[name].values or ()) if name in self.dimensions else [None]

    def describe_params(self, params: Mapping[str, Any]) -> str:
        """Format the varied settings as name=value. Older runs may lack some of them."""
        names = (name for name in self.varied_names if name in params)
        return format_assignments({name: params[name] for name in names})

    def get_best_known_params(self, optimizer: str) -> Params:
        """Return the parameters nearest to the default settings, with the lowest `keep_ratio`.

        A backbone or training dimension takes its first value.
        """
        if dimension := self.dimensions.get("train.optimizer"):
            optimizer = dimension.extremes[0]
        settings = Settings.best_known(optimizer).model_dump()
        return self.get_nearest_params(settings | {"keep_ratio": 0, "recovery": "both"})

    def get_nearest_params(self, params: Mapping[str, Any]) -> Params:
        """Return the parameters in the space that are nearest to `params`.

        A dimension that `params` omits takes its first value.
        """
        return {
            name: _get_nearest_value(dimension, params.get(name, dimension.extremes[0]))
            for name, dimension in self.dimensions.items()
        }

    def get_longest_chain(self) -> Settings:
        """Return the settings that need the most rounds."""
        names = "prune_rate", "keep_ratio"
        return Settings(**{name: min(self.dimensions[name].extremes) for name in names})


def _parse_dimension(name: str, entry: Any) -> Dimension:
    """Parse a single value, a list of values, or a table with `low` and `high`."""
    if not isinstance(entry, dict):
        entries = entry if isinstance(entry, list) else [entry]
        if not entries:
            raise InputError(f"space.{name}: the list is empty. Give at least one value.")
        return Choice(list(dict.fromkeys(_validate_value(name, value) for value in entries)))
    bounds = {key: _validate_value(name, entry[key]) for key in ("low", "high") if key in entry}
    try:
        return Range(**entry | bounds)
    except ValidationError as error:
        raise InputError(format_validation_error(error, "space", name)) from error


class _DimensionFields(Settings, BackboneFields):
    """The types of all dimensions outside `[space.train]`."""


def _validate_value(name: str, value: Any) -> Any:
    """Return `value` as the record that declares the field `name` normalizes it."""
    *tables, field = name.split(".", 1) if name.startswith(TRAIN_PREFIX) else [name]
    try:
        return getattr((Recipe if tables else _DimensionFields)(**{field: value}), field)
    except ValidationError as error:
        raise InputError(format_validation_error(error, "space", *tables)) from error


def _get_nearest_value(dimension: Dimension, target: Any) -> Any:
    if dimension.contains_value(target):
        return target
    values = dimension.values or dimension.extremes
    if isinstance(target, str) or isinstance(values[0], str):
        return values[-1]
    return min(values, key=lambda value: abs(value - target))
