"""Measure two costs outside the training step: `adamw_update` beside PyTorch's fused AdamW, and importing minigrad."""

import os
import statistics
import subprocess
import sys

SIZE, ROUNDS = 10_000_000, 15
TIMED = "import statistics, timeit; print(statistics.median(timeit.repeat(step, number=1, repeat=25)))"
IMPORT = "import time, numpy; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
PROGRAMS = {
    f"`adamw_update` on {SIZE:,} parameters": f"""
import minigrad as mg
w, g, m, v = mg.random.normal({SIZE}), mg.random.normal({SIZE}), mg.zeros({SIZE}), mg.zeros({SIZE})
settings = mg.optim.AdamParams(1e-3, 0.9, 0.999, 1e-8, 0.01, 1)
step = lambda: mg.optim.adamw_update(w, g, m, v, settings)
{TIMED}""",
    "PyTorch's fused AdamW on as many": f"""
import torch
w = torch.randn({SIZE}, requires_grad=True)
w.grad = torch.randn({SIZE})
step = torch.optim.AdamW([w], fused=True).step
{TIMED}""",
    "`import minigrad`, after NumPy": IMPORT.format("import minigrad"),
    "the same with `optim` and `jit`, which load on first use": IMPORT.format("from minigrad import jit, optim"),
}


def seconds(program: str) -> float:
    # Time the import with bytecode already compiled, as it is for users, since pip compiles it when it installs.
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment))


if __name__ == "__main__":
    rounds = [[seconds(program) * 1e3 for program in PROGRAMS.values()] for _ in range(ROUNDS)]
    print("\n| | ms | range |\n|---|---|---|")
    for label, times in zip(PROGRAMS, zip(*rounds)):
        print(f"| {label} | {statistics.median(times):.1f} | {min(times):.1f}-{max(times):.1f} |")
