import numpy as np
import pytest
import torch

from lottery import InputError, data_from

IMAGES = np.random.default_rng(0).integers(256, size=(132, 8, 6, 3), dtype=np.uint8)
LABELS = np.arange(132) % 11


def test_tensors_and_arrays_in_either_layout_give_the_same_data():
    tensors = torch.tensor(IMAGES).permute(0, 3, 1, 2)
    forms = [IMAGES, list(IMAGES), tensors, tensors / 255, tensors.long(), IMAGES / 255]
    assert len({data_from((images, torch.tensor(LABELS))).fingerprint for images in forms}) == 1


def test_an_integer_label_is_its_logit_index_whatever_the_names():
    names = list("zyxwvutsrqp")
    data = data_from((IMAGES, LABELS), classes=names)
    assert data.classes == names
    assert sum(len(split.labels) for split in data.splits.values()) == 132
    for split in data.splits.values():
        rows = [int(name[6:-1]) for name in split.names]
        assert np.array_equal(split.labels, LABELS[rows])
        assert np.array_equal(split.images, IMAGES[rows])


def test_given_splits_names_and_grey_images_are_taken_as_they_are():
    grey, labels = IMAGES[:, None, :, :, 0], ["rust", "mould"] * 66
    data = data_from((grey[:100], labels[:100]), test=(grey[100:], labels[100:]), size=4)
    assert (data.classes, data.size) == (["mould", "rust"], (4, 4))
    assert len(data.splits["test"].labels) == 32


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES / 100 - 1, LABELS, "leave normalising to the network"),
        (IMAGES * 1.0, LABELS, "values from 0 to 255"),
        (IMAGES * np.nan, LABELS, "values from nan"),
        (IMAGES.reshape(132, -1), LABELS, "the shape"),
        (IMAGES, LABELS[1:], "for each of the 132 images"),
        (IMAGES, np.eye(11)[LABELS], "for each of the 132 images"),
        (IMAGES, LABELS + 1, "count from 0"),
        (IMAGES, LABELS * 0, "only one class"),
    ],
)
def test_other_input_is_refused_with_its_cause(images, labels, message):
    with pytest.raises(InputError, match=message):
        data_from((images, labels))


def test_near_duplicates_stay_in_one_split_and_errors_use_the_names():
    coarse = torch.rand(60, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    images = torch.nn.functional.interpolate(coarse, size=32, mode="bilinear")
    labels = list(np.arange(120) % 2)
    data = data_from((torch.cat([images, images.flip(3)]), labels))
    for split in data.splits.values():
        rows = {int(name[6:-1]) for name in split.names}
        assert rows == {(row + 60) % 120 for row in rows}
    with pytest.raises(InputError, match='the class "emu"'):
        data_from((images, [0] * 59 + [1]), classes=["ostrich", "emu"])
