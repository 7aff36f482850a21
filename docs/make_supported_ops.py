"""Writes `reference/supported-ops.md` from the tables of ops and layers.

python docs/make_supported_ops.py
"""

import re
import textwrap
from pathlib import Path

from weightpack._graph import control_flow, evaluating, fusing, ops
from weightpack._graph.keras import functions, table
from weightpack._port.rules import RULES

PAGE = Path(__file__).parent / "reference" / "supported-ops.md"
TEMPLATE = """\
# Supported ops and layers

This page lists the TensorFlow ops and Keras layers that [`run`](../guides/running.md) evaluates,
and says which of them [`port`](../guides/porting.md) writes in PyTorch. Converting a file, or
restoring from it, does not depend on these lists. `python docs/make_supported_ops.py` writes the
page from the tables in the code.

Only what the outputs need has to be supported, so gradients, savers and summaries don't count. A
listed op or layer is still refused if it has a setting that is not handled. One error names all
that are refused, and suggests the `--input` or `--output` that
[cuts them off](../guides/running.md#when-an-op-cant-be-run).

## TensorFlow ops

Placeholders, constants, variables and calls of functions are supported in TF1's and TF2's forms.
Ops that are random, touch files or call Python are never run. Dropout is recognised, and is off in
a run.

### Ops that run and port

{ported}

A few forms of these run and don't port, such as a reshape to a shape that depends on the data, or a
convolution whose kernel is computed.

### Ops that only run

{only_run}

These do port where they are part of a layer: the lists and cells of a recurrent layer, or the
lookup in a partitioned embedding.

### Branches and loops

`If`, `Case` and `While` run, and so do the branches and loops that TF1 wires from `Switch` and
`Merge`. A branch on a training flag is settled when the graph is read, and a branch that depends on
the data may be refused by `port`. A loop ports only if it is a recurrent layer.

### Ops that pass their input on

{passing}

## Keras layers

These run and port, from the files of Keras 1, 2 and 3. So do Sequential and Functional models
inside a model. A `Lambda`, a custom layer and a subclassed model don't, since their code is not
run. Use the model's SavedModel instead, which has their ops.

{layers}

These are random only in training. In a run they pass their input on, and a port leaves them out:

{random}

### Functions outside a layer

These functions of `keras.ops` or TensorFlow may be applied to a Functional model's tensors:

{functions}
"""


def listed(names):
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names, key=str.lower)), 100)


def text():
    # The docstring of `ops` defines our own types of op. TensorFlow has a few of them too.
    ours = set(re.findall(r"^(\w+)\(", ops.__doc__, re.MULTILINE)) - {"Softmax"}
    evaluated = evaluating.ROWS.keys() - ours
    # An op with a fusing rule and no row always becomes one of ours, all of which port.
    assert ours & evaluating.ROWS.keys() <= RULES.keys()
    fused = fusing._RULES.keys() - evaluating.ROWS.keys() - ours
    random = set(table._RANDOM_IN_TRAINING.split())
    return TEMPLATE.format(
        ported=listed(evaluated & RULES.keys() | fused),
        only_run=listed(evaluated - RULES.keys()),
        passing=listed({*control_flow.PASSING_ON, "IdentityN"}),
        layers=listed(table.ROWS.keys() - random - {"Lambda"}),
        random=listed(random),
        functions=listed(functions.FUNCTIONS),
    )


if __name__ == "__main__":
    PAGE.write_text(text(), "utf-8")
