"""What PyTorch cannot judge: our own behaviour, errors and initialisation."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F
from tests.helpers import assert_close, assert_same


def test_batch_norm_on_one_value_raises_and_keeps_its_statistics(run):
    layer = nn.BatchNorm1d(2)
    with pytest.raises(ValueError, match="more than one value"):
        run(layer)(mg.ones((1, 2)))
    assert [value.tolist() for value in layer.buffers()] == [[0, 0], [1, 1], 0]


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_multiplies_by_a_complex_phase(run, interleaved):
    x, layer = np.random.default_rng(0).normal(size=(2, 5, 6)), nn.RotaryEmbedding(base=50.0, interleaved=interleaved)
    real, imaginary = (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :3], np.s_[..., 3:])
    for positions in (None, np.arange(7, 12)):
        out = run(layer)(x, positions).numpy()
        angles = np.outer(np.arange(5) if positions is None else positions, 50.0 ** (-np.arange(3) / 3))
        assert_close(out[real] + 1j * out[imaginary], (x[real] + 1j * x[imaginary]) * np.exp(1j * angles))
    mg.testing.gradcheck(layer, x)


def test_attention_drops_weights_and_is_causal_without_a_mask(run):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, mg.eye(40), dropout_p=0.5)

    assert set(run(attend)(mg.zeros((40, 1))).ravel().tolist()) == {0, np.float32(0.05)}
    x = mg.ones((2, 4))
    assert nn.MultiheadAttention(4, 2)(x, x, x, is_causal=True)[1].tolist() == [[1, 0], [0.5, 0.5]]


def test_hooks_see_and_replace_values_until_they_are_removed(run):
    layer, x, seen = nn.ReLU(), mg.tensor([-1.0, 2.0]), []
    forward = run(lambda x: layer(x))
    assert forward(x).tolist() == [0, 2]
    before = layer.register_forward_pre_hook(lambda module, args: -args[0])
    with layer.register_forward_hook(lambda module, args, out: out * 10):
        assert forward(x).tolist() == [10, 0]
    assert forward(x).tolist() == [1, 0]
    before.remove()
    layer.register_forward_hook(lambda *arguments: seen.append(arguments))
    assert layer(x).tolist() == seen[0][2].tolist() == [0, 2]


def test_containers():
    layers = nn.ModuleList([nn.ReLU()]).extend([nn.Linear(1, 1), nn.Tanh()])
    named = nn.ModuleDict({"a": layers[1:], "b": nn.Identity()})
    del named["b"]
    assert (list(named), len(named.a), list(named.state_dict())) == (["a"], 2, ["a.0.weight", "a.0.bias"])
    order = []
    named.apply(lambda module: order.append(type(module).__name__))
    assert order == ["Linear", "Tanh", "ModuleList", "ModuleDict"]


@pytest.mark.parametrize(
    ("fill", "std"),
    [
        (lambda w: nn.init.xavier_uniform_(w, gain=2), 2 * np.sqrt(2 / (400 + 800))),
        (nn.init.xavier_normal_, np.sqrt(2 / (400 + 800))),
        (nn.init.kaiming_uniform_, np.sqrt(2 / 400)),
        (lambda w: nn.init.kaiming_normal_(w, mode="fan_out", nonlinearity="tanh"), 5 / 3 / np.sqrt(800)),
        (lambda w: nn.init.normal_(w, std=0.02), 0.02),
        (lambda w: nn.init.uniform_(w, -3, 3), np.sqrt(3)),
        (lambda w: nn.init.constant_(w, 0), 0),
    ],
)
def test_initialisers_have_the_right_spread(fill, std):
    weight = nn.Conv2d(100, 200, 2).weight
    assert fill(weight) is weight
    assert weight.square().mean().sqrt().item() == pytest.approx(std, rel=0.01)


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (2, 3, 4)])
def test_orthogonal(shape):
    w = nn.init.orthogonal_(mg.zeros(shape, "float64"), gain=2).reshape(shape[0], -1)
    assert_close(w.T @ w if shape == (7, 3) else w @ w.T, 4 * np.eye(min(w.shape)))


def test_one_hot_finds_its_width():
    assert_same(F.one_hot([2, 0]), np.int64([[0, 0, 1], [1, 0, 0]]))


@pytest.mark.parametrize(
    ("layer", "inputs", "message"),
    [
        (nn.Conv2d(3, 4, 3), [(2, 8, 8, 3)], r"conv2d.*3 channels.*\(2, 8, 8, 3\).*moveaxis"),
        (nn.Conv2d(1, 4, 3), [(8, 8)], r"conv2d.*\(8, 8\)"),
        (nn.Conv1d(1, 4, 5), [(1, 4)], r"conv1d.*\(1, 4\).*padding"),
        (nn.MaxPool2d(2, padding=2), [(1, 4, 4)], "max_pool2d's padding"),
        (nn.BatchNorm2d(3), [(2, 4, 2, 2)], r"BatchNorm2d\(3\).*\(2, 4, 2, 2\)"),
        (nn.LayerNorm(3), [(2, 4)], r"layer_norm.*\(3,\).*\(2, 4\)"),
        (nn.LSTM(3, 4), [(5, 2, 2)], r"LSTM.*\(5, 2, 2\)"),
        (nn.GRU(3, 4), [(5, 2, 3), (2, 4)], r"GRU.*\(1, 2, 4\)"),
        (nn.MultiheadAttention(4, 2), [(3, 4), (3, 4), (2, 4)], r"MultiheadAttention.*\(2, 4\)"),
        (F.scaled_dot_product_attention, [(3, 4), (3, 5), (3, 4)], r"attention.*\(3, 5\)"),
        (nn.Embedding(3, 2), [(2,)], "embedding needs integers"),
        (lambda: nn.functional.embedding([-1], mg.ones((3, 2))), [], "embedding got -1.*0 to 2"),
        (nn.L1Loss(), [(3, 1), (3,)], r"l1_loss.*\(3, 1\)"),
        (lambda x: F.binary_cross_entropy(2 * x, x), [(2,)], "with_logits"),
        (lambda x: F.binary_cross_entropy_with_logits(x, -x), [(2,)], "targets between 0 and 1"),
    ],
)
def test_bad_inputs_name_the_layer_and_the_shapes(run, layer, inputs, message):
    with pytest.raises(ValueError, match=message):
        run(layer)(*map(mg.ones, inputs))
