"""Ports `keras.applications` models, and times them beside torchvision's.

    python benchmarks/ports.py FOLDER

FOLDER has the models that `applications.py` saved. This needs PyTorch and torchvision.
"""

import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torchvision

import weightpack as wp

PEERS = {"ResNet50": "resnet50", "MobileNetV2": "mobilenet_v2", "EfficientNetB0": "efficientnet_b0"}
BATCH, ROUNDS = 4, 7


def seconds(model, images):
    start = time.perf_counter()
    with torch.inference_mode():
        model(images)
    return time.perf_counter() - start


def main(folder):
    images = torch.rand(BATCH, 224, 224, 3)
    turned = images.permute(0, 3, 1, 2)
    print("| Model | Lines | Error | Ported | torchvision | Ratio |\n|---|--:|--:|--:|--:|--:|")
    for name, peer in PEERS.items():
        with tempfile.TemporaryDirectory() as scratch:
            error = wp.port(folder / name / "model.keras", scratch)
            file = Path(scratch, "model.py")
            ours, lines = runpy.run_path(str(file))["load"](), len(file.read_text().splitlines())
        theirs = torchvision.models.get_model(peer).eval()
        # torchvision gets whichever memory format is quicker for it.
        runs = ((ours, images), (theirs, turned), (theirs, turned.contiguous()))
        rounds = [[seconds(*run) for run in runs] for _ in range(ROUNDS + 1)][1:]
        own, *others = map(statistics.median, zip(*rounds, strict=True))
        times = f"{own * 1e3:.0f} ms | {min(others) * 1e3:.0f} ms | {own / min(others):.2f}"
        print(f"| {name} | {lines} | {error:.0e} | {times} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
