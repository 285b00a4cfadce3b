"""The training hyperparameters, and the learning rate schedule that they define."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from lottery.records import Record

Fraction = Annotated[float, Field(ge=0, lt=1)]

_ADAMW_DEFAULTS = {"lr": 3e-4, "weight_decay": 0.05}
"""The defaults that replace those of `Recipe` when the optimizer is AdamW."""
_STEP_DECAY_FACTORS = (1, 0.5, 0.1, 0.01)
"""The paper's learning rates, as fractions of the peak."""


class Recipe(Record):
    """The training hyperparameters that all stages of a task share."""

    epochs: Annotated[float, Field(gt=0, le=10_000)] = 30.0
    """The number of epochs in each stage. It may be fractional."""
    batch: Annotated[int, Field(ge=2)] = 128
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: Annotated[float, Field(gt=0)] = 0.03
    """The peak learning rate of the dense training and of transfers."""
    warmup: Fraction = 0.1
    """The fraction of the steps over which the learning rate rises."""
    decay: Literal["cosine", "steps"] = "cosine"
    """The schedule of the learning rate after the warm-up."""
    momentum: Fraction = 0.9
    weight_decay: Annotated[float, Field(ge=0)] = 5e-4
    label_smoothing: Fraction = 0.1
    clip: Annotated[float, Field(ge=0)] = 1.0
    """The maximum gradient norm, or 0 for no clipping."""
    freeze_norm: bool = False
    """Normalize by the stored batch norm statistics, and do not update them."""
    balance: bool = True
    """Draw every class equally often, however many images it has."""
    flip: bool = True
    """Mirror half of the images, left to right."""
    turns: bool = False
    """Rotate images by random multiples of 90°. They must be square."""
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0.0625
    """The maximum random shift, as a fraction of the image side."""
    crop: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The smallest random crop, as a fraction of the image area. It is resized to the image."""

    @model_validator(mode="wrap")
    @classmethod
    def _apply_optimizer_defaults(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        if not (isinstance(values, dict) and values.get("optimizer") == "adamw"):
            return validate(values)
        recipe = validate(_ADAMW_DEFAULTS | values)
        recipe.model_fields_set.intersection_update(values)  # They remain defaults.
        return recipe

    def with_network_defaults(self, training: dict[str, Any]) -> Recipe:
        """Fill the unset fields from `training`, unless the optimizer was set explicitly."""
        values = self.model_dump(exclude_unset=True)
        return self if "optimizer" in values else Recipe.model_validate(training | values)

    def get_batch_size(self, image_count: int) -> int:
        return min(self.batch, image_count)

    def get_step_count(self, image_count: int) -> int:
        return max(1, round(self.epochs * image_count / self.get_batch_size(image_count)))

    def get_lr_factor(self, step: int, step_count: int) -> float:
        """Return the fraction of the peak learning rate at `step`, counted from 0."""
        warmup_steps = int(self.warmup * step_count)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        if self.decay == "steps":
            return _STEP_DECAY_FACTORS[
                len(_STEP_DECAY_FACTORS) * (step - warmup_steps) // (step_count - warmup_steps)
            ]
        return (1 + math.cos(math.pi * (step - warmup_steps) / (step_count - warmup_steps))) / 2
