import shutil

import numpy as np
import pytest
from PIL import Image

import lottery
from lottery.inference import Classifier
from tests.support.samples import collect_tickets, create_image_directory, open_tiny_network
from tests.support.scenes import augment_image, save_image, save_scenes


def classify_by_tint(images):
    """Classify a and b correctly by their tint, and misclassify c as a."""
    red, green, blue = images.mean((2, 3)).T
    return np.stack([np.maximum(red, blue), green, 0 * red], 1)


def create_classifier(directory, size=None):
    task = lottery.Task(lottery.read_data(directory, size), lottery.Recipe(epochs=0.01, batch=4))
    (ticket,) = collect_tickets(lottery.Chain(open_tiny_network(), task), keep_ratio=1)
    return Classifier(ticket.card, classify_by_tint), task.data


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = create_image_directory(tmp_path_factory.mktemp("own"), {"a": 60, "b": 40, "c": 30})
    return directory, *create_classifier(directory)


def count_scored_images(evaluation):
    return evaluation.confusion.sum()


def test_every_image_of_new_data_is_scored_by_class_and_in_the_confusion_matrix(trained, tmp_path):
    evaluation = lottery.evaluate(
        trained[1], create_image_directory(tmp_path, {"a": 5, "b": 3, "c": 2}, first_seed=999)
    )
    assert evaluation.confusion.tolist() == [[5, 0, 0], [0, 3, 0], [2, 0, 0]]
    assert (evaluation.score.accuracy, evaluation.score.balanced_accuracy) == pytest.approx(
        (0.8, 2 / 3)
    )
    assert [scores["accuracy"] for scores in evaluation.by_class.values()] == [1, 1, 0]
    assert [scores["precision"] for scores in evaluation.by_class.values()] == [5 / 7, 1, None]
    assert (evaluation.selection_note[:19], evaluation.problems) == ("Every image counts.", [])


def test_one_image_of_one_class_keeps_the_tickets_label(trained, tmp_path):
    create_image_directory(tmp_path, {"a": 0, "b": 1}, first_seed=999)
    assert lottery.evaluate(trained[1], tmp_path).confusion.tolist() == [
        [0] * 3,
        [0, 1, 0],
        [0] * 3,
    ]


def test_only_held_out_images_of_the_training_directory_are_scored_even_after_it_changes(
    trained, tmp_path
):
    directory, classifier, data = trained
    evaluation, held_out = lottery.evaluate(classifier, directory), data.splits["test"].names
    assert count_scored_images(evaluation) == len(held_out)
    assert "only its held-out" in evaluation.selection_note

    shutil.copytree(directory / "b", tmp_path / "b")
    (tmp_path / next(name for name in data.splits["train"].names if name[0] == "b")).unlink()
    assert count_scored_images(lottery.evaluate(classifier, tmp_path)) == sum(
        n[0] == "b" for n in held_out
    )


def test_a_given_test_split_is_scored_and_training_images_never_are(tmp_path):
    counts = {f"{split}/{name}": n for split, n in (("train", 30), ("test", 4)) for name in "abc"}
    classifier, data = create_classifier(create_image_directory(tmp_path, counts))
    for directory in (tmp_path, tmp_path / "test"):
        evaluation = lottery.evaluate(classifier, directory)
        assert (count_scored_images(evaluation), evaluation.problems) == (12, [])
    for name in data.splits["val"].names:
        (tmp_path / name).unlink()
    with pytest.raises(lottery.InputError, match="have trained the ticket"):
        lottery.evaluate(classifier, tmp_path / "train")


def test_trained_images_and_their_copies_are_counted_apart_from_new_ones(tmp_path):
    classifier, data = create_classifier(save_scenes(tmp_path / "old", range(30)), 12)
    classifier = Classifier(classifier.card, lambda images: classify_by_tint(images)[:, :2])
    directory = save_scenes(tmp_path / "mixed", range(100, 105))
    for name in data.splits["train"].names[:4]:
        shutil.copy(tmp_path / "old" / name, directory / name)
        copy = augment_image(Image.open(directory / name), 0)[0]
        save_image(copy, (directory / name).with_suffix(".jpg"))
    evaluation = lottery.evaluate(classifier, directory)
    assert (count_scored_images(evaluation), evaluation.trained_count) == (5, 8)
    assert "8 image(s) that trained it" in evaluation.selection_note


def test_a_class_that_the_ticket_lacks_is_counted_apart(trained, tmp_path):
    create_image_directory(tmp_path, {"a": 2, "rust": 3}, first_seed=999)
    evaluation = lottery.evaluate(trained[1], tmp_path)
    assert (count_scored_images(evaluation), evaluation.unknown_counts) == (2, {"rust": 3})
    assert '"rust", whose 3 image(s) are not scored' in evaluation.selection_note
    shutil.rmtree(tmp_path / "a")
    create_image_directory(tmp_path, {"mould": 1})
    with pytest.raises(lottery.InputError, match=r'only classes that the ticket lacks.*"mould"'):
        lottery.evaluate(trained[1], tmp_path)


def test_a_new_class_beside_the_training_data_leaves_the_score_unchanged(trained, tmp_path):
    directory, classifier, _ = trained
    create_image_directory(shutil.copytree(directory, tmp_path / "new"), {"d": 9}, first_seed=999)
    before, after = (lottery.evaluate(classifier, path) for path in (directory, tmp_path / "new"))
    assert (after.confusion.tolist(), after.unknown_counts) == (before.confusion.tolist(), {"d": 9})


def test_errors_name_their_files_with_the_most_confident_first(trained, tmp_path):
    directory = create_image_directory(tmp_path / "d", {"a": 2, "b": 2, "c": 3}, first_seed=999)
    Image.new("RGB", (12, 12), "lime").save(directory / "a/mislabelled.png")
    archive = shutil.make_archive(directory, "zip", directory)
    for root in (directory, archive):
        first, *others = errors = lottery.evaluate(trained[1], root).errors
        assert (first.file, first.label) == (f"{root}/a/mislabelled.png", "a")
        assert [error.predicted_label for error in errors] == ["b", "a", "a", "a"]
        assert first.probability == pytest.approx(np.e / (np.e + 2))
        assert others == sorted(others, key=lambda error: -error.probability)


def test_data_without_trained_images_is_not_searched_for_near_duplicates(
    trained, tmp_path, monkeypatch
):
    monkeypatch.delattr("lottery.data.duplicates.grouping.find_matches")
    create_image_directory(tmp_path, {"a": 2}, first_seed=999)
    shutil.copy(tmp_path / "a/999.png", tmp_path / "a/copy.png")
    assert count_scored_images(lottery.evaluate(trained[1], tmp_path)) == 2


def test_no_training_image_replaces_deleted_test_images(trained, tmp_path):
    directory, classifier, data = trained
    kept = next(name for name in data.splits["test"].names if name[0] == "a")
    shutil.copytree(directory, tmp_path / "part")
    for name in set(data.splits["test"].names) - {kept}:
        (tmp_path / "part" / name).unlink()
    assert count_scored_images(lottery.evaluate(classifier, tmp_path / "part")) == 1


def test_val_is_scored_if_new_data_has_no_test_split(trained, tmp_path):
    create_image_directory(
        tmp_path, {"train/a": 9, "train/b": 9, "val/a": 2, "val/b": 3}, first_seed=999
    )
    assert count_scored_images(lottery.evaluate(trained[1], tmp_path)) == 5
