"""Weights that fit, in layers that compute something else: set right, or refused."""

import numpy as np
import pytest

import weightpack as wp

keras = pytest.importorskip("keras", minversion="3")
torch = pytest.importorskip("torch")
L, nn, F = keras.layers, torch.nn, torch.nn.functional

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(3, 6, 8, 2)).astype("f4")
CHW = torch.tensor(IMAGES).permute(0, 3, 1, 2)
CODES = RANDOM.normal(size=(3, 4)).astype("f4")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stack(shape, *layers, package=keras):
    return shuffled(package.Sequential([package.Input(shape), *layers]))


def shuffled(model):
    model.set_weights(
        [RANDOM.uniform(0.1, 0.6, w.shape) - 0.3 * (w.ndim > 1) for w in model.get_weights()]
    )
    return model


def chain(**layers):
    module = nn.Sequential()
    for name, layer in layers.items():
        module.add_module(name, layer)
    return module.eval()


class Coded(nn.ModuleDict):
    def __init__(self, code, **layers):
        super().__init__(layers)
        self.code = code
        self.eval()

    def forward(self, x):
        return self.code(self, x)


def assert_same(module, model, given=IMAGES):
    found = module(CHW if given is IMAGES else torch.tensor(given)).detach()
    found = found.movedim(1, -1) if found.ndim > 2 else found
    np.testing.assert_allclose(found, model(given), atol=1e-5)


def classifier(package=keras):
    layers = package.layers
    flat = layers.Flatten(), layers.BatchNormalization(name="bn"), layers.Dense(2, name="fc")
    conv = layers.Conv2D(3, 3, activation="relu", name="a")
    return stack((6, 8, 2), conv, layers.MaxPool2D(), *flat, package=package)


def classifier_layers():
    return {"a": nn.Conv2d(2, 3, 3), "bn": nn.BatchNorm1d(18, 1e-3), "fc": nn.Linear(18, 2)}


def sequential_classifier():
    a, bn, fc = classifier_layers().values()
    return chain(a=a, relu=nn.ReLU(), pool=nn.MaxPool2d(2), flat=nn.Flatten(), bn=bn, fc=fc)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_flatten_is_reordered_in_both_directions(package):
    package = pytest.importorskip(package)
    model, module, back = classifier(package), sequential_classifier(), classifier(package)
    wp.save(archive := "model.npz", wp.tf.capture(model))
    wp.torch.restore(archive, module)
    assert_same(module, model)
    wp.tf.restore(wp.torch.capture(module), back)
    assert_same(module, back)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1), (0, 3, 2, 1)])
def test_a_run_shows_how_forward_flattens(axes):
    def code(m, x):
        x = F.max_pool2d(F.relu(m.a(x)), 2).permute(axes).contiguous()
        return m.fc(m.bn(x.view(len(x), -1)))

    model, module = classifier(), Coded(code, **classifier_layers()).train()
    wp.torch.restore(wp.keras.capture(model), module)
    assert module.training and module.bn.num_batches_tracked == 0
    assert_same(module.eval(), model)


def test_a_flatten_that_nothing_shows_is_refused():
    model, module = classifier(), nn.ModuleDict(classifier_layers())
    with pytest.raises(wp.RestoreError, match=r"flatten.*example=.*transforms="):
        wp.torch.restore(wp.keras.capture(model), module)
    with pytest.raises(wp.RestoreError, match=r"flatten.*source does not say.*transforms="):
        wp.keras.restore(wp.torch.capture(module), model)
    wp.torch.restore(wp.torch.capture(sequential_classifier()), module)
    ours = {"fc.weight": np.transpose, "bn.*": lambda vector: vector}
    wp.torch.restore(wp.keras.capture(model), module, transforms=ours)
    np.testing.assert_array_equal(module.fc.weight.detach().T, model.layers[-1].kernel)


def test_a_subclassed_keras_model_is_run_too():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.a, self.fc = L.Conv2D(3, 3, name="a"), L.Dense(2, name="fc")

        def call(self, x):
            return self.fc(keras.ops.reshape(self.a(x), (-1, 72)))

    module, model = chain(a=nn.Conv2d(2, 3, 3), flat=nn.Flatten(), fc=nn.Linear(72, 2)), Net()
    model(IMAGES)
    wp.keras.restore(wp.torch.capture(module), model, example=IMAGES)
    assert_same(module, model)


