"""Records what the layers of a Keras model or a `tf.Module` take and give."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from weightpack._core.contents import Contents
from weightpack._traces.recording import Facts, Recorder
from weightpack._tracked import running
from weightpack._tracked.variables import inherits
from weightpack._tracked.walk import is_layer


def recorded(
    model: Any, weights: Contents, lineages: Mapping[str, Sequence[Any]], example: Any
) -> Contents:
    layers: dict[int, Any] = {}
    paths: dict[int, str] = {}
    for name, lineage in lineages.items():
        for depth, layer in enumerate(lineage):
            layers[id(layer)] = layer
            inner = "/".join(name.split("/")[: depth - len(lineage)])
            paths.setdefault(id(layer), inner if depth and inner else _own_name(layer))

    def facts_of(layer: Any) -> Facts:
        path = paths[id(layer)]
        return Facts(
            layer.name if is_layer(layer) else path,
            path,
            getattr(layer, "epsilon", None),
            is_attention=inherits(layer, "MultiHeadAttention"),
            is_opaque=inherits(layer, "RNN", "Bidirectional", "TimeDistributed"),
        )

    recorder = Recorder(weights, lineages, facts_of)
    with ExitStack() as undo:
        for layer in layers.values():
            _watch_activation(layer, recorder, undo)
        running.run(model, example, recorder)
    return recorder.contents()


def _own_name(layer: Any) -> str:
    return str(getattr(layer, "name", type(layer).__name__))


def _watch_activation(layer: Any, recorder: Recorder, undo: ExitStack) -> None:
    """Records a layer's output before its own activation too, to compare with PyTorch's."""
    activation = vars(layer).get("activation")
    name = getattr(activation, "__name__", type(activation).__name__)
    is_fused = inherits(layer, "Dense", "EinsumDense") or hasattr(layer, "kernel_size")
    if not is_fused or not callable(activation) or name == "linear" or hasattr(layer, "state_size"):
        return

    def watched(values: Any) -> Any:
        recorder.activated(name, values, activated := activation(values))
        return activated

    undo.callback(vars(layer).update, activation=activation)
    vars(layer)["activation"] = watched
