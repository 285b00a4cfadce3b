import random

import pytest
import torch
from torch import nn

from lottery.models.weights import MaskedTensor
from lottery.training.sparse.convolution import SparseConv2d, from_row_layout, to_row_layout


def create_random_case(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)

    def draw_pair(*values):
        return rng.choice(values), rng.choice(values)

    groups, kernel, dilation = rng.choice([1, 1, 2]), draw_pair(1, 3, 3, 5), draw_pair(1, 1, 2)
    padding = [d * (k - 1) // 2 for d, k in zip(dilation, kernel, strict=True)]
    conv = nn.Conv2d(
        8, 6, kernel, draw_pair(1, 2, 3), padding, dilation, groups, rng.random() < 0.3
    )
    mask = torch.rand(conv.weight.shape) < rng.choice([0.02, 0.3, 1])
    conv.weight.data *= mask
    inputs = torch.randn(rng.choice([1, 3, 33]), 8, *draw_pair(1, 2, 4, 7), requires_grad=True)
    return conv, MaskedTensor.from_tensor(conv.weight.detach(), mask), inputs


def compute_sparse_results(conv, layer, inputs):
    sparse = SparseConv2d(conv, layer, inputs.shape[2:])
    outputs = from_row_layout(sparse(to_row_layout(inputs)))
    return outputs, *torch.autograd.grad(outputs.square().sum(), [inputs, sparse.weight])


def test_outputs_and_gradients_are_those_of_torchs_convolution():
    for seed in range(300):
        conv, layer, inputs = create_random_case(seed)
        outputs = conv(inputs)
        input_gradient, weight_gradient = torch.autograd.grad(
            outputs.square().sum(), [inputs, conv.weight]
        )
        expected = outputs, input_gradient, weight_gradient.flatten()[layer.indices]
        torch.testing.assert_close(
            compute_sparse_results(conv, layer, inputs), expected, atol=1e-3, rtol=1e-4
        )


@pytest.mark.parametrize("seed", range(5))
def test_the_number_of_threads_changes_no_bit(seed):
    thread_count = torch.get_num_threads()
    expected = compute_sparse_results(*create_random_case(seed))
    assert torch.get_num_threads() == thread_count
    torch.set_num_threads(1)
    try:
        torch.testing.assert_close(
            compute_sparse_results(*create_random_case(seed)), expected, atol=0, rtol=0
        )
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(thread_count)
