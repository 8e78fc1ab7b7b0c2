"""Time a training step in minigrad, PyTorch and JAX side by side, and print the tables as Markdown.

A contender is a library in one mode, such as "minigrad" (eager mode) or "minigrad-jit". The peers are the contenders
other than minigrad. A workload is a network from networks.py, or with --loops a problem from loop_workloads.py. In each
round, every contender runs the workload once, in a process of its own.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import loop_workloads
import networks
import numpy as np

import minigrad as mg

CONTENDERS = ["minigrad-jit", "minigrad", "jax-jit", "torch", "torch-fused", "torch-compile"]
LOOP_CONTENDERS = ["minigrad-jit", "minigrad-nn", "jax-jit", "jax-unroll"]
# On a GPU, these contenders are added to whichever of the two lists is in use.
ON_A_GPU = ["torch", "torch-graph"]
# For each contender, the figures that it measured in each round.
Runs = dict[str, list[dict[str, float]]]


def race(name: str, sizes: networks.Sizes, contenders: list[str], rounds: int, device: str) -> Runs:
    """Run every contender on one workload for several rounds, and check that they all reach the same loss.

    The caches of compiled code start empty, so only the first round includes compiling from scratch.
    """
    runs: Runs = {contender: [] for contender in contenders}
    environment = {key: value for key, value in os.environ.items() if not key.startswith("OPENBLAS_")}
    with tempfile.TemporaryDirectory() as folder:
        environment["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/torch"
        script = str(Path(__file__).with_name("workloads.py" if name in networks.STANDARD else "loop_workloads.py"))
        if name in networks.STANDARD:
            mg.seed(0)
            weights = {path: x.numpy() for path, x in networks.as_module(name, sizes, mg).state_dict().items()}
            np.savez(f"{folder}/weights.npz", allow_pickle=False, **weights)
        for contender in contenders * rounds:
            environment["MINIGRAD_CACHE_DIR"] = environment["CUPY_CACHE_DIR"] = f"{folder}/{contender}"
            command = [sys.executable, script, contender, name, json.dumps(sizes), f"{folder}/weights.npz", device]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(f"{contender} failed on {name}:\n{done.stderr}")
            runs[contender].append(json.loads(done.stdout.splitlines()[-1]))
    losses = {contender: results[0]["loss"] for contender, results in runs.items()}
    if not math.isclose(min(losses.values()), max(losses.values()), rel_tol=1e-3):
        raise SystemExit(f"After four steps the losses on {name} differ, so the work is not the same: {losses}")
    return runs


def step_times(runs: Runs) -> dict[str, float]:
    return {name: statistics.median(run["step_us"] for run in rounds) for name, rounds in runs.items()}


def arithmetic_rate() -> float:
    """Return the floating-point operations per second that NumPy reaches on a large matrix product."""
    square = np.ones((2000, 2000), "float32")
    return 2 * 2000**3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=10))


def rounded(number: float) -> str:
    """Format a number to two significant figures, since the timings are too noisy for more."""
    short = float(f"{number:.2g}")
    return f"{short:,.{max(0, 1 - math.floor(math.log10(short)))}f}"


def print_table(title: str, rows: dict[str, list[str]], names: list[str]) -> None:
    lines = [[title, *names], ["---"] * (len(names) + 1), *([label, *cells] for label, cells in rows.items())]
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def report(title: str, results: dict[str, Runs], limits: dict[str, float]) -> None:
    """Print the tables. `limits` gives the µs that each workload's matrix products would take at `arithmetic_rate`."""
    names, times = list(results), [step_times(runs) for runs in results.values()]
    contenders = list(times[0])

    def each(key: str, cell: str) -> dict[str, list[str]]:
        def text(figures: list[float]) -> str:
            chosen = statistics.median(figures), min(figures), max(figures), figures[0], figures[-1]
            return cell.format(**dict(zip(["median", "least", "most", "cold", "warm"], map(rounded, chosen))))

        return {who: [text([run[key] for run in results[name][who]]) for name in names] for who in contenders}

    print_table(f"{title}: µs a step (range)", each("step_us", "{median} ({least}-{most})"), names)
    print_table("first call, s: cold / cached", each("first_s", "{cold} / {warm}"), names)
    print_table("peak memory, MB", each("peak_mb", "{warm}"), names)
    ratios, peers = {}, [name for name in contenders if not name.startswith("minigrad")]
    for label, ours, theirs in [
        ("`mg.jit` over the fastest peer", "minigrad-jit", peers),
        ("with `for_each` and `nn.Ensemble`", "minigrad-nn", peers),
        ("`mg.jit` over PyTorch's default", "minigrad-jit", ["torch"]),
        ("`mg.jit` over eager mode", "minigrad-jit", ["minigrad"]),
        ("eager mode over PyTorch's default", "minigrad", ["torch"]),
    ]:
        if theirs and {ours, *theirs} <= set(contenders):
            ratios[label] = [rounded(min(step[name] for name in theirs) / step[ours]) for step in times]
    if limits and "minigrad-jit" in contenders:
        shares = [f"{limits[name] / step['minigrad-jit']:.0%}" for name, step in zip(names, times)]
        ratios["`mg.jit`'s share of the arithmetic limit"] = shares
    print_table(f"{title}: speed-up", ratios, names)


