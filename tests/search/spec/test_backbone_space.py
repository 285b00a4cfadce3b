from unittest.mock import Mock

import pytest

from lottery import Recipe, open_network
from lottery.data import list_data
from search.spec.backbone_space import add_backbone_defaults, create_recipe
from search.spec.parsing import read_spec
from search.spec.schema import ADAMW_RATES, DEFAULT_SPACE
from search.spec.space import Space
from tests.support.samples import open_pretrained_network

SGD_RATES = DEFAULT_SPACE["retrain_lr"]


def resolve_space(*overrides, network=None):
    spec = read_spec("digits", overrides)
    networks = {"test_resnet": network or open_pretrained_network("test_resnet")}
    return Space(add_backbone_defaults(spec, networks, list_data("digits")).space)


def test_a_default_search_varies_the_backbone_the_recovery_and_the_pruning_settings():
    expected = {"image_size", "depth_ratio", "recovery", "train.epochs"}
    expected |= {"prune_rate", "keep_ratio", "rewind", "freeze"}
    assert set(resolve_space().varied_names) >= expected


@pytest.mark.parametrize(("image_count", "expected"), [(5000, [160, 96, 64]), (5001, [96, 64])])
def test_small_images_are_enlarged_less_if_there_are_many(image_count, expected):
    listing = Mock(native_size=(64, 64), split_sizes={"train": image_count})
    networks = {"test_resnet": open_pretrained_network("test_resnet")}
    assert (
        add_backbone_defaults(read_spec("digits"), networks, listing).space["image_size"]
        == expected
    )


def test_a_fixed_key_gets_no_default_dimension():
    space = resolve_space("target.size=32", "train.epochs=1", "space.recovery=both")
    assert space.dimensions.keys().isdisjoint({"image_size", "train.epochs"})
    assert space.list_values("recovery") == ["both"]


def test_random_weights_are_retrained_at_full_depth():
    space = resolve_space("model.weights=none", network=open_network("test_resnet", "none"))
    assert space.list_values("recovery") == ["retrain"]
    assert "depth_ratio" not in space.dimensions


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["train.optimizer=adamw"], ADAMW_RATES),
        (["train.optimizer=sgd"], SGD_RATES),
        (['space.train.optimizer=["sgd", "adamw"]'], ADAMW_RATES + SGD_RATES),
        (["train.optimizer=adamw", f"space.retrain_lr={SGD_RATES}"], SGD_RATES),
    ],
)
def test_retraining_rates_follow_the_optimizer_unless_they_are_listed(overrides, expected):
    assert resolve_space(*overrides).list_values("retrain_lr") == expected


def test_a_recipe_takes_the_trials_values_and_the_keys_that_the_spec_sets():
    train, params = Recipe(lr=0.123, crop=0.9), {"train.flip": False, "rewind": 0}
    recipe = create_recipe(train, open_pretrained_network("test_resnet"), params)
    assert (recipe.lr, recipe.crop, recipe.flip) == (0.123, 0.9, False)
