"""Records what the layers of a module take and give."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from weightpack._core.contents import Contents
from weightpack._core.errors import UsageError
from weightpack._traces.recording import Facts, Recorder
from weightpack.torch import _running

_TENSOR_FLOAT_32 = 2.0**-10
"""The precision in which a GPU may multiply float32."""


def traced(root: Any, weights: Contents, example: Any) -> Contents:
    if _running.has_lazy_layers(root):
        raise UsageError("The module has lazy layers with no weights yet. Restore it first.")
    paths = {id(module): path or type(module).__name__ for path, module in root.named_modules()}

    def facts_of(module: Any) -> Facts:
        path, epsilon = paths[id(module)], getattr(module, "eps", None)
        return Facts(path, path, epsilon, isinstance(module, nn.MultiheadAttention))

    lineages = {name: _running.lineage(root, name) for name in weights.tensors}
    _running.run(root, example, recorder := Recorder(weights, lineages, facts_of))
    if any(parameter.is_cuda for parameter in root.parameters()):
        recorder.trace.resolution = max(recorder.trace.resolution, _TENSOR_FLOAT_32)
    return recorder.contents()


@contextmanager
def holding(root: Any, values: Iterable[tuple[Any, Any]]) -> Iterator[None]:
    """Points each tensor at its new value for a while. Its own memory is never written to."""
    with ExitStack() as undo:
        for module in root.modules():  # it may cache what it makes of its weights
            undo.callback(_reset_attributes, module, dict(vars(module)))
        for tensor, value in values:
            undo.callback(setattr, tensor, "data", tensor.data)
            tensor.data = value.to(tensor.device)
        yield


def _reset_attributes(module: Any, attributes: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)
