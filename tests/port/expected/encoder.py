"""A PyTorch port of encoder.keras."""

from pathlib import Path

import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn


class MultiHeadAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(8, 8)
        self.key = nn.Linear(8, 8)
        self.value = nn.Linear(8, 8)
        self.attention_output = nn.Linear(8, 8)

    def forward(self, x):
        query = self.query(x).unflatten(-1, (2, -1)).transpose(1, 2)
        key = self.key(x).unflatten(-1, (2, -1)).transpose(1, 2)
        value = self.value(x).unflatten(-1, (2, -1)).transpose(1, 2)
        x = F.scaled_dot_product_attention(query, key, value).transpose(1, 2)
        return self.attention_output(x.flatten(2))


class TransformerBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.multi_head_attention = MultiHeadAttention()
        self.norm1 = nn.LayerNorm(8, eps=0.001)
        self.fc1 = nn.Linear(8, 16)
        self.fc2 = nn.Linear(16, 8)
        self.norm2 = nn.LayerNorm(8, eps=0.001)

    def forward(self, x):
        x = self.norm1(x + self.multi_head_attention(x))
        y = F.gelu(self.fc1(x))
        return self.norm2(x + self.fc2(y))


class Model(nn.Module):
    """Takes (None, None), and gives (None, None, 3)."""

    weights_file = Path(__file__).with_name("weights.safetensors")

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 8)
        self.blocks = nn.Sequential(*(TransformerBlock() for _ in range(3)))
        self.tags = nn.Linear(8, 3)

    def forward(self, ids):
        x = self.words(ids)
        x = self.blocks(x)
        return self.tags(x)


def load():
    """The model with its weights, in eval mode."""
    model = Model()
    model.load_state_dict(load_file(Model.weights_file))
    return model.eval()
