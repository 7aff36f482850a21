"""Records what the layers of a module take and give."""

from typing import Any

from torch import nn

from weightpack._core.contents import Contents
from weightpack._core.errors import UsageError
from weightpack._traces.recording import Facts, Recorder
from weightpack.torch import _running
from weightpack.torch._target import describe


def traced(root: Any, example: Any) -> Contents:
    live = describe(root, None)
    if _running.has_lazy_layers(root):
        raise UsageError("The module has lazy layers with no weights yet. Restore it first.")
    paths = {id(module): path or type(module).__name__ for path, module in root.named_modules()}

    def facts_of(module: Any) -> Facts:
        path, epsilon = paths[id(module)], getattr(module, "eps", None)
        return Facts(path, path, epsilon, isinstance(module, nn.MultiheadAttention))

    lineages = {name: _running.lineage(root, name) for name in live.places}
    _running.run(root, example, recorder := Recorder(live.contents, lineages, facts_of))
    return recorder.contents()
