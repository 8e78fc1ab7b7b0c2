"""Every layer and loss takes PyTorch's weights, and then matches PyTorch's outputs, gradients and buffers.

The tables `LAYERS` and `FUNCTIONS` have a row for each name. A row is a function that takes a `Draw`, called `d`, and
returns one random case as `(settings, inputs)`: the constructor's keyword arguments, and the arguments of the call.
"""

from functools import partial

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F
from tests.helpers import assert_close, leaf, peer, value_and_gradients

torch = peer("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:enable_nested_tensor")


class Draw:
    """A seeded source of random settings and inputs for one test case."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def flags(self, *names):
        return {name: self.pick(False, True) for name in names}

    def x(self, *shape):
        """Return normal draws as float64. They are rounded to float32 first, so both dtypes hold them exactly."""
        return np.asarray(self.rng.normal(size=shape).astype("float32"), "float64")

    def p(self, *shape):
        """Return random probabilities."""
        return 1 / (1 + np.exp(-self.x(*shape)))

    def any_shape(self):
        return self.pick((), (0, 2), (3,), (2, 5), (2, 1, 3))

    def sizes(self, count, *options):
        """Return one of `options`, or a tuple of `count` of them, as for a kernel's size."""
        return self.pick(self.pick(*options), tuple(self.pick(*options) for _ in range(count)))

    def images(self, count, channels):
        """Return an input with `count` spatial axes, with or without a batch axis."""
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
        settings |= d.pick({}, {"stride": 2, "output_padding": (1, 0)[:count]})
    else:
        settings |= d.pick({}, {"stride": 1, "padding": d.pick("same", "valid")})
        settings["padding_mode"] = d.pick("zeros", "zeros", "reflect", "replicate", "circular")
    return settings | d.flags("bias"), [d.images(count, 2)]


def pool(d, count, **more):
    settings = {"kernel_size": d.sizes(count, 2, 3), "stride": d.pick(None, d.sizes(count, 1, 2, 3))}
    return settings | {"padding": d.sizes(count, 0, 1)} | d.flags("ceil_mode") | more, [d.images(count, 2)]


def batch_norm(d, shape):
    return {"num_features": 3, "momentum": d.pick(0.1, None), **d.flags("affine", "track_running_stats")}, [d.x(*shape)]


def instance_norm(d, count):
    settings = {"num_features": 3, "momentum": d.pick(0.1, 0.5), **d.flags("affine", "track_running_stats")}
    return settings, [d.images(count, 3)]


def resized(d):
    sizes = d.pick((7,), (4, 6), (1, 3), (2, 3, 2))
    settings = d.pick({"size": d.sizes(len(sizes), 1, 5, 14)}, {"scale_factor": d.pick(2, 3, 1.5)})
    if sizes[0] > 3:
        settings = d.pick(settings, settings, {"scale_factor": 0.6}, {"size": 20})
    linear = {"mode": ("linear", "bilinear", "trilinear")[len(sizes) - 1], "align_corners": d.pick(None, False, True)}
    if len(sizes) == 2 and d.pick(False, True):
        return settings | linear | {"mode": "bicubic"}, [d.x(2, 1, *sizes)]
    # A factor of 1.1 leaves these sizes as they are. In mode "nearest", PyTorch's forward and backward then disagree.
    return d.pick(settings, settings | linear, settings | linear, {"scale_factor": 1.1} | linear), [
        d.x(d.pick(2, 2, 0), 1, *sizes)
    ]


def patches(d, folds=False):
    settings = {"kernel_size": d.sizes(2, 1, 2, 3), "dilation": d.sizes(2, 1, 2), "padding": d.sizes(2, 0, 1, 2)}
    settings["stride"], images = d.sizes(2, 1, 2, 3), d.images(2, 2)
    if d.pick(False, False, True):  # patches that lie side by side
        settings = {"kernel_size": (2, 3), "stride": (2, 3), "padding": d.pick(0, (1, 3), 1)}
        images = d.x(*d.pick((), (2,)), 2, 4, 9)
    if not folds:
        return settings, [images]
    columns = torch.nn.functional.unfold(torch.tensor(images), **settings)
    return settings | {"output_size": images.shape[-2:]}, [d.x(*columns.shape)]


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
    """Return a random `(attention mask, padding mask)`, of which either may be `None`."""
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


