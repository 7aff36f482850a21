"""Fuzzes one of our own parsers with atheris: `fuzz.py TARGET -max_total_time=600`.

Any outcome but tensors or a WeightpackError is a finding. Checksums are switched off, or else
they would stop each mutation before it reached a parser.
"""

import re
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["weightpack"]):
    import weightpack as wp

# For each target: the samples that seed it, and the file of theirs that is mutated.
TARGETS = {
    "bundle": (["checkpoint", "sliced checkpoint"], "m.index"),
    "objects": (["object checkpoint"], "m-1.data-00000-of-00001"),
    "v1": (["V1 checkpoint"], "m"),
    "graph": (["frozen graph"], "g.pb"),
    "tfjs": (["tfjs"], "model.json"),
    "tflite": (["tflite"], "a.tflite"),
    "npy": (["pickle"], "a.npy"),
    "torch": (["PyTorch", "legacy PyTorch"], "a.pt"),
    "npz": (["npz", "deflated npz", "plain npz"], "a.npz"),
    "tar": (["tar"], "packed.tar"),
    "gzip": (["gztar"], "packed.tar.gz"),
    "zip": (["zip"], "packed.zip"),
    "header": (["directory"], "a/weightpack.json"),
    "safetensors": (["safetensors", "our safetensors"], "a"),
}
WRITE_SAMPLE = "import sys, pathlib, samples as s; all = s.WITH_CHECKSUMS | s.WITHOUT_CHECKSUMS\n"
WRITE_SAMPLE += "print(all[sys.argv[1]](pathlib.Path(sys.argv[2])))"


def main(target, *flags):
    from helpers import python

    samples, mutated = TARGETS[target]
    folder, seeds = Path(tempfile.mkdtemp()), Path(tempfile.mkdtemp())
    for sample in samples:  # in another process, to keep TensorFlow out of this one
        source = folder / python("-c", WRITE_SAMPLE, sample, folder).stdout.split()[-1]
        data = (folder / mutated).read_bytes()
        (seeds / sample).write_bytes(
            re.sub(rb'"checksum": "\w{8}"', b'"checksum": null      ', data)
        )
    for name, module in sys.modules.items():
        if name.startswith("weightpack") and hasattr(module, "check_crc"):
            module.check_crc = lambda *arguments: None
    warnings.simplefilter("ignore", wp.WeightpackWarning)

    def try_one(data):
        (folder / mutated).write_bytes(data)
        try:
            with wp.open(source) as archive:
                small = [name for name in archive if archive.info[name].nbytes < 1 << 20]
                assert all(archive[name].shape == archive.info[name].shape for name in small)
        except wp.WeightpackError:
            pass

    atheris.Setup([sys.argv[0], str(seeds), "-timeout=20", "-rss_limit_mb=1000", *flags], try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
