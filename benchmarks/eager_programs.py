"""Time typical programs from a course in eager mode, beside PyTorch's default: a training step, and the first step.

The last three programs change their sizes at every step. Each contender (a library being timed) runs in a process of
its own, and the contenders alternate.
"""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

SECONDS, WARM_UP = 1.5, 40
Batch = tuple[np.ndarray, np.ndarray]
Program = tuple[Any, Callable[[np.random.Generator], Batch]]  # a model that gives logits, and a maker of its batches


def images(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.normal(size=shape).astype("float32")


def u_net(lib: Any) -> Program:
    nn = lib.nn

    def block(inputs: int, outputs: int) -> Any:
        first, second = (nn.Conv2d(size, outputs, 3, padding=1) for size in (inputs, outputs))
        return nn.Sequential(first, nn.GroupNorm(4, outputs), nn.SiLU(), second, nn.GroupNorm(4, outputs), nn.SiLU())

    class UNet(nn.Module):  # type: ignore[name-defined, misc]
        def __init__(self) -> None:
            super().__init__()
            self.down1, self.down2, self.bottom = block(3, 16), block(16, 32), block(32, 64)
            self.grow2, self.grow1 = nn.ConvTranspose2d(64, 32, 2, 2), nn.ConvTranspose2d(32, 16, 2, 2)
            self.up2, self.up1, self.head = block(64, 32), block(32, 16), nn.Conv2d(16, 5, 1)

        def forward(self, x: Any) -> Any:
            fine = self.down1(x)
            coarse = self.down2(nn.functional.max_pool2d(fine, 2))
            x = self.bottom(nn.functional.max_pool2d(coarse, 2))
            x = self.up2(lib.concatenate([self.grow2(x), coarse], 1))
            return self.head(self.up1(lib.concatenate([self.grow1(x), fine], 1)))

    return UNet(), lambda rng: (images(rng, 10, 3, 48, 48), rng.integers(5, size=(10, 48, 48)))


def pixel_cnn(lib: Any) -> Program:
    nn = lib.nn

    class Masked(nn.Conv2d):  # type: ignore[name-defined, misc]
        def __init__(self, inputs: int, size: int, sees_centre: bool) -> None:
            super().__init__(inputs, 32, size, padding=size // 2)
            before = np.arange(size * size).reshape(size, size) < size * size // 2 + sees_centre
            self.register_buffer("mask", lib.tensor(before.astype("float32")))

        def forward(self, x: Any) -> Any:
            return nn.functional.conv2d(x, self.weight * self.mask, self.bias, padding=self.padding)

    layers = [Masked(1, 7, False), nn.ReLU()]
    for _ in range(4):
        layers += [Masked(32, 3, True), nn.BatchNorm2d(32), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Conv2d(32, 16, 1))
    return model, lambda rng: (images(rng, 24, 1, 28, 28), rng.integers(16, size=(24, 28, 28)))


def word_lstm(lib: Any, lengths: tuple[int, int] = (35, 36)) -> Program:
    nn, words = lib.nn, 2000

    class LanguageModel(nn.Module):  # type: ignore[name-defined, misc]
        def __init__(self) -> None:
            super().__init__()
            self.embed, self.lstm, self.head = nn.Embedding(words, 200), nn.LSTM(200, 200, 2), nn.Linear(200, words)

        def forward(self, x: Any) -> Any:
            return self.head(self.lstm(self.embed(x))[0]).reshape(-1, words)

    def batch(rng: np.random.Generator) -> Batch:
        steps = int(rng.integers(*lengths))
        return rng.integers(words, size=(steps, 20)), rng.integers(words, size=steps * 20)

    return LanguageModel(), batch


def changing_batches(lib: Any) -> Program:
    nn = lib.nn
    layers = [nn.Conv2d(1, 12, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(12, 24, 5), nn.ReLU(), nn.MaxPool2d(2)]

    def batch(rng: np.random.Generator) -> Batch:
        size = int(rng.integers(8, 100))
        return images(rng, size, 1, 28, 28), rng.integers(10, size=size)

    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(384, 10)), batch


def changing_transformer(lib: Any) -> Program:
    nn = lib.nn

    class Tagger(nn.Module):  # type: ignore[name-defined, misc]
        def __init__(self) -> None:
            super().__init__()
            self.embed, self.head = nn.Embedding(500, 96), nn.Linear(96, 17)
            self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(96, 4, 256, 0.0, batch_first=True) for _ in "ab"))

        def forward(self, x: Any) -> Any:
            return self.head(self.blocks(self.embed(x))).reshape(-1, 17)

    def batch(rng: np.random.Generator) -> Batch:
        steps = int(rng.integers(5, 80))
        return rng.integers(500, size=(16, steps)), rng.integers(17, size=16 * steps)

    return Tagger(), batch


PROGRAMS: dict[str, Callable[[Any], Program]] = {
    "U-Net": u_net,
    "PixelCNN": pixel_cnn,
    "word LSTM": word_lstm,
    "CNN, changing batch": changing_batches,
    "LSTM, changing length": lambda lib: word_lstm(lib, (5, 60)),
    "transformer, changing length": changing_transformer,
}


def measure(framework: str, name: str) -> dict[str, float]:
    lib, rng = importlib.import_module(framework), np.random.default_rng(0)
    model, make_batch = PROGRAMS[name](lib)
    opt = lib.optim.Adam(list(model.parameters()), lr=1e-3)
    batches = [tuple(map(lib.tensor, make_batch(rng))) for _ in range(WARM_UP)]

    def timed(chosen: list[Any]) -> float:
        started = time.perf_counter()
        for x, y in chosen:
            loss = lib.nn.functional.cross_entropy(model(x), y)
            if framework == "torch":
                opt.zero_grad()
                loss.backward()
                opt.step()
            else:
                opt.step(loss.backward())
        return (time.perf_counter() - started) / len(chosen)

    first = timed(batches[:1])
    batches = batches if "changing" in name else batches[:4]
    timed(batches)
    times, deadline = [], time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        times.append(timed(batches))
    return {"first": first, "step": statistics.median(times)}


def main(rounds: int) -> None:
    print("| | minigrad, ms | PyTorch, ms | speed-up | minigrad's first step, s |\n|---|---|---|---|---|")
    for name in PROGRAMS:
        found: dict[str, list[dict[str, float]]] = {"minigrad": [], "torch": []}
        for _ in range(rounds):
            for framework, runs in found.items():
                runs.append(json.loads(subprocess.check_output([sys.executable, __file__, "--one", framework, name])))
        ours, theirs = (statistics.median(run["step"] for run in runs) * 1e3 for runs in found.values())
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} | {found['minigrad'][0]['first']:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the contenders take turns this many times")
    parser.add_argument("--one", nargs=2, metavar=("FRAMEWORK", "PROGRAM"), help="time just this, and print JSON")
    args = parser.parse_args()
    print(json.dumps(measure(*args.one))) if args.one else main(args.rounds)
