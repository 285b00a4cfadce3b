import pytest
import torch
from torch import nn

import lottery
from lottery.layer_graph.conversion import convert_graph
from lottery.layer_graph.dead_channels import eliminate_dead_channels
from lottery.layer_graph.layers import Sum
from lottery.models.tracing import trace_model
from tests.support.compilers import (
    assert_same_logits,
    build_program,
    generate_c_source,
    run_program,
)
from tests.support.samples import sparsify_model

SIZE = (6, 6)


def create_model(*layers):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


def summarize_sum_layers(model):
    live_channels = eliminate_dead_channels(
        convert_graph(trace_model(model, torch.zeros(1, 3, *SIZE)))
    )
    return [
        (sorted(channels), sum(len(terms.weight) for terms in layer.terms))
        for layer, channels in live_channels.items()
        if isinstance(layer, Sum)
    ]


@torch.no_grad()
def test_zero_weights_dead_channels_and_batch_norm_generate_no_terms(tmp_path):
    first, second = nn.Conv2d(3, 5, 1), nn.Conv2d(5, 2, 3, padding=1)
    first.weight.zero_()[:2] = 1
    first.bias.copy_(torch.tensor([0, 0, -1, 1, 1]))
    # Channel 1 is read by nothing, 2 is always zero, and 3 and 4 are constants.
    second.weight.zero_()[:, [0, 2, 3], 1, 1] = 1
    second.weight[0, 4, 0, 0] = 1  # This weight also reads the padding, so 4 is needed.
    model = create_model(first, nn.BatchNorm2d(5), nn.ReLU(), second, nn.BatchNorm2d(2))
    assert summarize_sum_layers(model) == [([0, 4], 3), ([0, 1], 3)]
    assert_same_logits(model, SIZE, tmp_path)


def test_a_network_that_ignores_its_input_compiles_and_returns_its_logits(tmp_path):
    model = create_model(nn.Conv2d(3, 2, 3), nn.ReLU(), nn.Conv2d(2, 2, 3, padding=1))
    model[0].weight.data.zero_()
    image = torch.rand(1, 3, *SIZE)
    program = build_program(tmp_path, ["gcc", "-O2"], files=generate_c_source(model, SIZE).files)
    actual = torch.frombuffer(
        bytearray(run_program(program, image.numpy().tobytes())), dtype=torch.float32
    )
    torch.testing.assert_close(actual, model(image)[0])


def test_buffers_are_reused_so_that_depth_costs_no_scratch_memory():
    def get_scratch_bytes(depth):
        blocks = (nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.ReLU()) for _ in range(depth))
        return generate_c_source(create_model(*blocks), SIZE).scratch_bytes

    assert get_scratch_bytes(12) == get_scratch_bytes(2)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.GroupNorm(1, 3), 'lacks the operation "group_norm", which 0 uses'),
        (nn.GELU(), '"gelu"'),
        (nn.Hardtanh(), '"hardtanh" in this form'),
        (nn.AvgPool2d(3, padding=1), '"avg_pool2d" in this form'),
        (nn.ReflectionPad2d(1), '"pad" in this form'),
        (nn.Linear(6, 6), '"linear" in this form'),
    ],
)
def test_an_unsupported_operation_is_rejected_by_name(layer, message):
    with pytest.raises(lottery.InputError, match=message):
        generate_c_source(create_model(layer), SIZE)


def test_class_names_stay_text_and_two_exports_link_into_one_program(tmp_path):
    names = ['"); exit(1); /* */ \\', "健康 1\n2 ??/", "=$width %s model_x"]
    main = """
#include <stdio.h>
#include "leaf-v1.2.h"
#include "2024.h"
int main(void) {
    for (int i = 0; i < LEAF_V1_2_CLASSES; i++) printf("%s|", leaf_v1_2_classes[i]);
    return model_2024_classes[MODEL_2024_CLASSES - 1][0] != '2';
}
"""
    model = sparsify_model(create_model(nn.Conv2d(3, 3, 1)), SIZE, 1)
    files = (
        generate_c_source(model, SIZE, "leaf-v1.2.c", names).files
        | generate_c_source(model, SIZE, "2024.c").files
    )
    assert run_program(
        build_program(tmp_path, ["gcc", "-std=c99"], main, files)
    ).decode() == "|".join([*names, ""])
