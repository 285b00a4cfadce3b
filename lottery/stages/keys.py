"""Typed records of each stage's inputs, from which its name and its seed are derived.

The name identifies the stage in the cache and names its ticket. It covers every input.
The seed covers a fixed subset, so that a new setting changes no random draw. It does not depend on
the criterion, the allocation or the freezing policy, so that methods are compared on equal draws.

To add an input, add a plain field to a key, `Recipe`, `Settings` or `Architecture`. It enters the
name wherever it differs from its default, and never the seed. Do not extend the lists of fields in
this module or add a `_create_seed_field`: either would change every stored ticket's name or seed.
"""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, ClassVar, Self

from lottery.models.architecture import Architecture
from lottery.pruning.settings import METHOD_SETTINGS, Settings
from lottery.training.recipe import Recipe
from lottery.training.trainer import Task

Inputs = dict[str, object]

_ARCHITECTURE_SEED_FIELDS = ("name", "stem", "mean", "std")
_RECIPE_SEED_FIELDS = {
    *("epochs", "batch", "optimizer", "lr", "warmup", "decay", "momentum", "weight_decay"),
    *("label_smoothing", "clip", "balance", "flip", "turns", "shift"),
}
_ASSIGNED_SETTINGS = {
    *("criterion", "allocation", "freeze", "retrain_lr", "finetune"),
    *("prune_rate", "keep_ratio", "rewind"),
}
"""The first row is in the `seed_settings` of the stages that read it. The second row acts only
through `kept_count` and `rewind_digest`, so that chains which differ in it can share stages."""
_DEFAULT_METHODS = Settings().model_dump(include={*METHOD_SETTINGS})


