"""The networks that the benchmarks train, and their sizes.

The same source builds each network in minigrad and in PyTorch, and the JAX version starts from the same weights.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

Sizes = dict[str, Any]
STANDARD: dict[str, Sizes] = {
    "tiny": {"batch": 32, "widths": [2, 16, 16, 2], "activation": "Tanh"},
    "mlp": {"batch": 128, "widths": [784, 256, 128, 10], "activation": "ReLU"},
    "rnn": {"batch": 16, "steps": 50, "inputs": 8, "hidden": 32, "classes": 10},
    "cnn": {"batch": 64, "side": 28, "channels": [1, 16, 32], "classes": 10},
    "gpt": {"batch": 12, "context": 64, "width": 128, "heads": 4, "layers": 4, "classes": 65},
    "lstm": {"batch": 32, "steps": 100, "inputs": 32, "hidden": 128, "classes": 10},
    "resnet": {"batch": 32, "side": 32, "channels": [3, 16, 32, 64], "classes": 10},
}
# A lower learning rate for the large ResNets. At the usual rate, rounding errors alone make their losses disagree
# within four steps, even between the modes of PyTorch, and compare.py checks that the losses agree.
FINE_TUNING = 1e-5
# Each suite is a set of changes to the standard sizes.
SUITES: dict[str, dict[str, Sizes]] = {
    "standard": {name: {} for name in STANDARD},
    "odd": {
        "tiny": {"batch": 45, "widths": [3, 21, 13, 3]},
        "mlp": {"batch": 100, "widths": [700, 300, 111, 7]},
        "rnn": {"batch": 21, "steps": 37, "inputs": 13, "hidden": 50, "classes": 7},
        "cnn": {"batch": 37, "side": 30, "channels": [3, 21, 45], "classes": 13},
        "gpt": {"batch": 7, "context": 50, "width": 90, "heads": 3, "layers": 3, "classes": 101},
        "lstm": {"batch": 21, "steps": 77, "inputs": 45, "hidden": 100, "classes": 7},
        "resnet": {"batch": 21, "side": 30, "channels": [3, 21, 45, 70], "classes": 13},
    },
    "batch-x10": {name: {"batch": 10 * sizes["batch"]} for name, sizes in STANDARD.items()},
    "width-x10": {
        "tiny": {"widths": [2, 160, 160, 2]},
        "mlp": {"widths": [784, 2560, 1280, 10]},
        "rnn": {"hidden": 320},
        "cnn": {"channels": [1, 160, 320]},
        "gpt": {"width": 1280},
        "lstm": {"hidden": 1280},
        "resnet": {"channels": [3, 160, 320, 640], "lr": FINE_TUNING},
    },
    "resnet-18": {
        "resnet": {
            "batch": 16,
            "side": 224,
            "channels": [3, *sorted([64, 128, 256, 512] * 2)],
            "shrinks": True,
            "lr": FINE_TUNING,
        },
    },
}


def batches(name: str, s: Sizes, count: int) -> Iterator[tuple[Any, Any]]:
    rng, batch = np.random.default_rng(0), s["batch"]
    classes = s.get("classes") or s["widths"][-1]
    for _ in range(count):
        if name == "gpt":
            yield rng.integers(classes, size=(batch, s["context"])), rng.integers(classes, size=batch * s["context"])
            continue
        if "side" in s:
            shape = [s["channels"][0], s["side"], s["side"]]
        else:
            shape = [s["steps"], s["inputs"]] if "steps" in s else s["widths"][:1]
        yield rng.normal(size=(batch, *shape)).astype("float32"), rng.integers(classes, size=batch)


def operations(name: str, s: Sizes) -> int:
    """Return the floating-point operations in one step's matrix products, with no gradient for the input data."""
    if name == "gpt":
        width = s["width"]
        first, rest = 0, s["context"] * width * (s["layers"] * (12 * width + 2 * s["context"]) + s["classes"])
    elif name in ("rnn", "lstm"):
        gates = s["steps"] * s["hidden"] * (4 if name == "lstm" else 1)
        first, rest = gates * s["inputs"], s["hidden"] * (gates + s["classes"])
    elif name == "resnet":
        size, stride = _stem(s)
        first = s["channels"][0] * s["channels"][1] * (size * -(-s["side"] // stride)) ** 2
        rest, side = 0, -(-s["side"] // stride**2)
        for a, b, stride in _stages(s):
            side = -(-side // stride)
            rest += b * side**2 * (9 * a + 9 * b + a * (a != b))
    elif name == "cnn":
        pairs = enumerate(itertools.pairwise(s["channels"]))
        first, *others = (9 * a * b * (s["side"] // 2**depth) ** 2 for depth, (a, b) in pairs)
        rest = sum(others) + _features(s) * s["classes"]
    else:
        first, *others = (a * b for a, b in itertools.pairwise(s["widths"]))
        rest = sum(others)
    return 2 * s["batch"] * (2 * first + 3 * rest)


def _features(s: Sizes) -> int:
    return s["channels"][-1] * (s["side"] // 2 ** (len(s["channels"]) - 1)) ** 2


def _stem(s: Sizes) -> tuple[int, int]:
    """Return the size and stride of a ResNet's first convolution, which are larger if it `shrinks` its images.

    Such a ResNet also pools the images after that convolution.
    """
    return (7, 2) if s.get("shrinks") else (3, 1)


def _stages(s: Sizes) -> list[tuple[int, int, int]]:
    """Return the input channels, the output channels and the stride of each residual block."""
    return [(a, b, 1 if a == b else 2) for a, b in itertools.pairwise([s["channels"][1], *s["channels"][1:]])]


def as_module(name: str, s: Sizes, lib: Any) -> Any:
    """Build the network `name` with the sizes `s`, in the library `lib`, which is minigrad or torch."""
    nn, F = lib.nn, lib.nn.functional

    class Recurrent(nn.Module):  # type: ignore[name-defined, misc]
        def __init__(self) -> None:
            super().__init__()
            self.read, self.carry = nn.Linear(s["inputs"], s["hidden"]), nn.Linear(s["hidden"], s["hidden"])
            self.head = nn.Linear(s["hidden"], s["classes"])

        def forward(self, x: Any) -> Any:
            h = lib.zeros((x.shape[0], s["hidden"]), device=x.device)
            for t in range(x.shape[1]):
                h = lib.tanh(self.read(x[:, t]) + self.carry(h))
            return self.head(h)

    class Block(nn.Module):  # type: ignore[name-defined, misc]
        def __init__(self, d: int) -> None:
            super().__init__()
            self.norm1, self.qkv, self.mix = nn.LayerNorm(d), nn.Linear(d, 3 * d), nn.Linear(d, d)
            self.norm2, self.up, self.down = nn.LayerNorm(d), nn.Linear(d, 4 * d), nn.Linear(4 * d, d)

        def forward(self, x: Any) -> Any:
            qkv = self.qkv(self.norm1(x)).reshape((*x.shape[:2], 3, s["heads"], -1))
            heads = F.scaled_dot_product_attention(*(qkv[:, :, i].swapaxes(1, 2) for i in range(3)), is_causal=True)
            x = x + self.mix(heads.swapaxes(1, 2).reshape(x.shape))
            return x + self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh"))

    class GPT(nn.Module):  # type: ignore[name-defined, misc]
        def __init__(self, d: int) -> None:
            super().__init__()
            self.tokens, self.positions = nn.Embedding(s["classes"], d), nn.Parameter(lib.zeros((s["context"], d)))
            self.blocks = nn.Sequential(*(Block(d) for _ in range(s["layers"])))
            self.norm, self.head = nn.LayerNorm(d), nn.Linear(d, s["classes"])

        def forward(self, x: Any) -> Any:
            return self.head(self.norm(self.blocks(self.tokens(x) + self.positions))).reshape((-1, s["classes"]))

    class Reader(nn.Module):  # type: ignore[name-defined, misc]
        def __init__(self) -> None:
            super().__init__()
            self.lstm = nn.LSTM(s["inputs"], s["hidden"], batch_first=True)
            self.head = nn.Linear(s["hidden"], s["classes"])

        def forward(self, x: Any) -> Any:
            return self.head(self.lstm(x)[0][:, -1])

    def normalised(a: int, b: int, size: int = 3, stride: int = 1) -> Any:
        return nn.Sequential(nn.Conv2d(a, b, size, stride, size // 2, bias=False), nn.BatchNorm2d(b))

    class Residual(nn.Module):  # type: ignore[name-defined, misc]
        def __init__(self, a: int, b: int, stride: int) -> None:
            super().__init__()
            self.first, self.second = normalised(a, b, 3, stride), normalised(b, b)
            self.skip = nn.Identity() if a == b else normalised(a, b, 1, stride)

        def forward(self, x: Any) -> Any:
            return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))

    if name in ("rnn", "lstm", "gpt"):
        return Recurrent() if name == "rnn" else Reader() if name == "lstm" else GPT(s["width"])
    if name == "resnet":
        after = nn.Sequential(nn.ReLU(), *[nn.MaxPool2d(3, 2, 1)] * s.get("shrinks", False))
        body = (
            normalised(s["channels"][0], s["channels"][1], *_stem(s)),
            after,
            *itertools.starmap(Residual, _stages(s)),
        )
        return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(s["channels"][-1], s["classes"]))
    layers = []
    if name == "cnn":
        for a, b in itertools.pairwise(s["channels"]):
            layers += [nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(_features(s), s["classes"]))
    for a, b in itertools.pairwise(s["widths"]):
        layers += [nn.Linear(a, b), getattr(nn, s["activation"])()]
    return nn.Sequential(*layers[:-1])


def in_jax_layout(path: str, weight: np.ndarray) -> np.ndarray:
    """Return a weight with its axes in the order that is fastest in JAX, where outputs and channels come last."""
    if weight.ndim == 4:
        return weight.transpose(2, 3, 1, 0)
    return weight if path in ("tokens.weight", "positions") else weight.T


def in_jax(name: str, s: Sizes, weights: dict[str, Any], x: Any) -> Any:
    import jax

    def linear(path: str, x: Any) -> Any:
        return x @ weights[f"{path}.weight"] + weights[f"{path}.bias"]

    def norm(path: str, x: Any) -> Any:
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{path}.weight"] + weights[f"{path}.bias"]

    if name == "rnn":
        h = jax.numpy.zeros((len(x), s["hidden"]))
        for t in range(x.shape[1]):
            h = jax.numpy.tanh(linear("read", x[:, t]) + linear("carry", h))
        return linear("head", h)
    if name == "lstm":

        def advance(state: Any, gates: Any) -> Any:
            i, f, g, o = jax.numpy.split(gates + state[0] @ weights["lstm.weight_hh_l0"], 4, 1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jax.numpy.tanh(g)
            return (jax.nn.sigmoid(o) * jax.numpy.tanh(c), c), None

        gates = (
            x.swapaxes(0, 1) @ weights["lstm.weight_ih_l0"] + weights["lstm.bias_ih_l0"] + weights["lstm.bias_hh_l0"]
        )
        return linear("head", jax.lax.scan(advance, (jax.numpy.zeros((len(x), s["hidden"])),) * 2, gates)[0][0])
    if name == "resnet":

        def normalised(path: str, x: Any, stride: int = 1) -> Any:
            kernels, order = weights[f"{path}.0.weight"], ("NHWC", "HWIO", "NHWC")
            widths = [(len(kernels) // 2,) * 2] * 2
            x = jax.lax.conv_general_dilated(x, kernels, (stride, stride), widths, dimension_numbers=order)
            return (
                jax.nn.standardize(x, (0, 1, 2), epsilon=1e-5) * weights[f"{path}.1.weight"] + weights[f"{path}.1.bias"]
            )

        x = jax.nn.relu(normalised("0", x.transpose(0, 2, 3, 1), _stem(s)[1]))
        if s.get("shrinks"):
            x = jax.lax.reduce_window(
                x, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]
            )
        for i, (a, b, stride) in enumerate(_stages(s), 2):
            inner = normalised(f"{i}.second", jax.nn.relu(normalised(f"{i}.first", x, stride)))
            x = jax.nn.relu(inner + (x if a == b else normalised(f"{i}.skip", x, stride)))
        return linear(str(i + 3), x.mean((1, 2)))
    if name == "gpt":
        x = weights["tokens.weight"][x] + weights["positions"]
        for block in (f"blocks.{i}" for i in range(s["layers"])):
            qkv = linear(f"{block}.qkv", norm(f"{block}.norm1", x)).reshape(*x.shape[:2], 3, s["heads"], -1)
            heads = jax.nn.dot_product_attention(*(qkv[:, :, i] for i in range(3)), is_causal=True)
            x = x + linear(f"{block}.mix", heads.reshape(x.shape))
            x = x + linear(f"{block}.down", jax.nn.gelu(linear(f"{block}.up", norm(f"{block}.norm2", x))))
        return linear("head", norm("norm", x)).reshape(-1, s["classes"])
    if name == "cnn":
        x, depth, window = x.transpose(0, 2, 3, 1), len(s["channels"]) - 1, (1, 2, 2, 1)
        for layer in range(0, 3 * depth, 3):
            kernels, order = weights[f"{layer}.weight"], ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(x, kernels, (1, 1), "SAME", dimension_numbers=order)
            x = jax.nn.relu(x + weights[f"{layer}.bias"])
            x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "VALID")
        return linear(str(3 * depth + 1), x.transpose(0, 3, 1, 2).reshape(len(x), -1))
    last = 2 * (len(s["widths"]) - 2)
    for layer in range(0, last, 2):
        x = getattr(jax.nn, s["activation"].lower())(linear(str(layer), x))
    return linear(str(last), x)
