"""Times `ls --layers` and `port` on graphs of 5,000 and 50,000 nodes.

    python benchmarks/large_graphs.py SCRATCH_FOLDER

Making the graphs needs TensorFlow. `port` is timed with its check if PyTorch is installed.
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np

WIDTH, SIZES = 8, (5_000, 50_000)


def write_graph(file, nodes):
    """A frozen stack of residual blocks, with ten nodes and two layers in each."""
    import tensorflow.compat.v1 as tf

    random = np.random.default_rng(0)

    def dense(x, name):
        with tf.name_scope(name):
            kernel, bias = (random.normal(0, 0.02, s) for s in ((WIDTH, WIDTH), WIDTH))
            y = tf.matmul(x, tf.constant(kernel, "float32", name="kernel"))
            return tf.nn.bias_add(y, tf.constant(bias, "float32", name="bias"))

    with tf.Graph().as_default() as graph:
        x = tf.placeholder("float32", (None, WIDTH), "x")
        for index in range(nodes // 10):
            with tf.name_scope(f"block_{index}"):
                x = x + dense(tf.nn.relu(dense(x, "inner")), "outer")
    file.write_bytes(graph.as_graph_def().SerializeToString())


def seconds(*arguments):
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "weightpack", *arguments], check=True, capture_output=True
    )
    return time.perf_counter() - start


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    files = [folder / f"{nodes}.pb" for nodes in SIZES]
    for file, nodes in zip(files, SIZES, strict=True):
        if not file.exists():
            write_graph(file, nodes)
    for command, *rest in (("ls", "--layers"), ("port", folder / "port", "--force")):
        small, large = (seconds(command, file, *rest) for file in files)
        print(f"| `{command}` | {large:.1f} s against {small:.1f} s: {large / small:.1f} times |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
