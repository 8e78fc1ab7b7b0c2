"""Every layer of `nn` and every example's model, for all the formats.

`LAYERS[name](n)` and `EXAMPLES[name](n)` give a function and its inputs for a batch of `n`, on the first axis of each.
`build` seeds them, so the weights are the same for every `n`.
"""

import ast
import functools
from types import SimpleNamespace

import numpy as np

import minigrad as mg
from minigrad import nn
from tests.helpers import ROOT


def floats(*shape):
    return lambda n, rng: rng.normal(size=(n, *shape)).astype("float32")


def chances(*shape):
    return lambda n, rng: rng.uniform(0.05, 0.95, size=(n, *shape)).astype("float32")


def ids(high, *shape, low=0):
    return lambda n, rng: rng.integers(low, high, size=(n, *shape))


def case(make, *inputs, call=None):
    """Return a function that builds a model and its inputs for a batch of `n` rows.

    If `call` is given, `call(model, *inputs)` is exported instead of `model(*inputs)`.
    """

    def for_batch(n):
        model, rng = make(), np.random.default_rng(0)
        # Add noise to the weights, since initial values of all zeros or all ones would hide a mix-up between them.
        for name, x in [*model.named_parameters(), *model.named_buffers()]:
            if x.dtype.kind == "f":
                noise = rng.uniform(0, 0.5, x.shape) if name.endswith("var") else rng.normal(0, 0.05, x.shape)
                x.assign(x.numpy() + noise)
        model.eval()
        return (functools.partial(call, model) if call else model), tuple(mg.tensor(draw(n, rng)) for draw in inputs)

    return for_batch


def layer(kind, *args, on, call=None, **options):
    return case(lambda: kind(*args, **options), *(on if isinstance(on, tuple) else (on,)), call=call)


ROWS, SIGNALS, IMAGES, WORDS = floats(6), floats(4, 9), floats(4, 7, 6), floats(5, 8)
SMALL = {"dim_feedforward": 12, "batch_first": True}


class BatchFirstCTCLoss(nn.CTCLoss):
    def forward(self, log_probs, *labels_and_lengths):
        return super().forward(log_probs.swapaxes(0, 1), *labels_and_lengths)


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, **SMALL)


def decoder_layer():
    return nn.TransformerDecoderLayer(8, 2, activation="gelu", norm_first=True, **SMALL)


def batch_first_state(model, x):
    out, state = model(x)
    return out, mg.tree.map(lambda h: h.swapaxes(0, 1), state)


