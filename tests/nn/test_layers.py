"""What a comparison with PyTorch cannot check in the layers: minigrad's own features, errors and initialisation."""

import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F
from tests.helpers import assert_close, assert_same, leaf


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


@pytest.mark.parametrize("settings", [(0, 1, -2, 2), (0, 0.02, -2, 2), (1, 2, 0, np.inf), (0, 1, -6, -5.5)])
def test_trunc_normal_follows_the_part_of_the_normal_between_its_ends(settings, device):
    mean, std, a, b = settings
    draws = np.sort(nn.init.trunc_normal_(mg.zeros(5000, device=device), *settings).numpy())
    low, high, *below = (math.erfc((mean - x) / std / math.sqrt(2)) for x in (a, b, *draws.tolist()))
    assert a <= draws[0] and draws[-1] <= b
    # Kolmogorov's test, at a level of 0.1%.
    assert np.abs((np.array(below) - low) / (high - low) - np.linspace(0, 1, 5000)).max() < 1.95 / np.sqrt(5000)


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (2, 3, 4)])
def test_orthogonal(shape):
    w = nn.init.orthogonal_(mg.zeros(shape, "float64"), gain=2).reshape(shape[0], -1)
    assert_close(w.T @ w if shape == (7, 3) else w @ w.T, 4 * np.eye(min(w.shape)))


def test_dropout2d_drops_whole_channels(run):
    out = run(nn.Dropout2d(0.25))(mg.ones((100, 100, 2, 3))).numpy()
    assert (out == out[..., :1, :1]).all() and set(out.ravel()) == {0, np.float32(1 / 0.75)}
    assert out.mean() == pytest.approx(1, abs=0.02) and 0 < out[0].mean() != out[1].mean()
    assert (nn.Dropout2d().eval()(out) == out).all()


@pytest.mark.parametrize("axis", [0, -1])
def test_gumbel_softmax_draws_each_class_as_often_as_its_probability(axis, device):
    shares = np.array([0.1, 0, 0.6, 0.3])
    logits = mg.moveaxis(mg.tensor(np.tile(shares, (5000, 1)), "float32", device).log(), -1, axis)
    draws = F.gumbel_softmax(logits, 0.5, hard=True, axis=axis)
    assert draws.dtype == "float32" and set(draws.ravel().tolist()) == {0, 1} and (draws.sum(axis) == 1).all()
    assert_close(draws.mean(axis + 1 if axis == 0 else 0), shares, 0.02)


def test_gumbel_softmax_has_the_gradient_of_the_soft_draw_even_when_hard(run):
    def draw(x, tau, hard):
        out = F.gumbel_softmax(x, tau, hard)
        return out, (out * weights).sum().backward()[x]

    x, weights, results = leaf(np.sin(np.arange(6)).reshape(2, 3)), np.arange(3.0), []
    for function, tau, hard in [(draw, 1.0, False), (draw, 0.5, False), (run(draw), 0.5, True)]:
        mg.seed(1)
        results.append([part.numpy() for part in function(x, tau, hard)])
    (warm, _), (soft, grad), (hard, hard_grad) = results
    assert_close(soft, warm**2 / (warm**2).sum(1, keepdims=True))
    assert_close(grad, soft * (weights - (soft @ weights)[:, None]) / 0.5)
    assert_close(hard, np.eye(3)[soft.argmax(1)], 0)
    assert_close(hard_grad, grad)
    assert len(set(mg.vmap(F.gumbel_softmax)(mg.zeros((5, 2)))[:, 0].tolist())) == 5


def test_a_transformer_is_causal_by_a_flag_as_by_its_mask_and_starts_with_layers_that_differ():
    model, x = nn.Transformer(4, 2, 2, 2, 8, dropout=0.0), mg.random.normal((3, 2, 4))
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    assert_same(mask, np.triu(np.full((3, 3), -np.inf, "float32"), 1))
    flagged = model(x, x, src_is_causal=True, tgt_is_causal=True, memory_is_causal=True)
    assert_close(flagged, model(x, x, mask, mask, mask), 1e-6)
    assert_close(flagged[:2], model(x[:2], x[:2], *[mask[:2, :2]] * 3), 1e-5)
    assert (model.decoder.layers[0].linear1.weight != model.decoder.layers[1].linear1.weight).all()
    assert nn.Transformer(4, 2, 1, 1, 8, custom_encoder=model.encoder).encoder is model.encoder


