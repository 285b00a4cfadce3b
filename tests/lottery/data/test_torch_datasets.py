import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from lottery import InputError, data_from, read_data
from lottery.data import list_objects
from tests.support.samples import create_image_directory


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return create_image_directory(tmp_path_factory.mktemp("images"), dict.fromkeys("abc", 12))


def test_every_form_of_the_same_images_gives_the_directorys_splits(root):
    tensors = ImageFolder(root, transforms.ToTensor())
    images, labels = next(iter(DataLoader(tensors, batch_size=len(tensors))))
    forms = [
        ImageFolder(root),
        tensors,
        ImageFolder(root, transforms.PILToTensor()),
        ImageFolder(root, np.asarray),
        ImageFolder(root, transforms.Resize(12)),
        Subset(ImageFolder(root), torch.randperm(36)),
        ConcatDataset([Subset(tensors, range(20)), Subset(tensors, range(20, 36))]),
    ]
    identities = {data_from(dataset).identity for dataset in forms}
    identities.add(data_from(TensorDataset(images, labels), classes=list("abc")).identity)
    assert identities == {read_data(root).identity}


def test_an_image_folder_without_a_transform_is_not_decoded(root):
    (entry, *_) = list_objects(Subset(ImageFolder(root), range(12, 36))).entries
    assert (entry.name, entry.label, entry.source) == ("b/12.png", "b", root / "b/12.png")


def test_a_transform_is_applied_and_a_large_image_is_scaled_down(root):
    assert data_from(ImageFolder(root, transforms.CenterCrop(8))).size == (8, 8)
    samples = [(Image.new("L", (1792, 896), index), index % 2) for index in range(6)]
    assert list_objects(samples).entries[0].source.shape == (448, 896, 3)


def test_each_splits_labels_are_named_by_its_own_classes(root, tmp_path):
    create_image_directory(tmp_path, {"c": 3}, first_seed=100)
    assert data_from(ImageFolder(root), test=ImageFolder(tmp_path)).splits["test"].labels[0] == 2


def test_transformed_labels_do_not_get_the_original_names(root):
    dataset = ImageFolder(root, target_transform=lambda label: int(label == 0))
    assert data_from(dataset).classes == ["0", "1"]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (transforms.Normalize(0.5, 0.2), "remove Normalize"),
        (transforms.RandomCrop(6), "Remove random transforms"),
        (torch.flatten, "the shape"),
        (str, "not a str"),
    ],
)
def test_an_unsuitable_transform_is_refused_with_the_remedy(root, transform, message):
    with pytest.raises(InputError, match=message):
        data_from(ImageFolder(root, transforms.Compose([transforms.ToTensor(), transform])))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DataLoader([]), "DataLoader's `dataset`"),
        (torch.rand(9, 3, 4, 4), r"should be a pair \(image, label\)"),
        (TensorDataset(torch.rand(9, 3, 4, 4), torch.rand(9)), "one integer or a name"),
        ((TensorDataset(torch.rand(2)),) * 2, r"data_from\(train, val, test\)"),
        ([], "no images"),
        (None, "no images"),
        (5, "not int"),
    ],
)
def test_another_object_is_refused_with_its_cause(data, message):
    with pytest.raises(InputError, match=message):
        list_objects(data)
