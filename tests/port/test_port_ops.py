"""Each rule gives TensorFlow's outputs, at sizes other than those that the port has tried."""

import numpy as np
import pytest
import tensorflow as tf
from helpers import random, refused, session
from hypothesis import given, settings
from hypothesis import strategies as st
from porting import assert_like, ported

torch = pytest.importorskip("torch")
tf1 = tf.compat.v1
IMAGES = [random(5, 13, 10, 4), random(1, 6, 7, 4, seed=1)]


def weight(*shape, name="kernel"):
    return tf1.Variable(random(*shape, seed=sum(shape)) / 2, name=name)


def size(x, axis):
    return tf.shape(x)[axis]


def whole(x):
    return tf.cast(x * 5, tf.int32)


def check(folder, build, examples=IMAGES, shape=(None, None, None, 4), tolerance=1e-4, **keywords):
    with session() as live:
        x = tf1.placeholder(examples[0].dtype, shape, "x")
        outputs = [tf.identity(y, f"y{n}") for n, y in enumerate(tf.nest.flatten(build(x)))]
        names = [y.op.name for y in outputs]
        live.run(tf1.global_variables_initializer())
        frozen = tf1.graph_util.convert_variables_to_constants(live, live.graph_def, names)
        (folder / "g.pb").write_bytes(frozen.SerializeToString())
        cases = [([each], live.run(outputs, {x: each})) for each in examples]
    model = ported(folder / "g.pb", folder / "port", outputs=names, **keywords)
    assert_like(model, cases, folder / "port", tolerance)


def each_of(names, *operands):
    return [getattr(tf.math, name)(*operands) for name in names.split()]


