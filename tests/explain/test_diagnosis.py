"""`mg.diagnose`: broken nets are diagnosed by name, and healthy ones raise no alarm."""

import itertools
import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.core.dispatch import apply
from minigrad.core.primitive import Primitive
from minigrad.nn import functional as F
from minigrad.ops import families
from tests.helpers import assert_same

(X, Y), _ = mg.data.digits()
X, Y = X[:64], Y[:64]


def mlp(*widths, activation=nn.ReLU, init=None):
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise((64, *widths))]
    for layer in layers if init else ():
        init(layer)
    return nn.Sequential(*[part for layer in layers for part in (layer, activation())][:-1])


def normal(std):
    return lambda layer: layer.weight.assign(mg.random.normal(layer.weight.shape, std=std))


def classify(model, x=X):
    return model, lambda: F.cross_entropy(model(x), Y)


class Two(nn.Module):
    def __init__(self, between):
        self.body, self.head, self.between = nn.Linear(64, 32), nn.Linear(32, 10), between

    def forward(self, x):
        return self.head(self.between(self.body(x).relu()))


def dead():
    model = mlp(32, 10)
    model[0].bias.assign(-3)
    return classify(model)


def overconfident():
    model = mlp(32, 10)
    normal(20)(model[2])
    return classify(model)


def broadcasting():
    model = mlp(32, 1)
    return model, lambda: (model(X) - X.mean(1)).square().mean()


def saturated():
    model = mlp(32, 10, activation=nn.Tanh)
    normal(5)(model[0])
    return classify(model)


def constant(value):
    return lambda layer: (layer.weight.assign(value), layer.bias.assign(0))


BROKEN = {
    "detached": ("no_gradient", ("body.weight", "body.bias"), lambda: classify(Two(mg.Tensor.detach))),
    "frozen": ("no_gradient", None, lambda: classify(mlp(32, 10).freeze())),
    "rounded": ("zero_gradient", ("body.weight",), lambda: classify(Two(lambda h: mg.floor(9 * h)))),
    "layer made in forward": ("unregistered_parameters", None, lambda: classify(Two(lambda h: nn.Linear(32, 32)(h)))),
    "softmax": ("softmax_before_cross_entropy", ("2",), lambda: classify(mlp(32, 10).append(nn.Softmax()))),
    "relu on logits": ("squashed_logits", ("2",), lambda: classify(mlp(32, 10).append(nn.ReLU()))),
    "broadcast": ("broadcast_target", ("2",), broadcasting),
    "linear": ("missing_activation", ("0", "2"), lambda: classify(mlp(32, 10, activation=nn.Identity))),
    "raw pixels": ("unscaled_inputs", ("0",), lambda: classify(mlp(32, 10), 255 * X)),
    "constant weights": ("identical_units", ("0.weight",), lambda: classify(mlp(32, 10, init=constant(0.01)))),
    "zero weights": ("identical_units", ("0.weight",), lambda: classify(mlp(32, 10, init=constant(0)))),
    "dead": ("dead_units", ("0",), dead),
    "saturated": ("saturated_units", ("0",), saturated),
    "deep sigmoid": ("vanishing_gradients", ("0", "14"), lambda: classify(mlp(*[32] * 7, 10, activation=nn.Sigmoid))),
    "large weights": ("exploding_gradients", ("0", "14"), lambda: classify(mlp(*[32] * 7, 10, init=normal(1)))),
    "overconfident": ("loss_far_from_chance", ("2",), overconfident),
    "log of zero": ("non_finite", None, lambda: classify(Two(mg.log))),
}


@pytest.mark.filterwarnings("ignore:cross_entropy applies softmax")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("name", "where", "build"), BROKEN.values(), ids=BROKEN)
def test_a_broken_net_is_diagnosed_by_name(name, where, build, seed):
    mg.seed(seed)
    model, loss = build()
    diagnosis = mg.diagnose(model, loss())
    assert diagnosis.names[0] == name and name in diagnosis and name in str(diagnosis)
    assert where is None or diagnosis.findings[0].where == where


class Reader(nn.Module):
    def __init__(self):
        self.lstm, self.head = nn.LSTM(16, 16, batch_first=True), nn.Linear(16, 10)

    def forward(self, x):
        return self.head(self.lstm(x.reshape(-1, 4, 16))[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        self.embed, self.positions = nn.Embedding(17, 16), nn.Parameter(mg.zeros((6, 16)))
        self.blocks = [
            nn.TransformerEncoderLayer(16, 2, 32, activation=kind, batch_first=True, norm_first=True)
            for kind in ("relu", "gelu")
        ]
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 17, bias=False)
        normal(0.02)(self.embed)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids) + self.positions
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.head(self.norm(x))


