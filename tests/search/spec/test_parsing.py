from pathlib import Path

import pytest

from lottery import InputError, open_network
from search.spec.parsing import PRESETS, get_default_run_directory, read_spec
from search.spec.schema import DEFAULT_SPACE, parse_duration
from search.spec.space import Space
from tests.support.samples import open_store


@pytest.fixture(autouse=True)
def _enter_working_directory(tmp_path, monkeypatch):
    (tmp_path / "leaves").mkdir()
    monkeypatch.chdir(tmp_path)


def test_only_target_data_is_required(tmp_path):
    spec, name = read_spec("leaves/"), get_default_run_directory("leaves/").name
    assert (name, spec.target.data) == ("leaves", str(tmp_path / "leaves"))
    assert (spec.model.weights, spec.train.lr, spec.budget.seconds) == ("imagenet", 0.03, 3600)
    assert spec.space["rewind"] == [0, "5%", "end"]


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_are_valid_specs(preset):
    assert read_spec(preset, ["target.data=digits", "source.data=digits"]).budget.trials
    assert get_default_run_directory(preset).parts == ("results", preset)


def test_paths_are_relative_to_the_spec_file_or_to_the_working_directory_in_overrides(tmp_path):
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs/a.toml").write_text('target.data = "../leaves"\nsource.data = "digits"')
    spec = read_spec("specs/a.toml", ["model.weights=2024"])
    name = get_default_run_directory("specs/a.toml").name
    assert (name, spec.target.data, spec.source.data) == ("a", str(tmp_path / "leaves"), "digits")
    assert spec.model.weights == str(tmp_path / "2024")


def test_a_spec_saved_by_windows_reads_the_same(tmp_path):
    text = '[target]\ndata = "leaves"\nsize = [48, 64]\n'
    (tmp_path / "a.toml").write_text(text)
    (tmp_path / "b.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_spec("a.toml") == read_spec("b.toml")
    (tmp_path / "c.toml").write_text(text, encoding="utf-16")
    with pytest.raises(InputError, match=r"c\.toml is not UTF-8"):
        read_spec("c.toml")


def test_set_takes_toml_values_and_bare_words():
    overrides = [
        "space.rewind=5%",
        "train.epochs = 2",
        'space.freeze=["initial"]',
        "target.size=32",
    ]
    spec = read_spec("leaves", [*overrides, "space.keep_ratio.low=0.01"])
    assert (spec.space["rewind"], spec.space["freeze"]) == ("5%", ["initial"])
    assert (spec.train.epochs, spec.target.size) == (2, (32, 32))
    assert spec.space["keep_ratio"] == {"low": 0.01, "high": 0.5, "log": True}
    assert read_spec("leaves").space["keep_ratio"]["low"] == 0.001


def test_set_takes_numbers_and_booleans_as_python_writes_them():
    recipe = read_spec("leaves", ["train.lr=.1", "train.flip=False"]).train
    assert (recipe.lr, recipe.flip) == (0.1, False)


def test_a_budget_on_the_command_line_replaces_the_presets():
    budget = read_spec("demo", budget={"trials": 9}).budget
    assert (budget.trials, budget.seconds, budget.seconds_to_fit) == (9, float("inf"), 3600)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", 'train.epoch: no such key. Did you mean "epochs"'),
        ("trian.lr=1", 'trian: no such key. Did you mean "train"'),
        ("space.prunerate=0.5", 'space.prunerate: no such key. Did you mean "prune_rate"'),
        ("space.keep_ratio.hi=1", 'space.keep_ratio.hi: no such key. Did you mean "high"'),
        ("source.size=32", "source.data: is missing"),
        ("train=3", "train: should be a table"),
        ("train.lr=0", "train.lr: should be greater than 0"),
        ("train.lr=nan", "train.lr: should be a finite number"),
        ("train.lr=0,03", "train.lr: should be a valid number, not '0,03'"),
        ("train.batch=true", "train.batch"),
        ("target.size=[1,2,3]", "target.size: should be a side or"),
        ("target.size=100000", "target.size: .* to 2048"),
        ("space.prune_rate=20", "space.prune_rate: should be less than or equal to 1"),
        ("space.keep_ratio=[0.1, 0]", "space.keep_ratio: should be greater than 0"),
        ("space.keep_ratio.low=0.9", "space.keep_ratio: low, 0.9, is above high"),
        ("space.keep_ratio.step=0.1", "space.keep_ratio: a range has a step"),
        ("space.prune_rate.step=-0.1", "space.prune_rate: step should be positive"),
        ("space.rewind=0.05", 'space.rewind: should be a step count, a percentage from "0%"'),
        ("space.rewind=-1", "space.rewind"),
        ("space.rewind=150%", "space.rewind"),
        ('space.rewind={low="1%",high="5%"}', "space.rewind: a range takes numbers"),
        ("space.freeze=[]", "space.freeze: the list is empty"),
        ("space.freeze=[zero,trend]", "space.freeze: .* need quotes"),
        ("space.criterion=size", "space.criterion: should be one of same_sign, magnitude"),
        ("space.finetune=head", "space.finetune: only a transfer from source data"),
        ("space.recovery=distill", "space.recovery: should be one of retrain, reconstruct, both"),
        ('space.network=""', "space.network"),
        ("space.image_size=[64, 4096]", "space.image_size: .* 2048"),
        ("space.image_size={low=32,high=224}", "space.image_size: takes at most 32 values"),
        ("space.depth_ratio=0", "space.depth_ratio: should be greater than 0"),
        ("space.depth_ratio={low=0.1,high=1.0}", "space.depth_ratio: takes at most 32 values"),
        ("space.train=3", "space.train: should be a table"),
        ("space.train.epoch=[1, 2]", 'space.train.epoch: no such key. Did you mean "epochs"'),
        ("space.train.crop=[0.5, 2]", "space.train.crop: should be less than or equal to 1"),
        ("search.sampler=grid", "space.keep_ratio: a grid needs"),
        ('search.controls=["re-init"]', "search.controls"),
        ('model.name=""', "model.name"),
        ("objective.size=bytes", "objective.size"),
        ("cluster.gpus_per_trial=2", "cluster.gpus_per_trial"),
        ("budget.time=20", "budget.time: should be a time with a unit"),
        ("train.epochs", "KEY=VALUE"),
    ],
)
def test_a_mistyped_key_or_an_impossible_value_is_refused_by_name(override, message):
    with pytest.raises(InputError, match=message):
        read_spec("leaves", [override])


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("20m", 1200), ("1h30m", 5400), ("1.5 Hours", 5400)]
)
def test_durations_accept_common_unit_spellings(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "20", "0s", "-5m", "500ms", "1:30", "1h30"])
def test_an_ambiguous_duration_is_refused(text):
    with pytest.raises(ValueError, match="with a unit"):
        parse_duration(text)