@pytest.mark.slow
def test_other_lengths_need_no_new_trace_and_are_still_checked():
    layer, x = nn.RNN(2, 3), mg.random.normal((4, 2, 2))
    final = mg.jit(lambda lengths: layer(x, lengths=lengths)[1][0])
    sources = set()
    for a, b in [(1, 1), (1, 2), (1, 3), (1, 4), (2, 1), (3, 1), (4, 1), (4, 4)]:  # six traces would warn
        assert_close(final(mg.tensor([a, b])), mg.concatenate([layer(x[:a, 0])[1], layer(x[:b, 1])[1]]), 1e-6)
        sources.add(final.source())
    assert len(sources) == 1
    with pytest.raises(ValueError, match="length of 5, but has 4 steps"):
        final(mg.tensor([1, 5]))


def test_lengths_may_be_zero_unbatched_or_mapped():
    layer, x, first = nn.GRU(2, 3, bidirectional=True), mg.random.normal((4, 3, 2)), mg.random.normal((2, 3, 3))
    outputs, final = layer(x, first, lengths=[0, 4, 2])
    assert not outputs[:, 0].any() and (final[:, 0] == first[:, 0]).all()
    mapped = mg.vmap(lambda x, h, n: layer(x, h, lengths=n), (1, 1, 0), 1)(x, first, mg.tensor([0, 4, 2]))
    assert_close(mapped[0], outputs, 1e-6)
    assert_close(mapped[1], final, 1e-6)


def test_grid_sample_reads_nothing_at_a_point_that_is_not_finite():
    grid = mg.tensor([[[[np.nan, 0], [1e30, 0], [0, 0]]]])
    assert_same(F.grid_sample(mg.ones((1, 1, 2, 2)), grid).ravel(), np.float32([np.nan, 0, 1]))


