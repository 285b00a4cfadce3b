"""The records of a run: points, and the trials that reached them."""

import math
from collections.abc import Hashable, Iterable
from functools import cached_property

from pydantic import BaseModel, ConfigDict

from lottery.metrics import COSTS
from lottery.pruning import Settings
from lottery.tickets import Card, Figures
from search.spec.params import SCREENING_KEY, Params, get_backbone

COST_FIELDS = tuple(COSTS)
SCORE_FIELDS = (
    "val_accuracy",
    "val_balanced_accuracy",
    "test_accuracy",
    "test_balanced_accuracy",
    "source_accuracy",
)

_DEFAULT_PARAMS: Params = Settings().model_dump(exclude={"recovery"})


class Point(Figures):
    """One measured network, with its position in the search."""

    ticket: str
    trial: int
    round: int
    replicate: int
    control: str | None = None
    params: Params
    """The trial's settings, with the fraction of the weights actually kept as `keep_ratio`."""
    network: str | None = None
    """This and `image_size` are None in a format-1 journal, where the run's spec has them."""
    image_size: int | None = None
    """The longer side of the input image."""
    is_screening: bool = False
    """Whether it is a frozen pretrained network with a fitted head."""

    @classmethod
    def from_card(cls, card: Card, trial: int, replicate: int) -> Point:
        position = {"trial": trial, "round": card.round, "replicate": replicate}
        card_fields = card.model_dump(include={"ticket", "control", "params", "network"})
        card_fields["is_screening"] = card_fields["params"].pop(SCREENING_KEY, False)
        card_fields["image_size"] = max(card.size)
        return cls.model_validate(card.figures.model_dump() | position | card_fields)

    @property
    def is_dense(self) -> bool:
        return self.round == 0 and not self.control

    @property
    def is_baseline(self) -> bool:
        """Whether it is round 0 of a search of one network. Other searches have many of those."""
        return self.is_dense and "recovery" not in self.params

    @property
    def has_fewer_channels(self) -> bool:
        return self.round > 0 and self.params.get("granularity") == "channel"

    @property
    def is_legacy(self) -> bool:
        """Whether an earlier release recorded it, which kept tickets only while on the front."""
        return self.val_images is None

    @property
    def costs(self) -> tuple[float, ...]:
        return tuple(map(self.get_cost, COST_FIELDS))

    def get_cost(self, name: str) -> float:
        """Return the cost `name`, which is infinite if the network does not have it."""
        return math.inf if (value := getattr(self, name)) is None else value

    @property
    def keep_ratio(self) -> float:
        return float(self.params["keep_ratio"])

    @property
    def chain_params(self) -> Params:
        return get_chain_params(self.params)


class TicketDetails(BaseModel):
    """The per-layer and per-class data that the plots of a ticket show."""

    layers: dict[str, tuple[int, int]]
    """The non-zero and the total weight count of each layer, in execution order."""
    confusion: list[tuple[int, int, int]]
    """The test split's confusion matrix, as (true class, predicted class, image count)."""
    val_errors: list[tuple[int, int, float]] | None = None
    """The most confident validation errors, as (image index, predicted class, probability)."""
    previous_counts: dict[str, int | None] | None = None
    """In an update, each class's test images that the old ticket got right; None if it is new."""


class TrialRecord(BaseModel):
    """The settings and the state of one trial: a chain and its replicates."""

    model_config = ConfigDict(frozen=True)

    number: int
    params: Params
    ended: bool = False
    paused: bool = False
    """Whether the sampler ended the trial before it reached its `keep_ratio`."""
    error: str | None = None

    @cached_property
    def key(self) -> Hashable:
        return self.get_key(self.params)

    @property
    def is_screening(self) -> bool:
        """Whether it only fits heads. Such a trial does not count toward `budget.trials`."""
        return SCREENING_KEY in self.params

    @staticmethod
    def get_key(params: Params) -> Hashable:
        """Return a value that is equal for trials that do the same work."""
        if SCREENING_KEY in params:
            return get_backbone(params).without_depth
        return frozenset(params.items())


def get_chain_params(params: Params) -> Params:
    """Return the settings that all rounds of a chain share: every one but `keep_ratio`.

    A setting that was added after `params` were stored has its default value.
    """
    chain_params = _DEFAULT_PARAMS | params
    del chain_params["keep_ratio"]
    return chain_params


def find_varied_settings(points: Iterable[Point]) -> list[str]:
    """Return the names of the chain settings that differ between the pruned `points`."""
    values: dict[str, set[object]] = {}
    for point in points:
        if point.round:
            for name, value in point.chain_params.items():
                values.setdefault(name, set()).add(value)
    return [name for name, distinct_values in values.items() if len(distinct_values) > 1]
