"""A trial's parameters: one value for each dimension of the space, by its dotted name."""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

from pydantic import Field

from lottery.data import MAX_IMAGE_SIDE
from lottery.pruning import Settings
from lottery.records import Record

Value = bool | int | float | str
Params = dict[str, Value]

TRAIN_PREFIX = "train."
EPOCHS_KEY = f"{TRAIN_PREFIX}epochs"
SCREENING_KEY = "screening"
"""The parameter that marks a trial which only fits heads to a frozen network, at every depth."""


class BackboneFields(Record):
    """The types of the dimensions that select a `Backbone`."""

    network: Annotated[str, Field(min_length=1)] | None = None
    image_size: Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE)] | None = None
    depth_ratio: Annotated[float, Field(gt=0, le=1)] | None = None


class Backbone(NamedTuple):
    """The dense network that a chain starts from. A field is None if the spec fixes it."""

    network: str | None = None
    image_size: int | None = None
    depth_ratio: float | None = None

    @property
    def params(self) -> Params:
        return {name: value for name, value in self._asdict().items() if value is not None}

    @property
    def without_depth(self) -> Backbone:
        """The network and the image size, which one screening covers at every depth."""
        return self._replace(depth_ratio=None)


def get_backbone(params: Mapping[str, Value]) -> Backbone:
    return Backbone._make(params.get(name) for name in Backbone._fields)


def get_settings(params: Mapping[str, Value]) -> Settings:
    names = Settings.model_fields.keys() & params.keys()
    return Settings.model_validate({name: params[name] for name in names})


def get_train_values(params: Mapping[str, Value]) -> Params:
    """Return the keys of `[train]` that `params` set, without their prefix."""
    return {
        name.removeprefix(TRAIN_PREFIX): value
        for name, value in params.items()
        if name.startswith(TRAIN_PREFIX)
    }
