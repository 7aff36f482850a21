"""A PyTorch port of model.ckpt-60."""

from pathlib import Path

import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn


class Model(nn.Module):
    """Takes (None, 12, 12, 1), and gives (None, 2)."""

    weights_file = Path(__file__).with_name("weights.safetensors")

    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 8, 3, padding=1)
        self.conv2 = nn.Conv2d(8, 8, 3, stride=2)
        self.fc = nn.Linear(72, 2)

    def forward(self, images):
        x = F.relu(self.conv1(images.permute(0, 3, 1, 2)))
        x = F.max_pool2d(F.relu(self.conv2(F.pad(x, (0, 1, 0, 1)))), 2)
        return self.fc(x.permute(0, 2, 3, 1).flatten(1)).softmax(-1)


def load():
    """The model with its weights, in eval mode."""
    model = Model()
    model.load_state_dict(load_file(Model.weights_file))
    return model.eval()