ACTIVATIONS = "ELU GELU GLU Hardswish Identity LeakyReLU PReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus Tanh Dropout"
LAYERS = {name: layer(getattr(nn, name), on=ROWS) for name in ACTIVATIONS.split()}
LAYERS |= {name: layer(getattr(nn, name), on=(ROWS, ROWS)) for name in ["HuberLoss", "L1Loss", "MSELoss"]}
LAYERS |= {
    "AdaptiveAvgPool1d": layer(nn.AdaptiveAvgPool1d, 4, on=SIGNALS),
    "AdaptiveAvgPool2d": layer(nn.AdaptiveAvgPool2d, (3, 2), on=IMAGES),
    "AdaptiveMaxPool2d": layer(nn.AdaptiveMaxPool2d, (3, 2), on=IMAGES),
    "AvgPool1d": layer(nn.AvgPool1d, 3, 2, 1, on=SIGNALS),
    "AvgPool2d": layer(nn.AvgPool2d, 2, ceil_mode=True, on=IMAGES),
    "BCELoss": layer(nn.BCELoss, on=(chances(6), chances(6))),
    "BCEWithLogitsLoss": layer(nn.BCEWithLogitsLoss, on=(ROWS, chances(6))),
    "BatchNorm1d": layer(nn.BatchNorm1d, 4, on=SIGNALS),
    "BatchNorm2d": layer(nn.BatchNorm2d, 4, on=IMAGES),
    "CTCLoss": layer(BatchFirstCTCLoss, reduction="none", on=(WORDS, ids(8, 2, low=1), ids(6, low=3), ids(3))),
    "Conv1d": layer(nn.Conv1d, 4, 3, 3, padding=2, dilation=2, padding_mode="reflect", on=SIGNALS),
    "Conv2d": layer(nn.Conv2d, 4, 6, 3, stride=2, padding=1, groups=2, on=IMAGES),
    "ConvTranspose1d": layer(nn.ConvTranspose1d, 4, 3, 3, stride=2, on=SIGNALS),
    "ConvTranspose2d": layer(nn.ConvTranspose2d, 4, 2, 3, stride=2, padding=1, output_padding=1, on=IMAGES),
    "CrossEntropyLoss": layer(nn.CrossEntropyLoss, label_smoothing=0.1, on=(ROWS, ids(6))),
    "Dropout2d": layer(nn.Dropout2d, on=IMAGES),
    "Embedding": layer(nn.Embedding, 7, 3, on=ids(7, 4)),
    "Ensemble": case(
        lambda: nn.Ensemble([nn.Linear(6, 2) for _ in range(3)]), ROWS, call=lambda model, x: model(x).swapaxes(0, 1)
    ),
    "Flatten": layer(nn.Flatten, on=IMAGES),
    "Fold": layer(nn.Fold, (4, 3), 2, on=floats(8, 6)),
    "GRU": layer(nn.GRU, 8, 3, batch_first=True, bidirectional=True, on=WORDS, call=batch_first_state),
    "GRUCell": layer(nn.GRUCell, 6, 3, on=(ROWS, floats(3))),
    "GaussianNLLLoss": layer(nn.GaussianNLLLoss, on=(ROWS, ROWS, chances(6))),
    "GroupNorm": layer(nn.GroupNorm, 2, 4, on=IMAGES),
    "InstanceNorm1d": layer(nn.InstanceNorm1d, 4, affine=True, on=SIGNALS),
    "InstanceNorm2d": layer(nn.InstanceNorm2d, 4, on=IMAGES),
    "KLDivLoss": layer(nn.KLDivLoss, reduction="batchmean", on=(ROWS, chances(6))),
    "LSTM": layer(nn.LSTM, 8, 3, 2, batch_first=True, on=WORDS, call=batch_first_state),
    "LSTMCell": layer(nn.LSTMCell, 6, 3, on=ROWS),
    "LayerNorm": layer(nn.LayerNorm, 8, on=WORDS),
    "Linear": layer(nn.Linear, 6, 4, on=ROWS),
    "LogSoftmax": layer(nn.LogSoftmax, 1, on=SIGNALS),
    "MaxPool1d": layer(nn.MaxPool1d, 3, 2, 1, on=SIGNALS),
    "MaxPool2d": layer(nn.MaxPool2d, 2, on=IMAGES),
    "MultiheadAttention": layer(nn.MultiheadAttention, 8, 2, batch_first=True, on=(WORDS, floats(3, 8), floats(3, 8))),
    "NLLLoss": layer(nn.NLLLoss, on=(ROWS, ids(6))),
    "PixelShuffle": layer(nn.PixelShuffle, 2, on=IMAGES),
    "RMSNorm": layer(nn.RMSNorm, 8, on=WORDS),
    "RNN": layer(nn.RNN, 8, 3, batch_first=True, on=WORDS, call=batch_first_state),
    "RNNCell": layer(nn.RNNCell, 6, 3, on=(ROWS, floats(3))),
    "RotaryEmbedding": layer(nn.RotaryEmbedding, on=floats(2, 5, 8)),
    "Sequential": case(lambda: nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 2)), ROWS),
    "SmoothL1Loss": layer(nn.SmoothL1Loss, on=(ROWS, ROWS)),
    "Softmax": layer(nn.Softmax, -1, on=SIGNALS),
    "Transformer": layer(nn.Transformer, 8, 2, 1, 1, **SMALL, on=(WORDS, floats(3, 8))),
    "TransformerDecoder": case(lambda: nn.TransformerDecoder(decoder_layer(), 1), WORDS, floats(3, 8)),
    "TransformerDecoderLayer": case(decoder_layer, WORDS, floats(3, 8)),
    "TransformerEncoder": case(lambda: nn.TransformerEncoder(encoder_layer(), 2, nn.LayerNorm(8)), WORDS),
    "TransformerEncoderLayer": case(encoder_layer, WORDS),
    "Unflatten": layer(nn.Unflatten, 1, (2, 3), on=ROWS),
    "Unfold": layer(nn.Unfold, 3, padding=1, stride=2, on=IMAGES),
    "Upsample": layer(nn.Upsample, scale_factor=2, mode="bilinear", on=IMAGES),
}
HOLDERS = {"Module", "ModuleDict", "ModuleList", "Parameter", "ParameterDict", "ParameterList"}  # these have no forward