def test_slots_follow_their_rows():
    model = stack((6, 8, 2), L.Conv2D(3, 3, name="a"), L.Flatten(), L.Dense(2, name="fc"))
    module = chain(a=nn.Conv2d(2, 3, 3), flat=nn.Flatten(), fc=nn.Linear(72, 2))
    model.compile(keras.optimizers.SGD(0.05, 0.9), "mse", run_eagerly=True)
    sgd = torch.optim.SGD(module.parameters(), 0.05, 0.9)
    model.train_on_batch(IMAGES, CODES[:, :2])
    wp.torch.restore(wp.keras.capture(model, model.optimizer), module, sgd)
    model.train_on_batch(IMAGES, CODES[:, :2])
    F.mse_loss(module(CHW), torch.tensor(CODES[:, :2])).backward()
    sgd.step()
    assert_same(module, model)


@pytest.mark.parametrize("is_sequential", [True, False])
def test_columns_before_a_reshape_to_an_image(is_sequential):
    def generator():
        flat = L.Dense(18, name="fc"), L.BatchNormalization(name="bn")
        return stack(
            (4,), *flat, L.Reshape((2, 3, 3)), L.Conv2DTranspose(2, 4, 2, "same", name="a")
        )

    fc, bn, a = nn.Linear(4, 18), nn.BatchNorm1d(18, 1e-3), nn.ConvTranspose2d(3, 2, 4, 2, 1)
    sequential = chain(fc=fc, bn=bn, image=nn.Unflatten(1, (3, 2, 3)), a=a)
    coded = Coded(lambda m, x: m.a(m.bn(m.fc(x)).view(-1, 3, 2, 3)), fc=fc, bn=bn, a=a)
    model, back = generator(), generator()
    wp.torch.restore(wp.keras.capture(model), sequential if is_sequential else coded)
    assert_same(coded, model, CODES)
    wp.keras.restore(wp.torch.capture(sequential), back)
    assert_same(coded, back, CODES)


def test_all_differences_come_with_their_lines():
    layers = L.Conv2D(3, 3, 2, "same", name="a"), L.BatchNormalization(name="bn"), L.ReLU()
    model = stack((6, 8, 2), *layers, L.Conv2D(2, 3, padding="same", dilation_rate=2, name="b"))
    a, bn, b = nn.Conv2d(2, 3, 3, 2, 1), nn.BatchNorm2d(3), nn.Conv2d(3, 2, 3, padding=1)
    module, before = chain(a=a, bn=bn, f=nn.Tanh(), b=b), a.weight.clone()
    with pytest.raises(wp.RestoreError) as refusal:
        wp.torch.restore(wp.keras.capture(model), module)
    assert torch.equal(a.weight, before)
    assert "ZeroPad2d((0, 1, 0, 1)), Conv2d(2, 3, 3, stride=2, padding=0)" in str(refusal.value)
    assert "BatchNorm2d(3, eps=0.001), ReLU()" in str(refusal.value)
    assert "Conv2d(3, 2, 3, padding=2, dilation=2)" in str(refusal.value)
    with pytest.warns(match="epsilon was 0.001"):
        wp.torch.restore(wp.keras.capture(model), module, strict=False)
    first = {"pad": nn.ZeroPad2d((0, 1, 0, 1)), "a": nn.Conv2d(2, 3, 3, stride=2, padding=0)}
    b = nn.Conv2d(3, 2, 3, padding=2, dilation=2)
    module = chain(**first, bn=nn.BatchNorm2d(3, eps=0.001), f=nn.ReLU(), b=b)
    wp.torch.restore(wp.keras.capture(model), module)
    assert_same(module, model)