def test_a_transformer_gets_adamw_and_its_rates_unless_others_are_given():
    def resolve_optimizer(*overrides):
        spec = read_spec("digits", overrides).with_network_defaults(
            open_network("test_vit", "none")
        )
        trial = Space(spec.space).get_best_known_params(spec.optimizer)
        return spec.train.optimizer, spec.train.lr, trial["retrain_lr"]

    assert resolve_optimizer() == ("adamw", 3e-4, 1e-3)
    assert resolve_optimizer("train.lr=1e-5", "space.retrain_lr=0.005") == ("adamw", 1e-5, 0.005)
    assert resolve_optimizer("train.optimizer=sgd") == ("sgd", 0.03, 0.1)
    sgd_rates = DEFAULT_SPACE["retrain_lr"]
    assert resolve_optimizer(f"space.retrain_lr={sgd_rates}") == ("adamw", 3e-4, min(sgd_rates))


def test_a_run_directory_is_refused_as_data_and_a_preset_takes_precedence_over_it():
    preset = read_spec("demo")
    for name in ("demo", "old"):
        Path(name).mkdir()
        open_store(Path(name))
    assert read_spec("demo") == preset
    with pytest.raises(InputError, match=r"lottery search old/spec\.toml --out old"):
        read_spec("old")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("search.replicates=1000000000", "search.replicates: .* 1000, not 1000000000"),
        ("cluster.workers=1000000000", "cluster.workers: .* 100000, not 1000000000"),
        ("cluster.gpus_per_trial=1e-9", "cluster.gpus_per_trial: .* 0.001, not 1e-09"),
        (f"budget.trials={10**400}", "budget.trials: .* 1000000000, not 1000"),
        ("budget.time=99999999d", "budget.time: .* 3650 days, not '99999999d'"),
        (f"train.batch={10**400}", r"train.batch: .* \d+, not 1000"),
        ("train.lr=1e300", r"train.lr: .*, not 1e\+300"),
        ("space.retrain_lr=[0.1, 1e300]", r"space.retrain_lr: .* 3.4e\+38, not 1e\+300"),
        ("space.prune_rate.step=inf", r"space.prune_rate.step: .* 3.4e\+38, not inf"),
        ("space.prune_rate.step=1e-9", "space.prune_rate: .* 10,000 values, not 1e-09"),
        (f"space.rewind={{low=0,high={10**400}}}", r"space.rewind.high: .* \d+, not 1000"),
    ],
    ids=lambda text: text[:30],
)
def test_an_extreme_number_is_refused_with_its_value_and_limit(override, message):
    with pytest.raises(InputError, match=message):
        read_spec("leaves", [override])