def block(d):
    """Return the settings of a transformer layer."""
    settings = {"d_model": 6, "nhead": 2, "dim_feedforward": 5, "dropout": 0.0, "activation": d.pick("relu", "gelu")}
    return settings | d.flags("batch_first", "norm_first", "bias")


def encoder(d):
    return block(d), [d.x(3, 3, 6), *masks(d, (3,), 3, 3)]


def source_and_target(d, settings):
    """Return the inputs for a `Transformer`, with a source of 4 steps and a target of 2."""
    batch = d.pick((), (3,))
    source, target = (d.x(*batch, n, 6) if settings["batch_first"] else d.x(n, *batch, 6) for n in (4, 2))
    hidden, padding = zip(*(masks(d, batch, *sizes) for sizes in ((4, 4), (2, 2), (2, 4))))
    return [source, target, *hidden, *padding]


def decoder(d):
    source, target, _, hidden, memory_hidden, _, padding, memory_padding = source_and_target(d, settings := block(d))
    return settings, [target, source, hidden, memory_hidden, padding, memory_padding]


def stacked(d, kind, row):
    settings, inputs = row(d)
    layer = {f"{kind.lower()}_layer": lambda nn: getattr(nn, f"Transformer{kind}Layer")(**settings)}
    return layer | {"num_layers": d.pick(1, 2), "norm": d.pick(None, lambda nn: nn.LayerNorm(6))}, inputs


def transformer(d):
    settings = block(d) | {"num_encoder_layers": 1, "num_decoder_layers": d.pick(1, 1, 2)}
    return settings, source_and_target(d, settings)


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
    **{name: activation() for name in ("ReLU", "Tanh", "Sigmoid", "SiLU", "Identity", "ReLU6", "SELU", "Hardswish")},
    "GLU": lambda d: ({"axis": d.pick(0, -1)}, [d.x(2, 3, d.pick(0, 4))]),
    "PReLU": lambda d: d.pick(activation()(d), ({"num_parameters": 3}, [d.x(2, 3, *d.any_shape())])),
    "Dropout2d": lambda d: ({"p": d.pick(0.0, 1.0)}, [d.x(d.pick(0, 2), 3, *d.pick((4,), (2, 2)))]),
    "Unflatten": lambda d: (
        {"axis": d.pick(1, -2), "unflattened_size": d.pick((2, 3), (-1, 2), (6,), (1, -1, 3))},
        [d.x(2, 6, d.pick(0, 4))],
    ),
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
    "ConvTranspose1d": lambda d: conv(d, 1, transposed=True),
    "ConvTranspose2d": lambda d: conv(d, 2, transposed=True),
    "MaxPool1d": lambda d: pool(d, 1, dilation=d.pick(1, 2), **d.flags("return_indices")),
    "MaxPool2d": lambda d: pool(d, 2, dilation=d.sizes(2, 1, 2), **d.flags("return_indices")),
    "AvgPool1d": lambda d: pool(d, 1, **d.flags("count_include_pad")),
    "AvgPool2d": lambda d: pool(d, 2, **d.flags("count_include_pad"), divisor_override=d.pick(None, None, 3)),
    "AdaptiveAvgPool1d": lambda d: ({"output_size": d.pick(1, 3, 4, 11)}, [d.images(1, 2)]),
    "AdaptiveAvgPool2d": lambda d: ({"output_size": d.pick(1, 3, (None, 4), (2, 11))}, [d.images(2, 2)]),
    "AdaptiveMaxPool2d": lambda d: (
        {"output_size": d.pick(1, 3, (None, 4), (2, 11)), **d.flags("return_indices")},
        [d.images(2, 2).round(d.pick(0, 9))],  # with ties, and without
    ),
    "Upsample": resized,
    "Unfold": patches,
    "Fold": lambda d: patches(d, folds=True),
    "PixelShuffle": lambda d: ({"upscale_factor": d.pick(1, 2, 3)}, [d.x(*d.pick((), (2,), (1, 2)), 36, 2, 3)]),
    "InstanceNorm1d": lambda d: instance_norm(d, 1),
    "InstanceNorm2d": lambda d: instance_norm(d, 2),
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
    "TransformerDecoderLayer": decoder,
    "TransformerEncoder": lambda d: stacked(d, "Encoder", encoder),
    "TransformerDecoder": lambda d: stacked(d, "Decoder", decoder),
    "Transformer": transformer,
    "SmoothL1Loss": lambda d: loss(d, beta=d.pick(1.0, 0.3, 0.0)),
    "GaussianNLLLoss": lambda d: loss(
        d,
        [d.x(3, 3), d.x(3, 3), d.pick(0.5, d.p(3, 3), d.p(3), d.p(3, 1), d.p(1, 3))],
        eps=d.pick(1e-6, 0.4),
        **d.flags("full"),
    ),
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