def cnn():
    convolutions = [nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    convolutions += [nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU()]
    return classify(
        nn.Sequential(*convolutions, nn.Flatten(), nn.Dropout(0.1), nn.Linear(32, 10)), X.reshape(-1, 1, 8, 8)
    )


def transformer():
    model, ids = Transformer(), (np.arange(8)[:, None] + np.arange(7)) % 17
    return model, lambda: F.cross_entropy(model(ids[:, :-1]), ids[:, 1:], axis=-1)


def regression():
    model = mlp(32, 32, 1, activation=nn.Tanh)
    return model, lambda: F.mse_loss(model(X), np.sin(X[:, 20:21] * 3) + X[:, 36:37])


def zero_head():
    model = mlp(32, 32, 10)
    constant(0)(model[4])
    return classify(model)


def fine_tuned_with_a_penalty():
    model = mlp(32, 32, 10)
    model[0].freeze()
    return model, lambda: F.cross_entropy(model(X), Y, reduction="sum") + 0.01 * model[2].weight.square().sum()


HEALTHY = {
    "mlp": lambda: classify(mlp(64, 32, 10)),
    "cnn": cnn,
    "lstm": lambda: classify(Reader()),
    "transformer": transformer,
    "regression": regression,
    "zero head": zero_head,
    "fine-tuned": fine_tuned_with_a_penalty,
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("build", HEALTHY.values(), ids=HEALTHY)
@pytest.mark.sampled(every=5)
def test_a_healthy_net_raises_no_alarm_before_during_or_after_training(build, seed):
    mg.seed(seed)
    (model, compute), opt, losses = build(), optim.AdamConfig().init(), []
    for step in range(41):
        loss = compute()
        if step % 10 == 0:
            diagnosis = mg.diagnose(model, loss)
            assert not diagnosis, f"at step {step}: {diagnosis}"
        losses.append(loss.item())
        opt.step(0.02, model, loss.backward())
    assert losses[-1] < losses[0] / 2


def test_a_regression_that_fits_may_saturate():
    model, _ = saturated()
    assert "saturated_units" in mg.diagnose(model, F.mse_loss(model(X), mg.random.normal((64, 10))))
    assert not mg.diagnose(model, F.mse_loss(model(X), model(X).detach() + 0.01))


def test_another_models_parameters_are_no_mistake():
    maker, judge = mlp(32, 64), mlp(32, 10)
    assert not mg.diagnose(maker, F.cross_entropy(judge(maker(X)), Y))


def test_a_plain_tensor_of_weights_is_found():
    model = Two(lambda h: h * model.gain)
    model.gain = mg.ones(32, requires_grad=True)
    assert [finding[:2] for finding in mg.diagnose(*classify(model))] == [("unregistered_parameters", ("gain",))]


def fused_cross_entropy(logits, labels):
    def forward(xp, x, y):
        return (np.logaddexp.reduce(x, -1) - x[np.arange(len(y)), y]).mean()

    def vjp(needs, g, out, x, y):
        return g * (F.softmax(x) - F.one_hot(y, x.shape[-1])) / len(y), None

    return apply(Primitive("cross_entropy", families.OPAQUE, forward, vjp), logits, mg.tensor(labels))


@pytest.mark.filterwarnings("ignore:cross_entropy applies softmax")
@pytest.mark.parametrize("cross_entropy", [F.cross_entropy, fused_cross_entropy])
def test_cross_entropy_is_recognised_as_one_op_or_several(cross_entropy):
    model = nn.Linear(2, 2)
    model.load_state_dict({"weight": np.eye(2), "bias": np.zeros(2)})
    logits = model(np.array([[8.0, 0.0]]))
    (finding,) = mg.diagnose(model, 0.01 * cross_entropy(logits, [1]))
    assert f"is {math.log(1 + math.exp(8)):.3g}" in finding.problem and f"{math.log(2):.3g}" in finding.problem
    assert not mg.diagnose(model, 100 * cross_entropy(logits, [0]))
    assert mg.diagnose(model, cross_entropy(F.softmax(logits), [1])).names == ["softmax_before_cross_entropy"]


def test_a_function_leaves_the_model_and_an_earlier_tape_alone():
    model, compute = cnn()
    loss, state = compute(), model.state_dict()
    expected = loss.backward(retain_graph=True)[model[0].weight]
    with mg.no_grad():
        assert not mg.diagnose(model, compute)
    for path, value in model.state_dict().items():
        assert_same(value, state[path])
    assert_same(loss.backward()[model[0].weight], expected)


def test_names_stay_text():
    model = nn.ModuleDict({"<i>": nn.Linear(1, 1)})
    page = mg.diagnose(model, mg.zeros(()))._repr_html_()
    assert "&lt;i&gt;.weight" in page and "<i>" not in page


def test_errors():
    model, compute = classify(mlp(10))
    with pytest.raises(TypeError, match=r"\.item\(\)"):
        mg.diagnose(model, 2.3)
    with pytest.raises(mg.ShapeError, match=r"\.mean\(\)"):
        mg.diagnose(model, model(X))
    with pytest.raises(TypeError, match="model first"):
        mg.diagnose(compute(), model)
    loss = compute()
    loss.backward()
    with pytest.raises(mg.TapeError, match=r"before backward\(\)"):
        mg.diagnose(model, loss)
