import shutil

import pytest
from PIL import Image

import lottery
from lottery.data import separate_datasets
from lottery.data.history import decode_identities, mask_members
from tests.support.samples import collect_tickets, create_image_directory, open_tiny_network
from tests.support.scenes import (
    augment_image,
    create_scene,
    get_splits_by_name,
    save_image,
    save_scenes,
)

RECIPE = lottery.Recipe(epochs=0.01, batch=4)


def train_ticket(target, source=None, network=None):
    tasks = [lottery.Task(data, RECIPE) for data in (target, source) if data]
    (ticket,) = collect_tickets(lottery.Chain(network or open_tiny_network(), *tasks), keep_ratio=1)
    return ticket


def count_trained(split, card):
    return mask_members(split.identities, decode_identities(card.history.trained)).sum()


def write_grouped_manifest(directory, path, group_size):
    files = sorted(directory.glob("*/*.png"))
    rows = [f"{file},{file.parent.name},{i // group_size}" for i, file in enumerate(files)]
    path.write_text("\n".join(["path,label,group", *rows]))
    return lottery.read_data(path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = create_image_directory(tmp_path_factory.mktemp("own"), dict.fromkeys("abc", 60))
    data = lottery.read_data(directory)
    return directory, data, train_ticket(data)


def test_a_ticket_of_the_same_data_changes_no_split(trained):
    _, data, ticket = trained
    assert separate_datasets(data, None, ticket.card)[0].identity == data.identity


@pytest.mark.parametrize("group_size", [1, 10])
def test_no_image_that_trained_the_starting_ticket_is_in_val_or_test(trained, tmp_path, group_size):
    directory, _, ticket = trained
    data = write_grouped_manifest(directory, tmp_path / "list.csv", group_size)
    assert count_trained(data.splits["test"], ticket.card)
    separated, _ = separate_datasets(data, None, ticket.card)
    for name in ("val", "test"):
        assert count_trained(separated.splits[name], ticket.card) == 0
    assert set(separated.splits["val"].labels) == {0, 1, 2}
    assert separate_datasets(separated, None, ticket.card)[0].identity == separated.identity
    if group_size == 1:
        assert len(get_splits_by_name(separated)) == 180


def test_copies_of_trained_images_leave_a_given_test_split(tmp_path):
    old_data = lottery.read_data(save_scenes(tmp_path / "old", range(10)), 12)
    card, name = train_ticket(old_data).card, old_data.splits["train"].names[0]
    save_scenes(tmp_path / "new/train", range(20, 30))
    save_scenes(tmp_path / "new/test", [40, 41])
    shutil.copy(tmp_path / "old" / name, tmp_path / "new/test" / name)
    copy = augment_image(create_scene(int(name[2])), 0)[0]
    save_image(copy, tmp_path / "new/test" / name[0] / "copy.jpg")
    separated, _ = separate_datasets(lottery.read_data(tmp_path / "new", 12), None, card)
    assert sorted(separated.splits["test"].names) == [
        "test/a/40-original.png",
        "test/b/41-original.png",
    ]


def test_the_original_of_a_trained_copy_leaves_a_generated_val_split(tmp_path):
    save_scenes(tmp_path / "new/train", range(20))
    save_scenes(tmp_path / "new/test", [40, 41])
    name = lottery.read_data(tmp_path / "new", 12).splits["val"].names[0].removeprefix("train/")
    for split, seeds in {"train": range(50, 54), "val": [60, 61], "test": [70, 71]}.items():
        save_scenes(tmp_path / "old" / split, seeds)
    with Image.open(tmp_path / "new/train" / name) as original:
        for directory in ("old/train", "new/test"):
            save_image(original, tmp_path / directory / name[0] / "copy.jpg")
    card = train_ticket(lottery.read_data(tmp_path / "old", 12)).card
    data = lottery.read_data(tmp_path / "new", 12)
    assert f"train/{name}" in data.splits["val"].names
    assert f"train/{name}" in separate_datasets(data, None, card)[0].splits["train"].names


def test_data_that_has_all_trained_the_ticket_is_refused(trained, tmp_path):
    directory, data, ticket = trained
    for name in data.splits["train"].names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(directory / name, tmp_path / name)
    with pytest.raises(lottery.InputError, match=r"no image is left for val.*model\.weights"):
        separate_datasets(lottery.read_data(tmp_path), None, ticket.card)


def test_the_source_trains_on_no_held_out_image_of_the_target_nor_on_a_copy(tmp_path):
    target = lottery.read_data(save_scenes(tmp_path / "target", range(20)), 12)
    save_scenes(tmp_path / "source/train", range(0, 20, 2))
    for seed in range(1, 20, 2):
        copy = augment_image(create_scene(seed), seed)[seed % 3]
        save_image(copy, tmp_path / f"source/train/b/{seed}-copy.jpg")
    save_scenes(tmp_path / "source/val", [30, 31])
    save_scenes(tmp_path / "source/test", [32, 33])
    separated, source = separate_datasets(target, lottery.read_data(tmp_path / "source", 16), None)
    assert separated.identity == target.identity
    source_scenes, target_scenes = (
        {name.rpartition("/")[2].partition("-")[0] for name in data.splits["train"].names}
        for data in (source, target)
    )
    assert source_scenes == target_scenes


def test_a_chain_separates_its_data_and_its_tickets_inherit_every_trained_image(trained, tmp_path):
    directory, old_data, start = trained
    start.save(path := tmp_path / "start.safetensors")
    target = write_grouped_manifest(directory, tmp_path / "list.csv", 1)
    source = lottery.read_data(
        create_image_directory(tmp_path / "source", {"x": 9, "y": 9}, first_seed=999)
    )
    card = train_ticket(target, source, lottery.open_network(weights=path)).card
    assert card.data == separate_datasets(target, None, start.card)[0].identity != target.identity
    for data in (old_data, source):
        assert count_trained(data.splits["train"], card) == len(data.splits["train"].names)
    assert count_trained(source.splits["test"], card) == 0
