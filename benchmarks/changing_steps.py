"""Measure what `mg.jit` costs when something changes between calls: a setting, an int, Python state, or a shape.

Each job runs in eager mode and under `mg.jit`, and the results are printed as Markdown tables.
"""

import os
import resource
import tempfile
import time
import timeit
import types
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import networks
import numpy as np

import minigrad as mg
from minigrad import nn, optim
from minigrad.nn import functional as F

(X, Y), _ = mg.data.digits()
# A decorator for the step: `mg.jit`, or for eager mode a function that returns the step unchanged.
Wrap = Callable[[Any], Any]


def seconds(function: Callable[[], object]) -> float:
    """Return how long the function takes, starting from an empty cache of compiled code."""
    with tempfile.TemporaryDirectory() as os.environ["MINIGRAD_CACHE_DIR"]:
        started = time.perf_counter()
        function()
        return time.perf_counter() - started


def sweep(wrap: Wrap) -> None:
    for number in range(32):
        trial(wrap, number)


def trial(wrap: Wrap, number: int) -> None:
    """Train a small net for 200 steps, with random settings that differ from trial to trial."""
    lr, decay, beta1, beta2, p, smoothing, limit = np.random.default_rng(number).uniform(0.05, 0.95, 7).tolist()
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(p), nn.Linear(32, 10))
    clipping = optim.GradientClippingConfig.global_norm(limit)
    opt = optim.AdamWConfig(beta1, beta2, weight_decay=decay, grad_clipping=clipping).init()

    @wrap
    def step(x: mg.Tensor, y: mg.Tensor) -> None:
        opt.step(lr / 100, model, F.cross_entropy(model(x), y, label_smoothing=smoothing).backward())

    x, y = mg.tensor(X[:64]), mg.tensor(Y[:64])
    for _ in range(200):
        step(x, y)


def warm_up(wrap: Wrap, model: nn.Module, shape: tuple[int, ...], calls: int) -> None:
    """Train with a learning rate that follows a counter in Python, so that every call changes Python state."""
    opt, state, x, y = optim.AdamConfig().init(), types.SimpleNamespace(n=0), mg.ones(shape), mg.arange(shape[0]) % 10

    @wrap
    def step() -> None:
        state.n += 1
        opt.step(1e-3 * min(state.n / 10_000, 1), model, F.cross_entropy(model(x), y).backward())

    for _ in range(calls):
        step()


def settled_steps(name: str) -> list[float]:
    """Return the median µs of an eager and of a jitted step with a counter, once everything is compiled."""
    sizes = networks.STANDARD[name]
    x, y = map(mg.tensor, next(networks.batches(name, sizes, 1)))

    def with_a_counter() -> Callable[[mg.Tensor, mg.Tensor], None]:
        model, opt = networks.as_module(name, sizes, mg), optim.AdamWConfig().init()
        state = types.SimpleNamespace(n=0)

        def step(x: mg.Tensor, y: mg.Tensor) -> None:
            state.n += 1
            opt.step(1e-3 * min(state.n / 10_000, 1), model, F.cross_entropy(model(x), y).backward())

        return step

    steps = [partial(step, x, y) for step in (with_a_counter(), mg.jit(with_a_counter()))]
    rounds = [[timeit.timeit(step, number=20) / 20 for step in steps] for _ in range(40)]
    return (np.median(rounds[5:], 0) * 1e6).tolist()


def sample(wrap: Wrap) -> None:
    """Generate 100 tokens. The input grows by one token each time, so every call has a new shape."""
    model = nn.Sequential(nn.Embedding(50, 64), nn.TransformerEncoderLayer(64, 4, 128, 0.0), nn.Linear(64, 50))
    predict, tokens = wrap(mg.no_grad()(lambda x: model(x)[0, -1].argmax())), [0]
    for _ in range(100):
        tokens.append(predict(mg.tensor([tokens])).item())


def footprint() -> str:
    """Describe this process's peak memory, its number of memory mappings, and the size of the cache."""
    with open("/proc/self/maps", encoding="utf-8") as maps:
        peak, files = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, os.listdir(os.environ["MINIGRAD_CACHE_DIR"])
        return f"{peak / 1024:.1f} MB, {len(maps.readlines())} mappings, {len(files)} files in the cache"


def changing_int() -> None:
    """Call a jitted function with 100,000 different ints, to show whether its footprint keeps growing."""
    rows = mg.tensor(X)
    step = mg.jit(lambda i: rows[i % 1000 : i % 1000 + 32].sum() * i)
    for i in range(100_000):
        step(i)
        if i + 1 in (1000, 100_000):
            print(f"After {i + 1:,} calls with another int each: {footprint()}")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "mg.jit")
    print(f"They took {seconds(changing_int):.1f} s.\n")
    print("| seconds, with an empty cache | eager mode | `mg.jit` |\n|---|---|---|")
    mlp = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    cnn = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten())
    cnn.append(nn.Linear(32 * 11 * 11, 10))
    jobs: dict[str, tuple[Callable[[Wrap], object], Wrap]] = {
        "32 trials of 200 steps, seven settings varied": (sweep, mg.jit),
        "5,000 steps of a small net, with a counter": (lambda wrap: warm_up(wrap, mlp, (64, 64), 5000), mg.jit),
        "300 steps of a CNN, with a counter": (lambda wrap: warm_up(wrap, cnn, (64, 1, 28, 28), 300), mg.jit),
        "sampling 100 tokens, with `wait=False`": (sample, partial(mg.jit, wait=False)),
    }
    for label, (job, compiled) in jobs.items():
        print(f"| {label} | {seconds(partial(job, lambda f: f)):.2f} | {seconds(partial(job, compiled)):.2f} |")
    os.environ.pop("MINIGRAD_CACHE_DIR")
    print("\n| µs a step with a counter, once all is compiled | eager mode | `mg.jit` | speed-up |\n|---|---|---|---|")
    for name in ("tiny", "cnn"):
        eager, jitted = settled_steps(name)
        print(f"| {name} | {eager:,.0f} | {jitted:,.0f} | {eager / jitted:.1f} |")
