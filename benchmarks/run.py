"""Measures weightpack beside its rivals, and prints the tables of docs/benchmarks.md.

It needs the `test` extra, PyTorch, JAX, 20 GB of disk in FOLDER, and 16 GB of memory.
S3 needs SeaweedFS.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import time
from collections import namedtuple
from importlib.util import find_spec
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests" / "support"))

from servers import s3_server, web_server  # noqa: E402

USUAL_SCRIPT = """
import sys, numpy as np, tensorflow as tf
reader = tf.train.load_checkpoint(sys.argv[1])
names = reader.get_variable_to_shape_map()
np.savez(sys.argv[2], **{name: reader.get_tensor(name) for name in names})
"""

Cost = namedtuple("Cost", "seconds megabytes")


class Bench:
    def __init__(self, folder, rounds):
        self.folder, self.rounds, self.out = folder, rounds, folder / "out"
        self.seconds = {}
        # As pip does. With PYTHONDONTWRITEBYTECODE, each process would compile a checkout anew.
        compileall.compile_dir(Path(find_spec("weightpack").origin).parent, quiet=1)

    def checkpoint(self, name):
        if not (self.folder / name).exists():
            (self.folder / name).mkdir(parents=True)
            self.once(
                [sys.executable, HERE / "checkpoints.py", name, self.folder / name / "model.ckpt"]
            )
        return self.folder / name / "model.ckpt"

    def weightpack(self, *arguments):
        return [sys.executable, "-m", "weightpack", *arguments]

    def convert(self, name, destination, *flags):
        return self.weightpack("convert", self.checkpoint(name), self.out / destination, *flags)

    def usual(self, name):
        return [sys.executable, "-c", USUAL_SCRIPT, self.checkpoint(name), self.out / "a.npz"]

    def synced_copy(self, name):
        data = f"{self.checkpoint(name)}.data-00000-of-00001"
        return ["sh", "-c", 'cp "$0" "$1" && sync "$1"', data, self.out / "copy"]

    def once(self, command):
        """A whole process, from a clean and synced folder."""
        shutil.rmtree(self.out, ignore_errors=True)
        self.out.mkdir(parents=True)
        os.sync()
        start = time.perf_counter()
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"This failed: {command}")
        return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)

    def timed(self, group, **environment):
        """Calls of the library, in a process of their own."""
        command = [sys.executable, HERE / "calls.py", group, self.folder, str(self.rounds)]
        found = subprocess.run(command, capture_output=True, env=os.environ | environment)
        return json.loads(found.stdout) if found.stdout else sys.exit(found.stderr.decode())

    def race(self, rounds=None, pick=min, **commands):
        """The contenders alternate. Each gets a `pick` of its times, and its worst memory."""
        runs = [
            {name: self.once(c) for name, c in commands.items()}
            for _ in range(rounds or self.rounds)
        ]
        return {
            name: Cost(pick(r[name].seconds for r in runs), max(r[name].megabytes for r in runs))
            for name in commands
        }


def row(work, found):
    print(f"| {work} | {found} |", flush=True)


def faster(work, ours, theirs):
    row(work, f"{ours:.3g} s against {theirs:.3g} s: {theirs / ours:.2f} times the speed")


def within(work, ours, theirs):
    row(work, f"{ours:.3g} s against {theirs:.3g} s: {ours / theirs:.2f} times the time")


def memory(work, costs):
    row(work, ", ".join(f"{cost.megabytes:.0f}" for cost in costs) + " MB")


def copying(bench):
    costs = bench.race(
        pick=median, ours=bench.convert("gpt2", "a.npz"), copy=bench.synced_copy("gpt2")
    )
    work = "To npz, against `cp` and `sync`, in the median"
    within(work, costs["ours"].seconds, costs["copy"].seconds)
    memory("Its peak memory", [costs["ours"]])


def small(bench):
    ours = bench.race(ours=bench.convert("20000", "a.npz"))["ours"]
    usual = bench.once(bench.usual("20000"))
    faster("20,000 tensors of 1 KB to npz, against the usual script", ours.seconds, usual.seconds)
    memory("Its peak memory", [ours])


def pytorch(bench):
    seconds = bench.timed("torch")
    work = "`wp.torch.restore` of 470 MB"
    within(f"{work}, against `safetensors.torch.load_model`", seconds["ours"], seconds["safe"])
    faster(f"{work}, against `torch.load` and `load_state_dict`", seconds["ours"], seconds["own"])
    faster("The same, on a process's first call", seconds["first"]["ours"], seconds["first"]["own"])


def meta(bench):
    names = "meta", "no_meta"
    costs = bench.race(**{name: bench.weightpack("ls", bench.checkpoint(name)) for name in names})
    within("`ls` beside a 50 MB `.meta`, against none", *(costs[name].seconds for name in names))
    memory("Peak memory of converting it to npz", [bench.once(bench.convert("meta", "a.npz"))])


def conversion(bench):
    costs = bench.race(
        npz=bench.convert("gpt2", "a.npz"),
        copy=bench.synced_copy("gpt2"),
        directory=bench.convert("gpt2", "a"),
        h5=bench.convert("gpt2", "a.h5"),
        checkpoint=bench.convert("gpt2", "a.ckpt"),
    )
    seconds = {name: cost.seconds for name, cost in costs.items()}
    bench.seconds |= {f"convert {name}": value for name, value in seconds.items()}
    for name in ("directory", "h5", "checkpoint"):
        within(f"To {name}, against npz", seconds[name], seconds["npz"])
    ours = [costs[name] for name in ("npz", "directory", "h5", "checkpoint")]
    memory("Peak memory of those four", ours)
    slim = bench.once(bench.convert("gpt2", "a.npz", "--no-optimizer", "--dtype", "float16"))
    memory("Peak memory with `--no-optimizer --dtype float16`", [slim])
    costs = bench.race(
        ls=bench.weightpack("ls", bench.checkpoint("gpt2")),
        numpy=[sys.executable, "-c", "import numpy"],
    )
    within('`ls`, against `python -c "import numpy"`', costs["ls"].seconds, costs["numpy"].seconds)


def huge(bench):
    costs = [bench.once(bench.convert("huge", name)) for name in ("a.npz", "a", "a.h5", "a.ckpt")]
    memory("Peak memory on one 4.6 GB tensor, to the same four", costs)


def many(bench):
    costs = bench.race(few=bench.convert("20000", "a.npz"), many=bench.convert("200000", "a.npz"))
    few, more = costs["few"], costs["many"]
    within("200,000 tensors, against 20,000", more.seconds, few.seconds)
    memory("Peak memory of those two", [more, few])
    files = {kind: bench.folder / f"many.{kind}" for kind in ("npz", "h5")}
    for file in files.values():
        bench.once(bench.weightpack("convert", bench.checkpoint("20000"), file, "--force"))
    costs = bench.race(**{kind: bench.weightpack("ls", file) for kind, file in files.items()})
    within("`ls` of 20,000 tensors in h5, against npz", costs["h5"].seconds, costs["npz"].seconds)
    seconds = bench.timed("many")
    within("`load` of the same, both compressed", seconds["h5"], seconds["npz"])


def v1(bench):
    costs = bench.race(v1=bench.convert("v1", "a.npz"), v2=bench.convert("v2", "a.npz"))
    within("A V1 checkpoint of 500 MB to npz, against V2", costs["v1"].seconds, costs["v2"].seconds)
    memory("Its peak memory; its largest tensor is 154 MB", [costs["v1"]])


def library(bench):
    bench.checkpoint("gpt2")
    seconds = bench.timed("files")
    bench.seconds |= seconds
    for cache in ("warm", "just saved", "cold"):
        for peer in ("safetensors", "h5py"):
            ours, theirs = seconds[f"npz, {cache}"], seconds[f"{peer}, {cache}"]
            faster(f"`load` of npz, {cache}, against {peer}", ours, theirs)
    for compare, work, ours, theirs in (
        (faster, "`load` of the checkpoint, against TensorFlow", "checkpoint", "TensorFlow"),
        (faster, "`load(mmap=True)` and one tensor, against a full load", "mapped", "npz, warm"),
        (within, "`save`, against safetensors and fsync", "save npz", "save safetensors"),
        (within, "The wait for a background save, against a copy in memory", "background", "copy"),
    ):
        compare(work, seconds[ours], seconds[theirs])


def compression(bench):
    found = bench.timed("compression")
    faster("`save` with `compress`, against `np.savez_compressed`", found["ours"], found["numpy"])
    row("Its size, against the same", f"{found['ratio']:.4f} times")


def restoring(bench):
    for backend in ("tensorflow", "torch", "jax"):
        seconds = bench.timed("keras", KERAS_BACKEND=backend)
        work = f"`wp.keras.restore` of 470 MB on {backend}, against `load_weights`"
        within(work, seconds["ours"], seconds["own"])
    for scheme, found in bench.timed("inference").items():
        row(f'A restore of 2,000 layers with `match="infer"`: {scheme}', f"{found:.2f} s")


def remote(bench):
    size = Path(f"{bench.checkpoint('gpt2')}.data-00000-of-00001").stat().st_size
    bench.checkpoint("20000")
    with web_server(bench.folder) as web:
        script = "import sys, weightpack as w; w.open(sys.argv[1])['model/ln_f/b']"
        bench.once(bench.weightpack("ls", f"{web.url}/gpt2/model.ckpt"))
        bench.once([sys.executable, "-c", script, f"{web.url}/gpt2/model.ckpt"])
        share = web.sent / size
        row("`ls` and one small tensor over HTTP", f"{web.sent:,} bytes: {share:.4%}")
        web.requests = 0
        bench.once(bench.weightpack("convert", f"{web.url}/20000/model.ckpt", bench.out / "a.npz"))
        row("20,000 tensors over HTTP", f"{web.requests} requests")
    if not shutil.which("weed"):
        return
    (bench.folder / "s3").mkdir()
    with s3_server(bench.folder / "s3") as options:
        flags = [
            f"--storage-option={key}={options[key]}" for key in ("key", "secret", "endpoint_url")
        ]
        bench.once(
            bench.weightpack("convert", bench.checkpoint("gpt2"), "s3://bucket/a.ckpt", *flags)
        )
        costs = [
            bench.once(
                bench.weightpack("convert", "s3://bucket/a.ckpt", f"s3://bucket/{name}", *flags)
            )
            for name in ("b.npz", "b", "b.h5")
        ]
        memory("Peak memory from S3 to S3, to npz, directory and h5", costs)
    shutil.rmtree(bench.folder / "s3")


def main():
    everything = copying, small, pytorch, meta
    everything += conversion, library, compression, restoring, many, v1, huge, remote
    groups = {group.__name__: group for group in everything}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=groups, default=list(groups))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="where to draw the chart, with matplotlib")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments.folder, arguments.rounds)
    print("| Work | Measured |\n|---|---|")
    for name in arguments.only:
        groups[name](bench)
    shutil.rmtree(bench.out, ignore_errors=True)
    if arguments.chart:
        import chart

        chart.draw(bench.seconds, arguments.chart)


if __name__ == "__main__":
    main()
