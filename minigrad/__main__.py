"""The self-check, `python -m minigrad`: it reports what is installed, whether it works, and how to fix what does not.

Each line of the report comes from one check. A check is a function that returns the text of its line, or raises
`_Problem`. Most of the checks are about `mg.jit`, which needs a C compiler and a Python that it can trace.

The other command, `python -m minigrad port`, is in `porting/rewriter/`.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import math
import os
import platform
import subprocess
import sys
import sysconfig
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

import minigrad as mg
from minigrad import nn, optim
from minigrad.compiler import compilers, disk_cache, toolchain
from minigrad.compiler.cpu import threads
from minigrad.core.system import IN_A_BROWSER
from minigrad.guards import line_tracer
from minigrad.nn import functional as F

# The width of the processor's vector instructions, by the macro that the C compiler defines, the widest first.
_VECTORS = {"__AVX512F__": "512 bits (AVX-512)", "__AVX2__": "256 bits (AVX2)", "__AVX__": "256 bits (AVX)"}
_VECTORS |= {"__SSE2__": "128 bits (SSE2)", "__ARM_NEON": "128 bits (NEON)"}
# The report shows these environment variables if they are set.
_SETTINGS = ("CC", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "MINIGRAD_CFLAGS", "MINIGRAD_CACHE_DIR")


class _Problem(Exception):
    """A failed check. Its two arguments say what is wrong and how to fix it."""


def _python() -> str:
    text = f"{platform.python_version()} at {sys.executable}"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        text += "\nIt is free-threaded, so each call of a compiled step starts in Python, and takes a little longer."
    return text


def _packages() -> str:
    versions = []
    for name in ("numpy", "safetensors", "tqdm"):
        try:
            versions.append(f"{name} {importlib.import_module(name).__version__}")
        except ImportError as error:
            raise _Problem(f"{name} does not import: {error}", f"Run `pip install --force-reinstall {name}`.") from None
    return ", ".join(versions)


def _unique_source() -> str:
    """Return C source that no cache can hold yet, so that building it really runs the compiler."""
    return f'const char *novel = "{os.urandom(8).hex()}";'


def _compiler() -> str:
    """Check that the C compiler builds a library that can be loaded, and return its name and version."""
    try:
        toolchain.close_library(toolchain.open_library(toolchain.build(_unique_source())[0]))
    except toolchain.CannotBuild as problem:
        cause, cure = problem.cause_and_remedy()
        raise _Problem(f"{cause}. {problem}", cure) from None
    compiler = toolchain.find_compiler()
    if compilers.is_zig(compiler.command):
        kind = "Zig, with "
    elif compiler.macro("__clang__"):
        kind = ""  # Clang's version string names the compiler already.
    else:
        kind = "gcc "
    return f"{compiler.command[0]} ({kind}{compiler.macro('__VERSION__')})"


def _vectors() -> str:
    """Describe the vector instructions that compiled code may use."""
    compiler = toolchain.find_compiler()
    width = next((width for macro, width in _VECTORS.items() if compiler.macro(macro)), "unknown")
    if compiler.macro("__FMA__") or compiler.macro("__aarch64__"):
        return f"{width}, with fused multiply-add"
    return width


def _threads() -> str:
    if threads.count() > 1 and threads.pool() is None:
        raise _Problem("The thread pool does not compile, so a step has one thread.", "Set CC to another compiler.")
    return f"up to {threads.count()}, of {os.cpu_count()} cores"


def _cache() -> str:
    """Check that compiled libraries can be kept on disk between runs, and say how many there are."""
    folder = disk_cache.folder()
    if folder is None or not disk_cache.can_store():
        place = disk_cache.wanted_folder() or "A folder in the home folder"
        problem = f"{place} cannot be written, or others can write to it, so every run compiles again."
        raise _Problem(problem, "Set MINIGRAD_CACHE_DIR to a folder that only you can write to.")
    sizes = [entry.stat().st_size for entry in disk_cache.entries(folder)]
    return f"{folder} ({len(sizes):,} of {disk_cache.MAX_ENTRIES:,} libraries, {sum(sizes) / 1e6:.1f} MB)"


def _gpus() -> str:
    """Run a few ops on each GPU. Having no GPU is not a failure."""
    try:
        # The first device is the CPU. If there is no other, "cuda" is tried anyway, for the error that says why not.
        for device in mg.devices()[1:] or [mg.Device("cuda")]:
            (mg.ones((2, 2), device=device) @ mg.ones((2, 2), device=device)).exp().sum().item()
    except mg.DeviceError as error:
        if mg.devices()[1:]:
            raise _Problem(error.problem, error.cure) from None
        return f"none, and none is needed: {error.problem}\nIf there should be one: {error.cure}"
    return ", ".join(map(str, mg.devices()[1:]))


def _tracing() -> str:
    """Check that `mg.jit` can see which Python state a function reads, which it must to reuse compiled code."""
    if obstacle := line_tracer.obstacle():
        raise _Problem(f"{obstacle.cause}, so mg.jit runs a function's Python on every call.", obstacle.cure)
    return "mg.jit can trace functions in this Python"


def _replay() -> str:
    """Check that later calls of a compiled function run the compiled code without running its Python again.

    This runs in the current process, because a debugger or a coverage tool that interferes would not affect a new
    process.
    """
    step = mg.jit(mg.grad(lambda x: (x * math.sqrt(2)).sum()))
    with warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught:
        for _ in range(4):
            step(mg.ones(2))
    if caught:
        raise _Problem(str(caught[0].message), "Run it with no debugger. If that does not help, report this output.")
    return "a compiled step's later calls skip its Python"


def _losses(wrap: Callable[[Callable[[], mg.Tensor]], Callable[[], mg.Tensor]] = lambda step: step) -> list[float]:
    """Train a small network for three steps, and return the losses. `wrap` is applied to the step, as `mg.jit` is."""
    mg.seed(0)
    model = nn.Sequential(nn.Linear(200, 300), nn.Tanh(), nn.Linear(300, 10))
    opt = optim.SGDConfig().init()
    x, y = mg.random.normal((200, 200)), mg.random.integers(0, 10, 200)

    def step() -> mg.Tensor:
        loss = F.cross_entropy(model(x), y)
        opt.step(0.1, model, loss.backward())
        return loss

    wrapped = wrap(step)
    return [wrapped().item() for _ in range(3)]


def _compare() -> None:
    """Assert that a compiled training step gives the same losses as eager mode. `_step` runs this."""
    np.testing.assert_allclose(_losses(mg.jit), _losses(), rtol=1e-4)


def _step_without_compiling() -> str:
    first, *_, last = _losses()
    return f"the loss goes from {first:.3f} to {last:.3f} in eager mode"


def _step() -> str:
    """Check a compiled training step. It runs in a process of its own, since wrongly compiled code may crash."""
    home = os.path.dirname(mg.__path__[0])
    program = f"import sys; sys.path.insert(0, {home!r}); from minigrad.__main__ import _compare; _compare()"
    started = time.perf_counter()
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", program]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        cure = "Set MINIGRAD_CFLAGS=-O1, or on x86 -march=x86-64; or set CC to another compiler."
        raise _Problem(f"It ended with status {done.returncode}. {done.stderr.strip()[-600:]}", cure)
    return f"a compiled training step gives eager mode's losses ({time.perf_counter() - started:.1f} s)"


def _show(name: str, check: Callable[[], str]) -> bool:
    """Run a check, print its line of the report under the label `name`, and return whether it passed."""
    try:
        text, passed = check(), True
    except _Problem as problem:
        text, passed = "FAILED. {}\nCure: {}".format(*problem.args), False
    except Exception as error:  # Even after an unexpected error, the rest of the report is useful.
        text, passed = f"FAILED. {type(error).__name__}: {error}", False
    line = f"{name:<10}" + text.replace("\n", "\n" + " " * 10)
    # A path may hold characters that the terminal cannot show. They are replaced, so that printing cannot fail.
    print(line.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding), flush=True)
    return passed


def _compiling() -> list[bool]:
    """Run the checks of `mg.jit`, and return whether they passed. A check is skipped if one that it needs failed."""
    if IN_A_BROWSER:
        _show("Compiler", lambda: "a browser has none, so mg.jit runs on NumPy: the same numbers, more slowly")
        return [_show("Step", _step_without_compiling)]
    results = [_show("Cache", _cache), _show("GPUs", _gpus)]
    can_trace = _show("Tracing", _tracing)
    can_compile = _show("Compiler", _compiler)
    if can_compile:
        results += [_show("Vectors", _vectors), _show("Threads", _threads)]
    if not (can_trace and can_compile):
        _show("Step", _step_without_compiling)
        return [False]
    return [*results, _show("Step", _step) and _show("Replay", _replay)]


def main() -> int:
    """Print the report, and return the exit status: 0 if every check passed, and otherwise 1."""
    settings = ", ".join(f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ)
    results = [
        _show("minigrad", lambda: f"{mg.__version__} in {mg.__path__[0]}"),
        _show("Python", _python),
        _show("System", lambda: f"{platform.platform(terse=True)}, {platform.machine()}"),
        _show("Packages", _packages),
        _show("Settings", lambda: settings or "none"),
        *_compiling(),
    ]
    print("Everything works." if all(results) else "Something failed: see above.")
    return 0 if all(results) else 1


def _port(source: Path, out: Path) -> int:
    if importlib.util.find_spec("libcst") is None:
        print("Porting needs libcst, which is minigrad's extra `port`. Run `pip install libcst`.", file=sys.stderr)
        return 1
    from minigrad.porting.rewriter import command

    return command.run(source, out)


def _parser() -> argparse.ArgumentParser:
    description = "With no command, check this installation of minigrad."
    parser = argparse.ArgumentParser("python -m minigrad", description=description)
    description = "Rewrite a PyTorch script or notebook for minigrad. The source is never run, and never changed."
    port = parser.add_subparsers(dest="command").add_parser("port", help=description, description=description)
    port.add_argument("source", type=Path, metavar="SOURCE", help="a .py or .ipynb file")
    port.add_argument("-o", "--out", type=Path, required=True, help="the file to write")
    return parser


if __name__ == "__main__":
    options = _parser().parse_args()
    sys.exit(_port(options.source, options.out) if options.command == "port" else main())
