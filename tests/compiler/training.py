"""Small networks of odd sizes, for the tests of tiles, threads and targets."""

import numpy as np

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler.cpu import regions
from minigrad.nn import functional as F


class Attention(nn.Module):
    def __init__(self):
        self.tokens, self.norm, self.qkv = nn.Embedding(5, 18), nn.LayerNorm(18), nn.Linear(18, 54)
        self.head = nn.Sequential(nn.GELU("tanh"), nn.Dropout(0.1), nn.Flatten(), nn.Linear(18 * 21, 5))

    def forward(self, x):
        qkv = self.qkv(self.norm(self.tokens(x))).reshape(*x.shape, 3, 2, 9)
        return self.head(
            F.scaled_dot_product_attention(*(qkv[:, :, i].swapaxes(1, 2) for i in range(3)), is_causal=True)
        )


def images():
    first = [nn.Conv2d(2, 7, 3, padding=1, bias=False), nn.BatchNorm2d(7), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*first, nn.Conv2d(7, 5, 3), nn.Tanh(), nn.Flatten(), nn.Linear(5 * 25, 5))


# For each network: a function that builds it, and the shape of a batch.
NETWORKS = {
    "dense": (lambda: nn.Sequential(nn.Linear(70, 131), nn.Dropout(), nn.Tanh(), nn.Linear(131, 5)), (101, 70)),
    "images": (images, (11, 2, 15, 15)),
    "attention": (Attention, (13, 21)),
}


def train(name, wrap, dtype="float64"):
    """Train a network with its step wrapped in `wrap`. Return the losses of three steps, and the final weights."""
    mg.seed(0)
    build, shape = NETWORKS[name]
    model, opt, rng = build().astype(dtype), optim.SGDConfig(momentum=0.9).init(), np.random.default_rng(0)

    @wrap
    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        opt.step(0.05, model, loss.backward())
        return loss

    inputs = [rng.integers(5, size=shape) if name == "attention" else rng.normal(size=shape) for _ in range(3)]
    return [*(step(x, rng.integers(5, size=len(x))) for x in inputs), *model.state_dict().values()]


def cut_finely(monkeypatch, threads):
    """Make the compiler cut every kernel into tiles and share them among threads, however small the kernel is."""
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    for name, value in {"TILE_BYTES": 256, "LIGHT_KERNEL_CYCLES": 0, "CYCLES_PER_THREAD": 1}.items():
        monkeypatch.setattr(regions, name, value)
