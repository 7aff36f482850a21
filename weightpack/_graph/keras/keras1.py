"""Keras 1's classes and settings, in the words of Keras 2."""

import re
from typing import Any

_CLASSES = {"Deconvolution2D": "Conv2DTranspose", "SeparableConvolution2D": "SeparableConv2D"}
_MERGES = {
    "sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum", "concat": "Concatenate",
    "dot": "Dot",
}  # fmt: skip
_KEYS = {
    "atrous_rate": "dilation_rate", "bias": "use_bias", "border_mode": "padding",
    "dropout_U": "recurrent_dropout", "dropout_W": "dropout", "filter_length": "kernel_size",
    "inner_activation": "recurrent_activation", "length": "size", "nb_filter": "filters",
    "p": "rate", "pool_length": "pool_size", "sigma": "stddev", "stride": "strides",
    "subsample": "strides", "subsample_length": "strides",
}  # fmt: skip
_KERNEL_SIZES = ("nb_row", "nb_col", "kernel_dim1", "kernel_dim2", "kernel_dim3")
_FOR_TRAINING = re.compile(r"(\w+_)?init|consume_less")


def upgraded(class_name: str, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    config = {_KEYS.get(k, k): v for k, v in config.items() if not _FOR_TRAINING.fullmatch(k)}
    if class_name == "Embedding":
        config.pop("dropout", None)
    elif "output_dim" in config:
        config["units"] = config.pop("output_dim")
    if sizes := [config.pop(key) for key in _KERNEL_SIZES if key in config]:
        config["kernel_size"] = sizes
    if order := config.pop("dim_ordering", None):
        config["data_format"] = "channels_first" if order == "th" else "channels_last"
    if class_name == "Merge" and "layers" not in config and str(config.get("mode")) in _MERGES:
        class_name = _MERGES[config["mode"]]
        own = {"Concatenate": ("axis", "concat_axis"), "Dot": ("axes", "dot_axes")}.get(class_name)
        config = {own[0]: config.get(own[1])} if own else {}
    return re.sub(r"^(Atrous)?Convolution", "Conv", _CLASSES.get(class_name, class_name)), config
