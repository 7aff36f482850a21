"""Given an example, a restore compares the target with the source's own graph."""

import numpy as np
import pytest

import weightpack as wp

torch = pytest.importorskip("torch")
keras = pytest.importorskip("keras")
tf = pytest.importorskip("tensorflow")
nn, L, v1 = torch.nn, keras.layers, tf.compat.v1

PLANES = np.random.default_rng(0).normal(size=(4, 4, 4, 4)).astype(np.float32)
IMAGES = PLANES.transpose(0, 2, 3, 1)
ROWS = PLANES.reshape(-1, 4)[:8]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def saved(folder, model, scale=1.0):
    rng = np.random.default_rng(1)
    for weight in model.weights:
        values = rng.normal(size=tuple(weight.shape)) * 0.4 * scale
        weight.assign(np.abs(values) + 0.5 if "variance" in weight.name else values)
    model.save(folder / "model.keras")
    return folder / "model.keras"


def convnet(pool=L.MaxPooling2D, front=()):
    layers = [L.Conv2D(4, 3, padding="same", activation="relu", name="conv")]
    layers += [L.BatchNormalization(name="norm"), pool(2), L.Flatten()]
    return keras.Sequential(
        [keras.Input((4, 4, 4)), *front, *layers, L.Dense(3, "softmax", name="fc")]
    )


def port(*end, pool=nn.MaxPool2d, classes=3):
    layers = [nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(4, 1e-3), pool(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, classes), *end)


def restore(source, module, example=PLANES, **options):
    return wp.torch.restore(source, module, match="infer", example=example, **options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("source"), convnet())


@pytest.mark.parametrize(
    "end", [nn.Softmax(1), nn.Identity(), nn.LogSoftmax(1), Apply(lambda x: x.argmax(1))]
)
def test_a_right_port_passes_though_both_layouts_fit(source, end):
    report = restore(source, port(end))
    assert report.checked < 1e-5
    assert "in the outputs" in str(report)


@pytest.mark.parametrize("end", [Apply(lambda x: x.abs()), nn.Softmax(0), Apply(lambda x: 2 * x)])
def test_another_ending_is_refused(source, end):
    with pytest.raises(wp.RestoreError, match="layers agree and the outputs do not"):
        restore(source, port(end))


def test_a_wrong_port_is_refused_and_left_as_it_was(source):
    module = port(pool=nn.AvgPool2d)
    adam = torch.optim.Adam(module.parameters())
    module(torch.tensor(PLANES)).sum().backward()
    adam.step()
    before, seeds = wp.torch.capture(module, adam), torch.get_rng_state()
    with pytest.raises(wp.RestoreError, match=r"first at '5'(.|\n)*between '2' and it.*pooling"):
        restore(source, module, optimizer=adam, reset_optimizer=True)
    assert wp.diff(before, wp.torch.capture(module, adam)).equal
    assert module.training
    assert torch.equal(seeds, torch.get_rng_state())
    assert restore(source, module, check=False).checked is None
    with pytest.warns(wp.WeightpackWarning, match="first at '5'"):
        assert restore(source, module, strict=False).checked > 0.01


def test_keras_is_checked_and_left_as_it_was(source):
    assert wp.keras.restore(source, convnet(), example=IMAGES).checked < 1e-5
    model = convnet(L.AveragePooling2D)
    before = wp.keras.capture(model)
    with pytest.raises(wp.RestoreError, match="first at 'fc'"):
        wp.keras.restore(source, model, example=IMAGES)
    assert wp.diff(before, wp.keras.capture(model)).equal


def test_a_port_may_lack_the_front_end_but_not_have_another(tmp_path):
    source = saved(tmp_path, convnet(front=[L.Rescaling(0.25, name="rescale")]))
    report = restore(source, port())
    assert report.checked < 1e-5
    assert "rescale" in str(report)
    with pytest.raises(wp.RestoreError, match=r"first at '1\.0'"):
        restore(source, nn.Sequential(Apply(lambda x: x / 3), port()))


def test_a_port_may_lack_the_head_or_have_a_new_one(source):
    assert restore(source, port()[:4]).checked < 1e-5
    names = {"conv": "0", "norm": "2", "fc": "5"}
    report = wp.torch.restore(source, port(classes=7), rename=names, example=PLANES, strict=False)
    assert report.checked < 1e-5
    assert "2 layers, no output" in str(report)
    report = wp.torch.restore(source, port(classes=7), rename=names, example=PLANES, resize="5")
    assert "2 layers, no output" in str(report)


def test_half_precision_passes(source):
    report = restore(wp.edit(source, dtype="bfloat16"), port().bfloat16())
    assert 1e-5 < report.checked < 0.03


def test_saturated_outputs_hide_no_mistake(tmp_path):
    model = keras.Sequential([keras.Input((4,)), L.Dense(5), L.Dense(2, "softmax", name="head")])
    source = saved(tmp_path, model)
    model.layers[1].bias.assign([60.0, 0.0])
    model.save(source)

    def module(factor):
        return nn.Sequential(
            nn.Linear(4, 5), Apply(lambda x: x * factor), nn.Linear(5, 2), nn.Softmax(1)
        )

    assert restore(source, module(1), ROWS).checked < 1e-5
    with pytest.raises(wp.RestoreError, match="first at '2'"):
        restore(source, module(2), ROWS)


