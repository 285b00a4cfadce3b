"""The schema of a spec: one validated record for each of its tables."""

import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from lottery.data import MAX_IMAGE_SIDE, describe_data_sources
from lottery.metrics import Limits
from lottery.pruning import Settings, get_round_controls, validate_controls
from lottery.records import Record
from lottery.training import Recipe
from lottery.user_code import UserCode, is_reference
from search.spec.objective import Objective

if TYPE_CHECKING:
    from lottery.network import Network

DEFAULT_SPACE: dict[str, Any] = Settings().model_dump(exclude={"recovery"}) | {
    "prune_rate": {"low": 0.2, "high": 0.6, "step": 0.1},
    "keep_ratio": {"low": 0.001, "high": 0.5, "log": True},
    "rewind": [0, "5%", "end"],
    "freeze": ["zero", "trend"],
    "retrain_lr": [0.01, 0.03, 0.1, 0.2],
}
"""The dimensions that every search has."""
BACKBONE_DIMENSIONS = frozenset(
    {"network", "image_size", "depth_ratio", "recovery", "granularity", "train"}
)
"""The keys of `[space]` that only a search over backbones has."""
ADAMW_RATES = [1e-4, 3e-4, 1e-3, 2e-3]
"""The default values of `space.retrain_lr` when the optimizer is AdamW."""
MIN_SGD_RATE = 0.01
"""Learning rates from this one on suit SGD, and would destroy pretrained weights under AdamW."""
DEFAULT_SECONDS = 3600
SAMPLERS = ("tpe", "random", "grid")

MAX_REPLICATES = 1000
MAX_WORKERS = 100_000
MAX_TRIALS = 1_000_000_000
MAX_DAYS = 3650
MIN_GPU_FRACTION = 0.001
_MAX_MAGNITUDES = {int: 2**63 - 1, float: 3.4e38}
"""The limits of int64 and float32, which apply to every number that has no tighter one."""

_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION_TERM = (
    r"(\d+(?:\.\d+)?|\.\d+) *(days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s) *"
)


def parse_duration(text: object) -> float:
    """Return the seconds in a duration such as "90s" or "1h30m"."""
    normalized = str(text).strip().lower()
    terms = re.findall(_DURATION_TERM, normalized)
    seconds = sum(float(number) * _UNIT_SECONDS[unit[0]] for number, unit in terms)
    if not (seconds and re.fullmatch(f"({_DURATION_TERM})+", normalized)):
        raise ValueError(f'should be a time with a unit, as "90s", "20m" or "1h30m", not {text!r}.')
    if seconds > MAX_DAYS * _UNIT_SECONDS["d"]:
        raise ValueError(f"should be at most {MAX_DAYS} days, not {text!r}.")
    return seconds


def flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of every entry that is not itself a table."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from flatten_table(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _parse_image_size(size: object) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, list | tuple) else (size, size)
    if len(sides) != 2 or not all(type(s) is int and 1 <= s <= MAX_IMAGE_SIDE for s in sides):
        raise ValueError(
            f"should be a side or [height, width], from 1 to {MAX_IMAGE_SIDE} pixels, not {size!r}."
        )
    return sides


class DataSpec(Record):
    """The `[target]` table of a spec."""

    data: Annotated[str, Field(min_length=1)]
    """The path or name of a data source."""
    size: Annotated[tuple[int, int], BeforeValidator(_parse_image_size)] | None = None
    """The image height and width. If omitted, they are fitted to the time budget."""


class SourceSpec(DataSpec):
    """The `[source]` table of a spec: the data on which tickets are found before a transfer."""

    train: Recipe = Recipe()


class ModelSpec(Record):
    """The `[model]` table of a spec."""

    name: Annotated[str, Field(min_length=1)] | None = None
    """If omitted, `name` and `stem` come from a ticket in `weights`, or give a stock ResNet-18."""
    weights: str = "imagenet"
    stem: Annotated[str, Field(min_length=1)] | None = None
    prune_head: bool = True


class UpdateSpec(Record):
    """The `[update]` table of a spec, which `--from` sets."""

    ticket: Annotated[str, Field(min_length=1)]
    """The ticket to update for new images or classes, or a run that recommends it."""


