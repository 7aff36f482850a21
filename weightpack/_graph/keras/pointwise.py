"""Rows for activations, and for other layers that treat each element alone."""

import re
from dataclasses import replace

from weightpack._dialects.keras.config import dig
from weightpack._graph.activations import ACTIVATIONS
from weightpack._graph.keras.calls import Call, Flow, as_array
from weightpack._graph.ops import Edge

_SPELLINGS = {"swish": "silu", "hard_swish": "hard_silu", "softmax_v2": "softmax"}
_SOFTMAXES = {"softmax": "Softmax", "log_softmax": "LogSoftmax"}
_FRAMEWORK_MODULE = re.compile(r"(tf_)?keras\b|tensorflow\b")
_MASKED_LOGIT = -1e9


def function_name(call: Call, key: str, default: str) -> str:
    """An activation that the settings name, in our word for it."""
    name = call.get(key, default)
    if dig(name, "class_name") == "function" and _FRAMEWORK_MODULE.match(str(dig(name, "module"))):
        name = dig(name, "config")
    name = _SPELLINGS.get(str(name), str(name))
    if name not in (*ACTIVATIONS, *_SOFTMAXES, "leaky_relu"):
        raise call.unhandled(key)
    return "hard_sigmoid_keras2" if name == "hard_sigmoid" and not call.is_keras3 else name


def applied(call: Call, function: str, x: Edge, slope: float = 0.2) -> Edge:
    if function in _SOFTMAXES:
        return call.compound(_SOFTMAXES[function], {"x": x})
    if function == "leaky_relu":
        return call.compound("Activation", {"x": x}, function=function, slope=slope)
    return x if function == "linear" else call.compound("Activation", {"x": x}, function=function)


def activated(call: Call, x: Flow) -> Flow:
    """Applies the `activation` in a layer's settings, which may be a layer itself."""
    given = call.get("activation")
    if isinstance(dig(given, "config"), dict):
        inner = call.inner_layer(given)
        if inner.class_name not in ("ReLU", "LeakyReLU", "ELU", "Softmax", "Activation"):
            raise call.unhandled("activation")
        return call.lowering.call_inner(call, inner, x)[0]
    return x.then(applied(call, function_name(call, "activation", "linear"), x.edge))


def activation(call: Call) -> Flow:
    return activated(call, call.floats())


def relu(call: Call) -> Flow:
    x, slope = call.floats(), call.number("negative_slope", 0)
    threshold = call.number("threshold", 0)
    ceiling = None if call.get("max_value") is None else call.number("max_value")
    if (slope, threshold, ceiling) == (0, 0, 6):
        return x.then(applied(call, "relu6", x.edge))
    if threshold:
        below = call.op("Mul", call.op("Sub", x.edge, threshold), slope)
        y = call.op("SelectV2", call.op("Greater", x.edge, threshold), x.edge, below)
    else:
        y = applied(call, "leaky_relu" if slope else "relu", x.edge, slope)
    return x.then(y if ceiling is None else call.op("Minimum", y, ceiling))


def thresholded_relu(call: Call) -> Flow:
    x = call.floats()
    is_above = call.op("Greater", x.edge, call.number("theta", 1))
    return x.then(call.op("SelectV2", is_above, x.edge, 0.0))


def leaky_relu(call: Call) -> Flow:
    x = call.floats()
    return x.then(applied(call, "leaky_relu", x.edge, call.number("negative_slope alpha", 0.3)))


def elu(call: Call) -> Flow:
    x, alpha = call.floats(), call.number("alpha", 1)
    y = applied(call, "elu", x.edge)
    if alpha != 1:
        y = call.op("SelectV2", call.op("Greater", x.edge, 0.0), y, call.op("Mul", y, alpha))
    return x.then(y)


def prelu(call: Call) -> Flow:
    x = call.floats()
    call.ignore("shared_axes")  # alpha's shape has them
    return x.then(call.compound("PRelu", {"x": x.edge, **call.weights(alpha=(-1,))}))


def softmax(call: Call) -> Flow:
    x = call.floats()
    mask = call.mask(x)
    logits = x.edge if mask is None else call.op("SelectV2", mask, x.edge, _MASKED_LOGIT)
    y = call.compound("Softmax", {"x": logits}, axis=call.axis())
    return x.then(call.op("SelectV2", mask, y, 0.0) if mask and call.is_keras3 else y)


def identity(call: Call) -> Flow:
    x = call.tensor()
    call.ignore_all()
    return x


def random_in_training(call: Call) -> Flow:
    call.refuse_training()
    x = call.floats()
    call.ignore_all()
    call.ignore_tensors()  # the state of a random generator
    return x.then(call.op("Identity", x.edge, in_training=call.class_name))


def dropout(call: Call) -> Flow:
    x, rate, noise = call.tensor(), call.number("rate"), {}
    if rate:
        call.refuse_training()
    if call.class_name.startswith("Spatial"):
        ones = (1,) * int(call.class_name[-2])
        noise["noise_shape"] = (None, None, *ones) if call.channels_first else (None, *ones, None)
        call.ignore("noise_shape")
    elif isinstance(shape := call.get("noise_shape"), list):
        noise["noise_shape"] = tuple(size if type(size) is int else None for size in shape)
    call.ignore_tensors()
    return x.then(call.compound("Dropout", {"x": x.edge}, rate=rate, **noise))


def masking(call: Call) -> Flow:
    x = call.floats()
    differs = call.op("NotEqual", x.edge, call.number("mask_value", 0))
    mask = call.op("Any", differs, -1, keep_dims=False)
    y = call.op("SelectV2", call.op("ExpandDims", mask, -1), x.edge, 0.0)
    return replace(x, edge=y, mask=mask)


def rescaling(call: Call) -> Flow:
    x = call.floats()
    y = x.edge
    for key, type, neutral in (("scale", "Mul", 1), ("offset", "AddV2", 0)):
        if ((value := as_array(call.get(key, neutral), "float32")) != neutral).any():
            y = call.op(type, y, value)
    return Flow(y, x.rank, x.mask if call.is_keras3 else None)


def layer_scale(call: Call) -> Flow:
    """ConvNeXt's."""
    x = call.floats()
    call.ignore("init_values")
    gamma = call.weights(gamma=(call.size("projection_dim"),))["gamma"]
    return Flow(call.op("Mul", x.edge, gamma), x.rank)