def test_a_grid_over_a_huge_integer_range_is_refused():
    grid = ["search.sampler=grid", "space.keep_ratio=0.1", "space.rewind={low=0,high=1000000000}"]
    with pytest.raises(InputError, match=r"space\.rewind: .* 10,000 values.* 1000000000"):
        read_spec("leaves", grid)


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (r'"photos\new"', "new"),
        (r'"photos\train"', "train"),
        (r'"photos\\leaves"', "leaves"),
        (r"'photos\leaves'", "leaves"),
    ],
)
def test_a_path_with_backslashes_is_found_or_the_backslash_is_named(tmp_path, value, name):
    Path("a.toml").write_text(f"[target]\ndata = {value}\n")
    with pytest.raises(InputError, match=rf"target\.data: photos\\{name} .* backslash"):
        read_spec("a.toml")
    (tmp_path / "photos" / name).mkdir(parents=True)
    assert read_spec("a.toml").target.data == str(tmp_path / "photos" / name)


def test_an_invalid_escape_is_refused_with_its_line():
    Path("a.toml").write_text('[target]\ndata = "photos\\leaves"\n')
    with pytest.raises(InputError, match=r'backslash .* forward slashes\.\n  data = "photos\\le'):
        read_spec("a.toml")


def test_a_directory_whose_name_has_a_backslash_is_used_as_written(tmp_path):
    Path("a/b").mkdir(parents=True)
    Path("a\\b").mkdir()
    assert read_spec("leaves", ["target.data=a\\b"]).target.data == str(tmp_path / "a\\b")


def test_a_misspelt_target_table_gets_a_suggestion():
    Path("a.toml").write_text('[traget]\ndata = "leaves"\n')
    with pytest.raises(InputError, match='Did you mean "target"'):
        read_spec("a.toml")


@pytest.mark.parametrize(
    ("dimension", "fixed"),
    [
        ("space.network=resnet18", "model.name=resnet34"),
        ("space.network=resnet18", "model.weights=a.safetensors"),
        ("space.image_size=[32, 64]", "target.size=32"),
        ("space.train.lr=[0.1, 0.2]", "train.lr=0.1"),
    ],
)
def test_a_dimension_that_another_key_fixes_is_refused_with_both_keys(dimension, fixed):
    dimension_key, fixed_key = (override.partition("=")[0] for override in (dimension, fixed))
    with pytest.raises(InputError, match=f"{dimension_key}: {fixed_key} already fixes it"):
        read_spec("leaves", [dimension, fixed])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], True),
        (["train.epochs=2", "space.rewind=0"], True),
        (["train.lr=0.001", "space.retrain_lr=[0.0001, 0.002]"], True),
        (["train.lr=0.03"], False),
        (["space.retrain_lr=0.1"], False),
        (["space.retrain_lr=[0.003, 0.03]"], False),
        (["space.retrain_lr={low=0.001, high=0.1}"], False),
        (["space.retrain_lr=0.1", "train.optimizer=sgd"], True),
        (["model.name=resnet18"], False),
        (["model.prune_head=false"], False),
        (["target.size=32"], False),
        (["source.data=digits"], False),
        (["search.sampler=grid", "space.keep_ratio=0.1"], False),
        (["model.name=resnet18", "space.depth_ratio=[0.5, 1]"], True),
        (["target.size=32", "space.train.flip=[true, false]"], True),
    ],
)
def test_a_search_is_over_backbones_unless_the_spec_fixes_one_and_lists_none(overrides, expected):
    assert read_spec("leaves", overrides).searches_backbones is expected
