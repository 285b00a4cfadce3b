"""Networks as users write them."""

import torch
import torch.nn.functional as F
from torch import nn


class LeNet(nn.Module):
    """It takes 8×8 images, flattens with `view`, and registers one layer twice."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 6, 3, padding=1)
        self.features = nn.Sequential(self.conv, nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2))
        self.hidden, self.head = nn.Linear(96, 16), nn.Linear(16, 10)

    def forward(self, x):
        x = self.features(x)
        x = F.relu(self.hidden(x.view(len(x), -1)))
        return self.head(F.dropout(x, 0.1, self.training))


class SequenceNetwork(nn.Module):
    """It has constants, a `no_grad` block, attention, and shapes that depend on the batch size."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, 2, padding=1, padding_mode="reflect")
        self.scale, self.token = torch.rand(8, 1, 1), nn.Parameter(torch.rand(1, 1, 8))
        self.register_buffer("mean", torch.rand(3, 1, 1), persistent=False)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        with torch.no_grad():
            x = x - self.mean
        x = (self.conv(x) * self.scale).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.size(0), -1, -1), x.clamp(max=float("inf"))], 1)
        x = self.encoder(x).reshape(x.size(0) * 17, 8) + torch.arange(8, device=x.device)
        return self.head(x.view(-1, 17, 8)[:, 0])


class BranchingNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4, 2)

    def forward(self, x):
        x = self.conv(x).mean((2, 3))
        return self.head(x if x.sum() > 0 else -x)
