"""Times match="infer" on 2,000 layers, under names that make it work in different ways."""

import time

import numpy as np
import torch
from torch import nn

import weightpack as wp

LAYERS = 2000


def spelled(number):
    return "".join("bcdfghjklm"[int(digit)] for digit in f"{number:04}")


# The width of each layer, its name in the checkpoint, and its name in the module.
SCHEMES = {
    "counters": (lambda n: 8, lambda n: f"dense_{n}", str),
    "a word for each": (lambda n: 8, lambda n: f"net/{spelled(n)}", spelled),
    "pairs of one shape": (lambda n: 1 + n // 3 % 400, lambda n: f"dense_{n}", str),
}


def seconds(width, theirs, ours, folder):
    model, tensors = nn.Sequential(), {}
    for n in range(LAYERS):
        model.add_module(ours(n), nn.Linear(width(n), width(n + 1)))
        tensors[f"{theirs(n)}/kernel"] = np.full((width(n), width(n + 1)), n, "f")
        tensors[f"{theirs(n)}/bias"] = np.zeros(width(n + 1), "f")
    wp.save(f"{folder}/model.ckpt", tensors)
    start = time.perf_counter()
    wp.torch.restore(folder, model, match="infer", example=torch.ones(1, width(0)))
    elapsed = time.perf_counter() - start
    assert all(layer.weight[0, 0] == n for n, layer in enumerate(model))
    return elapsed