def test_several_inputs_in_another_order_and_time_major(tmp_path):
    words, side = keras.Input((4, 4)), keras.Input((4,))
    joined = L.Concatenate()([L.LSTM(3)(words), side])
    source = saved(tmp_path, keras.Model([words, side], L.Dense(2)(joined)))

    class Port(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.lstm, self.fc, self.step = nn.LSTM(4, 3), nn.Linear(7, 2), step

        def forward(self, side, words):
            return self.fc(torch.cat([self.lstm(words)[0][self.step], side], 1))

    example = {"side": ROWS[:4], "words": PLANES[1]}
    assert restore(source, Port(-1), example).checked < 1e-5
    with pytest.raises(wp.RestoreError, match="first at 'fc'"):
        restore(source, Port(0), example)


def training_graph():
    """Flat images from an iterator, with dropout and a loss."""
    data = tf.data.Dataset.from_tensor_slices((IMAGES.reshape(4, -1), [0, 1, 2, 0])).batch(2)
    x, labels = v1.data.make_one_shot_iterator(data).get_next()
    x = tf.nn.conv2d(
        tf.reshape(x, (-1, 4, 4, 4)), v1.get_variable("c/kernel", (3, 3, 4, 5)), 1, "SAME"
    )
    x = v1.nn.dropout(tf.reduce_mean(tf.nn.relu(x), (1, 2)), v1.placeholder(tf.float32, (), "keep"))
    logits = x @ v1.get_variable("fc/kernel", (5, 3))
    loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_mean(loss))


def test_a_training_graph_is_compared_before_its_loss(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        training_graph()
        session.run(v1.global_variables_initializer())
        source = v1.train.Saver().save(session, str(tmp_path / "model"))
        report = wp.tf.restore(source, session, example=IMAGES, match="name")
        assert report.checked is None
        assert "a session" in str(report)

    def module(pool, *end):
        conv, fc = nn.Conv2d(4, 5, 3, padding=1, bias=False), nn.Linear(5, 3, bias=False)
        return nn.Sequential(conv, nn.ReLU(), Apply(lambda x: pool(x, (2, 3))), fc, *end)

    assert restore(source, module(torch.mean)).checked < 1e-5
    assert restore(source, module(torch.mean, nn.Softmax(1))).checked < 1e-5
    with pytest.raises(wp.RestoreError, match="first at '3'"):
        restore(source, module(torch.amax))


def test_the_report_says_why_nothing_was_compared(source, tmp_path):
    layers = [L.Dense(5), L.Lambda(lambda x: x * 2), L.Dense(2)]
    custom = saved(tmp_path, keras.Sequential([keras.Input((4,)), *layers]))
    report = restore(custom, nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 2)), ROWS)
    assert report.checked is None
    assert "Lambda" in str(report)
    report = restore(source, port()[:4], np.tile(PLANES, 2))
    assert "(4, 4, 4, 8)], and it takes [(None, 4, 4, 4)]" in str(report)
    report = wp.torch.restore(port().state_dict(), port(), example=PLANES)
    assert report.checked is None
    assert "no graph" in str(report)


def test_a_deep_transformer_passes_and_a_lost_shortcut_does_not(tmp_path):
    x = inputs = keras.Input((4, 4))
    for n in range(12):
        x = L.LayerNormalization(epsilon=1e-5, name=f"norm_{n}")(
            x + L.MultiHeadAttention(2, 2, name=f"attention_{n}")(x, x)
        )
    source = saved(tmp_path, keras.Model(inputs, x))

    class Block(nn.Module):
        def __init__(self, has_shortcut):
            super().__init__()
            self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
            self.norm, self.has_shortcut = nn.LayerNorm(4), has_shortcut

        def forward(self, x):
            return self.norm(x * self.has_shortcut + self.attention(x, x, x)[0])

    assert restore(source, nn.Sequential(*map(Block, [True] * 12)), PLANES[0]).checked < 1e-4
    with pytest.raises(wp.RestoreError, match=r"first at '1\.(attention|norm)'"):
        restore(source, nn.Sequential(*(Block(n != 1) for n in range(12))), PLANES[0])


def test_a_tf_module_is_checked(tmp_path):
    layers = [L.Dense(5, "tanh", use_bias=False, name="a"), L.Dense(2, use_bias=False, name="b")]
    source = saved(tmp_path, keras.Sequential([keras.Input((4,)), *layers]))

    class Net(tf.Module):
        def __init__(self, activation):
            self.activation = activation
            self.first, self.second = tf.Variable(tf.zeros((4, 5))), tf.Variable(tf.zeros((5, 2)))

        def __call__(self, x):
            return self.activation(x @ self.first) @ self.second

    options = {"rename": {"a/kernel": "first", "b/kernel": "second"}, "example": ROWS}
    assert wp.tf.restore(source, Net(tf.tanh), **options).checked < 1e-5
    with pytest.raises(wp.RestoreError, match="differs from"):
        wp.tf.restore(source, wrong := Net(tf.nn.relu), **options)
    assert not wrong.first.numpy().any()