def test_padding_keeps_the_dtype_and_never_returns_its_input():
    x = mg.tensor([True, False])
    assert_same(F.pad(x, (1, 0), value=True), np.array([True, True, False]))
    F.pad(x, (0, -1))[0] = False
    assert x[0]


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: nn.GRU(1, 1)(mg.ones((3, 2, 1)), lengths=[1, 2, 3]), ValueError, r"shape \(2,\).*batch_first"),
        (lambda: nn.GRU(1, 1)(mg.ones((3, 2, 1)), lengths=[1.0, 2.0]), TypeError, "lengths are integers"),
        (lambda: nn.GRU(1, 1)(mg.ones((3, 2, 1)), lengths=[1, -1]), ValueError, "length of -1"),
        (lambda: F.pad(mg.ones((2, 2)), ((0, 0), (1, 1))), TypeError, "unlike mg.pad"),
        (lambda: nn.Unflatten(1, (-1, -1)), ValueError, "only one may be -1"),
        (lambda: nn.Unflatten(dim=1, unflattened_size=(2,)), TypeError, "axis="),
        (lambda: nn.init.trunc_normal_(mg.ones(1), a=1, b=1), ValueError, "a < b"),
        (lambda: nn.init.trunc_normal_(mg.ones(1), 3, 0.1), ValueError, "within 6 std"),
        (lambda: nn.Dropout2d(2), ValueError, "Dropout2d's p"),
        (lambda: nn.InstanceNorm1d(2, momentum=None, track_running_stats=True), ValueError, "needs a momentum"),
        (lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer, 2), TypeError, "copies a layer"),
        (lambda: nn.Transformer(4, 2, 0), ValueError, "at least 1"),
        (lambda: nn.Embedding.from_pretrained(mg.ones(3)), ValueError, r"from_pretrained.*\(3,\)"),
    ],
)
def test_bad_settings(action, error, message):
    with pytest.raises(error, match=message):
        action()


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
        (nn.ConvTranspose1d(3, 4, 3), [(2, 4, 8)], r"conv_transpose1d.*3 channels.*\(2, 4, 8\)"),
        (nn.ConvTranspose1d(1, 1, 3, output_padding=1), [(1, 8)], "less than its stride"),
        (nn.InstanceNorm2d(3), [(2, 4, 5, 5)], r"3 channels in axis 1.*\(2, 4, 5, 5\)"),
        (nn.InstanceNorm1d(3), [(2, 3, 5, 5)], r"InstanceNorm1d needs \(batch, channels, length\)"),
        (nn.InstanceNorm1d(3), [(2, 3, 1)], "more than one value"),
        (nn.Dropout2d(), [(2, 3)], r"dropout2d.*\(2, 3\)"),
        (nn.AdaptiveMaxPool2d(2), [(1, 0, 3)], "no values"),
        (nn.AdaptiveMaxPool2d((1, 2, 3)), [(1, 3, 3)], "output_size"),
        (nn.PixelShuffle(2), [(6, 2, 2)], r"multiple of 4.*\(6, 2, 2\)"),
        (nn.Unflatten(1, (4, -1)), [(2, 6)], r"axis 1 of shape \(2, 6\) into \(4, -1\)"),
        (nn.PReLU(3), [(3, 4)], r"prelu.*\(3,\).*\(3, 4\)"),
        (nn.GLU(), [(2, 3)], "cannot halve"),
        (nn.Upsample(4, mode="bilinear"), [(1, 3, 3)], r"'bilinear' needs 4 axes"),
        (nn.Upsample(4, mode="area"), [(1, 1, 3, 3)], "one of nearest, linear, bilinear"),
        (nn.Upsample(4, mode="bicubic"), [(1, 1, 3)], "'bicubic' needs 4 axes"),
        (nn.Unfold(2), [(4, 4)], r"unfold needs \(batch, channels, height, width\)"),
        (nn.Unfold(5), [(1, 4, 4)], "unfold has a window that spans"),
        (nn.Fold(4, 2), [(1, 4, 8)], r"fold needs \(batch, channels \* 4, 9\)"),
        (nn.Fold(4, 2), [(1, 5, 9)], r"fold needs .*\(1, 5, 9\)"),
        (nn.Upsample(4, align_corners=True), [(1, 1, 3)], "only in a linear or cubic mode"),
        (F.grid_sample, [(2, 1, 3, 3), (1, 2, 2, 2)], r"grid_sample.*\(1, 2, 2, 2\)"),
        (lambda x: F.grid_sample(x, x, padding_mode="reflect"), [(1, 1, 2, 2)], "'reflection'"),
        (lambda x: F.grid_sample(x, x, "bicubic"), [(1, 1, 2, 2)], "'bilinear' or 'nearest'"),
        (lambda x: F.pad(x, (1, 1, 1)), [(2, 2)], "two numbers for each"),
        (lambda x: F.pad(x, (-2, -1)), [(2, 2)], "cannot crop 3"),
        (lambda x: F.pad(x, (2, 0), "reflect"), [(2, 2)], "at most 1"),
        (lambda x: F.pad(x, (3, 0), "circular"), [(2, 2)], "at most 2"),
        (lambda x: F.pad(x, (1, 0), "edge"), [(2, 2)], "replicate"),
        (lambda x: F.pad(x, (1, 0), "reflect", 5), [(2, 2)], "only in mode 'constant'"),
        (lambda x: F.gumbel_softmax(x, 0), [(2,)], "tau above 0"),
        (nn.SmoothL1Loss(beta=-1), [(2,), (2,)], "beta of 0 or more"),
        (nn.GaussianNLLLoss(), [(2, 3), (2, 3), (3,)], r"var of shape \(3,\)"),
        (lambda x: F.gaussian_nll_loss(x, x, -x), [(2,)], "var of 0 or more, but got -1"),
        (nn.Transformer(4, 2, 1, 1, 4), [(3, 2, 4), (3, 5, 4)], r"decoder.layers.0.multihead_attn.*\(3, 5, 4\)"),
    ],
)
def test_bad_inputs_name_the_layer_and_the_shapes(run, layer, inputs, message):
    with pytest.raises(ValueError, match=message):
        run(layer)(*map(mg.ones, inputs))
