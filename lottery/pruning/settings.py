"""The pruning settings of one chain, which a search samples for each trial."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from lottery.errors import InputError
from lottery.pruning.allocations import ALLOCATIONS, Allocation
from lottery.pruning.criteria import CRITERIA, GRADIENT_PARAMETER, takes_gradient
from lottery.pruning.freezing import FREEZING_POLICIES, FreezingPolicy
from lottery.pruning.ranking import Values
from lottery.pruning.user_methods import (
    call_allocation,
    call_criterion,
    call_freezing_policy,
    validate_method_signature,
)
from lottery.records import Record
from lottery.user_code.code import UserCode
from lottery.user_code.references import is_reference

MAX_ROUNDS = 1000
METHOD_SETTINGS = ("criterion", "allocation", "freeze")
"""The settings that name a function: a built-in one, or the user's as `module:attribute`."""

CHOICES: dict[str, Collection[str]] = {
    "freeze": FREEZING_POLICIES,
    "criterion": CRITERIA,
    "allocation": ALLOCATIONS,
    "finetune": ("kept", "head"),
    "recovery": ("retrain", "reconstruct", "both"),
    "granularity": ("weight", "channel"),
}

PositiveFraction = Annotated[float, Field(gt=0, le=1)]


class Settings(Record):
    """The settings of one chain. The defaults are the best known values for SGD."""

    prune_rate: PositiveFraction = 0.5
    """The fraction of the kept weights that each round prunes."""
    keep_ratio: PositiveFraction = 0.001
    """The fraction of the dense network's prunable weights that the last round keeps."""
    rewind: int | str = "end"
    """The step j of the dense training: a count, a percentage such as "5%", or "end" for none."""
    freeze: str = "zero"
    """The freezing policy, which sets the value of a pruned weight."""
    criterion: str = "magnitude"
    """The criterion that scores the weights."""
    allocation: str = "lamp"
    """The allocation that divides the kept weights among the layers."""
    retrain_lr: Annotated[float, Field(gt=0)] = 0.1
    """The peak learning rate of the rounds."""
    finetune: str = "kept"
    """The weights that a transfer from source data trains."""
    recovery: str = "retrain"
    """How a round recovers from pruning: by training, by reconstruction, or by both in turn."""
    granularity: Annotated[str, Field(exclude_if=lambda value: value == "weight")] = "weight"
    """What a round removes: single weights, or whole channels. A dump omits the default."""
    _user_code: dict[str, UserCode] = PrivateAttr({})
    """By setting. A reference is never imported here, as it may come from a stored run."""

    @model_validator(mode="wrap")
    @classmethod
    def _capture_functions(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        """Accept the user's functions themselves, and store their references."""
        names = METHOD_SETTINGS if isinstance(values, dict) else ()
        codes = {n: UserCode.from_object(values[n]) for n in names if callable(values.get(n))}
        if not codes:
            return validate(values)
        for name, code in codes.items():
            validate_method_signature(name, code)
        settings = validate(values | {name: code.reference for name, code in codes.items()})
        settings._user_code = codes
        return settings

    @field_validator(*CHOICES)
    @classmethod
    def _validate_choice(cls, value: str, info: ValidationInfo) -> str:
        choices = CHOICES[str(info.field_name)]
        is_method = info.field_name in METHOD_SETTINGS
        if value not in choices and not (is_method and is_reference(value)):
            names = ", ".join(choices) + ", or your function as module:attribute" * is_method
            raise ValueError(f"should be one of {names}, not {value!r}.")
        return value

    @field_validator("rewind", mode="plain")
    @classmethod
    def _parse_rewind(cls, value: object) -> int | str:
        if type(value) is int and value >= 0:
            return value
        if value == "end":
            return "end"
        percentage = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", str(value))
        if percentage and float(percentage[1]) <= 100:
            return f"{percentage[1]}%"
        raise ValueError(
            f'should be a step count, a percentage from "0%" to "100%", or "end", not {value!r}.'
        )

    @classmethod
    def best_known(cls, optimizer: str) -> Self:
        return cls(retrain_lr=1e-3) if optimizer == "adamw" else cls()

    @property
    def retrains(self) -> bool:
        return self.recovery != "reconstruct"

    @property
    def reconstructs(self) -> bool:
        return self.recovery != "retrain"

    @property
    def prunes_channels(self) -> bool:
        return self.granularity == "channel"

    @property
    def needs_gradients(self) -> bool:
        code = self._get_user_code("criterion")
        return takes_gradient(code.load() if code else CRITERIA[self.criterion])

    def with_user_code(self, codes: Mapping[str, UserCode]) -> Self:
        """Return a copy that calls the functions of `codes`, whose keys are references."""
        settings, names = self.model_copy(), self.model_dump(include={*METHOD_SETTINGS})
        settings._user_code = {key: codes[name] for key, name in names.items() if name in codes}
        return settings

    def select_methods(self) -> Settings:
        """Return default settings with this criterion, allocation and freezing policy."""
        settings = Settings(**self.model_dump(include={*METHOD_SETTINGS}))
        settings._user_code = self._user_code
        return settings

    def get_code_digests(self) -> dict[str, str]:
        """Return the digest of the user's function for each setting that names one."""
        return {n: code.digest for n in METHOD_SETTINGS if (code := self._get_user_code(n))}

    def get_criterion(self) -> Callable[[Values, Values, Values | None], Values]:
        """Return a function of θi, θn and the gradient, which is None unless `needs_gradients`."""
        code = self._get_user_code("criterion")
        criterion = partial(call_criterion, code) if code else CRITERIA[self.criterion]
        if self.needs_gradients:
            return lambda initial, final, g: criterion(initial, final, **{GRADIENT_PARAMETER: g})
        return lambda initial, final, _: criterion(initial, final)

    def get_allocation(self) -> Allocation:
        code = self._get_user_code("allocation")
        return partial(call_allocation, code) if code else ALLOCATIONS[self.allocation]

    def get_freezing_policy(self) -> FreezingPolicy:
        code = self._get_user_code("freeze")
        return partial(call_freezing_policy, code) if code else FREEZING_POLICIES[self.freeze]

    def _get_user_code(self, setting: str) -> UserCode | None:
        if (name := getattr(self, setting)) in CHOICES[setting]:
            return None
        code = self._user_code.get(setting)
        if code is None or code.reference != name:
            raise InputError(
                f"{setting}: {name} is your own code, which is not imported by its name here. Name "
                f"it in a search's space.{setting}, or pass the function itself to Settings."
            )
        return code

    def get_rewind_step(self, dense_step_count: int) -> int | None:
        """Return the step j, or None if the weights are not rewound."""
        if self.rewind == "end":
            return None
        if isinstance(self.rewind, str):
            return round(dense_step_count * float(self.rewind.removesuffix("%")) / 100)
        if self.rewind > dense_step_count:
            raise InputError(
                f"rewind: step {self.rewind} is past the dense training's last step, "
                f"{dense_step_count}. "
                'Use a lower step, a percentage such as "5%", or more epochs.'
            )
        return self.rewind

    def compute_kept_counts(
        self, prunable_count: int, kept_count: int, layer_count: int
    ) -> list[int]:
        """Return the number of weights that each round keeps, starting from `kept_count`."""
        final_count = round(prunable_count * self.keep_ratio)
        if final_count < layer_count:
            raise InputError(
                f"keep_ratio: {self.keep_ratio:g} keeps {final_count} of {prunable_count:,} "
                f"weights, but each of {layer_count} layers needs one. "
                f"Use {1.05 * layer_count / prunable_count:.2g} or more."
            )
        counts: list[int] = []
        while kept_count > final_count:
            if len(counts) == MAX_ROUNDS:
                raise InputError(
                    f"prune_rate: {self.prune_rate:g} needs more than {MAX_ROUNDS} rounds to reach "
                    f"keep_ratio {self.keep_ratio:g}. Increase either value."
                )
            kept_count = min(
                kept_count - 1, max(round(kept_count * (1 - self.prune_rate)), final_count)
            )
            counts.append(kept_count)
        return counts
