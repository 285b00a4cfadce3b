"""The recipe's effect on the timed step and on the image size."""

from unittest.mock import Mock

from lottery import read_data
from lottery.data import list_data
from lottery.data.listing import MAX_MEMORY_FRACTION
from lottery.stages import measure_step_timings, timing
from lottery.training import Recipe, StepTimings
from search.spec.schedule import SchedulePlanner
from search.spec.schema import Spec
from tests.support.commands import invoke_lottery
from tests.support.local_executor import LocalExecutor
from tests.support.samples import create_image_directory, open_tiny_network


def test_a_search_times_the_recipe_that_it_trains_with(tmp_path, monkeypatch):
    measure_timings = Mock(wraps=LocalExecutor().measure_timings)
    monkeypatch.setattr(LocalExecutor, "measure_timings", measure_timings)
    overrides = ["train.optimizer=adamw", "train.crop=0.5", "space.keep_ratio=0.9"]
    overrides += ["model.name=resnet_tiny", "model.weights=none"]
    create_image_directory(tmp_path / "data", {"a": 12, "b": 12})
    options = [f"--set={override}" for override in overrides]
    invoke_lottery("search", "data", "--trials=1", *options, cwd=tmp_path)
    recipes = [call.args[2] for call in measure_timings.call_args_list]
    assert {(recipe.optimizer, recipe.crop) for recipe in recipes} == {("adamw", 0.5)}


def test_the_timing_trains_with_the_given_recipe(monkeypatch):
    monkeypatch.setattr(timing, "Trainer", create_trainer := Mock(wraps=timing.Trainer))
    recipe = Recipe(optimizer="adamw", crop=0.5)
    measure_step_timings(open_tiny_network().architecture, (8, 8), 4, seconds=0.01, recipe=recipe)
    timed_recipe = create_trainer.call_args.args[1].recipe
    assert (timed_recipe.optimizer, timed_recipe.crop) == ("adamw", 0.5)


def test_a_learning_rate_that_diverges_does_not_fail_the_timing():
    recipe = Recipe(lr=1e30, warmup=0, clip=0)
    architecture = open_tiny_network().architecture
    assert measure_step_timings(architecture, (8, 8), 4, seconds=0.05, recipe=recipe).train > 0


def test_square_images_for_turns_fit_where_only_the_oblong_size_would(tmp_path, monkeypatch):
    create_image_directory(tmp_path, {"a": 12, "b": 12}, size=(128, 64))
    listing = list_data(tmp_path)
    memory_bytes = 24 * 3 * 100**2 / MAX_MEMORY_FRACTION
    monkeypatch.setattr("lottery.data.listing._get_total_memory", lambda: memory_bytes)
    assert max(listing.get_size_within(224)) == 128
    spec = Spec(target={"data": "x"}, train={"turns": True})
    timings = StepTimings(1e-6, 1e-6, 0, ())
    planner = SchedulePlanner(spec, {"target": listing}, [1], lambda shape, recipe: timings)
    size = planner.fix_sizes(lambda: 3600)["target"]
    assert read_data(listing, size).size == (96, 96)