def from_example(file, *names, **args):
    """Run an example's imports, its constants and the definitions in `names`, but not its training."""
    space = {"__name__": file, "args": SimpleNamespace(device="cpu", **args)}
    for node in ast.parse((path := ROOT / f"examples/{file}.py").read_text(encoding="utf-8")).body:
        targets = [x.id for target in getattr(node, "targets", ()) for x in ast.walk(target) if type(x) is ast.Name]
        defined = targets or [getattr(node, "name", "")]
        is_wanted = any(name in names for name in defined) or (targets and all(map(str.isupper, targets)))
        if is_wanted or isinstance(node, (ast.Import, ast.ImportFrom)):
            exec(compile(ast.Module([node], []), str(path), "exec"), space)
    return SimpleNamespace(**space)


def translate(model, source, before):
    memory, state = model.encode(source)
    scores, _, attention = model.decode(before, state, memory, source)
    return scores, attention


def swept():
    example = from_example("sweep", "model", hidden=8)
    return nn.Ensemble([example.model] * 3)


GPT2 = {"n_embd": 8, "n_head": 2, "n_layer": 2, "n_positions": 6, "vocab_size": 11}
GPT2 |= {"layer_norm_epsilon": 1e-5, "eos_token_id": 0}
EDGES = np.random.default_rng(0).integers(0, 12, (30, 2)).tolist() + [[i, i] for i in range(12)]
EXAMPLES = {
    "cartpole": case(lambda: from_example("cartpole", "net").net, floats(4)),
    "char_gpt": case(lambda: from_example("char_gpt", "Cache", "Block", "GPT").GPT(11, 6, 8, 2, 2), ids(11, 6)),
    "cnn": case(lambda: from_example("cnn", "block", "head", "model").model, floats(1, 28, 28)),
    "diffusion": case(lambda: from_example("diffusion", "Denoiser", levels=5).Denoiser(), floats(2), ids(5)),
    "digits": case(lambda: from_example("digits", "model").model, floats(64)),
    "fashion_mnist": case(lambda: from_example("fashion_mnist", "model").model, floats(28, 28)),
    "gpt2": case(lambda: from_example("gpt2", "Cache", "Dense", "Block", "GPT2").GPT2(GPT2), ids(11, 5)),
    "graph_net": case(
        lambda: from_example("graph_net", "GraphConvolution", "GraphNet").GraphNet(),
        floats(12, 8),
        call=lambda model, graphs: mg.vmap(lambda x: model(x, mg.tensor(EDGES)))(graphs),
    ),
    "moons": case(lambda: from_example("moons", "model", hidden=16).model, floats(2)),
    "ode": case(
        lambda: from_example("ode", "LotkaVolterra").LotkaVolterra([1.1, 0.4, 0.7, 0.15, 8.0, 1.5]),
        chances(1, 1),
        call=lambda model, scale: scale * model(),
    ),
    "pendulum": case(lambda: from_example("pendulum", "small_net", "Actor", width=8).Actor().net, floats(3)),
    "pinn": case(lambda: from_example("pinn", "net").net, floats(1)),
    "sweep": case(swept, floats(64), call=lambda model, x: model(x).swapaxes(0, 1)),
    "translation": case(
        lambda: from_example("translation", "Translator").Translator(8),
        lambda n, rng: ids(30, 5, low=3)(n, rng) * (np.arange(5) < 5 - np.arange(n)[:, None] % 3),  # padded
        ids(30, 4),
        call=translate,
    ),
    "vae": case(
        lambda: from_example("vae", "VAE").VAE(), chances(64), call=lambda model, x: model.decoder(model.encode(x).mean)
    ),
}
MODELS = LAYERS | EXAMPLES


def build(name, batch=2):
    mg.seed(0)
    return MODELS[name](batch)


def with_a_numpy_op():
    """The model of the example on custom ops, which no format can hold."""
    return from_example("custom", "bump_forward", "bump_vjp", "bump", "BumpNet").BumpNet(), (mg.ones((2, 1)),)