def padding(d):
    mode, count = d.pick("constant", "reflect", "replicate", "circular"), d.pick(1, 2, 3)
    settings = {"pad": [d.pick(0, 1, 2, -1) for _ in range(2 * count)], "mode": mode}
    if mode == "constant":
        return settings | {"value": d.pick(None, -1.5)}, [d.x(*d.any_shape(), *[4] * count)]
    return settings, [d.x(*d.pick((2,), (1, 2)), *[4] * count)]


def sampling(d):
    settings = {"mode": d.pick("bilinear", "bilinear", "nearest"), **d.flags("align_corners")}
    settings["padding_mode"], batch = d.pick("zeros", "border", "reflection"), d.pick(2, 2, 1, 0)
    return settings, [d.x(batch, 3, d.pick(1, 4), 5), d.pick(0.7, 3) * d.x(batch, 2, 3, 2)]


FUNCTIONS = {
    "pad": padding,
    "grid_sample": sampling,
    "logsigmoid": lambda d: ({}, [d.pick(1, 200) * d.x(*d.any_shape())]),
    "scaled_dot_product_attention": scaled_attention,
    "normalize": lambda d: ({"p": d.pick(1.0, 2.0, 3.0), "axis": d.pick(0, -1)}, [d.x(3, 4)]),
    "cosine_similarity": lambda d: ({"axis": d.pick(0, 1, -1)}, [d.x(3, 4), d.x(*d.pick((3, 4), (1, 4)))]),
    "one_hot": lambda d: ({"num_classes": 5}, [d.rng.integers(5, size=d.any_shape())]),
}


def converted(value, convert):
    """Apply `convert` to an array or to a tuple of arrays, and leave any other value as it is."""
    if isinstance(value, tuple) and isinstance(value[0], np.ndarray):
        return tuple(map(convert, value))
    return convert(np.asarray(value)) if isinstance(value, (np.ndarray, np.generic)) else value


def score(outputs, convert):
    """Reduce the float outputs to one number to differentiate, with a different weight for each element."""
    floats = [out for out in mg.tree.leaves(outputs) if "float" in str(out.dtype)]
    return sum((out * convert(np.cos(np.arange(np.prod(out.shape))).reshape(out.shape))).sum() for out in floats)


def made(space, name, settings):
    """Build the layer `name` of the namespace `space`. A setting that is a function is called to make a sublayer."""
    return getattr(space, name)(**{key: value(space) if callable(value) else value for key, value in settings.items()})


def both_sides(name, number, dtype, device):
    """Return case `number` of a row as `(a function that computes minigrad's results, PyTorch's results, dtype)`."""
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
        theirs, ours = made(torch.nn, name, their_settings).double(), made(nn, name, settings).astype(dtype)
        for key, tensor in theirs.state_dict().items():
            if tensor.is_floating_point() and not name.endswith("Loss"):
                tensor.copy_(to_torch(np.asarray(d.p(*tensor.shape) if "var" in key else d.x(*tensor.shape) / 2)))
        assert list(ours.state_dict()) == list(theirs.state_dict())
        ours.load_state_dict(theirs.state_dict())
    ours.to(device)
    training = "running_mean" not in ours.state_dict() or number % 3 > 0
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
    others.add("Ensemble")  # PyTorch has none; test_ensemble.py compares it with models that are trained alone
    others.add("CTCLoss")  # PyTorch's gradient is right only after `log_softmax`, so test_ctc.py compares the two
    others |= {"ParameterList", "ParameterDict", "utils"}  # they have tests of their own below
    assert set(nn.__all__) == set(LAYERS) | others


