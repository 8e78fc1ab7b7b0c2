"""Measure the time and peak memory of an eager forward and backward pass, at one size and at ten times that size."""

import time
import tracemalloc
from collections.abc import Callable

import minigrad as mg
from minigrad import nn

MLP, LSTM = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)), nn.LSTM(8, 32)


def chain(length: int) -> mg.Tensor:
    x = mg.ones(8, requires_grad=True)
    for _ in range(length):
        x = x.sin()
    return x.sum()


def rows_in_a_loop(count: int, key: Callable[[int], object]) -> mg.Tensor:
    x = mg.ones((count, 256), requires_grad=True)
    return mg.stack([x[key(i)].sum() for i in range(count)]).sum()


def columns_in_a_loop(count: int) -> mg.Tensor:
    x = mg.ones((256, count), requires_grad=True)
    return mg.stack([x[:, [j]].sum() for j in range(count)]).sum()


CASES: dict[str, tuple[Callable[[int], mg.Tensor], int]] = {
    "chain length": (chain, 5000),
    "batch of an MLP": (lambda batch: MLP(mg.ones((batch, 256))).sum(), 2000),
    "steps of an LSTM": (lambda steps: LSTM(mg.ones((steps, 16, 8)))[0].sum(), 100),
    "`x[i]` in a loop": (lambda count: rows_in_a_loop(count, lambda i: i), 500),
    "`x[[i]]` in a loop": (lambda count: rows_in_a_loop(count, lambda i: [i]), 500),
    "`x[i, [0, 1]]` in a loop": (lambda count: rows_in_a_loop(count, lambda i: (i, [0, 1])), 500),
    "`x[:, [j]]` in a loop": (columns_in_a_loop, 500),
}


def measure(loss: Callable[[int], mg.Tensor], size: int) -> tuple[float, float]:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        loss(size).backward()
        times.append(time.perf_counter() - start)
    tracemalloc.start()
    loss(size).backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(times) * 1e3, peak / 2**20


if __name__ == "__main__":
    print("| what grows | size | ms | MB | time at ten times | memory at ten times |\n|---|---|---|---|---|---|")
    for name, (loss, size) in CASES.items():
        (ms, mb), (big_ms, big_mb) = measure(loss, size), measure(loss, 10 * size)
        print(f"| {name} | {size:,} | {ms:.0f} | {mb:.1f} | {big_ms / ms:.1f} times | {big_mb / mb:.1f} times |")