class SearchSpec(Record):
    """The `[search]` table of a spec."""

    sampler: str = "tpe"
    """One of `SAMPLERS`, or an Optuna sampler as `module:attribute`."""
    pruner: str | None = None
    """An Optuna pruner as `module:attribute`, which replaces the rules that pause a chain."""
    warm_start: bool = True
    """Whether trial 0 uses the best known settings. A grid ignores it."""
    replicates: Annotated[int, Field(ge=1, le=MAX_REPLICATES)] = 1
    """The number of chains in each trial, with consecutive seeds and the same splits."""
    controls: list[str] = Field(default_factory=list)

    @field_validator("sampler", "pruner")
    @classmethod
    def _validate_optuna_name(cls, name: str | None, info: ValidationInfo) -> str | None:
        is_sampler = info.field_name == "sampler"
        if name is None or is_reference(name) or (is_sampler and name in SAMPLERS):
            return name
        expected = (
            f'{", ".join(SAMPLERS)}, or an Optuna sampler such as "optuna.samplers:NSGAIISampler"'
            if is_sampler
            else 'an Optuna pruner such as "optuna.pruners:MedianPruner"'
        )
        raise ValueError(f"should be {expected}, not {name!r}.")

    @field_validator("controls")
    @classmethod
    def _normalize_controls(cls, controls: list[str]) -> list[str]:
        validate_controls(controls)
        return sorted(set(controls))

    @property
    def is_experiment(self) -> bool:
        """Whether the search compares settings, in addition to finding a front."""
        return self.sampler == "grid" or self.replicates > 1 or bool(self.controls)

    def list_round_networks(self, round: int) -> list[str | None]:
        """Return what a chain trains in `round`: None for its own network, then its controls."""
        return [None, *get_round_controls(round, self.controls)]


class ClusterSpec(Record):
    """The `[cluster]` table of a spec."""

    gpus_per_trial: Annotated[float, Field(ge=0, le=1)] | None = None
    """If omitted, each trial gets one GPU, or none if the cluster has none."""
    workers: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    """The number of concurrent trials. If omitted, as many as fit on the live nodes."""

    @field_validator("gpus_per_trial")
    @classmethod
    def _validate_gpu_fraction(cls, fraction: float | None) -> float | None:
        if fraction and fraction < MIN_GPU_FRACTION:
            raise ValueError(f"should be 0, or at least {MIN_GPU_FRACTION}, not {fraction!r}.")
        return fraction


class Budget(Record):
    """The limits of a run, summed over all invocations. The first one reached ends it."""

    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    time: str | None = None

    @field_validator("time", mode="before")
    @classmethod
    def _validate_time(cls, time: object) -> object:
        parse_duration(time)
        return time

    @property
    def seconds(self) -> float:
        """The time limit, which is infinite if only `trials` is set."""
        if self.time:
            return parse_duration(self.time)
        return float("inf") if self.trials else DEFAULT_SECONDS

    @property
    def seconds_to_fit(self) -> float:
        """The finite time that the schedule is fitted to."""
        return self.seconds if self.time else DEFAULT_SECONDS

    def is_spent(self, trials: int, seconds: float) -> bool:
        return seconds >= self.seconds or (self.trials is not None and trials >= self.trials)


