"""Time a training step in minigrad, PyTorch and JAX side by side, and print the table as Markdown."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import SIZES

CONTENDERS = ["minigrad-jit", "minigrad", "jax-jit", "torch", "torch-fused", "torch-compile"]


def measure(contender: str, workload: str, sizes: str, caches: str) -> dict[str, float]:
    """One run in a process of its own. `caches` starts empty, so the first round's first call is cold."""
    environment = {
        name: value for name, value in os.environ.items() if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    }
    environment |= {"MINIGRAD_CACHE_DIR": f"{caches}/minigrad", "TORCHINDUCTOR_CACHE_DIR": f"{caches}/torch"}
    command = [sys.executable, str(Path(__file__).with_name("workloads.py")), contender, workload, sizes]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{contender} failed on {workload}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def report(workload: str, runs: dict[str, list[dict[str, float]]]) -> None:
    step = {name: statistics.median(run["step_us"] for run in rounds) for name, rounds in runs.items()}
    print(f"\n| {workload} | step, µs | range | first call, s | cached, s | peak, MB | loss at step 25 |")
    print("|---|---|---|---|---|---|---|")
    for name, rounds in runs.items():
        times, first, last = [run["step_us"] for run in rounds], rounds[0], rounds[-1]
        print(
            f"| {name} | {step[name]:,.1f} | {min(times):,.0f} to {max(times):,.0f} | {first['first_call_s']:.2f} "
            f"| {last['first_call_s']:.2f} | {last['peak_mb']:.0f} | {last['loss']:.5f} |"
        )
    peers = [name for name in runs if not name.startswith("minigrad")]
    if peers and "minigrad-jit" in runs:
        best = min(peers, key=step.__getitem__)
        print(f"\nCompiled, over the fastest peer ({best}): {step[best] / step['minigrad-jit']:.2f}")
    for ours in ("minigrad-jit", "minigrad"):
        if {ours, "torch"} <= runs.keys():
            print(f"{ours}, over PyTorch's default: {step['torch'] / step[ours]:.2f}")
    losses = [rounds[0]["loss"] for rounds in runs.values()]
    if not all(math.isclose(loss, losses[0], rel_tol=1e-3) for loss in losses):
        raise SystemExit("The contenders' losses differ, so they are not doing the same work.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=3, help="the contenders take turns this many times")
    parser.add_argument("--sizes", default="{}", help='JSON that changes the sizes, such as {"batch": 100}')
    args = parser.parse_args()
    for workload in args.workloads:
        runs: dict[str, list[dict[str, float]]] = {name: [] for name in args.contenders}
        with tempfile.TemporaryDirectory() as caches:
            for _ in range(args.rounds):
                for name in runs:
                    runs[name].append(measure(name, workload, args.sizes, caches))
        report(workload, runs)


if __name__ == "__main__":
    main()
