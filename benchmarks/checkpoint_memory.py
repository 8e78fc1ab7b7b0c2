"""Measure the extra memory and the time that saving and loading weights and checkpoints take. Linux only."""

import argparse
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import minigrad as mg
from minigrad import nn, optim


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(name: str, action: Callable[[], object], path: Path) -> None:
    # Writing 5 here makes Linux reset this process's peak memory, which it reports as VmHWM.
    Path("/proc/self/clear_refs").write_text("5")
    before, start = megabytes("VmRSS"), time.perf_counter()
    action()
    seconds, extra, size = time.perf_counter() - start, megabytes("VmHWM") - before, path.stat().st_size / 2**20
    print(f"| {name} | {size:,.0f} | {extra:,.0f} | {extra / size:.2f} | {seconds:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=100_000_000)
    parser.add_argument("--tensors", type=int, default=10)
    args = parser.parse_args()
    model, opt = nn.Module(), optim.AdamWConfig().init()
    model.weights = [nn.Parameter(mg.ones(args.parameters // args.tensors)) for _ in range(args.tensors)]
    opt.step(1e-3, model, mg.GradientsParams({p.id: mg.ones_like(p) for p in model.parameters()}))
    print("| | file, MB | extra peak, MB | copies | seconds |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file.safetensors")
        measure("save_weights", lambda: model.save_weights(path), path)
        measure("load_weights", lambda: model.load_weights(path), path)
        measure("save_checkpoint, with AdamW", lambda: mg.save_checkpoint(path, model=model, optimizer=opt), path)
        measure("load_checkpoint, with AdamW", lambda: mg.load_checkpoint(path, model=model, optimizer=opt), path)


if __name__ == "__main__":
    main()
