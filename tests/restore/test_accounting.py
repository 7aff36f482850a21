"""A restore accounts for every layer on both sides. A head may stay behind; a gap may not."""

import numpy as np
import pytest
from helpers import keras_of, random, refused, warns

import weightpack as wp

torch = pytest.importorskip("torch")
nn = torch.nn
X = random(3, 6)


def chain(**layers):
    module = nn.Sequential()
    for name, layer in layers.items():
        module.add_module(name, layer)
    return module.eval()


def block(**more):
    return chain(up=nn.Linear(6, 9), down=nn.Linear(9, 6), **more)


def assert_same_outputs(new, old):
    torch.testing.assert_close(new(torch.tensor(X)), old(torch.tensor(X)))


@pytest.fixture(params=["capture", "state_dict", "sorted"])
def saved(request):
    """A source that has the layers' kinds and order, only their order, or neither."""

    def source(module):
        if request.param == "capture":
            return wp.torch.capture(module)
        state = module.state_dict()
        return state if request.param == "state_dict" else dict(sorted(state.items()))

    return source


GAPS = {
    "a block too few": (
        lambda: nn.Sequential(block(), block(), block()),
        lambda: nn.Sequential(block(), block()),
        "'2.up.weight'.*a block too few",
    ),
    "a norm": (
        lambda: chain(a=nn.Linear(6, 5), n=nn.LayerNorm(5), b=nn.Linear(5, 2)),
        lambda: chain(a=nn.Linear(6, 5), b=nn.Linear(5, 2)),
        "'n.weight'.*lie among",
    ),
    "slopes": (
        lambda: nn.Sequential(nn.Linear(6, 5), nn.PReLU(), nn.Linear(5, 2)),
        lambda: nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 2)),
        "'1.weight'.*lie among",
    ),
    "the end of each block": (
        lambda: nn.Sequential(block(more=nn.Linear(6, 6)), block(more=nn.Linear(6, 6))),
        lambda: nn.Sequential(block(), block()),
        "'0.more.weight', '1.more.weight'.*lie among",
    ),
    "a numbered layer": (
        lambda: chain(fc1=nn.Linear(6, 5), fc2=nn.Linear(5, 5), fc3=nn.Linear(5, 2)),
        lambda: chain(fc1=nn.Linear(6, 5), fc3=nn.Linear(5, 2)),
        "'fc2.weight'.*lie among",
    ),
    "a stack's second layer": (
        lambda: chain(rnn=nn.GRU(6, 4, num_layers=2)),
        lambda: chain(rnn=nn.GRU(6, 4)),
        "rnn.weight_.._l1.*rest of that",
    ),
    "a direction": (
        lambda: nn.LSTM(6, 4, bidirectional=True),
        lambda: nn.LSTM(6, 4),
        "l0_reverse.*rest of that",
    ),
}


@pytest.mark.parametrize("case", GAPS)
def test_a_gap_is_refused_and_leaves_the_target_alone(saved, case):
    old, new, cause = GAPS[case]
    source, target = saved(old()), new()
    before = {name: value.clone() for name, value in target.state_dict().items()}
    with refused(cause.replace("'2.up.weight'", "'2.(up|down).weight'")):
        wp.torch.restore(source, target)
    torch.testing.assert_close(target.state_dict(), before)
    with warns("other outputs"):
        wp.torch.restore(source, target, strict=False)


def test_a_backbone_loads_without_its_head(saved):
    head = chain(norm=nn.BatchNorm1d(6), hidden=nn.Linear(6, 6), out=nn.Linear(6, 2))
    old, new = chain(a=block(), b=block(), head=head), chain(a=block(), b=block())
    report = wp.torch.restore(saved(old), new)
    assert all(name.startswith("head.") for name in report.unused)
    assert_same_outputs(new, old[:2])


def test_one_of_two_heads_and_a_pooler_may_stay_behind(saved):
    def build(is_whole):
        body = chain(first=block(), **({"pooler": nn.Linear(6, 6)} if is_whole else {}))
        return chain(
            body=body, **({"tags": nn.Linear(6, 4)} if is_whole else {}), out=nn.Linear(6, 2)
        )

    old, new = build(True), build(False)
    wp.torch.restore(saved(old), new)
    assert_same_outputs(new, nn.Sequential(old.body.first, old.out))


