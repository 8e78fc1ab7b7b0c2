"""The generated C compiles for Windows, macOS and Arm. `make extras` runs this, with Zig for their headers."""

import subprocess
import sys

import pytest

import minigrad as mg
from minigrad.compiler import compilers, in_place
from minigrad.compiler.backends import make_program
from minigrad.compiler.c_text import handwritten
from minigrad.compiler.lowering import lower
from minigrad.optim import kernels
from tests.compiler.test_bodies import filtered
from tests.compiler.training import cut_finely, train
from tests.helpers import traced

pytest.importorskip("ziglang")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sources():
    """Between them they have every hand-written file."""
    steps = []
    with pytest.MonkeyPatch.context() as patch:
        cut_finely(patch, threads=2)
        train("dense", lambda f: lambda *args: steps or steps.append(mg.jit(f).source(*args)), "float32")
    loops = traced(lambda: [mg.grad(filtered)(*[mg.ones((2, 2), "float64")] * 2)])
    timed = make_program(*lower(*loops), is_timed=True).source
    update = handwritten("cpu/prelude.h") + handwritten("scalars.h") + in_place.source(kernels._adamw, 6, 4, mg.float32)
    return {"pool": handwritten("cpu/pool.c"), "step": steps[0], "timed": timed, "update": update}


@pytest.mark.parametrize(
    "target",
    ["x86_64-windows -march=haswell", "aarch64-windows", "aarch64-macos", "x86_64-macos", "aarch64-linux-musl"],
)
def test_the_c_compiles_with_no_warning(sources, tmp_path, target):
    flags = [*compilers.FLAGS.split(), "-g0", "-Wall", "-Werror", "-Wno-unused", "-target", *target.split()]
    for name, source in sources.items():
        (tmp_path / f"{name}.c").write_text(source, encoding="utf-8")
        command = [sys.executable, "-m", "ziglang", "cc", *flags, "-c", f"{name}.c", "-o", f"{name}.o"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0 and (tmp_path / f"{name}.o").stat().st_size, done.stderr[:2000]
