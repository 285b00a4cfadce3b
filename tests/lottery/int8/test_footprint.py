import pytest
from torch import nn

from lottery.int8.footprint import compute_footprint, get_min_ram_bytes

SIZE = (64, 64)


def create_model(*layers):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


def test_strips_need_less_ram_than_the_largest_map():
    model = create_model(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 8, 3, 2, 1))
    extra_bytes = compute_footprint(model, SIZE).ram_bytes - get_min_ram_bytes(SIZE)
    assert 0 < extra_bytes < 32 * 64 * 64 / 4


def test_dead_channels_take_neither_ram_nor_flash():
    pruned, narrow = (
        create_model(nn.Conv2d(3, width, 3), nn.ReLU(), nn.Conv2d(width, 2, 1)) for width in (32, 4)
    )
    pruned[2].weight.data[:, 4:] = 0
    assert compute_footprint(pruned, SIZE) == compute_footprint(narrow, SIZE)


@pytest.mark.parametrize("layer", [nn.GELU(), nn.AdaptiveAvgPool2d(5)])
def test_a_network_without_an_int8_export_has_no_footprint(layer):
    assert compute_footprint(create_model(nn.Conv2d(3, 2, 1), layer), SIZE) is None
