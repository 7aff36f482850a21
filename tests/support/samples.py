"""A small file of each format that we read, for the damage sweeps and as seeds for the fuzzer."""

import json
import shutil
import tempfile
from pathlib import Path

import h5py
import numpy as np
import safetensors.numpy
from helpers import RUN, random, session, strings, tf_write

import weightpack as wp

PLAIN = {"a/w": random(2, 3), "n": np.arange(3)}
TENSORS = PLAIN | {"a/w/Adam": random(2, 3, seed=1), "s": strings(b"ab", b"")}


def ours(name, **options):
    return lambda folder: (
        wp.save(folder / name, TENSORS, step=3, metadata={"a": 1}, **options) or name
    )


def checkpoint(folder):
    return tf_write(folder / "m", TENSORS).name


def object_checkpoint(folder):
    import tensorflow as tf

    tf.train.Checkpoint(a=[tf.Variable(random(2))]).save(f"{folder}/m")
    return "."


def tf1_checkpoint(version):
    def write(folder):
        import tensorflow.compat.v1 as tf1

        with session() as live:
            split, ones = tf1.fixed_size_partitioner(2), tf1.ones_initializer
            tf1.get_variable("p", (4, 2), initializer=ones, partitioner=split)
            tf1.Variable([b"ab"], name="s"), tf1.Variable([-1, 300], name="n")
            live.run(tf1.global_variables_initializer())
            tf1.train.Saver(write_version=version).save(
                live, f"{folder}/m", write_meta_graph=False, write_state=False
            )
        return "m"

    return write


def frozen_graph(folder):
    import tensorflow as tf

    with tf.Graph().as_default() as graph:
        for value in (random(2, 3), [1.0, 1.0], [b"a"], np.int64(-1)):
            tf.constant(value)
    (folder / "g.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return "g.pb"


def npy_folder(folder):
    np.save(folder / "w.npy", random(2, 3))
    (folder / "info.json").write_text(json.dumps({"w": "w.npy"}))
    return "."


def plain_h5(folder):
    with h5py.File(folder / "a.h5", "w", libver="latest") as file:
        file.update(PLAIN)
    return "a.h5"


def keras_file(name):
    def write(folder):
        import keras

        keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]).save(folder / name)
        return name

    return write


def packed(format):
    def write(folder):
        with tempfile.TemporaryDirectory() as inner:
            wp.save(f"{inner}/model/a.ckpt", TENSORS)
            return Path(shutil.make_archive(folder / "packed", format, inner)).name

    return write


def torch_file(name):
    return lambda folder: shutil.copy(RUN.parent / "torch" / name, folder / "a.pt") and "a.pt"


def tfjs_model(folder, *groups, shard_bytes=4 << 20, **fields):
    manifest = []
    for number, group in enumerate(groups, 1):
        data, weights = b"", []
        for name, array in group.items():
            dtype = "string" if array.dtype == object else array.dtype.name
            weights.append({"name": name, "shape": array.shape, "dtype": dtype})
            counted = (len(each).to_bytes(4, "little") + each for each in array.flat)
            data += b"".join(counted) if dtype == "string" else array.tobytes()
        starts = range(0, len(data), shard_bytes)
        paths = [f"group{number}-shard{i + 1}of{len(starts)}.bin" for i in range(len(starts))]
        for path, start in zip(paths, starts, strict=True):
            (folder / path).write_bytes(data[start : start + shard_bytes])
        manifest.append({"paths": paths, "weights": weights})
    (folder / "model.json").write_text(json.dumps(fields | {"weightsManifest": manifest}))
    return folder / "model.json"


def tfjs(folder):
    layers = [{"class_name": "GRU", "config": {"name": "a", "units": 1}}]
    file = tfjs_model(
        folder,
        {"a/s": strings(b"ab", b""), "a/w": random(2, 3)},
        {"a/q": np.uint8([1, 2]), "iter": np.array(1, np.int32), "a/w/m": random(2, 3)},
        shard_bytes=20,
        modelTopology={"class_name": "Sequential", "config": {"layers": layers}},
        trainingConfig={"optimizer_config": {"class_name": "Adam", "config": {"beta1": 0.9}}},
    )
    model = json.loads(file.read_text())
    quantized, step, slot = model["weightsManifest"][1]["weights"]
    quantized.update(dtype="float32", quantization={"dtype": "uint8", "scale": 0.5, "min": -1})
    step["group"] = slot["group"] = "optimizer"
    file.write_text(json.dumps(model))
    return file.name


