"""Every layer and loss takes PyTorch's weights, and matches its outputs, gradients and buffers."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F
from tests.helpers import assert_close, peer

torch = peer("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def flags(self, *names):
        return {name: self.pick(False, True) for name in names}

    def x(self, *shape):
        return np.asarray(self.rng.normal(size=shape).astype("float32"), "float64")

    def p(self, *shape):
        return 1 / (1 + np.exp(-self.x(*shape)))

    def any_shape(self):
        return self.pick((), (0, 2), (3,), (2, 5), (2, 1, 3))

    def sizes(self, count, *options):
        return self.pick(self.pick(*options), tuple(self.pick(*options) for _ in range(count)))

    def images(self, count, channels):
        return self.x(*self.pick((), (1,), (2,)), channels, *(self.pick(7, 8, 9) for _ in range(count)))


def conv(d, count, transposed=False):
    groups = d.pick(1, 1, 2)
    settings = {
        "in_channels": 2,
        "out_channels": 2 * d.pick(1, 3),
        "kernel_size": d.sizes(count, 1, 2, 3),
        "groups": groups,
    }
    settings |= {
        "stride": d.sizes(count, 1, 2, 3),
        "padding": d.sizes(count, 0, 1, 2),
        "dilation": d.sizes(count, 1, 2),
    }
    if transposed:
        settings |= d.pick({}, {"stride": 2, "output_padding": (1, 0)})
    else:
        settings |= d.pick({}, {"stride": 1, "padding": d.pick("same", "valid")})
        settings["padding_mode"] = d.pick("zeros", "zeros", "reflect", "replicate", "circular")
    return settings | d.flags("bias"), [d.images(count, 2)]


def pool(d, count, **more):
    settings = {"kernel_size": d.sizes(count, 2, 3), "stride": d.pick(None, d.sizes(count, 1, 2, 3))}
    return settings | {"padding": d.sizes(count, 0, 1)} | d.flags("ceil_mode") | more, [d.images(count, 2)]


def batch_norm(d, shape):
    return {"num_features": 3, "momentum": d.pick(0.1, None), **d.flags("affine", "track_running_stats")}, [d.x(*shape)]


def recurrent(d, states=1, **more):
    settings = {"input_size": 3, "hidden_size": 4, "num_layers": d.pick(1, 2), **more}
    settings |= d.flags("bias", "batch_first", "bidirectional")
    batch = d.pick((), (2,))
    x = d.x(*batch, 3, 3) if settings["batch_first"] else d.x(3, *batch, 3)
    sizes = [more.get("proj_size") or 4, 4][:states]
    state = tuple(d.x(settings["num_layers"] * (1 + settings["bidirectional"]), *batch, size) for size in sizes)
    return settings, [x, d.pick(None, state if states == 2 else state[0])]


def cell(d, states=1, **more):
    batch = d.pick((), (2,))
    state = tuple(d.x(*batch, 4) for _ in range(states))
    return {"input_size": 3, "hidden_size": 4, **d.flags("bias"), **more}, [
        d.x(*batch, 3),
        d.pick(None, state if states == 2 else state[0]),
    ]


def masks(d, batch, queries, keys):
    hidden, padding = (
        d.rng.random(d.pick((queries, keys), (2 * (batch or (1,))[0], queries, keys))) < 0.4,
        d.rng.random((*batch, keys)) < 0.4,
    )
    hidden[..., 0] = padding[..., 0] = False  # PyTorch gives NaN for a query that sees nothing
    return d.pick((None, None), (hidden, None), (hidden, padding), (d.x(queries, keys), None), (None, padding))


def attention(d):
    size, batch, flags = d.pick(6, 5), d.pick((), (3,)), d.flags("bias", "batch_first", "add_bias_kv", "add_zero_attn")
    shapes = [(*batch, n, e) if flags["batch_first"] else (n, *batch, e) for n, e in ((2, 6), (4, size), (4, size))]
    hidden, padding = masks(d, batch, 2, 4)
    settings = {"embed_dim": 6, "num_heads": 2, "kdim": size, "vdim": size, **flags}
    return settings, [*(d.x(*shape) for shape in shapes), padding, d.pick(False, True), hidden, d.pick(False, True)]


def encoder(d):
    settings = {"d_model": 6, "nhead": 2, "dim_feedforward": 5, "dropout": 0.0, "activation": d.pick("relu", "gelu")}
    return settings | d.flags("batch_first", "norm_first", "bias"), [d.x(3, 3, 6), *masks(d, (3,), 3, 3)]


def loss(d, inputs=None, **more):
    shape = d.pick((), (3,), (2, 5))
    return {"reduction": d.pick("mean", "sum", "none"), **more}, inputs or [d.x(*shape), d.x(*shape)]


def labelled(d, **more):
    rest = d.pick((), (2,))
    return loss(
        d,
        [d.x(5, 4, *rest), d.rng.integers(4, size=(5, *rest))],
        weight=d.pick(None, d.p(4)),
        ignore_index=d.pick(-100, 1),
        **more,
    )


def activation(**options):
    return lambda d: ({name: d.pick(*values) for name, values in options.items()}, [3 * d.x(*d.any_shape())])


LAYERS = {
    **{name: activation() for name in ("ReLU", "Tanh", "Sigmoid", "SiLU", "Identity")},
    "GELU": activation(approximate=["none", "tanh"]),
    "LeakyReLU": activation(negative_slope=[0.01, 0.3]),
    "ELU": activation(alpha=[1.0, 0.5]),
    "Softplus": activation(beta=[1.0, 2.0], threshold=[20, 1]),
    "Dropout": activation(p=[0.0, 1.0]),
    "Softmax": lambda d: ({"axis": d.pick(0, -1)}, [d.x(3, d.pick(0, 4))]),
    "LogSoftmax": lambda d: ({"axis": d.pick(0, -1)}, [d.x(3, d.pick(0, 4))]),
    "Flatten": lambda d: ({}, [d.x(2, 3, d.pick(0, 4))]),
    "Linear": lambda d: ({"in_features": 3, "out_features": 2, **d.flags("bias")}, [d.x(*d.any_shape(), 3)]),
    "Embedding": lambda d: (
        {"num_embeddings": 4, "embedding_dim": 3, "padding_idx": d.pick(None, 1, -1)},
        [d.rng.integers(4, size=d.any_shape())],
    ),
    "Conv1d": lambda d: conv(d, 1),
    "Conv2d": lambda d: conv(d, 2),
    "ConvTranspose2d": lambda d: conv(d, 2, transposed=True),
    "MaxPool1d": lambda d: pool(d, 1, dilation=d.pick(1, 2), **d.flags("return_indices")),
    "MaxPool2d": lambda d: pool(d, 2, dilation=d.sizes(2, 1, 2), **d.flags("return_indices")),
    "AvgPool1d": lambda d: pool(d, 1, **d.flags("count_include_pad")),
    "AvgPool2d": lambda d: pool(d, 2, **d.flags("count_include_pad"), divisor_override=d.pick(None, None, 3)),
    "AdaptiveAvgPool1d": lambda d: ({"output_size": d.pick(1, 3, 4, 11)}, [d.images(1, 2)]),
    "AdaptiveAvgPool2d": lambda d: ({"output_size": d.pick(1, 3, (None, 4), (2, 11))}, [d.images(2, 2)]),
    "Upsample": lambda d: (
        d.pick({"size": d.pick(5, 14, 20)}, {"scale_factor": d.pick(2, 3, 1.5, 0.6)}),
        [d.x(2, 1, *d.pick((7,), (4, 6)))],
    ),
    "BatchNorm1d": lambda d: batch_norm(d, d.pick((4, 3), (1, 3, 5))),
    "BatchNorm2d": lambda d: batch_norm(d, (2, 3, 2, 4)),
    "LayerNorm": lambda d: (
        {"normalized_shape": d.pick(4, (3, 4)), **d.flags("elementwise_affine", "bias")},
        [d.x(*d.any_shape(), 3, 4)],
    ),
    "RMSNorm": lambda d: (
        {"normalized_shape": d.pick(4, (3, 4)), **d.flags("elementwise_affine")},
        [d.x(*d.any_shape(), 3, 4)],
    ),
    "GroupNorm": lambda d: (
        {"num_groups": d.pick(1, 2), "num_channels": 6, **d.flags("affine")},
        [d.x(2, 6, *d.pick((), (3, 2)))],
    ),
    "RNN": lambda d: recurrent(d, nonlinearity=d.pick("tanh", "relu")),
    "LSTM": lambda d: recurrent(d, 2, proj_size=d.pick(0, 2)),
    "GRU": recurrent,
    "RNNCell": lambda d: cell(d, nonlinearity=d.pick("tanh", "relu")),
    "LSTMCell": lambda d: cell(d, 2),
    "GRUCell": cell,
    "MultiheadAttention": attention,
    "TransformerEncoderLayer": encoder,
    "MSELoss": loss,
    "L1Loss": loss,
    "HuberLoss": lambda d: loss(d, delta=d.pick(1.0, 0.3)),
    "BCELoss": lambda d: loss(d, [d.p(2, 3), d.p(2, 3)], weight=d.pick(None, d.p(3))),
    "BCEWithLogitsLoss": lambda d: loss(
        d, [d.x(2, 3), d.p(2, 3)], weight=d.pick(None, d.p(2, 1)), pos_weight=d.pick(None, d.p(3))
    ),
    "KLDivLoss": lambda d: loss(
        d, [d.x(2, 3), d.p(2, 3)], **d.flags("log_target"), **d.pick({}, {"reduction": "batchmean"})
    ),
    "CrossEntropyLoss": lambda d: labelled(d, label_smoothing=d.pick(0.0, 0.1)),
    "NLLLoss": labelled,
}


def scaled_attention(d):
    mask, heads = d.pick(None, d.x(3, 4), d.rng.random((2, 1, 3, 4)) < 0.5), d.pick(1, 2, 4)
    settings = {"scale": d.pick(None, 0.3), "is_causal": mask is None and d.pick(False, True), "enable_gqa": heads == 2}
    return settings, [d.x(2, 4, 3, 5), d.x(2, heads, 4, 5), d.x(2, heads, 4, 2), mask]


FUNCTIONS = {
    "scaled_dot_product_attention": scaled_attention,
    "normalize": lambda d: ({"p": d.pick(1.0, 2.0, 3.0), "axis": d.pick(0, -1)}, [d.x(3, 4)]),
    "cosine_similarity": lambda d: ({"axis": d.pick(0, 1, -1)}, [d.x(3, 4), d.x(*d.pick((3, 4), (1, 4)))]),
    "one_hot": lambda d: ({"num_classes": 5}, [d.rng.integers(5, size=d.any_shape())]),
}


def converted(value, convert):
    if isinstance(value, tuple) and isinstance(value[0], np.ndarray):
        return tuple(map(convert, value))
    return convert(np.asarray(value)) if isinstance(value, (np.ndarray, np.generic)) else value


def score(outputs, convert):
    floats = [out for out in mg.tree.leaves(outputs) if "float" in str(out.dtype)]
    return sum((out * convert(np.cos(np.arange(np.prod(out.shape))).reshape(out.shape))).sum() for out in floats)


def both_sides(name, number, dtype, device):
    """Our side as a function to run, and what PyTorch gets."""
    d = Draw([number, *name.encode()])
    settings, inputs = (LAYERS | FUNCTIONS)[name](d)

    def to_torch(array, grad=False):
        return torch.tensor(array, requires_grad=grad and array.dtype.kind == "f")

    def to_ours(array):
        is_float = array.dtype.kind == "f"
        return mg.tensor(array.T, dtype if is_float else None, device, requires_grad=is_float).T  # not contiguous

    their_settings = {"dim" if key == "axis" else key: converted(value, to_torch) for key, value in settings.items()}
    their_inputs = [converted(value, lambda array: to_torch(array, grad=True)) for value in inputs]
    if name in FUNCTIONS:
        theirs, ours = torch.nn.Identity(), nn.Identity()
        theirs.forward = lambda *xs: getattr(torch.nn.functional, name)(*xs, **their_settings)
        ours.forward = lambda *xs: getattr(F, name)(*xs, **settings)
    else:
        theirs, ours = getattr(torch.nn, name)(**their_settings).double(), getattr(nn, name)(**settings).astype(dtype)
        for key, tensor in theirs.state_dict().items():
            if tensor.is_floating_point() and not name.endswith("Loss"):
                tensor.copy_(to_torch(np.asarray(d.p(*tensor.shape) if "var" in key else d.x(*tensor.shape) / 2)))
        assert list(ours.state_dict()) == list(theirs.state_dict())
        ours.load_state_dict(theirs.state_dict())
    ours.to(device)
    training = "Batch" not in name or number % 3 > 0
    ours.train(training), theirs.train(training)

    outputs = theirs(*their_inputs)
    sources = [x for x in (*mg.tree.leaves(their_inputs), *theirs.parameters()) if getattr(x, "requires_grad", False)]
    grads = torch.autograd.grad(score(outputs, to_torch), sources) if sources else []

    def our_side():
        xs = [converted(value, to_ours) for value in inputs]
        outputs = ours(*xs)
        sources = [x for x in (*mg.tree.leaves(xs), *ours.parameters()) if getattr(x, "requires_grad", False)]
        grads = score(outputs, np.asarray).backward(keep=sources) if sources else {}
        return [*mg.tree.leaves(outputs), *(grads[x] for x in sources), *ours.state_dict().values()]

    return our_side, [*mg.tree.leaves(outputs), *grads, *theirs.state_dict().values()], dtype


def test_every_layer_has_a_row():
    others = {"Module", "Parameter", "Sequential", "ModuleList", "ModuleDict", "RotaryEmbedding", "functional", "init"}
    others.add("Ensemble")  # PyTorch has none; test_ensemble.py compares it with lone models
    assert set(nn.__all__) == set(LAYERS) | others


@pytest.mark.parametrize("name", LAYERS | FUNCTIONS)
def test_outputs_gradients_and_buffers(name, device):
    plain = [both_sides(name, number, ("float64", "float32")[number % 2], device) for number in range(24)]
    compiled = [both_sides(name, number, ("float64", "float32")[number % 2], device) for number in range(2)]
    sides = [side for side, _, _ in compiled]
    results = [side() for side, _, _ in plain] + mg.jit(lambda: [side() for side in sides])()
    for got, (_, expected, dtype) in zip(results, plain + compiled, strict=True):
        for a, b in zip(got, expected, strict=True):
            assert a.dtype == (dtype if b.is_floating_point() else "int64")
            assert_close(a, b.detach(), 1e-10 if dtype == "float64" else 1e-4)


# Whole networks. One source builds each in both frameworks.


def cnn(nn, F):
    first = [nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(4, 6, 3, groups=2), nn.BatchNorm2d(6), nn.GELU(), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(6, 5))


def lstm(nn, F):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.head = nn.Embedding(5, 4), nn.Linear(12, 5)
            self.body = nn.LSTM(4, 6, num_layers=2, batch_first=True, bidirectional=True)

        def forward(self, x):
            return self.head(self.body(self.tokens(x))[0][:, -1])

    return Reader()


def gpt(nn, F):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)
            self.mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU("tanh"), nn.Linear(16, 8))

        def forward(self, x):
            qkv = self.qkv(self.norm(x)).reshape(*x.shape[:2], 3, 2, 4)
            heads = F.scaled_dot_product_attention(*(qkv[:, :, i].swapaxes(1, 2) for i in range(3)), is_causal=True)
            x = x + self.out(heads.swapaxes(1, 2).reshape(x.shape))
            return x + self.mlp(x)

    class GPT(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"tokens": nn.Embedding(5, 8), "places": nn.Embedding(4, 8)})
            self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(8, 5, bias=False)
            self.head.weight = self.parts.tokens.weight

        def forward(self, x):
            x = self.parts["tokens"](x) + self.parts["places"].weight
            for block in self.blocks:
                x = block(x)
            return self.head(x).reshape(-1, 5)

    return GPT()


@pytest.mark.parametrize("build", [cnn, lstm, gpt])
def test_a_network_matches_pytorch_through_20_adamw_steps(run, build, device):
    torch.manual_seed(0)
    theirs, ours = build(torch.nn, torch.nn.functional).double(), build(nn, F).astype("float64").to(device)
    ours.load_state_dict(theirs.state_dict())
    their_opt, our_opt, rng = (
        torch.optim.AdamW(theirs.parameters(), 3e-3),
        optim.AdamWConfig().init(),
        np.random.default_rng(0),
    )

    @run
    def step(x, y):
        loss, grads = mg.value_and_grad(lambda model: F.cross_entropy(model(x), y))(ours)
        our_opt.step(3e-3, ours, grads)
        return loss, grads

    for _ in range(20):
        x = rng.normal(size=(6, 1, 8, 8)) if build is cnn else rng.integers(5, size=(6, 4))
        y = rng.integers(5, size=24 if build is gpt else 6)
        their_opt.zero_grad()
        expected = torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y))
        expected.backward()
        their_opt.step()
        loss, grads = step(x, y)
        assert_close(loss, expected.detach(), 1e-7)
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert_close(grads[mine], other.grad, 1e-7)
    for path, value in theirs.state_dict().items():
        assert_close(ours.state_dict()[path], value, 1e-7)
