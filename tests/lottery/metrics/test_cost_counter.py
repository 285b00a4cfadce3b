import torch
from torch import nn

from lottery.metrics.cost_counter import CostCounter
from lottery.models.weights import Weights


def test_costs_distinguish_kept_frozen_and_zero_weights():
    model = nn.Sequential(
        nn.Conv2d(3, 2, 1, stride=2, bias=False), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(12, 1)
    )
    tensors = {name: torch.ones_like(value) for name, value in model.state_dict().items()}
    # Two kept weights, one frozen at a value, three frozen at zero.
    tensors["0.weight"] = torch.tensor([1.0, 2, 3, 0, 0, 0]).view(2, 3, 1, 1)
    tensors["1.bias"] = torch.zeros(2)
    mask = torch.tensor([1, 1, 0, 0, 0, 0]).bool().view(2, 3, 1, 1)

    assert CostCounter(model, (4, 6)).count_costs(
        Weights.from_tensors(tensors, {"0.weight": mask})
    ) == {
        "parameters": 6 + 4 + 13,
        "trainable": 2 + 4 + 13,
        "nonzero": 3 + 2 + 13,
        "macs": 3 * (2 * 3) + 12,
        "ram_bytes": None,
        "flash_bytes": None,
    }


def test_macs_include_attention_projections_and_functional_calls():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.head = nn.Conv2d(3, 4, 2), nn.Linear(4, 2)
            self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
            self.pool = nn.MultiheadAttention(4, 2, batch_first=True)

        def forward(self, images):
            tokens = nn.functional.conv2d(images, self.stem.weight, stride=2).flatten(2).mT
            tokens = self.encoder(tokens)
            return self.head(self.pool(tokens[:, :1], tokens, tokens)[0][:, 0])

    assert list(CostCounter(Network(), (4, 4)).use_counts.items()) == [
        ("stem.weight", 4),
        ("encoder.self_attn.in_proj_weight", 4),
        ("encoder.self_attn.out_proj.weight", 4),
        ("encoder.linear1.weight", 4),
        ("encoder.linear2.weight", 4),
        ("pool.in_proj_weight", (1 + 4 + 4) // 3),
        ("pool.out_proj.weight", 1),
        ("head.weight", 1),
    ]