# The number of cases to compile, for the layers that take seconds to compile. One `Transformer` is enough, since it
# runs all the code of its parts.
COMPILED_CASES = {"Transformer": 1, "TransformerEncoder": 0, "TransformerDecoder": 0, "TransformerDecoderLayer": 0}


@pytest.mark.parametrize("name", LAYERS | FUNCTIONS)
def test_outputs_gradients_and_buffers(name, device):
    eager, compiled = (
        [both_sides(name, number, ("float64", "float32")[number % 2], device) for number in range(count)]
        for count in ((8, COMPILED_CASES[name]) if name in COMPILED_CASES else (24, 2))
    )
    sides = [side for side, _, _ in compiled]
    results = [side() for side, _, _ in eager] + mg.jit(lambda: [side() for side in sides])()
    for got, (_, expected, dtype) in zip(results, eager + compiled, strict=True):
        for a, b in zip(got, expected, strict=True):
            assert a.dtype == (dtype if b.is_floating_point() else "int64")
            assert_close(a, b.detach(), 1e-10 if dtype == "float64" else 1e-4)


@pytest.mark.parametrize("name", LAYERS | FUNCTIONS)
def test_vmap_equals_a_loop_over_the_examples(name):
    for number in range(3):
        settings, inputs = (LAYERS | FUNCTIONS)[name](Draw([number, *name.encode()]))
        layer = made(nn, name, settings).astype("float64").eval() if name in LAYERS else None
        call = partial(getattr(F, name), **settings) if layer is None else layer
        mapped = [i for i, x in enumerate(inputs) if isinstance(x, (np.ndarray, np.generic))]

        def one(*arrays, call=call, inputs=inputs, mapped=mapped):
            outputs = mg.tree.leaves(call(*(dict(enumerate(inputs)) | dict(zip(mapped, arrays))).values()))
            return score(outputs, np.asarray) + mg.zeros((), "float64"), outputs

        floats = tuple(place for place, i in enumerate(mapped) if inputs[i].dtype.kind == "f")
        both = mg.grad(one, floats, has_aux=True) if floats else one
        stacks = [mg.tensor(np.stack([x, x * 0.7 if x.dtype.kind == "f" else x])) for x in (inputs[i] for i in mapped)]
        looped = zip(*(mg.tree.leaves(both(*example)) for example in zip(*stacks)))
        for got, expected in zip(mg.tree.leaves(mg.vmap(both)(*stacks)), looped, strict=True):
            assert_close(got, mg.stack(expected), 1e-10)


@pytest.mark.parametrize(("name", "kinks"), [("relu6", [0, 6]), ("hardswish", [-3, 3]), ("selu", [0])])
def test_values_and_gradients_at_kinks_and_far_out(name, kinks):
    theirs = torch.tensor([*kinks, -1e300, 1e300], dtype=torch.float64, requires_grad=True)
    (expected := getattr(torch.nn.functional, name)(theirs)).sum().backward()
    out, grad = value_and_gradients(getattr(F, name))(leaf(theirs.tolist()))
    assert_close(out, expected.detach())
    assert_close(grad, theirs.grad)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True, "proj_size": 2}),
        ("GRU", {"bidirectional": True}),
        ("RNN", {"num_layers": 2, "nonlinearity": "relu"}),
    ],
)
def test_lengths_equal_packing_whatever_is_in_the_padding(name, settings, device):
    d, packing, is_swapped = Draw(0), torch.nn.utils.rnn, settings.get("batch_first", False)
    theirs, ours = getattr(torch.nn, name)(3, 4, **settings).double(), getattr(nn, name)(3, 4, **settings)
    ours.astype("float64").to(device).load_state_dict(theirs.state_dict())
    x = d.x(3, 5, 3) if is_swapped else d.x(5, 3, 3)
    state = mg.tree.map(lambda part: d.x(*part.shape), ours(x)[1])

    def our_side(x, state, lengths):
        outputs = ours(x, state, lengths=lengths)
        grads = score(outputs, np.asarray).backward()
        return *mg.tree.leaves(outputs), *(grads[x] for x in (x, *mg.tree.leaves(state), *ours.parameters()))

    sides = [our_side, mg.jit(our_side)] if name == "GRU" else [our_side]
    for lengths in ([2, 5, 1], [4, 3, 3]):
        given = mg.tree.map(lambda array: torch.tensor(array, requires_grad=True), (x, state))
        packed, final = theirs(packing.pack_padded_sequence(given[0], lengths, is_swapped, False), given[1])
        outputs = packing.pad_packed_sequence(packed, is_swapped, total_length=5)[0], final
        grads = torch.autograd.grad(score(outputs, torch.tensor), [*mg.tree.leaves(given), *theirs.parameters()])
        is_real = np.arange(5)[:, None] < lengths
        spoilt = np.where((is_real.T if is_swapped else is_real)[..., None], x, np.nan)
        for side in sides:
            got = side(*mg.tree.map(lambda array: leaf(array, device=device), (spoilt, state)), mg.tensor(lengths))
            for a, b in zip(got, [*mg.tree.leaves(outputs), *grads], strict=True):
                assert_close(a, b.detach(), 1e-10)


