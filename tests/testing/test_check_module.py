"""`check_module` catches the mistakes that students make in layers, and passes every layer of ours."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F
from minigrad.testing import CheckFailure, check_module
from tests.helpers import assert_same


def layer_with(forward):
    """A small layer that has one of everything, and the given `forward`."""

    class Student(nn.Module):
        def __init__(self):
            self.linear = nn.Linear(3, 3)
            self.gain = nn.Parameter(mg.ones(3))
            self.register_buffer("average", mg.zeros(3))

    Student.forward = forward
    return Student()


def whole(self, x):
    return self.linear(x) * self.gain


def updates_in_eval(self, x):
    self.average.assign(0.9 * self.average + 0.1 * x.detach().mean(0))
    return whole(self, x)


def unsaved_average(self, x):
    if self.training:
        self.running = x.detach().mean(0)
        return whole(self, x)
    return whole(self, x) - getattr(self, "running", 0)


def under_no_grad(self, x):
    with mg.no_grad():
        gain = self.gain.exp()
    return self.linear(x) * gain


def drops_a_result(self, x):
    x * self.gain
    return self.linear(x)


def branches_on_a_value(self, x):
    return whole(self, x) if x.shape[0] and self.gain.sum() > 0 else x


forgets_the_gain = mg.custom_op(np.multiply, lambda g, out, x, gain: (g, (g * x).sum(0)))
wrong_in_eval = mg.custom_op(np.tanh, lambda g, out, x: g * out)

WRONG_LAYERS = {
    "a detached weight": ("missing", lambda self, x: self.linear(x) * self.gain.detach()),
    "a weight computed under no_grad": ("missing", under_no_grad),
    "an input through NumPy": ("missing", lambda self, x: whole(self, mg.tensor(x.numpy()))),
    "a detached variance": ("missing", lambda self, x: whole(self, x / x.std(1, keepdims=True).detach())),
    "a rule that forgets a gain of 1": ("factor", lambda self, x: forgets_the_gain(self.linear(x), self.gain)),
    "a rule that is wrong in eval": (
        "formula",
        lambda self, x: whole(self, x) if self.training else wrong_in_eval(whole(self, x)),
    ),
    "an unused parameter": ("unused", lambda self, x: self.linear(x)),
    "a dropped result": ("unused", drops_a_result),
    "a layer made in forward": ("unregistered", lambda self, x: nn.Linear(3, 3, dtype=x.dtype)(whole(self, x))),
    "dropout that stays on": ("eval", lambda self, x: F.dropout(whole(self, x))),
    "noise that stays on": ("eval", lambda self, x: whole(self, x) + mg.random.normal(x.shape)),
    "statistics that move in eval": ("eval", updates_in_eval),
    "softmax over the batch": ("batch", lambda self, x: F.softmax(whole(self, x), 0)),
    "a mean over everything": ("batch", lambda self, x: whole(self, x - x.mean())),
    "a reshape for a transpose": ("batch", lambda self, x: whole(self, x).reshape(3, -1).T),
    "an unsaved running mean": ("saving", unsaved_average),
    "an if on a value": ("jit", branches_on_a_value),
}


@pytest.mark.parametrize("name", WRONG_LAYERS)
def test_each_mistake_is_caught_and_named(name):
    mistake, forward = WRONG_LAYERS[name]
    with pytest.raises(CheckFailure) as caught:
        check_module(layer_with(forward), mg.random.normal((4, 3)))
    assert caught.value.mistake == mistake, str(caught.value)


@pytest.mark.parametrize(
    ("name", "switch"),
    [
        ("an input through NumPy", {"gradients": False}),
        ("an unused parameter", {"parameters": False}),
        ("dropout that stays on", {"repeatable": False}),
        ("softmax over the batch", {"batch_axis": None}),
        ("an unsaved running mean", {"saving": False}),
        ("an if on a value", {}),
    ],
)
def test_each_check_can_be_switched_off(name, switch):
    assert check_module(layer_with(WRONG_LAYERS[name][1]), mg.random.normal((4, 3)), jit=False, **switch).passed


def test_the_op_that_mixes_the_rows_is_named_and_the_batch_may_be_elsewhere():
    model = nn.Sequential(nn.Linear(3, 3), nn.Softmax(0))
    with pytest.raises(CheckFailure, match="first mix in the softmax in layer '1'"):
        check_module(model, mg.random.normal((4, 5, 3)))
    assert "one row of the batch" in str(check_module(model, mg.random.normal((4, 5, 3)), batch_axis=1, jit=False))


def test_a_sequence_layer_that_reads_the_batch_as_time_is_caught():
    class Tagger(nn.Module):
        def __init__(self):
            self.embedding, self.lstm = nn.Embedding(9, 2), nn.LSTM(2, 2)

        def forward(self, words):
            return self.lstm(self.embedding(words))[0]

    with pytest.raises(CheckFailure, match="layer 'lstm'"):
        check_module(Tagger(), mg.arange(8).reshape(2, 4))


def test_a_tensor_that_looks_like_a_weight_is_pointed_out():
    layer = layer_with(lambda self, x: whole(self, x) + self.offset)
    layer.offset = mg.random.normal(3)
    (note,) = check_module(layer, mg.ones((2, 3)), jit=False).notes
    assert "'offset'" in note and "nn.Parameter" in note


def test_it_changes_nothing_that_it_is_given(device):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2)).to(device)
    x, before = mg.random.normal((5, 3), device=device), model.state_dict()
    mg.seed(1)
    expected = mg.random.uniform(2)
    mg.seed(1)
    assert len(check_module(model, x).passed) == 6
    assert_same(mg.random.uniform(2), expected)
    assert model.training
    for path, value in model.state_dict().items():
        assert_same(value, before[path])


def test_keyword_arguments_reach_forward():
    x, mask = mg.random.normal((3, 2, 4)), mg.triu(mg.ones((3, 3)), 1) > 0
    assert check_module(nn.MultiheadAttention(4, 2), x, x, x, kwargs={"attn_mask": mask}, jit=False).passed


def labels(count, classes):
    return lambda: mg.random.integers(0, classes, (count,))


def probabilities():
    return mg.random.uniform((4, 3)) * 0.9 + 0.05


def small_layer(kind):
    return kind(4, 2, 6)


ACTIVATIONS = ["ELU", "GELU", "Hardswish", "Identity", "LeakyReLU", "PReLU", "ReLU", "ReLU6", "SELU", "SiLU"]
ACTIVATIONS += ["Sigmoid", "Softplus", "Tanh", "Dropout"]
ROWS, SEQUENCES, SIGNALS, IMAGES = (4, 3), (3, 2, 4), (2, 4, 6), (2, 4, 4, 4)
# Each row has a function that makes the layer, and then its inputs: a shape of normal draws, or a function.
OUR_LAYERS = {
    **{name: (getattr(nn, name), ROWS) for name in ACTIVATIONS},
    **{name: (getattr(nn, name), ROWS, ROWS) for name in ["MSELoss", "L1Loss", "HuberLoss", "SmoothL1Loss"]},
    **{name: (lambda name=name: getattr(nn, name)(4, 2, 2), SEQUENCES) for name in ["RNN", "GRU", "LSTM"]},
    **{
        name: (lambda name=name: getattr(nn, name)(3, 2), ROWS) for name in ["RNNCell", "GRUCell", "LSTMCell", "Linear"]
    },
    **{name: (lambda name=name: getattr(nn, name)(4, 2, 3), SIGNALS) for name in ["Conv1d", "ConvTranspose1d"]},
    **{name: (lambda name=name: getattr(nn, name)(4, 2, 3), IMAGES) for name in ["Conv2d", "ConvTranspose2d"]},
    **{f"{name}1d": (lambda name=name: getattr(nn, f"{name}1d")(2), SIGNALS) for name in ["MaxPool", "AvgPool"]},
    **{f"{name}2d": (lambda name=name: getattr(nn, f"{name}2d")(2), IMAGES) for name in ["MaxPool", "AvgPool"]},
    "AdaptiveAvgPool1d": (lambda: nn.AdaptiveAvgPool1d(4), SIGNALS),
    "AdaptiveAvgPool2d": (lambda: nn.AdaptiveAvgPool2d(3), IMAGES),
    "AdaptiveMaxPool2d": (lambda: nn.AdaptiveMaxPool2d(3), IMAGES),
    "BatchNorm1d": (lambda: nn.BatchNorm1d(3), ROWS),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(4), IMAGES),
    "InstanceNorm1d": (lambda: nn.InstanceNorm1d(4, affine=True), SIGNALS),
    "InstanceNorm2d": (lambda: nn.InstanceNorm2d(4, affine=True), IMAGES),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), IMAGES),
    "LayerNorm": (lambda: nn.LayerNorm(3), ROWS),
    "RMSNorm": (lambda: nn.RMSNorm(3), ROWS),
    "Dropout2d": (nn.Dropout2d, IMAGES),
    "Embedding": (lambda: nn.Embedding(4, 3, padding_idx=0), lambda: mg.tensor([[0, 1, 1], [3, 0, 2]])),
    "Flatten": (nn.Flatten, IMAGES),
    "Unflatten": (lambda: nn.Unflatten(1, (2, 2)), SIGNALS),
    "GLU": (nn.GLU, SIGNALS),
    "Softmax": (lambda: nn.Softmax(1), ROWS),
    "LogSoftmax": (lambda: nn.LogSoftmax(1), ROWS),
    "PixelShuffle": (lambda: nn.PixelShuffle(2), IMAGES),
    "Unfold": (lambda: nn.Unfold(2), IMAGES),
    "Fold": (lambda: nn.Fold(3, 2), lambda: mg.random.normal((4, 8, 4))),
    "Upsample": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGES),
    "RotaryEmbedding": (nn.RotaryEmbedding, SEQUENCES),
    "MultiheadAttention": (lambda: nn.MultiheadAttention(4, 2, 0.1), SEQUENCES, SEQUENCES, SEQUENCES),
    "TransformerEncoderLayer": (lambda: small_layer(nn.TransformerEncoderLayer), SEQUENCES),
    "TransformerDecoderLayer": (lambda: small_layer(nn.TransformerDecoderLayer), SEQUENCES, SEQUENCES),
    "TransformerEncoder": (lambda: nn.TransformerEncoder(small_layer(nn.TransformerEncoderLayer), 3), SEQUENCES),
    "TransformerDecoder": (
        lambda: nn.TransformerDecoder(small_layer(nn.TransformerDecoderLayer), 2),
        SEQUENCES,
        SEQUENCES,
    ),
    "Transformer": (lambda: nn.Transformer(4, 2, 1, 1, 6, batch_first=True), SEQUENCES, SEQUENCES),
    "CrossEntropyLoss": (lambda: nn.CrossEntropyLoss(label_smoothing=0.1), ROWS, labels(4, 3)),
    "NLLLoss": (lambda: nn.NLLLoss(reduction="none"), ROWS, labels(4, 3)),
    "BCELoss": (nn.BCELoss, probabilities, probabilities),
    "BCEWithLogitsLoss": (nn.BCEWithLogitsLoss, ROWS, probabilities),
    "KLDivLoss": (lambda: nn.KLDivLoss(reduction="batchmean"), ROWS, probabilities),
    "GaussianNLLLoss": (nn.GaussianNLLLoss, ROWS, ROWS, probabilities),
    "CTCLoss": (
        nn.CTCLoss,
        lambda: mg.random.normal((4, 4, 3)),
        *(lambda values=values: mg.tensor(values) for values in ([[1, 2]] * 4, [4, 3, 4, 2], [2, 1, 2, 2])),
    ),
    "Sequential": (lambda: nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()), IMAGES),
    "Ensemble": (lambda: nn.Ensemble([nn.Linear(3, 2) for _ in range(4)]), ROWS),
    "weight_norm": (lambda: nn.utils.weight_norm(nn.Linear(3, 2)), ROWS),
    "spectral_norm": (lambda: nn.utils.spectral_norm(nn.Linear(3, 3)), ROWS),
}


def test_the_table_has_every_layer_that_computes_something():
    layers = {name for name in nn.__all__ if isinstance(getattr(nn, name), type)}
    others = {"Module", "ModuleDict", "ModuleList", "Parameter", "ParameterDict", "ParameterList"}
    assert layers - others - OUR_LAYERS.keys() == set()


@pytest.mark.parametrize("name", OUR_LAYERS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.sampled(every=17)
def test_every_layer_of_ours_passes(name, seed):
    make, *specs = OUR_LAYERS[name]
    mg.seed(seed)
    inputs = [spec() if callable(spec) else mg.random.normal(spec) for spec in specs]
    report = check_module(make(), *inputs, jit=seed == 1)
    assert len(report.passed) >= 5 and not report.notes, report
