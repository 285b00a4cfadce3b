import torch
import torch.nn.functional as F

from lottery.training.head_fitting import fit_linear_head


def test_a_head_of_many_classes_is_accurate_after_its_fewer_iterations():
    generator, class_count = torch.Generator().manual_seed(0), 400
    labels = torch.arange(class_count).repeat(4)
    centres = torch.randn(class_count, 32, generator=generator)
    train, test = centres[labels] + torch.randn(2, len(labels), 32, generator=generator) / 2
    weight, bias = fit_linear_head(train, labels, class_count)
    assert (F.linear(test, weight, bias).argmax(1) == labels).float().mean() > 0.95
