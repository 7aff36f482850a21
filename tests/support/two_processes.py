"""One of two processes that resume a training in each way. Run with a rank and a folder."""

import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import weightpack as wp

WAYS = ("ddp", "zero", "fsdp", "fsdp_original", "fsdp2")


def build(seed, way=None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 3))
    model[2].weight = model[0].weight
    if way in ("ddp", "zero"):
        model = nn.parallel.DistributedDataParallel(model)
    elif way == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (2,))
        fully_shard(model[3], mesh=mesh), fully_shard(model, mesh=mesh)
    elif way:
        from torch.distributed.fsdp import FullyShardedDataParallel

        options = {"device_id": torch.device("cpu"), "use_orig_params": way == "fsdp_original"}
        model[3] = FullyShardedDataParallel(model[3], **options)
        model = FullyShardedDataParallel(model, **options)
    if way == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        adam = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1 / (1 + seed))
    else:
        adam = torch.optim.Adam(model.parameters(), 0.1 / (1 + seed))
    return model, adam, torch.optim.lr_scheduler.StepLR(adam, 4, 0.5)


def train(model, adam, scheduler, steps=3):
    """The loss at each step."""
    losses = []
    for _ in range(steps):
        adam.zero_grad()
        loss = (model(torch.linspace(-1, 1, 20).reshape(4, 5)) - 1).square().mean()
        loss.backward(), adam.step(), scheduler.step()
        losses.append(loss.item())
    return losses


def resume(way, rank, folder):
    old, path = build(0, way), folder / f"{way}.npz"
    wp.torch.capture(*old[:2])  # which must not count as a step
    train(*old)
    saved = wp.torch.capture(*old[:2])
    if rank == 0:
        wp.save(path, saved)
    dist.barrier()
    found = {"unbroken": train(*old)}
    for name, source in {"same": path, "from_one": folder / "one.npz"}.items():
        new = build(1, way)
        wp.torch.restore(source, *new[:2])
        found[name] = train(*new)
    new = build(0, way)
    try:
        wp.torch.restore(folder / "absent.npz" if rank else path, *new[:2])
    except wp.NotFoundError:
        found["after_refusal"] = train(*new, steps=6)[3:]
    wp.torch.restore(path, *new[:2])
    found["rolled_back"] = train(*new)
    if way != "ddp":
        own, other = torch.Generator().manual_seed(rank), torch.Generator()
        saved = wp.torch.capture(*old[:2], extra={"noise": own})
        if rank == 0:
            wp.save(folder / "noise.npz", saved)
        dist.barrier()
        wp.torch.restore(folder / "noise.npz", *new[:2], extra={"noise": other})
        assert torch.rand(1, generator=other) == torch.rand(1, generator=own)
    return found


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", None, timedelta(seconds=60), 2, rank, store)
    results = {}
    for way in WAYS:
        try:
            results[way] = resume(way, rank, folder)
        except Exception:
            results[way] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
