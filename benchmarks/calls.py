"""Times calls of the library, imports not counted: `calls.py GROUP FOLDER ROUNDS`. Prints JSON."""

import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import weightpack as wp

WIDTH, DEPTH = 1024, 112  # of the model that is restored: 470 MB


def best_times(contenders, rounds, before=lambda name: None):
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, contender in contenders.items():
            before(name)
            start = time.perf_counter()
            result = contender()
            best[name] = min(best[name], time.perf_counter() - start)
            del result
    return best


def sync(path, evict=False):
    with open(path) as file:
        os.fsync(file.fileno())
        if evict:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def files(folder, out, rounds):
    import h5py
    import safetensors.numpy
    import tensorflow as tf

    prefix = str(folder / "gpt2" / "model.ckpt")
    tensors = wp.load(prefix)
    paths = {"npz": out / "a.npz", "h5py": out / "a.h5", "safetensors": out / "a.safetensors"}

    def save_h5py():
        with h5py.File(paths["h5py"], "w") as file:
            file.update({str(number): array for number, array in enumerate(tensors.values())})

    def load_h5py():
        with h5py.File(paths["h5py"]) as file:
            return {name: dataset[()] for name, dataset in file.items()}

    def load_tensorflow():
        reader = tf.train.load_checkpoint(prefix)
        return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}

    savers = {
        "npz": lambda: wp.save(paths["npz"], tensors),
        "h5py": save_h5py,
        "safetensors": lambda: safetensors.numpy.save_file(tensors, paths["safetensors"]),
    }
    loaders = {
        "npz": lambda: wp.load(paths["npz"]),
        "h5py": load_h5py,
        "safetensors": lambda: safetensors.numpy.load_file(paths["safetensors"]),
    }

    def save(name):
        savers[name]()
        sync(paths[name])

    def clear(_):
        run.wait()
        shutil.rmtree(out)
        out.mkdir()
        os.sync()

    found = {}
    caches = {"just saved": save, "warm": lambda _: None, "cold": lambda n: sync(paths[n], True)}
    for cache, before in caches.items():
        found |= {f"{name}, {cache}": t for name, t in best_times(loaders, rounds, before).items()}
    others = {
        "checkpoint": lambda: wp.load(prefix),
        "TensorFlow": load_tensorflow,
        "mapped": lambda: wp.load(paths["npz"], mmap=True)["model/ln_f/b"].sum(),
    }
    found |= best_times(others, rounds)
    run = wp.CheckpointManager(out)
    saves = {
        "save npz": savers["npz"],
        "save safetensors": lambda: save("safetensors"),
        "background": lambda: run.save(1, tensors, background=True),
        "copy": lambda: {name: array.copy() for name, array in tensors.items()},
    }
    return found | best_times(saves, rounds, clear)


def compression(folder, out, rounds):
    """Trained weights are close to normal, and compress as these do."""
    random = np.random.default_rng(0)
    tensors = {str(n): random.standard_normal((768, 3072), "f") * 0.02 for n in range(10)}
    ours, theirs = out / "ours.npz", out / "numpy.npz"
    contenders = {
        "ours": lambda: wp.save(ours, tensors, compress=True),
        "numpy": lambda: np.savez_compressed(theirs, **tensors),
    }
    found = best_times(contenders, rounds)
    assert np.array_equal(np.load(ours)["9"], tensors["9"])
    return found | {"ratio": ours.stat().st_size / theirs.stat().st_size}


def many(folder, out, rounds):
    for kind in ("npz", "h5"):
        wp.convert(folder / "20000", out / f"a.{kind}", compress=True)
    loaders = {"npz": lambda: wp.load(out / "a.npz"), "h5": lambda: wp.load(out / "a.h5")}
    return best_times(loaders, rounds)


def torch(folder, out, rounds):
    import safetensors.torch
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))
    wp.save(out / "a.npz", wp.torch.capture(model))
    safetensors.torch.save_model(model, out / "a.safetensors")
    torch.save(model.state_dict(), out / "a.pt")
    os.sync()
    contenders = {
        "ours": lambda: wp.torch.restore(out / "a.npz", model),
        "safe": lambda: safetensors.torch.load_model(model, out / "a.safetensors"),
        "own": lambda: model.load_state_dict(torch.load(out / "a.pt")),
    }
    first = best_times(contenders, 1)  # later, torch.load can reuse the memory that it has freed
    return best_times(contenders, rounds) | {"first": first}


def keras(folder, out, rounds):
    import keras

    layers = [keras.layers.Dense(WIDTH) for _ in range(DEPTH)]
    model = keras.Sequential([keras.Input((WIDTH,)), *layers])
    wp.save(out / "a.npz", wp.keras.capture(model))
    model.save_weights(out / "a.weights.h5")
    os.sync()
    contenders = {
        "ours": lambda: wp.keras.restore(out / "a.npz", model),
        "own": lambda: model.load_weights(out / "a.weights.h5"),
    }
    return best_times(contenders, rounds)


def inference(folder, out, rounds):
    from inference import SCHEMES, seconds

    return {name: min(seconds(*each, out) for _ in range(rounds)) for name, each in SCHEMES.items()}


if __name__ == "__main__":
    group, folder, rounds = sys.argv[1:]
    with tempfile.TemporaryDirectory(dir=folder) as out:
        print(json.dumps(globals()[group](Path(folder), Path(out), int(rounds))))