@pytest.mark.parametrize("kernel", [2, 3, 4, 5])
@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv2D", "Conv2DTranspose"])
def test_padding_is_refused_just_where_the_outputs_differ(kind, kernel, stride):
    model = stack((6, 8, 2), getattr(L, kind)(3, kernel, stride, "same", name="a"))
    source, wanted = wp.keras.capture(model), np.asarray(model(IMAGES))
    sizes = (2, 3, kernel, stride)
    if kind == "Conv2D":
        pads = [
            (a, b, c, d) for a, b in [(0, 1), (1, 1), (2, 2)] for c, d in [(0, 0), (a, b), (1, 2)]
        ]
        ports = [chain(pad=nn.ZeroPad2d(pad), a=nn.Conv2d(*sizes)) for pad in pads]
    else:
        ports = [chain(a=nn.ConvTranspose2d(*sizes, p, o)) for p in range(3) for o in range(stride)]
    for module in ports:
        try:
            is_accepted = bool(wp.torch.restore(source, module).loaded)
        except wp.RestoreError as error:
            is_accepted = "padding was" not in str(error)
            with pytest.warns(match="padding was"):
                wp.torch.restore(source, module, strict=False)
        found = module(CHW).detach().movedim(1, -1)
        assert is_accepted == (
            found.shape == wanted.shape and np.allclose(found, wanted, atol=1e-5)
        )


def test_a_run_shows_pads_and_crops_in_forward():
    model = stack((6, 8, 2), L.Conv2D(3, 3, 2, "same", name="a"))
    right = Coded(lambda m, x: m.a(F.pad(x, (0, 1, 0, 1))), a=nn.Conv2d(2, 3, 3, 2))
    wp.torch.restore(wp.keras.capture(model), right)
    assert_same(right, model)
    with pytest.raises(wp.RestoreError, match="padding"):
        wrong = Coded(lambda m, x: m.a(F.pad(x, (1, 0, 1, 0))), a=right.a)
        wp.torch.restore(wp.keras.capture(model), wrong)
    model = stack((6, 8, 2), L.Conv2DTranspose(3, 3, 2, "same", name="a"))
    cropped = Coded(lambda m, x: m.a(x)[..., :-1, :-1], a=nn.ConvTranspose2d(2, 3, 3, 2))
    wp.torch.restore(wp.keras.capture(model), cropped)
    assert_same(cropped, model)


def test_an_activation_may_be_fused_or_not_but_not_another():
    model = stack((4,), L.Dense(2, "relu", name="fc"))
    apart = stack((4,), L.Dense(2, name="fc"), L.ReLU())
    wp.keras.restore(wp.keras.capture(model), apart)
    np.testing.assert_array_equal(apart(CODES), model(CODES))
    for other in ("tanh", None):
        with pytest.raises(wp.RestoreError, match=r"Dense\(\.\.\., activation='relu'\)"):
            wp.keras.restore(wp.keras.capture(model), stack((4,), L.Dense(2, other, name="fc")))


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_model_takes_its_own_file_however_it_is_wired(package):
    package = pytest.importorskip(package)

    def build(k=package.layers):
        inner = k.Conv2D(3, 3, 2), k.SeparableConv2D(3, 2, 2, "same"), k.BatchNormalization()
        x = k.ZeroPadding2D(((0, 1), (2, 1)))(images := package.Input((6, 8, 2)))
        x = k.LeakyReLU()(package.Sequential([package.Input((7, 11, 2)), *inner])(x))
        x = k.Cropping2D(1)(k.Conv2DTranspose(3, 3, 2, activation="swish")(x))
        x = k.ReLU(6.0)(k.DepthwiseConv2D(2, padding="same", dilation_rate=2)(x))
        logits = k.Dense(2)(k.Dropout(0.1)(k.Flatten()(k.Permute((2, 1, 3))(x))))
        return shuffled(package.Model(images, [logits, k.Softmax()(logits)]))

    (model := build()).save("wired.keras")
    for source in ("wired.keras", wp.tf.capture(model)):
        wp.tf.restore(source, new := build())
        np.testing.assert_array_equal(new(IMAGES), model(IMAGES))


def test_an_nnx_convolution_states_its_window():
    nnx = pytest.importorskip("flax.nnx")

    class Net(nnx.Module):
        def __init__(self, strides):
            self.a = nnx.Conv(2, 3, (3, 3), strides, rngs=nnx.Rngs(0))

    model = stack((6, 8, 2), L.Conv2D(3, 3, 2, "same", name="a"))
    with pytest.raises(wp.RestoreError, match=r"strides=\(2, 2\)"):
        wp.jax.restore(wp.keras.capture(model), Net(1))
    net, _, _ = wp.jax.restore(wp.keras.capture(model), Net(2))
    np.testing.assert_allclose(net.a(IMAGES), model(IMAGES), atol=1e-5)
