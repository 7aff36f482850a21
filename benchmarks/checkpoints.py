"""Has TensorFlow write one of the benchmark's checkpoints: `checkpoints.py NAME PREFIX`."""

import sys

import numpy as np
import tensorflow as tf


def gpt2_shapes():
    shapes = {"wte": (50257, 768), "wpe": (1024, 768), "ln_f/g": (768,), "ln_f/b": (768,)}
    kernels = {"attn/c_attn": (768, 2304), "attn/c_proj": (768, 768)}
    kernels |= {"mlp/c_fc": (768, 3072), "mlp/c_proj": (3072, 768)}
    for block in range(12):
        for name, shape in kernels.items():
            shapes |= {f"h{block}/{name}/w": shape, f"h{block}/{name}/b": shape[1:]}
        shapes |= {f"h{block}/ln_{n}/{leaf}": (768,) for n in (1, 2) for leaf in "gb"}
    return {f"model/{name}": shape for name, shape in shapes.items()}


def tensors(name):
    random = np.random.default_rng(0)
    shapes, extras = gpt2_shapes(), {}
    if name == "gpt2":
        slots = ("", "/Adam", "/Adam_1")
        shapes = {weight + slot: shape for weight, shape in shapes.items() for slot in slots}
        extras = {"beta1_power": np.float32(0.5), "beta2_power": np.float32(0.9)}
        extras["global_step"] = np.int64(100)
    elif name == "huge":
        shapes = {"table": (1_150_000, 1000)}
    elif name.isdecimal():
        shapes = {f"layer_{n // 10}/w_{n % 10}": (256,) for n in range(int(name))}
    return {key: random.random(shapes[key], np.float32) for key in sorted(shapes)} | extras


def save_session(prefix, with_meta):
    """An embedding that starts from an array, which TensorFlow 1 puts in the graph: 50 MB."""
    vectors = np.random.default_rng(0).standard_normal((41_667, 300), np.float32)
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        session.run(tf.compat.v1.Variable(vectors, name="embedding").initializer)
        tf.compat.v1.train.Saver().save(session, prefix, write_meta_graph=with_meta)


def main(name, prefix):
    if name in ("meta", "no_meta"):
        save_session(prefix, with_meta=name == "meta")
        return
    values = tensors(name)
    data = [tf.constant(value) for value in values.values()]
    if name == "v1":
        tf.raw_ops.Save(filename=prefix, tensor_names=list(values), data=data)
    else:
        whole = [""] * len(values)
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=list(values), shape_and_slices=whole, tensors=data
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
