"""Time every case in minigrad, PyTorch and JAX, and print the speed-ups as Markdown, worst first."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from benchmarks.sweep.cases import SIZES, Sizes
from benchmarks.sweep.measure import CASES, CONTENDERS

# The contenders take turns after this many cases, since a machine's speed drifts within minutes.
CASES_IN_A_TURN = 40
TRIES_FOR_A_PEER = 6
# Each comparison has a title, one of minigrad's modes, and the peers of which the fastest counts.
COMPARISONS = [
    ("compiled, over the faster of JAX and PyTorch", "minigrad-jit", ("jax-jit", "torch")),
    ("eager, over PyTorch", "minigrad", ("torch",)),
]


class Result(NamedTuple):
    """The timings of one case, at one size and in one dtype."""

    name: str
    size: str
    dtype: str
    microseconds: dict[str, float]  # by contender

    def speed_up(self, ours: str, peers: tuple[str, ...]) -> float:
        return min(self.microseconds[peer] for peer in peers if peer in self.microseconds) / self.microseconds[ours]


def measure(contender: str, names: list[str], sizes: Sizes, dtype: str) -> list[dict[str, Any]]:
    """Return the figures of one contender, from a process of its own. A peer gets a few tries, since JAX can hang."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
    figures: list[dict[str, Any]] = []
    for _ in range(1 if contender.startswith("minigrad") else TRIES_FOR_A_PEER):
        left = names[names.index(figures[-1]["name"]) + 1 :] if figures else names
        command = [sys.executable, "-m", "benchmarks.sweep.measure", contender, dtype, json.dumps(sizes), *left]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        figures += map(json.loads, done.stdout.splitlines())
        if done.returncode == 0:
            return figures
    raise SystemExit(f"{contender} failed:\n{done.stderr}")


def race(names: list[str], size: str, sizes: Sizes, dtype: str, rounds: int) -> list[Result]:
    """Time some cases with each contender, and check that all the contenders get the same numbers."""
    times: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in names}
    summaries: dict[str, dict[str, list[float]]] = {name: {} for name in names}
    for contender in [*CONTENDERS] * rounds:
        for figures in measure(contender, names, sizes, dtype):
            times[figures["name"]][contender].append(figures["us"])
            summaries[figures["name"]][contender] = figures["summary"]
    for name, found in summaries.items():
        if not CASES[name].is_random and not np.allclose([*found.values()], found["minigrad"], 1e-2, 1e-2):
            print(f"The results of {name} differ in {dtype}, so the work may not be the same: {found}", file=sys.stderr)
    return [
        Result(name, size, dtype, {contender: statistics.median(us) for contender, us in times[name].items()})
        for name in names
    ]


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |")


def report(results: list[Result], shown: int) -> None:
    for title, ours, peers in COMPARISONS:
        speed_ups = [(result.speed_up(ours, peers), result) for result in results if ours in result.microseconds]
        speed_ups.sort(key=lambda pair: pair[0])
        print(f"\n## Speed-up: {title}\n")
        print_row("case", "size", "dtype", "speed-up", *(f"{contender}, µs" for contender in (ours, *peers)))
        print_row(*["---"] * (5 + len(peers)))
        for speed_up, (name, size, dtype, microseconds) in speed_ups[:shown]:
            times = (f"{microseconds[who]:,.1f}" if who in microseconds else "" for who in (ours, *peers))
            print_row(name, size, dtype, f"{speed_up:.2f}", *times)

        groups = defaultdict(list)
        for speed_up, result in speed_ups:
            for group in ((result.size, result.dtype), (result.size, "both"), ("both", "both")):
                groups[group].append(speed_up)
        print()
        print_row("size", "dtype", "cases", "geometric mean", "worst", "under 0.5", "under 0.67")
        print_row(*["---"] * 7)
        for group, ratios in sorted(groups.items()):
            counts = (sum(ratio < limit for ratio in ratios) for limit in (0.5, 0.67))
            print_row(*group, len(ratios), f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}", *counts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases whose names match this regex")
    parser.add_argument("--size", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--dtype", nargs="+", choices=["float32", "float64"], default=["float32", "float64"])
    parser.add_argument("--sizes", type=json.loads, default={}, help='changes to the sizes, as in {"rows": 77}')
    parser.add_argument("--rounds", type=int, default=1, help="the contenders take turns this many times")
    parser.add_argument("--shown", type=int, default=40, help="how many of the worst cases to print")
    args = parser.parse_args()
    names = [name for name in CASES if re.search(args.pattern, name)]
    if not names:
        parser.error(f"no case matches {args.pattern!r}. The cases are: {', '.join(CASES)}")

    results = []
    for size, dtype, first in itertools.product(args.size, args.dtype, range(0, len(names), CASES_IN_A_TURN)):
        turn = names[first : first + CASES_IN_A_TURN]
        print(f"Timing {size} inputs in {dtype}, from {turn[0]} to {turn[-1]}", file=sys.stderr)
        results += race(turn, size, SIZES[size] | args.sizes, dtype, args.rounds)
    report(results, args.shown)


if __name__ == "__main__":
    main()