def draw(results: dict[str, Runs], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 2.6 * (rows := -(-len(results) // 4))), layout="constrained")
    figure.suptitle("Time for one training step: shorter is better. Lines span the rounds.")
    panels = list(figure.subplots(rows, min(4, len(results)), sharey=True, squeeze=False).flat)
    for spare in panels[len(results) :]:
        spare.remove()
    for axes, (name, runs) in zip(panels, results.items()):
        step = step_times(runs)
        unit, scale = ("ms", 1e-3) if min(step.values()) > 500 else ("µs", 1.0)
        colours = [{"minigrad-jit": "#d9480f", "minigrad": "#ffa94d"}.get(contender, "0.7") for contender in step]
        axes.barh(list(step), [time * scale for time in step.values()], color=colours)
        for row, (contender, rounds) in enumerate(runs.items()):
            times = [run["step_us"] * scale for run in rounds]
            axes.plot([min(times), max(times)], [row, row], color="0.2", linewidth=1)
            axes.annotate(f" {rounded(step[contender] * scale)}", (max(times), row), va="center", size=9)
        axes.set(title=name, xlabel=unit, xlim=(0, 1.3 * axes.get_xlim()[1]), ylim=(len(step) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=networks.SUITES, default="standard", help="which sizes")
    parser.add_argument("--loops", action="store_true", help="the workloads with loops and transforms")
    parser.add_argument("--workloads", nargs="+", choices=[*networks.STANDARD, *loop_workloads.STANDARD])
    parser.add_argument("--contenders", nargs="+", choices=sorted({*CONTENDERS, *LOOP_CONTENDERS, *ON_A_GPU}))
    parser.add_argument("--rounds", type=int, default=5, help="the contenders take turns this many times")
    parser.add_argument("--sizes", type=json.loads, default={}, help='changes to the sizes, as in {"batch": 100}')
    parser.add_argument("--device", default="cpu", help="cpu, or a GPU such as cuda, for which the peers must be built")
    parser.add_argument("--chart", help="also draw the step times into this picture")
    args = parser.parse_args()
    try:
        on_cpu = mg.zeros(1, device=args.device).device.kind == "cpu"
    except mg.DeviceError as error:
        raise SystemExit(error) from None
    kind, known = (loop_workloads, LOOP_CONTENDERS) if args.loops else (networks, CONTENDERS)
    names = args.workloads or list(kind.SUITES.get(args.suite, kind.STANDARD))
    known = known if on_cpu else list(dict.fromkeys(known + ON_A_GPU))
    contenders = args.contenders or known
    if unsupported := {*names, *contenders, args.suite} - {*kind.STANDARD, *known, *kind.SUITES}:
        way = f"{'with' if args.loops else 'without'} --loops on {args.device}"
        parser.error(f"{', '.join(sorted(unsupported))} cannot be run {way}")
    sizes = {name: kind.STANDARD[name] | kind.SUITES[args.suite].get(name, {}) | args.sizes for name in names}
    results = {}
    for name in sizes:
        print(f"Timing {name}: {sizes[name]}", file=sys.stderr)
        results[name] = race(name, sizes[name], contenders, args.rounds, args.device)
    limits = {}
    if on_cpu and not args.loops:
        rate = arithmetic_rate()
        print(f"\nNumPy multiplies large matrices at {rate / 1e9:.0f} GFLOP/s.")
        limits = {name: networks.operations(name, sizes[name]) / rate * 1e6 for name in sizes}
    report(args.suite, results, limits)
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