class Spec(Record):
    """The complete configuration of a search."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    target: DataSpec
    source: SourceSpec | None = None
    model: ModelSpec = ModelSpec()
    update: UpdateSpec | None = None
    train: Recipe = Recipe()
    """If `epochs` or `batch` is omitted, it is fitted to the time budget."""
    space: dict[str, Any] = Field(default_factory=dict, validate_default=True)
    """The dimensions by setting name. `Space` validates them."""
    objective: Objective = Objective()
    limits: Limits = Limits()
    search: SearchSpec = SearchSpec()
    cluster: ClusterSpec = ClusterSpec()
    budget: Budget = Budget()
    _listed_dimensions: frozenset[str] = PrivateAttr(frozenset())
    _user_code: Mapping[str, UserCode] = PrivateAttr({})

    @model_validator(mode="wrap")
    @classmethod
    def _record_listed_dimensions(cls, table: Any, validate: Callable[[Any], Self]) -> Self:
        spec = validate(table)
        if isinstance(table, dict):
            spec._listed_dimensions = frozenset(table.get("space", ()))
        return spec

    @model_validator(mode="before")
    @classmethod
    def _require_data(cls, table: Any) -> Any:
        """Name the `--set` options that supply missing data, which presets leave to the user.

        A table with an unknown key is left to `Record`, which suggests the intended key.
        """
        if not isinstance(table, dict) or not table.keys() <= cls.model_fields.keys():
            return table
        other_keys = SourceSpec.model_fields.keys() - {"data"}
        tasks = {"source": table.get("source"), "target": table.get("target", {})}
        missing_keys = [
            f"{role}.data"
            for role, task in tasks.items()
            if isinstance(task, dict) and task.keys() <= other_keys
        ]
        if missing_keys:
            options = " ".join(f"--set {key}=DIRECTORY" for key in missing_keys)
            raise ValueError(
                f"{' and '.join(missing_keys)}: {'is' if len(missing_keys) == 1 else 'are'} "
                f"missing from the spec. Add {options}, or give {describe_data_sources()}."
            )
        return table

    @model_validator(mode="after")
    def _validate_magnitudes(self) -> Self:
        for key, entry in flatten_table(self.model_dump()):
            for value in entry if isinstance(entry, list) else [entry]:
                if (limit := _MAX_MAGNITUDES.get(type(value))) and abs(value) > limit:
                    raise ValueError(
                        f"{key}: should be at most {limit}, not {reprlib.repr(value)}."
                    )
        return self

    @model_validator(mode="after")
    def _pass_limits_to_objective(self) -> Self:
        vars(self)["objective"] = self.objective.with_limits(self.limits)
        return self

    @field_validator("space")
    @classmethod
    def _add_default_dimensions(cls, space: dict[str, Any]) -> dict[str, Any]:
        return DEFAULT_SPACE | space

    @property
    def listed_dimensions(self) -> frozenset[str]:
        """The keys of `[space]` that were given, and are not defaults."""
        return self._listed_dimensions

    @property
    def user_code(self) -> Mapping[str, UserCode]:
        """The user's objects by reference. Only `read_spec` imports them."""
        return self._user_code

    def with_user_code(self, user_code: Mapping[str, UserCode]) -> Spec:
        spec = self.model_copy()
        spec._user_code = user_code
        return spec

    @property
    def has_backbone_dimensions(self) -> bool:
        return not BACKBONE_DIMENSIONS.isdisjoint(self.space)

    @property
    def fixes_backbone(self) -> bool:
        """Whether the spec has a key that selects one network, and lists no backbone dimension."""
        is_fixed = self.model.model_fields_set or self.source or self.target.size
        return bool(is_fixed or self.search.sampler == "grid") and not self.has_backbone_dimensions

    @property
    def has_sgd_rate(self) -> bool:
        """Whether the spec gives a learning rate that suits only SGD, and names no optimizer."""
        train = self.train.model_dump(exclude_unset=True)
        rates = self.space["retrain_lr"] if "retrain_lr" in self.listed_dimensions else []
        if not isinstance(rates, list):
            rates = [rates["high"] if isinstance(rates, dict) else rates]
        return "optimizer" not in train and max([train.get("lr", 0), *rates]) >= MIN_SGD_RATE

    @property
    def searches_backbones(self) -> bool:
        """Whether a new run searches networks, image sizes and depths, and not one network."""
        return self.has_backbone_dimensions or not (self.fixes_backbone or self.has_sgd_rate)

    @property
    def tasks(self) -> dict[str, tuple[DataSpec, Recipe]]:
        """The data and the recipe by role: "target", and "source" if the spec has one."""
        source = {"source": (self.source, self.source.train)} if self.source else {}
        return {"target": (self.target, self.train), **source}

    @property
    def optimizer(self) -> str:
        """The optimizer of the pruning rounds."""
        return (self.source.train if self.source else self.train).optimizer

    def with_network_defaults(self, network: Network) -> Spec:
        """Return a copy whose omitted name, stem and optimizer settings come from `network`."""
        architecture = network.architecture
        model = self.model.model_copy(update={"name": architecture.name, "stem": architecture.stem})
        train, source = self.train.with_network_defaults(network.training), self.source
        if source:
            source = source.model_copy(
                update={"train": source.train.with_network_defaults(network.training)}
            )
        spec = self.model_copy(update={"model": model, "train": train, "source": source})
        if spec.optimizer == "adamw" and "retrain_lr" not in self.listed_dimensions:
            return spec.model_copy(update={"space": self.space | {"retrain_lr": ADAMW_RATES}})
        return spec

    def with_schedule(self, role: str, size: tuple[int, int], epochs: float, batch: int) -> Spec:
        """Return a copy with `size`, `epochs` and `batch` wherever the task `role` omits them."""
        data, recipe = self.tasks[role]
        explicit_fields = recipe.model_dump(exclude_unset=True)
        recipe = Recipe.model_validate({"epochs": epochs, "batch": batch} | explicit_fields)
        data = data.model_copy(update={"size": data.size or size})
        if role == "source":
            return self.model_copy(update={"source": data.model_copy(update={"train": recipe})})
        return self.model_copy(update={"target": data, "train": recipe})

    def to_table(self) -> dict[str, Any]:
        """Return the spec as a table that can be written as TOML or JSON."""
        table = self.model_dump(mode="json", exclude_none=True)
        if not self.limits:
            del table["limits"]
        if self.has_backbone_dimensions:  # The defaults then depend on each trial's network.
            table["train"] = self.train.model_dump(mode="json", exclude_unset=True)
            if self.source:
                table["source"]["train"] = self.source.train.model_dump(exclude_unset=True)
        return table