def tflite_table(kind, **fields):
    from tensorflow.lite.python import schema_py_generated as schema

    table = getattr(schema, f"{kind}T")()
    vars(table).update(fields)
    return table


def tflite_tensor(name, array, scale=None, zeros=None, axis=0, **fields):
    """A tensor and its buffer."""
    number = {"float32": 0, "int32": 2, "uint8": 3, "int8": 9}[array.dtype.name]
    tensor = tflite_table("Tensor", **{"name": name, "shape": array.shape, "type": number} | fields)
    if scale is not None:
        tensor.quantization = tflite_table(
            "QuantizationParameters", scale=scale, zeroPoint=zeros, quantizedDimension=axis
        )
    return tensor, tflite_table("Buffer", data=array.ravel().view(np.uint8))


def tflite_bytes(*subgraphs):
    import flatbuffers

    model = tflite_table("Model", version=3, subgraphs=[], buffers=[tflite_table("Buffer")])
    for pairs in subgraphs:
        model.subgraphs.append(tflite_table("SubGraph", tensors=[tensor for tensor, _ in pairs]))
        for tensor, buffer in pairs:
            model.buffers += [] if buffer in model.buffers else [buffer]
            tensor.buffer = model.buffers.index(buffer)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def tflite(folder):
    starts, indices = (tflite_table("Uint8Vector", values=v) for v in ([0, 1, 2], [1, 0]))
    levels = [tflite_table("DimensionMetadata", denseSize=2) for _ in range(3)]
    vars(levels[1]).update(format=1, arraySegmentsType=3, arrayIndicesType=3)
    vars(levels[1]).update(arraySegments=starts, arrayIndices=indices)
    sparsity = tflite_table(
        "SparsityParameters", traversalOrder=[0, 1, 2], blockMap=[1], dimMetadata=levels
    )
    tensors = [
        tflite_tensor("w", np.ones((2, 3), np.int8), scale=[1, 2], zeros=[0, 1]),
        tflite_tensor("packed", np.uint8([1, 2]), scale=[2], type=17, shape=[3]),
        tflite_tensor("s", np.int32([1, 12, 16, 65]), type=5, shape=[1]),
        tflite_tensor("sparse", random(4), shape=[2, 4], sparsity=sparsity),
    ]
    (folder / "a.tflite").write_bytes(tflite_bytes(tensors))
    return "a.tflite"


# Each writes into a folder, and returns the name to open.
WITH_CHECKSUMS = {
    "directory": ours("a"),
    "npz": ours("a.npz"),
    "deflated npz": ours("a.npz", compress=True),
    "h5": ours("a.h5"),
    "gzip h5": ours("a.h5", compress=True),
    "checkpoint": checkpoint,
    "object checkpoint": object_checkpoint,
    "sliced checkpoint": tf1_checkpoint(2),
    "V1 checkpoint": tf1_checkpoint(1),
    "plain npz": lambda folder: np.savez_compressed(folder / "a.npz", **PLAIN) or "a.npz",
    "keras": keras_file("a.keras"),
    **{format: packed(format) for format in ("tar", "gztar", "zip")},
    "PyTorch": torch_file("zip.pt"),
    "our PyTorch": lambda folder: wp.convert(RUN, folder / "a.pt", include="*fc1/bias") or "a.pt",
    "our safetensors": lambda folder: wp.save(folder / "a", PLAIN, format="safetensors") or "a",
}
WITHOUT_CHECKSUMS = {
    "legacy PyTorch": torch_file("legacy.pt"),
    "frozen graph": frozen_graph,
    "npy folder": npy_folder,
    "pickle": lambda folder: np.save(folder / "a.npy", {"a": [random(2), 1.5]}) or "a.npy",
    "plain h5": plain_h5,
    "tfjs": tfjs,
    "tflite": tflite,
    "safetensors": lambda folder: safetensors.numpy.save_file(PLAIN, folder / "a") or "a",
}
