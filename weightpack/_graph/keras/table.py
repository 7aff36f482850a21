"""A row for each class of layer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from weightpack._dialects.keras import counters
from weightpack._graph.keras import (
    attention,
    dense,
    functions,
    merges,
    node_defs,
    pointwise,
    recurrent,
    spatial,
)
from weightpack._graph.keras.calls import Call, Flow, Unhandled
from weightpack._graph.keras.configs import Layer

_Config = dict[str, Any]


class Row(NamedTuple):
    lower: Callable[[Call], Flow | list[Flow]]
    has_variables: Callable[[_Config], bool | None] = lambda config: False
    """Files have no place for a layer without any, so this tells whose each place is."""


def _always(config: _Config) -> bool:
    return True


def _is_affine(config: _Config) -> bool:
    return bool(
        config.get("scale", True) or config.get("center", True) or config.get("rms_scaling")
    )


def _is_scaled(config: _Config) -> bool:
    return bool(config.get("use_scale", True)) or config.get("score_mode") == "concat"


def _python_code(call: Call) -> Flow:
    raise Unhandled("(its code is not run)" if call.class_name == "Lambda" else "")


def _spatial(count: int) -> dict[str, Row]:
    return {
        f"Conv{count}D": Row(partial(spatial.convolution, count), _always),
        f"Conv{count}DTranspose": Row(partial(spatial.transposed, count), _always),
        f"DepthwiseConv{count}D": Row(partial(spatial.depthwise, count), _always),
        f"SeparableConv{count}D": Row(partial(spatial.separable, count), _always),
        f"MaxPooling{count}D": Row(partial(spatial.pool, "max", count)),
        f"AveragePooling{count}D": Row(partial(spatial.pool, "average", count)),
        f"GlobalMaxPooling{count}D": Row(partial(spatial.global_pool, "Max", count)),
        f"GlobalAveragePooling{count}D": Row(partial(spatial.global_pool, "Mean", count)),
        f"ZeroPadding{count}D": Row(partial(spatial.zero_padding, count)),
        f"Cropping{count}D": Row(partial(spatial.cropping, count)),
        f"UpSampling{count}D": Row(partial(spatial.upsampling, count)),
        f"SpatialDropout{count}D": Row(pointwise.dropout),
    }


_RANDOM_IN_TRAINING = """
    AlphaDropout GaussianDropout GaussianNoise StochasticDepth AugMix CutMix MixUp RandAugment
    RandomBrightness RandomColorDegeneration RandomColorJitter RandomContrast RandomElasticTransform
    RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomHeight RandomHue RandomInvert
    RandomPerspective RandomPosterization RandomRotation RandomSaturation RandomSharpness
    RandomShear RandomTranslation RandomWidth RandomZoom
"""

ROWS: dict[str, Row] = {
    "InputLayer": Row(pointwise.identity),
    "Identity": Row(pointwise.identity),
    "ActivityRegularization": Row(pointwise.identity),
    "Lambda": Row(_python_code),
    "Dense": Row(dense.dense, _always),
    "EinsumDense": Row(dense.einsum_dense, _always),
    "Embedding": Row(dense.embedding, _always),
    "BatchNormalization": Row(dense.batch_norm, _always),
    "BatchNormalizationV1": Row(dense.batch_norm, _always),
    "SyncBatchNormalization": Row(dense.batch_norm, _always),
    "LayerNormalization": Row(dense.layer_norm, _is_affine),
    "RMSNormalization": Row(dense.layer_norm, _always),
    "GroupNormalization": Row(dense.group_norm, _is_affine),
    "Addons>GroupNormalization": Row(dense.group_norm, _is_affine),
    "UnitNormalization": Row(dense.unit_norm),
    "Normalization": Row(dense.normalization, lambda config: config.get("mean") is None),
    "Activation": Row(pointwise.activation),
    "ReLU": Row(pointwise.relu),
    "LeakyReLU": Row(pointwise.leaky_relu),
    "ThresholdedReLU": Row(pointwise.thresholded_relu),
    "ELU": Row(pointwise.elu),
    "PReLU": Row(pointwise.prelu, _always),
    "Softmax": Row(pointwise.softmax),
    "Masking": Row(pointwise.masking),
    "Rescaling": Row(pointwise.rescaling),
    "LayerScale": Row(pointwise.layer_scale, _always),
    "Dropout": Row(pointwise.dropout),
    **dict.fromkeys(_RANDOM_IN_TRAINING.split(), Row(pointwise.random_in_training)),
    **_spatial(1),
    **_spatial(2),
    **_spatial(3),
    "Resizing": Row(spatial.resizing),
    "CenterCrop": Row(spatial.center_crop),
    "Flatten": Row(spatial.flatten),
    "Reshape": Row(spatial.reshape),
    "Permute": Row(spatial.permute),
    "RepeatVector": Row(spatial.repeat_vector),
    "Add": Row(partial(merges.elementwise, "AddV2")),
    "Subtract": Row(partial(merges.elementwise, "Sub")),
    "Multiply": Row(partial(merges.elementwise, "Mul")),
    "Maximum": Row(partial(merges.elementwise, "Maximum")),
    "Minimum": Row(partial(merges.elementwise, "Minimum")),
    "Average": Row(merges.average),
    "Concatenate": Row(merges.concatenate),
    "Dot": Row(merges.dot),
    "CustomScaleLayer": Row(merges.scaled_sum),
    "MultiHeadAttention": Row(attention.multi_head, _always),
    "GroupQueryAttention": Row(attention.multi_head, _always),
    "GroupedQueryAttention": Row(attention.multi_head, _always),
    "Attention": Row(attention.single_head, _is_scaled),
    "AdditiveAttention": Row(attention.single_head, _is_scaled),
    **dict.fromkeys(
        ("LSTM", "GRU", "SimpleRNN", "CuDNNLSTM", "CuDNNGRU", "RNN"),
        Row(recurrent.recurrent, _always),
    ),
    "Bidirectional": Row(recurrent.bidirectional, _always),
    "TimeDistributed": Row(recurrent.time_distributed),
    "TFOpLambda": Row(functions.tf_function),
    "SlicingOpLambda": Row(functions.tf_function),
    "TensorFlowOpLayer": Row(node_defs.op_layer),
}
_UNKNOWN = Row(_python_code, lambda config: None)


def row_of(layer: Layer) -> Row:
    if layer.is_custom:
        return _UNKNOWN
    if layer.is_operation:
        if function := functions.FUNCTIONS.get(counters.snake_case(layer.class_name)):
            return Row(function)
        return ROWS.get(layer.class_name, Row(_python_code))
    return ROWS.get(layer.class_name, _UNKNOWN)


def has_variables(layer: Layer) -> bool | None:
    """None for a class that we don't know."""
    return row_of(layer).has_variables(layer.config)
