import torch
import torch.nn.functional as F

from lottery.models.weights import Weights
from lottery.pruning.head import prune_head
from lottery.training.head_extension import fit_new_rows, select_head_rows
from tests.support.samples import are_tensors_equal

KEYS = "fc.weight", "fc.bias"


def create_head():
    """Class i of three responds to feature i, of 40, and keeps two weights."""
    tensors = {"fc.weight": 4 * torch.eye(3, 40) + 0.01, "fc.bias": torch.tensor([0.1, 0.2, 0.3])}
    return prune_head(Weights({}, tensors), {"fc.weight": 2})


def test_the_same_classes_keep_the_same_head():
    head = create_head()
    selected = select_head_rows(head, KEYS, [0, 1, 2])
    assert are_tensors_equal(selected.packed, head.packed)


def test_a_new_row_finds_its_feature_and_the_known_rows_are_unchanged():
    head, rows = create_head(), [2, None, 0]
    labels = torch.arange(150) % 3
    noise = torch.randn(150, 40, generator=torch.Generator().manual_seed(0)) / 10
    features = torch.eye(40)[torch.tensor([2, 33, 0])[labels]] + noise
    fitted = fit_new_rows(select_head_rows(head, KEYS, rows), "fc", rows, features, labels)
    weight, bias = (fitted.tensors[key] for key in KEYS)
    assert torch.equal(weight[[0, 2]], head.tensors["fc.weight"][[2, 0]])
    assert torch.equal(bias[[0, 2]], head.tensors["fc.bias"][[2, 0]])
    assert fitted.masks["fc.weight"].sum(1).tolist() == [2, 2, 2]
    assert weight[1].argmax() == 33
    assert torch.equal(F.linear(features, weight, bias).argmax(1), labels)