def test_a_rename_may_pick_one_block_or_one_layer_of_a_stack():
    old, new = chain(blocks=nn.Sequential(block(), block(), block())), block()
    wp.torch.restore(old.state_dict(), new, rename={"blocks.1": ""})
    assert_same_outputs(new, old.blocks[1])
    stack, single = chain(rnn=nn.GRU(6, 6, 2)), chain(low=nn.GRU(6, 6))
    wp.torch.restore(stack.state_dict(), single, rename={"rnn/l0": "low"})
    torch.testing.assert_close(single(torch.tensor(X))[1][0], stack(torch.tensor(X))[1][0])


@pytest.mark.parametrize(
    ("rename", "cause"),
    [({"ema_": ""}, "nothing to rename from 'ema_'"), ({"ema": "emma"}, "`rename` asks for")],
)
def test_a_misspelt_rename_does_not_load_the_other_model(rename, cause):
    old = block(ema=block())
    with refused(cause):
        wp.torch.restore(old.state_dict(), block(), rename=rename)


@pytest.mark.parametrize(
    ("theirs", "ours", "layer"),
    [
        ("forward_model", "forward_critic", lambda: nn.Linear(6, 6)),
        ("rnn_cell", "gru_cell", lambda: nn.Linear(6, 6)),
        ("out_proj", "output", lambda: nn.Linear(6, 6)),
        ("left_cell", "right_cell", lambda: nn.GRUCell(6, 6)),
        ("forward_model", "forward_critic", lambda: nn.GRU(6, 6)),
    ],
)
def test_names_that_a_user_chose_are_not_respelled(saved, theirs, ours, layer):
    old, new = (chain(net=chain(**{name: layer()})) for name in (theirs, ours))
    with refused(f"missing +net.{ours}"):
        wp.torch.restore(saved(old), new)
    wp.torch.restore(saved(old), new, rename={f"net.{theirs}": f"net.{ours}"}, layout="torch")
    assert_same_outputs(new, old)


@pytest.mark.parametrize("layer", ["Dense", "GRU"])
def test_keras_names_that_a_user_chose_are_not_respelled(keras, layer):
    def build(name):
        return keras.Sequential([keras.Input((3, 6)), getattr(keras.layers, layer)(6, name=name)])

    with refused("missing +forward_critic"):
        wp.tf.restore(wp.tf.capture(build("forward_model")), build("forward_critic"), match="name")


def test_a_layer_that_is_not_built_is_refused():
    keras = keras_of(3)

    class TwoHeads(keras.Model):
        def __init__(self):
            super().__init__()
            self.mean, self.spread = keras.layers.Dense(2), keras.layers.Dense(3, name="spread")

        def call(self, x, both=False):
            return self.spread(self.mean(x)) if both else self.mean(x)

    old, new = TwoHeads(), TwoHeads()
    wanted, _ = old(X, both=True), new(X)
    with refused("'spread' get nothing: they are not built"):
        wp.keras.restore(wp.keras.capture(old), new)
    new(X, both=True)
    wp.keras.restore(wp.keras.capture(old), new)
    np.testing.assert_array_equal(new(X, both=True), wanted)


@pytest.mark.filterwarnings("ignore")
def test_packed_quantized_layers_are_not_left_random():
    def build():
        module = chain(norm=nn.LayerNorm(6), fc=nn.Linear(6, 2))
        return torch.ao.quantization.quantize_dynamic(module, {nn.Linear})

    with refused("would lose .*_packed_params"):
        wp.torch.capture(build())
    with refused("_packed_params.*can't assign"):
        wp.torch.restore(chain(norm=nn.LayerNorm(6)).state_dict(), build())