OPS = {
    "unary": lambda x: each_of(
        "abs sign square exp expm1 sin cos sinh cosh atan asinh floor ceil round rint erf erfc "
        "negative is_nan is_inf is_finite sigmoid tanh softplus softsign", x
    ),
    "positive": lambda x: each_of(
        "sqrt rsqrt log log1p tan asin acos atanh reciprocal", tf.sigmoid(x) * 0.8 + 0.1
    ),
    "binary": lambda x: [
        each_of(
            "add subtract multiply divide maximum minimum less greater_equal not_equal atan2 "
            "squared_difference divide_no_nan multiply_no_nan xdivy xlogy xlog1py pow", a, b
        )
        for y in [tf.sigmoid(x) + 1]
        for a, b in ((y, 2.0), (tf.constant(2.0), y), (y, y[0, 0, 0]))
    ],
    "whole": lambda x: [
        whole(x) // 3, whole(x) % 3, tf.truncatemod(whole(x), 3), tf1.div(whole(x), 2),
        tf.bitwise.bitwise_xor(whole(x), 5), (x > 0) & ~(x > 1) | (x < -1),
    ],
    "broadcast": lambda x: [
        x * random(4), x + weight(1, 1, 1, 4), x[..., 0] + random(1, 1, 1, 1), x * x[0, :, :, :1],
        x - random(2, 1, 1, 1, 4), tf.add_n([x, x, x * x]), tf.nn.bias_add(x, weight(4)),
        tf.broadcast_to(x[:, :1], tf.shape(x)), tf.reduce_mean(x) * weight(1, 3),
    ],
    "choices": lambda x: [
        tf.where(x > 0, x, 0.5), tf1.where(x[:, 0, 0, 0] > 0, x, -x), tf.clip_by_value(x, -0.5, 1),
        tf.where(size(x, 1) > 8, x, -x), tf1.where(size(x, 1) > 8, x, -x),
        tf.raw_ops.ClipByValue(t=x, clip_value_min=-1.0, clip_value_max=tf.reduce_max(x) / 2),
    ],
    "activations": lambda x: [
        tf.nn.relu6(x), tf.nn.elu(x), tf.nn.selu(x), tf.nn.leaky_relu(x, 0.3), tf.nn.gelu(x),
        tf.nn.silu(x), tf.nn.softmax(x), tf.nn.log_softmax(x, 1), tf.nn.lrn(x, 1, 2.0, 0.3, 0.7),
    ],
    "reductions": lambda x: [
        each_of("reduce_sum reduce_mean reduce_max reduce_min", x, [1, -1]),
        each_of("argmax argmin cumsum cumprod", x, 2), tf.reduce_prod(x, 3, True),
        each_of("reduce_any reduce_all", x > 0, [0, 3]), tf.cumsum(x, 1, True, True),
        tf.math.top_k(tf.nn.relu(x), 3), tf.nn.l2_loss(x), tf.nn.l2_normalize(x, -1),
    ],
    "losses": lambda x: [
        tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(-x), x),
        tf.nn.sparse_softmax_cross_entropy_with_logits(tf.argmin(x, -1), x),
    ],
    "joins": lambda x: [
        tf.concat([x, x * 2], 1), tf.stack([x, -x], 2), tf.stack([x, -x], -1), tf.split(x, 2, -1),
        tf.split(x, [1, -1], 3), tf.split(x, [2, -1], 1), tf.unstack(x, axis=3),
        tf.tile(x, [1, 2, 1, 3]), tf.reverse(x, [1, 3]), tf.roll(x, [1, -2], [1, 3]),
    ],
    "slices": lambda x: [
        x[:, 1:-1, ::2], x[..., ::-1], x[:, -1], x[:, None, ..., 1], x[:, : size(x, 1) // 2],
        tf.slice(x, [0, 1, 0, 1], [-1, -1, 3, 2]), tf.slice(x, [0, size(x, 1) % 2, 0, 0], [-1] * 4),
    ],
    "clipped": lambda x: x / tf.cast(size(x[:, :10], 1), tf.float32),
    "pads": lambda x: [
        tf.pad(x, pairs, mode, constant_values=1.5 * (mode == "CONSTANT"))
        for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")
        for pairs in ([[0, 0], [1, 2], [3, 0], [0, 0]], [[0, 0], [1, 1], [0, 0], [0, 1]])
    ],
    "gathers": lambda x: [
        tf.gather(x, [[2, 0]], axis=3), tf.gather(x, 1, axis=1), tf.one_hot(whole(x), 3, axis=1),
        tf.gather(x, tf.argmax(x, 2), batch_dims=2), tf.gather(weight(4, 3), tf.argmax(x, -1)),
        tf.gather_nd(x, tf.stack([tf.range(size(x, 0)), tf.argmax(x[:, :, 0, 0], 1, "int32")], 1)),
    ],
    "made": lambda x: [
        tf.fill(tf.shape(x), 2.0), tf.fill([size(x, 0), 2], tf.reduce_max(x)), tf.zeros_like(x),
        tf.range(1, size(x, 1), 2), tf.eye(size(x, 2)), tf.linalg.diag_part(x), tf.size(x),
        tf.linalg.band_part(x, 1, 0), tf.cast(tf.shape(x), tf.float32), tf.reduce_max(tf.shape(x)),
    ],
    "reshapes": lambda x: [
        tf.reshape(x, [size(x, 0), -1]), tf.reshape(x, [-1, 4]), tf.transpose(x, [2, 0, 3, 1]),
        tf.reshape(x, [size(x, 0), size(x, 2), size(x, 1), 2, 2]), tf.expand_dims(x, 1),
        tf.squeeze(x[:, :1], 1), tf.nn.depth_to_space(tf.tile(x, [1, 1, 1, 2]), 2),
        tf.nn.space_to_depth(x[:, :4, :6], 2),
        tf.image.extract_patches(x, [1, 3, 2, 1], [1, 2, 2, 1], [1] * 4, "SAME"),
    ],
    "products": lambda x: [
        tf.matmul(x, x, transpose_b=True), tf.einsum("bhwc,bhvc->bwv", x, x), x @ weight(4, 3),
        tf.tensordot(x, weight(4, 2, 3), 1), tf.einsum("bhwc,cde->bhwde", x, weight(4, 3, 2)),
    ],
    "resizes": lambda x: [
        resize(x, to, **options)
        for resize in (tf1.image.resize_bilinear, tf1.image.resize_nearest_neighbor)
        for options in ({}, {"align_corners": True}, {"half_pixel_centers": True})
        for to in ([9, 17], tf.shape(x)[1:3] * 2, tf.shape(x)[1:3] // 2 * 4)
    ],
    "norms": lambda x: [
        normed(x, [1, 2, 3]), normed(x, [1]), normed(x, [3]),
        tf1.nn.fused_batch_norm(x, weight(4, name="gamma"), weight(4, name="beta"))[0],
    ],
    "dilated": lambda x: tf.nn.atrous_conv2d(x, weight(3, 3, 4, 2), 2, "SAME"),
}  # fmt: skip


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("is_turned", [False, True], ids=["channels_last", "channels_first"])
def test_ops(tmp_path, name, is_turned):
    def build(x):
        return OPS[name](tf.nn.max_pool2d(x, [1, 2], 1, "VALID") if is_turned else x)

    check(tmp_path, build, example=random(2, 16, 16, 4))


@pytest.mark.parametrize("option", ["align_corners", "half_pixel_centers"])
def test_cubic_resizing(tmp_path, option):
    def build(x):
        return tf1.image.resize_bicubic(x, tf.shape(x)[1:3] * 2, **{option: True})

    # TensorFlow rounds a position to 1/1024 of a pixel, and PyTorch does not.
    check(tmp_path, build, tolerance=5e-3 if option == "align_corners" else 1e-4)


PAIRS = st.tuples(st.integers(1, 4), st.integers(1, 4))


@settings(max_examples=15)
@given(PAIRS, PAIRS, st.sampled_from(["SAME", "VALID"]), st.booleans())
def test_windows(tmp_path_factory, window, strides, padding, is_free):
    def build(x):
        y = tf.nn.conv2d(x, weight(*window, 4, 3), strides, padding)
        return [
            tf.nn.conv2d_transpose(y, weight(*window, 4, 3), tf.shape(x), strides, padding),
            tf.nn.depthwise_conv2d(x, weight(*window, 4, 2), [1, *strides[:1] * 2, 1], padding),
            tf.nn.max_pool2d(x, window, strides, padding),
            tf.nn.avg_pool2d(x, window, strides, padding),
        ]

    folder = tmp_path_factory.mktemp("windows")
    if is_free:
        check(folder, build, example=random(2, 12, 12, 4))
    else:
        check(folder, build, IMAGES[:1], (None, 13, 10, 4))


def normed(x, axes):
    mean, variance = tf.nn.moments(x, axes, keepdims=True)
    gamma, beta = (weight(x.shape[-1], name=name) for name in ("gamma", "beta"))
    return gamma * (x - mean) / tf.sqrt(variance + 1e-3) + beta


def test_style_transfer(tmp_path):
    def build(x):
        for stride in (2, 1):
            x = tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT")
            x = tf.nn.relu(normed(tf.nn.conv2d(x, weight(3, 3, 4, 4), stride, "VALID"), [1, 2]))
        return tf.tanh(tf1.image.resize_images(x, tf.shape(x)[1:3] * 2))

    check(tmp_path, build)


@pytest.mark.parametrize("is_gathered", [False, True])
def test_language_model(tmp_path, is_gathered):
    def dense(x, width):
        flat = tf.reshape(x, [-1, x.shape[-1]]) @ weight(x.shape[-1], width)
        return tf.reshape(flat + weight(width, name="bias"), [size(x, 0), size(x, 1), width])

    def build(ids):
        table, (batch, length) = weight(11, 8, name="wte"), tf.unstack(tf.shape(ids))
        x = tf.gather(table, ids) if is_gathered else tf.one_hot(ids, 11) @ table
        x += tf.slice(weight(20, 8, name="wpe"), [0, 0], [length, -1])
        causal = tf.cast(tf.range(length)[:, None] >= tf.range(length), tf.float32)
        for layer in range(2):
            with tf.name_scope(f"h{layer}"):
                q, k, v = (
                    tf.transpose(tf.reshape(each, [batch, length, 2, 4]), [0, 2, 1, 3])
                    for each in tf.split(dense(normed(x, [-1]), 24), 3, 2)
                )
                logits = tf.matmul(q, k, transpose_b=True) / 2 * causal - 1e10 * (1 - causal)
                context = tf.transpose(tf.nn.softmax(logits) @ v, [0, 2, 1, 3])
                x += dense(tf.reshape(context, [batch, length, 8]), 8)
                x += dense(tf.nn.gelu(dense(normed(x, [-1]), 16), approximate=True), 8)
        return tf.matmul(x, table, transpose_b=True)

    ids = np.random.default_rng(0).integers(0, 11, (5, 7), np.int32)
    check(tmp_path, build, [ids, ids[:1, :1]], (None, None))


def test_sizes_stay_free_where_no_shape_is_stated(tmp_path):
    def build(x):
        return tf.nn.conv2d(x, weight(3, 3, 4, 2), 2, "SAME") / tf.cast(size(x, 1), tf.float32)

    check(tmp_path, build, shape=None, example=random(1, 8, 8, 4))


@pytest.mark.parametrize("flat", [tf.squeeze, lambda x: tf.reshape(x, [1, 4]) @ weight(4, 2)])
def test_a_batch_of_one(tmp_path, flat):
    check(tmp_path, lambda x: flat(tf.nn.avg_pool2d(x, 6, 6, "VALID")), IMAGES[1:], (1, 6, 7, 4))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda x: x * tf.cast(size(tf.where(x > 2), 0), tf.float32), "Where"),
        (lambda x: tf.reshape(x, [-1, 1 + whole(tf.reduce_max(x) / 9)]), "depends on the data"),
        (lambda x: tf.cast(x, tf.uint8) + 200, "wraps around"),
    ],
)
def test_what_made_up_values_would_hide_is_refused(tmp_path, build, cause):
    with refused(cause):
        check(tmp_path, build, [abs(IMAGES[1]) / 9])