NORMED = [
    ("weight_norm", {}, "Linear", (3, 2), (4, 3)),
    ("weight_norm", {"axis": None}, "Conv1d", (2, 3, 2), (2, 5)),
    ("weight_norm", {"axis": 1}, "Conv2d", (2, 3, 2), (2, 3, 3)),
    ("weight_norm", {"name": "bias"}, "Linear", (3, 2), (4, 3)),
    ("spectral_norm", {}, "Linear", (3, 2), (4, 3)),
    ("spectral_norm", {"n_power_iterations": 2}, "ConvTranspose2d", (2, 3, 2), (2, 2, 2)),
    ("spectral_norm", {"name": "weight_hh", "axis": 1}, "RNNCell", (3, 2), (4, 3)),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_normalised_weights_through_two_calls_before_each_backward_pass(run, device):
    def loss(layer, x):
        inputs = (x, x[:, :2]) if type(layer).__name__ == "RNNCell" else (x,)
        return layer(*inputs).sin().sum() + layer(*inputs).cos().sum()

    theirs, ours, xs = torch.nn.ModuleList(), nn.ModuleList(), [Draw(0).x(*row[-1]) for row in NORMED]
    for function, settings, name, sizes, _ in NORMED:
        their_settings = {"dim" if key == "axis" else key: value for key, value in settings.items()}
        theirs.append(getattr(torch.nn.utils, function)(getattr(torch.nn, name)(*sizes).double(), **their_settings))
        ours.append(getattr(nn.utils, function)(getattr(nn, name)(*sizes), **settings))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.astype("float64").to(device).load_state_dict(theirs.state_dict())
    our_side = run(lambda: mg.value_and_grad(lambda layers: sum(map(loss, layers, xs)))(ours))
    for training in (True, True, False) if run is not mg.jit else (True, True):
        ours.train(training), theirs.train(training)
        (value, grads), expected = our_side(), sum(map(loss, theirs, map(torch.tensor, xs)))
        assert_close(value, expected.detach(), 1e-10)
        for param, grad in zip(ours.parameters(), torch.autograd.grad(expected, theirs.parameters()), strict=True):
            assert_close(grads[param], grad, 1e-10)
        for path, tensor in theirs.state_dict().items():
            assert_close(ours.state_dict()[path], tensor, 1e-10)


def test_holders_of_weights_have_pytorchs_keys():
    def keys(nn, ones):
        model = nn.Sequential()
        model.add_module("rows", nn.ParameterList([nn.Parameter(ones(1)), ones(2)]))
        model.add_module("named", nn.ParameterDict({"a": ones(3), "b": nn.Parameter(ones(4))}))
        model.add_module("table", nn.Embedding.from_pretrained(ones((3, 2)), padding_idx=1))
        return [(path, param.tolist(), param.requires_grad) for path, param in model.named_parameters()]

    assert keys(nn, mg.ones) == keys(torch.nn, torch.ones)


# Whole networks. Each function builds its network in either framework, from that framework's `nn` and `F`.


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
