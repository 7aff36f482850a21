"""A PyTorch port of residual.keras."""

from pathlib import Path

import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn


class ResidualBlock(nn.Module):
    def __init__(self, hidden_channels):
        super().__init__()
        self.expand = nn.Conv2d(4, hidden_channels, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(hidden_channels, eps=0.001, momentum=0.01)
        self.project = nn.Conv2d(hidden_channels, 4, 1)

    def forward(self, x):
        y = F.relu(self.norm(self.expand(x)))
        return x + self.project(y)


class Model(nn.Module):
    """Takes (None, 8, 8, 3), and gives (None, 5)."""

    weights_file = Path(__file__).with_name("weights.safetensors")

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.block1 = ResidualBlock(4)
        self.block2 = ResidualBlock(8)
        self.dropout = nn.Dropout(0.25)
        self.head = nn.Linear(4, 5)

    def forward(self, x):
        x = self.stem(x.permute(0, 3, 1, 2))
        x = self.block1(x)
        x = self.dropout(self.block2(x).mean((2, 3)))
        return self.head(x)


def load():
    """The model with its weights, in eval mode."""
    model = Model()
    model.load_state_dict(load_file(Model.weights_file))
    return model.eval()
