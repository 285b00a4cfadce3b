from dataclasses import dataclass, replace

import numpy as np
import pytest

from lottery import Chain, Recipe, Settings, Task
from lottery.data.dataset import Dataset, Split
from lottery.models import Architecture
from lottery.stages.cache import StageCache
from lottery.stages.keys import DenseKey, ReinitControlKey, RoundKey, TaskKey
from tests.support.samples import open_tiny_network

SPLIT = Split(np.zeros((4, 8, 8, 3), np.uint8), np.arange(4) % 2, list("abcd"))
TASK = Task(Dataset(["a", "b"], dict.fromkeys(("train", "val", "test"), SPLIT)), Recipe(epochs=1))
TASK_KEY = TaskKey.from_task(Architecture("resnet_tiny"), TASK)
ROUND_FIELDS = {
    "task": TASK_KEY,
    "initial_digest": "initial",
    "parent_digest": "parent",
    "rewind_digest": None,
    "kept_count": 100,
    "head_counts": {},
}


def collect_keys(monkeypatch, settings):
    """Run a chain with a transfer and all controls, and return the key of each stage."""
    keys, get_or_train = [], StageCache.get_or_train

    def record_key(cache, key, train):
        keys.append(key)
        return get_or_train(cache, key, train)

    monkeypatch.setattr(StageCache, "get_or_train", record_key)
    # The digest of trained weights depends on the processor.
    monkeypatch.setattr("lottery.stages.cache._hash_content", lambda content: "digest")
    chain = Chain(open_tiny_network(), TASK, TASK)
    list(chain.run(settings, 3, ["scratch", "reinit", "random_mask"]))
    return keys


def test_names_and_seeds_are_those_of_stored_runs(monkeypatch):
    keys = collect_keys(monkeypatch, Settings(keep_ratio=0.5))
    assert {(type(key).__name__, key.name[:12], key.seed) for key in keys} == {
        ("DenseKey", "c3f8ab3c7cd9", 882576556743826108),
        ("RoundKey", "365c6023b21d", 244819467645868865),
        ("TransferKey", "590bce6d61be", 401028066456627507),
        ("ScratchControlKey", "b654580f24bd", 821138927188171227),
        ("ReinitControlKey", "ec1a58d83f7a", 1063313014259166522),
        ("RandomMaskControlKey", "a03eceb79707", 721680861408294610),
    }
    assert ReinitControlKey.derive_weight_seed("digest") == 805574891542574600


class ExtendedRecipe(Recipe):
    freeze: int = 0
    """The name collides with a field of `Settings`, which must not hide it."""


class ExtendedSettings(Settings):
    novelty: int = 0


@dataclass(frozen=True)
class ExtendedArchitecture(Architecture):
    depth: int = 0


@dataclass(frozen=True, kw_only=True)
class ExtendedTaskKey(TaskKey):
    teacher: int = 0


@dataclass(frozen=True, kw_only=True)
class ExtendedRoundKey(RoundKey):
    recovery: int = 0


def create_round_key(**task_fields):
    return RoundKey(**ROUND_FIELDS | {"task": replace(TASK_KEY, **task_fields)})


EXTENSIONS = {
    "recipe": lambda value: create_round_key(recipe=ExtendedRecipe(epochs=1, freeze=value)),
    "architecture": lambda value: create_round_key(
        architecture=ExtendedArchitecture("resnet_tiny", depth=value)
    ),
    "task": lambda value: RoundKey(
        **ROUND_FIELDS | {"task": ExtendedTaskKey(**vars(TASK_KEY), teacher=value)}
    ),
    "settings": lambda value: RoundKey(**ROUND_FIELDS, settings=ExtendedSettings(novelty=value)),
    "stage": lambda value: ExtendedRoundKey(**ROUND_FIELDS, recovery=value),
}


@pytest.mark.parametrize("record", EXTENSIONS)
def test_a_new_field_changes_the_name_unless_at_its_default_and_never_the_seed(record):
    original = create_round_key()
    default, first, second = map(EXTENSIONS[record], (0, 1, 2))
    assert default.name == original.name
    assert len({original.name, first.name, second.name}) == 3
    assert {default.seed, first.seed, second.seed} == {original.seed}


def test_a_new_field_without_a_default_always_enters_the_name():
    @dataclass(frozen=True, kw_only=True)
    class ExtendedDenseKey(DenseKey):
        teacher_digest: str | None

    inputs = {"task": TASK_KEY, "initial_digest": "initial", "chain_seed": 0}
    original, extended = DenseKey(**inputs), ExtendedDenseKey(**inputs, teacher_digest=None)
    assert extended.name != original.name
    assert extended.seed == original.seed


def test_a_chain_passes_a_new_setting_to_every_stage_after_round_0(monkeypatch):
    keys = collect_keys(monkeypatch, ExtendedSettings(keep_ratio=0.5, novelty=1))
    is_renamed = [key.name != replace(key, settings=Settings()).name for key in keys]
    assert is_renamed == [False] * 3 + [True] * 6


def test_a_methods_name_enters_the_seed_only_in_a_format_1_run():
    default, other = Settings(), Settings(criterion="same_sign", allocation="layer", freeze="trend")
    keys = [RoundKey(**ROUND_FIELDS, settings=settings) for settings in (default, other)]
    assert keys[0].seed == keys[1].seed
    assert keys[0].name != keys[1].name
    released = replace(keys[1], task=replace(TASK_KEY, is_format1=True))
    assert (released.name[:12], released.seed) == ("88b121444b86", 615605652327785362)