@pytest.mark.parametrize("form", ["capture", "m.keras", "m.weights.h5"])
def test_attention_does_not_lose_its_gate(tmp_path, form):
    keras = keras_of(3)

    def build(**options):
        x = keras.Input((3, 6))
        return keras.Model(x, keras.layers.MultiHeadAttention(2, 3, name="it", **options)(x, x))

    try:
        gated = build(use_gate=True)
    except (TypeError, ValueError):
        pytest.skip("This Keras has no gated attention")
    source = wp.keras.capture(gated) if form == "capture" else tmp_path / form
    if form != "capture":
        (gated.save if form == "m.keras" else gated.save_weights)(source)
    for restore, target in (
        (wp.keras.restore, build()),
        (wp.torch.restore, chain(it=nn.MultiheadAttention(6, 2))),
    ):
        with refused("no place for .*gate"):
            restore(source, target)


def test_flax_layers_do_not_lose_their_norms():
    linen, jax = pytest.importorskip("flax.linen"), pytest.importorskip("jax")

    def params(make):
        class Net(linen.Module):
            @linen.compact
            def __call__(self, x):
                return linen.Dense(2, name="head")(make()(x))

        return Net().init(jax.random.key(0), X[None])["params"]

    def attention(**options):
        return lambda: linen.MultiHeadDotProductAttention(2, name="it", **options)

    with refused("no place for .*it/(query|key)_ln"):
        wp.jax.restore(wp.jax.capture(params(attention(normalize_qk=True))), params(attention()))
    normed = wp.jax.capture(params(lambda: linen.WeightNorm(linen.Dense(6))))
    for restore, target in (
        (wp.jax.restore, params(lambda: linen.Dense(6))),
        (wp.torch.restore, chain(Dense_0=nn.Linear(6, 6))),
    ):
        with refused("no place for .*kernel/scale"):
            restore(normed, target)


@pytest.mark.parametrize("form", ["capture", "m.keras", "m.weights.h5"])
def test_a_norm_does_not_go_into_another_kind(tmp_path, form):
    keras = keras_of(3)
    model = keras.Sequential(
        [keras.Input((6,)), keras.layers.LayerNormalization(epsilon=1e-5, name="n")]
    )
    source = wp.keras.capture(model) if form == "capture" else tmp_path / form
    if form != "capture":
        (model.save if form == "m.keras" else model.save_weights)(source)
    with refused("is a layer norm and this one a group norm"):
        wp.torch.restore(source, chain(n=nn.GroupNorm(2, 6)))
    wp.torch.restore(source, module := chain(n=nn.LayerNorm(6)))
    np.testing.assert_allclose(module(torch.tensor(X)).detach(), model(X), atol=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("other", ["RMSNorm", "LayerNorm"])
def test_rms_scaling_is_neither_norm(other):
    keras = keras_of(3)
    layer = keras.layers.LayerNormalization(rms_scaling=True, name="n")
    model = keras.Sequential([keras.Input((6,)), layer])
    module = chain(n=nn.RMSNorm(6) if other == "RMSNorm" else nn.LayerNorm(6, bias=False))
    with refused("rms_scaling|RMS norm"):
        wp.torch.restore(wp.keras.capture(model), module)
    with refused("rms_scaling"):
        wp.keras.restore(module.state_dict(), model)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_old_weight_norm_fills_its_parametrization():
    old = nn.DataParallel(chain(fc=nn.utils.weight_norm(nn.Linear(6, 6))))
    new = chain(fc=nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)))
    wp.torch.restore(old.state_dict(), new)
    assert_same_outputs(new, old)


def test_keras_2_weights_without_names():
    keras = keras_of(2)

    class Scale(keras.layers.Layer):
        def build(self, shape):
            self.gain, self.shift = (
                self.add_weight(shape=(6,), initializer="normal") for _ in "ab"
            )

        def call(self, x):
            return x * self.gain + self.shift

    old, new = (keras.Sequential([keras.Input((6,)), Scale()]) for _ in "ab")
    wp.tf.restore(wp.tf.capture(old), new)
    np.testing.assert_array_equal(new(X), old(X))


def test_a_refusal_runs_no_code_of_the_callers_twice():
    calls = []

    class Counter:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            calls.append("load")

    def transform(array):
        calls.append("transform")
        return array

    source = wp.torch.capture(block(), extra={"counter": Counter()})
    with refused("missing"):
        wp.torch.restore(
            source,
            chain(up=nn.Linear(6, 9), other=nn.Linear(9, 6)),
            extra={"counter": Counter()},
            transforms={"up.weight": transform},
        )
    assert calls == ["transform"]
