"""Measures `weightpack run` and `wp.run` on one image, beside TensorFlow and OpenVINO.

Models that FOLDER lacks are saved there first, as `applications.py` saves them.
"""

import argparse
import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from run import HERE, Bench, faster, memory, row, within

MODELS = ("ResNet50", "MobileNetV2")

# Each defines `predict`, from the path of a SavedModel and the image `x`.
PROGRAMS = {
    "weightpack": """
import weightpack as wp
archive = wp.open(path)
predict = lambda: wp.run(archive, x)
""",
    "TensorFlow": """
import tensorflow as tf
model = tf.saved_model.load(path)
predict = lambda: model.serve(x).numpy()
""",
    "OpenVINO": """
import openvino
model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
predict = lambda: model(x)
""",
}
START = """
import sys, timeit, numpy as np
sys.modules["openvino_telemetry"] = None  # so that OpenVINO reports to nobody
path, x = sys.argv[1], np.load(sys.argv[2])
"""
ONCE = "predict()"
REPEATED = "print(min(timeit.repeat(predict, number=1, repeat=20)))"


def command(name, folder, ending):
    program = START + PROGRAMS[name] + ending
    return [sys.executable, "-c", program, folder / "saved_model", folder / "input.npy"]


def cold(bench, folder, rivals):
    ours = {
        form: bench.weightpack("run", folder / form, "--input", folder / "input.npy")
        for form in ("saved_model", "model.keras")
    }
    costs = bench.race(**ours, **{name: command(name, folder, ONCE) for name in rivals})
    for name in rivals:
        work = f"{folder.name} from a cold start, against {name}"
        faster(work, costs["saved_model"].seconds, costs[name].seconds)
    row(f"{folder.name} from a cold start, as .keras", f"{costs['model.keras'].seconds:.3g} s")
    memory(f"{folder.name}'s peak memory: {', '.join(costs)}", costs.values())


def warm(folder, rivals):
    def seconds(name):
        found = subprocess.run(command(name, folder, REPEATED), capture_output=True)
        return json.loads(found.stdout) if found.stdout else sys.exit(found.stderr.decode())

    ours = seconds("weightpack")
    for name in rivals:
        within(f"{folder.name} warm, against {name}", ours, seconds(name))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    for name in arguments.only:
        if not (arguments.folder / name / "output.npy").exists():
            saving = [sys.executable, HERE / "applications.py", arguments.folder, name]
            subprocess.run(saving, check=True, stdout=subprocess.DEVNULL)
    rivals = ["TensorFlow", "OpenVINO"] if find_spec("openvino") else ["TensorFlow"]
    if "OpenVINO" not in rivals:
        print("OpenVINO is not installed, so it is left out.\n")
    bench = Bench(arguments.folder, arguments.rounds)
    print("| Work | Measured |\n|---|---|")
    for name in arguments.only:
        cold(bench, arguments.folder / name, rivals)
        warm(arguments.folder / name, rivals)
    bench.out.rmdir()


if __name__ == "__main__":
    main()
