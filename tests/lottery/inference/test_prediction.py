import pytest
import torch
from PIL import ExifTags, Image

import lottery
from tests.support.samples import read_digits, train_digits_ticket


@pytest.fixture
def classifier(tmp_path_factory):
    path = tmp_path_factory.mktemp("ticket") / "t.safetensors"
    train_digits_ticket().save(path)
    return lottery.open_classifier(path)


def test_exif_orientation_is_applied_before_prediction(classifier, tmp_path):
    upright = Image.fromarray(read_digits().splits["test"].images[0]).resize((30, 50))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(tmp_path / "side.png", exif=exif)
    model = train_digits_ticket().model()
    with torch.no_grad():
        probability, label = model(model.transform(upright)[None])[0].softmax(0).max(0)
    (prediction,) = lottery.predict(classifier, [tmp_path / "side.png"])
    assert prediction.label == model.classes[label]
    assert prediction.probability == pytest.approx(float(probability), abs=1e-5)


def test_an_unreadable_file_is_skipped_in_a_directory_but_an_error_if_named(classifier, tmp_path):
    (tmp_path / "inner").mkdir()
    Image.new("RGB", (9, 9)).save(tmp_path / "inner/good.JPG")
    for name in ("bad.jpg", "._good.jpg", "notes.txt"):
        (tmp_path / name).touch()
    skipped = []
    files = [
        prediction.file for prediction in lottery.predict(classifier, [tmp_path], skipped.append)
    ]
    assert (files, skipped) == ([str(tmp_path / "inner/good.JPG")], [tmp_path / "bad.jpg"])
    for name, message in (("bad.jpg", "cannot be read"), ("none.jpg", "does not exist")):
        with pytest.raises(lottery.InputError, match=message):
            list(lottery.predict(classifier, [tmp_path / name], skipped.append))
