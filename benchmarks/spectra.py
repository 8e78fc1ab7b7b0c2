"""Time programs that use FFTs, compiled, beside JAX. Each library runs in a process of its own.

The libraries run the same source, on float32 data. A case fails if their results differ.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

# A function to compile, which returns one number, and the arrays to call it on.
Program = tuple[Callable[..., Any], list[np.ndarray]]


def spectrogram_loss(lib: Any, rng: np.random.Generator, clips: int, samples: int, windows: list[int]) -> Program:
    """The distance between two sounds' spectrograms at several resolutions, and its gradient, as in a vocoder."""
    positions = [lib.xp.asarray(np.arange(0, samples - n + 1, n // 4)[:, None] + np.arange(n)) for n in windows]
    tapers = [lib.xp.asarray(np.hanning(n).astype("float32")) for n in windows]

    def spectrogram(sound: Any, frames: Any, taper: Any) -> Any:
        spectrum = lib.xp.fft.rfft(sound[:, frames] * taper)
        return lib.xp.sqrt(spectrum.real**2 + spectrum.imag**2 + 1e-6)

    def distance(sound: Any, target: Any) -> Any:
        total = 0
        for frames, taper in zip(positions, tapers):
            total += ((spectrogram(sound, frames, taper) - spectrogram(target, frames, taper)) ** 2).mean()
        return total

    def loss_and_gradient(sound: Any, target: Any) -> Any:
        loss, gradient = lib.value_and_grad(distance)(sound, target)
        return loss + abs(gradient).sum()

    return loss_and_gradient, list(rng.normal(size=(2, clips, samples)).astype("float32"))


def split_step(lib: Any, rng: np.random.Generator, shape: tuple[int, ...], steps: int) -> Program:
    """A loop that solves the nonlinear Schrödinger equation, and alternates between space and frequency."""
    squared_frequencies = sum(k**2 for k in np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij"))
    dispersion = lib.xp.asarray(np.exp(-1j * squared_frequencies).astype("complex64"))

    def advance(wave: Any, _: None) -> tuple[Any, None]:
        wave = wave * lib.xp.exp(0.01j * (wave.real**2 + wave.imag**2))
        return lib.xp.fft.ifftn(dispersion * lib.xp.fft.fftn(wave)), None

    def solve(start: Any) -> Any:
        wave, _ = lib.scan(advance, start + 0j, None, length=steps)
        return abs(wave).mean()

    return solve, [rng.normal(size=shape).astype("float32")]


CASES = {
    "spectrogram loss, 4 clips of 16,000, windows 2048, 512 and 128": partial(
        spectrogram_loss, clips=4, samples=16_000, windows=[2048, 512, 128]
    ),
    "the same with windows 1200, 400 and 100": partial(
        spectrogram_loss, clips=4, samples=16_000, windows=[1200, 400, 100]
    ),
    "the same with the prime windows 1021, 509 and 127": partial(
        spectrogram_loss, clips=4, samples=16_000, windows=[1021, 509, 127]
    ),
    "2 clips of 2,000, windows 256 and 64": partial(spectrogram_loss, clips=2, samples=2000, windows=[256, 64]),
    "16 clips of 22,050, windows 1001, 441 and 75": partial(
        spectrogram_loss, clips=16, samples=22_050, windows=[1001, 441, 75]
    ),
    "100 split steps on 64 points": partial(split_step, shape=(64,), steps=100),
    "100 split steps on 1,024 points": partial(split_step, shape=(1024,), steps=100),
    "100 split steps on 96 by 96 points": partial(split_step, shape=(96, 96), steps=100),
    "10 split steps on 65,536 points": partial(split_step, shape=(65_536,), steps=10),
}


def load(library: str) -> SimpleNamespace:
    if library == "jax":
        import jax

        return SimpleNamespace(xp=jax.numpy, jit=jax.jit, value_and_grad=jax.value_and_grad, scan=jax.lax.scan)
    import minigrad as mg

    return SimpleNamespace(xp=mg, jit=mg.jit, value_and_grad=mg.value_and_grad, scan=mg.scan)


def measure(lib: Any, case: Callable[..., Program]) -> tuple[float, float]:
    """Return the median microseconds of a call, over half a second of calls that follow a warm-up, and the result."""
    function, arrays = case(lib, np.random.default_rng(0))
    call = partial(lib.jit(function), *map(lib.xp.asarray, arrays))
    for _ in range(20):
        result = call().item()
    times: list[float] = []
    while sum(times) < 0.5:
        start = time.perf_counter()
        call().item()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["minigrad", "jax"], help="time one library, and print JSON")
    only = parser.parse_args().only
    if only:
        lib = load(only)
        print(json.dumps([measure(lib, case) for case in CASES.values()]))
        return
    ours, theirs = (
        json.loads(subprocess.check_output([sys.executable, __file__, "--only", library]))
        for library in ("minigrad", "jax")
    )
    print("| µs a call | minigrad | JAX | speed-up |\n|---|---|---|---|")
    for name, (our_time, our_result), (their_time, their_result) in zip(CASES, ours, theirs):
        np.testing.assert_allclose(our_result, their_result, rtol=1e-3, err_msg=name)
        print(f"| {name} | {our_time:,.0f} | {their_time:,.0f} | {their_time / our_time:.1f} |")


if __name__ == "__main__":
    main()
