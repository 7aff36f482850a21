"""Dense layers and embeddings. A neutral kernel is a matrix of inputs by outputs.

A general dense layer, such as `EinsumDense`, has more axes. The first `input_axes` of them are the
inputs, or the last if `outputs_first` is set. Zero says that the layer is no matrix product.
"""

import math

from weightpack._model.kinds.conversion import BIAS, KERNEL, Conversion, Parts
from weightpack._model.layers import Settings
from weightpack._model.values import Value, squeezed

# The empty word is for a layer's only variable, which TF1 may name for the layer itself.
_WORDS = {"kernel": f"{KERNEL} ", "bias": BIAS}
_TABLE = {"table": "embeddings embedding weight weights "}
_NO_MATRIX = "the einsum's equation or bias is not that of a dense layer: give a transform"


def _input_axes(parts: Parts, settings: Settings) -> int | None:
    """How many of the kernel's axes are inputs. None unless it is a general dense layer's."""
    kernel, bias = parts["kernel"].shape, parts["bias"].shape
    if len(kernel) <= 2:
        return None
    if "input_axes" in settings:
        return int(settings["input_axes"])
    if len(squeezed(bias)) > 1 and kernel[-len(bias) :] == bias:
        return len(kernel) - len(bias)
    fitting = (n for n in range(1, len(kernel)) if math.prod(kernel[:n]) == settings.get("inputs"))
    return next(fitting, None) if settings.get("einsum") else None


def _matrix(kernel: Value, input_axes: int, outputs_first: bool) -> Value:
    rows = kernel.shape[: -input_axes if outputs_first else input_axes]
    matrix = kernel.reshaped((math.prod(rows), -1))
    return matrix.transposed() if outputs_first else matrix


def _from_tf(parts: Parts, settings: Settings) -> dict[str, Value]:
    kernel, bias, is_turned = parts["kernel"], parts["bias"], bool(settings.get("outputs_first"))
    if settings.get("input_axes") == 0:
        return {"kernel": kernel.refused(_NO_MATRIX)}
    if axes := _input_axes(parts, settings):
        flat = bias.reshaped((-1,)) if len(bias.shape) > 1 else bias
        return {"kernel": _matrix(kernel, axes, is_turned), "bias": flat}
    return {"kernel": kernel.transposed() if is_turned else kernel.with_rank(2)}


def _unflattened(made: Parts, saved: Parts, live: Parts, settings: Settings) -> dict[str, Value]:
    """Reshapes a matrix to the live kernel's axes. Refuses if the source's were different."""
    kernel, bias, shape = made["kernel"], made["bias"], live["kernel"].shape
    axes, is_turned = int(settings.get("input_axes", 1)), bool(settings.get("outputs_first"))
    if not axes:
        return {"kernel": kernel.refused(_NO_MATRIX)}
    if len(shape) <= 2:
        return {"kernel": kernel.transposed()} if is_turned else {}
    theirs = squeezed(saved["kernel"].shape)
    if len(theirs) > 2 and len(squeezed(shape)) > 2 and theirs != squeezed(shape):
        kernel = kernel.refused(f"expected shape {shape}, found {saved['kernel'].shape}")
    matrix = _matrix(live["kernel"], axes, is_turned).shape
    kernel = kernel.expecting(kernel.shape == matrix, f"{matrix[0]} inputs by {matrix[1]} outputs")
    if bias.shape == matrix[1:] == (math.prod(live["bias"].shape),) != live["bias"].shape:
        bias = bias.reshaped(live["bias"].shape)
    return {"kernel": (kernel.transposed() if is_turned else kernel).reshaped(shape), "bias": bias}


def _from_torch(parts: Parts, settings: Settings) -> dict[str, Value]:
    kernel = parts["kernel"]
    if set(kernel.shape[2:]) == {1}:  # a convolution's, of size 1
        kernel = kernel.reshaped(kernel.shape[:2])
    return _to_torch(Parts(kernel=kernel.with_rank(2)), settings)


def _to_torch(parts: Parts, settings: Settings) -> dict[str, Value]:
    kernel = parts["kernel"]
    return {"kernel": kernel if settings.get("inputs_first") else kernel.transposed()}


CONVERSIONS = (
    Conversion("dense", ("tf", "flax"), _WORDS, _from_tf, refit=_unflattened),
    Conversion("dense", ("torch",), _WORDS, _from_torch, _to_torch),
    Conversion("embedding", ("tf", "torch", "flax"), _TABLE),
)