def hash_inputs(inputs: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()


def derive_seed(inputs: Mapping[str, object]) -> int:
    return int(hash_inputs(inputs)[:15], 16)


def _create_seed_field(json_name: str) -> Any:
    """Declare a field that enters the seed as well as the name, under the key `json_name`."""
    return field(metadata={"json_name": json_name})


def _get_seed_fields(record: Any) -> Inputs:
    return {f.metadata["json_name"]: getattr(record, f.name) for f in fields(record) if f.metadata}


def _get_non_default_fields(record: Any, exclude: Collection[str]) -> Inputs:
    """Return the fields of the dataclass `record` that are neither seed fields nor at default."""
    return {
        f.name: getattr(record, f.name)
        for f in fields(record)
        if not f.metadata
        and f.name not in exclude
        and getattr(record, f.name)
        != (f.default if f.default_factory is MISSING else f.default_factory())
    }


@dataclass(frozen=True, kw_only=True)
class TaskKey:
    """The inputs that all stages of a task share. Validation and test data are not among them."""

    architecture: Architecture
    module_signature: tuple[str, str] | None
    """Identifies `architecture.module`, unless `architecture.code` does."""
    recipe: Recipe
    train_fingerprint: str = _create_seed_field("train")
    """Covers the image size too, and thereby `architecture.size`."""
    class_count: int = _create_seed_field("classes")
    is_format1: bool = False
    """The seeds of a format-1 run depend on the names of its methods."""

    @classmethod
    def from_task(cls, architecture: Architecture, task: Task) -> Self:
        return cls(
            architecture=architecture,
            module_signature=architecture.compute_module_signature(task.data.size),
            recipe=task.recipe,
            train_fingerprint=task.data.splits["train"].fingerprint,
            class_count=len(task.data.classes),
            is_format1=task.data.format == 1,
        )

    def get_seed_inputs(self) -> Inputs:
        return (
            _get_seed_fields(self)
            | {name: getattr(self.architecture, name) for name in _ARCHITECTURE_SEED_FIELDS}
            | ({"module": self.module_signature} if self.module_signature else {})
            | self.recipe.model_dump(include=_RECIPE_SEED_FIELDS)
        )

    def get_name_inputs(self) -> dict[str, Inputs]:
        """Return the inputs that enter only the name, grouped by the record that declares them."""
        return {
            "task": _get_non_default_fields(
                self, {"architecture", "module_signature", "recipe", "is_format1"}
            ),
            "architecture": _get_non_default_fields(
                self.architecture, {*_ARCHITECTURE_SEED_FIELDS, "size", "module", "code"}
            )
            | ({"code": code.digest} if (code := self.architecture.code) else {}),
            "recipe": self.recipe.model_dump(exclude=_RECIPE_SEED_FIELDS, exclude_defaults=True),
        }


@dataclass(frozen=True, kw_only=True)
class StageKey:
    """The inputs of one stage. An earlier stage is represented by the digest of its content."""

    control: ClassVar[str | None] = None
    seed_settings: ClassVar[set[str]] = set()
    """The fields of `settings` that enter the seed."""

    task: TaskKey
    settings: Settings = field(default_factory=Settings)
    """Round 0 leaves this at its default, so that all chains share its stages."""

    @property
    def seed(self) -> int:
        return derive_seed(self._get_seed_inputs())

    @property
    def name(self) -> str:
        groups = self.task.get_name_inputs() | {
            "settings": self.settings.model_dump(exclude=_ASSIGNED_SETTINGS, exclude_defaults=True),
            "stage": _get_non_default_fields(self, {"task", "settings"}),
            "method": self._get_method_inputs(),
            "code": dict(self.settings.get_code_digests()),
        }
        name_inputs = {
            f"{group}.{name}": value
            for group, inputs in groups.items()
            for name, value in inputs.items()
        }
        return hash_inputs(self._get_seed_inputs() | name_inputs)

    def _get_method_inputs(self) -> Inputs:
        """Return the methods that are not the default: two with equal weights get two tickets."""
        methods = self.settings.model_dump(include={*METHOD_SETTINGS}, exclude_defaults=True)
        return {} if self.task.is_format1 else methods

    def _get_seed_inputs(self) -> Inputs:
        settings = self.settings.model_dump(include=self.seed_settings)
        if not self.task.is_format1:
            settings = {name: _DEFAULT_METHODS.get(name, value) for name, value in settings.items()}
        return (
            self.task.get_seed_inputs()
            | settings
            | ({"control": self.control} if self.control else {})
            | _get_seed_fields(self)
        )


@dataclass(frozen=True, kw_only=True)
class HeadFitKey(StageKey):
    """The inputs of fitting a head to the features of a frozen network."""

    body_fingerprint: str = _create_seed_field("body")


@dataclass(frozen=True, kw_only=True)
class HeadRefitKey(StageKey):
    """The inputs of fitting the head of a trained or reconstructed stage again."""

    parent_digest: str = _create_seed_field("refit")


@dataclass(frozen=True, kw_only=True)
class HeadExtensionKey(StageKey):
    """The inputs of converting the head of a ticket that is updated to the task's classes."""

    ticket_fingerprint: str = _create_seed_field("ticket")
    rows: Sequence[int | None]
    """Each class's row in the ticket's head, or None."""


@dataclass(frozen=True, kw_only=True)
class FineTuneKey(StageKey):
    """The inputs of one round of an update."""

    seed_settings: ClassVar[set[str]] = {"retrain_lr"}

    parent_digest: str = _create_seed_field("update")
    chain_seed: int = _create_seed_field("seed")
    epochs: float


@dataclass(frozen=True, kw_only=True)
class DenseKey(StageKey):
    """The inputs of the dense training, from θi to θn."""

    initial_digest: str = _create_seed_field("initial")
    chain_seed: int = _create_seed_field("seed")


@dataclass(frozen=True, kw_only=True)
class RetrainKey(StageKey):
    """The inputs that a round and its controls have in common."""

    parent_digest: str = _create_seed_field("of")
    """The stage that a round prunes, or the round that a control is compared with."""
    rewind_digest: str | None = _create_seed_field("early")
    """The weights θj, or None where nothing is rewound."""
    kept_count: int = _create_seed_field("kept")
    head_counts: Mapping[str, int] = _create_seed_field("head")
    epochs: float | None = None
    """The length of the stage, if it is not that of the task's recipe."""
    channels_digest: str | None = None
    """The channels of the parent that are kept, if any are removed."""


@dataclass(frozen=True, kw_only=True)
class RoundKey(RetrainKey):
    """The inputs of one round of pruning and retraining."""

    seed_settings: ClassVar[set[str]] = {"criterion", "allocation", "freeze", "retrain_lr"}

    initial_digest: str = _create_seed_field("initial")


@dataclass(frozen=True, kw_only=True)
class ReconstructionKey(RoundKey):
    """The inputs of one round's pruning and reconstruction, which reads no recipe."""

    seed_settings: ClassVar[set[str]] = {"criterion", "allocation", "freeze"}

    chain_seed: int = _create_seed_field("seed")

    @classmethod
    def from_round(cls, key: RoundKey, chain_seed: int) -> Self:
        """Omit the inputs of training, so that rounds which differ only in those share a stage."""
        inputs: dict[str, Any] = vars(key) | {
            "task": replace(key.task, recipe=Recipe()),
            "settings": key.settings.model_copy(update={"recovery": "reconstruct"}),
            "rewind_digest": None,
            "epochs": None,
        }
        return cls(**inputs, chain_seed=chain_seed)


@dataclass(frozen=True, kw_only=True)
class RoundPlanKey(StageKey):
    """The inputs of choosing a round's channels, or the count at which it meets the limits."""

    parent_digest: str = _create_seed_field("plan")
    initial_digest: str
    granularity: str
    kept_count: int
    head_counts: Mapping[str, int]
    limits: Mapping[str, int]
    target_digest: str
    """The task on which the limits apply."""


@dataclass(frozen=True, kw_only=True)
class TransferKey(StageKey):
    """The inputs of the training on the target of a network that was pruned on the source."""

    seed_settings: ClassVar[set[str]] = {"finetune"}

    parent_digest: str = _create_seed_field("of")
    rewind_digest: str | None = _create_seed_field("early")


@dataclass(frozen=True, kw_only=True)
class ScratchControlKey(StageKey):
    """The inputs of the control that trains the dense network from random weights."""

    control = "scratch"

    chain_seed: int = _create_seed_field("seed")


@dataclass(frozen=True, kw_only=True)
class ReinitControlKey(RetrainKey):
    """The inputs of the control that trains a round's mask from random weights."""

    control = "reinit"
    seed_settings: ClassVar[set[str]] = {"retrain_lr"}

    @classmethod
    def derive_weight_seed(cls, parent_digest: str) -> int:
        """Return the seed of the random weights, which the key itself depends on."""
        return derive_seed({"control": cls.control, "of": parent_digest})


@dataclass(frozen=True, kw_only=True)
class RandomMaskControlKey(RetrainKey):
    """The inputs of the control that trains a random mask with a round's count in each layer."""

    control = "random_mask"
    seed_settings: ClassVar[set[str]] = {"freeze", "retrain_lr"}

    initial_digest: str = _create_seed_field("initial")
    dense_digest: str = _create_seed_field("dense")
